"""Files that are already open: the standard streams, and a writer's lock."""

import fcntl
import os
import select
import struct
import sys
from typing import Literal, TextIO

from tracer.errors import InputError, OutputError

# A writer locks one byte far past the end, where even a mandatory lock stops no reader.
_FLOCK = struct.Struct("hhqqi4x")
WRITER_LOCK = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 2**62, 1, 0)


def identity(path: str | int) -> tuple[int, int] | None:
    """Return what is equal for two names of one file, or None if there is no such file.

    `path` may also be a descriptor, or "-" for standard input.
    """
    try:
        status = os.stat(0 if path == "-" else path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def standard_stream(
    name: Literal["stdin", "stdout", "stderr"], *, remedy: str = "name a file instead of -"
) -> TextIO:
    """Return a standard stream, or raise if the program was started with it closed.

    Never use a closed stream's number: by now it may be another file's.
    """
    stream: TextIO | None = getattr(sys, name)
    if stream is not None and getattr(sys, f"__{name}__") is not None:
        return stream
    if name == "stdin":
        raise InputError("standard input is closed", remedy=remedy)
    raise OutputError(f"{name} is closed", remedy=remedy)


def discard_stdout() -> None:
    """Send stdout nowhere. Its reader has gone, and the interpreter's last flush would complain."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)


def write_all(fd: int, data: bytes) -> None:
    """Write all of `data`, waiting for room if need be. Raises OSError."""
    with memoryview(data) as view:
        done = 0
        while done < len(view):
            try:
                done += os.write(fd, view[done:])
            except BlockingIOError:  # whoever shares the descriptor made it nonblocking
                waiting = select.poll()
                waiting.register(fd, select.POLLOUT)
                waiting.poll()


def is_being_written(fd: int) -> bool:
    """Say whether some `Output`, in any process, still has this file open."""
    try:
        answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, WRITER_LOCK)
    except OSError:  # a file system without locks
        return False
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)
