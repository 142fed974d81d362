"""Cutting one trace to a window of time, and to some of its processes.

What comes out looks like a shorter trace, and adjacent windows add up:

- The header starts, and `End` falls, inside the window.
- A stall is cut to its part inside, with the retries of that part. If it began earlier, it brings
  its cause along. Any other span belongs to the window in which it starts.
- Context, such as who a pid is, is written only once. So that of the processes which were alive in
  the window is kept, from whenever it was written. What comes before the window waits, because its
  process may exit first, and is given out with the first sign that the trace lasted so long.
"""

import itertools
from array import array
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Hashable
from typing import Any

import attrs
import numpy as np

from tracer import records
from tracer.kfd.spans import MAX_AGE_NS
from tracer.recording import headers
from tracer.recording.digest import FREED_LATELY_NS, MAX_CAUSES, is_near_start
from tracer.recording.owners import FIRST_NS, LAST_NS, Owners, distinct_numbers
from tracer.records import Record, arrays, roles
from tracer.records.arrays import Mask
from tracer.records.batch import Batch, PairedBatch
from tracer.records.header import Header
from tracer.records.schema import NO_TIME
from tracer.records.table import Table
from tracer.text import SECOND_NS

# Nothing later than this after a window matters to it, except what is in a digest: by then every
# fault that began inside has ended or been given up, and every process has been described.
AFTER_NS = MAX_AGE_NS + SECOND_NS
# Loss is noticed a little after or before the records that it took.
LOSS_MARGIN_NS = SECOND_NS
MAX_WAITING_RECORDS = 200_000
_MAX_PROCESSES = 1_000_000

# The context that belongs to a process.
_DESCRIPTIONS = frozenset(kind for kind in roles.CONTEXT if roles.owner_field(kind))


class _EarlyContext:
    """What was said, before the window, of the processes that have not exited since."""

    def __init__(self, since_ns: int) -> None:
        self.count = 0
        self._since_ns = since_ns
        self._by_pid: dict[int | None, dict[Hashable, tuple[int, Record]]] = {}
        self._starts: dict[int, int] = {}
        self._arrivals = itertools.count()

    def add(self, batch: Batch) -> None:
        """Take context and exits."""
        if records.ProcessExit in batch.tables:
            for pid in batch.tables[records.ProcessExit].numbers("pid"):
                self._forget(pid)
            batch = _after_exits(batch)
        for record in batch:
            self._add(record)

    def _add(self, record: Any) -> None:
        pid = getattr(record, "pid", None)
        if isinstance(record, records.Process) and record.start_ns is not None:
            if self._starts.get(record.pid, record.start_ns) != record.start_ns:
                self._forget(pid)  # its pid has been used again
            self._starts[record.pid] = record.start_ns
        own = self._by_pid.setdefault(pid, {})
        self.count -= len(own)
        arrival = next(self._arrivals)
        if isinstance(record, records.Allocation):
            own["allocation", record.address] = arrival, record
        elif isinstance(record, records.Free) and not self._is_recent(record):
            own.pop(("allocation", record.address), None)
        else:
            own[arrival] = arrival, record
        self.count += len(own)

    def _is_recent(self, record: Record) -> bool:
        return (record.time_ns or 0) >= self._since_ns - FREED_LATELY_NS

    def _forget(self, pid: Any) -> None:
        self.count -= len(self._by_pid.pop(pid, ()))
        self._starts.pop(pid, None)

    def take(self) -> list[Record]:
        """Return all that is held, in its order, and hold it no more."""
        entries = [entry for own in self._by_pid.values() for entry in own.values()]
        self._by_pid, self._starts, self.count = {}, {}, 0
        return [record for _, record in sorted(entries, key=lambda entry: entry[0])]


def _after_exits(batch: Batch) -> Batch:
    """Leave out the exits, and whatever a process's exit follows, without building any of it."""
    exit_pids = batch.tables[records.ProcessExit].numbers("pid")
    exits = dict(zip(exit_pids, arrays.places(batch, records.ProcessExit).tolist(), strict=True))
    masks = {}
    for kind, table in batch.without([records.ProcessExit]).tables.items():
        if kind in _DESCRIPTIONS:
            exit_places = map(exits.get, table.numbers("pid"), itertools.repeat(-1))
            masks[kind] = arrays.places(batch, kind) > np.fromiter(exit_places, np.int64)
        else:
            masks[kind] = np.ones(table.length, np.bool_)
    return arrays.take(batch, masks)


