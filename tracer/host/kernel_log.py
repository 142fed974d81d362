"""amdgpu's lines in the kernel log, from /dev/kmsg."""

import os
import re
import time

from tracer.clock import now_ns
from tracer.records import KernelLog, Lost, Record
from tracer.text import decode

PATH = "/dev/kmsg"
MAX_LINES = 2000  # in one reading; the kernel keeps the rest

_LINE = re.compile(rb"(\d{1,9}),\d+,(\d{1,15}),[^;\n]*;([^\n]*)")
_OURS = re.compile(rb"amdgpu|amdkfd|^kfd[ :]")
_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")


class LogDecoder:
    """Puts the log's lines on our clock.

    The log's own clock stops in a suspend, and drifts by seconds over weeks. Each line was written
    between two readings, so the offset is moved as little as keeps that true.
    """

    def __init__(self, now: int, offset_ns: int) -> None:
        self._read_ns, self._offset_ns = now, offset_ns

    def decode(self, lines: list[bytes], now: int, *, is_all: bool = True) -> list[KernelLog]:
        found = [(int(m[2]) * 1000, m) for m in map(_LINE.match, lines) if m]
        if stamps := [stamp for stamp, _ in found]:
            least, most = self._read_ns - min(stamps), now - max(stamps)
            self._offset_ns = min(max(self._offset_ns, least), most)
        if is_all:
            self._read_ns = now
        return [
            KernelLog(
                time_ns=max(stamp + self._offset_ns, 0),
                level=int(line[1]) & 7,
                text=decode(_ESCAPE.sub(lambda code: bytes([int(code[1], 16)]), line[3])),
            )
            for stamp, line in found
            if _OURS.search(line[3])
        ]


class LogReader:
    """The lines from now on. `problem` says why there will be none."""

    def __init__(self) -> None:
        self.problem: str | None = None
        self._decoder = LogDecoder(now_ns(), now_ns() - time.monotonic_ns())
        self._fd: int | None = None
        try:
            self._fd = os.open(PATH, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
            os.lseek(self._fd, 0, os.SEEK_END)
            if os.fstat(self._fd).st_rdev != os.makedev(1, 11):  # containers put /dev/null here
                self.close("it is not the kernel's log")
        except OSError as error:
            self.close(error.strerror)

    def read(self) -> list[Record]:
        lines: list[bytes] = []
        is_cut = False
        for _ in range(MAX_LINES):
            if self._fd is None:
                break
            try:
                lines.append(os.read(self._fd, 8192))
            except BlockingIOError:
                break
            except BrokenPipeError:  # the kernel's ring overtook us
                is_cut = True
            except OSError as error:
                is_cut = True
                self.close(error.strerror)
        now = now_ns()
        lost = [Lost(time_ns=now, where="kernel_log", kinds=(KernelLog.kind,))] if is_cut else []
        return [*lost, *self._decoder.decode(lines, now, is_all=len(lines) < MAX_LINES - 1)]

    def close(self, problem: str | None = None) -> None:
        fd, self._fd, self.problem = self._fd, None, self.problem or problem
        if fd is not None:
            os.close(fd)
