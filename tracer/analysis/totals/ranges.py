"""Which addresses moved most, and how often they went to a GPU and came back.

The driver moves a range in whatever pieces it is asked for: 100 MiB there, 4 KiB back. So ranges
are not matched with each other. The address space is cut at every edge, and a piece has made as
many round trips as the lesser of the migrations that covered it in each direction. Neighbouring
pieces that moved about equally often are then joined again, but never across the edge of an
allocation or of a named mapping.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tracer.analysis.totals.spans import TO_GPU, TTM_EVICTION, Faults, Moves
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
    starts_of,
    total,
)
from tracer.records.kfd import MIGRATE_TRIGGERS
from tracer.records.schema import enum_name

MAX_RANGES = 200_000  # distinct; past that, the coldest are dropped
MAX_SEARCHED = 1024  # processes: those whose ranges moved most often
PER_PROCESS = 20
_BLOCK = 2 << 20
_MAX_TRIGGERS = 16
_TIE_BITS = 20


class Range(NamedTuple):
    """The figures of a `HotRange`, before its addresses have been given names."""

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


class _MoveTotals(NamedTuple):
    """One process's migrations: a row for each distinct address, size, trigger and direction."""

    addresses: Ints
    sizes: Ints
    ways: Ints  # the trigger times 2, plus the direction
    counts: Ints
    lengths: Ints
    firsts: Ints  # the earliest start, and the latest
    lasts: Ints

    @property
    def ends(self) -> Ints:
        return self.addresses + self.sizes

    @property
    def triggers(self) -> Ints:
        return self.ways >> 1

    @property
    def to_gpu(self) -> Mask:
        is_inward: Mask = self.ways & 1 == TO_GPU
        return is_inward


class _FaultTotals(NamedTuple):
    """One process's faults: a row for each page, or for each block of 2 MiB."""

    addresses: Ints
    counts: Ints
    firsts: Ints
    lasts: Ints


class Ranges:
    """Totals by address. `allocation_edges` gives where a process's buffers begin and end."""

    def __init__(self, allocation_edges: Callable[[int], Ints]) -> None:
        self.thinned = False
        self._allocation_edges = allocation_edges
        # After the process, these have the columns of `_MoveTotals` and of `_FaultTotals`.
        folds = np.add, np.minimum, np.maximum
        limit = MAX_RANGES
        self._moves = Groups("ranges", 4, np.add, *folds, limit=limit, shrink=self._drop_moves)
        self._pages = Groups("pages", 2, *folds, limit=limit, shrink=self._join_pages)
        self._blocks = Groups("blocks", 2, *folds, limit=limit, shrink=self._drop_blocks)

    def add_moves(self, moves: Moves) -> None:
        ways = moves.triggers * 2 + moves.directions
        ones = np.ones_like(ways)
        rows = [moves.lives, moves.addresses, moves.sizes, ways, ones, moves.lengths, moves.starts]
        is_real = moves.succeeded & (moves.addresses < HUGE) & (moves.sizes > 0)
        if not is_real.all():
            rows = pick(rows, is_real)
        starts = rows[-1]
        self._moves.add(*rows, starts)

    def add_faults(self, faults: Faults) -> None:
        ones = np.ones_like(faults.lives)
        self._pages.add(faults.lives, faults.addresses, ones, faults.starts, faults.starts)

    def search(self) -> "Search":
        """Return the totals so far, ready for questions."""
        pages = self._pages.index()  # first, as it may move cold pages into blocks
        return Search(self._moves.index(), pages, self._blocks.index(), self._allocation_edges)

    def _drop_moves(self, rows: Rows) -> Rows:
        self.thinned = True
        return pick(rows, _hotter_half(rows, _MoveTotals(*rows[1:]).counts))

    def _drop_blocks(self, rows: Rows) -> Rows:
        self.thinned = True
        return pick(rows, _hotter_half(rows, _FaultTotals(*rows[1:]).counts))

    def _join_pages(self, rows: Rows) -> Rows:
        """Keep the hotter pages, and count the colder ones only by their blocks."""
        is_hot = _hotter_half(rows, _FaultTotals(*rows[1:]).counts)
        lives, pages, *totals = pick(rows, ~is_hot)
        self._blocks.add(lives, pages & -_BLOCK, *totals)
        return pick(rows, is_hot)


