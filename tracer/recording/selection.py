"""Narrowing paired batches to a stretch of time, some processes or a job.

What comes out looks like a shorter trace: the header starts and `End` falls inside the window,
and a stall is cut to its part inside. Any other span belongs to the window in which it starts, so
adjacent windows add up. Context (who a pid is, its mappings, the settings) is kept whenever it
was written, since it is written only once.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Literal

import attrs
import numpy as np
from numpy.typing import NDArray

from tracer import records
from tracer.errors import InputError
from tracer.records.batch import Batch
from tracer.records.header import End, Header
from tracer.records.header import trace_key as trace_key
from tracer.records.schema import CODES, fields
from tracer.records.table import Column, Table, Texts

Mask = NDArray[np.bool_]
Window = tuple[int, int]

CONTEXT: frozenset[type[records.Record]] = frozenset(
    {
        *(records.Process, records.Mapping, records.TaskName, records.HostSettings),
        *(records.CodeObjectLoad, records.CodeObjectUnload, records.KernelSymbol, records.Notice),
    }
)
# What `around` can name, and how to say it.
LANDMARKS: dict[str, tuple[tuple[type[records.Record], ...], str]] = {
    "reset": ((records.ResetStart, records.ResetEnd), "GPU reset"),
    "vm-fault": ((records.VmFault,), "VM fault"),
    "stall": ((records.Stall,), "stall"),
}
# Loss is noticed a little after or before the records that it took.
LOSS_MARGIN_NS = 10**9
MAX_PROCESSES = 1_000_000
MAX_WAITING_RECORDS = 100_000

NO_TIME = -(2**63)
_FIRST, _LAST = NO_TIME + 1, 2**63 - 1


@attrs.frozen
class Moment:
    """`ns` after each trace's start, before the last one's end, or since the Unix epoch."""

    ns: int
    origin: Literal["start", "end", "unix"] = "start"


@attrs.frozen(kw_only=True)
class Selection:
    """What to keep. Each of `pids` is a host, or None for any, and a pid."""

    since: Moment | None = None
    until: Moment | None = None
    around: str | None = None
    margin_ns: int = 10 * 10**9
    pids: frozenset[tuple[str | None, int]] = frozenset()
    jobs: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.has_window or self.pids or self.jobs)

    @property
    def has_window(self) -> bool:
        return bool(self.since or self.until or self.around)

    @property
    def counts_from_end(self) -> bool:
        return any(moment and moment.origin == "end" for moment in (self.since, self.until))


class Selector:
    """Applies a selection. Some need a look ahead first: `find_jobs`, then `find_window`."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.matched = False  # whether anything but context has been kept
        self._job_pids: dict[Hashable, dict[int, list[Window]]] = {}
        self._ends: dict[Hashable, int] = {}
        self._last_unix_ns: int | None = None
        self._landmark: tuple[Header, Window] | None = None

    def find_jobs(self, batches: Iterable[Batch]) -> None:
        """Learn the jobs' pids. A process is described only after its first events."""
        known: dict[str, None] = {}
        current: dict[tuple[Hashable, int], bool] = {}
        exits: dict[tuple[Hashable, int], int] = {}
        for batch in batches:
            trace = trace_key(batch.header)
            for record in batch.records(records.Process, records.ProcessExit):
                key = trace, record.pid  # type: ignore[attr-defined]
                if not isinstance(record, records.Process):
                    if key in current and record.time_ns is not None:
                        exits[key] = record.time_ns
                    continue
                if record.job is not None and len(known) < 10:
                    known[record.job] = None
                wanted, was = record.job in self.selection.jobs, current.get(key)
                if was is None and len(current) >= MAX_PROCESSES:
                    raise InputError(
                        f"the inputs describe more than {MAX_PROCESSES:,} processes, too many to "
                        "search for a job: give fewer files"
                    )
                # A reused pid changes hands when its last owner exits.
                exited = exits.pop(key, None)
                last = (record.time_ns or 0) - 1 if exited is None else exited
                if wanted and not was:
                    spans = self._job_pids.setdefault(trace, {}).setdefault(record.pid, [])
                    spans.append((NO_TIME if was is None else last + 1, _LAST))
                elif was and not wanted:
                    if record.job is None and exited is None:
                        continue  # the same process, described again with less to go on
                    spans = self._job_pids[trace][record.pid]
                    spans[-1] = spans[-1][0], last
                current[key] = wanted
        if not self._job_pids:
            there = f"they have {', '.join(known)}" if known else "none names a job; try --pid"
            names = " or ".join(sorted(self.selection.jobs))
            raise InputError(f"no process in the inputs belongs to job {names}: {there}")

    def find_window(self, batches: Iterable[Batch]) -> None:
        """Learn where the traces end, and where the landmark is."""
        around = self.selection.around
        kinds, noun = LANDMARKS[around] if around else ((), "")
        found: list[tuple[int, Header, Window]] = []
        unfinished: dict[Hashable, int] = {}
        for batch in batches:
            header, trace = batch.header, trace_key(batch.header)
            pids = self._pids(header)
            for table in batch.only(kinds).tables.values() if pids != {} else ():
                times = _numbers(table, "time_ns")
                keep = (times != NO_TIME) & _of_processes(table, pids)
                if table.kind is records.Stall:
                    if (starts := times[keep & _is_open(table)]).size:
                        unfinished[trace] = min(int(starts.min()), unfinished.get(trace, _LAST))
                    lengths = np.where(keep, _numbers(table, "duration_ns"), -1)
                    start, length = int(times[lengths.argmax()]), int(lengths.max())
                    if length >= 0:
                        found.append((length, header, (start, start + length)))
                elif keep.any():
                    last = int(times[keep].max())
                    found.append((header.unix_ns(last) or last, header, (last, last)))
            if batch.end and (end := batch.end.time_ns) is not None:
                self._ends[trace] = end
                if (unix_ns := header.unix_ns(end)) is not None:
                    self._last_unix_ns = max(unix_ns, self._last_unix_ns or unix_ns)
                if (since := unfinished.pop(trace, None)) is not None:
                    found.append((end - since, header, (since, end)))
            if len(found) > 1:
                found = [max(reversed(found), key=lambda candidate: candidate[0])]
        if found:
            self._landmark = found[0][1:]
        elif around:
            raise InputError(f"the inputs hold no {noun} with a time: leave out --around")

    def narrow(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """What is selected, trace by trace. Traces that have no part in it are left out."""
        traces: dict[Hashable, _Trace | None] = {}
        for batch in batches:
            key = trace_key(batch.header)
            if key not in traces:
                start = batch.header.start_ns
                if start is None and (start := _earliest(batch)) is None and not batch.end:
                    if batch:  # a log's first lines have no time, so no window excludes them
                        yield batch
                    continue
                traces[key] = self._begin(batch.header, start or 0)
            trace = traces.pop(key) if batch.end else traces[key]
            if trace:
                yield from trace.narrow(batch)
                self.matched |= trace.matched

    def _pids(self, header: Header) -> dict[int, list[Window]] | None:
        """When each chosen pid of this trace is wanted; None if all are."""
        chosen = {pid for host, pid in self.selection.pids if host in (None, header.host)}
        if self.selection.jobs:
            of_jobs = self._job_pids.get(trace_key(header), {})
            return {
                p: when for p, when in of_jobs.items() if p in chosen or not self.selection.pids
            }
        return {pid: [(NO_TIME, _LAST)] for pid in chosen} if self.selection.pids else None

    def _begin(self, header: Header, start: int) -> "_Trace | None":
        pids, window = self._pids(header), self._window(header, start)
        if pids == {} or window is None or window[1] <= max(window[0], header.start_ns or _FIRST):
            return None
        since, until = (min(max(edge, _FIRST), _LAST) for edge in window)
        return _Trace(header, start, since, until, pids)

    def _window(self, header: Header, start: int) -> Window | None:
        selection, offset = self.selection, header.unix_ns(0)
        if self._landmark:
            home, (first, last) = self._landmark
            shift = 0
            if offset is not None and (home_offset := home.unix_ns(0)) is not None:
                shift = home_offset - offset
            elif (home.trace_id, home.host) != (header.trace_id, header.host):
                return None  # nothing ties this trace's clock to that one's
            return first + shift - selection.margin_ns, last + shift + selection.margin_ns + 1

        def place(moment: Moment) -> int:
            if moment.origin == "start":
                return start + moment.ns
            if moment.origin == "end":
                if offset is None or self._last_unix_ns is None:
                    return self._ends.get(trace_key(header), start) - moment.ns
                return self._last_unix_ns - offset - moment.ns
            if offset is None:
                raise InputError(
                    "a text log has no wall-clock time: give --since and --until as durations "
                    "from its start, such as 90s"
                )
            return moment.ns - offset

        since, until = selection.since, selection.until
        return place(since) if since else _FIRST, place(until) if until else _LAST


class _Trace:
    """One trace's window, from `since` up to but not including `until`, on its own clock."""

    def __init__(
        self,
        header: Header,
        start: int,
        since: int,
        until: int,
        pids: dict[int, list[Window]] | None,
    ) -> None:
        self.matched = False
        self._since, self._until, self._pids = since, until, pids
        # Whether these reach into the window is known only when the trace ends.
        self._open_stalls: list[records.Stall] = []
        self._exits: dict[int, int] = {}
        self._waiting: list[Batch] | None = [] if since > start else None
        self._waiting_records = 0
        start = max(start, since)
        self._header = attrs.evolve(
            header,
            start_ns=start,
            start_unix_ns=header.unix_ns(start),
            settings={**header.settings, "narrowed": True},
        )

    def narrow(self, batch: Batch) -> Iterator[Batch]:
        for gone in batch.records(records.ProcessExit):
            if gone.time_ns is not None and len(self._exits) < MAX_PROCESSES:
                self._exits[gone.pid] = gone.time_ns
        kept = take(batch, {kind: self._choose(table) for kind, table in batch.tables.items()})
        tables = [self._cut(t) if kind is records.Stall else t for kind, t in kept.tables.items()]
        kept = Batch.from_tables(tables, kept.order, header=self._header)
        if end := batch.end:
            if end.time_ns is not None and end.time_ns > self._since:
                stalls = [attrs.evolve(stall, time_ns=self._since) for stall in self._open_stalls]
                kept = Batch.join([kept, Batch(stalls, header=self._header)])
            if end.time_ns is not None:
                end = End(
                    time_ns=min(max(end.time_ns, self._since), self._until), complete=end.complete
                )
            kept = kept.with_origin(self._header, end)
        self.matched |= any(
            kind not in CONTEXT and (self._pids is None or "pid" in table.columns)
            for kind, table in kept.tables.items()
        )
        if kept or end:
            yield from self._release(kept)

    def _release(self, batch: Batch) -> list[Batch]:
        """Context waits for a sign that the trace lasted into the window."""
        if self._waiting is None:
            return [batch]
        self._waiting.append(batch)
        self._waiting_records += len(batch) + 64  # what a batch itself costs
        lasted = batch.end and (batch.end.time_ns is None or batch.end.time_ns > self._since)
        room = self._waiting_records <= MAX_WAITING_RECORDS
        if room and not lasted and batch.tables.keys() <= CONTEXT:
            return []
        released, self._waiting = self._waiting, None
        return released

    def _choose(self, table: Table) -> Mask:
        kind, since, until = table.kind, self._since, self._until
        ours = _of_processes(table, self._pids)
        times = _numbers(table, "time_ns")
        if kind in CONTEXT:
            if self._exits and "pid" in table.columns:
                # After the window, a pid that has exited is somebody else's.
                exits = np.array([self._exits.get(pid, _LAST) for pid in table.values("pid")])
                ours &= (times < until) | (times <= exits)
            return ours
        if kind in (records.Lost, records.Dropped):
            since, until = max(since - LOSS_MARGIN_NS, _FIRST), min(until + LOSS_MARGIN_NS, _LAST)
        inside = (times >= since) & (times < until)
        if kind is records.HostActivity:
            inside = (times > since) & (times - _numbers(table, "interval_ns").clip(0) < until)
        elif kind is records.Stall:
            early = ours & (times < since) & (times != NO_TIME)
            inside |= early & (times + _numbers(table, "duration_ns").clip(0) > since)
            self._open_stalls += table.where((early & _is_open(table)).tobytes()).records()
        chosen: Mask = ours & (inside | (times == NO_TIME))
        return chosen

    def _cut(self, stalls: Table) -> Table:
        times, lengths = _numbers(stalls, "time_ns"), _numbers(stalls, "duration_ns")
        starts = np.where(times == NO_TIME, times, times.clip(self._since))
        ends = (times + lengths.clip(0)).clip(None, self._until)
        lengths = np.where((lengths < 0) | (times == NO_TIME), lengths, ends - starts)
        cut = {"time_ns": starts.tobytes(), "duration_ns": lengths.tobytes()}
        return Table(stalls.kind, stalls.length, stalls.columns | cut)


def take(batch: Batch, masks: dict[type[records.Record], Mask]) -> Batch:
    """The records that each kind's mask marks: `Batch.where`, at numpy's speed."""
    batch = batch.only([kind for kind, mask in masks.items() if mask.any()])
    partial = [kind for kind in batch.tables if not masks[kind].all()]
    if not partial:
        return batch
    order, tables = np.frombuffer(batch.order, np.uint8), dict(batch.tables)
    keep = np.ones(len(order), np.bool_)
    for kind in partial:
        keep[order == CODES[kind]] = masks[kind]
        rows = np.flatnonzero(masks[kind])
        columns: dict[str, Column] = {}
        for name, column in tables[kind].columns.items():
            if isinstance(column, Texts):
                codes = np.frombuffer(column.codes, np.uint32)
                columns[name] = Texts(codes[rows].tobytes(), column.names)
            elif isinstance(column, bytes):
                columns[name] = _numbers(tables[kind], name)[rows].tobytes()
            else:
                columns[name] = [column[row] for row in rows.tolist()]
        tables[kind] = Table(kind, len(rows), columns)
    return batch.with_tables(tables.values(), order[keep].tobytes())


def _numbers(table: Table, name: str) -> NDArray[Any]:
    column = table.columns[name]
    assert isinstance(column, bytes)
    return np.frombuffer(column, fields(table.kind)[name].dtype)


def _is_open(stalls: Table) -> Mask:
    is_open: Mask = _numbers(stalls, "outcome") == fields(stalls.kind)["outcome"].names.index(
        "open"
    )
    return is_open & (_numbers(stalls, "duration_ns") < 0)


def _of_processes(table: Table, pids: dict[int, list[Window]] | None) -> Mask:
    """A record that names no process concerns all. `Dropped` names the reader, not a victim."""
    if pids is None or "pid" not in table.columns or table.kind is records.Dropped:
        return np.ones(table.length, np.bool_)
    owners, times = _numbers(table, "pid"), _numbers(table, "time_ns")
    keep: Mask = np.equal(owners, fields(table.kind)["pid"].null)
    for pid in pids if len(pids) < 8 else pids.keys() & set(np.unique(owners).tolist()):
        for first, last in pids[pid]:
            keep |= (owners == pid) & (times >= first) & (times <= last)
    return keep


def _earliest(batch: Batch) -> int | None:
    columns = (_numbers(table, "time_ns") for table in batch.tables.values())
    known = (times[times != NO_TIME] for times in columns)
    return min((int(times.min()) for times in known if times.size), default=None)
