"""Naming the function and source line of a sampled instruction, from recorded mappings.

The recording says which file was mapped where, and `elf` reads the names from that file as it is
now. A file that may not be the one that ran gives no names, and a note that says why.
"""

import math
import os
import stat
from typing import TYPE_CHECKING

import attrs

from tracer.errors import missing_extra
from tracer.records import Mapping, TaskName
from tracer.records.batch import Batch
from tracer.records.header import NO_HEADER
from tracer.text import printable

if TYPE_CHECKING:
    from tracer.analysis.symbols.elf import Program

MAX_RECORDS = 200_000
MAX_PROGRAMS = 64
MAX_NOTES = 20
_MAX_ANCESTORS = 64
_KERNEL = 1 << 63


@attrs.frozen(kw_only=True)
class Location:
    """Where an instruction is. What could not be found out is None."""

    path: str | None
    offset_bytes: int | None = None
    function: str | None = None
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        place = os.path.basename(self.path or "[anonymous]")
        if self.file and self.line:
            place = f"{os.path.basename(self.file)}:{self.line}"
        elif not self.function and self.offset_bytes is not None:
            place += f"+{self.offset_bytes:#x}"
        return printable(f"{self.function} ({place})" if self.function else place)


class Symbols:
    """The code that one trace's processes had mapped. Feed it all batches, then `locate`."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._header = NO_HEADER
        self._kept = 0
        self._blind_from = math.inf
        self._mappings: dict[int, list[Mapping]] = {}
        # When each pid got a new address space: a copy of a parent's, or an empty one.
        self._beginnings: dict[int, list[tuple[int, int | None]]] = {}
        self._programs: dict[tuple[str, str | None], Program | None] = {}

    def _note(self, text: str) -> None:
        if len(self.notes) < MAX_NOTES and printable(text) not in self.notes:
            self.notes.append(printable(text))

    def _has_room(self, time_ns: int | None) -> bool:
        self._kept += 1
        if self._kept <= MAX_RECORDS:
            return True
        self._blind_from = min(self._blind_from, time_ns or 0)
        return False

    def feed(self, batch: Batch) -> None:
        self._header = batch.header
        if Mapping not in batch.tables and TaskName not in batch.tables:
            return
        for mapping in batch.records(Mapping):
            if "x" in (mapping.permissions or "x") and self._has_room(mapping.time_ns):
                self._mappings.setdefault(mapping.pid, []).append(mapping)
        for task in batch.records(TaskName):
            is_new = task.cause == "exec" or (task.cause == "fork" and task.pid == task.tid)
            if is_new and task.time_ns is not None and self._has_room(task.time_ns):
                self._beginnings.setdefault(task.pid, []).append((task.time_ns, task.parent_pid))

    def _mapping(self, pid: int, ip: int, until: float) -> Mapping | None:
        for _ in range(_MAX_ANCESTORS):
            begun = (each for each in self._beginnings.get(pid, ()) if each[0] <= until)
            since, parent = max(begun, key=lambda each: each[0], default=(0, None))
            holders = [
                mapping
                for mapping in self._mappings.get(pid, ())
                if 0 <= ip - mapping.address < mapping.size_bytes
                and since <= (mapping.time_ns or 0) <= until
            ]
            if holders:
                # A later look at /proc repeats what perf told, but without the build id.
                last = max(holders, key=lambda mapping: mapping.time_ns or 0)
                same = (m for m in holders if m.build_id and _place(m) == _place(last))
                return max(same, key=lambda mapping: mapping.time_ns or 0, default=last)
            if parent is None:
                break
            pid, until = parent, since
        return None

    def locate(self, pid: int, ip: int, time_ns: int | None = None) -> Location | None:
        """Where `ip` was at that time, or at the end. None if no recorded mapping holds it."""
        if ip >= _KERNEL:
            return Location(path="[kernel]")
        until = math.inf if time_ns is None else time_ns
        if self._kept > MAX_RECORDS and until >= self._blind_from:
            self._note(
                f"only the first {MAX_RECORDS:,} code mappings and processes were kept, so later "
                "instructions have no names: record a shorter time, or one process"
            )
            return None
        if not (mapping := self._mapping(pid, ip, until)):
            self._note("some instructions are in no recorded mapping, so they have no names")
            return None
        if not mapping.path or not mapping.path.startswith("/") or mapping.offset_bytes is None:
            return Location(path=mapping.path)
        offset = ip - mapping.address + mapping.offset_bytes
        location = Location(path=mapping.path, offset_bytes=offset)
        if not (program := self._program(mapping.path, mapping)):
            return location
        function, file, line = program.look_up(offset)
        if problem := program.problem:
            self._note(f"{mapping.path} {problem}")
        return attrs.evolve(location, function=function, file=file, line=line)

    def _program(self, path: str, mapping: Mapping) -> "Program | None":
        key = path, mapping.build_id
        if key not in self._programs:
            if len(self._programs) >= MAX_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            self._programs[key] = self._load(path, mapping)
        return self._programs[key]

    def _load(self, path: str, mapping: Mapping) -> "Program | None":
        try:
            from tracer.analysis.symbols.elf import Program
        except ImportError:
            self._note(str(missing_extra("naming functions and source lines", "symbols")))
            return None
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise ValueError("not a regular file")
            program = Program(path)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            self._note(
                f"cannot name the code in {path}: {reason}; make the report where the job ran"
            )
            return None
        if doubt := self._doubt(mapping, program.build_id, status.st_mtime_ns):
            self._note(f"cannot name the code in {path}: {doubt}")
            return None
        return program

    def _doubt(self, mapping: Mapping, build_id: str | None, modified_ns: int) -> str | None:
        """Why the file here may not be the one that ran."""
        changed = "it is not the file that was recorded; put that one back, or record again"
        if mapping.build_id:
            return None if mapping.build_id == build_id else changed
        if self._header.host not in (None, os.uname().nodename):
            return f"it was recorded on {self._header.host}; make the report there"
        mapped_ns = self._header.unix_ns(mapping.time_ns)
        return changed if mapped_ns is not None and modified_ns > mapped_ns else None


def _place(mapping: Mapping) -> tuple[str | None, int]:
    return mapping.path, mapping.address - (mapping.offset_bytes or 0)
