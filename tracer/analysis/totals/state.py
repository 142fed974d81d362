"""Batches in, totals out: the part of an analysis that reads.

`State.add` takes out what an overlapping trace has given already, and puts the tables that some
fold wants on their trace's waiting list. They wait until there are enough of them to be worth
numpy's overhead, so many small batches cost about what a few large ones do. Each trace's tables
are then folded in a round:

1. The records that say who a pid is are learnt, because they may come after its first events.
2. Each other kind is joined into one table, and each record gets the number of its process.
3. That chunk goes to the handlers that the folds in `tracer.analysis.registry` have for its kind.
"""

from collections.abc import Callable, Hashable
from typing import TypeVar, cast

import numpy as np

from tracer import records
from tracer.analysis import registry
from tracer.analysis.processes import LIFECYCLE, Machine, Processes
from tracer.analysis.totals.activity import Activity
from tracer.analysis.totals.fold import NO_OWNER, Chunk, Fold
from tracer.analysis.totals.host_memory import Memory
from tracer.analysis.totals.incident_fold import is_crash_log
from tracer.analysis.totals.mappings import Mappings
from tracer.analysis.totals.ranges import Ranges
from tracer.analysis.totals.samples import Culprits
from tracer.analysis.totals.stalls import Stalls
from tracer.analysis.totals.tables import HUGE, Ints, ints, too_many
from tracer.analysis.totals.traces import HeldTrace
from tracer.analysis.totals.work import Work
from tracer.records import roles, schema
from tracer.records.arrays import raw
from tracer.records.batch import Batch
from tracer.records.header import Header, trace_key
from tracer.records.overlap import Overlaps
from tracer.records.table import Table

MAX_PROCESSES = 1_000_000
MAX_TRACES = 100_000
CHUNK = 65536  # records that are worth a round
_TABLE_WEIGHT = 16  # what a waiting table costs by itself, in records
_RECORD_BYTES = 128  # a longer record weighs more
# Having one of these about a process shows that the driver gave us its events.
_DRIVER_EVENTS = (records.Stall, records.PageFault, records.Migration, records.Unmap)

# The spans say all that these do, and a storm is mostly made of them. So they are dropped
# at once, unless a fold has a handler for them.
_SAID_BY_SPANS = {records.FaultStart, records.FaultEnd, records.MigrateStart, records.MigrateEnd}

_Fold = TypeVar("_Fold", bound=Fold)


class Host:
    """What is known of one machine, apart from its processes."""

    def __init__(self) -> None:
        self.traces: list[HeldTrace] = []
        self.memory = Memory()
        self.settings: dict[str, str] = {}

    def main_traces(self) -> list[HeldTrace]:
        """Return the traces without the saved logs and PyTorch traces beside them.

        Those show no stalls, so their time does not count as traced.
        """
        return [
            trace
            for trace in self.traces
            if not is_crash_log(trace.header) and trace.header.target != "torch"
        ] or self.traces


