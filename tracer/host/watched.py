"""One process that a trace keeps an eye on, and what has been said about it so far."""

from collections.abc import Iterator, Mapping

import attrs

from tracer.clock import now_ns
from tracer.host import processes
from tracer.host.counters import DriverCounters
from tracer.host.pace import Pace
from tracer.host.processes import Identity
from tracer.records import Process, ProcessExit, Record

MAX_MAPPINGS = 100_000  # of one process; the kernel's default limit is 65,530
# Records go out in pieces of this many, so that no one step of ours takes a millisecond.
RECORDS_AT_ONCE = 256
# The least and the most seconds between two readings of its environment and mappings.
_INSPECTION_GAPS = (0.02, 60.0)


class WatchedProcess:
    """A process has up to three numbers, which differ only with containers.

    `pid` is the one in records and in the driver's events, `local_pid` the one in our /proc, and
    `sysfs_pid` the name of its folder of counters. One that our /proc does not show has no
    `identity`.
    """

    def __init__(self, pid: int, identity: Identity | None = None) -> None:
        self.pid = pid
        self.identity = identity
        self.local_pid: int | None = None
        self.namespace_pid: int | None = None
        if identity:
            self.local_pid = pid
            self.namespace_pid = processes.namespace_pid(pid)
        self.sysfs_pid: int | None = None
        self.counters: DriverCounters | None = None
        self.found_ns = now_ns()
        self.gone_ns: int | None = None
        self.exited_ns: int | None = None  # when the kernel told of its exit, if it has
        self.description: Process | None = None  # the last that was sent
        self.is_over = False  # its exit has been recorded, so its number may be another's
        # False for a bystander, which another source only wants to have named.
        self.uses_gpu = True
        self.covered: bool | None = None
        # What it told us itself, through the runtime's shim.
        self.own_name: str | None = None
        self.own_variables: Mapping[str, str] = {}
        # The rest is the inspector's, which the sampler only nudges.
        self.pace = Pace(*_INSPECTION_GAPS)
        self.variables: dict[str, str] | None = None
        self.inspections = 0
        self.event_ns = 0
        self.records_mappings = True
        self.mappings_are_due = True
        self.mapping_hashes: set[int] = set()
        self.mappings_cut = False

    def check_alive(self) -> bool:
        """Look whether it lives, even if its pid is in use again. In doubt, it does."""
        if self.gone_ns is None and self.local_pid is not None and self.identity is not None:
            try:
                holder = processes.identify(self.local_pid)
            except OSError:
                return True
            if holder and holder.start_ns != self.identity.start_ns:
                # It cannot have outlived the start of the process that now has its pid.
                self.gone_ns = min(now_ns(), max(holder.start_ns, self.found_ns))
            elif not holder or not holder.alive:
                self.gone_ns = self.exited_ns or now_ns()
        return self.gone_ns is None

    def outline(self) -> Process:
        """Return what can be said at once, without waiting for its address space."""
        if self.local_pid is None or self.identity is None:
            return Process(time_ns=None, pid=self.pid)
        if self.gone_ns is None:
            return processes.describe(self.local_pid, self.identity, self.variables)
        return Process(
            time_ns=None,
            pid=self.pid,
            name=self.identity.name,
            namespace_pid=self.namespace_pid,
            start_ns=self.identity.start_ns,
        )

    def inspect(self) -> Process | None:
        """Return who it is now, or None if that can no longer be told. This may block."""
        if self.local_pid is None or self.identity is None:
            return None
        variables = processes.read_environment(self.local_pid)
        if variables is None:
            variables = self.variables
        try:
            before = processes.identify(self.local_pid)
            description = processes.describe(self.local_pid, before or self.identity, variables)
            after = processes.identify(self.local_pid)
        except OSError:
            return None
        if not after or after.start_ns != self.identity.start_ns:
            return None
        if not after.alive and self.description:  # what is read on its way out is incomplete
            return None
        self.variables = variables
        return description

    def update_description(self, description: Process) -> list[Record]:
        """Add what /proc does not know to a description. Return it, unless it is no news."""
        old = self.description
        # The first description under a number holds from when the process was found.
        time_ns = self.found_ns
        if old and old.pid == self.pid:
            time_ns = now_ns()
        # /proc shows the environment of the last exec. A rank may have been set since.
        rank = processes.rank_in(self.own_variables)
        new = attrs.evolve(
            description,
            pid=self.pid,
            time_ns=time_ns,
            covered=self.covered,
            name=description.name or self.own_name,
            job=processes.job_in(self.own_variables) or description.job,
            rank=description.rank if rank is None else rank,
        )
        if old and attrs.evolve(old, time_ns=time_ns) == new:
            return []
        self.description = new
        return [new]

    def exits(self) -> list[ProcessExit]:
        """Return an exit for each number that records have carried."""
        numbers = dict.fromkeys([self.pid, self.local_pid or self.pid])
        return [ProcessExit(time_ns=self.gone_ns, pid=number) for number in numbers]

    def new_mappings(self, room: int) -> Iterator[list[Record]]:
        """Yield those that were not there last time, keeping at most `room` more. It may block."""
        if self.local_pid is None or not self.records_mappings:
            return
        pid, time_ns, before = self.pid, now_ns(), self.mapping_hashes
        limit = min(MAX_MAPPINGS, len(before) + room)
        present: set[int] = set()
        new: list[Record] = []
        try:
            for line in processes.mapping_lines(self.local_pid):
                if len(present) >= limit:
                    self.mappings_cut = True
                    break
                key = hash((pid, line))
                present.add(key)
                if key not in before:
                    new.append(processes.parse_mapping(line, pid, time_ns))
                    if len(new) == RECORDS_AT_ONCE:
                        yield new
                        new = []
        except (OSError, ValueError):
            present |= before
        self.mapping_hashes = present or before
        if new:
            yield new
