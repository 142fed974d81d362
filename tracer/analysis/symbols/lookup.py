"""Naming the function and source line of an instruction, from recorded mappings.

The recording says which file was mapped where, and the names are read from that file as it is
now. A file that may not be the one that ran gives no names, and a note that says why.
"""

import importlib.util
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from tracer.analysis.symbols import worker
from tracer.analysis.symbols.headers import is_system_header
from tracer.errors import missing_extra
from tracer.host.binaries import check_binary
from tracer.records import Mapping, StallCause, TaskName
from tracer.records.batch import Batch
from tracer.records.header import NO_HEADER, Header
from tracer.text import printable

MAX_RECORDS = 200_000
MAX_FILES = 1024
MAX_LOCATIONS = 100_000  # that are remembered
MAX_NOTES = 20
MAX_FAILURES = 3  # files that took too long to read, after which no more are tried
_MAX_ANCESTORS = 64
_MAX_PATH = 4096
# CPython itself, or a C module of its standard library such as _posixsubprocess.
_INTERPRETER = re.compile(r"/(?:(?:lib)?python|lib-dynload/)[^/]*$")
_KERNEL = 1 << 63

# The libraries that make a call on a program's behalf. The place to show is their caller.
_PLUMBING = re.compile(
    r"(ld|ld-linux[\w-]*|ld-musl[\w-]*"
    r"|lib(c|pthread|dl|gcc_s|stdc\+\+|c\+\+|c\+\+abi|numa|jemalloc|tcmalloc\w*|mimalloc"
    r"|amdhip64|hsa-runtime64|hsakmt|drm|drm_amdgpu|roctracer64|rocprofiler[\w-]*))"
    r"(-[\w.]+?)?\.so\b.*"
    r"|.*kfd_tracer\w*\.so|_shim\b.*\.so"
)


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


class _Beginning(NamedTuple):
    """A pid got a new address space: a copy of its parent's, or with no parent an empty one."""

    time_ns: int
    parent_pid: int | None


def is_plumbing(path: str | None) -> bool:
    """Whether a file is a library such as libc or HIP, whose frames say nothing of the job."""
    return bool(_PLUMBING.fullmatch(os.path.basename(path or "")[:255]))


