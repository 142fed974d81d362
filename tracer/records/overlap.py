"""Counting anything once where several traces of one boot ran at the same time.

A job's own recording beside the node's holds the same events, and eight per-rank files all hold
the same reset. Remembering every record would take unbounded memory, so time is shared out instead.

Records fall into *series*: one process's faults, the host's memory readings, the resets of one GPU
with one sequence number. For each series, a stretch of time belongs to the first trace that brings
a record from it. A trace's records are kept in its own stretches and dropped in those of others.
Each moment has one owner, so this is exact in whatever order the traces' batches arrive, as long as
the owner lost nothing; and if it did, it says so with a `Lost` record.

The driver stamps its own lines, so every trace has the same time for them. A reset, a VM fault and
a log line are stamped when they are read, and the host's readings fall at different moments in each
trace. Those series therefore claim a margin around their records.
"""

import sys
from bisect import bisect_left
from collections.abc import Container, Hashable, Iterable, Sequence
from operator import attrgetter, indexOf
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import attrs

from tracer.records import causes, host, kfd, marks, perf, runtime
from tracer.records.base import Record
from tracer.records.batch import Batch
from tracer.records.header import Header, trace_key
from tracer.records.table import Table

# Past these limits the oldest are forgotten, and a late copy of their records would count again.
MAX_BOOTS = 4096
MAX_SERIES = 200_000  # of one kind on one boot
MAX_STRETCHES = 1024  # of one series
MAX_UNFINISHED = 65_536

_NO_TIME = -(2**63)
_WORTH_NUMPY = 512  # records
_MAX_COUNTED = 65_536
_READ_DELAY_NS = 10**9  # by which two readers' stamps for one event may differ
# Changing hands costs the host's readings one interval, so a running trace keeps them ahead.
_READINGS_AHEAD_NS = 5 * 10**9


class _Rule(NamedTuple):
    """The fields that name a record's series, and the time that it claims around itself."""

    fields: tuple[str, ...] = ("pid",)
    before_ns: int = 0
    after_ns: int = 0


def _stamped_by_reader(*fields: str) -> _Rule:
    return _Rule(fields, _READ_DELAY_NS, _READ_DELAY_NS)


_ON_ONE_GPU = _Rule(("pid", "gpu_id"))
# Kinds that describe, or hold running totals, do no harm twice and are not listed.
_RULES: dict[type[Record], _Rule] = {
    **dict.fromkeys([kfd.FaultStart, kfd.FaultEnd, kfd.PageFault, kfd.Unmap], _Rule()),
    **dict.fromkeys([kfd.MigrateStart, kfd.MigrateEnd, kfd.Migration], _Rule()),
    **dict.fromkeys([kfd.QueueEvict, kfd.QueueRestore, kfd.Stall], _ON_ONE_GPU),
    **dict.fromkeys([runtime.ApiCall, runtime.Copy, runtime.Kernel, marks.Mark], _Rule()),
    **dict.fromkeys([runtime.Allocation, runtime.Free, runtime.DispatchCounters], _Rule()),
    **dict.fromkeys([kfd.ResetStart, kfd.ResetEnd], _stamped_by_reader("gpu_id", "sequence")),
    kfd.VmFault: _stamped_by_reader("gpu_id", "tid"),
    kfd.Throttle: _stamped_by_reader("gpu_id", "count"),
    host.KernelLog: _stamped_by_reader("text"),
    host.HostActivity: _Rule((), after_ns=_READINGS_AHEAD_NS),
    perf.Sample: _Rule(("pid", "event")),
    # Each trace has its own probes, which fire one after the other.
    causes.StallCause: _Rule(("pid",), 100_000, 100_000),
}


# For each trace whose reader has filtered it, what stands for that reader.
_SOURCES: WeakKeyDictionary[Header, object] = WeakKeyDictionary()


def boot_key(header: Header) -> Hashable:
    """Return what the traces of one boot of one host share. A trace with no host stands alone."""
    if header.host is None:
        return header.trace_id or header
    return header.host, header.boot_id


@attrs.define
class _Stretch:
    """From `first_ns` to `last_ns`, both included, a series belongs to `trace`."""

    first_ns: int
    last_ns: int
    trace: Hashable


_last_ns = attrgetter("last_ns")