class _Stalls:
    """Cuts stalls to the window. It must see each batch before any of it is left out."""

    def __init__(self, since_ns: int, until_ns: int) -> None:
        self._since_ns, self._until_ns = since_ns, until_ns
        self._retries: dict[tuple[int, int], array[int]] = {}  # inside the window, by pid and GPU
        self._causes: dict[int | None, deque[records.StallCause]] = {}

    def note_retries(self, restores: Table) -> None:
        """Take the restores that lie inside the window."""
        rows = np.flatnonzero(arrays.raw(restores, "rescheduled"))
        columns = (arrays.raw(restores, n)[rows].tolist() for n in ("pid", "gpu_id", "time_ns"))
        for pid, gpu_id, time_ns in zip(*columns, strict=True):
            self._retries.setdefault((pid, gpu_id), array("q")).append(time_ns)

    def note_causes(self, causes: Table, is_early: Mask) -> None:
        """Take the causes that lie before the window."""
        pids = arrays.raw(causes, "pid")
        for pid in distinct_numbers(pids[is_early]):
            rows = np.flatnonzero(is_early & (pids == pid))[-MAX_CAUSES:]
            found = arrays.take_rows(causes, rows).records()
            self._causes.setdefault(found[0].pid, deque(maxlen=MAX_CAUSES)).extend(found)

    def forget_causes(self, exits: Table) -> None:
        for pid in self._causes.keys() & set(exits.numbers("pid")):
            del self._causes[pid]

    def take_causes(self, stalls: Table) -> list[Record]:
        """Return the causes of those stalls that began before the window, moved to its start."""
        if not self._causes:
            return []
        moved: list[Record] = []
        is_early = arrays.raw(stalls, "time_ns") < self._since_ns
        for stall in arrays.take_rows(stalls, np.flatnonzero(is_early)).records():
            for victim in stall.pid, None:
                near = [
                    cause
                    for cause in self._causes.pop(victim, ())
                    if is_near_start(cause, stall.time_ns)
                ]
                if near:
                    moved.append(attrs.evolve(near[-1], time_ns=self._since_ns))
                    break
        return moved

    def cut(self, stalls: Table) -> Table:
        """Cut stalls that reach into the window."""
        times, lengths = arrays.raw(stalls, "time_ns"), arrays.raw(stalls, "duration_ns")
        has_end = lengths >= 0
        starts = times.clip(self._since_ns)
        ends = np.where(has_end, times + np.minimum(lengths, LAST_NS - times.clip(0)), LAST_NS)
        retries = arrays.raw(stalls, "retries").copy()
        pids, gpu_ids = stalls.numbers("pid"), stalls.numbers("gpu_id")
        for row in np.flatnonzero(retries).tolist():
            inside = self._retries.get((pids[row], gpu_ids[row]), array("q"))
            first, stop = bisect_left(inside, starts[row]), bisect_right(inside, ends[row])
            retries[row] = min(max(stop - first, 0), retries[row])
            del inside[: first + int(retries[row])]
        lengths = np.where(has_end, ends.clip(None, self._until_ns) - starts, lengths)
        cut = {"time_ns": starts, "duration_ns": lengths, "retries": retries}
        return Table(
            stalls.kind, stalls.length, stalls.columns | {n: c.tobytes() for n, c in cut.items()}
        )


