"""What a recording shows of the seconds before each incident on one host.

An incident and its surroundings may arrive in either order: the kernel log is read late, and a
stall's record comes only when it ends. So the latest tables are kept for an incident yet to come,
and each new table is also set against the incidents that are known. Every pair meets once.
"""

from collections import deque

import attrs
import numpy as np

from tracer import records
from tracer.analysis.totals.tables import Ints, Mask, ints
from tracer.logs.incident import MAX_LINES, Incident
from tracer.records.arrays import raw, take_rows
from tracer.records.batch import Batch
from tracer.records.table import Table
from tracer.text import SECOND_NS

BEFORE_NS = 10 * SECOND_NS
AFTER_NS = 5 * SECOND_NS
MAX_WATCHED = 256  # incidents of one host; the first and the latest are kept
MAX_RECENT_ROWS = 100_000  # of each kind on one host
ALL_RECENT_ROWS = 200_000  # of each kind, which all hosts share equally
# The scheduler gets 9 s to answer by default, and the kernel log is read with some delay.
ANSWER_NS = 15 * SECOND_NS

_MAX_RECENT_TABLES = 1024
_WITH_CONTEXT = ("vm-fault", "scheduler-hang", "gpu-reset", "throttled")
_COUNTED = (records.PageFault, records.Migration, records.Unmap)
_KINDS = (
    *_COUNTED,
    records.Stall,
    records.Kernel,
    records.KernelLog,
)


@attrs.define
class Unmaps:
    """The unmaps of a fault's address. `last` is the nearest to the fault."""

    count: int
    first_ns: int
    last: records.Unmap


@attrs.define
class Context:
    """What came before one incident.

    The counts are lower bounds if `is_partial`. `eviction` is the stall that was under way, and
    `kernel` the oldest kernel that was running. `lines` are the kernel log's nearest lines.
    """

    faults: int = 0
    migrations: int = 0
    unmaps: Unmaps | None = None
    eviction: records.Stall | None = None
    kernel: records.Kernel | None = None
    lines: list[records.KernelLog] = attrs.field(factory=list)
    is_partial: bool = False
    knows_address: bool = False


class _Recent:
    """The latest tables of one kind."""

    def __init__(self) -> None:
        self.tables: deque[Table] = deque()
        self._rows = 0
        self._joined: Table | None = None
        self._dropped_until_ns: int | None = None

    def add(self, table: Table) -> None:
        self.tables.append(table)
        self._joined = None
        self._rows += table.length

    def trim(self, max_rows: int) -> None:
        """Drop the oldest, keeping at least `max_rows` and at most twice as many."""
        dropped = None
        while self.tables and (
            self._rows - self.tables[0].length >= max_rows or len(self.tables) > _MAX_RECENT_TABLES
        ):
            dropped = self.tables.popleft()
            self._rows -= dropped.length
        if self._rows > 2 * max_rows:
            oldest, excess = self.tables[0], self._rows - max_rows
            dropped, self.tables[0] = oldest.slice(0, excess), oldest.slice(excess, oldest.length)
            self._rows = max_rows
        if dropped is not None:
            self._joined = None
            self._dropped_until_ns = int(raw(dropped, "time_ns").max())

    def joined(self) -> Table:
        if self._joined is None:
            self._joined = Table.join(list(self.tables))
        return self._joined

    def reaches_back_to(self, time_ns: int) -> bool:
        return self._dropped_until_ns is None or self._dropped_until_ns < time_ns


