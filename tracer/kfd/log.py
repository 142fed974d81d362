"""A text log of driver lines, as people really keep them. Bytes in, batches out."""

import codecs
import re
from collections.abc import Iterator

import attrs

from tracer.errors import InputError
from tracer.kfd.decoder import Decoder
from tracer.kfd.lines import TIMED_CODES, TimedLines, decode_rare
from tracer.records import Dropped, Lost, Record, ResetEnd, ResetStart, Unknown
from tracer.records.batch import Batch
from tracer.text import decode, format_size, plural

MAX_LINE = 64 * 1024  # more of a line than this is not looked at
MAX_UNKNOWN_TEXT = 1024
MAX_WAITING = 10_000  # lines that wait for the next timed one, to know their time
MAX_BARREN_BYTES = 64 << 20  # with no driver line among them

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Colours and window titles, byte-order marks, zero-width spaces, and DOS's end of file.
_INVISIBLE = re.compile(
    rb"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\a\x1b]*(?:\a|\x1b\\)|\xef\xbb\xbf|\xe2\x80\x8b|\x1a\Z"
)
_SPACES = re.compile(rb"(?:[ \t]|\xc2\xa0)+")
_QUOTED = re.compile(rb"""(["'])(.*?)(?:\\n)?\1,?""", re.DOTALL)
_WORD = re.compile(rb"\S+\s*")
# Where a logger's prefix may end, when no timed line shows it: after punctuation or a timestamp.
_PREFIX_END = re.compile(rb"(?:[:\]|>)\t,;=]| - |[:.][\d+Z]+ )\s*(?=[1-4cde] [0-9a-f])")
_CAUSES = ("job hang", "RAS error", "MES hang", "HWS hang", "user ", "unknown")
_ID = re.compile(rb"(?![34] )[0-9a-f]{1,2} ")


def _tidy(line: bytes) -> bytes:
    line = _INVISIBLE.sub(b"", line).replace(b"\xc2\xa0", b" ").strip()
    return quoted[2].strip() if (quoted := _QUOTED.fullmatch(line)) else line


