"""zstd for writing; zstd, gzip, xz and bzip2 for reading, in bounded steps and past damage.

All four formats are a series of members that can be decompressed alone. Each of our frames is one
member, so after damage we search for the next member's magic number and carry on from there.
"""

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tracer.errors import InputError
from tracer.recording.frames import MAX_BODY, Effort, next_start

ZSTD = b"\x28\xb5\x2f\xfd"
GZIP = b"\x1f\x8b\x08"
XZ = b"\xfd7zXZ\0"
BZIP2 = b"BZh"
MAGICS = (ZSTD, GZIP, XZ, BZIP2)

_SMALL_MEMBER_BYTES = 64 << 10  # both compressed and plain
# A member that ends copies the rest of its step, and a false start is charged for all of it.
_FIRST_INPUT_STEP = 2 << 10
_INPUT_STEP = 64 << 10
_OUTPUT_STEP = 1 << 20
_WINDOW_LOG = 27  # 128 MiB, which is also zstd's own limit
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd


def compress(frame: bytes, level: int = 1) -> bytes:
    """Make one zstd member."""
    packed: bytes = _zstd().compress(frame, level)
    return packed


class _Gzip:
    """zlib, with the interface that the other three share."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(_GZIP_WINDOW_BITS)
        self.eof = False
        self.needs_input = True
        self.unused_data = b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        plain = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        self.needs_input = len(plain) < max_length
        return plain


class Codec(NamedTuple):
    """How to start on a member, and what it raises at damage."""

    start: Callable[[], Any]
    error: type[Exception]


def codec(magic: bytes) -> Codec:
    """Raises ImportError if this Python was built without the library."""
    if magic == ZSTD:
        return Codec(_zstd().ZstdDecompressor, _zstd().ZstdError)
    if magic == GZIP:
        return Codec(_Gzip, zlib.error)
    if magic == XZ:
        import lzma

        start = functools.partial(lzma.LZMADecompressor, memlimit=1 << _WINDOW_LOG)
        return Codec(start, lzma.LZMAError)
    import bz2

    return Codec(bz2.BZ2Decompressor, OSError)


class _SmallMembers:
    """Decompresses whole, small zstd members, of which a flight recorder writes one every second.

    Python's own zstd needs a new decompressor for each member, and making one costs three times as
    much as using it. The zstandard package can use one again, but cannot bound the output of a
    member that arrives in parts. So it gets only those that are whole and state their size.
    """

    def __init__(self) -> None:
        import zstandard

        self._decompress = zstandard.ZstdDecompressor().decompress
        self._plain_size = zstandard.frame_content_size
        self._member_size = _zstd().get_frame_size
        self._errors = zstandard.ZstdError, _zstd().ZstdError

    def take(self, buffer: bytearray) -> bytes:
        """Remove such members from the buffer's start, and return what they hold, if anything."""
        parts = []
        used = plain_bytes = 0
        with memoryview(buffer) as view, contextlib.suppress(*self._errors):
            while plain_bytes < _OUTPUT_STEP and buffer.startswith(ZSTD, used):
                with view[used : used + _SMALL_MEMBER_BYTES] as rest:
                    if not 0 < self._plain_size(rest) <= _SMALL_MEMBER_BYTES:
                        break
                    end = used + self._member_size(rest)
                parts.append(self._decompress(buffer[used:end]))
                plain_bytes += len(parts[-1])
                used = end
        del buffer[:used]
        return b"".join(parts)


class Inflater:
    """Yields plain bytes, and None at damage, after which it goes on from the next member."""

    def __init__(self, name: str, magic: bytes) -> None:
        try:
            self._codec = codec(magic)
            self._small_members = _SmallMembers() if magic == ZSTD else None
        except ImportError as error:
            raise InputError(
                f"{name} is compressed, and this Python lacks {error.name}",
                remedy="decompress it first",
            ) from None
        self.is_cut = False  # the input ended inside a member
        self._magic = magic
        self._effort = Effort(name)
        self._member: Any = None
        # A damaged member may swallow those after it, so its bytes are kept to be searched again.
        self._buffer = bytearray()
        self._used = 0  # of the buffer, by the member
        self._seeking = False

    def feed(self, data: bytes) -> Iterator[bytes | None]:
        self._effort.earn(len(data))
        self._buffer += data
        return _gathered(self._inflate())

    def finish(self) -> Iterator[bytes | None]:
        while self._member and self._buffer.find(self._magic, 1) > 0:
            yield from self._give_up()
            yield from self._inflate()
        self.is_cut = bool(self._member) or (bool(self._buffer) and not self._seeking)

    def _inflate(self) -> Iterator[bytes | None]:
        buffer = self._buffer
        while self._used < len(buffer):
            if not self._member and not buffer.startswith(self._magic):
                if self._magic != ZSTD and buffer[0] == 0:  # padding, which their own tools allow
                    del buffer[: len(buffer) - len(buffer.lstrip(b"\0"))]
                elif self._magic.startswith(buffer[: len(self._magic)]):
                    return  # the rest of the magic number has yet to come
                else:
                    yield from self._give_up()
                continue
            if not self._member and self._small_members:
                plain = self._small_members.take(buffer)
                if plain:
                    self._seeking = False
                    yield plain
                    continue
            member = self._member = self._member or self._codec.start()
            step_bytes = _INPUT_STEP if self._used else _FIRST_INPUT_STEP
            step = bytes(buffer[self._used : self._used + step_bytes])
            self._used += len(step)
            try:
                yield member.decompress(step, _OUTPUT_STEP)
                while not member.eof and not member.needs_input:
                    yield member.decompress(b"", _OUTPUT_STEP)
            except self._codec.error:
                yield from self._give_up()
                continue
            if member.eof:
                del buffer[: self._used - len(member.unused_data)]
                self._member, self._used, self._seeking = None, 0, False
            elif self._used > 2 * MAX_BODY:  # a whole file in one member, so not one of ours
                del buffer[: self._used]
                self._used = 0

    def _give_up(self) -> Iterator[None]:
        if self._member or not self._seeking:
            yield None
        self._effort.waste(self._used)  # which may raise, so what was gathered has gone out first
        del self._buffer[: next_start(self._buffer, self._magic)]
        self._member, self._used, self._seeking = None, 0, True


def _gathered(parts: Iterator[bytes | None]) -> Iterator[bytes | None]:
    """Join small parts, so that whoever takes them sees many frames at once."""
    held: list[bytes] = []
    held_bytes = 0
    for part in parts:
        if part is not None:
            held.append(part)
            held_bytes += len(part)
        if held and (part is None or held_bytes >= _OUTPUT_STEP):
            yield b"".join(held)
            held, held_bytes = [], 0
        if part is None:
            yield None
    if held:
        yield b"".join(held)
