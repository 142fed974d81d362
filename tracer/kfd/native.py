"""The optional C part: a faster decoder and pairer, and the pump. `MODULE` is None without it."""

import importlib
import os
from typing import Any

MODULE: Any = None
if os.environ.get("KFD_TRACER_NO_NATIVE") != "1":
    try:
        MODULE = importlib.import_module("tracer.kfd._native")
    except ImportError:
        MODULE = None

MISSING = (
    "the C part is not built, so decoding and pairing are many times slower and storms lose more: "
    "install gcc and Python's headers, then install kfd-tracer again"
)