class Log:
    """A line with no time of its own gets that of the nearest timed line; of two, the earlier."""

    def __init__(self, name: str, page_size: int) -> None:
        self.has_driver_line = False
        self._name = name
        self._decoder = Decoder(page_size, prefixed=True)
        self._reference = TimedLines(page_size, True, TIMED_CODES)
        self._transcoder: codecs.IncrementalDecoder | None = None
        self._opening: bytes | None = b""  # the first bytes, until they show the encoding
        self._rest = b""
        self._waiting: list[bytes] = []
        self._passed = 0  # lines since the last timed one that wait no longer
        self._previous: bytes | None = None  # the last timed line
        self._barren_bytes = self._unkept = self._unknown = 0
        self._first_unknown = ""

    @property
    def latest_ns(self) -> int | None:
        return None if (latest := self._decoder.latest_ns()) < 0 else latest

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def feed(self, data: bytes) -> None:
        self._barren_bytes += len(data)
        data = self._transcode(data)
        if b"\0" in data:
            data = data.replace(b"\0", b"")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        offset = 0
        while (end := data.find(b"\n", offset)) >= 0:
            if not self._rest and not self._waiting:
                start, offset = offset, self._decoder.feed(data, offset)
                if offset > start:
                    self._saw_timed(data[data.rfind(b"\n", 0, offset - 1) + 1 : offset - 1])
                    if (end := data.find(b"\n", offset)) < 0:
                        break
            self._line(self._rest + data[offset : min(end, offset + MAX_LINE - len(self._rest))])
            self._rest, offset = b"", end + 1
        self._rest += data[offset : offset + MAX_LINE - len(self._rest)]
        if self._barren_bytes > MAX_BARREN_BYTES:
            raise InputError(
                f"{self._name} has no driver line in {format_size(MAX_BARREN_BYTES)} on end: "
                "check that it is the right file, or pick out the driver's lines with grep"
            )

    def _transcode(self, data: bytes) -> bytes:
        if self._opening is not None:
            data = self._opening + data
            if any(mark.startswith(data) and mark != data for mark in _MARKS):
                self._opening = data
                return b""
            self._opening = None
            if encoding := next((e for mark, e in _MARKS.items() if data.startswith(mark)), None):
                self._transcoder = codecs.getincrementaldecoder(encoding)("replace")
        return self._transcoder.decode(data).encode() if self._transcoder else data

    def _saw_timed(self, line: bytes) -> None:
        self._previous, self.has_driver_line = line, True
        self._barren_bytes = self._passed = 0

    def _line(self, line: bytes) -> None:
        line = _tidy(line)
        if not line or line.startswith((b"#", b"//")):
            return
        if self._reference.match(even := _SPACES.sub(b" ", line)):
            self._resolve(even)
            self._decoder.feed(even + b"\n", 0)
            self._saw_timed(even)
            return
        if self._decode(line, self._previous, None):
            self.has_driver_line, self._barren_bytes = True, 0
        elif len(line) > MAX_UNKNOWN_TEXT:
            line = line[:MAX_UNKNOWN_TEXT] + b"..."
        if len(self._waiting) >= MAX_WAITING:
            if not self.has_driver_line:  # nothing is given out of what may be no log at all
                self._unkept += 1
                return
            self.settle()
        self._waiting.append(line)
        if self._previous and len(self._waiting) == 1 and not self._passed:
            self.settle()  # no later line can be nearer

    def settle(self) -> None:
        """Wait no longer for the next timed line."""
        if self.has_driver_line:
            self._resolve(None)

    def _resolve(self, following: bytes | None) -> None:
        count = len(self._waiting)
        for index, line in enumerate(self._waiting):
            later = self._previous is None or count - index < self._passed + index + 1
            neighbour = following if following and later else self._previous
            timed = self._reference.match(neighbour) if neighbour else None
            time_ns = timed.row[0] if timed else None
            self._decoder.add(
                self._decode(line, neighbour, time_ns) or self._keep(line, neighbour, time_ns)
            )
        self._passed += count
        self._waiting.clear()
        if self._unkept:
            self._decoder.add(
                Lost(time_ns=None, where="log", count=self._unkept, kinds=("unknown",))
            )
            self._unknown, self._unkept = self._unknown + self._unkept, 0

    def _after_prefix(self, line: bytes, neighbour: bytes | None) -> int:
        """Where the line starts, if its prefix has as many words as a timed line's. Else 0."""
        timed = self._reference.match(neighbour) if neighbour else None
        if not neighbour or not timed:
            return 0
        prefix = neighbour[: timed.start]
        if not prefix[-1:].isspace():
            return 0
        offset = 0
        for _ in prefix.split():
            if not (word := _WORD.match(line, offset)):
                return 0
            offset = word.end()
        return offset

    def _starts(self, line: bytes, neighbour: bytes | None) -> Iterator[int]:
        yield self._after_prefix(line, neighbour)
        yield 0
        yield from (found.end() for found in _PREFIX_END.finditer(line, 0, MAX_UNKNOWN_TEXT))

    def _decode(self, line: bytes, neighbour: bytes | None, time_ns: int | None) -> Record | None:
        for start in self._starts(line, neighbour):
            record = decode_rare(line[start:], None, None)
            # "3 10 anything" is too likely a thing to find in the middle of some other line.
            cause = record.cause if isinstance(record, ResetStart | ResetEnd) else None
            if start and cause and not cause.startswith(_CAUSES):
                continue
            if record:
                return record if type(record) is Dropped else attrs.evolve(record, time_ns=time_ns)
        return None

    def _keep(self, line: bytes, neighbour: bytes | None, time_ns: int | None) -> Unknown:
        if _ID.match(line, start := self._after_prefix(line, neighbour)):
            line = line[start:]
        self._unknown += 1
        self._first_unknown = self._first_unknown or decode(line[:60])
        return Unknown(time_ns=time_ns, text=decode(line))

    def gap(self) -> None:
        """Bytes are missing here, so the line that they cut cannot be trusted."""
        self._rest = b""
        self.settle()
        self._decoder.add(Lost(time_ns=self.latest_ns, where="file"))

    def count(self) -> int:
        return self._decoder.count() if self.has_driver_line else 0

    def take(self) -> Batch:
        return self._decoder.take()

    def finish(self, *, whole: bool) -> str | None:
        """Take the last line, if the log is `whole`. Returns a warning about undecoded lines."""
        if whole:
            self._line(self._rest)
        self._rest = b""
        self.settle()
        if not self._unknown:
            return None
        return (
            f"{self._name}: kept {plural(self._unknown, 'line')} that we cannot decode as "
            f"'unknown', the first being \"{self._first_unknown}\"; start a line with # to skip it"
        )
