"""The kernel log's lines about the GPU, from /dev/kmsg.

Kept are all of the driver's lines, and those of the kernel's own that `tracer.logs.patterns`
knows, such as a process being killed for lack of memory.
"""

import os
import re
import time

from tracer.clock import now_ns
from tracer.files import forks
from tracer.logs.patterns import is_relevant
from tracer.records import KernelLog, Lost, Record
from tracer.text import MICROSECOND_NS, decode

PATH = "/dev/kmsg"
MAX_LINES = 2000  # in one reading; the kernel keeps the rest

_DEVICE = os.makedev(1, 11)
_MAX_RECORD = 8192
_LEVEL_MASK = 7  # the rest of a line's priority is its facility
_LINE = re.compile(rb"(?P<priority>\d{1,9}),\d+,(?P<us>\d{1,15}),[^;\n]*;(?P<text>[^\n]*)")
_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")


class LogDecoder:
    """Puts the log's lines on our clock.

    The log's own clock stops in a suspend, and drifts by seconds over weeks. Each line was written
    between two readings, so the offset is moved as little as keeps that true.
    """

    def __init__(self, now: int, offset_ns: int) -> None:
        self._read_ns, self._offset_ns = now, offset_ns

    def decode(self, lines: list[bytes], now: int, *, is_all: bool = True) -> list[KernelLog]:
        """Return the lines that matter. `is_all` says that no more were waiting at `now`."""
        found = [line for line in map(_LINE.match, lines) if line]
        stamps = [int(line["us"]) * MICROSECOND_NS for line in found]
        if stamps:
            least, most = self._read_ns - min(stamps), now - max(stamps)
            self._offset_ns = min(max(self._offset_ns, least), most)
        if is_all:
            self._read_ns = now
        kept = []
        for stamp, line in zip(stamps, found, strict=True):
            text = decode(_ESCAPE.sub(lambda code: bytes([int(code[1], 16)]), line["text"]))
            if is_relevant(text):
                level = int(line["priority"]) & _LEVEL_MASK
                kept.append(
                    KernelLog(time_ns=max(stamp + self._offset_ns, 0), level=level, text=text)
                )
        return kept


class LogReader:
    """Reads the lines from now on or, `since_boot`, all that the kernel still has.

    `problem` says why there will be none.
    """

    def __init__(self, *, since_boot: bool = False) -> None:
        self.problem: str | None = None
        self.has_more = False  # whether the last reading stopped at its limit
        first_ns = 0 if since_boot else now_ns()
        self._decoder = LogDecoder(first_ns, now_ns() - time.monotonic_ns())
        self._fd: int | None = None
        try:
            self._fd = forks.private(os.open(PATH, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC))
            if not since_boot:
                os.lseek(self._fd, 0, os.SEEK_END)
            if os.fstat(self._fd).st_rdev != _DEVICE:  # containers put /dev/null here
                self.close("it is not the kernel's log")
        except OSError as error:
            self.close(error.strerror)

    def read(self) -> list[Record]:
        """Return the new lines that matter, after a `Lost` if some were overwritten."""
        lines: list[bytes] = []
        is_cut = False
        for _ in range(MAX_LINES):
            if self._fd is None:
                break
            try:
                lines.append(os.read(self._fd, _MAX_RECORD))
            except BlockingIOError:
                break
            except BrokenPipeError:  # the kernel's ring overtook us
                is_cut = True
            except OSError as error:
                is_cut = True
                self.close(error.strerror)
        now = now_ns()
        self.has_more = len(lines) >= MAX_LINES - 1
        found: list[Record] = []
        if is_cut:
            found.append(Lost(time_ns=now, where="kernel_log", kinds=(KernelLog.kind,)))
        return found + self._decoder.decode(lines, now, is_all=not self.has_more)

    def close(self, problem: str | None = None) -> None:
        """Stop reading. `problem` is the reason, unless there is one already."""
        self.problem = self.problem or problem
        if self._fd is not None:
            fd, self._fd = self._fd, None
            forks.close(fd)
