"""The job's own work: time in each kernel and API call, and what overlapped the kernels.

A kernel's record comes when it has ended, after the faults and migrations that it met. So the
latest of those are kept. Kernels wait too, and are *settled* against them a few tens of thousands
at a time, before the events that they need are dropped.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from tracer.analysis.report.results import Calls, KernelCalls
from tracer.analysis.totals.spans import GPU_FAULT, TO_GPU, Faults, Moves, lengths_of
from tracer.analysis.totals.stalls import Stalls
from tracer.analysis.totals.tables import (
    HUGE,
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
from tracer.text import SECOND_NS

WINDOW = 300_000  # faults, and migrations, that are kept for kernels
LONGEST = 10  # stalls of a process that get a kernel's name
MAX_PULLS = 200_000  # pairs of a range and a kernel; past that, the rarest are dropped
MAX_PULLING_KERNELS = 5  # that are named for one range
ANY_GPU = 2**32 - 1
_SKEW_NS = SECOND_NS  # by which the driver's events may come after a kernel that met them


class _Kernels(NamedTuple):
    """Some of one process's kernels, in the order of their starts."""

    starts: Ints
    ends: Ints
    gpus: Ints
    names: Ints


class _Events(NamedTuple):
    """One process's recent events, as the columns of the tables in `Activity`."""

    faults: Rows
    moves: Rows
    pulls: Rows
    stalls: Rows


