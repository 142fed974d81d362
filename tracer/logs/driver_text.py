"""A text log of the driver's event lines, as people's own readers keep them.

Most lines carry their time. The others (resets, VM faults, throttling, and whatever we cannot
decode) wait for the next timed line, and get the time of the nearest one; of two, the earlier.

Nothing is given out until some line is surely the driver's, since the text may be something else.
If its first lines hold none, the rest is only skimmed for a timed line, which is cheap.
"""

import re
from collections.abc import Iterator

import attrs

from tracer.kfd.decoder import Decoder
from tracer.logs import stamps
from tracer.logs.lines import line_at, skip_blank_lines
from tracer.logs.prefixes import Finder, evenly_spaced, tidy
from tracer.records import Lost, Unknown
from tracer.records.batch import Batch
from tracer.records.header import End, Header
from tracer.text import DAY_NS, HOUR_NS, decode, plural

FORMAT = "driver-lines"
MAX_UNKNOWN_TEXT = 1024
MAX_WAITING = 10_000  # lines that wait for the next timed one, to know their time
BATCH = 8192

# A timed line has its time, a blank, and then its pid after a minus sign.
_MAYBE_TIMED = re.compile(rb"-(?<=[ \t\xa0]-)\d+[ \t\xc2]+[@0-9a-f]")
_UNCOUNTED = re.compile(rb"^[ \t]*(?:\n|#|//)", re.MULTILINE)
_DATED = re.compile(rb"\d{4}-\d\d-\d\d")


