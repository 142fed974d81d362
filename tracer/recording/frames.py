"""The envelope `["tracer", size, crc32, body]`, and finding the next one after damage."""

import struct
import zlib
from collections.abc import Iterator

from tracer.errors import InputError

MAGIC = b"\x94\xa6tracer\xce"
_SIZES = struct.Struct(">IBI")
PREFIX_BYTES = len(MAGIC) + _SIZES.size
MAX_BODY = 4 << 20
MAX_DAMAGE = 1 << 30  # bytes on end with no frame among them


def wrap(body: bytes) -> bytes:
    return MAGIC + _SIZES.pack(len(body), 0xCE, zlib.crc32(body)) + body


class Effort:
    """Bounds the work spent on false starts, so that no input takes quadratic time."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._left = 64 << 20

    def earn(self, size: int) -> None:
        self._left += 8 * size

    def waste(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise too_damaged(self._name)


def too_damaged(name: str) -> InputError:
    return InputError(f"{name} is too damaged to read any further: get another copy of it")


class Scanner:
    """Yields each sound frame's body, and None where a stretch of damage ends."""

    def __init__(self, name: str) -> None:
        self.is_cut = False  # the input ended inside a frame
        self._name = name
        self._effort = Effort(name)
        self._buffer = bytearray()
        self._skipped = 0

    def feed(self, data: bytes) -> Iterator[bytes | None]:
        self._effort.earn(len(data))
        self._buffer += data
        return self._scan(last=False)

    def finish(self) -> Iterator[bytes | None]:
        """No more follows directly, so a frame that waits for bytes will not get them."""
        yield from self._scan(last=True)
        self.is_cut = bool(self._buffer)
        self._buffer.clear()
        if self._skipped:
            self._skipped = 0
            yield None

    def _scan(self, *, last: bool) -> Iterator[bytes | None]:
        buffer = self._buffer
        while buffer:
            if not MAGIC.startswith(buffer[: len(MAGIC)]):
                self._skip()
                continue
            if len(buffer) < PREFIX_BYTES:
                return
            size, marker, crc = _SIZES.unpack_from(buffer, len(MAGIC))
            if marker != 0xCE or size > MAX_BODY:
                self._skip()
            elif len(buffer) < PREFIX_BYTES + size:
                if not last or buffer.find(MAGIC, 1) < 0:
                    return
                self._skip()  # its size is wrong, and it hides the frames after it
            else:
                with memoryview(buffer) as view:
                    body = bytes(view[PREFIX_BYTES : PREFIX_BYTES + size])
                if zlib.crc32(body) != crc:
                    self._effort.waste(size)
                    self._skip()
                    continue
                del buffer[: PREFIX_BYTES + size]
                if self._skipped:
                    self._skipped = 0
                    yield None
                yield body

    def _skip(self) -> None:
        if (start := self._buffer.find(MAGIC, 1)) < 0:
            start = max(1, len(self._buffer) - len(MAGIC) + 1)
        del self._buffer[:start]
        self._skipped += start
        if self._skipped > MAX_DAMAGE:
            raise too_damaged(self._name)
