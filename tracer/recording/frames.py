"""The envelope `["tracer", size, crc32, body]`, and finding the next one after damage."""

import struct
import zlib
from collections.abc import Iterator

from tracer.errors import InputError

# In msgpack: an array of four, the text "tracer", and the start of a uint32.
MAGIC = b"\x94\xa6tracer\xce"
_UINT32 = 0xCE
_SIZES = struct.Struct(">IBI")  # the size, the start of another uint32, and the checksum
PREFIX_BYTES = len(MAGIC) + _SIZES.size
MAX_BODY = 4 << 20
MAX_DAMAGE = 1 << 30  # bytes on end with no frame among them

_FREE_WASTE_BYTES = 64 << 20
_WASTE_PER_BYTE = 8


def wrap(body: bytes) -> bytes:
    """Make a frame of a packed body."""
    return MAGIC + _SIZES.pack(len(body), _UINT32, zlib.crc32(body)) + body


class Effort:
    """Bounds the work spent on false starts, so that no input takes quadratic time."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._left = _FREE_WASTE_BYTES

    def earn(self, size_bytes: int) -> None:
        """Allow more work, for input that has arrived."""
        self._left += _WASTE_PER_BYTE * size_bytes

    def waste(self, size_bytes: int) -> None:
        """Count bytes that were checked in vain. Raises InputError once there are too many."""
        self._left -= size_bytes
        if self._left < 0:
            raise _too_damaged(self._name)


def _too_damaged(name: str) -> InputError:
    return InputError(f"{name} is too damaged to read any further", remedy="get another copy of it")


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
        try:
            yield from self._find_bodies(last=last)
        except InputError:
            yield None  # so that whoever gathers bodies gives out those from before the damage
            raise

    def _find_bodies(self, *, last: bool) -> Iterator[bytes | None]:
        buffer = self._buffer
        while buffer:
            if not buffer.startswith(MAGIC) and not MAGIC.startswith(buffer[: len(MAGIC)]):
                self._skip()
                continue
            if len(buffer) < PREFIX_BYTES:
                return
            size, marker, crc = _SIZES.unpack_from(buffer, len(MAGIC))
            end = PREFIX_BYTES + size
            if marker != _UINT32 or size > MAX_BODY:
                self._skip()
                continue
            if len(buffer) < end:
                if not last or buffer.find(MAGIC, 1) < 0:
                    return
                self._skip()  # its size is wrong, and it hides the frames after it
                continue
            body = bytes(memoryview(buffer)[PREFIX_BYTES:end])
            if zlib.crc32(body) != crc:
                self._effort.waste(size)
                self._skip()
                continue
            del buffer[:end]
            if self._skipped:
                self._skipped = 0
                yield None
            yield body

    def _skip(self) -> None:
        start = next_start(self._buffer, MAGIC)
        del self._buffer[:start]
        self._skipped += start
        if self._skipped > MAX_DAMAGE:
            raise _too_damaged(self._name)


def next_start(buffer: bytearray, magic: bytes) -> int:
    """Return the first place after the beginning where `magic` is, or may prove to be."""
    start = buffer.find(magic, 1)
    if start < 0:
        return max(1, len(buffer) - len(magic) + 1)
    return start
