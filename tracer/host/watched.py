"""One process that a trace keeps an eye on, and what has been said about it so far."""

from collections.abc import Iterator

import attrs

from tracer.clock import now_ns
from tracer.host import processes
from tracer.host.counters import DriverCounters
from tracer.host.pace import Pace
from tracer.host.processes import Identity
from tracer.records import Process, ProcessExit, Record

MAX_MAPPINGS = 100_000  # of one process; the kernel's default limit is 65,530
# Mappings go out in pieces of this many, so that no one step of ours takes a millisecond.
PIECE = 256


class Watched:
    """A process has up to three numbers: `pid` in records, `local` in our /proc, and sysfs's.

    They differ only with containers. One that our /proc does not show has no `identity`.
    """

    def __init__(self, pid: int, identity: Identity | None = None) -> None:
        self.pid, self.identity = pid, identity
        self.local = pid if identity else None
        self.sysfs: int | None = None
        self.inner_pid = processes.namespace_pid(pid) if identity else None
        self.counters: DriverCounters | None = None
        self.found_ns = now_ns()
        self.gone_ns: int | None = None
        self.description: Process | None = None
        self.is_over = False  # its exit has been recorded, so its number may be another's
        # The inspector's, which the sampler only nudges.
        self.pace = Pace(0.02, 60.0)
        self.variables: dict[str, str] | None = None
        self.inspections = 0
        self.event_ns = 0
        self.records_mappings = True  # false for a bystander that only needs a name
        self.wants_mappings = True
        self.mappings: set[int] = set()
        self.mappings_cut = False

    def check(self) -> bool:
        """Whether it lives, even if its pid is in use again. In doubt, it does."""
        if self.gone_ns is None and self.local is not None and self.identity is not None:
            try:
                holder = processes.identify(self.local)
            except OSError:
                return True
            if holder and holder.start_ns != self.identity.start_ns:
                self.gone_ns = min(now_ns(), max(holder.start_ns, self.found_ns))
            elif not holder or not holder.alive:
                self.gone_ns = now_ns()
        return self.gone_ns is None

    def outline(self) -> Process:
        """What can be said at once, without waiting for its address space."""
        if self.local is None or self.identity is None:
            return Process(time_ns=None, pid=self.pid)
        if self.gone_ns is None:
            return processes.describe(self.local, self.identity, self.variables)
        name, start_ns, _ = self.identity
        return Process(
            time_ns=None, pid=self.pid, name=name, namespace_pid=self.inner_pid, start_ns=start_ns
        )

    def describe(self) -> Process | None:
        """Who it is now, or None if that can no longer be told. This may block."""
        if self.local is None or self.identity is None:
            return None
        variables = processes.read_environment(self.local)
        if variables is None:
            variables = self.variables
        try:
            before = processes.identify(self.local)
            description = processes.describe(self.local, before or self.identity, variables)
            after = processes.identify(self.local)
        except OSError:
            return None
        if not after or after.start_ns != self.identity.start_ns:
            return None
        if not after.alive and self.description:  # what is read on its way out is incomplete
            return None
        self.variables = variables
        return description

    def announce(self, description: Process) -> list[Record]:
        """The description under the pid that records carry, unless it was given already."""
        old = self.description
        time_ns = now_ns() if old and old.pid == self.pid else self.found_ns
        new = attrs.evolve(description, pid=self.pid, time_ns=time_ns)
        if old and attrs.evolve(old, time_ns=time_ns) == new:
            return []
        self.description = new
        return [new]

    def exits(self) -> list[ProcessExit]:
        """One for each number that records have carried."""
        numbers = dict.fromkeys([self.pid, self.local or self.pid])
        return [ProcessExit(time_ns=self.gone_ns, pid=number) for number in numbers]

    def new_mappings(self, room: int) -> Iterator[list[Record]]:
        """Those that were not there last time, with at most `room` more kept. This may block."""
        if self.local is None or not self.records_mappings:
            return
        pid, time_ns, before = self.pid, now_ns(), self.mappings
        limit = min(MAX_MAPPINGS, len(before) + room)
        present: set[int] = set()
        new: list[Record] = []
        try:
            for line in processes.mapping_lines(self.local):
                if len(present) >= limit:
                    self.mappings_cut = True
                    break
                present.add(key := hash((pid, line)))
                if key not in before:
                    new.append(processes.parse_mapping(line, pid, time_ns))
                    if len(new) == PIECE:
                        yield new
                        new = []
        except (OSError, ValueError):
            present |= before
        self.mappings = present or before
        if new:
            yield new
