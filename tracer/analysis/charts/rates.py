"""Counts events into equal steps of time."""

from collections.abc import Sequence

import numpy as np

from tracer.analysis.charts.results import Series, Stretch, round_step
from tracer.analysis.charts.spool import FAULT, KERNEL, Rows
from tracer.analysis.totals import host_memory
from tracer.analysis.totals.spans import TO_GPU, TO_HOST
from tracer.analysis.totals.tables import Ints, covered

_SERIES_OF_KINDS = {KERNEL: "kernel_ns", FAULT: "faults", TO_GPU: "to_gpu", TO_HOST: "to_host"}
_HOST_COUNTERS = ("pgmigrate_success", "pgsteal", "numa_pte_updates")
# A reading of the host's counters is a row: its start, its end, and then the rises.
_FIRST_RISE = 2


class Steps:
    """A stretch of time, cut into at most `most` steps of a round length."""

    def __init__(self, when: Stretch, most: int) -> None:
        length_ns = max(when.end_ns - when.start_ns, 1)
        self.start_ns = when.start_ns
        self.step_ns = round_step(length_ns, most)
        self.count = -(-length_ns // self.step_ns)

    def edges(self) -> Ints:
        return self.start_ns + self.step_ns * np.arange(self.count + 1, dtype=np.int64)

    def of(self, times: Ints) -> Ints:
        """Return the step of each time. Those outside count as the first or the last."""
        return ((times - self.start_ns) // self.step_ns).clip(0, self.count - 1)

    def series(self, name: str, values: Rows) -> Series:
        return Series(
            name=name, start_ns=self.start_ns, step_ns=self.step_ns, values=values.tolist()
        )


class Rates:
    """The faults, migrated bytes and kernel time of some processes, in each step."""

    def __init__(self, steps: Steps, processes: Sequence[int]) -> None:
        self._steps = steps
        self._processes = np.array(processes, np.int64)
        self._totals = {kind: np.zeros(steps.count) for kind in _SERIES_OF_KINDS}

    def add(self, rows: Rows) -> None:
        rows = rows[np.isin(rows["process"], self._processes)]
        for kind, totals in self._totals.items():
            chosen = rows[rows["kind"] == kind]
            if kind == KERNEL:
                totals += self._time_running(chosen["time"], chosen["time"] + chosen["size"])
            else:
                weights = None if kind == FAULT else chosen["size"]
                totals += np.bincount(self._steps.of(chosen["time"]), weights, len(totals))

    def series(self) -> list[Series]:
        return [
            self._steps.series(name, self._totals[kind]) for kind, name in _SERIES_OF_KINDS.items()
        ]

    def _time_running(self, starts: Ints, ends: Ints) -> Rows:
        """Return how long spans, which may overlap, ran in each step.

        The time that they ran before an edge is how long ago each began, less how long ago each
        ended.
        """
        before_edges = self._time_since(starts) - self._time_since(ends)
        return np.diff(before_edges).round().clip(0)

    def _time_since(self, times: Ints) -> Rows:
        """Return, for each edge, the sum of how long ago all the earlier `times` were."""
        edges = (self._steps.edges() - self._steps.start_ns).astype(np.float64)
        moments = np.sort(times - self._steps.start_ns).astype(np.float64)
        earlier = np.searchsorted(moments, edges)
        sums = np.concatenate([[0], moments.cumsum()])
        since: Rows = earlier * edges - sums[earlier]
        return since


def time_stalled(steps: Steps, starts: Ints, ends: Ints) -> Series:
    """Return how much of some sorted, disjoint stalls lies in each step."""
    return steps.series("stalled_ns", np.diff(covered(starts, ends, steps.edges())))


def host_series(when: Stretch, most: int, memory: host_memory.Memory) -> list[Series]:
    """Return the rises of the host's memory counters, each spread evenly over its reading."""
    if not len(memory):
        return []
    readings = memory.matrix()
    # Steps shorter than a reading would claim to know when in it a counter rose.
    usual_ns = max(int(np.median(readings[:, 1] - readings[:, 0])), 1)
    steps = Steps(when, min(most, (when.end_ns - when.start_ns) // usual_ns + 1))
    moments = np.maximum.accumulate(readings[:, :_FIRST_RISE].ravel())
    found = []
    for name in _HOST_COUNTERS:
        rises = readings[:, _FIRST_RISE + host_memory.NAMES.index(name)]
        at_ends = rises.cumsum()
        at_moments = np.column_stack([at_ends - rises, at_ends]).ravel()
        found.append(steps.series(name, np.diff(np.interp(steps.edges(), moments, at_moments))))
    return found
