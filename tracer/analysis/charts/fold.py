"""Chooses what the page's charts show, once the totals say which processes matter."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tracer import records
from tracer.analysis.charts import addresses, rates
from tracer.analysis.charts.bands import Bands
from tracer.analysis.charts.results import (
    AddressChart,
    Charts,
    HostChart,
    ProcessChart,
    StallBar,
    Stretch,
)
from tracer.analysis.charts.spool import Rows, Spool
from tracer.analysis.findings.facts import Facts, ProcessFacts
from tracer.analysis.findings.paging_rules import bounces
from tracer.analysis.processes import Machine
from tracer.analysis.report.results import HotRange
from tracer.analysis.totals.causes import StallCauses
from tracer.analysis.totals.fold import Fields, Fold, Handlers
from tracer.analysis.totals.paging import Paging
from tracer.analysis.totals.stalls import Episodes

if TYPE_CHECKING:
    from tracer.analysis.totals.state import State

MAX_HOSTS = 8
MAX_PROCESSES = 16  # of each host
MAX_ADDRESS_CHARTS = 4
MAX_BARS = 20_000  # stalls that are drawn one by one on the whole page, and as many marks of a name
MAX_BARS_IN_ROW = 2000
# The steps of a rate. So a second in an hour has a step of its own, for up to two hosts.
MAX_STEPS, MIN_STEPS = 3600, 900
_CLOSE_UP_TRIPS = 12
_CLOSE_UP_ROWS = 16
_TRIPS_THAT_CAN_BE_SEEN = 120  # across the whole width of a chart


class ChartFold(Fold):
    """Keeps the events that the charts need, and gives the report its `charts`."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        self._spool = Spool()
        self._bands = Bands()

    def handlers(self) -> Handlers:
        return {
            records.PageFault: lambda chunk: self._spool.add_faults(chunk.faults),
            records.Migration: lambda chunk: self._spool.add_moves(chunk.moves),
            records.Kernel: lambda chunk: self._spool.add_kernels(chunk.table, chunk.owners),
            records.Mark: lambda chunk: self._bands.add(chunk.table, chunk.owners),
        }

    def report_fields(self, facts: Facts) -> Fields:
        return {"charts": _Builder(facts, self._spool, self._bands).charts()}


