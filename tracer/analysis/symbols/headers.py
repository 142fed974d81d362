"""Telling a job's own source files from the headers of the system, the compiler and ROCm."""

import os
import re

_SYSTEM_HEADER = re.compile(r"^/usr/include/|/include/(c\+\+|hip)/|/lib(64)?/(gcc|clang)/")


def is_system_header(file: str | None) -> bool:
    """Whether code from this file, though compiled into the job, says nothing of the job."""
    return file is not None and _SYSTEM_HEADER.search(os.path.normpath(file)) is not None
