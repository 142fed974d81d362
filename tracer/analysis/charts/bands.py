"""Keeps the marks that the timeline will draw as bands: of too many, the longest."""

import heapq
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from tracer.analysis.charts.results import MarkBand, MarkRow
from tracer.analysis.totals.tables import HUGE, Ints, covered, ints
from tracer.records.table import Table

MAX_BANDS_IN_ROW = 2000
MAX_BANDS = 100_000
MAX_ROWS = 4096
MAX_ROWS_OF_PROCESS = 3


class _Kept(NamedTuple):
    """Sorts by duration. `number` settles ties, so that `values` are never compared."""

    duration_ns: int
    number: int
    start_ns: int
    values: dict[str, Any]


class Bands:
    """The longest marks of each process and name."""

    def __init__(self) -> None:
        self._heaps: dict[int, dict[str, list[_Kept]]] = {}
        self._counts: Counter[tuple[int, str]] = Counter()
        self._most = MAX_BANDS_IN_ROW
        self._seen = self._kept = 0

    def __contains__(self, process: int) -> bool:
        return process in self._heaps

    def add(self, table: Table, processes: Ints) -> None:
        starts = ints(table, "time_ns").tolist()
        durations = ints(table, "duration_ns").clip(0).tolist()
        names, values = table.values("name"), table.values("values")
        for row, process in enumerate(processes.tolist()):
            key = process, names[row]
            if key not in self._counts and len(self._counts) >= MAX_ROWS:
                continue
            self._counts[key] += 1
            self._seen += 1
            heap = self._heaps.setdefault(process, {}).setdefault(names[row], [])
            mark = _Kept(durations[row], self._seen, starts[row], values[row])
            if len(heap) < self._most:
                heapq.heappush(heap, mark)
                self._kept += 1
            else:
                heapq.heappushpop(heap, mark)
        while self._kept > MAX_BANDS:
            self._halve()

    def rows(self, process: int, stall_starts: Ints, stall_ends: Ints, most: int) -> list[MarkRow]:
        """Return a row of at most `most` bands for each name that took much of a process's time."""
        heaps = self._heaps.get(process, {})
        names = sorted(heaps, key=lambda name: -sum(mark.duration_ns for mark in heaps[name]))
        return [
            MarkRow(
                name=name,
                count=self._counts[process, name],
                bands=_bands(heapq.nlargest(most, heaps[name]), stall_starts, stall_ends),
            )
            for name in names[:MAX_ROWS_OF_PROCESS]
        ]

    def _halve(self) -> None:
        self._most //= 2
        for heaps in self._heaps.values():
            for heap in heaps.values():
                while len(heap) > self._most:
                    heapq.heappop(heap)
                    self._kept -= 1


def _bands(marks: list[_Kept], stall_starts: Ints, stall_ends: Ints) -> list[MarkBand]:
    marks = sorted(marks, key=lambda mark: mark.start_ns)
    starts = np.array([mark.start_ns for mark in marks], np.int64)
    ends = (starts + [mark.duration_ns for mark in marks]).clip(0, HUGE)
    stalled = covered(stall_starts, stall_ends, ends) - covered(stall_starts, stall_ends, starts)
    return [
        MarkBand(mark.start_ns, end_ns, mark.values, stalled_ns)
        for mark, end_ns, stalled_ns in zip(marks, ends.tolist(), stalled.tolist(), strict=True)
    ]
