"""Choosing the few records of a file that matter to a reader who wants some other time.

Read in the file's place, the digest must leave that reader exactly where the file would have. It
also serves the search for a job, an incident or the longest stall. So it has:

- every process and its exit, every incident's records, all loss, and any record with no time;
- the mappings, code and memory of the processes that outlive the file;
- the evictions and restores that do not cancel out within the file, with their causes;
- each process's longest stall, and one stall for each set of triggers;
- one record for each thread, which says whose it is.

A *group* is an eviction with the restore that balances it, and all that is nested between them.
Leaving out a whole group never changes how the rest pairs, even if the file began in mid-stall,
which is why nothing need be known of earlier files.
"""

import itertools
from collections import deque
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from tracer import records
from tracer.logs import incidents
from tracer.records import Record, roles
from tracer.records.batch import Batch
from tracer.records.schema import CODES, NO_TIME, fields
from tracer.records.table import Table
from tracer.text import SECOND_NS

MAX_RECORDS = 100_000
# A stall's cause is recorded at most this long before the stall's start, or after it.
CAUSE_LEAD_NS = 2 * SECOND_NS
CAUSE_LAG_NS = 20_000
MAX_CAUSES = 256  # of one process, that are held for a stall that has yet to end
FREED_LATELY_NS = 10 * SECOND_NS  # a fault may be in memory that was freed so lately

_EXITS = (records.ProcessExit, records.ProcessEnd)
_ALWAYS = frozenset(
    {
        *(records.Process, records.TaskName, records.HostSettings, records.Notice),
        *_EXITS,
        *roles.LOSS,
        *incidents.KINDS,
    }
)
_OF_STALLS = (records.QueueEvict, records.QueueRestore, records.StallCause)
_OF_MEMORY = (records.Allocation, records.Free)
_LOOKED_AT = frozenset({*_ALWAYS, *roles.CONTEXT, *_OF_STALLS})
# The last of each of these makes a reader give up on the faults and moves that never ended.
_OF_PAGING = (records.FaultStart, records.FaultEnd, records.MigrateStart, records.MigrateEnd)


class _Entry(NamedTuple):
    place: int  # in the file
    record: Any


class _Group(NamedTuple):
    length_ns: int
    start_ns: int
    entries: list[_Entry]


