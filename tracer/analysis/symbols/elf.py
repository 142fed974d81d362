"""The names in one ELF file, and in its separate debug file. This needs pyelftools.

The files are other people's and may be damaged, and pyelftools then raises nearly anything.
"""

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from elftools.elf.elffile import ELFFile

DEBUG_ROOT = "/usr/lib/debug"
# pyelftools holds debug sections in memory, and reads a few megabytes of them a second.
MAX_DEBUG_BYTES = 256 << 20
MAX_UNINDEXED_BYTES = 16 << 20

Place = tuple[str | None, str | None, int | None]


@contextlib.contextmanager
def _open(path: str) -> Iterator[Any]:
    with open(path, "rb") as stream:
        yield ELFFile(stream)  # type: ignore[no-untyped-call,unused-ignore]


def _build_id(elf: Any) -> str | None:
    for section in elf.iter_sections("SHT_NOTE"):
        for note in section.iter_notes():
            if note["n_type"] == "NT_GNU_BUILD_ID":
                return str(note["n_desc"])
    return None


def _demangled(name: str) -> str:
    """A C++ name as it was written, where the C++ library is installed."""
    if not name.startswith("_Z") or len(name) > 1024:
        return name
    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except (OSError, AttributeError):
        return name
    demangle.restype = ctypes.c_void_p
    if not (result := demangle(name.encode(errors="replace"), None, None, None)):
        return name
    text = ctypes.string_at(result).decode(errors="replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(result))
    return text


class Program:
    """One executable or library. `problem` says what the last look-up lacked, if anything."""

    def __init__(self, path: str) -> None:
        self.problem: str | None = None
        self._lines: tuple[Any, Any] | str | None = None
        try:
            with _open(path) as elf:
                self.build_id = _build_id(elf)
                self._segments = [segment.header for segment in elf.iter_segments("PT_LOAD")]
                self._names_path = self._debug_file(path, elf) or path
        except OSError:
            raise
        except Exception as error:
            raise ValueError("not an ELF file") from error
        self._functions: list[tuple[int, int, int]] | None = None
        self._strings = b""

    def _debug_file(self, path: str, elf: Any) -> str | None:
        """A file with the same build id, in the places where gdb would look."""
        if not self.build_id or elf.get_section_by_name(".debug_info"):
            return None
        places = [f"{DEBUG_ROOT}/.build-id/{self.build_id[:2]}/{self.build_id[2:]}.debug"]
        if link := elf.get_section_by_name(".gnu_debuglink"):
            name = os.path.basename(os.fsdecode(link.data().partition(b"\0")[0]))
            folder = os.path.dirname(path)
            places += [f"{at}/{name}" for at in (folder, f"{folder}/.debug", DEBUG_ROOT + folder)]
        for place in filter(os.path.isfile, places):
            with contextlib.suppress(Exception), _open(place) as debug:
                if _build_id(debug) == self.build_id:
                    return place
        return None

    def look_up(self, offset: int) -> Place:
        """The function, source file and line of the instruction at this offset in the file."""
        self.problem = function = None
        for segment in self._segments:
            if 0 <= offset - segment.p_offset < segment.p_filesz:
                address = offset - segment.p_offset + segment.p_vaddr
                try:
                    function = self._function(address)
                    return function, *self._line(address)
                except Exception:
                    self.problem = "has names that cannot be read: build it again with -g"
        return function, None, None

    def _function(self, address: int) -> str | None:
        if self._functions is None:
            self._functions = []
            with _open(self._names_path) as elf:
                self._read_functions(elf)
        for start, size, name in self._functions:
            if start <= address < start + size:
                raw = self._strings[name : self._strings.index(b"\0", name)]
                return _demangled(raw.decode(errors="backslashreplace"))
        return None

    def _read_functions(self, elf: Any) -> None:
        tables = [*elf.iter_sections("SHT_SYMTAB"), *elf.iter_sections("SHT_DYNSYM")]
        if not tables or elf.elfclass != 64 or not elf.little_endian:
            return
        # pyelftools would take a minute over the million symbols of a large library.
        self._strings = tables[0].stringtable.data()
        rows = struct.iter_unpack("<IBxHQQ", tables[0].data())
        self._functions = [
            (start, size, name)
            for name, info, section, start, size in rows
            if info & 0xF in (2, 10) and section  # a function, or an ifunc, that is defined here
        ]

    def _read_lines(self) -> tuple[Any, Any] | str:
        """The debug information and its index of addresses, or why there is none."""
        with _open(self._names_path) as elf:
            sizes = {s.name: s.data_size for s in elf.iter_sections() if "debug_" in s.name}
            if not sizes.get(".debug_info"):
                return "has no debug information, so no source lines: build it with -g"
            most = MAX_DEBUG_BYTES if ".debug_aranges" in sizes else MAX_UNINDEXED_BYTES
            if sum(sizes.values()) > most:
                return "has too much debug information to search: use addr2line"
            dwarf = elf.get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)
        return dwarf, dwarf.get_aranges()

    def _line(self, address: int) -> tuple[str | None, int | None]:
        self._lines = self._lines or self._read_lines()
        if isinstance(self._lines, str):
            self.problem = self._lines
            return None, None
        dwarf, index = self._lines
        # clang leaves its units out of the index.
        indexed = {entry.info_offset for entry in index.entries} if index else set()
        offset = index.cu_offset_at_addr(address) if indexed else None
        others = (unit for unit in dwarf.iter_CUs() if unit.cu_offset not in indexed)
        for unit in others if offset is None else [dwarf.get_CU_at(offset)]:
            if not (program := dwarf.line_program_for_CU(unit)):
                continue
            rows = (entry.state for entry in program.get_entries() if entry.state)
            for row, following in pairwise(rows):
                if not row.end_sequence and row.address <= address < following.address and row.line:
                    return _source(program.header, row.file), row.line
        return None, None


def _source(header: Any, number: int) -> str:
    # DWARF 5 numbers files and folders from 0, and earlier versions from 1.
    first = 0 if header.version >= 5 else 1
    entry = header.file_entry[number - first]
    folder = header.include_directory[entry.dir_index - first] if entry.dir_index >= first else b""
    return str(os.path.join(folder, entry.name).decode(errors="backslashreplace"))
