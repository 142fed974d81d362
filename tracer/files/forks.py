"""Descriptors that a forked child must not keep.

Close-on-exec does nothing for a child that never execs, such as a worker of a
`multiprocessing.Pool`. It would hold our locks and sockets for as long as it lives. So whoever
opens a lasting descriptor passes it to `private`, and `os.fork` then takes it from the child.

In the child the number stays open, on /dev/null. The Python object that owns the number is still
there, and if the number were free for reuse, that object would one day close someone else's file.
"""

import contextlib
import os
import weakref
from typing import Protocol, TypeVar


class _HasFileno(Protocol):
    def fileno(self) -> int: ...


_Descriptor = TypeVar("_Descriptor", bound=int | _HasFileno)

# Each bare descriptor's device and inode, in case its number is closed behind our back and reused.
_numbers: dict[int, tuple[int, int]] = {}
_objects: weakref.WeakSet[_HasFileno] = weakref.WeakSet()


def private(descriptor: _Descriptor) -> _Descriptor:
    """Keep a descriptor, socket or file from forked children, and return it.

    A bare descriptor must then be closed with `close`. An object is closed as usual.
    """
    if isinstance(descriptor, int):
        _numbers[descriptor] = file_behind(descriptor)
    else:
        _objects.add(descriptor)
    return descriptor


def close(fd: int) -> None:
    """Close a bare descriptor, whether or not it was given to `private`."""
    forget(fd)
    os.close(fd)


def forget(fd: int) -> None:
    """Undo `private`, for a bare descriptor that other code is about to close."""
    _numbers.pop(fd, None)


def never_clean_up(owner: object) -> None:
    """Keep an object for ever. A reference would not do: Python drops those when it exits."""
    import ctypes  # which is slow to import, and seldom needed

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def file_behind(fd: int) -> tuple[int, int]:
    """Return what tells a descriptor's file from any other that may later get its number."""
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


def _still_open() -> list[int]:
    fds = []
    for fd, file in _numbers.items():
        with contextlib.suppress(OSError):
            if file_behind(fd) == file:
                fds.append(fd)
    for owner in _objects:
        # Once closed, a file raises ValueError and a socket returns -1.
        with contextlib.suppress(OSError, ValueError):
            fds.append(owner.fileno())
    return [fd for fd in fds if fd >= 0]


def _drop_in_child() -> None:
    fds = _still_open()
    _numbers.clear()
    _objects.clear()
    point_at_null(fds)


def point_at_null(fds: list[int]) -> None:
    """Close what these descriptors refer to, and leave their numbers open on /dev/null."""
    if not fds:
        return
    # Closing one first leaves room to open /dev/null, even at the limit on open files.
    with contextlib.suppress(OSError):
        os.close(fds[0])
        null = os.open(os.devnull, os.O_RDWR | os.O_CLOEXEC | os.O_NONBLOCK)
        for fd in fds:
            if fd != null:
                os.dup2(null, fd, inheritable=False)
        if null not in fds:
            os.close(null)


os.register_at_fork(after_in_child=_drop_in_child)
