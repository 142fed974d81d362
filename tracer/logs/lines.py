"""Bytes in whatever encoding and pieces, and whole UTF-8 lines out. Also fast ways through them."""

import codecs
import re
from collections.abc import Iterable, Iterator

MAX_LINE = 64 * 1024  # more of a line than this is not looked at

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_INVISIBLE = re.compile(
    rb"""\x1b\[[0-?]*[ -/]*[@-~] | \x1b[()][0-Z]    # colours
    | \x1b\][^\a\x1b]*(?:\a|\x1b\\)               # window titles
    | \xef\xbb\xbf | \xe2\x80\x8b | \x1a\Z        # byte-order marks, zero widths, DOS's end
    """,
    re.VERBOSE,
)
_BLANK_LINES = re.compile(rb"[ \t\n]*\n")


class LineSplitter:
    """Turns one file's bytes into blocks of whole lines, each of which ends in a newline.

    `junk_bytes` counts what was thrown away since the last line ended: NULs, and the ends of
    lines that are too long.
    """

    def __init__(self) -> None:
        self.junk_bytes = 0
        self._opening: bytes | None = b""  # the first bytes, until they show the encoding
        self._transcoder: codecs.IncrementalDecoder | None = None
        self._rest = b""

    def feed(self, data: bytes) -> bytes:
        """Return the lines that these bytes complete."""
        self.junk_bytes += len(data)
        data = self._transcode(data)
        if b"\0" in data:
            data = data.replace(b"\0", b"")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        end = data.rfind(b"\n") + 1
        if not end:
            self._rest += data[: MAX_LINE - len(self._rest)]
            return b""
        block = self._rest + data[:end]
        self._rest = data[end : end + MAX_LINE]
        self.junk_bytes = 0
        return block

    def take_rest(self) -> bytes:
        """Return the last line, which has no newline of its own, and forget it."""
        rest, self._rest = self._rest, b""
        return rest + b"\n" if rest else b""

    def _transcode(self, data: bytes) -> bytes:
        if self._opening is not None:
            data = self._opening + data
            if any(mark.startswith(data) and mark != data for mark in _BYTE_ORDER_MARKS):
                self._opening = data
                return b""
            self._opening = None
            for mark, encoding in _BYTE_ORDER_MARKS.items():
                if data.startswith(mark):
                    self._transcoder = codecs.getincrementaldecoder(encoding)("replace")
                    break
        if self._transcoder is None:
            return data
        return self._transcoder.decode(data).encode()


def visible(line: bytes) -> bytes:
    """Return a line without what a terminal or an editor added and nobody sees."""
    return _INVISIBLE.sub(b"", line).replace(b"\xc2\xa0", b" ")


def skip_blank_lines(block: bytes, offset: int) -> int:
    """Return where the next line with something on it begins."""
    blank = _BLANK_LINES.match(block, offset)
    return blank.end() if blank else offset


def line_at(block: bytes, start: int) -> tuple[bytes, int]:
    """Return the line that begins at `start`, cut to the limit, and where the next one begins."""
    end = block.index(b"\n", start)
    return block[start : min(end, start + MAX_LINE)], end + 1


def lines_with(block: bytes, keywords: Iterable[bytes], offset: int = 0) -> Iterator[int]:
    """Yield where each line with one of the keywords begins, in order, from `offset` on.

    This is what makes other programs' lines cheap: they are only ever passed over by `find`.
    """
    starts = set()
    for keyword in keywords:
        found = block.find(keyword, offset)
        while found >= 0:
            starts.add(block.rfind(b"\n", 0, found) + 1)
            found = block.find(keyword, block.index(b"\n", found))
    yield from sorted(starts)