class Activity:
    """Totals for each process's kernels and calls."""

    def __init__(self, stalls: Stalls) -> None:
        self.names = Names("names of kernels and calls")
        self.overran = False  # a kernel ran for so long that some of what it met was dropped
        # The kernel that ran during a long stall, by process and the stall's start.
        self.running: dict[tuple[int, int], str | None] = {}
        # The start and name of each machine's earliest kernel that never finished.
        self.unfinished: dict[int, tuple[int, str | None]] = {}
        self._stalls = stalls
        self._faults = Recent(4, WINDOW)  # process, start, length, GPU
        self._moves = Recent(4, WINDOW)  # process, start, length, size
        self._pulls = Recent(4, WINDOW)  # process, start, address, size: what GPU faults moved
        self._waiting = Recent(5, 10 * WINDOW)  # process, start, end, GPU, name
        self._added_since_settling = 0
        # By process and name: count, time, longest, unfinished.
        totals = np.add, np.add, np.maximum, np.add
        self._calls = Groups("API functions in all processes", 2, *totals)
        self._kernels = Groups("kernels in all processes", 2, *totals)
        # By process and name: faults, migrations, their bytes, stalls, their time.
        self._overlaps = Groups("kernels in all processes", 2, *[np.add] * 5)
        # By process, address, size and name: count.
        self._pulled_by = Groups("ranges", 4, np.add, limit=MAX_PULLS, shrink=_commonest)
        self._pulled_index = self._pulled_by.index()
        self._counters: dict[tuple[int, int], Counter[str]] = {}  # by process and name
        self._counter_totals = 0

    def add_faults(self, faults: Faults) -> None:
        self._make_room(len(faults.lives))
        self._faults.add([faults.lives, faults.starts, faults.lengths, faults.gpus])

    def add_moves(self, moves: Moves) -> None:
        self._make_room(len(moves.lives))
        self._moves.add([moves.lives, moves.starts, moves.lengths, moves.sizes])
        is_pull = (moves.triggers == GPU_FAULT) & (moves.directions == TO_GPU) & moves.succeeded
        self._pulls.add(pick([moves.lives, moves.starts, moves.addresses, moves.sizes], is_pull))

    def add_calls(self, table: Table, lives: Ints) -> None:
        _tally(self._calls, lives, self.names.of(table, "name"), lengths_of(table))

    def add_kernels(self, table: Table, lives: Ints, machine: int, end_ns: int) -> None:
        """Add kernels. One that did not finish is taken to have run until `end_ns`."""
        names, lengths = self.names.of(table, "name"), lengths_of(table)
        _tally(self._kernels, lives, names, lengths)
        starts = ints(table, "time_ns", -1)
        starts = np.where(starts < 0, ints(table, "dispatch_ns"), starts)
        ends = np.where(lengths < 0, np.maximum(starts, end_ns), starts + lengths)
        hung = np.flatnonzero(lengths < 0)
        if len(hung):
            first = hung[starts[hung].argmin()]
            known = self.unfinished.get(machine)
            if known is None or starts[first] < known[0]:
                self.unfinished[machine] = int(starts[first]), self.names.texts[names[first]]
        self._make_room(table.length)
        self._waiting.add([lives, starts, ends, ints(table, "gpu_id"), names])

    def add_counters(self, table: Table, lives: Ints) -> None:
        kernels = zip(lives.tolist(), self.names.of(table, "name").tolist(), strict=True)
        for kernel, values in zip(kernels, table.values("counters"), strict=True):
            totals = self._counters.setdefault(kernel, Counter())
            before = len(totals)
            totals.update(values)
            self._counter_totals += len(totals) - before
        if self._counter_totals + len(self._counters) > MAX_GROUPS:
            raise too_many(MAX_GROUPS, "pairs of a kernel and a GPU counter")

    def results(self) -> tuple[dict[int, list[KernelCalls]], dict[int, list[Calls]]]:
        """Return each process's kernels and its API calls, those with the most time first."""
        self._settle(final=True)
        self._pulled_index = self._pulled_by.index()
        kernels, overlaps = self._kernels.index(), self._overlaps.index()
        calls = self._calls.index()
        return (
            {life: self._kernel_totals(life, kernels, overlaps) for life in kernels},
            {life: self._call_totals(life, calls) for life in calls},
        )

    def pulling_kernels(self, life: int, start: int, end: int) -> tuple[str, ...]:
        """Return the kernels whose faults brought a range to a GPU, the commonest first.

        It answers as of the last call of `results`.
        """
        addresses, sizes, names, counts = self._pulled_index[life]
        inside = (addresses < end) & (addresses + sizes > start)
        totals = np.bincount(names[inside], counts[inside])
        commonest = np.argsort(-totals, kind="stable")[:MAX_PULLING_KERNELS]
        texts = (self.names.texts[name] for name in commonest.tolist() if totals[name])
        return tuple(text for text in texts if text is not None)

    def _call_totals(self, life: int, index: Index) -> list[Calls]:
        return [
            Calls(
                name=self.names.texts[name],
                count=count,
                total_ns=total_ns,
                longest_ns=longest_ns,
                unfinished=unfinished,
            )
            for name, count, total_ns, longest_ns, unfinished in _by_time(index, life)
        ]

    def _kernel_totals(self, life: int, index: Index, overlaps: Index) -> list[KernelCalls]:
        met = {name: rest for name, *rest in overlaps.tuples(life)}
        found = []
        for name, count, total_ns, longest_ns, unfinished in _by_time(index, life):
            faults, migrations, migrated_bytes, stalls, stalled_ns = met[name]
            totals = KernelCalls(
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
            found.append(totals)
        return found

    def _make_room(self, count: int) -> None:
        """Settle before so many records could push out events that waiting kernels need."""
        if self._added_since_settling + count > WINDOW // 2:
            self._settle(final=False)
        self._added_since_settling += count

    def _settle(self, *, final: bool) -> None:
        """Count what overlapped the waiting kernels. Unless `final`, the newest go on waiting."""
        self._added_since_settling = 0
        if not self._waiting.length:
            return
        waiting = Index.sorting(self._waiting.take())
        faults, moves, pulls = (
            Index.sorting(recent.rows()) for recent in (self._faults, self._moves, self._pulls)
        )
        stalls = self._stalls.episodes()
        for life in waiting:
            kernels = _Kernels(*waiting[life])
            if not final:
                is_new = kernels.ends > kernels.ends.max() - _SKEW_NS
                # The processes share a quarter of the window, by their numbers of kernels.
                share = -(-WINDOW * len(is_new) // (4 * len(waiting.rows[0])))
                is_new[:-share] = False
                self._waiting.add([np.full(is_new.sum(), life), *pick(kernels, is_new)])
                kernels = _Kernels(*pick(kernels, ~is_new))
            if len(kernels.starts):
                events = _Events(faults[life], moves[life], pulls[life], stalls[life])
                self._count_overlaps(life, kernels, events)
                self._name_pulls(life, kernels, events.pulls)
                self._name_longest_stalls(life, kernels, events.stalls)

    def _count_overlaps(self, life: int, kernels: _Kernels, events: _Events) -> None:
        starts, ends, gpus, names = kernels
        for dropped in filter(None, (self._faults.dropped, self._moves.dropped)):
            dropped_lives, dropped_starts, *_ = dropped
            # Processes are numbered as they are met, so a higher one had nothing there.
            if life <= dropped_lives.max() and starts[0] <= dropped_starts.max():
                self.overran = True

        faulted = np.zeros_like(starts)
        fault_starts, fault_lengths, fault_gpus = events.faults
        for gpu in np.unique(gpus).tolist():
            here = gpus == gpu
            its = slice(None) if gpu == ANY_GPU else fault_gpus == gpu
            faulted[here] = _overlapping(
                starts[here], ends[here], fault_starts[its], fault_lengths[its]
            )
        move_starts, move_lengths, move_sizes = events.moves
        migrations = _overlapping(starts, ends, move_starts, move_lengths)
        migrated_bytes = _overlapping(starts, ends, move_starts, move_lengths, move_sizes)
        stops, resumes, *_ = events.stalls
        stalls = _overlapping(starts, ends, stops, resumes - stops)
        stalled_ns = covered(stops, resumes, ends) - covered(stops, resumes, starts)
        lives = np.full_like(starts, life)
        self._overlaps.add(lives, names, faulted, migrations, migrated_bytes, stalls, stalled_ns)

    def _name_pulls(self, life: int, kernels: _Kernels, pulls: Rows) -> None:
        times, addresses, sizes = pulls
        if not len(times):
            return
        names = _sole_name_running(kernels, times)
        rows = pick([addresses, sizes, names], names > 0)
        count = len(rows[0])
        if count:
            self._pulled_by.add(np.full(count, life), *rows, np.ones(count, np.int64))

    def _name_longest_stalls(self, life: int, kernels: _Kernels, stalls: Rows) -> None:
        stops, resumes, *_ = stalls
        for stall in np.argsort(stops - resumes, kind="stable")[:LONGEST].tolist():
            stop, resume = stops[stall], resumes[stall]
            shared_ns = np.minimum(kernels.ends, resume) - np.maximum(kernels.starts, stop)
            if shared_ns.max() > 0:
                name = self.names.texts[kernels.names[shared_ns.argmax()]]
                self.running.setdefault((life, int(stop)), name)


def _tally(groups: Groups, lives: Ints, names: Ints, lengths: Ints) -> None:
    groups.add(lives, names, np.ones_like(lives), lengths.clip(0), lengths.clip(0), lengths < 0)


def _by_time(index: Index, life: int) -> list[tuple[int, ...]]:
    """Return a process's rows of (name, count, time, longest, unfinished), by falling time."""
    return sorted(index.tuples(life), key=lambda row: -row[2])


def _commonest(rows: Rows) -> Rows:
    counts = rows[-1]
    return pick(rows, np.argpartition(counts, -MAX_PULLS // 2)[-MAX_PULLS // 2 :])


def _running_sums(values: Ints) -> Ints:
    """Return the sum of the first 0, 1, 2... values."""
    return np.concatenate([[0], values.cumsum()])


def _overlapping(
    starts: Ints, ends: Ints, begun: Ints, lengths: Ints, weights: Ints | None = None
) -> Ints:
    """For each interval, count the spans that meet it, or add their weights. `begun` is sorted.

    Those are the spans that began before its end, less the ones that ended by its start.
    """
    ended = begun + lengths.clip(1)
    by_end = ended.argsort(kind="stable")
    began_before = np.searchsorted(begun, np.maximum(ends, starts + 1))
    ended_before = np.searchsorted(ended[by_end], starts, "right")
    if weights is None:
        return began_before - ended_before
    weights = weights.clip(None, HUGE // max(len(weights), 1))  # so that their sum fits
    return _running_sums(weights)[began_before] - _running_sums(weights[by_end])[ended_before]


def _sole_name_running(kernels: _Kernels, times: Ints) -> Ints:
    """For each time, return the name of the kernels that ran then, or 0 if it is not just one."""
    instants = times, times, kernels.starts, kernels.ends - kernels.starts
    count = _overlapping(*instants)
    total = _overlapping(*instants, kernels.names)
    squares = _overlapping(*instants, kernels.names**2)
    # Numbers are all equal exactly when their mean square is the square of their mean.
    mean = total // count.clip(1)
    return np.where((count * mean == total) & (count * mean**2 == squares), mean, 0)