class _Builder:
    """Builds the charts of one report, reading the spool only once."""

    def __init__(self, facts: Facts, spool: Spool, bands: Bands) -> None:
        self._facts, self._spool, self._bands = facts, spool, bands
        self._machines = _worst_machines(facts)
        self._most_steps = max(2 * MAX_STEPS // max(len(self._machines), 2), MIN_STEPS)
        self._cases: dict[Machine, list[ProcessFacts]] = {m: [] for m in self._machines}
        for case in facts.processes:
            if case.life.machine in self._cases:
                self._cases[case.life.machine].append(case)

    def charts(self) -> Charts:
        counters = {
            machine: rates.Rates(self._steps(machine), [case.life.index for case in cases])
            for machine, cases in self._cases.items()
        }
        paged = [case for case in self._facts.processes if case.ranges]
        paged.sort(key=lambda case: -case.ranges[0].round_trips)
        on_axis = [case for case in paged if case.life.machine in self._cases]
        maps = [
            _AddressMaps(case, self._extent(case.life.machine))
            for case in on_axis[:MAX_ADDRESS_CHARTS]
        ]
        for rows in self._spool:
            for counter in counters.values():
                counter.add(rows)
            for address_maps in maps:
                address_maps.add(rows)
        return Charts(
            hosts=[self._host(machine, counter) for machine, counter in counters.items()],
            hosts_left_out=len(self._facts.hosts) - len(counters),
            addresses=[address_maps.result() for address_maps in maps],
            addresses_left_out=len(paged) - len(maps),
        )

    def _traced(self, machine: Machine) -> list[Stretch]:
        starts, ends = self._facts.windows[machine]
        return list(map(Stretch, starts.tolist(), ends.tolist()))

    def _extent(self, machine: Machine) -> Stretch:
        traced = self._traced(machine) or [Stretch(0, 0)]
        return Stretch(traced[0].start_ns, traced[-1].end_ns)

    def _steps(self, machine: Machine) -> rates.Steps:
        return rates.Steps(self._extent(machine), self._most_steps)

    def _host(self, machine: Machine, counter: rates.Rates) -> HostChart:
        drawn = [
            case
            for case in self._cases[machine]
            if case.process.longest_stalls or case.life.index in self._bands
        ]
        shown = drawn[:MAX_PROCESSES]
        rows_on_page = max(len(shown), 1) * len(self._machines)
        most_bars = min(MAX_BARS // rows_on_page, MAX_BARS_IN_ROW)
        steps = self._steps(machine)
        memory = self._facts.state.hosts[machine].memory
        of_host = rates.host_series(self._extent(machine), self._most_steps, memory)
        return HostChart(
            host=self._facts.hosts[machine],
            traced=self._traced(machine),
            processes=[self._process(case, steps, most_bars) for case in shown],
            processes_left_out=len(drawn) - len(shown),
            series=[*counter.series(), *of_host],
        )

    def _process(self, case: ProcessFacts, steps: rates.Steps, most_bars: int) -> ProcessChart:
        episodes = self._facts.all_episodes(case.life)
        starts, ends = episodes.starts, episodes.ends
        has_too_many = len(starts) > most_bars
        return ProcessChart(
            process=case.process,
            stalls=list(_longest_stalls(case, episodes, most_bars)),
            time_stalled=rates.time_stalled(steps, starts, ends) if has_too_many else None,
            marks=self._bands.rows(case.life.index, starts, ends, most_bars),
        )


def _worst_machines(facts: Facts) -> list[Machine]:
    """Return the hosts whose GPUs failed, then those with the worst processes, then any."""
    failed = (machine for machine, host in facts.hosts.items() if host.resets or host.vm_faults)
    with_processes = (case.life.machine for case in facts.processes)
    return list(dict.fromkeys([*failed, *with_processes, *facts.hosts]))[:MAX_HOSTS]


def _longest_stalls(case: ProcessFacts, episodes: Episodes, most: int) -> Iterator[StallBar]:
    causes = case.facts.fold(StallCauses)
    longest = np.argsort(episodes.starts - episodes.ends, kind="stable")[:most]
    for row in np.sort(longest).tolist():
        yield StallBar(
            start_ns=int(episodes.starts[row]),
            end_ns=int(episodes.ends[row]),
            triggers=case.stalls.triggers(int(episodes.flags[row])),
            retries=int(episodes.retries[row]),
            cause=causes.cause_of(case.life, int(episodes.starts[row])),
        )


class _AddressMaps:
    """One process's memory, and a close-up if its ping-pong is too fast to be seen in that."""

    def __init__(self, case: ProcessFacts, traced: Stretch) -> None:
        self._case = case
        ranges, index = case.ranges, case.life.index
        starts, ends = case.facts.places.search.extents(index)
        self._shows_faults = len(starts) == 0
        if self._shows_faults:
            edges = sorted((hot.address, hot.address + hot.size_bytes) for hot in ranges)
            starts, ends = np.array(edges, np.int64).T
        rows = addresses.choose_addresses(starts, ends, ranges)
        when = _busy_time(case, traced)
        self._overview = addresses.Residence(index, rows, when, faults=self._shows_faults)
        self._bouncing = next(filter(bounces, ranges), None)
        self._close_up = self._bouncing and _close_up(index, self._bouncing, traced)

    def add(self, rows: Rows) -> None:
        self._overview.add(rows)
        if self._close_up:
            self._close_up.add(rows)

    def result(self) -> AddressChart:
        return AddressChart(
            process=self._case.process,
            host=self._case.host,
            ranges=self._case.ranges,
            shows_faults=self._shows_faults,
            overview=self._overview.result(),
            close_up=self._close_up.result() if self._close_up else None,
            close_up_range=self._bouncing,
        )


def _busy_time(case: ProcessFacts, traced: Stretch) -> Stretch:
    """Return when a process migrated or faulted, with a margin. The grid spans only this."""
    times = case.facts.fold(Paging).migration_times(case.life)
    times += (time_ns for hot in case.ranges for time_ns in (hot.first_ns, hot.last_ns))
    first_ns, last_ns = min(times), max(times)
    margin_ns = (last_ns - first_ns) // 50 + 1
    return Stretch(max(first_ns - margin_ns, traced.start_ns), last_ns + margin_ns)


def _close_up(process: int, hot: HotRange, traced: Stretch) -> addresses.Residence | None:
    period_ns = (hot.last_ns - hot.first_ns) // hot.round_trips
    if period_ns * _TRIPS_THAT_CAN_BE_SEEN >= traced.end_ns - traced.start_ns:
        return None
    rows = hot.address + addresses.spread(hot.size_bytes, _CLOSE_UP_ROWS)
    when = Stretch(hot.first_ns, hot.first_ns + period_ns * min(_CLOSE_UP_TRIPS, hot.round_trips))
    return addresses.Residence(process, rows, when, faults=False)
