"""Batches in, totals out: which fold each kind of record goes to.

Tables wait until there are enough of them to be worth numpy's overhead, so many small batches
cost about what a few large ones do.
"""

from collections.abc import Hashable
from typing import Protocol

import numpy as np

from tracer import records
from tracer.analysis.processes import LIFECYCLE, Census, Machine
from tracer.analysis.totals import gaps, incidents
from tracer.analysis.totals.activity import Activity
from tracer.analysis.totals.counters import DriverCounters, PerfCounters
from tracer.analysis.totals.earlier import EarlierStalls
from tracer.analysis.totals.host_memory import MAX_READINGS, Memory
from tracer.analysis.totals.mappings import Mappings
from tracer.analysis.totals.paging import Faults, Latencies, Moves, Traffic
from tracer.analysis.totals.ranges import Ranges
from tracer.analysis.totals.samples import Culprits
from tracer.analysis.totals.stalls import Stalls
from tracer.analysis.totals.tables import HUGE, Groups, Ints, Recent, ints, raw, too_many
from tracer.analysis.totals.traces import Trace
from tracer.recording.selection import trace_key
from tracer.records.batch import Batch
from tracer.records.table import Table

MAX_PROCESSES = 100_000
MAX_TRACES = 100_000
MAX_SETTINGS = 1024
CHUNK = 65536

# In the order in which they are folded: a kernel is set against the spans before it.
_OF_PROCESSES = (
    *(records.Stall, records.PageFault, records.Migration, records.Unmap, records.Mapping),
    *(records.Sample, records.Kernel, records.DispatchCounters, records.ApiCall, records.Copy),
    *(records.ProcessCounters, records.TaskName, records.QueueRestore),
)
_OF_HOSTS = (records.HostActivity, records.HostSettings, records.Counter, records.KernelLog)
_WANTED = frozenset((*LIFECYCLE, *_OF_PROCESSES, *_OF_HOSTS, *gaps.KINDS, *incidents.KINDS))


class Observer(Protocol):
    """Is shown every fault, migration and kernel, with the number of its process."""

    def add_faults(self, faults: Faults) -> None: ...
    def add_moves(self, moves: Moves) -> None: ...
    def add_kernels(self, table: Table, lives: Ints) -> None: ...


class Host:
    """What is kept for each machine."""

    def __init__(self) -> None:
        self.traces: list[Trace] = []
        self.memory = Memory()
        self.settings: dict[str, str] = {}
        self.counters = PerfCounters()
        self.incidents = incidents.Incidents()


