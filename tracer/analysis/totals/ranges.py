"""Which addresses moved most, and how often they went to a GPU and came back.

The driver moves a range in whatever pieces it is asked for: 100 MiB there, 4 KiB back. So ranges
are not matched with each other. The address space is cut at every edge, and a piece has made as
many round trips as the lesser of the migrations that covered it in each direction.
"""

from typing import NamedTuple

import numpy as np

from tracer.analysis.totals.paging import TO_GPU, TO_HOST, TTM_EVICTION, Faults, Moves
from tracer.analysis.totals.tables import (
    HUGE,
    Groups,
    Index,
    Ints,
    Mask,
    Rows,
    joined,
    pick,
    scramble,
)
from tracer.records.kfd import MIGRATE_TRIGGERS
from tracer.records.schema import enum_name

MAX_RANGES = 200_000  # distinct; past that, the coldest are dropped
MAX_SEARCHED = 1024  # processes: those whose ranges moved most often
PER_PROCESS = 20
_BLOCK = 2 << 20


class Range(NamedTuple):
    address: int
    size_bytes: int
    round_trips: int
    bytes_to_gpu: int
    bytes_to_host: int
    duration_ns: int
    faults: int
    first_ns: int
    last_ns: int
    returned_by: dict[str, int]


class Ranges:
    def __init__(self) -> None:
        self.thinned = False
        # By process, address, size, and trigger with direction: count, time, first and last start.
        folds = np.add, np.add, np.minimum, np.maximum
        self._moves = Groups("ranges", 4, *folds, limit=MAX_RANGES, shrink=self._drop_moves)
        # By process and address: count, first and last start. Cold pages go on in their blocks.
        self._faults = Groups("pages", 2, *folds[1:], limit=MAX_RANGES, shrink=self._join_pages)
        self._blocks = Groups("blocks", 2, *folds[1:], limit=MAX_RANGES, shrink=self._drop_blocks)

    def add_moves(self, moves: Moves) -> None:
        ways = moves.triggers * 2 + moves.directions
        rows = [moves.lives, moves.addresses, moves.sizes, ways, np.ones_like(ways), moves.lengths]
        rows.append(moves.starts)
        if not (real := moves.succeeded & (moves.addresses < HUGE) & (moves.sizes > 0)).all():
            rows = pick(rows, real)
        self._moves.add(*rows, rows[-1])

    def add_faults(self, faults: Faults) -> None:
        ones = np.ones_like(faults.lives)
        self._faults.add(faults.lives, faults.addresses, ones, faults.starts, faults.starts)

    def search(self) -> "Search":
        pages = self._faults.index()
        return Search(self._moves.index(), pages, self._blocks.index())

    def _drop_moves(self, rows: Rows) -> Rows:
        self.thinned = True
        return pick(rows, _hotter(rows, rows[4]))

    def _drop_blocks(self, rows: Rows) -> Rows:
        self.thinned = True
        return pick(rows, _hotter(rows, rows[2]))

    def _join_pages(self, rows: Rows) -> Rows:
        hot = _hotter(rows, rows[2])
        lives, pages, *totals = pick(rows, ~hot)
        self._blocks.add(lives, pages & -_BLOCK, *totals)
        return pick(rows, hot)


