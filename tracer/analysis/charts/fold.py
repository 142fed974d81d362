"""Chooses what the page's charts show, once the totals say which processes matter."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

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
from tracer.analysis.findings.paging_rules import bounces
from tracer.analysis.processes import Life, Machine
from tracer.analysis.report.assembly import Assembly
from tracer.analysis.report.results import HostReport, HotRange, Incident, ProcessReport, Report
from tracer.analysis.totals.state import State
from tracer.analysis.totals.tables import Ints
from tracer.text import SECOND_NS

MAX_HOSTS = 8
MAX_PROCESSES = 16  # of each host
MAX_ADDRESS_CHARTS = 4
MAX_STALLS = 20_000  # that are drawn one by one, on the whole page
MAX_STALLS_OF_PROCESS = 2000
MAX_INCIDENTS = 1000  # of each host
# The steps of a rate. So a second in an hour has a step of its own, for up to two hosts.
MAX_STEPS, MIN_STEPS = 3600, 900
_CLOSE_UP_TRIPS = 12
_CLOSE_UP_ROWS = 16
_TRIPS_THAT_CAN_BE_SEEN = 120  # across the whole width of a chart
_SAME_BOOT_NS = 30 * SECOND_NS  # how far the wall clock may drift within one boot


class _Member(NamedTuple):
    life: Life
    process: ProcessReport


class ChartFold(Spool):
    """Keeps the events that the charts need, until `finish` is called."""

    def __init__(self) -> None:
        super().__init__()
        self.bands = Bands()

    def finish(self, report: Report, state: State, assembly: Assembly) -> Charts:
        return _Builder(self, self.bands, report, state, assembly).charts()


class _Builder:
    def __init__(
        self, spool: Spool, bands: Bands, report: Report, state: State, assembly: Assembly
    ) -> None:
        self._spool, self._bands = spool, bands
        self._report, self._state, self._assembly = report, state, assembly
        self._members = list(map(_Member, assembly.lives, report.processes))
        self._hosts = dict(zip(assembly.machines, report.hosts, strict=True))

    def charts(self) -> Charts:
        machines = self._worst_machines()
        most_steps = max(2 * MAX_STEPS // max(len(machines), 2), MIN_STEPS)
        counters = {machine: self._rates(machine, most_steps) for machine in machines}
        paged = [member for member in self._members if self._ranges(member)]
        paged.sort(key=lambda member: -self._ranges(member)[0].round_trips)
        on_shown_hosts = [member for member in paged if member.life.machine in counters]
        maps = [self._address_maps(member) for member in on_shown_hosts[:MAX_ADDRESS_CHARTS]]
        for rows in self._spool:
            for counter in counters.values():
                counter.add(rows)
            for address_maps in maps:
                address_maps.add(rows)
        return Charts(
            hosts=[self._host(m, counter, most_steps) for m, counter in counters.items()],
            hosts_left_out=len(self._hosts) - len(machines),
            addresses=[address_maps.result() for address_maps in maps],
            addresses_left_out=len(paged) - len(maps),
        )

    def _worst_machines(self) -> list[Machine]:
        """Return the hosts with incidents, then those with the worst processes, then any."""
        troubled = (machine for machine in self._hosts if self._incidents(machine))
        with_processes = (member.life.machine for member in self._members)
        return list(dict.fromkeys([*troubled, *with_processes, *self._hosts]))[:MAX_HOSTS]

    def _ranges(self, member: _Member) -> list[HotRange]:
        return self._assembly.ranges.get(member.life.index, [])

    def _traced(self, machine: Machine) -> list[Stretch]:
        starts, ends = self._assembly._windows[machine]
        return list(map(Stretch, starts.tolist(), ends.tolist()))

    def _extent(self, machine: Machine) -> Stretch:
        traced = self._traced(machine) or [Stretch(0, 0)]
        return Stretch(traced[0].start_ns, traced[-1].end_ns)

    def _incidents(self, machine: Machine) -> list[Incident]:
        host = self._hosts[machine]
        extent = self._extent(machine)
        return [found for found in self._report.incidents if _happened_in(found, host, extent)]

    def _rates(self, machine: Machine, most_steps: int) -> rates.Rates:
        own = [member.life.index for member in self._members if member.life.machine is machine]
        return rates.Rates(rates.Steps(self._extent(machine), most_steps), own)

    def _host(self, machine: Machine, counter: rates.Rates, most_steps: int) -> HostChart:
        drawn = [
            member
            for member in self._members
            if member.life.machine is machine
            and (member.process.longest_stalls or member.life.index in self._bands)
        ]
        extent = self._extent(machine)
        steps = rates.Steps(extent, most_steps)
        shown = drawn[:MAX_PROCESSES]
        rows_on_page = max(len(shown), 1) * min(len(self._hosts), MAX_HOSTS)
        most_stalls = min(MAX_STALLS // rows_on_page, MAX_STALLS_OF_PROCESS)
        memory = self._state.hosts[machine].memory
        return HostChart(
            host=self._hosts[machine],
            traced=self._traced(machine),
            incidents=self._incidents(machine)[:MAX_INCIDENTS],
            processes=[self._process(member, steps, most_stalls) for member in shown],
            processes_left_out=len(drawn) - len(shown),
            series=[*counter.series(), *rates.host_series(extent, most_steps, memory)],
        )

    def _process(self, member: _Member, steps: rates.Steps, most_stalls: int) -> ProcessChart:
        episodes = self._assembly.episodes(member.life)
        starts, ends = episodes.starts, episodes.ends
        has_too_many = len(starts) > most_stalls
        return ProcessChart(
            process=member.process,
            stalls=list(self._longest_stalls(member, most_stalls)),
            time_stalled=rates.time_stalled(steps, starts, ends) if has_too_many else None,
            marks=self._bands.rows(member.life.index, starts, ends),
        )

    def _longest_stalls(self, member: _Member, most: int) -> Iterator[StallBar]:
        episodes = self._assembly.episodes(member.life)
        longest = np.argsort(episodes.starts - episodes.ends, kind="stable")[:most]
        for row in np.sort(longest).tolist():
            yield StallBar(
                start_ns=int(episodes.starts[row]),
                end_ns=int(episodes.ends[row]),
                triggers=self._state.stalls.triggers(int(episodes.flags[row])),
                retries=int(episodes.retries[row]),
            )

    def _address_maps(self, member: _Member) -> "_AddressMaps":
        first_ns, last_ns = self._assembly.busy(member.life)
        margin_ns = (last_ns - first_ns) // 50 + 1
        traced = self._extent(member.life.machine)
        when = Stretch(max(first_ns - margin_ns, traced.start_ns), last_ns + margin_ns)
        return _AddressMaps(
            member,
            self._hosts[member.life.machine],
            self._ranges(member),
            self._assembly.extents(member.life),
            when,
            traced,
        )


def _happened_in(incident: Incident, host: HostReport, extent: Stretch) -> bool:
    """Return whether an incident belongs to this boot of a host, and has a place on its chart."""
    if incident.host != host.host or incident.time_ns is None:
        return False
    if incident.unix_ns is not None and host.start_unix_ns is not None:
        boot_unix_ns = host.start_unix_ns - (host.start_ns or 0)
        if abs(incident.unix_ns - incident.time_ns - boot_unix_ns) > _SAME_BOOT_NS:
            return False
    return extent.start_ns <= incident.time_ns <= extent.end_ns


class _AddressMaps:
    """One process's memory, and a close-up if its ping-pong is too fast to be seen in that."""

    def __init__(
        self,
        member: _Member,
        host: HostReport,
        ranges: list[HotRange],
        migrated: tuple[Ints, Ints],
        when: Stretch,
        traced: Stretch,
    ) -> None:
        self._member, self._host, self._ranges = member, host, ranges
        starts, ends = migrated
        self._shows_faults = len(starts) == 0
        if self._shows_faults:
            edges = sorted((hot.address, hot.address + hot.size_bytes) for hot in ranges)
            starts, ends = np.array(edges, np.int64).T
        rows = addresses.choose_addresses(starts, ends, ranges)
        index = member.life.index
        self._overview = addresses.Residence(index, rows, when, faults=self._shows_faults)
        self._bouncing = next(filter(bounces, ranges), None)
        self._close_up = self._bouncing and _close_up(index, self._bouncing, traced)

    def add(self, rows: Rows) -> None:
        self._overview.add(rows)
        if self._close_up:
            self._close_up.add(rows)

    def result(self) -> AddressChart:
        return AddressChart(
            process=self._member.process,
            host=self._host,
            ranges=self._ranges,
            shows_faults=self._shows_faults,
            overview=self._overview.result(),
            close_up=self._close_up.result() if self._close_up else None,
            close_up_range=self._bouncing,
        )


def _close_up(process: int, hot: HotRange, traced: Stretch) -> addresses.Residence | None:
    period_ns = (hot.last_ns - hot.first_ns) // hot.round_trips
    if period_ns * _TRIPS_THAT_CAN_BE_SEEN >= traced.end_ns - traced.start_ns:
        return None
    rows = hot.address + addresses.spread(hot.size_bytes, _CLOSE_UP_ROWS)
    when = Stretch(hot.first_ns, hot.first_ns + period_ns * min(_CLOSE_UP_TRIPS, hot.round_trips))
    return addresses.Residence(process, rows, when, faults=False)
