"""What stands behind the events: the host's memory management, and each process's mappings."""

from array import array
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tracer import records
from tracer.analysis.columns import HUGE, Index, Ints, Mask, Rows, ints, joined, raw
from tracer.records.table import Table

MAX_READINGS = 100_000  # of all hosts; past that, neighbours are joined
MAX_MAPPINGS = 500_000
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


class Mappings:
    def __init__(self) -> None:
        self.full = False
        self.of_machine: dict[int, list[Table]] = {}
        self._tables: list[Table] = []
        self._parts: list[Rows] = []  # process, time, start, end, named, table, row
        self._length = 0
        self._index: Index | None = None

    def keep(self, table: Table, machine: int) -> bool:
        """Keep mappings or task names for naming code, if there is room."""
        self.full |= self._length + table.length > MAX_MAPPINGS
        if not self.full:
            self._length += table.length + 16
            self.of_machine.setdefault(machine, []).append(table)
        return not self.full

    def add(self, table: Table, lives: Ints, machine: int) -> None:
        if not self.keep(table, machine):
            return
        starts, rows = ints(table, "address"), np.arange(table.length)
        place = np.full_like(rows, len(self._tables)), rows
        ends = starts + ints(table, "size_bytes")
        named = (raw(table, "path") != np.iinfo(np.uint32).max).astype(np.int64)
        self._parts.append([lives, ints(table, "time_ns"), starts, ends, named, *place])
        self._tables.append(table)
        self._index = None

    def boundaries(self, life: int) -> Ints:
        """The edges of named mappings. Anonymous ones split and join as the process runs."""
        _, starts, ends, named, *_ = self._of(life)
        return np.concatenate([starts[named != 0], ends[named != 0]])

    def holder(self, life: int, address: int, time_ns: int) -> records.Mapping | None:
        """The last one known by then, or else the first: a mapping is read some time after use."""
        times, starts, ends, _, tables, rows = self._of(life)
        found = np.flatnonzero((starts <= address) & (address < ends))
        if not len(found):
            return None
        best = found[max(int(np.searchsorted(times[found], time_ns, "right")) - 1, 0)]
        mapping: records.Mapping = (
            self._tables[tables[best]].slice(rows[best], rows[best] + 1).records()[0]
        )
        return mapping

    def _of(self, life: int) -> Rows:
        self._index = self._index or Index.sorting(joined(self._parts, 7))
        return self._index[life]
