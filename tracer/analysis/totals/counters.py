"""Running totals that others keep: perf's counters, and the driver's own for each process."""

import math
from collections.abc import Iterable

import attrs

from tracer import records
from tracer.analysis.report.results import CounterTotal, DriverTotals
from tracer.analysis.totals.stalls import IS_EXITED, IS_OPEN, Episodes
from tracer.analysis.totals.tables import too_many
from tracer.analysis.totals.traces import Trace

MAX_COUNTERS = 10_000  # of one host
MAX_READINGS = 500_000  # processes times GPUs
_JIFFY_NS = 10_000_000  # at worst


class PerfCounters:
    """One host's. Each name has the first and last reading of each trace."""

    def __init__(self) -> None:
        self._ends: dict[str, dict[Trace, tuple[records.Counter, records.Counter]]] = {}

    def add(self, trace: Trace, readings: Iterable[records.Counter]) -> None:
        for reading in readings:
            ends = self._ends.setdefault(reading.name, {})
            if reading.value is not None:
                ends[trace] = ends.get(trace, (reading,))[0], reading
            if len(self._ends) > MAX_COUNTERS:
                raise too_many(MAX_COUNTERS, "counters")

    def results(self) -> tuple[CounterTotal, ...]:
        return tuple(_total(name, ends) for name, ends in self._ends.items())


def _total(name: str, ends: dict[Trace, tuple[records.Counter, records.Counter]]) -> CounterTotal:
    rises = []
    for trace, (first, last) in ends.items():
        # A window, or a file from the middle of a trace, leaves out what was counted before it.
        own = first.delta if first.delta is not None else 0 if trace.narrowed else first.value
        rises.append(attrs.evolve(last, value=(last.value or 0) - (first.value or 0) + (own or 0)))
    known = [rise.estimate for rise in rises if rise.estimate is not None]
    enabled = sum(rise.enabled_ns or 0 for rise in rises)
    running = sum(rise.running_ns or 0 for rise in rises)
    return CounterTotal(
        name=name,
        total=sum(known) if known and math.isfinite(sum(known)) else None,
        unit=rises[0].unit if rises else None,
        running_share=min(running / enabled, 1.0) if enabled > 0 else None,
    )


_Ends = tuple[records.ProcessCounters, records.ProcessCounters]


class DriverCounters:
    """The first and last reading of each process, in each trace and on each GPU."""

    def __init__(self) -> None:
        self.readings: dict[int, dict[Trace, dict[int, _Ends]]] = {}
        self._length = 0

    def add(self, trace: Trace, life: int, reading: records.ProcessCounters) -> None:
        gpus = self.readings.setdefault(life, {}).setdefault(trace, {})
        if reading.gpu_id not in gpus:
            self._length += 1
            if self._length > MAX_READINGS:
                raise too_many(MAX_READINGS, "pairs of a process and a GPU")
        gpus[reading.gpu_id] = gpus.get(reading.gpu_id, (reading,))[0], reading

    def rises(self, life: int, pid: int, start_ns: int | None) -> list[int | None] | None:
        """Time stalled, faults, and bytes each way. `start_ns` is when the process began."""
        if life not in self.readings:
            return None
        totals: list[int | None] = [None] * 4
        for trace, gpus in self.readings[life].items():
            page_size, from_zero = trace.header.page_size or 4096, trace.saw_birth(pid, start_ns)
            # Every GPU counts the same stall.
            folds = [("evicted_ms", max, 10**6), ("faults", sum, 1)]
            folds += ("pages_in", sum, page_size), ("pages_out", sum, page_size)
            for place, (name, fold, unit) in enumerate(folds):
                pairs = (
                    (getattr(first, name), getattr(last, name)) for first, last in gpus.values()
                )
                rises = [
                    max(last - (0 if from_zero else first), 0)
                    for first, last in pairs
                    if last is not None and (from_zero or first is not None)
                ]
                if rises:
                    totals[place] = (totals[place] or 0) + fold(rises) * unit  # type: ignore[operator]
        return totals

    def compare(
        self, life: int, rises: list[int | None], stalls: Episodes | None, moved: list[int] | None
    ) -> tuple[DriverTotals, bool]:
        """The driver's totals beside our stalls and bytes each way, and whether we missed some.

        It counts faults for which it writes no line, and only the pages that really moved. So
        neither more faults nor fewer bytes are a disagreement.
        """
        stalled_ns, faults, to_gpu, to_host = rises
        traces = self.readings[life]
        missed: list[bool] = []
        excess = False
        if any(trace.narrowed for trace in traces):  # its readings do not fall on the edges
            stalls = moved = None
        if stalls is not None and stalled_ns is not None:
            lengths = stalls.ends - stalls.starts
            slack = _JIFFY_NS * (1 + 2 * math.sqrt(len(lengths))) + stalled_ns / 10
            missed.append(stalled_ns > int(lengths.sum()) + slack)
            # It adds a stall when that ends, so only those between two readings have to be there.
            surely = 0
            for gpus in traces.values():
                first = min(reading.time_ns or 0 for reading, _ in gpus.values())
                last = max(reading.time_ns or 0 for _, reading in gpus.values()) - 5 * _JIFFY_NS
                between = (stalls.ends > first) & (stalls.ends < last)
                surely += int(lengths[between & (stalls.flags & (IS_OPEN | IS_EXITED) == 0)].sum())
            excess = surely > stalled_ns + slack
        for theirs, ours in zip((to_gpu, to_host), moved or (), strict=False):
            if theirs is not None:
                missed.append(theirs > ours)
        totals = DriverTotals(
            stalled_ns=stalled_ns,
            faults=faults,
            bytes_to_gpu=to_gpu,
            bytes_to_host=to_host,
            agrees=not (any(missed) or excess) if missed else None,
        )
        return totals, any(missed)
