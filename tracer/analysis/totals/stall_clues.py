"""What came with the stalls, and hints at their cause where no probe saw it."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tracer import records
from tracer.analysis.processes import Life
from tracer.analysis.totals.fold import Chunk, Fold, Handlers
from tracer.analysis.totals.tables import Index, Ints, Rows, ints, joined, pick
from tracer.records.arrays import equals

if TYPE_CHECKING:
    from tracer.analysis.findings.facts import Facts
    from tracer.analysis.totals.state import State

MAX_UNMAPS = 200_000  # past that, an even sample of them is kept


class Unmaps(NamedTuple):
    """The times and addresses at which a process unmapped memory that a GPU had."""

    times: Ints
    addresses: Ints


class StallClues(Fold):
    """Keeps each process's unmaps, to set them against its stalls by time."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        self._parts: list[Rows] = []  # process, time, address
        self._length = 0
        self._stride = 1
        self._unmaps = Index(joined([], 3))

    def handlers(self) -> Handlers:
        return {records.Unmap: self._add_unmaps}

    def prepare(self, facts: "Facts") -> None:
        self._unmaps = Index.sorting(joined(self._parts, 3))

    def unmaps(self, life: Life) -> Unmaps:
        """Return a process's unmaps, or a sample of them, in time order."""
        return Unmaps(*self._unmaps[life.index])

    def _add_unmaps(self, chunk: Chunk) -> None:
        rows = np.flatnonzero(equals(chunk.table, "trigger", "unmap_from_cpu"))[:: self._stride]
        if not len(rows):
            return
        columns = [chunk.owners, ints(chunk.table, "time_ns"), ints(chunk.table, "address")]
        self._parts.append(pick(columns, rows))
        self._length += len(rows)
        while self._length > MAX_UNMAPS:
            self._parts = [[column[::2].copy() for column in joined(self._parts, 3)]]
            self._length = len(self._parts[0][0])
            self._stride *= 2
