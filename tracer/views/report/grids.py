"""The numbers behind the page's pictures: spooled events, counted into fixed grids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.report.results import HotRange
from tracer.analysis.totals.paging import TO_GPU, TO_HOST
from tracer.analysis.totals.tables import Ints, covered
from tracer.views.report.spool import FAULT, KERNEL

BINS = 300
COLUMNS = 450
ROWS = 100
# What a cell of an address picture shows.
NOTHING, ON_HOST, ON_GPU, MOVED_TO_HOST, MOVED_TO_GPU, BOTH_WAYS, FAULTED = range(7)


class Axis:
    """A stretch of time in `count` steps. Times outside it get -1 or `count`."""

    def __init__(self, start_ns: int, end_ns: int, count: int) -> None:
        self.start_ns, self.length_ns, self.count = start_ns, max(end_ns - start_ns, 1), count

    def place(self, times: Any) -> Any:
        return (times - self.start_ns) / self.length_ns

    def steps(self, times: Ints) -> Ints:
        steps: Ints = np.floor(self.place(times) * self.count).clip(-1, self.count).astype(np.int64)
        steps[times == self.start_ns + self.length_ns] = self.count - 1
        return steps

    def edges(self) -> Ints:
        return self.start_ns + np.linspace(0, self.length_ns, self.count + 1).astype(np.int64)


class Rates:
    """One host's bytes to the host, bytes to a GPU, faults and kernel time, in each bin."""

    def __init__(self, start_ns: int, end_ns: int, lives: Sequence[int]) -> None:
        self.axis = Axis(start_ns, end_ns, BINS)
        self.totals = np.zeros((4, BINS))
        self._lives = np.array(lives, np.int64)

    def add(self, rows: NDArray[Any]) -> None:
        rows = rows[np.isin(rows["life"], self._lives)]
        kinds, steps = (
            rows["kind"].astype(np.int64),
            self.axis.steps(rows["time"]).clip(0, BINS - 1),
        )
        weights = np.where(kinds == FAULT, 1, rows["size"]) * (kinds != KERNEL)
        self.totals += np.bincount(kinds * BINS + steps, weights, 4 * BINS).reshape(4, BINS)
        kernels = rows[kinds == KERNEL]
        # The time that kernels ran before an edge: how long ago each began, less since it ended.
        edges = (self.axis.edges() - self.axis.start_ns).astype(np.float64)
        for sign, times in (1, kernels["time"]), (-1, kernels["time"] + kernels["size"]):
            moments = np.sort(times - self.axis.start_ns).astype(np.float64)
            counts = np.searchsorted(moments, edges)
            ago = counts * edges - np.concatenate([[0], moments.cumsum()])[counts]
            self.totals[KERNEL] += sign * np.diff(ago)


class Residence:
    """Where each of some addresses of one process was, over time."""

    def __init__(
        self, life: int, addresses: Ints, start_ns: int, end_ns: int, *, faults: bool
    ) -> None:
        self.axis, self.addresses = Axis(start_ns, end_ns, COLUMNS), addresses
        self._life, self._faults = life, faults
        # For each direction, row and column: how many, and the sum of their times, as steps from
        # the row before. The first and last column stand for all earlier and later times.
        self._shape = 2, len(addresses) + 1, COLUMNS + 2
        self._counts, self._times = np.zeros(self._shape), np.zeros(self._shape)

    def add(self, rows: NDArray[Any]) -> None:
        rows = rows[
            (rows["life"] == self._life)
            & ((rows["kind"] == FAULT) if self._faults else (rows["kind"] <= TO_GPU))
        ]
        if self._faults:
            lows = (np.searchsorted(self.addresses, rows["address"], "right") - 1).clip(0)
            highs = lows + 1
        else:
            lows = np.searchsorted(self.addresses, rows["address"])
            highs = np.searchsorted(self.addresses, rows["address"] + rows["size"])
        ways, columns = rows["kind"].astype(np.int64) & 1, self.axis.steps(rows["time"]) + 1
        for sign, edge in (1, lows), (-1, highs):
            cells = np.ravel_multi_index((ways, edge, columns), self._shape)
            for grid, weights in (self._counts, None), (self._times, self.axis.place(rows["time"])):
                grid += sign * np.bincount(cells, weights, grid.size).reshape(self._shape)

    def cells(self) -> NDArray[Any]:
        counts, times = (grid.cumsum(axis=1)[:, :-1] for grid in (self._counts, self._times))
        back, there = counts[TO_HOST] > 0, counts[TO_GPU] > 0
        if self._faults:
            return np.where(back, FAULTED, NOTHING)[:, 1:-1]
        # Directions alternate, so the last was the commoner one or, in a tie, the later one.
        lead = counts[TO_GPU] - counts[TO_HOST]
        ends_on_gpu = (lead > 0) | ((lead == 0) & (times[TO_GPU] > times[TO_HOST]))
        left = np.where(back | there, np.where(ends_on_gpu, ON_GPU, ON_HOST), NOTHING)
        latest = np.maximum.accumulate(np.where(left, np.arange(COLUMNS + 2), 0), axis=1)
        cells = np.take_along_axis(left, latest, axis=1)
        cells[back], cells[there], cells[back & there] = MOVED_TO_HOST, MOVED_TO_GPU, BOTH_WAYS
        return cells[:, 1:-1]


def choose_addresses(starts: Ints, ends: Ints, hot: Sequence[HotRange]) -> Ints:
    """One for each row. Ranges that came back get up to half, however small they are."""
    ends = np.maximum.accumulate(ends)
    begins = np.flatnonzero(np.concatenate([[True], starts[1:] > ends[:-1]]))
    starts, ends = starts[begins], ends[np.append(begins[1:], len(ends)) - 1]
    hot = [found for found in hot if found.round_trips > 1][:8]
    each = ROWS // 2 // max(len(hot), 2)
    offsets = _spread(int((ends - starts).sum()), ROWS - each * len(hot))
    before = covered(starts, ends, starts)
    holders = np.searchsorted(before, offsets, "right") - 1
    parts = [starts[holders] + offsets - before[holders]]
    parts += (found.address + _spread(found.size_bytes, each) for found in hot)
    return np.sort(np.concatenate(parts))


def _spread(length: int, count: int) -> Ints:
    return np.array([length * step // count for step in range(count)], np.int64)
