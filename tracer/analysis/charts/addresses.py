"""Works out where a process's memory was over time, for a grid of addresses by time."""

from collections.abc import Sequence

import numpy as np

from tracer.analysis.charts import results
from tracer.analysis.charts.results import AddressMap, Stretch
from tracer.analysis.charts.spool import FAULT, Rows
from tracer.analysis.report.results import HotRange
from tracer.analysis.totals.spans import TO_GPU, TO_HOST
from tracer.analysis.totals.tables import Ints, covered

COLUMNS = 900
ROWS = 100
_MAX_ENLARGED = 8  # ranges


class Residence:
    """Follows some addresses of one process through its migrations or, with `faults`, its faults.

    Events come in any order, so each cell only counts them and sums their times, for both
    directions. A migration covers many rows: it is added at its first row and taken away after
    its last, and summing down the rows fills in the rest. An extra column at each side takes all
    the earlier and all the later events.
    """

    def __init__(self, process: int, addresses: Ints, when: Stretch, *, faults: bool) -> None:
        self._process, self._addresses, self._faults = process, addresses, faults
        self._when = Stretch(when.start_ns, max(when.end_ns, when.start_ns + 1))
        self._shape = 2, len(addresses) + 1, COLUMNS + 2
        self._counts = np.zeros(self._shape)
        self._times = np.zeros(self._shape)

    def add(self, rows: Rows) -> None:
        rows = rows[rows["process"] == self._process]
        if self._faults:
            rows = rows[rows["kind"] == FAULT]
            directions = np.zeros(len(rows), np.int64)
            firsts = (np.searchsorted(self._addresses, rows["address"], "right") - 1).clip(0)
            afters = firsts + 1
        else:
            rows = rows[np.isin(rows["kind"], (TO_HOST, TO_GPU))]
            directions = rows["kind"].astype(np.int64)
            firsts = np.searchsorted(self._addresses, rows["address"])
            afters = np.searchsorted(self._addresses, rows["address"] + rows["size"])
        start_ns, end_ns = self._when
        places = (rows["time"] - start_ns) / (end_ns - start_ns)
        columns = np.floor(places * COLUMNS).clip(-1, COLUMNS).astype(np.int64) + 1
        columns[rows["time"] == end_ns] = COLUMNS
        for sign, edges in (1, firsts), (-1, afters):
            cells = np.ravel_multi_index((directions, edges, columns), self._shape)
            self._counts += sign * self._sum(cells, None)
            self._times += sign * self._sum(cells, places)

    def result(self) -> AddressMap:
        cells = self._cells()[:, 1:-1].astype(np.uint8)
        rows = [row.tobytes() for row in cells]
        return AddressMap(when=self._when, addresses=self._addresses.tolist(), cells=rows)

    def _sum(self, cells: Ints, weights: Rows | None) -> Rows:
        return np.bincount(cells, weights, self._counts.size).reshape(self._shape)

    def _cells(self) -> Rows:
        counts = self._counts.cumsum(axis=1)[:, :-1]
        times = self._times.cumsum(axis=1)[:, :-1]
        if self._faults:
            return np.where(counts[0] > 0, results.FAULTED, results.NOTHING)
        went_back, went_there = counts[TO_HOST] > 0, counts[TO_GPU] > 0
        # Directions alternate, so the last was the commoner one or, in a tie, the later one.
        lead = counts[TO_GPU] - counts[TO_HOST]
        ends_on_gpu = (lead > 0) | ((lead == 0) & (times[TO_GPU] > times[TO_HOST]))
        has_moved = went_back | went_there
        left_at = np.where(ends_on_gpu, results.ON_GPU, results.ON_HOST)
        left_at[~has_moved] = results.NOTHING
        # Between moves, memory stays where the latest one left it.
        latest = np.maximum.accumulate(np.where(has_moved, np.arange(COLUMNS + 2), 0), axis=1)
        cells = np.take_along_axis(left_at, latest, axis=1)
        cells[went_back] = results.MOVED_TO_HOST
        cells[went_there] = results.MOVED_TO_GPU
        cells[went_back & went_there] = results.BOTH_WAYS
        return cells


def choose_addresses(starts: Ints, ends: Ints, ranges: Sequence[HotRange]) -> Ints:
    """Return an address for each row, spread over the sorted ranges from `starts` to `ends`.

    The hot `ranges` that came back get up to half of the rows, however small they are.
    """
    starts, ends = _without_overlaps(starts, ends)
    enlarged = [hot for hot in ranges if hot.round_trips > 1][:_MAX_ENLARGED]
    rows_each = ROWS // 2 // max(len(enlarged), 2)
    # The other rows are spread as if there were no gaps between the ranges.
    offsets = spread(int((ends - starts).sum()), ROWS - rows_each * len(enlarged))
    bytes_before = covered(starts, ends, starts)
    holders = np.searchsorted(bytes_before, offsets, "right") - 1
    parts = [starts[holders] + offsets - bytes_before[holders]]
    parts += (hot.address + spread(hot.size_bytes, rows_each) for hot in enlarged)
    return np.sort(np.concatenate(parts))


def spread(length: int, count: int) -> Ints:
    """Return `count` evenly spaced offsets into `length` bytes."""
    return np.array([length * step // count for step in range(count)], np.int64)


def _without_overlaps(starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    ends = np.maximum.accumulate(ends)
    firsts = np.flatnonzero(np.concatenate([[True], starts[1:] > ends[:-1]]))
    lasts = np.append(firsts[1:], len(ends)) - 1
    return starts[firsts], ends[lasts]
