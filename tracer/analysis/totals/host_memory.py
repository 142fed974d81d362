"""What the host's memory management did over time, to set beside each stall."""

from array import array
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tracer import records
from tracer.analysis.totals.tables import HUGE, Ints, Mask

MAX_READINGS = 100_000  # of all hosts; past that, neighbours are joined
MAX_COUNTERS = 256
# A counter may rise a moment before the eviction that it leads to.
LEAD_NS = 20_000_000

# The counters that are kept over time, and the least rise that could explain a stall.
# The two that end in _ are sums over kswapd, direct reclaim, zones and so on.
SIGNS = {
    "compact_stall": 1,
    "compact_isolated": 32,
    "pgmigrate_success": 32,
    "thp_collapse_alloc": 1,
    "allocstall_": 1,
    "pgsteal_": 32,
    "pswpout": 16,
    "pswpin": 16,
    "zswpout": 16,
    "numa_pte_updates": 1,
    "numa_pages_migrated": HUGE,
    "pressure_some_ns": HUGE,
}
NAMES = tuple(name.rstrip("_") for name in SIGNS)
_COLUMNS = {name: column for column, name in enumerate(SIGNS)}
_LEAST = np.array(list(SIGNS.values()))
_NUMA = _COLUMNS["numa_pte_updates"]
_WIDTH = 2 + len(SIGNS)


def _column(name: str) -> int | None:
    if name in ("pgsteal_anon", "pgsteal_file"):  # the same pages as the other pgsteal counters
        return None
    return _COLUMNS.get(name, _COLUMNS.get(name.partition("_")[0] + "_"))


class Memory:
    """One host's readings."""

    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self._rows = array("q")  # start, end, and a rise for each sign
        self._sorted: tuple[Ints, Ints, NDArray[np.int64]] | None = None

    def __len__(self) -> int:
        return len(self._rows) // _WIDTH

    def add(self, readings: Iterable[records.HostActivity]) -> None:
        self._sorted = None
        for reading in readings:
            rises = [0] * len(SIGNS)
            pressure = ("pressure_some_ns", reading.pressure_some_ns)
            for name, rise in (*reading.vmstat.items(), pressure):
                if not isinstance(rise, int) or not 0 < rise < 2**48:
                    continue
                if name in self.totals or len(self.totals) < MAX_COUNTERS:
                    self.totals[name] += rise
                if (column := _column(name)) is not None:
                    rises[column] = min(rises[column] + rise, 2**48)
            if reading.time_ns is not None:
                end = min(max(reading.time_ns, 0), HUGE)
                self._rows.extend([max(end - max(reading.interval_ns, 0), 0), end, *rises])

    def matrix(self) -> NDArray[np.int64]:
        rows = np.array(self._rows, np.int64).reshape(-1, _WIDTH)
        return rows[rows[:, 1].argsort(kind="stable")]

    def halve(self) -> None:
        rows = self.matrix()
        if len(rows) > 1:
            pairs = np.arange(0, len(rows), 2)
            halved = np.add.reduceat(rows, pairs)
            halved[:, 0], halved[:, 1] = rows[pairs, 0], np.maximum.reduceat(rows[:, 1], pairs)
            self._rows, self._sorted = array("q", halved.tobytes()), None

    def during(self, starts: Ints, ends: Ints) -> tuple[Mask, NDArray[np.int64]]:
        """For each interval, whether any reading covers it, and each sign's rise in those."""
        firsts, lasts, sums = self._readings(starts, ends)
        return lasts > firsts, sums[lasts] - sums[firsts]

    def rises(self, starts: Ints, ends: Ints) -> dict[str, int] | None:
        """What rose in sorted intervals, counting each reading once. None if there was none."""
        if not self._rows:
            return None
        firsts, lasts, sums = self._readings(starts, ends)
        if not (lasts > firsts).any():
            return None
        firsts[1:] = np.maximum(firsts[1:], lasts[:-1])
        total = (sums[np.maximum(lasts, firsts)] - sums[firsts]).sum(axis=0).tolist()
        return {name: rise for name, rise in zip(NAMES, total, strict=True) if rise}

    def _readings(self, starts: Ints, ends: Ints) -> tuple[Ints, Ints, NDArray[np.int64]]:
        if self._sorted is None:
            rows = self.matrix()
            sums = np.vstack([np.zeros((1, len(SIGNS)), np.int64), rows[:, 2:].cumsum(axis=0)])
            self._sorted = np.maximum.accumulate(rows[:, 0]), rows[:, 1].copy(), sums
        begun, ended, sums = self._sorted
        firsts = np.searchsorted(ended, starts - LEAD_NS, "right")
        return firsts, np.maximum(np.searchsorted(begun, ends, "right"), firsts), sums


def moved_pages(rises: NDArray[np.int64]) -> Mask:
    """Whether the host compacted, migrated, reclaimed or swapped enough to matter."""
    return np.asarray((rises >= _LEAST)[:, :_NUMA].any(axis=1))


def balanced_numa(rises: NDArray[np.int64]) -> Mask:
    balanced: Mask = rises[:, _NUMA] > 0
    return balanced
