"""One mmap ring: copying out what the kernel has written, and giving it the room back."""

import ctypes
import functools
import mmap
from collections.abc import Callable

from tracer.perf import syscall

# Words of the control page.
_HEAD, _TAIL = 1024 // 8, 1032 // 8
_SEQUENTIALLY_CONSISTENT = 5


@functools.cache
def fence() -> Callable[[], object] | None:
    """What orders our accesses against the kernel's, or None if this machine needs and lacks it."""
    if syscall.MACHINE == "x86_64":  # never reorders two loads, or a store before a load
        return lambda: None
    try:
        function = ctypes.CDLL("libatomic.so.1").atomic_thread_fence
    except (OSError, AttributeError):
        return None
    return functools.partial(function, _SEQUENTIALLY_CONSISTENT)


class Ring:
    """`size` bytes of records, a power of two, behind an event's descriptor. Close it."""

    def __init__(self, fd: int, size: int) -> None:
        self.size = size
        self._fence = fence() or (lambda: None)
        # Writable, or else the kernel would overwrite what we have not read.
        self._map = mmap.mmap(fd, mmap.PAGESIZE + size)
        # Through this view a word is loaded or stored whole, never a byte at a time.
        self._words = memoryview(self._map).cast("Q")

    def take(self) -> bytes:
        """Every waiting record, in order and unwrapped."""
        head, tail = self._words[_HEAD], self._words[_TAIL]
        if head == tail:
            return b""
        self._fence()
        start = mmap.PAGESIZE + tail % self.size
        end = start + min((head - tail) % (1 << 64), self.size)
        data = self._map[start:end]
        if (wrapped := end - len(self._map)) > 0:
            data += self._map[mmap.PAGESIZE : mmap.PAGESIZE + wrapped]
        self._fence()
        self._words[_TAIL] = head
        return data

    def close(self) -> None:
        self._words.release()
        self._map.close()
