"""What came with the stalls, and hints at their cause where no probe saw it."""

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tracer import records
from tracer.analysis.processes import Life, Machine
from tracer.analysis.totals.fold import Chunk, Fold, Handlers
from tracer.analysis.totals.tables import Index, Ints, Rows, ints, joined, pick
from tracer.records.arrays import equals

if TYPE_CHECKING:
    from tracer.analysis.findings.facts import Facts
    from tracer.analysis.totals.state import State

MAX_UNMAPS = 200_000  # past that, an even sample of them is kept
MAX_LINES = 64  # of each host
# The kernel says this of a worker that runs for long, as the driver's do in a slow restore.
_HOGGED = "hogged CPU"
_RESTORE_WORKERS = ("svm_range_restore_work", "amdgpu_amdkfd_restore_userptr_worker")


class Unmaps(NamedTuple):
    """The times and addresses at which a process unmapped memory that a GPU had."""

    times: Ints
    addresses: Ints


class StallClues(Fold):
    """Keeps unmaps, and the kernel's complaints about slow restores."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        self._parts: list[Rows] = []  # process, time, address
        self._length = 0
        self._stride = 1
        self._unmaps = Index(joined([], 3))
        self._lines: dict[Machine, deque[records.KernelLog]] = {}

    def handlers(self) -> Handlers:
        return {records.Unmap: self._add_unmaps, records.KernelLog: self._add_lines}

    def prepare(self, facts: "Facts") -> None:
        self._unmaps = Index.sorting(joined(self._parts, 3))

    def unmaps(self, life: Life) -> Unmaps:
        """Return a process's unmaps, or a sample of them, in time order."""
        return Unmaps(*self._unmaps[life.index])

    def slow_restore_lines(self, machine: Machine) -> list[records.KernelLog]:
        """Return a host's latest lines about a restore that hogged a CPU."""
        return list(self._lines.get(machine, ()))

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

    def _add_lines(self, chunk: Chunk) -> None:
        for row, text in enumerate(chunk.table.values("text")):
            if _HOGGED in (text or "") and any(worker in text for worker in _RESTORE_WORKERS):
                lines = self._lines.setdefault(chunk.machine, deque(maxlen=MAX_LINES))
                lines.extend(chunk.table.slice(row, row + 1).records())
