"""The job's own work and memory: kernels and calls, hot ranges, and the code behind them."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import attrs

from tracer import records
from tracer.analysis import wording
from tracer.analysis.processes import Life, Machine
from tracer.analysis.report.results import Calls, Finding, HotRange, KernelCalls
from tracer.analysis.totals.activity import Activity
from tracer.analysis.totals.allocations import Allocations
from tracer.analysis.totals.fold import Chunk, Fields, Fold, Handlers
from tracer.analysis.totals.mappings import Mappings
from tracer.analysis.totals.ranges import Ranges
from tracer.analysis.totals.samples import Culprits

if TYPE_CHECKING:
    from tracer.analysis.findings.facts import Facts
    from tracer.analysis.totals.state import State

# The fields of a kernel's totals that are known only if a kind of event was seen.
_NEEDS = {
    records.Stall: ("stalls", "stalled_ns"),
    records.PageFault: ("faults",),
    records.Migration: ("migrations", "migrated_bytes"),
}


class Work(Fold):
    """Feeds the tables that set kernels, addresses and samples against the driver's events."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        self.activity = Activity(state.stalls)
        self.ranges = Ranges(state.fold(Allocations).edges)
        self.mappings = Mappings()
        self.culprits = Culprits()
        self._kernels: dict[int, list[KernelCalls]] = {}
        self._calls: dict[int, list[Calls]] = {}

    def handlers(self) -> Handlers:
        return {
            records.PageFault: self._add_faults,
            records.Migration: self._add_moves,
            records.Kernel: self._add_kernels,
            records.ApiCall: self._add_calls,
            records.DispatchCounters: self._add_counters,
            records.Mapping: self._add_mappings,
            records.TaskName: self._add_task_names,
            records.Sample: self._add_samples,
        }

    def prepare(self, facts: "Facts") -> None:
        self._kernels, self._calls = self.activity.results()

    def listed(self) -> Iterable[int]:
        return {*self._kernels, *self._calls}

    def range_fields(self, life: Life, hot: HotRange, facts: "Facts") -> Fields:
        end = hot.address + hot.size_bytes
        return {"kernels": self.activity.pulling_kernels(life.index, hot.address, end)}

    def host_fields(self, machine: Machine, facts: "Facts") -> Fields:
        return {"samples": facts.places.samples(machine)}

    def process_fields(self, life: Life, facts: "Facts") -> Fields:
        kernels = self._kernels.get(life.index, [])
        if kernels:
            unknown: dict[str, Any] = {}
            for kind, names in _NEEDS.items():
                if not facts.sees(life, kind):
                    unknown |= dict.fromkeys(names)
            kernels = [attrs.evolve(kernel, **unknown) for kernel in kernels]
        return {"kernels": tuple(kernels), "api_calls": tuple(self._calls.get(life.index, ()))}

    def notes(self, facts: "Facts") -> Iterator[Finding]:
        has_all_faults = all(
            facts.places.search.has_all_faults(life, hot.address, hot.size_bytes)
            for life, ranges in facts.ranges.items()
            for hot in ranges
        )
        if self.ranges.thinned or not has_all_faults:
            yield wording.limit_note(wording.RANGES_THINNED)
        if self.mappings.full:
            yield wording.limit_note("Some mappings were left out, so ranges may have no name")
        if self.activity.overran:
            yield wording.limit_note("What overlapped the longest kernels is a lower bound")
        yield from facts.places.notes()

    def _add_faults(self, chunk: Chunk) -> None:
        self.ranges.add_faults(chunk.faults)
        self.activity.add_faults(chunk.faults)

    def _add_moves(self, chunk: Chunk) -> None:
        self.ranges.add_moves(chunk.moves)
        self.activity.add_moves(chunk.moves)
        self.culprits.add_moves(chunk.moves)

    def _add_kernels(self, chunk: Chunk) -> None:
        machine, end_ns = chunk.machine.index, chunk.trace.end_ns
        self.activity.add_kernels(chunk.table, chunk.owners, machine, end_ns)

    def _add_calls(self, chunk: Chunk) -> None:
        self.activity.add_calls(chunk.table, chunk.owners)

    def _add_counters(self, chunk: Chunk) -> None:
        self.activity.add_counters(chunk.table, chunk.owners)

    def _add_mappings(self, chunk: Chunk) -> None:
        self.mappings.add(chunk.table, chunk.owners, chunk.machine.index)

    def _add_task_names(self, chunk: Chunk) -> None:
        self.mappings.keep(chunk.table, chunk.machine.index)

    def _add_samples(self, chunk: Chunk) -> None:
        self.culprits.add_samples(chunk.table, chunk.owners, chunk.machine.index)
