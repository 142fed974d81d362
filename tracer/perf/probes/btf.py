"""Where the members of the kernel's structures lie, from the kernel's own description (BTF).

The offsets differ between builds of one version, so they cannot be kept in a table. The format
is in the kernel's Documentation/bpf/btf.rst: a list of types, numbered from 1, and their names.
"""

import struct
from collections.abc import Iterator

VMLINUX = "/sys/kernel/btf/vmlinux"

_MAGIC = 0xEB9F
_HEADER = struct.Struct("=H2xIIIII")
_TYPE = struct.Struct("=III")  # a member has the same shape
_STRUCT = 4
_UNION = 5
# By kind: the bytes that follow a type once, and those that follow for each of its items.
_FIXED_BYTES = {1: 4, 3: 12, 14: 4, 17: 4}
_ITEM_BYTES = {_STRUCT: 12, _UNION: 12, 6: 8, 13: 8, 15: 12, 19: 12}
_MAX_NESTING = 8


class Btf:
    """The structures that some BTF describes. Raises ValueError if the bytes are not BTF."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        # The positions of structures and unions: by type number, and by their name's offset.
        self._by_number: dict[int, int] = {}
        self._by_name: dict[int, int] = {}
        try:
            self._index()
        except struct.error:
            raise ValueError("it is cut short") from None

    def offset(self, structure: str, member: str) -> int:
        """Return a member's offset in bytes. Raises ValueError if there is no such member."""
        for name_offset, position in self._by_name.items():
            if self._is_named(name_offset, structure):
                for member_name, offset in self._members(position, _MAX_NESTING):
                    if self._is_named(member_name, member):
                        return offset
        raise ValueError(f"it has no {structure}.{member}")

    def _index(self) -> None:
        magic, header_bytes, types_at, types_bytes, names_at, _ = _HEADER.unpack_from(self._data)
        if magic != _MAGIC:
            raise ValueError("it is not BTF")
        self._names_at = header_bytes + names_at
        position = header_bytes + types_at
        end = position + types_bytes
        if end > len(self._data):
            raise ValueError("it is cut short")
        number = 0
        while position < end:
            number += 1
            name_offset, info, _ = _TYPE.unpack_from(self._data, position)
            kind, items = info >> 24 & 0x1F, info & 0xFFFF
            length = _TYPE.size + _FIXED_BYTES.get(kind, 0) + items * _ITEM_BYTES.get(kind, 0)
            if kind in (_STRUCT, _UNION) and position + length <= end:
                self._by_number[number] = position
                self._by_name.setdefault(name_offset, position)
            position += length

    def _is_named(self, name_offset: int, name: str) -> bool:
        return self._data.startswith(name.encode() + b"\0", self._names_at + name_offset)

    def _members(self, position: int, nesting: int) -> Iterator[tuple[int, int]]:
        """Yield each member's name and offset, with those of nameless inner structures."""
        _, info, _ = _TYPE.unpack_from(self._data, position)
        has_bit_fields = info >> 31
        for index in range(1, (info & 0xFFFF) + 1):
            name_offset, number, bits = _TYPE.unpack_from(self._data, position + index * _TYPE.size)
            offset = (bits & 0xFFFFFF if has_bit_fields else bits) // 8
            if name_offset:
                yield name_offset, offset
            elif nesting and number in self._by_number:
                for inner_name, inner_offset in self._members(self._by_number[number], nesting - 1):
                    yield inner_name, offset + inner_offset
