"""Tuning the C library's allocator, which only a command may do to its process."""

import ctypes

# mallopt's parameters, from malloc.h, and our values for them.
_M_TRIM_THRESHOLD, _TRIM_BYTES = -1, 8 << 20
_M_MMAP_THRESHOLD, _MMAP_BYTES = -3, 4 << 20


def keep_freed_buffers() -> None:
    """Stop glibc giving each frame's buffers back to the kernel, only to fault them in again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_TRIM_THRESHOLD, _TRIM_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _MMAP_BYTES)
