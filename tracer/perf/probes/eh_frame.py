"""How to step from one x86-64 stack frame to its caller's, by an ELF file's .eh_frame.

glibc has no frame pointers, so this is the only way from a system call to the code that asked
for it. pyelftools can read these tables only whole, which takes minutes for a large library.
Here one entry is found through the sorted table in .eh_frame_hdr, with a few small reads. The
files are other people's, so every length is bounded, and damage raises ValueError.

The formats are in the Linux Standard Base ("Exception Frames") and in DWARF ("Call Frame
Information"). Rules that need DWARF expressions are not followed: the stack then ends there.
"""

import struct
from typing import NamedTuple

from tracer.perf.probes.elf_file import ElfFile

RETURN_ADDRESS = 16
STACK_POINTER = 7
MAX_ENTRY_BYTES = 64 << 10
_MAX_REMEMBERED = 64

# How a pointer is stored: its format in the low bits, and what it is relative to in the high.
_FORMATS = {0x0: "<Q", 0x2: "<H", 0x3: "<I", 0x4: "<Q", 0xA: "<h", 0xB: "<i", 0xC: "<q"}
_RELATIVE_TO_ITSELF = 0x10
_SORTED_TABLE = 0x3B  # signed 32 bits, relative to the start of .eh_frame_hdr

# The instructions whose operand is in their low six bits.
_ADVANCE, _OFFSET, _RESTORE = 0x40, 0x80, 0xC0
# The others.
_NOP = 0x00
_ADVANCES = {0x02: "<B", 0x03: "<H", 0x04: "<I"}
_OFFSET_EXTENDED, _RESTORE_EXTENDED, _UNDEFINED, _SAME_VALUE, _REGISTER = 5, 6, 7, 8, 9
_REMEMBER, _RECALL = 0x0A, 0x0B
_DEFINE, _DEFINE_REGISTER, _DEFINE_OFFSET, _DEFINE_EXPRESSION = 0x0C, 0x0D, 0x0E, 0x0F
_EXPRESSIONS = (0x10, 0x16)
_OFFSET_SIGNED, _DEFINE_SIGNED, _DEFINE_OFFSET_SIGNED = 0x11, 0x12, 0x13
_ARGUMENTS_SIZE = 0x2E


class Rule(NamedTuple):
    """The caller's stack pointer is `register` plus `offset`.

    `saved` says how far from that each register was saved, with None for one that is lost. Any
    other register is unchanged.
    """

    register: int | None
    offset: int
    saved: dict[int, int | None]


class _Reader:
    """Bytes that lie at `address` in the file's image, read from the front."""

    def __init__(self, data: bytes, address: int) -> None:
        self._data, self._address = data, address
        self._at = 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def take(self, length: int) -> bytes:
        if length > len(self._data) - self._at:
            raise ValueError("an entry is cut short")
        self._at += length
        return self._data[self._at - length : self._at]

    def number(self, layout: str) -> int:
        return int(struct.unpack(layout, self.take(struct.calcsize(layout)))[0])

    def leb128(self, *, signed: bool = False) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value - (0x80 << shift) if signed and byte & 0x40 else value
        raise ValueError("a number is too long")

    def text(self) -> bytes:
        return self.take(self._data.index(b"\0", self._at) + 1 - self._at)[:-1]

    def pointer(self, encoding: int) -> int:
        base = self._address + self._at if encoding & 0x70 == _RELATIVE_TO_ITSELF else 0
        if encoding & 0xF not in _FORMATS:
            raise ValueError("a pointer has an unusual format")
        return base + self.number(_FORMATS[encoding & 0xF])


class _Common(NamedTuple):
    """What many functions' entries share (a CIE)."""

    code_factor: int
    data_factor: int
    encoding: int
    has_extras: bool
    instructions: _Reader


def find_rule(elf: ElfFile, address: int) -> Rule | None:
    """Return the rule for the instruction at an address of the file's image, if it has one."""
    entry_address = _search(elf, address)
    if entry_address is None:
        return None
    entry = _entry(elf, entry_address)
    common = _common(_entry(elf, entry_address + 4 - entry.number("<I")))
    start = entry.pointer(common.encoding)
    if not start <= address < start + entry.pointer(common.encoding & 0xF):
        return None
    if common.has_extras:
        entry.take(entry.leb128())
    machine = _Machine(common)
    machine.run(common.instructions, 0)
    machine.initial = dict(machine.saved)
    machine.run(entry, address - start)
    return Rule(machine.register, machine.offset, machine.saved)