class _Series:
    """Who owns which time of one series. The stretches are disjoint and in order."""

    __slots__ = ("stretches",)

    def __init__(self) -> None:
        self.stretches: list[_Stretch] = []

    def owners(self, first_ns: int, last_ns: int) -> list[_Stretch]:
        """Return the stretches that meet an interval."""
        start = stop = bisect_left(self.stretches, first_ns, key=_last_ns)
        while stop < len(self.stretches) and self.stretches[stop].first_ns <= last_ns:
            stop += 1
        return self.stretches[start:stop]

    def claim(self, trace: Hashable, first_ns: int, last_ns: int, rule: _Rule) -> None:
        """Give a trace an interval that no other owns, and as much of the margins as is free."""
        stretches = self.stretches
        start = bisect_left(stretches, first_ns, key=_last_ns)
        stop = start + len(self.owners(first_ns, last_ns))
        # The trace was running between its neighbouring stretches too, so they become one.
        if start > 0 and stretches[start - 1].trace == trace:
            start -= 1
        if stop < len(stretches) and stretches[stop].trace == trace:
            stop += 1
        first_ns, last_ns = first_ns - rule.before_ns, last_ns + rule.after_ns
        if start < stop:
            first_ns = min(first_ns, stretches[start].first_ns)
            last_ns = max(last_ns, stretches[stop - 1].last_ns)
        if start > 0:
            first_ns = max(first_ns, stretches[start - 1].last_ns + 1)
        if stop < len(stretches):
            last_ns = min(last_ns, stretches[stop].first_ns - 1)
        stretches[start:stop] = [_Stretch(first_ns, last_ns, trace)]
        if len(stretches) > MAX_STRETCHES:
            del stretches[0]

    def release(self, trace: Hashable, end_ns: int) -> None:
        """Take back what a trace that has ended had claimed beyond its end."""
        for stretch in self.stretches:
            if stretch.trace == trace and stretch.first_ns <= end_ns < stretch.last_ns:
                stretch.last_ns = end_ns