class Digest:
    """Give it the batches of one trace in one file. `min_ns` and `max_ns` span all their times."""

    def __init__(self) -> None:
        self.min_ns: int | None = None
        self.max_ns: int | None = None
        self._count = 0
        self._kept: dict[int, Record] = {}
        self._details: dict[int, dict[Hashable, _Entry]] = {}  # by pid
        self._frees: list[tuple[_Entry, _Entry]] = []  # each with its allocation
        self._threads: dict[int, int] = {}
        self._last_paging: dict[type[Record], _Entry] = {}
        self._open: dict[tuple[int, int], list[_Entry]] = {}  # by pid and GPU
        self._depths: dict[tuple[int, int], int] = {}
        self._longest: dict[int, _Group] = {}
        self._trigger_sets: set[Hashable] = set()
        self._causes: dict[int | None, deque[_Entry]] = {}

    @property
    def is_too_large(self) -> bool:
        """Whether it is no use, because it would hold nearly all that the file does."""
        held = (self._kept, self._frees, *self._details.values(), *self._open.values())
        return sum(map(len, held)) > MAX_RECORDS

    def add(self, batch: Batch) -> None:
        for table in batch.tables.values():
            self._add_table(batch, table)
        looked_at = batch.only(_LOOKED_AT)
        codes = {CODES[kind] for kind in looked_at.tables}
        places = itertools.compress(
            itertools.count(self._count), map(codes.__contains__, batch.order)
        )
        for place, record in zip(places, looked_at, strict=False):
            self._add(_Entry(place, record))
        self._count += len(batch)

    def _add_table(self, batch: Batch, table: Table) -> None:
        """Do all that needs no look at each record."""
        times = table.numbers("time_ns")
        rows = []
        if min(times) == NO_TIME:
            rows = [row for row, time_ns in enumerate(times) if time_ns == NO_TIME]
        self._extend_range(table)
        # An allocation that was kept without its free would seem to live on.
        names_threads = "tid" in fields(table.kind) and table.kind not in _OF_MEMORY
        if names_threads and roles.owner_field(table.kind) == "pid":
            pairs = zip(table.numbers("tid"), table.numbers("pid"), strict=True)
            for (tid, pid), row in dict(zip(pairs, itertools.count())).items():
                if self._threads.get(tid) != pid:
                    self._threads[tid] = pid
                    rows.append(row)
        self._keep(self._entries(batch, table, rows))
        if table.kind in _OF_PAGING:
            place = self._count + batch.order.rindex(CODES[table.kind])
            (last,) = table.slice(table.length - 1, table.length).records()
            self._last_paging[table.kind] = _Entry(place, last)

    def _entries(self, batch: Batch, table: Table, rows: list[int]) -> list[_Entry]:
        if not rows:
            return []
        is_own = map(CODES[table.kind].__eq__, batch.order)
        places = list(itertools.compress(itertools.count(self._count), is_own))
        return [_Entry(places[row], table.slice(row, row + 1).records()[0]) for row in rows]

    def _extend_range(self, table: Table) -> None:
        times = table.numbers("time_ns")
        first_ns, last_ns = min(filter(NO_TIME.__ne__, times), default=None), max(times)
        if first_ns is None:
            return
        if table.kind is records.HostActivity:
            first_ns = max(first_ns - max(*table.numbers("interval_ns"), 0), NO_TIME + 1)
        self.min_ns = first_ns if self.min_ns is None else min(self.min_ns, first_ns)
        self.max_ns = last_ns if self.max_ns is None else max(self.max_ns, last_ns)

    def _keep(self, entries: Iterable[_Entry]) -> None:
        self._kept.update(entries)

    def _add(self, entry: _Entry) -> None:
        record = entry.record
        kind = type(record)
        if kind is records.QueueEvict:
            key = record.pid, record.gpu_id
            self._open.setdefault(key, []).append(entry)
            self._depths[key] = self._depths.get(key, 0) + 1
        elif kind is records.QueueRestore:
            if not record.rescheduled:
                self._restored(entry)
        elif kind is records.StallCause:
            if record.pid not in self._causes:
                self._keep([entry])  # it may have come late for the file before
            self._causes.setdefault(record.pid, deque(maxlen=MAX_CAUSES)).append(entry)
        elif kind in _ALWAYS:
            self._keep([entry])
            self._after(record)
        else:
            self._add_detail(entry)

    def _after(self, record: Any) -> None:
        """Act on a record that ends the stalls, or the life, of some processes."""
        if type(record) in roles.LOSS:
            self._keep_stalls(None)
        elif isinstance(record, records.ProcessEnd):
            self._keep_stalls(record.tid)
        elif isinstance(record, records.ProcessExit):
            self._keep_stalls(record.pid)
            self._details.pop(record.pid, None)
        elif isinstance(record, records.Process):
            self._keep_longest(record.pid)

    def _add_detail(self, entry: _Entry) -> None:
        record = entry.record
        details = self._details.setdefault(record.pid, {})
        if isinstance(record, records.Allocation):
            details["allocation", record.address] = entry
        elif isinstance(record, records.Free) and ("allocation", record.address) in details:
            self._frees.append((details.pop(("allocation", record.address)), entry))
            if len(self._frees) % 1024 == 0:
                self._forget_old_frees(record.time_ns)
        else:
            details[entry.place] = entry

    def _forget_old_frees(self, now_ns: int | None) -> None:
        since_ns = (now_ns or 0) - FREED_LATELY_NS
        self._frees = [pair for pair in self._frees if (pair[1].record.time_ns or 0) >= since_ns]

    def _restored(self, entry: _Entry) -> None:
        pid, gpu_id = key = entry.record.pid, entry.record.gpu_id
        if key not in self._open:
            # A stall from before the file ends here, and the groups so far may have been inside it.
            self._keep([entry])
            self._keep_longest(pid)
            return
        self._open[key].append(entry)
        self._depths[key] -= 1
        if self._depths[key]:
            return
        del self._depths[key]
        entries = self._open.pop(key)
        start_ns = entries[0].record.time_ns
        group = _Group(max(entry.record.time_ns - start_ns, 0), start_ns, entries)
        if pid not in self._longest or group > self._longest[pid]:
            self._longest[pid] = group
        triggers = dict.fromkeys(getattr(each.record, "trigger", None) for each in entries)
        if (pid, gpu_id, *triggers) not in self._trigger_sets:
            self._trigger_sets.add((pid, gpu_id, *triggers))
            self._keep(entries)

    def _keep_longest(self, pid: int) -> None:
        if pid in self._longest:
            self._keep(self._longest.pop(pid).entries)

    def _keep_stalls(self, only_pid: int | None) -> None:
        """Keep the open groups and the longest ones, of one process or of all, and start again."""
        for pid in list(self._longest) if only_pid is None else [only_pid]:
            self._keep_longest(pid)
        for key in [key for key in self._open if only_pid in (None, key[0])]:
            del self._depths[key]
            entries = self._open.pop(key)
            self._keep(entries)
            start_ns = entries[0].record.time_ns
            for cause in (*self._causes.get(key[0], ()), *self._causes.get(None, ())):
                if is_near_start(cause.record, start_ns):
                    self._keep([cause])

    def finish(self) -> Batch:
        """Return the chosen records, in their order."""
        self._keep_stalls(None)
        self._keep(self._last_paging.values())
        self._keep(causes[-1] for causes in self._causes.values())
        self._forget_old_frees(self.max_ns)
        self._keep(itertools.chain.from_iterable(self._frees))
        for details in self._details.values():
            self._keep(details.values())
        return Batch(self._kept[place] for place in sorted(self._kept))


def is_near_start(cause: records.StallCause, start_ns: int) -> bool:
    """Say whether a cause is near enough to the start of a stall to explain it."""
    return cause.time_ns is not None and -CAUSE_LEAD_NS <= cause.time_ns - start_ns <= CAUSE_LAG_NS
