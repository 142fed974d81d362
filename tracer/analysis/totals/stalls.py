"""Each process's stalls, counted by the rules of `tracer.analysis.stall_counting`.

Stalls arrive one for each GPU, and are kept as rows of process, start, end, retries and flags.
From time to time the rows are merged: those of one process that overlap become one. Past
`MAX_STALLS`, only the longest and the latest stay as rows, and the rest are added to their
process's totals.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tracer import records
from tracer.analysis import stall_counting, wording
from tracer.analysis.processes import Life, Machine
from tracer.analysis.report.results import Finding
from tracer.analysis.totals.fold import Chunk, Fields, Fold, Handlers
from tracer.analysis.totals.tables import (
    EXITED,
    HUGE,
    OPEN,
    Groups,
    Index,
    Ints,
    Mask,
    Rows,
    ints,
    joined,
    pick,
)
from tracer.analysis.totals.traces import HeldTrace
from tracer.records.arrays import take_rows
from tracer.records.batch import Batch

if TYPE_CHECKING:
    from tracer.analysis.findings.facts import Facts
    from tracer.analysis.totals.state import State

MAX_STALLS = 400_000  # that are kept one by one; the totals count all
MAX_TRIGGERS = 60  # names; any more share one
# A stall's flags say how it ended, and from the third bit on which triggers it had.
IS_OPEN, IS_EXITED = 1, 2
_FIRST_TRIGGER_BIT = 4
_WIDTH = 5  # of a row
_MIN_FRESH = 65536  # rows that are worth a merge
_PART_WEIGHT = 64  # what a part costs by itself, in rows


class Episodes(NamedTuple):
    """One process's stalls, disjoint and in order."""

    starts: Ints
    ends: Ints
    retries: Ints
    flags: Ints


class Totals(NamedTuple):
    """One process's stalls in all. `stalls` includes the `unmeasured`, whose end was lost."""

    stalls: int = 0
    stalled_ns: int = 0
    retries: int = 0
    unmeasured: int = 0
    longest_ns: int | None = None


class Leaving(NamedTuple):
    """The stall with which a process left. It is not `certain` in a log, which shows no exit."""

    duration_ns: int
    certain: bool


