"""One mmap ring: copying out what the kernel has written, and giving it the room back.

The kernel writes records at `head` and we read them from `tail`. Both count bytes for ever, and
lie in a control page before the data. A ring that is mapped read-only has no tail: the kernel
then overwrites its oldest records.
"""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable

from tracer.perf import syscall

# The places of data_head and data_tail in the control page, in 8-byte words.
_HEAD = 1024 // 8
_TAIL = 1032 // 8
_SEQUENTIALLY_CONSISTENT = 5
_MAP_FAILED = ctypes.c_void_p(-1).value


@functools.cache
def fence() -> Callable[[], object] | None:
    """Return what orders our accesses against the kernel's, or None if it is needed and absent."""
    if syscall.MACHINE == "x86_64":  # never reorders two loads, or a store before a load
        return lambda: None
    try:
        function = ctypes.CDLL("libatomic.so.1").atomic_thread_fence
    except (OSError, AttributeError):
        return None
    return functools.partial(function, _SEQUENTIALLY_CONSISTENT)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


class Ring:
    """`size` bytes of records, a power of two, behind an event's descriptor. Close it.

    With `overwrite`, it keeps the latest records for `snapshot`, and is never taken from.
    """

    def __init__(self, fd: int, size: int, *, overwrite: bool = False) -> None:
        self.size = size
        self._fence = fence() or (lambda: None)
        self._owner_pid = os.getpid()
        # Python's mmap would keep a copy of the descriptor, which a forked child would inherit.
        protection = mmap.PROT_READ if overwrite else mmap.PROT_READ | mmap.PROT_WRITE
        self._length = mmap.PAGESIZE + size
        self._address = _libc().mmap(None, self._length, protection, mmap.MAP_SHARED, fd, 0)
        if self._address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        memory = memoryview((ctypes.c_char * self._length).from_address(self._address)).cast("B")
        # Through this view a word is loaded or stored whole, never a byte at a time.
        self._words = memory.cast("Q")
        self._data = memory[mmap.PAGESIZE :]

    def take(self) -> bytes:
        """Return every waiting record, in order and unwrapped."""
        head, tail = self._words[_HEAD], self._words[_TAIL]
        if head == tail:
            return b""
        self._fence()
        data = self._copy(tail, min((head - tail) % (1 << 64), self.size))
        self._fence()
        self._words[_TAIL] = head
        return data

    def snapshot(self) -> bytes:
        """Return an overwriting ring's contents, oldest first. They may begin in mid-record."""
        head = self._words[_HEAD]
        self._fence()
        length = min(head, self.size)
        return self._copy(head - length, length)

    def _copy(self, position: int, length: int) -> bytes:
        start = position % self.size
        wrapped = max(start + length - self.size, 0)
        return b"".join((self._data[start : start + length], self._data[:wrapped]))

    def close(self) -> None:
        """Unmap the ring. Using it afterwards is a ValueError, and closing again does nothing."""
        self._words.release()
        self._data.release()
        # The kernel does not copy a ring to a forked child, which may have reused the addresses.
        if self._length and os.getpid() == self._owner_pid:
            _libc().munmap(self._address, self._length)
        self._length = 0