class DriverText:
    """Takes blocks of whole lines.

    `recognised` says that some line was the driver's, and `has_timed_line` that one of them could
    not have been anything else.
    """

    def __init__(self, name: str, page_size: int) -> None:
        self.recognised = self.has_timed_line = False
        self.header = Header(
            target="log", page_size=page_size, settings={"file": name, "format": FORMAT}
        )
        self.barren_bytes = 0  # since the last line of the driver's
        self._decoder = Decoder(page_size, prefixed=True)
        self._finder = Finder(page_size)
        self._waiting: list[bytes] = []
        self._passed = 0  # lines since the last timed one that wait no longer
        self._previous: bytes | None = None  # the last timed line
        self._lines_before_skimming = MAX_WAITING
        self._skimmed = 0
        self._skimmed_is_exact = True
        self._date_line = ""  # the last line with a date before the first timed line
        self._has_begun = False
        self._unknown = 0
        self._first_unknown = ""

    @property
    def is_full(self) -> bool:
        """Whether enough records have gathered to be worth a batch."""
        return self._decoder.count() >= BATCH

    @property
    def is_waiting(self) -> bool:
        """Whether lines are held back until the next one that has a time."""
        return bool(self._waiting)

    @property
    def _latest_ns(self) -> int | None:
        latest = self._decoder.latest_ns()
        return None if latest < 0 else latest

    def feed(self, block: bytes) -> bytes:
        """Take the next lines, and return those that may be of interest to another reader."""
        self.barren_bytes += len(block)
        others = []
        others_start = 0
        offset = skip_blank_lines(block, 0)
        while offset < len(block):
            if not self.recognised and not self._lines_before_skimming:
                offset = self._skim(block, offset)
            elif self.has_timed_line and not self._waiting:
                others.append(block[others_start:offset])
                offset = others_start = self._read_timed_lines(block, offset)
            offset = skip_blank_lines(block, offset)
            if offset < len(block):
                line, offset = line_at(block, offset)
                self._read_line(line)
        return b"".join([*others, block[others_start:]])

    def _read_timed_lines(self, block: bytes, start: int) -> int:
        end: int = self._decoder.feed(block, start)
        if end > start:
            self._saw_timed(block[block.rfind(b"\n", 0, end - 1) + 1 : end - 1])
        return end

    def _skim(self, block: bytes, start: int) -> int:
        """Return where the next line that may be a timed one begins, and count those before."""
        found = _MAYBE_TIMED.search(block, start)
        end = max(block.rfind(b"\n", 0, found.start()) + 1, start) if found else len(block)
        self._skimmed += block.count(b"\n", start, end)
        if self._skimmed_is_exact and _UNCOUNTED.search(block, start, end):
            self._skimmed_is_exact = False
        return end

    def _read_line(self, raw: bytes) -> None:
        is_skimming = not self.recognised and not self._lines_before_skimming
        self._lines_before_skimming = max(self._lines_before_skimming - 1, 0)
        line = tidy(raw)
        is_rare = bool(line) and self._finder.rare(line, self._previous, None) is not None
        even = evenly_spaced(line)
        timed = None if is_rare else self._finder.timed(even)
        if timed:
            if not self.has_timed_line and not self._has_begun:
                self._set_clock(decode(even[: timed.start]), timed.row[0])
            self._resolve(even)
            self._decoder.feed(even[timed.start :] + b"\n", 0)
            self._saw_timed(even)
        elif is_skimming:
            self._skimmed += bool(line)
        else:
            if not self.has_timed_line and _DATED.search(raw, 0, MAX_UNKNOWN_TEXT):
                self._date_line = decode(raw[:MAX_UNKNOWN_TEXT])
            if line:
                self._wait(line, is_rare=is_rare)

    def _set_clock(self, prefix: str, time_ns: int) -> None:
        """Tie the driver's clock to the date that the logger put before the first timed line."""
        wall = stamps.find_wall_time(prefix)
        unix_ns = wall.in_local_zone() if wall else None
        if wall is None:
            wall = stamps.find_time_on(self._date_line, prefix)
            unix_ns = wall.in_local_zone() if wall else None
            began = stamps.find_wall_time(self._date_line)
            if wall and unix_ns and began and wall.of_day_ns < began.of_day_ns - HOUR_NS:
                unix_ns += DAY_NS  # midnight has passed
        if wall is None or unix_ns is None:
            return
        self.header = attrs.evolve(self.header, start_ns=time_ns, start_unix_ns=unix_ns)
        if wall.zone_ns is None:
            self.header.settings["assumed_zone"] = True

    def _saw_timed(self, line: bytes) -> None:
        self._previous = line
        self.recognised = self.has_timed_line = True
        self.barren_bytes = self._passed = 0

    def _wait(self, line: bytes, *, is_rare: bool) -> None:
        if is_rare:
            self.recognised, self.barren_bytes = True, 0
        elif len(line) > MAX_UNKNOWN_TEXT:
            line = line[:MAX_UNKNOWN_TEXT] + b"..."
        if len(self._waiting) >= MAX_WAITING:
            self.settle()
        self._waiting.append(line)
        if self._previous and len(self._waiting) == 1 and not self._passed:
            self.settle()  # no later line can be nearer

    def settle(self) -> None:
        """Wait no longer for the next timed line."""
        if self.recognised:
            self._resolve(None)

    def _resolve(self, following: bytes | None) -> None:
        count = len(self._waiting)
        for index, line in enumerate(self._waiting):
            is_nearer_next = self._previous is None or count - index < self._passed + index + 1
            neighbour = following if following and is_nearer_next else self._previous
            timed = self._finder.timed(neighbour) if neighbour else None
            time_ns = timed.row[0] if timed else None
            record = self._finder.rare(line, neighbour, time_ns)
            self._decoder.add(record or self._keep(line, neighbour, time_ns))
        self._passed += count
        self._waiting.clear()
        if self._skimmed:
            skimmed = self._skimmed if self._skimmed_is_exact else None
            self._decoder.add(Lost(time_ns=None, where="log", count=skimmed, kinds=("unknown",)))
            self._unknown += skimmed or 0
            self._skimmed = 0

    def _keep(self, line: bytes, neighbour: bytes | None, time_ns: int | None) -> Unknown:
        line = self._finder.without_prefix(line, neighbour)
        self._unknown += 1
        self._first_unknown = self._first_unknown or decode(line[:60])
        return Unknown(time_ns=time_ns, text=decode(line))

    def gap(self) -> None:
        """Note that lines are missing here."""
        self.settle()
        self._decoder.add(Lost(time_ns=self._latest_ns, where="file"))

    def take(self) -> Iterator[Batch]:
        """Yield the records that are ready."""
        if not self._decoder.count():
            return
        if not self._has_begun:
            self._has_begun = True
            yield Batch(header=self.header)
        yield self._decoder.take().with_origin(self.header)

    def finish(self, *, complete: bool) -> Iterator[Batch]:
        """Yield the rest, and the end of the trace."""
        self.settle()
        yield from self.take()
        yield Batch(header=self.header, end=End(time_ns=self._latest_ns, complete=complete))

    def take_warning(self, name: str) -> str | None:
        """Return a line about the lines of this file that could not be decoded."""
        count, first = self._unknown, self._first_unknown
        self._unknown, self._first_unknown = 0, ""
        if not count:
            return None
        return (
            f"{name}: kept {plural(count, 'line')} that we cannot decode as 'unknown', the first "
            f'being "{first}"; start a line with # to skip it'
        )
