"""The names in one ELF file, and in its separate debug file. This needs pyelftools.

The files are other people's and may be damaged or crafted. pyelftools then raises nearly
anything, or loops for ever, so this module runs only in the process that `worker` limits.
"""

import contextlib
import ctypes
import os
import struct
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from elftools.elf.elffile import ELFFile

from tracer.analysis.symbols import inlines
from tracer.analysis.symbols.headers import is_system_header
from tracer.host.binaries import open_binary

DEBUG_ROOT = "/usr/lib/debug"
# pyelftools holds debug sections in memory, and reads a few megabytes of them a second.
MAX_DEBUG_BYTES = 256 << 20
MAX_UNINDEXED_BYTES = 16 << 20
MAX_SYMBOL_BYTES = 128 << 20  # of a symbol table, and of its strings
MAX_NOTE_BYTES = 64 << 10
MAX_SECTIONS = 4096
MAX_NAME = 1024
MAX_UNITS_KEPT = 64

_SYMBOL = struct.Struct("<IBxHQQ")
_FUNCTION_TYPES = (2, 10)  # STT_FUNC and STT_GNU_IFUNC
# Symbols may nest or be aliases, so the nearest start is not always the one that holds an address.
_NEIGHBOURS = 16


class Names(NamedTuple):
    """What a file says about one instruction. `problem` tells why something is missing."""

    function: str | None = None
    file: str | None = None
    line: int | None = None
    problem: str | None = None


class _Function(NamedTuple):
    start: int
    size: int
    name_offset: int


class _Row(NamedTuple):
    """The addresses from `start` up to `end` belong to one source line."""

    start: int
    end: int
    file_number: int
    line: int


class _NoLines(Exception):
    """The file has no source lines that we can use. The message says why."""


@contextlib.contextmanager
def _open(path: str) -> Iterator[Any]:
    with open(open_binary(path), "rb") as stream:
        yield ELFFile(stream)  # type: ignore[no-untyped-call,unused-ignore]


def _build_id(elf: Any) -> str | None:
    if elf.num_sections() > MAX_SECTIONS:
        raise ValueError("too many sections")
    for section in elf.iter_sections("SHT_NOTE"):
        if section.data_size > MAX_NOTE_BYTES:
            continue
        for note in section.iter_notes():
            if note["n_type"] == "NT_GNU_BUILD_ID":
                return str(note["n_desc"])[:MAX_NAME]
    return None