class Stalls(Fold):
    """The fold of `Stall` records. `totals` is filled by `prepare`, for those that had any.

    Each of `on_drop` is given the rows that are no longer kept one by one.
    """

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        self.thinned = False
        self.has_earlier = False
        self.totals: dict[int, Totals] = {}
        self.leavings: dict[int, Leaving] = {}
        self.on_drop: list[Callable[[Rows], None]] = []
        self._parts: list[Rows] = []
        self._unmeasured: list[Rows] = []  # process, start, retries
        self._kept = 0
        self._fresh = 0
        self._bits: dict[str, int] = {}
        self._dropped = _sums()
        self._earlier: dict[Machine, stall_counting.EarlierStalls] = {}

    def handlers(self) -> Handlers:
        return {records.Stall: self._add}

    def add_batch(self, batch: Batch, trace: HeldTrace) -> None:
        if trace.machine not in self._earlier:
            self._earlier[trace.machine] = stall_counting.EarlierStalls()
        found = self._earlier[trace.machine].add(batch)
        if found:
            self.state.queue(trace, Batch(found))

    def all_episodes(self) -> Index:
        """Return the stalls so far by process, each with the columns of `Episodes`."""
        return Index(self._compact())

    def episodes(self) -> Index:
        """Return those of `all_episodes` whose start we saw, and which therefore have a cause."""
        rows = self._compact()
        if stall_counting.BEFORE_TRACE in self._bits:
            rows = pick(rows, ~self.began_earlier(rows[-1]))
        return Index(rows)

    def began_earlier(self, flags: Ints) -> Mask:
        """Return which stalls had begun before any trace that saw them."""
        bit = self._bits.get(stall_counting.BEFORE_TRACE, -1)
        found: Mask = (flags & ~(IS_OPEN | IS_EXITED)) == bit
        return found

    def unmeasured(self) -> Rows:
        """Return the process, start and retries of each stall that counts but has no length."""
        self._compact()
        lives, starts, retries = joined(self._unmeasured, 3)
        is_new = np.ones(len(lives), np.bool_)
        is_new[1:] = (lives[1:] != lives[:-1]) | (np.diff(starts) > stall_counting.SAME_STALL_NS)
        firsts = np.flatnonzero(is_new)
        return [lives[firsts], starts[firsts], np.maximum.reduceat(retries, firsts)]

    def triggers(self, flags: int) -> tuple[str, ...]:
        """Return the names of the triggers in a stall's flags."""
        names = [name for name, bit in self._bits.items() if flags & bit]
        return stall_counting.known_triggers(names)

    def having(self, flags: Ints, *triggers: str) -> Mask:
        """Return which stalls have any of these triggers."""
        wanted = sum(self._bits.get(name, 0) for name in triggers)
        chosen: Mask = (flags & wanted) != 0
        return chosen

    def prepare(self, facts: "Facts") -> None:
        sums = _sums()
        _add_to(sums, self._compact())
        sums.add(*self._dropped.index().rows)
        self.has_earlier = bool(self.began_earlier(self._compact()[-1]).any())
        self.totals = {}
        for life, count, stalled_ns, retries, longest_ns in sums.index().all_tuples():
            self.totals[life] = Totals(count, stalled_ns, retries, 0, longest_ns)
        lives, _, lost_retries = self.unmeasured()
        for life, more_retries in zip(lives.tolist(), lost_retries.tolist(), strict=True):
            old = self.totals.get(life, Totals())
            self.totals[life] = old._replace(
                stalls=old.stalls + 1,
                retries=old.retries + more_retries,
                unmeasured=old.unmeasured + 1,
            )

    def process_fields(self, life: Life, facts: "Facts") -> Fields:
        totals = self.totals.get(life.index)
        if totals is None:
            if not facts.sees(life, records.Stall):
                return _NOT_MEASURED
            totals = Totals(longest_ns=0)
        return {
            "stalls": totals.stalls,
            "stalled_ns": totals.stalled_ns,
            "longest_stall_ns": totals.longest_ns,
            "retries": totals.retries,
            "unmeasured_stalls": totals.unmeasured,
        }

    def notes(self, facts: "Facts") -> Iterator[Finding]:
        if self.thinned:
            yield wording.limit_note("The findings saw only the longest and the latest stalls")

    def _add(self, chunk: Chunk) -> None:
        table, lives = chunk.table, chunk.owners
        starts, retries = ints(table, "time_ns"), ints(table, "retries")
        ends = starts + ints(table, "duration_ns", -1)
        triggers = list(map(tuple, table.values("triggers")))
        known = {names: self._flags_of(names) for names in set(triggers)}
        flags = np.fromiter(map(known.__getitem__, triggers), np.int64, table.length)

        outcomes = ints(table, "outcome")
        counts = np.ones(table.length, np.bool_)
        cut_off = np.flatnonzero((outcomes == OPEN) | (outcomes == EXITED))
        for row, stall in zip(cut_off.tolist(), take_rows(table, cut_off).records(), strict=True):
            life = self.state.processes.lives[int(lives[row])]
            ending = stall_counting.ending(stall, life, chunk.trace.header, chunk.trace.end_ns)
            if ending.outcome == "orphaned":
                continue
            length_ns = min(ending.end_ns - stall.time_ns, HUGE)
            ends[row] = starts[row] + length_ns
            flags[row] |= IS_OPEN if ending.outcome == "open" else IS_EXITED
            if ending.is_exit:
                counts[row] = False
                self.leavings[life.index] = Leaving(length_ns, ending.outcome == "exited")

        is_timed = ends >= starts
        self._parts.append(pick([lives, starts, ends, retries, flags], is_timed & counts))
        if not is_timed.all():
            self._unmeasured.append(pick([lives, starts, retries], ~is_timed))
        self._fresh += table.length + _PART_WEIGHT
        if self._fresh > max(self._kept // 2, _MIN_FRESH):
            self._compact()

    def _flags_of(self, triggers: tuple[str, ...]) -> int:
        flags = 0
        for name in triggers:
            if name not in self._bits and len(self._bits) >= MAX_TRIGGERS:
                name = "other"
            flags |= self._bits.setdefault(name, _FIRST_TRIGGER_BIT << len(self._bits))
        return flags

    def _compact(self) -> Rows:
        rows = joined(self._parts, _WIDTH)
        self._parts = []
        if self._fresh:
            if len(rows[0]):
                rows = _merge(rows)
            self._drop_unmeasured_copies(rows)
        if len(rows[0]) > MAX_STALLS:
            rows = self._thin(rows)
        self._parts, self._kept, self._fresh = [rows], len(rows[0]), 0
        return rows

    def _drop_unmeasured_copies(self, measured: Rows) -> None:
        """Forget the stalls with no end that another GPU saw whole, and sort the rest."""
        if not self._unmeasured:
            return
        unmeasured = joined(self._unmeasured, 3)
        lives, starts, _ = unmeasured
        by_process = Index(measured)
        is_copy = np.zeros(len(lives), np.bool_)
        order = np.lexsort((starts, lives))
        for life, first, stop in Index([lives[order]]).runs():
            episodes, rows = Episodes(*by_process[life]), order[first:stop]
            if len(episodes.starts):
                reach = starts[rows] + stall_counting.SAME_STALL_NS
                nearest = np.searchsorted(episodes.starts, reach, "right") - 1
                is_copy[rows] = (nearest >= 0) & (episodes.ends[nearest] >= starts[rows])
        order = order[~is_copy[order]]
        if len(order) > MAX_STALLS:  # the totals are lower bounds already
            order = order[:MAX_STALLS]
        self._unmeasured = [pick(unmeasured, order)]

    def _thin(self, rows: Rows) -> Rows:
        """Keep the longest, and the latest, which another GPU may yet report."""
        _, starts, ends, _, flags = rows
        keep = (flags & IS_OPEN) != 0
        quarter = MAX_STALLS // 4
        for worth in ends - starts, ends:
            keep[np.argpartition(worth, -quarter)[-quarter:]] = True
        dropped = pick(rows, ~keep)
        _add_to(self._dropped, dropped)
        for listener in self.on_drop:
            listener(dropped)
        self.thinned = True
        return pick(rows, keep)


_NOT_MEASURED = dict.fromkeys(
    ["stalls", "stalled_ns", "longest_stall_ns", "retries", "unmeasured_stalls"]
)


def _sums() -> Groups:
    """Return a table, by process, of how many stalls, their time, retries and longest."""
    return Groups("processes", 1, np.add, np.add, np.add, np.maximum)


def _add_to(sums: Groups, rows: Rows) -> None:
    lives, starts, ends, retries, _ = rows
    sums.add(lives, np.ones_like(lives), ends - starts, retries, ends - starts)


def _merge(rows: Rows) -> Rows:
    """Return the stalls by process and start, with those that overlap as one."""
    lives, starts, ends, retries, flags = pick(rows, np.lexsort((rows[1], rows[0])))
    # With the ends sorted on their own, a gap is where a start is not before the previous end.
    # That needs every stall to have some length.
    sorted_ends = np.maximum(ends, starts + 1)
    sorted_ends = sorted_ends[np.lexsort((sorted_ends, lives))]
    begins = np.ones(len(lives), np.bool_)
    begins[1:] = (starts[1:] >= sorted_ends[:-1]) | (lives[1:] != lives[:-1])
    firsts = np.flatnonzero(begins)
    last_ends = np.maximum.reduceat(ends, firsts)
    # One trace may have ended during a stall that another saw to its end.
    outlasted = ends < last_ends[begins.cumsum() - 1]
    flags = np.where(outlasted, flags & ~IS_OPEN, flags)
    return [
        lives[firsts],
        starts[firsts],
        last_ends,
        np.maximum.reduceat(retries, firsts),
        np.bitwise_or.reduceat(flags, firsts),
    ]
