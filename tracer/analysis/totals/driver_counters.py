"""The driver's own running totals for each process, and whether our events agree with them.

The driver keeps these in sysfs, where anybody may read them. They check our totals, and stand in
for them where a process's events could not be had. They only grow, so the least and the greatest
reading in a trace are its first and its last.
"""

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tracer import records
from tracer.analysis import wording
from tracer.analysis.processes import Life
from tracer.analysis.report.results import DriverTotals, Finding
from tracer.analysis.totals.fold import Chunk, Fields, Fold, Handlers
from tracer.analysis.totals.paging import TO_GPU, TO_HOST, Paging
from tracer.analysis.totals.stalls import IS_EXITED, IS_OPEN, Episodes
from tracer.analysis.totals.tables import HUGE, Groups, ints, total
from tracer.analysis.totals.traces import HeldTrace
from tracer.text import MILLISECOND_NS, format_duration, format_size

if TYPE_CHECKING:
    from tracer.analysis.findings.facts import Facts
    from tracer.analysis.totals.state import State

_FIELDS = ("time_ns", "evicted_ms", "faults", "pages_in", "pages_out")
_TIME, _EVICTED, _FAULTS, _PAGES_IN, _PAGES_OUT = range(len(_FIELDS))
_NONE = -1  # the greatest reading of a counter that was never read
_JIFFY_NS = 10 * MILLISECOND_NS  # to which the driver times a stall, at worst
_TOLERANCE = 0.1
_DEFAULT_PAGE_SIZE = 4096


class _Extremes(NamedTuple):
    """The least and the greatest of each of `_FIELDS`, on one GPU."""

    least: tuple[int, ...]
    greatest: tuple[int, ...]


class _Watch:
    """One process's readings in traces that overlap, and so read the same rise."""

    def __init__(self) -> None:
        self.traces: list[HeldTrace] = []
        self.gpus: dict[int, _Extremes] = {}

    def add(self, trace: HeldTrace, gpu_id: int, extremes: _Extremes) -> None:
        if trace not in self.traces:
            self.traces.append(trace)
        known = self.gpus.get(gpu_id)
        if known is not None:
            least = tuple(map(min, known.least, extremes.least))
            extremes = _Extremes(least, tuple(map(max, known.greatest, extremes.greatest)))
        self.gpus[gpu_id] = extremes

    def rises(self, field: int, *, from_zero: bool) -> list[int]:
        """Return a counter's rise on each GPU that has it."""
        return [
            greatest[field] - (0 if from_zero else least[field])
            for least, greatest in self.gpus.values()
            if greatest[field] != _NONE
        ]


class DriverCounters(Fold):
    """The fold of `ProcessCounters`. `missed` has the processes of which we saw too little."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        self.missed: set[int] = set()
        self.traces_with_readings: set[HeldTrace] = set()
        # By process, trace and GPU: the columns of `_Extremes`.
        folds = [np.minimum] * len(_FIELDS) + [np.maximum] * len(_FIELDS)
        self._readings = Groups("pairs of a process and a GPU", 3, *folds)
        self._index = self._readings.index()
        self._traces: list[HeldTrace] = []

    def handlers(self) -> Handlers:
        return {records.ProcessCounters: self._add}

    def prepare(self, facts: "Facts") -> None:
        self._index = self._readings.index()
        self._traces = list(self.state.traces.values())
        self.missed = set()

    def listed(self) -> Iterable[int]:
        return self._index

    def process_fields(self, life: Life, facts: "Facts") -> Fields:
        if life.index not in self._index:
            return {"driver": None}
        watches = self._watches(life)
        rises = _rises(watches, life)
        checks: list[bool] = []  # for each figure that can be compared, whether we have less
        has_excess = False
        # In a narrowed trace, the readings do not fall on the edges of what we hold.
        if not any(trace.narrowed for watch in watches for trace in watch.traces):
            stalled_ns = rises[_EVICTED]
            if stalled_ns is not None and self._has_all_stalls(life, facts):
                has_less, has_excess = _compare_stalls(facts.episodes(life), stalled_ns, watches)
                checks.append(has_less)
            # It counts faults for which it writes no line, and only the pages that really moved.
            # So neither more faults nor fewer bytes are a disagreement.
            moved = facts.fold(Paging).moved(life, facts)
            for field, direction in (_PAGES_IN, TO_GPU), (_PAGES_OUT, TO_HOST):
                theirs = rises[field]
                if moved is not None and theirs is not None:
                    checks.append(theirs > moved[direction])
        if any(checks):
            self.missed.add(life.index)
        totals = DriverTotals(
            stalled_ns=rises[_EVICTED],
            faults=rises[_FAULTS],
            bytes_to_gpu=rises[_PAGES_IN],
            bytes_to_host=rises[_PAGES_OUT],
            agrees=not (any(checks) or has_excess) if checks else None,
        )
        return {"driver": totals}

    def notes(self, facts: "Facts") -> Iterator[Finding]:
        worst = next((case for case in facts.processes if case.life.index in self.missed), None)
        if worst is None or worst.process.driver is None:
            return
        ours, theirs = worst.process, worst.process.driver
        yield wording.note(
            "driver-counted-more",
            f"The driver's own counters show more than the events of {worst.who}",
            f"It counted {format_duration(theirs.stalled_ns)} stalled and "
            f"{format_size(theirs.bytes_to_gpu)} to GPUs and {format_size(theirs.bytes_to_host)} "
            f"back; the events add up to {format_duration(ours.stalled_ns)}, "
            f"{format_size(ours.bytes_to_gpu)} and {format_size(ours.bytes_to_host)}.",
            "Events were lost, or the recording began during a stall.",
        )

    def _add(self, chunk: Chunk) -> None:
        self.traces_with_readings.add(chunk.trace)
        values = [ints(chunk.table, name, _NONE) for name in _FIELDS]
        self._readings.add(
            chunk.owners,
            np.full_like(chunk.owners, chunk.trace.index),
            ints(chunk.table, "gpu_id"),
            *(np.where(column == _NONE, HUGE, column) for column in values),
            *values,
        )

    def _has_all_stalls(self, life: Life, facts: "Facts") -> bool:
        stalls = self.state.stalls
        if life.index in stalls.totals:
            return not stalls.thinned
        return facts.sees(life, records.Stall)

    def _watches(self, life: Life) -> list[_Watch]:
        rows = self._index.tuples(life.index)
        rows.sort(key=lambda row: self._traces[row[0]].start_ns or 0)
        watches: list[_Watch] = []
        for trace_index, gpu_id, *values in rows:
            trace = self._traces[trace_index]
            others = watches[-1].traces if watches else []
            if not any(other is trace or other.overlaps(trace) for other in others):
                watches.append(_Watch())
            extremes = _Extremes(tuple(values[: len(_FIELDS)]), tuple(values[len(_FIELDS) :]))
            watches[-1].add(trace, gpu_id, extremes)
        return watches


def _rises(watches: list[_Watch], life: Life) -> dict[int, int | None]:
    """Return how far each counter rose, in nanoseconds, faults or bytes."""
    rises: dict[int, int | None] = dict.fromkeys([_EVICTED, _FAULTS, _PAGES_IN, _PAGES_OUT])
    for watch in watches:
        from_zero = watch is watches[0] and any(
            life.began_in(trace.header) for trace in watch.traces
        )
        page_size = watch.traces[0].header.page_size or _DEFAULT_PAGE_SIZE
        units = {_EVICTED: MILLISECOND_NS, _FAULTS: 1, _PAGES_IN: page_size, _PAGES_OUT: page_size}
        for field, unit in units.items():
            on_each_gpu = watch.rises(field, from_zero=from_zero)
            if on_each_gpu:
                # Every GPU counts the same stall.
                rise = max(on_each_gpu) if field == _EVICTED else sum(on_each_gpu)
                rises[field] = (rises[field] or 0) + rise * max(unit, 1)
    return rises


def _compare_stalls(ours: Episodes, theirs_ns: int, watches: list[_Watch]) -> tuple[bool, bool]:
    """Return whether our stalls add up to less than the driver's time, and whether to more."""
    slack_ns = _JIFFY_NS * (1 + 2 * math.sqrt(len(ours.starts))) + theirs_ns * _TOLERANCE
    if not len(ours.starts):
        return theirs_ns > slack_ns, False
    lengths = ours.ends - ours.starts
    ours_ns = int(lengths.sum())  # they are disjoint, so this cannot overflow
    if ours_ns <= theirs_ns + slack_ns:
        return theirs_ns > ours_ns + slack_ns, False
    # It adds a stall when that ends, so only those between two readings have to be there.
    has_ended = (ours.flags & (IS_OPEN | IS_EXITED)) == 0
    certain_ns = 0
    for watch in watches:
        first_ns = min(gpu.least[_TIME] for gpu in watch.gpus.values())
        last_ns = max(gpu.greatest[_TIME] for gpu in watch.gpus.values()) - 5 * _JIFFY_NS
        certain_ns += total(lengths[has_ended & (ours.ends > first_ns) & (ours.ends < last_ns)])
    return False, certain_ns > theirs_ns + slack_ns
