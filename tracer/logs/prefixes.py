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
    """Return the line without colours, padding or quotes. Of a comment nothing is left."""
    line = visible(line).strip()
    if line.startswith((b"#", b"//")):
        return b""
    quoted = _QUOTED.search(line)  # as in a Python repr, or Docker's JSON
    if quoted and not decode_rare(line, None, None):
        line = (line[: quoted.start()] + b" " + quoted[2].replace(b"\\u003e", b">")).strip()
    return _SPELLED_NUL.sub(b"", line)


def evenly_spaced(line: bytes) -> bytes:
    """Return the line with one blank for each run of blanks and tabs."""
    return _SPACES.sub(b" ", line)


class Finder:
    """Finds where the driver's own text begins in a line.

    A timed line cannot be mistaken. The others can: "epoch: 3 100" must not become a reset. So
    their prefix has to be like that of a `neighbour`, a timed line near them. Where there is
    none, it has to hold a timestamp, or be that of an earlier reset whose cause we know.
    """

    def __init__(self, page_size: int) -> None:
        self._lines = TimedLines(page_size, True, TIMED_CODES)
        self._last: tuple[bytes, Timed | None] = b"", None
        self._proven: bytes | None = None

    def timed(self, line: bytes) -> Timed | None:
        """Decode a line that carries its own time. The same one is often asked for again."""
        if line != self._last[0]:
            self._last = line, self._lines.match(line)
        return self._last[1]

    def rare(self, line: bytes, neighbour: bytes | None, time_ns: int | None) -> Record | None:
        """Decode one of the other lines, and give it `time_ns` unless it has a time."""
        spellings = [line]
        if b"\t" in line:  # a task's name may hold a tab, so it is tried as it stands first
            spellings.append(evenly_spaced(line))
        for text in spellings:
            for start in self._starts(text, neighbour):
                record = decode_rare(text[start:], None, None)
                if record and self._is_credible(record, text, start, neighbour):
                    is_timed = type(record) is Dropped
                    return record if is_timed else attrs.evolve(record, time_ns=time_ns)
        return None

    def without_prefix(self, line: bytes, neighbour: bytes | None) -> bytes:
        """Cut the prefix off a line that we cannot decode, if it looks like the driver's."""
        start = self._after_prefix(line, neighbour)
        return line[start:] if _ID.match(line, start) else line

    def _is_credible(
        self, record: Record, line: bytes, start: int, neighbour: bytes | None
    ) -> bool:
        cause = getattr(record, "cause", None)
        if cause:
            if not cause.startswith(_CAUSES):
                # A line's number, as `cat -n` puts it, must not make the rest a reset's cause.
                return not start and not self._lines.match(evenly_spaced(line))
            self._proven = line[:start]
        if not start or line[:start] == self._proven:
            return True
        if neighbour:
            timed = self.timed(neighbour)
            return timed is not None and timed.start > 0
        return bool(_TIMESTAMP.search(line, 0, start))

    def _after_prefix(self, line: bytes, neighbour: bytes | None) -> int:
        """Return where the line starts if its prefix has as many words as a timed line's, or 0."""
        timed = self.timed(neighbour) if neighbour else None
        if neighbour is None or timed is None:
            return 0
        prefix, offset = neighbour[: timed.start], 0
        if not prefix[-1:].isspace():
            return 0
        for _ in prefix.split():
            word = _WORD.match(line, offset)
            if not word:
                return 0
            offset = word.end()
        return offset

    def _starts(self, line: bytes, neighbour: bytes | None) -> Iterator[int]:
        """Yield where the driver's text may begin, the likeliest first."""
        start = self._after_prefix(line, neighbour)
        if start:
            yield start
        yield 0
        yield from (found.end() for found in _PREFIX_END.finditer(line, 0, MAX_PREFIX))
