"""The line that CPython was running at a hit, with no help from the job.

The interpreter's own frames have moved on by the time that we look. But its C function keeps a
pointer to the next bytecode, in a register or on its stack, and the hit has a copy of both. That
pointer leads to a code object, which never changes, so its file and line table can be read from
the process later. This gives the innermost Python frame only.

The copy may also hold stale pointers, from earlier instructions. So there is an answer only if
just one of the lines mentions the call that was made, such as "fork", or if all of them agree.
"""

import contextlib
import os
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tracer.perf.probes.elf_file import Symbol
from tracer.perf.probes.user_stacks import Frame, open_region

MAX_BYTECODE = 64 << 10
MAX_TEXT = 4096
MAX_LINE_TABLE = 256 << 10
MAX_NAMES = 1024
MAX_INTERPRETERS = 64
MAX_POINTERS = 128

_EVALUATE = "_PyEval_EvalFrameDefault"
_PAGE = 4096
# Every object has its type at the same offset, and so on for these.
_TYPE, _SIZE, _BASIC_SIZE, _STRING_STATE, _BYTES_DATA = 8, 16, 32, 32, 32
# An instruction with its inline caches. Newer versions keep a pointer to each end of it.
_LONGEST_CALL = 12


class _Layout(NamedTuple):
    """Offsets in a code object, and of the characters in an ASCII string and in any other."""

    first_line: int
    names: int
    filename: int
    name: int
    line_table: int
    ascii_data: int
    wide_data: int
    # Until 3.10 the bytecode is a separate object. Later it follows the code object's fields.
    bytecode: int | None = None


_LAYOUTS = {
    10: _Layout(40, 64, 104, 112, 120, 48, 72, bytecode=48),
    11: _Layout(72, 32, 112, 120, 136, 48, 72),
    12: _Layout(68, 32, 112, 120, 136, 40, 56),
    13: _Layout(68, 32, 112, 120, 136, 40, 56),
    14: _Layout(68, 32, 112, 120, 136, 40, 56),
}


class PythonLine(NamedTuple):
    """A place in Python source."""

    file: str
    function: str
    line: int


class _Interpreter(NamedTuple):
    """One CPython build. The addresses are those of its file's image."""

    evaluate: Symbol
    code_type: int
    layout: _Layout


class _Position(NamedTuple):
    """A code object's address, that of its bytecode, and an offset in the bytecode."""

    code: int
    bytecode: int
    offset: int


class _Span(NamedTuple):
    """The bytecode from `start` up to `end` belongs to one line."""

    start: int
    end: int
    line: int


class PythonLines:
    """Finds Python lines in any processes. One thread at a time may use it."""

    def __init__(self) -> None:
        self._interpreters: dict[object, _Interpreter | None] = {}

    def find(self, pid: int, frames: Sequence[Frame], call: str) -> PythonLine | None:
        """Return the line that the interpreter's innermost frame was running, if that is sure.

        `call` is a word that the name of the called function is likely to hold.
        """
        for frame in frames:
            interpreter = self._interpreter(pid, frame)
            if interpreter is None or frame.image_address is None:
                continue
            if 0 < frame.image_address - interpreter.evaluate.address <= interpreter.evaluate.size:
                code_type = interpreter.code_type + frame.address - frame.image_address
                try:
                    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                        process = _Process(memory.fileno(), interpreter.layout, code_type)
                        return process.line(frame, call)
                except (OSError, ValueError):
                    return None
        return None

    def _interpreter(self, pid: int, frame: Frame) -> _Interpreter | None:
        region = frame.region
        name = region and re.match(r"(?:lib)?python(?:3\.(\d+))?", os.path.basename(region.path))
        if not region or not name:
            return None
        if region.identity not in self._interpreters:
            if len(self._interpreters) >= MAX_INTERPRETERS:
                self._interpreters.clear()
            with contextlib.suppress(OSError, ValueError), open_region(pid, region) as elf:
                exports = elf.exports(_EVALUATE, "PyCode_Type", "Py_Version")
                minor = int(name[1] or 0)
                if "Py_Version" in exports:  # from 3.11 on
                    minor = elf.read_image(exports["Py_Version"].address, 4)[2]
                found = None
                if {_EVALUATE, "PyCode_Type"} <= exports.keys() and minor in _LAYOUTS:
                    code_type = exports["PyCode_Type"].address
                    found = _Interpreter(exports[_EVALUATE], code_type, _LAYOUTS[minor])
                self._interpreters[region.identity] = found
        return self._interpreters.get(region.identity)