class State:
    def __init__(self, observer: Observer | None = None) -> None:
        self.census = Census()
        self.hosts: dict[Machine, Host] = {}
        self.homes: dict[int, Trace] = {}  # where each process was last heard of
        self.stalls, self.earlier = Stalls(), EarlierStalls()
        self.latencies, self.migrations, self.copies = Latencies(), Traffic(), Traffic()
        self.unmaps = Groups("processes and GPUs", 2, np.add)
        self.ranges, self.mappings, self.culprits = Ranges(), Mappings(), Culprits()
        self.activity = Activity(self.stalls)
        self.driver = DriverCounters()
        self.gaps = gaps.Gaps()
        self.traces: dict[Hashable, Trace] = {}
        self._observer = observer
        self._waiting: dict[Trace, None] = {}
        self._weight = self._readings = 0

    def add(self, batch: Batch) -> None:
        key, machine = trace_key(batch.header), self.census.machine(batch.header)
        if key not in self.traces:
            if len(self.traces) >= MAX_TRACES:
                raise too_many(MAX_TRACES, "traces")
            self.traces[key] = Trace(machine, batch.header)
            self.hosts.setdefault(machine, Host()).traces.append(self.traces[key])
        trace = self.traces[key]
        trace.extend(batch)
        for piece in batch.pieces(4 * CHUNK):
            for kind, table in piece.tables.items():
                if kind in _WANTED:
                    trace.waiting.setdefault(kind, []).append(table)
                    self._waiting[trace] = None
                    self._weight += max(table.length, table.size_bytes() // 128) + 16
            if self._weight >= CHUNK:
                self.flush()
        if batch.end and trace in self._waiting:
            del self._waiting[trace]
            self._fold(trace)

    def flush(self) -> None:
        waiting, self._waiting, self._weight = self._waiting, {}, 0
        for trace in waiting:
            self._fold(trace)

    def _fold(self, trace: Trace) -> None:
        batch, trace.waiting = Batch.from_tables(map(Table.join, trace.waiting.values())), {}
        machine, host = trace.machine, self.hosts[trace.machine]
        lifecycle = sorted(batch.records(*LIFECYCLE), key=lambda record: record.time_ns or 0)
        self.census.learn(machine, lifecycle)
        self._check_census()
        for kind in _OF_PROCESSES:
            if table := batch.tables.get(kind):
                self._fold_table(trace, table, self._owners(trace, table))
        self.gaps.add(machine, batch.records(*gaps.KINDS))
        host.counters.add(trace, batch.records(records.Counter))
        for found in batch.records(records.HostSettings):
            if len(host.settings) < MAX_SETTINGS:
                host.settings.update(found.settings)
        if count := batch.count(records.HostActivity):
            host.memory.add(batch.records(records.HostActivity))
            self._count_readings(count)
        events = [event for kind in incidents.KINDS for event in batch.records(kind)]
        for incident in host.incidents.add(events, batch.records(records.KernelLog)):
            if (time_ns := incident.event.time_ns) is not None:
                incident.faults_before = self._before(self.activity.faults, machine, time_ns)
                incident.migrations_before = self._before(self.activity.moves, machine, time_ns)

    def _fold_table(self, trace: Trace, table: Table, lives: Ints) -> None:
        kind, everyone, observer = table.kind, self.census.lives, self._observer
        if kind is records.PageFault:
            faults = Faults.of(table, lives)
            self.latencies.add(faults)
            self.ranges.add_faults(faults)
            self.activity.add_faults(faults)
            if observer:
                observer.add_faults(faults)
        elif kind is records.Migration:
            moves = Moves.of(table, lives)
            self.migrations.add(moves)
            self.ranges.add_moves(moves)
            self.activity.add_moves(moves)
            self.culprits.add_moves(moves)
            if observer:
                observer.add_moves(moves)
        elif kind is records.Stall:
            exits = ((life, everyone[life].exit_ns) for life in np.unique(lives).tolist())
            self.stalls.add(
                table, lives, trace.end_ns, {k: ns for k, ns in exits if ns is not None}
            )
        elif kind is records.QueueRestore:
            self.earlier.add(table, lives)
        elif kind is records.Unmap:
            self.unmaps.add(lives, ints(table, "gpu_id"), np.ones_like(lives))
        elif kind is records.Mapping:
            self.mappings.add(table, lives, trace.machine.index)
        elif kind is records.Sample:
            self.culprits.add_samples(table, lives, trace.machine.index)
        elif kind is records.Kernel:
            self.activity.add_kernels(table, lives, trace.machine.index, trace.end_ns)
            if observer:
                observer.add_kernels(table, lives)
        elif kind is records.DispatchCounters:
            self.activity.add_counters(table, lives)
        elif kind is records.ApiCall:
            self.activity.add_calls(table, lives)
        elif kind is records.Copy:
            self.copies.add_copies(table, lives)
        elif kind is records.ProcessCounters:
            for life, reading in zip(lives.tolist(), table.records(), strict=True):
                self.driver.add(trace, life, reading)
        else:
            self.mappings.keep(table, trace.machine.index)
            for life, task in zip(lives.tolist(), table.records(), strict=True):
                if task.tid == task.pid and everyone[life].description is None:
                    everyone[life].name = task.name

    def _owners(self, trace: Trace, table: Table) -> Ints:
        """The number of each record's process."""
        census, machine, pids = self.census, trace.machine, raw(table, "pid")
        low, high = int(pids.min()), int(pids.max())
        if high - low < CHUNK:
            places = (pids - low).astype(np.int64)
            present = np.flatnonzero(np.bincount(places))
            distinct, numbers = present + low, np.empty(high - low + 1, np.int64)
        else:
            distinct, places = np.unique(pids, return_inverse=True)
            present, numbers = np.arange(len(distinct)), np.empty(len(distinct), np.int64)
        times = ints(table, "time_ns", -1)
        firsts, lasts = np.full(len(numbers), HUGE), np.full(len(numbers), -1)
        np.minimum.at(firsts, places, times)
        np.maximum.at(lasts, places, times)
        seen = zip(
            distinct.tolist(), firsts[present].tolist(), lasts[present].tolist(), strict=True
        )
        holders = [census.sole_holder(machine, *each) for each in seen]
        numbers[present] = [life.index if life else -1 for life in holders]
        self.homes.update((life.index, trace) for life in holders if life)
        lives: Ints = numbers.take(places)
        if None in holders:  # a pid may have changed hands among these very records
            rows = np.flatnonzero(lives < 0)
            pairs = zip(pids[rows].tolist(), times[rows].tolist(), strict=True)
            found = [census.holder(machine, pid, None if ns < 0 else ns).index for pid, ns in pairs]
            lives[rows] = found
            self.homes.update(dict.fromkeys(found, trace))
        self._check_census()
        return lives

    def _check_census(self) -> None:
        if len(self.census.lives) > MAX_PROCESSES:
            raise too_many(MAX_PROCESSES, "processes")

    def _count_readings(self, count: int) -> None:
        self._readings += count
        if self._readings > MAX_READINGS + len(self.hosts):
            for host in self.hosts.values():
                host.memory.halve()
            self._readings = sum(len(host.memory) for host in self.hosts.values())

    def _before(self, recent: Recent, machine: Machine, time_ns: int) -> int:
        """How many of a machine's recent spans began in the seconds before an incident."""
        count = 0
        for lives, starts, *_ in recent.parts:
            near = (starts <= time_ns) & (starts >= max(time_ns, 0) - incidents.BEFORE_NS)
            if len(self.hosts) == 1:
                count += int(np.count_nonzero(near))
                continue
            for life, spans in zip(*np.unique(lives[near], return_counts=True), strict=True):
                count += int(spans) * (self.census.lives[life].machine is machine)
        return count