class Contexts:
    """The contexts of one host's incidents."""

    def __init__(self) -> None:
        self._recent = {kind: _Recent() for kind in _KINDS}
        self._watched: dict[Incident, Context] = {}
        self._max_rows = MAX_RECENT_ROWS

    def share_with(self, hosts: int) -> None:
        """From now on keep only this host's share of the latest records, among so many hosts."""
        self._max_rows = max(min(MAX_RECENT_ROWS, ALL_RECENT_ROWS // hosts), 1)
        for recent in self._recent.values():
            recent.trim(self._max_rows)

    def of(self, incident: Incident) -> Context:
        """Return what is known to have come before an incident."""
        return self._watched.get(incident) or Context(is_partial=True)

    def add(self, batch: Batch, changed: list[Incident]) -> None:
        """Take a batch, and the incidents that it began or changed."""
        for incident in changed[:MAX_WATCHED]:
            if incident.time_ns is not None and incident.id in _WITH_CONTEXT:
                self._watch(incident, incident.time_ns)
        for kind, recent in self._recent.items():
            table = batch.tables.get(kind)
            if table is None:
                continue
            recent.add(table)
            recent.trim(self._max_rows)
            if self._watched:
                self._compare_with_all(table)

    def _watch(self, incident: Incident, time_ns: int) -> None:
        context = self._watched.get(incident)
        if context is None:
            if len(self._watched) >= MAX_WATCHED:
                del self._watched[list(self._watched)[MAX_WATCHED // 2]]
            context = self._watched[incident] = Context()
            for kind, recent in self._recent.items():
                if kind in _COUNTED and not recent.reaches_back_to(time_ns - BEFORE_NS):
                    context.is_partial = True
                if recent.tables:
                    _compare(recent.joined(), incident, context)
        # The driver's event comes first, and only the log's later lines have the address.
        if incident.address is not None and not context.knows_address:
            context.knows_address = True
            if self._recent[records.Unmap].tables:
                _compare(self._recent[records.Unmap].joined(), incident, context)

    def _compare_with_all(self, table: Table) -> None:
        times = _starts(table)
        first_ns, last_ns = int(times.min()), int(times.max())
        for incident, context in self._watched.items():
            time_ns = incident.time_ns or 0
            may_still_run = table.kind is records.Kernel or last_ns >= time_ns - ANSWER_NS
            if first_ns <= time_ns + AFTER_NS and may_still_run:
                _compare(table, incident, context)


def _starts(table: Table) -> Ints:
    starts = ints(table, "time_ns", -1)
    if table.kind is records.Kernel:  # one that never finished may have only its dispatch
        return np.where(starts < 0, ints(table, "dispatch_ns", -1), starts)
    return starts


def _compare(table: Table, incident: Incident, context: Context) -> None:
    time_ns, starts = min(incident.time_ns or 0, 2**61), _starts(table)
    if table.kind is records.KernelLog:
        _compare_lines(table, starts, time_ns, context)
        return
    earlier: Mask = (starts >= 0) & (starts <= time_ns)
    recent: Mask = earlier & (starts >= time_ns - BEFORE_NS)
    if table.kind is records.PageFault:
        context.faults += int(recent.sum())
        return
    if table.kind is records.Migration:
        context.migrations += int(recent.sum())
        return
    if incident.id == "vm-fault" and incident.pid is not None:
        earlier &= ints(table, "pid", -1) == min(incident.pid, 2**31)
    if incident.gpu_ids and table.kind is not records.Unmap:
        gpus = ints(table, "gpu_id", -1)
        earlier &= np.isin(gpus, [-1, *incident.gpu_ids])
    if table.kind is records.Unmap:
        _compare_unmaps(table, earlier & recent, incident, context)
        return
    lengths = ints(table, "duration_ns", -1)
    rows = np.flatnonzero(earlier & ((lengths < 0) | (starts + lengths >= time_ns)))
    if table.kind is records.Stall:
        rows = rows[starts[rows] >= time_ns - ANSWER_NS]
    if len(rows):
        (oldest,) = take_rows(table, rows[starts[rows].argmin()][None]).records()
        _keep_older(oldest, context)


def _compare_lines(table: Table, times: Ints, time_ns: int, context: Context) -> None:
    rows = np.flatnonzero((times >= max(time_ns - BEFORE_NS, 0)) & (times <= time_ns + AFTER_NS))
    if len(rows):
        nearest = rows[np.abs(times[rows] - time_ns).argsort(kind="stable")[:MAX_LINES]]
        lines = context.lines + take_rows(table, np.sort(nearest)).records()
        lines.sort(key=lambda line: abs((line.time_ns or 0) - time_ns))
        context.lines = sorted(lines[:MAX_LINES], key=lambda line: line.time_ns or 0)


def _keep_older(found: records.Stall | records.Kernel, context: Context) -> None:
    if isinstance(found, records.Kernel):
        if context.kernel is None or (found.dispatch_ns or 0) < (context.kernel.dispatch_ns or 0):
            context.kernel = found
        return
    is_older = context.eviction is None or found.time_ns < context.eviction.time_ns
    # With a retry, the scheduler had answered. Without an end, nobody knows whether it had.
    if is_older and not found.retries and found.outcome != "orphaned":
        context.eviction = found


def _compare_unmaps(table: Table, near: Mask, incident: Incident, context: Context) -> None:
    if not context.knows_address or incident.address is None:
        return
    address, firsts = np.uint64(incident.address), raw(table, "address")
    rows = np.flatnonzero(
        near & (firsts <= address) & (address - firsts < raw(table, "size_bytes"))
    )
    found: list[records.Unmap] = take_rows(table, rows).records() if len(rows) else []
    for unmap in found:
        # Each GPU reports the same unmap.
        if incident.gpu_ids and unmap.gpu_id not in incident.gpu_ids:
            continue
        if context.unmaps is None:
            context.unmaps = Unmaps(0, unmap.time_ns, unmap)
        unmaps = context.unmaps
        if unmap.gpu_id == unmaps.last.gpu_id:
            unmaps.count += 1
            unmaps.first_ns = min(unmaps.first_ns, unmap.time_ns)
            unmaps.last = max(unmaps.last, unmap, key=lambda each: each.time_ns)
