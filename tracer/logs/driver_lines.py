"""A text log of driver lines, as people really keep them. Bytes in, batches out."""

import codecs

from tracer.errors import InputError
from tracer.kfd.decoder import Decoder
from tracer.logs.prefixes import Finder, evenly_spaced, tidy
from tracer.records import Lost, Unknown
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


class Log:
    """A line with no time of its own gets that of the nearest timed line; of two, the earlier."""

    def __init__(self, name: str, page_size: int) -> None:
        self.has_driver_line = False
        self._name = name
        self._decoder = Decoder(page_size, prefixed=True)
        self._finder = Finder(page_size)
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
        if not (line := tidy(line)):
            return
        is_rare = self._finder.rare(line, self._previous, None) is not None
        if not is_rare and (timed := self._finder.timed(even := evenly_spaced(line))):
            self._resolve(even)
            self._decoder.feed(even[timed.start :] + b"\n", 0)
            self._saw_timed(even)
            return
        if is_rare:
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
            timed = self._finder.timed(neighbour) if neighbour else None
            time_ns = timed.row[0] if timed else None
            self._decoder.add(
                self._finder.rare(line, neighbour, time_ns) or self._keep(line, neighbour, time_ns)
            )
        self._passed += count
        self._waiting.clear()
        if self._unkept:
            self._decoder.add(
                Lost(time_ns=None, where="log", count=self._unkept, kinds=("unknown",))
            )
            self._unknown, self._unkept = self._unknown + self._unkept, 0

    def _keep(self, line: bytes, neighbour: bytes | None, time_ns: int | None) -> Unknown:
        line = self._finder.without_prefix(line, neighbour)
        self._unknown += 1
        self._first_unknown = self._first_unknown or decode(line[:60])
        return Unknown(time_ns=time_ns, text=decode(line))

    def next_file(self, name: str) -> None:
        """The log goes on in another file, which has its own encoding and its own warning."""
        self._name, self._opening, self._transcoder = name, b"", None
        self._unknown, self._first_unknown = 0, ""

    def gap(self) -> None:
        """Bytes are missing here, so the line that they cut cannot be trusted."""
        self._rest = b""
        self.settle()
        self._decoder.add(Lost(time_ns=self.latest_ns, where="file"))

    def count(self) -> int:
        return self._decoder.count() if self.has_driver_line else 0

    def take(self) -> Batch:
        return self._decoder.take()

    def finish(self, *, whole: bool, continued: bool) -> str | None:
        """Take the last line, if the log is `whole`. Returns a warning about undecoded lines."""
        if whole:
            self._line(self._rest)
        self._rest = b""
        if not continued:
            self.settle()
        if not self._unknown:
            return None
        return (
            f"{self._name}: kept {plural(self._unknown, 'line')} that we cannot decode as "
            f"'unknown', the first being \"{self._first_unknown}\"; start a line with # to skip it"
        )
