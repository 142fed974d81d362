"""The little that unwinding needs of a 64-bit ELF file, read piece by piece.

The file is another process's, so every length is bounded, and damage raises ValueError.
"""

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

MAX_HEADERS = 256
MAX_NOTE_BYTES = 4096
MAX_SYMBOL_BYTES = 4 << 20

_MAGIC = b"\x7fELF\x02\x01"  # with 64-bit words, little-endian
_FILE_HEADER = struct.Struct("<32xQQ8xH2xH2x")  # where segments and sections are, and how many
_SEGMENT = struct.Struct("<I4xQQ8xQ16x")
_SECTION = struct.Struct("<4xI16xQQI20x")  # type, offset, size, and the section it is linked to
_SYMBOL = struct.Struct("<I2xHQQ")
_NOTE = struct.Struct("<III")
_PT_LOAD, _PT_NOTE, _PT_GNU_EH_FRAME = 1, 4, 0x6474E550
_SHT_DYNSYM = 11
_NT_GNU_BUILD_ID = 3


class _Segment(NamedTuple):
    type: int
    offset: int
    address: int
    size: int


class Symbol(NamedTuple):
    """Where an exported function or variable lies in the file's image."""

    address: int
    size: int


class ElfFile:
    """An open file, whose descriptor the caller owns.

    An address "in the image" is one as the file gives it, before the loader has moved it.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        header = self._read(0, _FILE_HEADER.size)
        if not header.startswith(_MAGIC):
            raise ValueError("not a 64-bit ELF file")
        segments_at, self._sections_at, segments, self._sections = _FILE_HEADER.unpack(header)
        table = self._read(segments_at, min(segments, MAX_HEADERS) * _SEGMENT.size)
        self._segments = [_Segment(*row) for row in _SEGMENT.iter_unpack(table)]
        addresses = [segment.address for segment in self._of_type(_PT_GNU_EH_FRAME)]
        self.eh_frame_header = addresses[0] if addresses else None

    def address_of(self, offset: int) -> int:
        """Return the address in the image of an offset in the file."""
        for segment in self._of_type(_PT_LOAD):
            if 0 <= offset - segment.offset < segment.size:
                return offset - segment.offset + segment.address
        raise ValueError("an offset that is not loaded")

    def read_image(self, address: int, length: int) -> bytes:
        """Return the bytes at an address in the image."""
        for segment in self._of_type(_PT_LOAD):
            if 0 <= address - segment.address < segment.size:
                return self._read(address - segment.address + segment.offset, length)
        raise ValueError("an address that is not in the file")

    def build_id(self) -> str | None:
        """Return the id that the linker gave this build, in hex."""
        for segment in self._of_type(_PT_NOTE):
            notes = self._read(segment.offset, min(segment.size, MAX_NOTE_BYTES))
            at = 0
            while at + _NOTE.size <= len(notes):
                name_bytes, value_bytes, kind = _NOTE.unpack_from(notes, at)
                name_at = at + _NOTE.size
                value_at = name_at + _padded(name_bytes)
                if kind == _NT_GNU_BUILD_ID and notes[name_at:value_at] == b"GNU\0":
                    return notes[value_at : value_at + min(value_bytes, 64)].hex()
                at = value_at + _padded(value_bytes)
        return None

    def exports(self, *names: str) -> dict[str, Symbol]:
        """Return those of the named symbols that this file defines and exports."""
        table = self._read(self._sections_at, min(self._sections, MAX_HEADERS) * _SECTION.size)
        sections = list(_SECTION.iter_unpack(table))
        found = {}
        for kind, offset, size, link in sections:
            if kind != _SHT_DYNSYM or link >= len(sections):
                continue
            _, strings_offset, strings_size, _ = sections[link]
            strings = self._read(strings_offset, min(strings_size, MAX_SYMBOL_BYTES))
            rows = self._read(offset, min(size, MAX_SYMBOL_BYTES) // _SYMBOL.size * _SYMBOL.size)
            wanted = tuple(name.encode() + b"\0" for name in names)
            for name_at, section, address, length in _SYMBOL.iter_unpack(rows):
                if section and strings.startswith(wanted, name_at):
                    name = strings[name_at : strings.index(b"\0", name_at)].decode()
                    found[name] = Symbol(address, length)
            break
        return found

    def _of_type(self, kind: int) -> Iterator[_Segment]:
        return (segment for segment in self._segments if segment.type == kind)

    def _read(self, offset: int, length: int) -> bytes:
        data = os.pread(self._fd, length, offset) if offset < 1 << 62 else b""
        if len(data) < length:
            raise ValueError("the file is cut short")
        return data


def _padded(length: int) -> int:
    return (length + 3) // 4 * 4
