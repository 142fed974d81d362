"""What one event descriptor's reads mean: records, and whether its queue may have overflowed.

The driver drops a line that does not fit, and says nothing. But its queue only grows between two
reads, and one read empties it. So a read that leaves room for the longest line proves that none was
dropped, and a longer one means that some may have been.
"""

import re
from collections import Counter
from collections.abc import Callable

from tracer.clock import now_ns
from tracer.kfd.decoder import Decoder
from tracer.kfd.device import Lane
from tracer.kfd.lines import MAX_NAME, decode_rare
from tracer.records import Dropped, Lost, Unknown
from tracer.text import decode

SMALL_QUEUE, LARGE_QUEUE = 1024, 8192
LONGEST_LINE = 96  # the driver's buffer for one
READ_SIZE = 2 * LARGE_QUEUE  # enough to empty the queue, and so to end on a whole line
_LARGE_QUEUE_VERSION = (1, 18)
ECHO_NS = 10**9
MAX_ECHOES = 4096
_PID_OF_LINE = re.compile(rb"[5-9ab] \d+ -([1-9]\d{0,8}) ")


class Capacity:
    """The size of the driver's queues. No call reports it, so the small one is assumed at first."""

    def __init__(self, version: tuple[int, int]) -> None:
        self.size_bytes = LARGE_QUEUE if version >= _LARGE_QUEUE_VERSION else SMALL_QUEUE

    @property
    def short_read_bytes(self) -> int:
        """The longest read that left room for any line, and so proves that none was dropped."""
        return self.size_bytes - LONGEST_LINE


class Echoes:
    """Some drivers send a named line to every descriptor, and one trace may have several."""

    def __init__(self) -> None:
        self._counts: dict[tuple[int, bytes], Counter[object]] = {}
        self._last_ns = 0

    def is_new(self, stream: "Stream", line: bytes, time_ns: int) -> bool:
        """Whether no other stream has given this line more often than this one had."""
        if time_ns - self._last_ns > ECHO_NS or len(self._counts) >= MAX_ECHOES:
            self._counts.clear()
        self._last_ns = time_ns
        counts = self._counts.setdefault((stream.gpu_id, line), Counter())
        is_new = counts[stream] == max(counts.values(), default=0)
        counts[stream] += 1
        return is_new


class Stream:
    """Gives one descriptor's lines to a decoder, with a `Lost` record at each possible gap."""

    def __init__(
        self, gpu_id: int, lane: Lane, decoder: Decoder, capacity: Capacity, echoes: Echoes
    ) -> None:
        self.gpu_id = gpu_id
        self.lane = lane
        self._decoder = decoder
        self._capacity = capacity
        self._echoes = echoes
        self._rest = b""  # an unfinished line
        # Called once, with the pid in the first line that has one.
        self.on_first_pid: Callable[[int], None] | None = None

    @property
    def needs_next_read(self) -> bool:
        """Whether the next read must be fed to this stream, and not straight to the decoder.

        It must if it may finish a line, give the first pid, or hold a task's name.
        """
        return bool(self._rest or self.on_first_pid or self.lane.named)

    def feed_read(self, data: bytes) -> None:
        """Decode one whole read, and judge by its length whether lines may have been dropped."""
        if len(data) > SMALL_QUEUE:
            self._capacity.size_bytes = LARGE_QUEUE
        if len(data) <= self._capacity.short_read_bytes:
            self.feed(data)
            return
        if not self.lane.named:
            # A line that did not fit is dropped, but a shorter one after it may still get in.
            longest = max(map(len, data[-4 * LONGEST_LINE :].split(b"\n"))) + 1
            gap = data.find(b"\n", self._capacity.size_bytes - longest) + 1
            if 0 < gap < len(data):
                self.feed(data[:gap])
                self.lost("driver")
                data = data[gap:]
        self.feed(data)
        self.lost("driver")

    def lost(self, where: str, count: int | None = None) -> None:
        """Mark a gap at this point. A `count` of None means that there may be one."""
        kinds = tuple(kind.kind for kind in self.lane.kinds)
        self._decoder.add(
            Lost(time_ns=now_ns(), where=where, count=count, gpu_id=self.gpu_id, kinds=kinds)
        )

    def feed(self, data: bytes) -> None:
        """Decode lines from reads that are known to have lost nothing."""
        if self.on_first_pid:
            self._find_pid(data)
        if self._rest:
            data, self._rest = self._rest + data, b""
        if self.lane.named:
            offset = self._feed_named(data)
        else:
            offset = self._decoder.feed(data, 0)
            while offset < len(data) and (end := data.find(b"\n", offset)) >= 0:
                self._add(data[offset:end])
                offset = self._decoder.feed(data, end + 1)
        if offset < len(data):
            self._rest = data[offset:]
            if len(self._rest) > READ_SIZE:
                self.finish()

    def _find_pid(self, data: bytes) -> None:
        found = _PID_OF_LINE.match(data)
        if found and self.on_first_pid:
            report, self.on_first_pid = self.on_first_pid, None
            report(int(found[1]))

    def finish(self) -> None:
        """Keep an unfinished line as an `Unknown` record."""
        if self._rest:
            self._decoder.add(Unknown(time_ns=now_ns(), text=decode(self._rest)))
            self._rest = b""

    def _add(self, line: bytes) -> None:
        time_ns = now_ns()
        record = decode_rare(line, self.gpu_id, time_ns)
        if self.lane.named:
            if not self._echoes.is_new(self, line, time_ns):
                return
            if not self._belongs(line):
                record = None
        if record or line:
            self._decoder.add(record or Unknown(time_ns=time_ns, text=decode(line)))

    def _belongs(self, line: bytes) -> bool:
        """Whether this descriptor can carry such a line, which is then no part of a name."""
        kind = type(decode_rare(line, None, None))
        return kind in self.lane.kinds or (kind is Dropped and len(line) > MAX_NAME)

    def _feed_named(self, data: bytes) -> int:
        """A newline in a name splits its line. What cannot be a line of its own is joined back."""
        *pieces, rest = data.split(b"\n")
        lines: list[bytes] = []
        for piece in pieces:
            if lines and not self._belongs(piece) and self._belongs(lines[-1] + b"\n" + piece):
                lines[-1] += b"\n" + piece
            else:
                lines.append(piece)
        for line in lines:
            self._add(line)
        return len(data) - len(rest)