class Symbols:
    """The code that one trace's processes had mapped. Feed it all batches, then `locate`.

    `notes` says why some names are missing. `header` is that of the trace, if none is fed.
    """

    def __init__(self, header: Header = NO_HEADER) -> None:
        self.notes: list[str] = []
        self._header = header
        self._kept = 0
        self._blind_from = math.inf
        self._mappings: dict[int, list[Mapping]] = {}
        self._beginnings: dict[int, list[_Beginning]] = {}
        self._worker = worker.shared_worker()
        self._failures = 0
        # By path and build id: what identifies the file's present state, or None if it is unfit.
        self._versions: dict[tuple[str, str | None], list[int] | None] = {}
        self._locations: dict[tuple[str, str | None, int], Location] = {}

    def feed(self, batch: Batch) -> None:
        """Take note of a batch's `Mapping` and `TaskName` records."""
        self._header = batch.header
        if Mapping not in batch.tables and TaskName not in batch.tables:
            return
        for mapping in batch.records(Mapping):
            if "x" in (mapping.permissions or "x") and self._has_room(mapping.time_ns):
                self._mappings.setdefault(mapping.pid, []).append(mapping)
        for task in batch.records(TaskName):
            is_new = task.cause == "exec" or (task.cause == "fork" and task.pid == task.tid)
            if is_new and task.time_ns is not None and self._has_room(task.time_ns):
                beginning = _Beginning(task.time_ns, task.parent_pid)
                self._beginnings.setdefault(task.pid, []).append(beginning)

    def locate(self, pid: int, ip: int, time_ns: int | None = None) -> Location | None:
        """Return where `ip` was at that time, or at the end. None if no mapping holds it."""
        if ip >= _KERNEL:
            return Location(path="[kernel]")
        mapping = self._holder(pid, ip, time_ns)
        return None if mapping is None else self._locate_mapped(mapping, ip)

    def locate_stack(
        self, pid: int, stack: Sequence[int], time_ns: int | None = None
    ) -> list[Location | None]:
        """Return the call that each return address of a stack comes back from."""
        return [self.locate(pid, max(ip - 1, 0), time_ns) for ip in stack]

    def caller(
        self, pid: int, stack: Sequence[int], time_ns: int | None = None
    ) -> tuple[int, Location] | None:
        """Return the innermost return address in the job's own code, and the call before it.

        That is the first outside libc, the C++ library, ROCm's runtimes and our own shim.
        """
        return _first_own(self._callers(pid, stack, time_ns))

    def _callers(
        self, pid: int, stack: Sequence[int], time_ns: int | None
    ) -> Iterator[tuple[int, Location]]:
        for ip in stack:
            mapping = self._holder(pid, ip - 1, time_ns) if 0 < ip < _KERNEL else None
            if mapping and not is_plumbing(mapping.path):
                yield ip, self._locate_mapped(mapping, ip - 1)

    def culprit_site(self, cause: StallCause) -> tuple[int, Location] | None:
        """Return the address and the place in a culprit's own code that led to a stall.

        That is its line of Python, or else its innermost frame outside libc and ROCm. It needs
        no other record. For some causes, such as reclaim, that code is only a bystander.
        """
        return _first_own(self._culprit_frames(cause))

    def _culprit_frames(self, cause: StallCause) -> Iterator[tuple[int, Location]]:
        columns = cause.user_stack, cause.user_files, cause.user_offsets, cause.user_build_ids
        frames = zip(*columns, strict=False)
        for depth, (ip, path, offset_bytes, build_id) in enumerate(frames):
            if not path.startswith("/") or is_plumbing(path):
                continue
            if cause.python_file and _INTERPRETER.search(path):
                yield (
                    ip,
                    Location(
                        path=path,
                        function=cause.python_function,
                        file=cause.python_file,
                        line=cause.python_line,
                    ),
                )
                return
            call_offset = offset_bytes - 1 if depth else offset_bytes  # before a return address
            yield ip, self.locate_in_file(path, call_offset, build_id or None, cause.time_ns)

    def locate_in_file(
        self, path: str, offset_bytes: int, build_id: str | None, time_ns: int | None
    ) -> Location:
        """Name the instruction at an offset in a file that was mapped at `time_ns`."""
        key = path, build_id, offset_bytes
        if key not in self._locations:
            if len(self._locations) >= MAX_LOCATIONS:
                self._locations.clear()
            self._locations[key] = self._look_up(path, offset_bytes, build_id, time_ns)
        return self._locations[key]

    def _note(self, text: str) -> None:
        if len(self.notes) < MAX_NOTES and printable(text) not in self.notes:
            self.notes.append(printable(text))

    def _has_room(self, time_ns: int | None) -> bool:
        self._kept += 1
        if self._kept <= MAX_RECORDS:
            return True
        self._blind_from = min(self._blind_from, time_ns or 0)
        return False

    def _holder(self, pid: int, ip: int, time_ns: int | None) -> Mapping | None:
        until = math.inf if time_ns is None else time_ns
        if self._kept > MAX_RECORDS and until >= self._blind_from:
            self._note(
                f"only the first {MAX_RECORDS:,} code mappings and processes were kept, so later "
                "instructions have no names: record a shorter time, or one process"
            )
            return None
        mapping = self._search_ancestors(pid, ip, until)
        if mapping is None:
            self._note("some instructions are in no recorded mapping, so they have no names")
        return mapping

    def _search_ancestors(self, pid: int, ip: int, until: float) -> Mapping | None:
        """Find the mapping in the process or, since a fork copies them, in its forebears."""
        for _ in range(_MAX_ANCESTORS):
            begun = (each for each in self._beginnings.get(pid, ()) if each.time_ns <= until)
            beginning = max(begun, key=lambda each: each.time_ns, default=_Beginning(0, None))
            holders = [
                mapping
                for mapping in self._mappings.get(pid, ())
                if 0 <= ip - mapping.address < mapping.size_bytes
                and beginning.time_ns <= _time(mapping) <= until
            ]
            if holders:
                # A later look at /proc repeats what perf told, but without the build id.
                last = max(holders, key=_time)
                same = (each for each in holders if each.build_id and _place(each) == _place(last))
                return max(same, key=_time, default=last)
            if beginning.parent_pid is None:
                break
            pid, until = beginning.parent_pid, beginning.time_ns
        return None

    def _locate_mapped(self, mapping: Mapping, ip: int) -> Location:
        if not mapping.path or not mapping.path.startswith("/") or mapping.offset_bytes is None:
            return Location(path=mapping.path)
        offset_bytes = ip - mapping.address + mapping.offset_bytes
        return self.locate_in_file(mapping.path, offset_bytes, mapping.build_id, mapping.time_ns)

    def _look_up(
        self, path: str, offset_bytes: int, build_id: str | None, time_ns: int | None
    ) -> Location:
        location = Location(path=path, offset_bytes=offset_bytes)
        key = path, build_id
        try:
            if key not in self._versions and len(self._versions) < MAX_FILES:
                self._versions[key] = self._verify(path, build_id, time_ns)
            version = self._versions.get(key)
            if version is None or self._failures >= MAX_FAILURES:
                return location
            function, file, line, problem = self._worker.ask(path, version, offset_bytes)
        except worker.GaveUp:
            self._failures += 1
            reason = "reading it takes too much time or memory; use addr2line"
        except (OSError, ValueError) as error:
            reason = str(getattr(error, "strerror", None) or error)
            reason += "; make the report where the job ran"
        else:
            if problem:
                self._note(f"{path} {problem}")
            return attrs.evolve(location, function=function, file=file, line=line)
        self._versions[key] = None
        self._note(f"cannot name the code in {path[:_MAX_PATH]}: {reason}")
        return location

    def _verify(self, path: str, build_id: str | None, time_ns: int | None) -> list[int] | None:
        """Return the state of the file here, if it is the one that ran and we can read it."""
        if self._failures >= MAX_FAILURES:
            return None
        if importlib.util.find_spec("elftools") is None:
            self._note(str(missing_extra("naming functions and source lines", "symbols")))
            return None
        status = check_binary(path)
        version = [status.st_ino, status.st_size, status.st_ctime_ns]
        doubt = "it is not the file that was recorded; put that one back, or record again"
        if build_id:
            is_same = build_id == self._worker.ask(path, version, None)
        elif self._header.host not in (None, os.uname().nodename):
            is_same = False
            doubt = f"it was recorded on {self._header.host}; make the report there"
        else:
            mapped_ns = self._header.unix_ns(time_ns)
            is_same = mapped_ns is None or status.st_mtime_ns <= mapped_ns
        if not is_same:
            self._note(f"cannot name the code in {path}: {doubt}")
            return None
        return version


def _first_own(frames: Iterator[tuple[int, Location]]) -> tuple[int, Location] | None:
    """Pass over the templates from system headers, unless the stack has nothing else."""
    innermost = None
    for ip, location in frames:
        if not is_system_header(location.file):
            return ip, location
        innermost = innermost or (ip, location)
    return innermost


def _time(mapping: Mapping) -> int:
    return mapping.time_ns or 0


def _place(mapping: Mapping) -> tuple[str | None, int]:
    """Return the file, and the address at which its start would lie."""
    return mapping.path, mapping.address - (mapping.offset_bytes or 0)
