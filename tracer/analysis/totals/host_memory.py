"""What the host's memory management did over time, to set beside each stall.

Each reading is a row: its start, its end, and how much each of the `SIGNS` rose. Running sums of
the rows give the rise over any interval with two binary searches.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer import records
from tracer.analysis.totals.tables import HUGE, Ints, Mask
from tracer.records import arrays
from tracer.records.counts import Counts
from tracer.records.table import Table

Matrix = NDArray[np.int64]

MAX_READINGS = 100_000  # of all hosts; past that, neighbours are joined
MAX_COUNTERS = 256
MAX_RISE = 2**48  # a counter that claims more in one reading is not believed
# A counter may rise a moment before the eviction that it leads to.
LEAD_NS = 20_000_000
# Readings that reach this far beyond an interval say nothing about what happened in it.
MAX_OVERHANG_NS = 30 * 10**9

# The counters that are kept over time, because they could explain a stall.
# The two that end in _ are sums over kswapd, direct reclaim, zones and so on.
SIGNS = (
    "compact_stall",
    "compact_isolated",
    "pgmigrate_success",
    "thp_collapse_alloc",
    "allocstall_",
    "pgsteal_",
    "pswpout",
    "pswpin",
    "zswpout",
    "numa_pte_updates",
    "numa_pages_migrated",
    "pressure_some_ns",
)
NAMES = tuple(name.rstrip("_") for name in SIGNS)
_COLUMNS = {name: column for column, name in enumerate(SIGNS)}
_PRESSURE = "pressure_some_ns"
_START, _END, _FIRST_RISE = 0, 1, 2  # the columns of a row
_WIDTH = _FIRST_RISE + len(SIGNS)
_PIECE_ROWS = 2**14  # so few that a sum of believable rises fits 64 bits


def _column(name: str) -> int | None:
    if name in ("pgsteal_anon", "pgsteal_file"):  # the same pages as the other pgsteal counters
        return None
    return _COLUMNS.get(name, _COLUMNS.get(name.partition("_")[0] + "_"))


class _Sums(NamedTuple):
    """Readings in the order of their ends. Row n of `sums` adds up the first n."""

    starts: Ints
    ends: Ints
    sums: Matrix


class Memory:
    """The readings of one host. `totals` has how much every counter rose in all."""

    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self._parts: list[Matrix] = []
        self._count = 0
        self._sums: _Sums | None = None

    def __len__(self) -> int:
        return self._count

    def add(self, readings: Iterable[records.HostActivity]) -> None:
        self.add_table(Table.of(records.HostActivity, list(readings)))

    def add_table(self, table: Table) -> None:
        """Take a table of `HostActivity`."""
        for start in range(0, table.length, _PIECE_ROWS):
            self._add_piece(table.slice(start, min(start + _PIECE_ROWS, table.length)))

    def _add_piece(self, table: Table) -> None:
        rows = np.zeros((table.length, _WIDTH), np.int64)
        column: object = table.column("vmstat")
        counts = column if isinstance(column, Counts) else Counts.of(table.values("vmstat"))
        places = np.repeat(np.arange(table.length), counts.lengths)
        codes, rises = np.asarray(counts.codes), np.asarray(counts.values)
        for code, name in enumerate(counts.names[: 2 * MAX_COUNTERS]):
            items = np.flatnonzero(codes == code)
            self._add_counter(rows, name, places[items], rises[items])
        self._add_counter(rows, _PRESSURE, np.arange(table.length), arrays.raw(table, _PRESSURE))
        rows[:, _END] = arrays.raw(table, "time_ns").clip(0, HUGE)
        rows[:, _START] = (rows[:, _END] - arrays.raw(table, "interval_ns").clip(0)).clip(0)
        self._parts.append(rows[~arrays.missing(table, "time_ns")])
        self._count += len(self._parts[-1])
        self._sums = None

    def _add_counter(self, rows: Matrix, name: str, places: Ints, rises: Ints) -> None:
        rises = np.where((rises > 0) & (rises < MAX_RISE), rises, 0)
        total = int(rises.sum())
        if total and (name in self.totals or len(self.totals) < MAX_COUNTERS):
            self.totals[name] += total
        column = _column(name)
        if column is not None:
            earlier = rows[places, _FIRST_RISE + column]
            rows[places, _FIRST_RISE + column] = np.minimum(earlier + rises, MAX_RISE)

    def matrix(self) -> Matrix:
        """Return a row for each reading, in the order of their ends."""
        rows = np.concatenate([np.zeros((0, _WIDTH), np.int64), *self._parts])
        if (np.diff(rows[:, _END]) < 0).any():
            rows = rows[rows[:, _END].argsort(kind="stable")]
        return rows

    def halve(self) -> None:
        """Join each reading with its neighbour, to make room."""
        rows = self.matrix()
        if len(rows) < 2:
            return
        halved, seconds = rows[::2].copy(), rows[1::2]
        halved[: len(seconds), _FIRST_RISE:] += seconds[:, _FIRST_RISE:]
        halved[: len(seconds), _END] = seconds[:, _END]
        self._parts, self._count, self._sums = [halved], len(halved), None

    def during(self, starts: Ints, ends: Ints) -> tuple[Mask, Matrix]:
        """Return for each interval whether any reading covers it, and each sign's rise in those."""
        firsts, stops, sums = self._covering(starts, ends)
        return stops > firsts, sums[stops] - sums[firsts]

    def rises(self, starts: Ints, ends: Ints) -> dict[str, int] | None:
        """Return what rose in sorted intervals, counting each reading once. None if unread."""
        firsts, stops, sums = self._covering(starts, ends)
        if not (stops > firsts).any():
            return None
        firsts[1:] = np.maximum(firsts[1:], stops[:-1])
        total = (sums[np.maximum(stops, firsts)] - sums[firsts]).sum(axis=0).tolist()
        return {name: rise for name, rise in zip(NAMES, total, strict=True) if rise}

    def _covering(self, starts: Ints, ends: Ints) -> tuple[Ints, Ints, Matrix]:
        """Return each interval's first reading, the one after its last, and the running sums."""
        if self._sums is None:
            rows = self.matrix()
            none = np.zeros((1, len(SIGNS)), np.int64)
            sums = np.vstack([none, rows[:, _FIRST_RISE:].cumsum(axis=0)])
            self._sums = _Sums(np.maximum.accumulate(rows[:, _START]), rows[:, _END].copy(), sums)
        firsts = np.searchsorted(self._sums.ends, starts - LEAD_NS, "right")
        stops = np.maximum(np.searchsorted(self._sums.starts, ends, "right"), firsts)
        if len(self._sums.ends):
            last = len(self._sums.ends) - 1
            spans = self._sums.ends[(stops - 1).clip(0)] - self._sums.starts[firsts.clip(0, last)]
            stops = np.where(spans > ends - starts + MAX_OVERHANG_NS, firsts, stops)
        return firsts, stops, self._sums.sums