def _hotter(rows: Rows, counts: Ints) -> Mask:
    # Ties go by place, so that the same places stay and both directions stay together.
    luck = (scramble(rows[0], rows[1] & -_BLOCK) >> 44) & 0xFFFFF
    worth, hot = (counts.clip(None, 2**40) << 20) + luck, np.zeros(len(counts), np.bool_)
    hot[np.argpartition(worth, -MAX_RANGES // 2)[-MAX_RANGES // 2 :]] = True
    return hot


class Search:
    def __init__(self, moves: Index, faults: Index, blocks: Index) -> None:
        self._moves, self._faults, self._blocks = moves, faults, blocks

    def has_all_faults(self, life: int, start: int, size: int) -> bool:
        return life not in self._blocks or (start | size) % _BLOCK == 0

    def busiest(self) -> list[int]:
        def heat(life: int) -> tuple[int, int]:
            return int(self._moves[life][3].max(initial=0)), int(self._faults[life][1].sum())

        lives = sorted({*self._moves, *self._faults, *self._blocks})
        return lives if len(lives) <= MAX_SEARCHED else sorted(lives, key=heat)[-MAX_SEARCHED:]

    def extents(self, life: int) -> tuple[Ints, Ints]:
        addresses, sizes, *_ = self._moves[life]
        return addresses, addresses + sizes

    def refaults(self, life: int) -> int:
        """On how many pages the GPU faulted after they were evicted from VRAM."""
        if life not in self._moves or life not in self._faults:
            return 0
        addresses, sizes, ways, _, _, firsts, _ = self._moves[life]
        evicted = ways == TTM_EVICTION * 2 + TO_HOST
        if not evicted.any():
            return 0
        pages, _, _, faulted = self._faults[life]
        lows, highs = (
            np.searchsorted(pages, edge[evicted]) for edge in (addresses, addresses + sizes)
        )
        return int((_least_covering(lows, highs, firsts[evicted], len(pages)) < faulted).sum())

    def hottest(self, life: int, boundaries: Ints) -> list[Range]:
        """A range never crosses one of the `boundaries`, which are those of the mappings."""
        if life not in self._moves:
            return self._most_faulted(life)
        addresses, sizes, ways, counts, _, firsts, lasts = self._moves[life]
        ends, inward = addresses + sizes, ways & 1 == TO_GPU
        edges = np.unique(np.concatenate([addresses, ends, boundaries]))
        lows, highs = np.searchsorted(edges, addresses), np.searchsorted(edges, ends)

        def depth(weights: Ints) -> Ints:
            steps = np.zeros(len(edges), np.int64)
            np.add.at(steps, lows, weights)
            np.subtract.at(steps, highs, weights)
            return steps.cumsum()[:-1]

        there, back = depth(counts * inward), depth(counts * ~inward)
        trips, moved = np.minimum(there, back), there + back
        # All one way and then all the other way is one trip, however often it was asked for.
        for first, second in (inward, ~inward), (~inward, inward):
            latest = -_least_covering(lows[first], highs[first], -lasts[first], len(trips))
            earliest = _least_covering(lows[second], highs[second], firsts[second], len(trips))
            trips = np.where(latest < earliest, trips.clip(None, 1), trips)
        begins = np.isin(edges[:-1], boundaries)
        begins[0] = True
        low, high = np.minimum(trips[1:], trips[:-1]), np.maximum(trips[1:], trips[:-1])
        begins[1:] |= (high > 2 * low) | ((moved[1:] == 0) != (moved[:-1] == 0))
        runs = np.flatnonzero(begins)
        most = np.maximum.reduceat(trips, runs)
        traffic = np.add.reduceat(moved * np.diff(edges).astype(np.float64), runs)
        limits = [*edges[runs].tolist(), int(edges[-1])]
        found = []
        for run in np.lexsort((-traffic, -most))[:PER_PROCESS].tolist():
            start, end = limits[run], limits[run + 1]
            if traffic[run]:
                found.append(self._describe(life, start, end, int(most[run])))
        return found

    def _describe(self, life: int, start: int, end: int, trips: int) -> Range:
        rows = self._moves[life]
        rows = pick(rows, (rows[0] < end) & (rows[0] + rows[1] > start))
        addresses, sizes, ways, counts, lengths, firsts, lasts = rows
        inside = np.minimum(addresses + sizes, end) - np.maximum(addresses, start)
        inward, moved = ways & 1 == TO_GPU, inside * counts
        faults = 0
        for index, last in (self._faults, end - 1), (self._blocks, end - _BLOCK):
            places, hits, *_ = index[life]
            faults += int(
                hits[np.searchsorted(places, start) : np.searchsorted(places, last, "right")].sum()
            )
        return Range(
            address=start,
            size_bytes=end - start,
            round_trips=trips,
            bytes_to_gpu=int(moved[inward].sum()),
            bytes_to_host=int(moved[~inward].sum()),
            duration_ns=round((lengths * (inside / sizes)).sum()),
            faults=faults,
            first_ns=int(firsts.min()),
            last_ns=int(lasts.max()),
            returned_by={
                enum_name(MIGRATE_TRIGGERS, way >> 1): int(counts[ways == way].sum())
                for way in np.unique(ways[~inward])[:16].tolist()
            },
        )

    def _most_faulted(self, life: int) -> list[Range]:
        """Where nothing migrates, as on an APU: runs of 2 MiB blocks with faults in them."""
        both = joined([self._faults[life], self._blocks[life]], 4)
        pages, counts, firsts, lasts = pick(both, both[0].argsort())
        blocks = pages // _BLOCK
        runs = np.flatnonzero(np.diff(blocks, prepend=-2) > 1)
        totals, ends = np.add.reduceat(counts, runs), [*runs[1:].tolist(), len(pages)]
        found = []
        for run in np.argsort(-totals, kind="stable")[:PER_PROCESS].tolist():
            rows = slice(runs[run], ends[run])
            start, end = int(pages[rows][0]), int(blocks[rows][-1] + 1) * _BLOCK
            times = int(firsts[rows].min()), int(lasts[rows].max())
            found.append(Range(start, end - start, 0, 0, 0, 0, int(totals[run]), *times, {}))
        return found


def _least_covering(lows: Ints, highs: Ints, values: Ints, length: int) -> Ints:
    """For each of `length` places, the least value among the intervals that hold it, or HUGE."""
    # Two blocks of a power of two cover any interval. Each level is then handed down to the next.
    lows, highs, values = pick([lows, highs, values], highs > lows)
    levels = np.frexp(highs - lows)[1] - 1
    least = np.full(length, HUGE, np.int64)
    for level in range(levels.max(initial=-1), -1, -1):
        width, here = 1 << level, levels == level
        least[width:] = np.minimum(least[width:], least[:-width])
        np.minimum.at(least, lows[here], values[here])
        np.minimum.at(least, highs[here] - width, values[here])
    return least
