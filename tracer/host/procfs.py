"""Reading /proc and sysfs, where any file may be missing, forbidden, or vanish half-way."""

import os
from collections.abc import Iterator

from tracer.text import decode

PAGE = 4096


def chunks(path: str, size: int = 16 * PAGE) -> Iterator[bytes]:
    """A file piece by piece. It raises OSError."""
    fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
    try:
        while chunk := os.read(fd, size):
            yield chunk
    finally:
        os.close(fd)


def read(path: str) -> bytes | None:
    """A whole file, or None if it cannot be read."""
    try:
        return b"".join(chunks(path))
    except OSError:
        return None


def read_value(path: str) -> bytes | None:
    """A file that the kernel gives in one piece, with the fewest system calls."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
        try:
            return os.read(fd, PAGE)
        finally:
            os.close(fd)
    except OSError:
        return None


def read_text(path: str) -> str | None:
    value = read_value(path)
    return None if value is None else decode(value.strip())


def read_number(path: str) -> int | None:
    """A decimal that fits a signed 64-bit column."""
    value = (read_value(path) or b"").strip()
    return int(value) if value.isdigit() and len(value) < 19 else None


def listing(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []
