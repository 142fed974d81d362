"""The job's own work: time in each kernel and API call, and what overlapped the kernels.

A kernel's record comes when it has ended, after the faults and migrations that it met. So the
latest of those are kept, and kernels are set against them a few tens of thousands at a time.
"""

from collections import Counter

import numpy as np

from tracer.analysis.report.results import Calls, KernelCalls
from tracer.analysis.totals.paging import Faults, Moves, lengths_of
from tracer.analysis.totals.stalls import Stalls
from tracer.analysis.totals.tables import (
    MAX_GROUPS,
    Groups,
    Index,
    Ints,
    Names,
    Recent,
    Rows,
    covered,
    ints,
    pick,
    too_many,
)
from tracer.records.table import Table

WINDOW = 300_000  # faults, and migrations, that are kept for kernels and incidents
LONGEST = 10  # stalls of a process that get a kernel's name
ANY_GPU = 2**32 - 1
_SKEW_NS = 10**9  # by which the driver's events may come after a kernel that met them


class Activity:
    def __init__(self, stalls: Stalls) -> None:
        self.names = Names("names of kernels and calls")
        self.faults = Recent(4, WINDOW)  # process, start, length, GPU
        self.moves = Recent(4, WINDOW)  # process, start, length, size
        self.overran = False
        self.running: dict[tuple[int, int], str | None] = {}  # by process and a stall's start
        self.unfinished: dict[int, tuple[int, str | None]] = {}  # by machine: its earliest
        self._stalls = stalls
        self._waiting = Recent(5, 10 * WINDOW)  # process, start, end, GPU, name
        self._fresh = self._counted = 0
        # By process and name: count, time, longest, unfinished.
        totals = np.add, np.add, np.maximum, np.add
        self._calls = Groups("API functions in all processes", 2, *totals)
        self._kernels = Groups("kernels in all processes", 2, *totals)
        self._overlaps = Groups("kernels in all processes", 2, *[np.add] * 5)
        self._counters: dict[tuple[int, int], Counter[str]] = {}

    def add_faults(self, faults: Faults) -> None:
        self._make_room(len(faults.lives))
        self.faults.add([faults.lives, faults.starts, faults.lengths, faults.gpus])

    def add_moves(self, moves: Moves) -> None:
        self._make_room(len(moves.lives))
        self.moves.add([moves.lives, moves.starts, moves.lengths, moves.sizes])

    def add_calls(self, table: Table, lives: Ints) -> None:
        _tally(self._calls, lives, self.names.of(table, "name"), lengths_of(table))

    def add_kernels(self, table: Table, lives: Ints, machine: int, end_ns: int) -> None:
        names, lengths = self.names.of(table, "name"), lengths_of(table)
        _tally(self._kernels, lives, names, lengths)
        starts = ints(table, "time_ns", -1)
        starts = np.where(starts < 0, ints(table, "dispatch_ns"), starts)
        ends = np.where(lengths < 0, np.maximum(starts, end_ns), starts + lengths)
        if len(hung := np.flatnonzero(lengths < 0)):
            first = hung[starts[hung].argmin()]
            found = int(starts[first]), self.names.texts[names[first]]
            self.unfinished[machine] = min(
                self.unfinished.get(machine, found), found, key=lambda f: f[0]
            )
        self._make_room(table.length)
        self._waiting.add([lives, starts, ends, ints(table, "gpu_id"), names])

    def add_counters(self, table: Table, lives: Ints) -> None:
        kernels = zip(lives.tolist(), self.names.of(table, "name").tolist(), strict=True)
        for kernel, values in zip(kernels, table.values("counters"), strict=True):
            totals = self._counters.setdefault(kernel, Counter())
            self._counted -= len(totals)
            totals.update(values)
            self._counted += len(totals)
        if self._counted + len(self._counters) > MAX_GROUPS:
            raise too_many(MAX_GROUPS, "pairs of a kernel and a GPU counter")

    def settle(self, *, final: bool = True) -> None:
        """Count what overlapped the kernels that wait."""
        self._fresh = 0
        if not self._waiting.length:
            return
        kernels = Index.sorting(self._waiting.take())
        faults, moves = Index.sorting(self.faults.rows()), Index.sorting(self.moves.rows())
        stalls = self._stalls.episodes()
        for life in kernels:
            rows = kernels[life]
            if not final:
                late = rows[1] > rows[1].max() - _SKEW_NS
                late[: -WINDOW * len(late) // (4 * len(kernels.rows[0]))] = False
                self._waiting.add([np.full(late.sum(), life), *pick(rows, late)])
                rows = pick(rows, ~late)
            if len(rows[0]):
                self._overlap(life, rows, faults[life], moves[life], stalls[life])

    def results(self) -> tuple[dict[int, list[KernelCalls]], dict[int, list[Calls]]]:
        """Each process's kernels and API calls, the longest in all first."""
        self.settle()
        kernels, overlaps, calls = (
            self._kernels.index(),
            self._overlaps.index(),
            self._calls.index(),
        )
        found: dict[int, list[KernelCalls]] = {}
        for life in kernels:
            met = {name: rest for name, *rest in overlaps.tuples(life)}
            for name, count, total_ns, longest_ns, unfinished in _by_time(kernels, life):
                faults, migrations, migrated_bytes, stalls, stalled_ns = met[name]
                found.setdefault(life, []).append(
                    KernelCalls(
                        name=self.names.texts[name],
                        count=count,
                        total_ns=total_ns,
                        longest_ns=longest_ns,
                        unfinished=unfinished,
                        faults=faults,
                        migrations=migrations,
                        migrated_bytes=migrated_bytes,
                        stalls=stalls,
                        stalled_ns=stalled_ns,
                        counters=dict(self._counters.get((life, name), {})),
                    )
                )
        return found, {
            life: [
                Calls(
                    name=self.names.texts[name],
                    count=n,
                    total_ns=ns,
                    longest_ns=most,
                    unfinished=left,
                )
                for name, n, ns, most, left in _by_time(calls, life)
            ]
            for life in calls
        }

    def _make_room(self, count: int) -> None:
        if self._fresh + count > WINDOW // 2:
            self.settle(final=False)
        self._fresh += count

    def _overlap(self, life: int, kernels: Rows, faults: Rows, moves: Rows, stalls: Rows) -> None:
        starts, ends, gpus, names = kernels
        for gone in filter(None, (self.faults.dropped, self.moves.dropped)):
            # Processes are numbered as they are met, so a higher one had nothing there.
            self.overran |= bool(life <= gone[0].max() and starts[0] <= gone[1].max())
        faulted = np.zeros_like(starts)
        for gpu in np.unique(gpus).tolist():
            rows, here = faults if gpu == ANY_GPU else pick(faults, faults[2] == gpu), gpus == gpu
            faulted[here] = _overlapping(starts[here], ends[here], rows[0], rows[1])
        migrated = [_overlapping(starts, ends, moves[0], moves[1], by) for by in (None, moves[2])]
        stops, resumes = stalls[:2]
        stopped = _overlapping(starts, ends, stops, resumes - stops)
        stalled = covered(stops, resumes, ends) - covered(stops, resumes, starts)
        self._overlaps.add(np.full_like(starts, life), names, faulted, *migrated, stopped, stalled)
        for stall in np.argsort(stops - resumes, kind="stable")[:LONGEST].tolist():
            shared = np.minimum(ends, resumes[stall]) - np.maximum(starts, stops[stall])
            if shared.max() > 0:
                name = self.names.texts[names[shared.argmax()]]
                self.running.setdefault((life, int(stops[stall])), name)


def _tally(groups: Groups, lives: Ints, names: Ints, lengths: Ints) -> None:
    groups.add(lives, names, np.ones_like(lives), lengths.clip(0), lengths.clip(0), lengths < 0)


def _by_time(index: Index, life: int) -> list[tuple[int, ...]]:
    return sorted(index.tuples(life), key=lambda row: -row[2])


def _overlapping(
    starts: Ints, ends: Ints, begun: Ints, lengths: Ints, weights: Ints | None = None
) -> Ints:
    """For each interval, the weight of the spans that meet it. `begun` is sorted."""
    ended = begun + lengths.clip(1)
    order = ended.argsort(kind="stable")
    before_end = np.searchsorted(begun, np.maximum(ends, starts + 1))
    before_start = np.searchsorted(ended[order], starts, "right")
    if weights is None:
        return before_end - before_start
    sums = [np.concatenate([[0], column.cumsum()]) for column in (weights, weights[order])]
    total: Ints = sums[0][before_end] - sums[1][before_start]
    return total
