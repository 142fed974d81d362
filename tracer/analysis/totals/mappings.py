"""Each process's mappings over time, so that an address can be given a name."""

import numpy as np

from tracer import records
from tracer.analysis.totals.tables import Index, Ints, Rows, ints, joined, raw
from tracer.records.table import Table

MAX_MAPPINGS = 500_000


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
