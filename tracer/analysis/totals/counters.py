"""The rise of each perf counter, from its first and last reading in each trace."""

import math
from typing import TYPE_CHECKING, NamedTuple

import attrs

from tracer import records
from tracer.analysis.processes import Machine
from tracer.analysis.report.results import CounterTotal
from tracer.analysis.totals.fold import Chunk, Fields, Fold, Handlers
from tracer.analysis.totals.tables import too_many
from tracer.analysis.totals.traces import HeldTrace

if TYPE_CHECKING:
    from tracer.analysis.findings.facts import Facts
    from tracer.analysis.totals.state import State

MAX_COUNTERS = 10_000  # of one host


class _Readings(NamedTuple):
    first: records.Counter
    last: records.Counter


class PerfCounters(Fold):
    """The fold of `Counter` records."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        self._readings: dict[Machine, dict[str, dict[HeldTrace, _Readings]]] = {}

    def handlers(self) -> Handlers:
        return {records.Counter: self._add}

    def host_fields(self, machine: Machine, facts: "Facts") -> Fields:
        counters = self._readings.get(machine, {})
        return {"counters": tuple(_total(name, traces) for name, traces in counters.items())}

    def _add(self, chunk: Chunk) -> None:
        counters = self._readings.setdefault(chunk.machine, {})
        for reading in chunk.table.records():
            traces = counters.setdefault(reading.name, {})
            if len(counters) > MAX_COUNTERS:
                raise too_many(MAX_COUNTERS, "counters")
            if reading.value is not None:
                known = traces.get(chunk.trace)
                traces[chunk.trace] = _Readings(known.first if known else reading, reading)


def _total(name: str, traces: dict[HeldTrace, _Readings]) -> CounterTotal:
    rises = [_rise(trace, traces[trace]) for trace in _without_repeats(list(traces))]
    known = [rise.estimate for rise in rises if rise.estimate is not None]
    enabled_ns = sum(rise.enabled_ns or 0 for rise in rises)
    running_ns = sum(rise.running_ns or 0 for rise in rises)
    return CounterTotal(
        name=name,
        total=sum(known) if known and math.isfinite(sum(known)) else None,
        unit=rises[0].unit if rises else None,
        running_share=min(running_ns / enabled_ns, 1.0) if enabled_ns > 0 else None,
    )


def _without_repeats(traces: list[HeldTrace]) -> list[HeldTrace]:
    """Of traces that counted the same target at the same time, keep the longest."""
    kept: dict[tuple[str | None, int | None], list[HeldTrace]] = {}
    for trace in sorted(traces, key=lambda trace: (trace.start_ns or 0) - trace.end_ns):
        rivals = kept.setdefault((trace.header.target, trace.header.pid), [])
        if not any(trace.overlaps(rival) for rival in rivals):
            rivals.append(trace)
    return [trace for rivals in kept.values() for trace in rivals]


def _rise(trace: HeldTrace, readings: _Readings) -> records.Counter:
    """Return the last reading, without what was counted before the time that we hold."""
    first, last = readings
    if first.delta is not None:
        before = (first.value or 0) - first.delta
    elif trace.narrowed:
        before = first.value or 0
    else:
        before = 0
    return attrs.evolve(last, value=max((last.value or 0) - before, 0))