def _search(elf: ElfFile, address: int) -> int | None:
    """Return the address of the last entry that begins at or before an instruction."""
    base = elf.eh_frame_header
    if base is None:
        return None
    header = _Reader(elf.read_image(base, 12), base)
    version, frame_encoding, count_encoding, table_encoding = header.take(4)
    if version != 1 or table_encoding != _SORTED_TABLE:
        return None
    header.pointer(frame_encoding)
    low, high = 0, header.pointer(count_encoding)
    found = None
    while low < high:
        middle = (low + high) // 2
        row = _Reader(elf.read_image(base + 12 + 8 * middle, 8), 0)
        if base + row.number("<i") <= address:
            found = base + row.number("<i")
            low = middle + 1
        else:
            high = middle
    return found


def _entry(elf: ElfFile, address: int) -> _Reader:
    length = _Reader(elf.read_image(address, 4), address).number("<I")
    if length > MAX_ENTRY_BYTES:
        raise ValueError("an entry is too long")
    return _Reader(elf.read_image(address + 4, length), address + 4)


def _common(entry: _Reader) -> _Common:
    entry.take(5)  # its id and version
    extras = entry.text()
    code_factor = entry.leb128()
    data_factor = entry.leb128(signed=True)
    if entry.leb128() != RETURN_ADDRESS:
        raise ValueError("not x86-64's return address")
    encoding = 0
    if extras.startswith(b"z"):
        data = _Reader(entry.take(entry.leb128()), 0)
        for letter in extras[1:].decode("latin-1"):
            if letter == "R":
                encoding = data.number("<B")
            elif letter == "P":  # the personality routine
                data.pointer(data.number("<B"))
            elif letter == "L":  # how its data is stored
                data.take(1)
    return _Common(code_factor, data_factor, encoding, extras.startswith(b"z"), entry)


class _Machine:
    """Runs call frame instructions, which say how the rule changes along a function."""

    def __init__(self, common: _Common) -> None:
        self.register: int | None = None
        self.offset = 0
        self.saved: dict[int, int | None] = {}
        self.initial: dict[int, int | None] = {}
        self._common = common
        self._remembered: list[Rule] = []

    def run(self, code: _Reader, distance: int) -> None:
        """Stop at the instruction that lies `distance` bytes into the function."""
        while code and distance >= 0:
            operation = code.number("<B")
            high, low = operation & 0xC0, operation & 0x3F
            if high == _ADVANCE:
                distance -= low * self._common.code_factor
            elif high == _OFFSET:
                self.saved[low] = code.leb128() * self._common.data_factor
            elif high == _RESTORE:
                self._restore(low)
            elif operation in _ADVANCES:
                distance -= code.number(_ADVANCES[operation]) * self._common.code_factor
            elif not (self._change_frame(operation, code) or self._change_saved(operation, code)):
                raise ValueError("an unusual call frame instruction")

    def _restore(self, register: int) -> None:
        self.saved.pop(register, None)
        if register in self.initial:
            self.saved[register] = self.initial[register]

    def _change_frame(self, operation: int, code: _Reader) -> bool:
        if operation in (_DEFINE, _DEFINE_REGISTER, _DEFINE_SIGNED):
            self.register = code.leb128()
        if operation in (_DEFINE, _DEFINE_OFFSET):
            self.offset = code.leb128()
        elif operation in (_DEFINE_SIGNED, _DEFINE_OFFSET_SIGNED):
            self.offset = code.leb128(signed=True) * self._common.data_factor
        elif operation == _DEFINE_EXPRESSION:
            code.take(code.leb128())
            self.register = None
        elif operation == _REMEMBER and len(self._remembered) < _MAX_REMEMBERED:
            self._remembered.append(Rule(self.register, self.offset, dict(self.saved)))
        elif operation == _RECALL and self._remembered:
            self.register, self.offset, self.saved = self._remembered.pop()
        elif operation == _ARGUMENTS_SIZE:
            code.leb128()
        else:
            return operation in (_NOP, _DEFINE_REGISTER)
        return True

    def _change_saved(self, operation: int, code: _Reader) -> bool:
        register = code.leb128()
        if operation in (_OFFSET_EXTENDED, _OFFSET_SIGNED):
            factored = code.leb128(signed=operation == _OFFSET_SIGNED)
            self.saved[register] = factored * self._common.data_factor
        elif operation == _RESTORE_EXTENDED:
            self._restore(register)
        elif operation == _SAME_VALUE:
            self.saved.pop(register, None)
        elif operation == _UNDEFINED:
            self.saved[register] = None
        elif operation == _REGISTER:
            code.leb128()
            self.saved[register] = None
        elif operation in _EXPRESSIONS:
            code.take(code.leb128())
            self.saved[register] = None
        else:
            return False
        return True
