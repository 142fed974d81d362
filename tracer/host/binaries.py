"""Opening an executable or library whose path came from outside: a recording, or a job's maps."""

import os
import stat

# An ELF header alone is this long. The files of /proc, some of which block, claim to be empty.
_LEAST_BYTES = 64
_NOT_REGULAR = "not a regular file"


def check_binary(path: str) -> os.stat_result:
    """Return the status of a file that is harmless to open, or raise ValueError or OSError.

    Merely opening a device or a pipe can block or have an effect, and so can reading sysfs.
    """
    status = os.stat(path)
    _check(status)
    return status


def open_binary(path: str) -> int:
    """Open such a file for reading, and return a descriptor that the caller closes."""
    # O_PATH opens nothing yet, so the file cannot be swapped for a device after the check.
    handle = os.open(path, os.O_PATH | os.O_CLOEXEC)
    try:
        _check(os.fstat(handle))
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
    finally:
        os.close(handle)


def _check(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode) or status.st_dev in _kernel_file_systems():
        raise ValueError(_NOT_REGULAR)
    if status.st_size < _LEAST_BYTES:
        raise ValueError("not an ELF file")


def _kernel_file_systems() -> set[int]:
    return {os.stat(path).st_dev for path in ("/proc/self", "/sys/kernel") if os.path.exists(path)}