class _Kind:
    """The series of one kind of record on one boot.

    Most inputs have one trace to a boot. So the first trace is only summed up, as the names of its
    series and one stretch for them all, until a second one brings the same kind.
    """

    def __init__(self, rule: _Rule, trace: Hashable) -> None:
        self._rule = rule
        self._first_trace = trace
        self._first_names: set[Hashable] = set()
        self._first = _Series()
        self._series: dict[Hashable, _Series] | None = None
        # The stalls that their owner did not see end, of which another trace may know more.
        self._unfinished: dict[tuple[Hashable, int], None] = {}

    def choose(self, table: Table, trace: Hashable) -> bytes | bool:
        """Return which records are new, as `Batch.where` wants it, and claim their time."""
        extent = _extent(table)
        if extent is None:
            return True
        if self._series is None and trace == self._first_trace:
            if len(self._first_names) < MAX_SERIES:
                # A trace that has a process's stalls on one GPU has them on all.
                fields = ("pid",) if self._rule is _ON_ONE_GPU else self._rule.fields
                self._first_names |= _distinct_names(table, fields)
            self._first.claim(trace, *extent, self._rule)
            self._note_unfinished(table)
            return True
        # Most series are wholly new or wholly known, which saves looking at each record.
        present = _distinct_names(table, self._rule.fields)
        verdicts = {name: self._settle(name, trace, *extent) for name in present}
        if all(verdicts.values()):
            self._note_unfinished(table)
            return True
        if table.kind is kfd.Stall:
            return self._choose_stalls(table, trace)
        if set(verdicts.values()) == {False} and _NO_TIME not in table.numbers("time_ns"):
            return False
        mask = bytearray()
        rows = zip(_names(table, self._rule.fields), *_times(table), strict=True)
        for name, first_ns, last_ns in rows:
            verdict = True if last_ns == _NO_TIME else verdicts[name]
            if verdict is None:
                verdict = self._settle(name, trace, first_ns, last_ns)
            mask.append(bool(verdict))
        return bytes(mask)

    def release(self, trace: Hashable, end_ns: int) -> None:
        for series in self._first, *(self._series or {}).values():
            series.release(trace, end_ns)

    def _settle(self, name: Hashable, trace: Hashable, first_ns: int, last_ns: int) -> bool | None:
        """Return True and claim the interval if it is free, False if it is taken, else None."""
        series = self._series_of(name)
        others = [found for found in series.owners(first_ns, last_ns) if found.trace != trace]
        if not others:
            series.claim(trace, first_ns, last_ns, self._rule)
            return True
        if others[0].first_ns <= first_ns and last_ns <= others[0].last_ns:
            return False
        return None

    def _series_of(self, name: Any) -> _Series:
        if self._series is None:
            self._series = {}
        if name not in self._series:
            if len(self._series) >= MAX_SERIES:
                self._series = dict(list(self._series.items())[MAX_SERIES // 4 :])
            series = self._series[name] = _Series()
            if (name[0] if self._rule is _ON_ONE_GPU else name) in self._first_names:
                series.stretches = [attrs.evolve(stretch) for stretch in self._first.stretches]
        return self._series[name]

    def _choose_stalls(self, table: Table, trace: Hashable) -> bytes:
        mask = bytearray()
        names = _names(table, self._rule.fields)
        rows = zip(names, table.numbers("time_ns"), table.values("duration_ns"), strict=True)
        for name, time_ns, duration_ns in rows:
            is_new = bool(self._settle(name, trace, time_ns, time_ns))
            if is_new and duration_ns is None:
                self._remember_unfinished(name, time_ns)
            elif (name, time_ns) in self._unfinished:
                is_new = True
                if duration_ns is not None:
                    del self._unfinished[name, time_ns]
            mask.append(is_new)
        return bytes(mask)

    def _note_unfinished(self, table: Table) -> None:
        if table.kind is not kfd.Stall or _bounds(table, "duration_ns")[0] >= 0:
            return
        names = _names(table, self._rule.fields)
        rows = zip(names, table.numbers("time_ns"), table.numbers("duration_ns"), strict=True)
        for name, time_ns, duration_ns in rows:
            if duration_ns < 0:
                self._remember_unfinished(name, time_ns)

    def _remember_unfinished(self, name: Hashable, time_ns: int) -> None:
        self._unfinished[name, time_ns] = None
        if len(self._unfinished) > MAX_UNFINISHED:
            del self._unfinished[next(iter(self._unfinished))]


def _numpy_for(table: Table) -> Any:
    """Return numpy if a table is worth it and it is loaded anyway. A recorder never loads it."""
    return sys.modules.get("numpy") if table.length >= _WORTH_NUMPY else None


def _bounds(table: Table, field: str) -> tuple[int, int]:
    numbers, numpy = table.numbers(field), _numpy_for(table)
    if numpy is None:
        return min(numbers), max(numbers)
    values = numpy.asarray(numbers)
    return int(values.min()), int(values.max())


def _extent(table: Table) -> tuple[int, int] | None:
    """Return the first and last moment that a table stands for, or None if it has no time."""
    first_ns, last_ns = _bounds(table, "time_ns")
    if last_ns == _NO_TIME:
        return None
    if first_ns == _NO_TIME:
        first_ns = min(time_ns for time_ns in table.numbers("time_ns") if time_ns != _NO_TIME)
    if table.kind is host.HostActivity:
        row = indexOf(table.numbers("time_ns"), first_ns)
        first_ns = _times(table.slice(row, row + 1))[0][0]
    return first_ns, last_ns


def _distinct_names(table: Table, fields: tuple[str, ...]) -> set[Hashable]:
    """Return the names of the series that a table has records of."""
    if not fields:
        return {None}
    numpy = _numpy_for(table)
    if numpy is None or fields not in (("pid",), ("pid", "gpu_id")):
        return set(_names(table, fields))
    pids = numpy.asarray(table.numbers("pid")).astype(numpy.int64)
    if fields == ("pid",):
        lowest = int(pids.min())
        if int(pids.max()) - lowest < _MAX_COUNTED:  # counting is much faster than sorting
            return set((numpy.flatnonzero(numpy.bincount(pids - lowest)) + lowest).tolist())
        return set(numpy.unique(pids).tolist())
    pairs = numpy.unique(pids << 32 | numpy.asarray(table.numbers("gpu_id")))
    return {divmod(pair, 2**32) for pair in pairs.tolist()}


def _times(table: Table) -> tuple[Sequence[int], Sequence[int]]:
    """Return the first and the last moment that each record stands for."""
    times = table.numbers("time_ns")
    if table.kind is not host.HostActivity:
        return times, times
    pairs = zip(times, table.numbers("interval_ns"), strict=True)
    return [max(end - max(length - 1, 0), _NO_TIME) for end, length in pairs], times


def _names(table: Table, fields: Iterable[str]) -> Sequence[Any]:
    """Return the name of each record's series."""
    columns = [
        table.numbers(field) if isinstance(table.column(field), bytes) else table.values(field)
        for field in fields
    ]
    if not columns:
        return [None] * table.length
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


class Overlaps:
    """Takes out of paired batches what another trace of the same boot has already given.

    A stall whose end its first trace did not see comes again from a trace that saw more of it, so
    whoever adds up stalls must join those that overlap.

    What comes out has holes where other traces own the time, and a second filter would share that
    time out differently. So a reader that hands out no batch unfiltered says that it `is_source`,
    and any later filter then takes all its traces for one.
    """

    def __init__(self, *, is_source: bool = False) -> None:
        self._token = object() if is_source else None
        self._boots: dict[Hashable, dict[type[Record], _Kind]] = {}

    def filter(self, batch: Batch, *, kinds: Container[type[Record]] = _RULES) -> Batch:
        """Return the batch without the records that are known already.

        A caller that reads only some `kinds` saves time by naming them. The rest pass unchanged.
        """
        header = batch.header
        if header.host is None:
            return batch
        known = self._kinds_of(header)
        trace: Hashable = trace_key(header)
        if self._token is None:
            trace = _SOURCES.get(header, trace)
        else:
            _SOURCES[header] = self._token

        def choose(table: Table) -> bytes | bool:
            rule = _RULES.get(table.kind)
            if rule is None or table.kind not in kinds:
                return True
            if table.kind not in known:
                known[table.kind] = _Kind(rule, trace)
            return known[table.kind].choose(table, trace)

        batch = batch.where(choose)
        if batch.end and batch.end.time_ns is not None and host.HostActivity in known:
            known[host.HostActivity].release(trace, batch.end.time_ns)
        return batch

    def _kinds_of(self, header: Header) -> dict[type[Record], _Kind]:
        key = boot_key(header)
        if key not in self._boots and len(self._boots) >= MAX_BOOTS:
            del self._boots[next(iter(self._boots))]
        return self._boots.setdefault(key, {})
