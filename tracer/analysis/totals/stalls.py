"""Stalls, as each process felt them: what its GPUs report for the same time is one stall."""

from typing import NamedTuple

import numpy as np

from tracer.analysis.totals.tables import (
    EXITED,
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
from tracer.records.table import Table

MAX_STALLS = 400_000  # that are kept one by one; the totals count all
MAX_TRIGGERS = 60  # names; any more share one
# A stall's flags: how it ended, and from bit 2 on its triggers.
IS_OPEN, IS_EXITED = 1, 2


class Episodes(NamedTuple):
    """One process's stalls, disjoint and in order."""

    starts: Ints
    ends: Ints
    retries: Ints
    flags: Ints


class Totals(NamedTuple):
    stalls: int
    stalled_ns: int
    retries: int
    unmeasured: int


class Stalls:
    def __init__(self) -> None:
        self.thinned = False
        self._parts: list[Rows] = []  # process, start, end, retries, flags
        self._kept = self._fresh = 0
        self._bits: dict[str, int] = {}
        self._folded = Groups("processes", 1, np.add, np.add, np.add)  # count, time, retries
        self._unmeasured = Groups("processes and GPUs", 2, np.add, np.add)  # count, retries

    def add(self, table: Table, lives: Ints, end_ns: int, exits: dict[int, int]) -> None:
        """`end_ns` is the end of the trace, and `exits` says when each process exited."""
        starts, lengths = ints(table, "time_ns"), ints(table, "duration_ns", -1)
        outcomes, retries = ints(table, "outcome"), ints(table, "retries")
        triggers = table.values("triggers")
        known = {names: self._flags_of(names) for names in set(map(tuple, triggers))}
        flags = np.fromiter(map(known.__getitem__, map(tuple, triggers)), np.int64, table.length)
        flags[outcomes == EXITED] |= IS_EXITED
        ends = starts + lengths
        for row in np.flatnonzero(outcomes == OPEN).tolist():
            exit_ns = exits.get(int(lives[row]))
            flags[row] |= IS_OPEN if exit_ns is None else IS_EXITED
            ends[row] = max(starts[row], end_ns if exit_ns is None else min(exit_ns, end_ns))
        timed = ends >= starts
        self._parts.append(pick([lives, starts, ends, retries, flags], timed))
        if not timed.all():
            ones = np.ones_like(lives)
            self._unmeasured.add(*pick([lives, ints(table, "gpu_id"), ones, retries], ~timed))
        self._fresh += table.length + 64
        if self._fresh > max(self._kept // 2, 65536):
            self._compact()

    def episodes(self) -> Index:
        return Index(self._compact())

    def totals(self) -> dict[int, Totals]:
        lives, starts, ends, retries, _ = self._compact()
        sums = Groups("processes", 1, np.add, np.add, np.add)
        sums.add(lives, np.ones_like(lives), ends - starts, retries)
        sums.add(*self._folded.index().rows)
        measured, unmeasured = sums.index(), self._unmeasured.index()
        found = {}
        for life in {*measured, *unmeasured}:
            count, stalled_ns, tries = (measured.tuples(life) or [(0, 0, 0)])[0]
            # With no ends to match them by, the GPU that had the most stands for all.
            lost, more = max((row[1:] for row in unmeasured.tuples(life)), default=(0, 0))
            found[life] = Totals(count + lost, stalled_ns, tries + more, lost)
        return found

    def triggers(self, flags: int) -> tuple[str, ...]:
        return tuple(sorted(name for name, bit in self._bits.items() if flags & bit))

    def having(self, flags: Ints, *triggers: str) -> Mask:
        chosen: Mask = flags & sum(self._bits.get(name, 0) for name in triggers) != 0
        return chosen

    def _flags_of(self, triggers: tuple[str, ...]) -> int:
        flags = 0
        for name in triggers:
            name = name if name in self._bits or len(self._bits) < MAX_TRIGGERS else "other"
            flags |= self._bits.setdefault(name, 4 << len(self._bits))
        return flags

    def _compact(self) -> Rows:
        rows, self._parts = joined(self._parts, 5), []
        if self._fresh and len(rows[0]):
            rows = _merge(rows)
        if len(rows[0]) > MAX_STALLS:
            rows = self._thin(rows)
        self._parts, self._kept, self._fresh = [rows], len(rows[0]), 0
        return rows

    def _thin(self, rows: Rows) -> Rows:
        """Keep the longest, and the latest, which another GPU may yet report."""
        lives, starts, ends, retries, flags = rows
        keep = flags & IS_OPEN != 0
        for worth in ends - starts, ends:
            keep[np.argpartition(worth, -MAX_STALLS // 4)[-MAX_STALLS // 4 :]] = True
        self._folded.add(*pick([lives, np.ones_like(lives), ends - starts, retries], ~keep))
        self.thinned = True
        return pick(rows, keep)


def _merge(rows: Rows) -> Rows:
    lives, starts, ends, retries, flags = pick(rows, np.lexsort((rows[1], rows[0])))
    # With the ends sorted on their own, a gap is where a start is not before the previous end.
    # That needs every stall to have some length.
    sorted_ends = np.maximum(ends, starts + 1)
    sorted_ends = sorted_ends[np.lexsort((sorted_ends, lives))]
    begins = np.ones(len(lives), np.bool_)
    begins[1:] = (starts[1:] >= sorted_ends[:-1]) | (lives[1:] != lives[:-1])
    first = np.flatnonzero(begins)
    # Every GPU writes a line for the same retry.
    most = (np.maximum.reduceat(column, first) for column in (ends, retries))
    return [lives[first], starts[first], *most, np.bitwise_or.reduceat(flags, first)]