class Window:
    """One trace's window, from `since_ns` up to but not including `until_ns`, on its own clock.

    `matched` says whether it has kept anything but context or, with `owners`, any of theirs.
    """

    def __init__(
        self, header: Header, start_ns: int, since_ns: int, until_ns: int, owners: Owners | None
    ) -> None:
        self.matched = False
        self._since_ns, self._until_ns = since_ns, until_ns
        self._owners = owners
        self._stalls = _Stalls(since_ns, until_ns)
        self._early = _EarlyContext(since_ns)
        self._waiting: list[Batch] | None = [] if since_ns > start_ns else None
        self._alive: set[int] = set()  # the pids of which anything has been kept
        self._open_stalls: list[Table] = []  # these reach into the window if the trace does
        self._header = headers.starting_at(header, max(start_ns, since_ns), joined_late=False)
        if owners is not None:
            self._header.settings["chosen_pids"] = sorted(owners.pids)

    def narrow(self, batch: Batch) -> list[Batch]:
        """Return what is kept of a paired batch, after anything that has waited for it."""
        if self._owners is not None:
            self._owners.threads.learn(batch)
            batch = arrays.take(batch, {k: self._owners.mask(t) for k, t in batch.tables.items()})
        self._note_early(batch)
        inside = arrays.take(batch, {k: self._is_inside(t) for k, t in batch.tables.items()})
        kept = self._with_stalls_cut(inside.with_origin(self._header))
        end = batch.end
        lasted = end is not None and (end.time_ns is None or end.time_ns > self._since_ns)
        if lasted and self._open_stalls:
            still_open = Batch.from_tables([Table.join(self._open_stalls)], header=self._header)
            kept = Batch.join([kept, self._with_stalls_cut(still_open)])
        is_context = kept.tables.keys() <= roles.CONTEXT
        self.matched |= any(map(self._is_match, kept.tables))
        late = self._late_context(batch)
        if self._waiting is not None and is_context and not (lasted or late or self._is_full()):
            self._waiting += [kept] if kept else []
            return []
        parts = [self._batch_of(self._early.take()), *(self._waiting or ()), kept]
        self._waiting = None
        for part in parts:
            self._note_alive(part)
        parts.append(self._batch_of(self._of_the_living(late)))
        if end is not None and end.time_ns is not None:
            end = attrs.evolve(end, time_ns=min(max(end.time_ns, self._since_ns), self._until_ns))
        whole = Batch.join([part for part in parts if part] or [kept])
        if self._owners is not None and records.Process in whole.tables:
            self.matched = True  # A healthy process has nothing but its description.
        if not whole and not end:
            return []
        return [PairedBatch.of(whole.with_origin(self._header, end))]

    def _batch_of(self, found: list[Record]) -> Batch:
        return Batch(found, header=self._header)

    def _is_full(self) -> bool:
        return self._early.count + sum(map(len, self._waiting or ())) > MAX_WAITING_RECORDS

    def _is_match(self, kind: type[Record]) -> bool:
        if kind in roles.CONTEXT:
            return False
        may_name_them = kind is records.KernelLog or roles.owner_field(kind) is not None
        return self._owners is None or may_name_them

    def _is_early(self, table: Table) -> Mask:
        times = arrays.raw(table, "time_ns")
        is_early: Mask = (times < self._since_ns) & (times != NO_TIME)
        return is_early

    def _note_early(self, batch: Batch) -> None:
        if self._since_ns == FIRST_NS:
            return
        if records.StallCause in batch.tables:
            causes = batch.tables[records.StallCause]
            self._stalls.note_causes(causes, self._is_early(causes))
        if records.Stall in batch.tables:
            stalls = batch.tables[records.Stall]
            is_open = self._is_early(stalls) & arrays.equals(stalls, "outcome", "open")
            if is_open.any():
                self._open_stalls.append(arrays.take_rows(stalls, np.flatnonzero(is_open)))
        about = batch.only({*roles.CONTEXT, records.ProcessExit})
        if about:
            early = arrays.take(about, {k: self._is_early(t) for k, t in about.tables.items()})
            self._early.add(early)
            if records.ProcessExit in early.tables:
                self._stalls.forget_causes(early.tables[records.ProcessExit])

    def _is_inside(self, table: Table) -> Mask:
        kind, since_ns, until_ns = table.kind, self._since_ns, self._until_ns
        times = arrays.raw(table, "time_ns")
        if kind in roles.LOSS:
            since_ns = max(since_ns - LOSS_MARGIN_NS, FIRST_NS)
            until_ns = min(until_ns + LOSS_MARGIN_NS, LAST_NS)
        elif kind in roles.CONTEXT and kind not in _DESCRIPTIONS:
            until_ns = LAST_NS  # a notice is often given only when the trace ends
        if kind is records.HostActivity:
            starts = times - arrays.raw(table, "interval_ns").clip(0)
            inside = (times > since_ns) & (starts < until_ns)
        else:
            inside = (times >= since_ns) & (times < until_ns)
        if kind is records.Stall:
            ends = times + arrays.raw(table, "duration_ns").clip(0)
            inside |= self._is_early(table) & (ends > since_ns)
        is_inside: Mask = inside | (times == NO_TIME)
        return is_inside

    def _with_stalls_cut(self, batch: Batch) -> Batch:
        if records.QueueRestore in batch.tables:
            self._stalls.note_retries(batch.tables[records.QueueRestore])
        stalls = batch.tables.get(records.Stall)
        if stalls is None:
            return batch
        causes = self._stalls.take_causes(stalls)
        tables = batch.tables | {records.Stall: self._stalls.cut(stalls)}
        batch = batch.with_tables(tables.values(), batch.order)
        return Batch.join([self._batch_of(causes), batch]) if causes else batch

    def _note_alive(self, batch: Batch) -> None:
        if self._until_ns == LAST_NS or len(self._alive) >= _MAX_PROCESSES:
            return
        for kind, table in batch.tables.items():
            name = roles.owner_field(kind)
            if name is not None:
                self._alive.update(distinct_numbers(arrays.raw(table, name)))
        if records.ProcessExit in batch.tables:
            self._alive.difference_update(batch.tables[records.ProcessExit].numbers("pid"))

    def _late_context(self, batch: Batch) -> Batch:
        """Return the descriptions and exits that come soon after the window."""
        if self._until_ns == LAST_NS:
            return Batch()
        last_ns = min(self._until_ns + AFTER_NS, LAST_NS)
        masks = {}
        for kind, table in batch.tables.items():
            is_memory = kind in (records.Allocation, records.Free)  # which hold from then on only
            if kind is records.ProcessExit or (kind in _DESCRIPTIONS and not is_memory):
                times = arrays.raw(table, "time_ns")
                masks[kind] = (times >= self._until_ns) & (times < last_ns)
        return arrays.take(batch, masks)

    def _of_the_living(self, late: Batch) -> list[Record]:
        """Choose the late descriptions of those processes that were alive in the window."""
        kept: list[Record] = []
        record: Any
        for record in late:
            if isinstance(record, records.ProcessExit):
                self._alive.discard(record.pid)
                continue
            if isinstance(record, records.Process) and record.start_ns is not None:
                if record.start_ns < self._until_ns:
                    self._alive.add(record.pid)
                else:
                    self._alive.discard(record.pid)
            if record.pid in self._alive:
                kept.append(record)
        return kept
