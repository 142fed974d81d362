"""Files built to make their reader hang or fill memory. A recording can name any file."""

import resource
import struct
import zlib
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from support import perf
from tracer.analysis.symbols import lookup, worker
from tracer.analysis.symbols.lookup import Symbols

SECTION_FLAGS, SECTION_OFFSET, SECTION_SIZE = 8, 24, 32
COMPRESSED = 0x800
HUGE = 8 << 30


class Crafted:
    """A real program, whose sections can be replaced."""

    def __init__(self, path):
        self.path = path
        self.data = bytearray(path.read_bytes())
        with open(path, "rb") as file:
            elf = ELFFile(file)
            self.headers = {
                section.name: elf["e_shoff"] + index * elf["e_shentsize"]
                for index, section in enumerate(elf.iter_sections())
            }
            (touch,) = elf.get_section_by_name(".symtab").get_symbol_by_name("touch")
            (self.offset,) = elf.address_offsets(touch["st_value"])

    def set(self, section, field, value):
        struct.pack_into("<Q", self.data, self.headers[section] + field, value)

    def replace(self, section, contents):
        self.set(section, SECTION_OFFSET, len(self.data))
        self.set(section, SECTION_SIZE, len(contents))
        self.data += contents

    def locate(self, names):
        with open(self.path, "wb") as file:
            file.write(self.data)
            file.truncate(2 * HUGE)  # sparse, so that the sizes that it claims can be read
        return names.locate_in_file(str(self.path), self.offset, None, None)


@pytest.fixture
def program(tmp_path):
    perf.build_workload(tmp_path / "app", "-g")
    return Crafted(tmp_path / "app")


def huge(section):
    return lambda program: program.set(section, SECTION_SIZE, HUGE)


def bomb(program):
    program.replace(".debug_info", struct.pack("<IIQQ", 1, 0, HUGE, 1) + zlib.compress(bytes(999)))
    program.set(".debug_info", SECTION_FLAGS, COMPRESSED)


def endless_sections(program):
    struct.pack_into("<H", program.data, 60, 0)  # the count is then the size of section 0
    program.set("", SECTION_SIZE, 1 << 40)


def endless_folders(program):
    """A line table that lists 2**60 folders, each of which takes no bytes to read."""
    header = bytes([1, 1, 1, 0xFB, 14, 1, 0]) + b"\x80" * 8 + b"\x10"
    body = struct.pack("<HBBI", 5, 8, 0, len(header)) + header
    program.replace(".debug_line", struct.pack("<I", len(body)) + body)


@pytest.mark.parametrize(
    ("craft", "function", "note"),
    [
        (huge(".symtab"), None, None),
        (huge(".strtab"), None, "too many symbols"),
        (huge(".note.ABI-tag"), "touch", None),
        (huge(".eh_frame"), "touch", "too much debug information"),
        (bomb, "touch", "too much debug information"),
        (endless_sections, None, "not an ELF file"),
        (endless_folders, None, "too much time or memory"),
    ],
)
def test_what_is_read_is_bounded(program, monkeypatch, craft, function, note):
    monkeypatch.setattr(worker, "MAX_CPU_SECONDS", 1)
    before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    craft(program)
    names = Symbols()
    assert program.locate(names).function == function
    assert note is None or note in names.notes[0]
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib < 100_000


def test_other_files_are_still_named_until_too_many_have_failed(program, workload, monkeypatch):
    monkeypatch.setattr(worker, "MAX_CPU_SECONDS", 1)
    monkeypatch.setattr(lookup, "MAX_FAILURES", 2)
    endless_folders(program)
    names = Symbols()
    assert program.locate(names).function is None
    good = Crafted(Path(workload))
    assert names.locate_in_file(workload, good.offset, None, None).function == "touch"
    program.path = program.path.with_name("second")
    program.locate(names)
    assert names.locate_in_file(workload, good.offset + 1, None, None).function is None