class State:
    """All that an analysis keeps. `by` is what its report is to be grouped by, if anything."""

    def __init__(self, *, by: str | None = None) -> None:
        self.by = by
        self.processes = Processes()
        self.hosts: dict[Machine, Host] = {}
        self.traces: dict[Hashable, HeldTrace] = {}
        # For each process, the last trace to have covered it or, failing that, to have named it.
        self.homes: dict[int, HeldTrace] = {}
        self.with_events: set[int] = set()  # the processes of which the driver said something
        self.folds: list[Fold] = []
        self._handlers: dict[type[records.Record], list[Callable[[Chunk], None]]] = {}
        self._by_class: dict[type[Fold], Fold] = {}
        self._overlaps = Overlaps()
        self._waiting: dict[HeldTrace, None] = {}
        self._weight = 0
        for make in registry.FOLDS:
            self.add_fold(make(self))

    def add_fold(self, fold: Fold) -> None:
        """Add a fold that only this analysis has. It sees the batches that come afterwards."""
        self.folds.append(fold)
        self._by_class[type(fold)] = fold
        for kind, handler in fold.handlers().items():
            self._handlers.setdefault(kind, []).append(handler)

    def fold(self, kind: type[_Fold]) -> _Fold:
        """Return this analysis's fold of a class."""
        return cast(_Fold, self._by_class[kind])

    @property
    def stalls(self) -> Stalls:
        return self.fold(Stalls)

    @property
    def activity(self) -> Activity:
        return self.fold(Work).activity

    @property
    def ranges(self) -> Ranges:
        return self.fold(Work).ranges

    @property
    def mappings(self) -> Mappings:
        return self.fold(Work).mappings

    @property
    def culprits(self) -> Culprits:
        return self.fold(Work).culprits

    def add(self, batch: Batch) -> None:
        """Take a paired batch. Raises InputError if a table would pass its limit."""
        trace = self._trace_of(batch.header)
        trace.extend(batch)
        batch = self._overlaps.filter(batch.without(_SAID_BY_SPANS - self._handlers.keys()))
        for fold in self.folds:
            fold.add_batch(batch, trace)
        for piece in batch.pieces(4 * CHUNK):
            self.queue(trace, piece)
            if self._weight >= CHUNK:
                self.flush()
        if batch.end and trace in self._waiting:
            del self._waiting[trace]
            self._fold_round(trace)

    def flush(self) -> None:
        """Fold all that waits."""
        waiting = self._waiting
        self._waiting = {}
        self._weight = 0
        for trace in waiting:
            self._fold_round(trace)

    def _trace_of(self, header: Header) -> HeldTrace:
        key = trace_key(header)
        machine = self.processes.machine(header)
        if key not in self.traces:
            if len(self.traces) >= MAX_TRACES:
                raise too_many(MAX_TRACES, "traces")
            trace = self.traces[key] = HeldTrace(len(self.traces), machine, header)
            if machine not in self.hosts:
                self.hosts[machine] = Host()
            self.hosts[machine].traces.append(trace)
        return self.traces[key]

    def queue(self, trace: HeldTrace, batch: Batch) -> None:
        """Put a batch's tables on the waiting list. A fold may add records that it infers."""
        for kind, table in batch.tables.items():
            if kind in self._handlers or kind in LIFECYCLE:
                trace.waiting.setdefault(kind, []).append(table)
                self._waiting[trace] = None
                weight = max(table.length, table.size_bytes() // _RECORD_BYTES)
                self._weight += weight + _TABLE_WEIGHT

    def _fold_round(self, trace: HeldTrace) -> None:
        tables = {kind: Table.join(parts) for kind, parts in trace.waiting.items()}
        trace.waiting = {}
        self._learn(trace, [tables[kind] for kind in LIFECYCLE if kind in tables])
        for kind in schema.KINDS:
            if kind in tables and kind in self._handlers:
                chunk = Chunk(tables[kind], self._owners(trace, tables[kind]), trace)
                for handler in self._handlers[kind]:
                    handler(chunk)
        for fold in self.folds:
            fold.after_chunks(trace)

    def _learn(self, trace: HeldTrace, tables: list[Table]) -> None:
        found = [record for table in tables for record in table.records()]
        found.sort(key=lambda record: record.time_ns or 0)
        self.processes.learn(trace.machine, found)
        self._check_processes()
        for record in found:
            if isinstance(record, records.Process):
                life = self.processes.holder(trace.machine, record.pid, record.time_ns)
                self.note_home(life.index, trace)

    def note_home(self, index: int, trace: HeldTrace) -> None:
        """Note that a trace names a process."""
        home = self.homes.get(index)
        if home is trace:
            return
        life = self.processes.lives[index]
        if home is None or trace.covers(life) or not home.covers(life):
            self.homes[index] = trace

    def _owners(self, trace: HeldTrace, table: Table) -> Ints:
        """Return the number of each record's process."""
        if roles.owner_field(table.kind) != "pid":
            return np.full(table.length, NO_OWNER)
        pids = raw(table, "pid").astype(np.int64)
        times = ints(table, "time_ns", -1)
        field = schema.fields(table.kind)["pid"]
        no_pid = field.null if field.optional else None
        distinct, places = _distinct(pids)
        firsts, lasts = np.full(len(distinct), HUGE), np.full(len(distinct), -1)
        np.minimum.at(firsts, places, times)
        np.maximum.at(lasts, places, times)

        numbers = np.full(len(distinct), NO_OWNER)
        changed_hands = []
        spans = zip(distinct.tolist(), firsts.tolist(), lasts.tolist(), strict=True)
        for place, (pid, first_ns, last_ns) in enumerate(spans):
            if pid == no_pid:
                continue
            life = self.processes.sole_holder(trace.machine, pid, first_ns, last_ns)
            if life is None:
                changed_hands.append(place)
            else:
                numbers[place] = life.index
        owners: Ints = numbers.take(places)
        present = set(numbers.tolist())

        if changed_hands:
            rows = np.flatnonzero(np.isin(places, changed_hands))
            found = [
                self.processes.holder(trace.machine, pid, time_ns if time_ns >= 0 else None).index
                for pid, time_ns in zip(pids[rows].tolist(), times[rows].tolist(), strict=True)
            ]
            owners[rows] = found
            present.update(found)

        present.discard(NO_OWNER)
        for index in present:
            self.note_home(index, trace)
        if table.kind in _DRIVER_EVENTS:
            self.with_events |= present
        self._check_processes()
        return owners

    def _check_processes(self) -> None:
        if len(self.processes.lives) > MAX_PROCESSES:
            raise too_many(MAX_PROCESSES, "processes")


def _distinct(pids: Ints) -> tuple[Ints, Ints]:
    """Return the different pids in order, and each record's position among them."""
    lowest = int(pids.min())
    if int(pids.max()) - lowest >= CHUNK:
        distinct, places = np.unique(pids, return_inverse=True)
        return distinct, places
    # Pids are mostly close together, and counting is much faster than sorting.
    offsets = pids - lowest
    is_present = np.bincount(offsets) > 0
    return np.flatnonzero(is_present) + lowest, (is_present.cumsum() - 1).take(offsets)
