"""Finding the driver's line inside a line of a log, past what a logger or a terminal added."""

import re
from collections.abc import Iterator

import attrs

from tracer.kfd.lines import TIMED_CODES, Timed, TimedLines, decode_rare
from tracer.logs.lines import visible
from tracer.records import Dropped, Record

MAX_PREFIX = 1024

_SPELLED_NUL = re.compile(rb" (?:#000|\^@|\\u0000|\\x00|\\0+)\Z")  # that of a 6.12 restore
_SPACES = re.compile(rb"[ \t]+")
_QUOTED = re.compile(rb"""(?:\bb)?(["'])([1-9a-f] [0-9a-f][^"']{0,200}?)(?:\\r)?(?:\\n)?\1""")
_WORD = re.compile(rb"\S+\s*")
_PREFIX_END = re.compile(rb"(?:[:\]|>)\t,;=]| - |[:.][\d+Z]{1,20} )\s{0,80}(?=[1-4cde] [0-9a-f])")
_TIMESTAMP = re.compile(rb"\d:\d\d:\d\d|\d\.\d{6}")
_ID = re.compile(rb"(?![34] )[0-9a-f]{1,2} ")
_CAUSES = ("job hang", "RAS error", "MES hang", "HWS hang", "user ", "unknown")


def tidy(line: bytes) -> bytes:
    """The line without colours, padding or quotes. Of a comment nothing is left."""
    line = visible(line).strip()
    if line.startswith((b"#", b"//")):
        return b""
    if (quoted := _QUOTED.search(line)) and not decode_rare(line, None, None):
        line = (line[: quoted.start()] + b" " + quoted[2].replace(b"\\u003e", b">")).strip()
    return _SPELLED_NUL.sub(b"", line)


def evenly_spaced(line: bytes) -> bytes:
    return _SPACES.sub(b" ", line)


class Finder:
    """A timed line cannot be mistaken. The others can: "epoch: 3 100" must not become a reset.

    So their prefix has to be like that of a `neighbour`, a timed line near them. Where there is
    none, it has to hold a timestamp, or be that of an earlier reset whose cause we know.
    """

    def __init__(self, page_size: int) -> None:
        self._lines = TimedLines(page_size, True, TIMED_CODES)
        self._last: tuple[bytes, Timed | None] = b"", None
        self._proven: bytes | None = None

    def timed(self, line: bytes) -> Timed | None:
        if line != self._last[0]:
            self._last = line, self._lines.match(line)
        return self._last[1]

    def rare(self, line: bytes, neighbour: bytes | None, time_ns: int | None) -> Record | None:
        for text in dict.fromkeys([line, evenly_spaced(line)] if b"\t" in line else [line]):
            for start in self._starts(text, neighbour):
                record = decode_rare(text[start:], None, None)
                if record and self._is_credible(record, text, start, neighbour):
                    is_timed = type(record) is Dropped
                    return record if is_timed else attrs.evolve(record, time_ns=time_ns)
        return None

    def without_prefix(self, line: bytes, neighbour: bytes | None) -> bytes:
        """For a line that we cannot decode, but that looks like one of the driver's."""
        start = self._after_prefix(line, neighbour)
        return line[start:] if _ID.match(line, start) else line

    def _is_credible(
        self, record: Record, line: bytes, start: int, neighbour: bytes | None
    ) -> bool:
        if cause := getattr(record, "cause", None):
            if not cause.startswith(_CAUSES):
                # A line's number, as `cat -n` puts it, must not make the rest a reset's cause.
                return not start and not self._lines.match(evenly_spaced(line))
            self._proven = line[:start]
        if not start or line[:start] == self._proven:
            return True
        if neighbour:
            return bool((timed := self.timed(neighbour)) and timed.start)
        return bool(_TIMESTAMP.search(line, 0, start))

    def _after_prefix(self, line: bytes, neighbour: bytes | None) -> int:
        """Where the line starts, if its prefix has as many words as a timed line's. Else 0."""
        if not neighbour or not (timed := self.timed(neighbour)):
            return 0
        prefix, offset = neighbour[: timed.start], 0
        for _ in prefix.split() if prefix[-1:].isspace() else ():
            if not (word := _WORD.match(line, offset)):
                return 0
            offset = word.end()
        return offset

    def _starts(self, line: bytes, neighbour: bytes | None) -> Iterator[int]:
        if start := self._after_prefix(line, neighbour):
            yield start
        yield 0
        yield from (found.end() for found in _PREFIX_END.finditer(line, 0, MAX_PREFIX))
