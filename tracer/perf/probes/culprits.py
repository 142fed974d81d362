"""From an eviction to its `StallCause` record, in two steps.

`identify` reads only what never blocks, so it can run at once, before a short-lived culprit has
gone. `Inspector` adds what may have to wait for the culprit's locks or for a disk.
"""

from typing import NamedTuple

import attrs

from tracer.host import privileges, processes, procfs
from tracer.perf.probes import mechanisms
from tracer.perf.probes.evictions import Changes, Eviction
from tracer.perf.probes.hits import Hit
from tracer.perf.probes.kernel_symbols import KernelSymbols
from tracer.perf.probes.python_frames import PythonLines
from tracer.perf.probes.task_names import TaskNames
from tracer.perf.probes.user_stacks import Unwinder, regions
from tracer.records.causes import Invalidation, StallCause
from tracer.text import decode

# After these the memory that was hit is gone, and another mapping may have taken its place.
_UNMAPPING = ("munmap", "mremap", "brk", "exit")
# In these the task's registers belong to a program that is gone.
_PROGRAM_ENDS = frozenset({"do_exit", "begin_new_exec"})


class Identified(NamedTuple):
    """A record that lacks only what `Inspector` adds, and the hit that it needs for that."""

    record: StallCause
    hit: Hit


def identify(eviction: Eviction, symbols: KernelSymbols, names: TaskNames) -> Identified:
    """Build an eviction's record, with the culprit's name, cgroup and kernel stack."""
    hit, cause = eviction.culprit, eviction.cause
    stack = symbols.names(hit.chain)
    name = names.name(hit.pid) if hit.pid > 0 else None
    if not stack and cause == "unknown" and name and hit.user is None:
        cause = mechanisms.classify_thread(name)
    cgroup = container = job = None
    if hit.pid > 0 and hit.user is not None:
        text = decode(procfs.read(f"/proc/{hit.pid}/cgroup") or b"")
        cgroup, container, job = processes.parse_cgroup(text)
    record = StallCause(
        time_ns=eviction.time_ns,
        pid=eviction.victim,
        trigger=eviction.trigger,
        cause=cause,
        culprit_pid=_host_pid(hit.pid),
        culprit_tid=_host_pid(hit.tid),
        culprit_name=name,
        culprit_cgroup=cgroup,
        culprit_container=container,
        culprit_job=job,
        kernel_stack=stack,
        address=eviction.address,
        size_bytes=eviction.size_bytes,
    )
    return Identified(record, hit)


def invalidation(changes: Changes, names: TaskNames) -> Invalidation:
    """Build the record for a run of invalidations."""
    return Invalidation(
        time_ns=changes.first_ns,
        pid=changes.victim,
        duration_ns=changes.last_ns - changes.first_ns,
        count=changes.count,
        cause=changes.cause,
        culprit_pid=_host_pid(changes.culprit_pid),
        culprit_name=names.name(changes.culprit_pid) if changes.culprit_pid > 0 else None,
        by_restore=changes.by_restore,
        address=changes.start,
        size_bytes=changes.end - changes.start,
    )


def _host_pid(pid: int) -> int | None:
    """Return a sample's pid if it is of the same namespace as the pids in the driver's events."""
    return pid if pid > 0 and privileges.in_first_namespace("pid") else None


class Inspector:
    """Adds user stacks and mappings. Its calls may block. One thread at a time may use it."""

    def __init__(self) -> None:
        self._unwinder = Unwinder()
        self._python = PythonLines()

    def complete(self, identified: Identified) -> StallCause:
        """Return the record with all that can still be found out."""
        record, hit = identified
        is_running = _PROGRAM_ENDS.isdisjoint(mechanisms.functions_in(record.kernel_stack))
        if hit.user and hit.pid > 0 and is_running:
            frames = self._unwinder.unwind(hit.pid, hit.user)
            python = self._python.find(hit.pid, frames, record.cause)
            record = attrs.evolve(
                record,
                user_stack=tuple(frame.address for frame in frames),
                user_files=tuple(frame.region.path if frame.region else "" for frame in frames),
                user_offsets=tuple(frame.offset for frame in frames),
                user_build_ids=tuple(frame.build_id or "" for frame in frames),
                python_file=python.file if python else None,
                python_function=python.function if python else None,
                python_line=python.line if python else None,
                culprit_job=_job(hit.pid) or record.culprit_job,
            )
        return attrs.evolve(record, mapping=_mapping(record))


def _job(pid: int) -> str | None:
    try:
        identity = processes.identify(pid)
    except OSError:
        return None
    if identity is None:
        return None
    return processes.describe(pid, identity, processes.read_environment(pid)).job


def _mapping(record: StallCause) -> str | None:
    """Name the victim's mapping that was hit."""
    if record.address is None or record.cause in _UNMAPPING:
        return None
    victim = _host_pid(record.pid or 0)
    for region in regions(victim, only_code=False) if victim else ():
        if region.start <= record.address < region.end:
            return region.path or "[anonymous]"
    return None