def _hotter_half(rows: Rows, counts: Ints) -> Mask:
    """Choose the MAX_RANGES / 2 rows with the highest counts."""
    lives, addresses, *_ = rows
    # Ties go by place, so that the same places stay and both directions stay together.
    luck = (scramble(lives, addresses & -_BLOCK) >> (64 - _TIE_BITS)) & (2**_TIE_BITS - 1)
    worth = (counts.clip(None, HUGE >> _TIE_BITS) << _TIE_BITS) + luck
    is_hot = np.zeros(len(counts), np.bool_)
    is_hot[np.argpartition(worth, -MAX_RANGES // 2)[-MAX_RANGES // 2 :]] = True
    return is_hot


class Search:
    """Answers a report's questions about addresses. A process is given by its number."""

    def __init__(
        self, moves: Index, pages: Index, blocks: Index, allocation_edges: Callable[[int], Ints]
    ) -> None:
        self._moves, self._pages, self._blocks = moves, pages, blocks
        self._allocation_edges = allocation_edges

    def has_all_faults(self, life: int, start: int, size: int) -> bool:
        """Tell whether a range's count of faults is exact, though some are known only by block."""
        return life not in self._blocks or (start % _BLOCK == 0 and size % _BLOCK == 0)

    def busiest(self) -> list[int]:
        """Return the processes whose ranges are worth a search."""

        def heat(life: int) -> tuple[int, int]:
            most_moves = int(_MoveTotals(*self._moves[life]).counts.max(initial=0))
            return most_moves, total(_FaultTotals(*self._pages[life]).counts)

        lives = sorted({*self._moves, *self._pages, *self._blocks})
        return lives if len(lives) <= MAX_SEARCHED else sorted(lives, key=heat)[-MAX_SEARCHED:]

    def extents(self, life: int) -> tuple[Ints, Ints]:
        """Return the start and the end of everything that a process migrated."""
        moves = _MoveTotals(*self._moves[life])
        return moves.addresses, moves.ends

    def refaults(self, life: int) -> int:
        """Return on how many pages the GPU faulted after they were evicted from its memory."""
        if life not in self._moves or life not in self._pages:
            return 0
        moves, faults = _MoveTotals(*self._moves[life]), _FaultTotals(*self._pages[life])
        evicted = (moves.triggers == TTM_EVICTION) & ~moves.to_gpu
        if not evicted.any():
            return 0
        lows = np.searchsorted(faults.addresses, moves.addresses[evicted])
        highs = np.searchsorted(faults.addresses, moves.ends[evicted])
        evicted_ns = _least_covering(lows, highs, moves.firsts[evicted], len(faults.addresses))
        return int((evicted_ns < faults.lasts).sum())

    def hottest(self, life: int, mapping_edges: Ints) -> list[Range]:
        """Return a process's ranges that made the most round trips, or else moved the most."""
        if life not in self._moves:
            return self._most_faulted(life)
        moves = _MoveTotals(*self._moves[life])
        boundaries = np.concatenate([mapping_edges, self._allocation_edges(life)])
        edges = np.unique(np.concatenate([moves.addresses, moves.ends, boundaries]))
        trips, moved = _trips_and_moves(moves, edges)

        begins_range = np.isin(edges[:-1], boundaries)
        begins_range[0] = True
        fewer, more = np.minimum(trips[1:], trips[:-1]), np.maximum(trips[1:], trips[:-1])
        begins_range[1:] |= (more > 2 * fewer) | ((moved[1:] == 0) != (moved[:-1] == 0))
        first_pieces = np.flatnonzero(begins_range)
        most_trips = np.maximum.reduceat(trips, first_pieces)
        traffic = np.add.reduceat(moved * np.diff(edges).astype(np.float64), first_pieces)
        limits = [*edges[first_pieces].tolist(), int(edges[-1])]
        return [
            self._describe(life, limits[run], limits[run + 1], int(most_trips[run]))
            for run in np.lexsort((-traffic, -most_trips))[:PER_PROCESS].tolist()
            if traffic[run]
        ]

    def _describe(self, life: int, start: int, end: int, trips: int) -> Range:
        moves = _MoveTotals(*self._moves[life])
        moves = _MoveTotals(*pick(moves, (moves.addresses < end) & (moves.ends > start)))
        inside = np.minimum(moves.ends, end) - np.maximum(moves.addresses, start)
        moved = inside * np.minimum(moves.counts, HUGE // inside)  # so that the product fits
        returned_by = {}
        for trigger in np.unique(moves.triggers[~moves.to_gpu])[:_MAX_TRIGGERS].tolist():
            counts = moves.counts[(moves.triggers == trigger) & ~moves.to_gpu]
            returned_by[enum_name(MIGRATE_TRIGGERS, trigger)] = total(counts)
        in_pages = _faults_between(self._pages[life], start, end - 1)
        in_whole_blocks = _faults_between(self._blocks[life], start, end - _BLOCK)
        return Range(
            address=start,
            size_bytes=end - start,
            round_trips=trips,
            bytes_to_gpu=total(moved[moves.to_gpu]),
            bytes_to_host=total(moved[~moves.to_gpu]),
            duration_ns=min(round((moves.lengths * (inside / moves.sizes)).sum()), HUGE),
            faults=in_pages + in_whole_blocks,
            first_ns=int(moves.firsts.min()),
            last_ns=int(moves.lasts.max()),
            returned_by=returned_by,
        )

    def _most_faulted(self, life: int) -> list[Range]:
        """Where nothing migrates, as on an APU, return runs of 2 MiB blocks with faults in them."""
        both = joined([self._pages[life], self._blocks[life]], 4)
        faults = _FaultTotals(*pick(both, both[0].argsort()))
        blocks = faults.addresses // _BLOCK
        edges = np.append(self._allocation_edges(life), 2 * HUGE)
        next_edges = edges[np.searchsorted(edges, faults.addresses, "right")]
        gaps_so_far = (np.diff(blocks, prepend=blocks[0]) > 1).cumsum()
        firsts = starts_of(gaps_so_far, next_edges)
        counts = np.add.reduceat(faults.counts, firsts)
        stops = [*firsts[1:].tolist(), len(blocks)]
        found = []
        for run in np.argsort(-counts, kind="stable")[:PER_PROCESS].tolist():
            rows = slice(firsts[run], stops[run])
            start = int(faults.addresses[rows][0])
            end = min(int(blocks[rows][-1] + 1) * _BLOCK, int(next_edges[rows][0]))
            hot = Range(
                address=start,
                size_bytes=end - start,
                round_trips=0,
                bytes_to_gpu=0,
                bytes_to_host=0,
                duration_ns=0,
                faults=int(counts[run]),
                first_ns=int(faults.firsts[rows].min()),
                last_ns=int(faults.lasts[rows].max()),
                returned_by={},
            )
            found.append(hot)
        return found


def _faults_between(rows: Rows, first: int, last: int) -> int:
    faults = _FaultTotals(*rows)
    low = np.searchsorted(faults.addresses, first)
    high = np.searchsorted(faults.addresses, last, "right")
    return total(faults.counts[low:high])


def _trips_and_moves(moves: _MoveTotals, edges: Ints) -> tuple[Ints, Ints]:
    """Return the round trips, and the migrations, of each piece between two `edges`."""
    lows, highs = np.searchsorted(edges, moves.addresses), np.searchsorted(edges, moves.ends)
    pieces = len(edges) - 1

    def depth(counts: Ints) -> Ints:
        steps = np.zeros(len(edges), np.int64)
        np.add.at(steps, lows, counts)
        np.subtract.at(steps, highs, counts)
        return steps.cumsum()[:-1]

    inward = moves.to_gpu
    there, back = depth(moves.counts * inward), depth(moves.counts * ~inward)
    trips = np.minimum(there, back)
    # All one way and then all the other way is one trip, however often it was asked for.
    for first, second in (inward, ~inward), (~inward, inward):
        latest = -_least_covering(lows[first], highs[first], -moves.lasts[first], pieces)
        earliest = _least_covering(lows[second], highs[second], moves.firsts[second], pieces)
        trips = np.where(latest < earliest, trips.clip(None, 1), trips)
    return trips, there + back


def _least_covering(lows: Ints, highs: Ints, values: Ints, length: int) -> Ints:
    """For each of `length` places, return the least value of the intervals that hold it, or HUGE.

    Any interval is covered by two that are a power of two long, one from each of its ends. We go
    from the longest power down. `least[i]` stands for the stretch of the current length that
    begins at i, and hands its value to both of its halves for the next step.
    """
    lows, highs, values = pick([lows, highs, values], highs > lows)
    levels = np.frexp(highs - lows)[1] - 1  # the logarithm, rounded down
    least = np.full(length, HUGE, np.int64)
    for level in range(levels.max(initial=-1), -1, -1):
        width, here = 1 << level, levels == level
        least[width:] = np.minimum(least[width:], least[:-width])
        np.minimum.at(least, lows[here], values[here])
        np.minimum.at(least, highs[here] - width, values[here])
    return least
