"""The ring in shared memory through which one process sends its marks to one tracer.

The memory begins with four 64-bit counters, and the rest holds entries. `WRITTEN` and `READ`
count bytes and only ever grow, so an entry lies at its count modulo `CAPACITY`, and may wrap.
The job stores an entry and then raises `WRITTEN`. The tracer copies entries and then raises `READ`.

A mark is two entries, so that one which never ends is known too. The first has the mark's name
and values as msgpack, and the second has none. The job never waits: a mark that does not fit is
counted in `LOST_MARKS`. Some room is kept for ends, which therefore almost always fit.
"""

import fcntl
import mmap
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

WRITTEN, READ, LOST_MARKS, LOST_ENDS = range(4)
_COUNTERS_BYTES = 4 * 8
CAPACITY = 4 << 20
MAX_DETAILS_BYTES = 4096
_KEPT_FOR_ENDS = 128 << 10
_SIZE_BYTES = _COUNTERS_BYTES + CAPACITY

# The time, the mark's number in its process, the thread, and the length of the details.
_ENTRY = struct.Struct("=qQiI")


class Entry(NamedTuple):
    """The beginning of a mark or, if `details` is empty, its end."""

    time_ns: int
    number: int
    tid: int
    details: bytes


def create() -> int:
    """Make the memory of an empty ring, and return its descriptor."""
    fd = os.memfd_create("kfd-tracer-marks", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, _SIZE_BYTES)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    except OSError:
        os.close(fd)
        raise
    return fd


class _Ring:
    """One side's mapping of a ring. The caller still has to close `fd`."""

    def __init__(self, fd: int) -> None:
        self._memory = mmap.mmap(fd, _SIZE_BYTES)
        # An item of this view is stored whole, so the other side never sees half of a count.
        self.counters = memoryview(self._memory)[:_COUNTERS_BYTES].cast("Q")

    def close(self) -> None:
        self.counters.release()
        self._memory.close()


class Writer(_Ring):
    """The job's side of a ring. Only one thread at a time may use it."""

    def begin(self, time_ns: int, number: int, tid: int, details: bytes) -> bool:
        """Store the beginning of a mark. If it does not fit, count it and return False."""
        entry = _ENTRY.pack(time_ns, number, tid, len(details)) + details
        if len(details) <= MAX_DETAILS_BYTES and self._append(entry, CAPACITY - _KEPT_FOR_ENDS):
            return True
        self.counters[LOST_MARKS] += 1
        return False

    def end(self, time_ns: int, number: int) -> None:
        """Store the end of a mark whose beginning was stored."""
        if not self._append(_ENTRY.pack(time_ns, number, 0, 0), CAPACITY):
            self.counters[LOST_ENDS] += 1

    def _append(self, entry: bytes, limit: int) -> bool:
        counters = self.counters
        written = counters[WRITTEN]
        size = len(entry)
        if written + size - counters[READ] > limit:
            return False
        start = _COUNTERS_BYTES + written % CAPACITY
        if start + size <= _SIZE_BYTES:
            self._memory[start : start + size] = entry
        else:
            before_wrap = _SIZE_BYTES - start
            self._memory[start:] = entry[:before_wrap]
            after_wrap = entry[before_wrap:]
            self._memory[_COUNTERS_BYTES : _COUNTERS_BYTES + len(after_wrap)] = after_wrap
        counters[WRITTEN] = written + size
        return True


class Reader(_Ring):
    """The tracer's side of a ring. Raises OSError or ValueError if `fd` is not a ring."""

    def __init__(self, fd: int) -> None:
        # If the job could shrink the memory, touching it would kill us with SIGBUS.
        if not fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise ValueError("the ring's memory is not sealed")
        super().__init__(fd)
        self._read = 0

    @property
    def waiting_bytes(self) -> int:
        """How much has been written and not yet read."""
        return self.counters[WRITTEN] - self._read

    def take(self, most_bytes: int) -> Iterator[Entry]:
        """Yield the whole entries among the next `most_bytes`, which must hold the longest one.

        Raises ValueError if the job has overwritten the ring.
        """
        waiting = self.waiting_bytes
        if not 0 <= waiting <= CAPACITY:
            raise ValueError("the ring's counters are damaged")
        data = self._copy(min(waiting, most_bytes))
        position = 0
        while position + _ENTRY.size <= len(data):
            time_ns, number, tid, length = _ENTRY.unpack_from(data, position)
            end = position + _ENTRY.size + length
            if length > MAX_DETAILS_BYTES:
                raise ValueError("an entry of the ring is damaged")
            if end > len(data):
                break
            yield Entry(time_ns, number, tid, data[position + _ENTRY.size : end])
            position = end
        if position < len(data) == waiting:
            raise ValueError("the ring ends in the middle of an entry")
        self._read += position
        self.counters[READ] = self._read

    def _copy(self, size: int) -> bytes:
        start = _COUNTERS_BYTES + self._read % CAPACITY
        data = self._memory[start : start + size]
        after_wrap = size - len(data)
        return data + self._memory[_COUNTERS_BYTES : _COUNTERS_BYTES + after_wrap]