def _demangled(name: str) -> str:
    """Return a C++ name as it was written, where the C++ library is installed."""
    if not name.startswith("_Z"):
        return name
    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except (OSError, AttributeError):
        return name
    demangle.restype = ctypes.c_void_p
    result = demangle(name.encode(errors="replace"), None, None, None)
    if not result:
        return name
    text = ctypes.string_at(result).decode(errors="replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(result))
    return text[:MAX_NAME]


class Program:
    """One executable or library. Raises OSError or ValueError if it cannot be read as one."""

    def __init__(self, path: str) -> None:
        with open(open_binary(path), "rb") as stream:
            try:
                elf = ELFFile(stream)  # type: ignore[no-untyped-call,unused-ignore]
                self._read_headers(path, elf)
            except Exception as error:
                raise ValueError("not an ELF file") from error
        self._functions: list[_Function] | None = None
        self._strings = b""
        self._dwarf: Any = None
        self._unit_index: Any = None
        self._no_lines: str | None = None
        self._unit_rows: dict[int, tuple[Any, list[_Row]]] = {}

    def look_up(self, offset: int) -> Names:
        """Return the function, source file and line of the instruction at a file offset."""
        address = self._address(offset)
        if address is None:
            return Names()
        function = None
        try:
            function = self._function(address)
            file, line = self._line(address)
        except _NoLines as reason:
            return Names(function, problem=str(reason))
        except MemoryError:
            raise
        except Exception:
            return Names(function, problem="has names that cannot be read: build it again with -g")
        return Names(function, file, line)

    def _read_headers(self, path: str, elf: Any) -> None:
        if elf.num_segments() > MAX_SECTIONS:
            raise ValueError("too many segments")
        self.build_id = _build_id(elf)
        self._segments = [segment.header for segment in elf.iter_segments("PT_LOAD")]
        self._names_path = self._debug_file(path, elf) or path

    def _debug_file(self, path: str, elf: Any) -> str | None:
        """Find a file with the same build id, in the places where gdb would look."""
        if not self.build_id or elf.get_section_by_name(".debug_info"):
            return None
        places = [f"{DEBUG_ROOT}/.build-id/{self.build_id[:2]}/{self.build_id[2:]}.debug"]
        link = elf.get_section_by_name(".gnu_debuglink")
        if link and link.data_size <= MAX_NAME:
            name = os.path.basename(os.fsdecode(link.data().partition(b"\0")[0]))
            folder = os.path.dirname(path)
            places += [f"{at}/{name}" for at in (folder, f"{folder}/.debug", DEBUG_ROOT + folder)]
        for place in places:
            with contextlib.suppress(Exception), _open(place) as debug:
                if _build_id(debug) == self.build_id:
                    return place
        return None

    def _address(self, offset: int) -> int | None:
        for segment in self._segments:
            if 0 <= offset - segment.p_offset < segment.p_filesz:
                return int(offset - segment.p_offset + segment.p_vaddr)
        return None

    def _function(self, address: int) -> str | None:
        if self._functions is None:
            self._functions = []
            with _open(self._names_path) as elf:
                self._functions = self._read_functions(elf)
        after = bisect_right(self._functions, address, key=lambda function: function.start)
        for function in self._functions[max(after - _NEIGHBOURS, 0) : after]:
            if address < function.start + function.size:
                name = self._strings[function.name_offset : function.name_offset + MAX_NAME]
                return _demangled(name.partition(b"\0")[0].decode(errors="backslashreplace"))
        return None

    def _read_functions(self, elf: Any) -> list[_Function]:
        tables = [*elf.iter_sections("SHT_SYMTAB"), *elf.iter_sections("SHT_DYNSYM")]
        if not tables or elf.elfclass != 64 or not elf.little_endian:
            return []
        table = tables[0]
        if max(table.data_size, table.stringtable.data_size) > MAX_SYMBOL_BYTES:
            raise _NoLines("has too many symbols to search: use addr2line")
        # pyelftools would take a minute over the million symbols of a large library.
        self._strings = table.stringtable.data()
        functions = [
            _Function(start, size, name_offset)
            for name_offset, info, section, start, size in _SYMBOL.iter_unpack(table.data())
            if info & 0xF in _FUNCTION_TYPES and section != 0  # section 0: defined elsewhere
        ]
        return sorted(functions, key=lambda function: function.start)

    def _read_dwarf(self) -> None:
        with _open(self._names_path) as elf:
            sizes = {
                section.name: section.data_size
                for section in elf.iter_sections()
                if "debug" in section.name or section.name == ".eh_frame"
            }
            if not sizes.get(".debug_info"):
                self._no_lines = "has no debug information, so no source lines: build it with -g"
                return
            most = MAX_DEBUG_BYTES if ".debug_aranges" in sizes else MAX_UNINDEXED_BYTES
            if sum(sizes.values()) > most:
                self._no_lines = "has too much debug information to search: use addr2line"
                return
            dwarf = elf.get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)
        self._unit_index = dwarf.get_aranges()
        self._dwarf = dwarf

    def _units(self, address: int) -> Iterator[Any]:
        """Yield the compilation units that may hold an address."""
        entries = self._unit_index.entries if self._unit_index else ()
        offset = self._unit_index.cu_offset_at_addr(address) if entries else None
        if offset is not None:
            yield self._dwarf.get_CU_at(offset)
            return
        # clang leaves its units out of the index.
        indexed = {entry.info_offset for entry in entries}
        yield from (unit for unit in self._dwarf.iter_CUs() if unit.cu_offset not in indexed)

    def _rows(self, unit: Any) -> tuple[Any, list[_Row]]:
        """Return the header of a unit's line table, and its rows by address."""
        if unit.cu_offset not in self._unit_rows:
            program = self._dwarf.line_program_for_CU(unit)
            if not program:
                return None, []
            states = (entry.state for entry in program.get_entries() if entry.state)
            rows = [
                _Row(state.address, following.address, state.file, state.line)
                for state, following in pairwise(states)
                if not state.end_sequence and state.line and state.address < following.address
            ]
            if len(self._unit_rows) >= MAX_UNITS_KEPT:
                self._unit_rows.clear()
            self._unit_rows[unit.cu_offset] = program.header, sorted(rows)
        return self._unit_rows[unit.cu_offset]

    def _line(self, address: int) -> tuple[str | None, int | None]:
        if self._dwarf is None and self._no_lines is None:
            self._read_dwarf()
        if self._no_lines:
            raise _NoLines(self._no_lines)
        for unit in self._units(address):
            header, rows = self._rows(unit)
            after = bisect_right(rows, address, key=lambda row: row.start)
            if after and address < rows[after - 1].end:
                row = rows[after - 1]
                if is_system_header(_source(header, row.file_number)):
                    # As with std::vector, the line that matters is the one that called it.
                    for file_number, line in inlines.calls_at(unit, address):
                        if not is_system_header(_source(header, file_number)):
                            return _source(header, file_number), line
                return _source(header, row.file_number), row.line
        return None, None


def _source(header: Any, number: int) -> str:
    # DWARF 5 numbers files and folders from 0, and earlier versions from 1.
    first = 0 if header.version >= 5 else 1
    entry = header.file_entry[number - first]
    folder = b""
    if entry.dir_index >= first:
        folder = header.include_directory[entry.dir_index - first]
    return str(os.path.join(folder, entry.name)[-MAX_NAME:].decode(errors="backslashreplace"))
