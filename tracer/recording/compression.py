"""zstd for writing; zstd, gzip, xz and bzip2 for reading, in bounded steps and past damage."""

import sys
import zlib
from collections.abc import Iterator
from typing import Any

from tracer.errors import InputError
from tracer.recording.frames import MAX_BODY, Effort

ZSTD = b"\x28\xb5\x2f\xfd"
GZIP, XZ, BZIP2 = b"\x1f\x8b\x08", b"\xfd7zXZ\0", b"BZh"
MAGICS = (ZSTD, GZIP, XZ, BZIP2)
_INPUT_STEP = 64 << 10
_OUTPUT_STEP = 1 << 20
_WINDOW_LOG = 27  # 128 MiB, which is also the zstd command's own limit


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd


def compress(frame: bytes) -> bytes:
    packed: bytes = _zstd().compress(frame, 1)
    return packed


class _Gzip:
    """zlib, with the interface that the other three share."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(31)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        plain = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        self.needs_input = len(plain) < max_length
        return plain


def _decompressor(magic: bytes) -> tuple[Any, type[Exception]]:
    if magic == ZSTD:
        zstd = _zstd()
        options = {zstd.DecompressionParameter.window_log_max: _WINDOW_LOG}
        return zstd.ZstdDecompressor(options=options), zstd.ZstdError
    if magic == GZIP:
        return _Gzip(), zlib.error
    if magic == XZ:
        import lzma

        return lzma.LZMADecompressor(memlimit=1 << _WINDOW_LOG), lzma.LZMAError
    import bz2

    return bz2.BZ2Decompressor(), OSError


class Inflater:
    """Yields plain bytes, and None at damage, after which it goes on from the next member."""

    def __init__(self, name: str, magic: bytes) -> None:
        try:
            _decompressor(magic)
        except ImportError as error:
            raise InputError(
                f"{name} is compressed, and this Python lacks {error.name}: decompress it first"
            ) from None
        self.is_cut = False  # the input ended inside a member
        self._magic = magic
        self._effort = Effort(name)
        self._member: Any = None
        self._error: type[Exception] = Exception
        # A damaged member may swallow those after it, so its bytes are kept to be searched again.
        self._buffer = bytearray()
        self._used = 0
        self._seeking = False

    def feed(self, data: bytes) -> Iterator[bytes | None]:
        self._effort.earn(len(data))
        self._buffer += data
        return self._inflate()

    def finish(self) -> Iterator[bytes | None]:
        while self._member and self._buffer.find(self._magic, 1) > 0:
            yield from self._give_up()
            yield from self._inflate()
        self.is_cut = bool(self._member) or (bool(self._buffer) and not self._seeking)

    def _inflate(self) -> Iterator[bytes | None]:
        buffer = self._buffer
        while self._used < len(buffer):
            if not self._member:
                if self._magic != ZSTD and not buffer[0]:  # padding, which their own tools allow
                    del buffer[: len(buffer) - len(buffer.lstrip(b"\0"))]
                    continue
                if not self._magic.startswith(buffer[: len(self._magic)]):
                    yield from self._give_up()
                    continue
                if len(buffer) < len(self._magic):
                    return
                self._member, self._error = _decompressor(self._magic)
            member, step = self._member, bytes(buffer[self._used : self._used + _INPUT_STEP])
            self._used += len(step)
            try:
                yield member.decompress(step, _OUTPUT_STEP)
                while not member.eof and not member.needs_input:
                    yield member.decompress(b"", _OUTPUT_STEP)
            except self._error:
                yield from self._give_up()
                continue
            if member.eof:
                del buffer[: self._used - len(member.unused_data)]
                self._member, self._used, self._seeking = None, 0, False
            elif self._used > 2 * MAX_BODY:  # a whole file in one member, so not one of ours
                del buffer[: self._used]
                self._used = 0

    def _give_up(self) -> Iterator[None]:
        self._effort.waste(self._used)
        if (start := self._buffer.find(self._magic, 1)) < 0:
            start = max(1, len(self._buffer) - len(self._magic) + 1)
        del self._buffer[:start]
        if self._member or not self._seeking:
            yield None
        self._member, self._used, self._seeking = None, 0, True