class _Process:
    """The memory of a Python process. What cannot be read raises OSError or ValueError."""

    def __init__(self, fd: int, layout: _Layout, code_type: int) -> None:
        self._fd, self._layout, self._code_type = fd, layout, code_type

    def line(self, frame: Frame, call: str) -> PythonLine | None:
        words = memoryview(frame.memory[: len(frame.memory) // 8 * 8]).cast("Q")[:MAX_POINTERS]
        pointers = {word for word in (*frame.registers, *words) if _PAGE <= word < 1 << 47}
        positions = set(self._positions(pointers))
        lines: set[PythonLine | None] = set()
        mentions: set[PythonLine | None] = set()
        for position in positions:
            if any(_is_just_before(position, other) for other in positions):
                continue
            try:
                spans = list(self._spans(position.code))
                line = self._line_at(position, spans)
                lines.add(line)
                if self._mentions(position, [s for s in spans if s.line == line.line], call):
                    mentions.add(line)
            except (OSError, ValueError):
                lines.add(None)
        candidates = mentions or lines
        return candidates.pop() if len(candidates) == 1 else None

    def _positions(self, pointers: set[int]) -> Iterator[_Position]:
        """Yield the place in bytecode that each pointer leads to, if it leads to one."""
        for code, start, end in set(self._bytecodes(pointers)):
            # A pointer to the very start is only the interpreter's base for jumps.
            yield from (_Position(code, start, at - start) for at in pointers if start < at <= end)

    def _bytecodes(self, pointers: Iterable[int]) -> Iterator[tuple[int, int, int]]:
        """Yield code objects that the pointers lead to, each with its bytecode's start and end."""
        for pointer in pointers:
            with contextlib.suppress(OSError, ValueError):
                if self._layout.bytecode is None:
                    code = self._object_before(pointer)
                    start = code + self._word(self._code_type + _BASIC_SIZE)
                    yield code, start, start + 2 * self._word(code + _SIZE)
                elif self._word(pointer + _TYPE) == self._code_type:
                    bytecode = self._word(pointer + self._layout.bytecode)
                    start = bytecode + _BYTES_DATA
                    yield pointer, start, start + self._word(bytecode + _SIZE)

    def _object_before(self, pointer: int) -> int:
        """Return the nearest code object that begins before an address."""
        marker = struct.pack("<Q", self._code_type)
        # The mapping may begin anywhere, and most functions are short: go back in growing steps.
        end, length = pointer, 1
        while length and pointer - end < MAX_BYTECODE:
            start = (end - length) // _PAGE * _PAGE
            try:
                at = self._read(start, end - start).rfind(marker)
            except (OSError, ValueError):
                length = length // 2 if length > _PAGE else 0
                continue
            if at >= 0:
                return start + at - _TYPE
            end, length = start, max(4 * length, _PAGE)
        raise ValueError("no code object")

    def _spans(self, code: int) -> Iterator[_Span]:
        layout = self._layout
        table_address = self._word(code + layout.line_table)
        table_bytes = min(self._word(table_address + _SIZE), MAX_LINE_TABLE)
        table = self._read(table_address + _BYTES_DATA, table_bytes)
        (line,) = struct.unpack("<i", self._read(code + layout.first_line, 4))
        rows = _rows(table) if layout.bytecode is None else _rows_until_3_10(table)
        start = 0
        for length, step in rows:
            line += step
            yield _Span(start, start + length, line)
            start += length

    def _line_at(self, position: _Position, spans: list[_Span]) -> PythonLine:
        for span in spans:
            if position.offset <= span.end and 0 < span.line < 1 << 31:  # it is past its call
                file = self._string(self._word(position.code + self._layout.filename))
                function = self._string(self._word(position.code + self._layout.name))
                return PythonLine(file, function, span.line)
        raise ValueError("no line")

    def _mentions(self, position: _Position, spans: list[_Span], call: str) -> bool:
        """Whether some bytecode may load a name that holds a word."""
        names = self._word(position.code + self._layout.names)
        first = names + self._word(self._word(names + _TYPE) + _BASIC_SIZE)
        count = min(self._word(names + _SIZE), MAX_NAMES)
        addresses = memoryview(self._read(first, 8 * count)).cast("Q")
        arguments = set()
        for index, address in enumerate(addresses):
            if call in self._string(address):
                # An argument is the name's index, which some instructions shift to add a flag.
                arguments |= {index % 256, 2 * index % 256, (2 * index + 1) % 256}
        if not arguments:
            return False
        pieces = (self._read(position.bytecode + s.start, s.end - s.start) for s in spans)
        instructions = struct.iter_unpack("BB", b"".join(pieces))
        return any(operation and argument in arguments for operation, argument in instructions)

    def _string(self, address: int) -> str:
        length = self._word(address + _SIZE)
        state = self._read(address + _STRING_STATE, 1)[0]
        width, is_compact, is_ascii = state >> 2 & 7, state & 0x20, state & 0x40
        if not is_compact or width not in (1, 2, 4) or length > MAX_TEXT:
            raise ValueError("not a string")
        start = self._layout.ascii_data if is_ascii else self._layout.wide_data
        encoding = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}[width]
        return self._read(address + start, length * width).decode(encoding, "replace")

    def _word(self, address: int) -> int:
        return int.from_bytes(self._read(address, 8), "little")

    def _read(self, address: int, length: int) -> bytes:
        data = os.pread(self._fd, length, address) if 0 <= address < 1 << 62 else b""
        if len(data) < length:
            raise ValueError("not mapped")
        return data


def _is_just_before(position: _Position, other: _Position) -> bool:
    return position.code == other.code and 0 < other.offset - position.offset <= _LONGEST_CALL


def _rows_until_3_10(table: bytes) -> Iterator[tuple[int, int]]:
    """Yield each row's length in bytes of bytecode, and by how much it changes the line."""
    no_line = -128
    for length, step in struct.iter_unpack("Bb", table[: len(table) // 2 * 2]):
        yield length, 0 if step == no_line else step


def _rows(table: bytes) -> Iterator[tuple[int, int]]:
    """The same from 3.11 on, as CPython's InternalDocs/code_objects.md describes the table."""
    # Only a row's first byte has its top bit set. It holds the row's form and length.
    for row in re.findall(rb"[\x80-\xff][\x00-\x7f]*", table):
        form, length = row[0] >> 3 & 0xF, 2 * ((row[0] & 7) + 1)
        step = 0
        if form in (10, 11, 12):  # one line, which is 0, 1 or 2 further on
            step = form - 10
        elif form in (13, 14):  # the step follows, in six bits to a byte, with its sign last
            value = 0
            for index, byte in enumerate(row[1:7]):
                value |= (byte & 0x3F) << 6 * index
                if not byte & 0x40:
                    break
            step = -(value >> 1) if value & 1 else value >> 1
        yield length, step
