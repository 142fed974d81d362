"""A job's side of a trace buffer, written by hand, for what the real shim would never write."""

import fcntl
import mmap
import os
import struct

from tracer.runtime.buffer import ENTRY_BYTES, HEADER_BYTES, MIN_BYTES, Buffer, Reader
from tracer.runtime.decoder import Decoder

BEGUN, COMPLETE = 2, 3
LOG_HEAD_AT = 192
_readers = []


def entry(kind, *, time_ns=100, duration_ns=5, tid=8, name=0, outcome=0):
    start = struct.pack("=qqQiIHh", time_ns, duration_ns, 1, tid, name, kind, outcome)
    return start.ljust(ENTRY_BYTES, b"\0")


def message(kind, *words, text=b""):
    size = 8 + 8 * len(words) + len(text)
    return struct.pack(f"=IHH{len(words)}Q", size, kind, len(words), *words) + text


def sealed_memory(size, seals=fcntl.F_SEAL_SHRINK):
    fd = os.memfd_create("test", os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    return fd


class JobsSide:
    PID = 7

    def __init__(self, counters=()):
        _readers[:] = _readers or [Reader(MIN_BYTES)]
        self.count, self.notices = _readers[0].entries, []
        fd = sealed_memory(_readers[0].file_bytes)
        self.memory, self._buffer = mmap.mmap(fd, 0), Buffer(fd, _readers[0])
        os.close(fd)
        self._decoder = Decoder(self.PID, counters, self.notices.append)
        self._slot = self._log_head = 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._buffer.close()
        self.memory.close()

    def put(self, data, state=COMPLETE):
        self.memory.seek(HEADER_BYTES + self.count + self._slot * ENTRY_BYTES)
        self.memory.write(data)
        self.memory[HEADER_BYTES + self._slot] = state
        self._slot += 1

    def log(self, data):
        self.memory.seek(HEADER_BYTES + self.count * (1 + ENTRY_BYTES) + self._log_head)
        self._log_head += self.memory.write(data)
        struct.pack_into("Q", self.memory, LOG_HEAD_AT, self._log_head)

    def read(self, *, last=False):
        return [r for taken in self._buffer.take(last=last) for r in self._decoder.decode(taken)]
