"""Opening any output safely: recordings, pages, exports, logs and the metrics' text file.

Every call blocks, and reports failure as OutputError. Outputs repeat command lines and addresses,
so only their owner can read them, unless a group is named. As root, none is reached through
another user's symbolic link.
"""

from tracer.files.descriptors import (
    discard_stdout,
    identity,
    is_being_written,
    standard_stream,
    write_all,
)
from tracer.files.outputs import (
    PARTIAL_PREFIX,
    Output,
    already_exists,
    cannot_write,
    files_in,
    filling_folder,
    open_appending,
    open_folder,
    partial_name,
    replacing,
)
from tracer.files.places import Access, find_group, find_user

__all__ = [
    "PARTIAL_PREFIX",
    "Access",
    "Output",
    "already_exists",
    "cannot_write",
    "discard_stdout",
    "files_in",
    "filling_folder",
    "find_group",
    "find_user",
    "identity",
    "is_being_written",
    "open_appending",
    "open_folder",
    "partial_name",
    "replacing",
    "standard_stream",
    "write_all",
]
