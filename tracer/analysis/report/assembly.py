"""From the folds' totals to a `Report`."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from tracer import records
from tracer.analysis import wording
from tracer.analysis.findings import incident_rules, paging_rules, stall_rules
from tracer.analysis.processes import Life, Machine
from tracer.analysis.report import verdict
from tracer.analysis.report.results import (
    Finding,
    HostReport,
    HotRange,
    LongStall,
    ProcessReport,
    Report,
)
from tracer.analysis.symbols.places import Places
from tracer.analysis.totals import earlier, gaps
from tracer.analysis.totals.activity import LONGEST
from tracer.analysis.totals.incidents import BEFORE_NS
from tracer.analysis.totals.paging import CPU_FAULT, TO_HOST, transfers
from tracer.analysis.totals.stalls import IS_EXITED, IS_OPEN, Episodes, Totals
from tracer.analysis.totals.tables import HUGE, Ints, covered

if TYPE_CHECKING:
    from tracer.analysis.totals.state import State

MAX_RANGES = 20


class Assembly:
    """`lives` and `machines` are in the order of the report's `processes` and `hosts`."""

    def __init__(self, state: "State") -> None:
        state.flush()
        self._state = state
        self._kernels, self._calls = state.activity.results()
        self._episodes, self._stalled = state.stalls.episodes(), state.stalls.totals()
        self._faults, self._unmaps = state.latencies.results(), state.unmaps.index()
        self._migrations, self._copies = state.migrations.index(), state.copies.index()
        self._earlier = self._begun_earlier()
        self._places = Places(state)
        self._windows = {machine: self._when_traced(machine) for machine in state.hosts}
        self._hosts = {machine: self._host(machine) for machine in state.hosts}
        self._missed: list[ProcessReport] = []
        members = [(life, self._process(life)) for life in self._listed()]
        members.sort(key=lambda member: -verdict.time_lost(member[1]))
        self._members = members
        self.lives, self.machines = [life for life, _ in members], list(state.hosts)
        self.ranges = self._places.ranges()

    def episodes(self, life: Life) -> Episodes:
        return Episodes(*self._episodes[life.index])

    def extents(self, life: Life) -> tuple[Ints, Ints]:
        """Where each range that the process moved begins and ends, in order."""
        return self._places.search.extents(life.index)

    def busy(self, life: Life) -> tuple[int, int]:
        """When its first and last migration began or, if it had none, its faults."""
        times = [time_ns for row in self._migrations.tuples(life.index) for time_ns in row[-2:]]
        times += (ns for hot in self.ranges[life.index] for ns in (hot.first_ns, hot.last_ns))
        return min(times), max(times)

    def report(self, *, complete: bool) -> Report:
        state = self._state
        traces = list(state.traces.values())
        complete = complete and all(trace.complete for trace in traces)
        ranges = [hot for found in self.ranges.values() for hot in found]
        ranges.sort(key=lambda h: (-h.round_trips, -h.bytes_to_gpu - h.bytes_to_host, -h.faults))
        report = Report(
            summary="",
            complete=complete,
            lower_bounds=not complete
            or state.gaps.lowers_totals
            or bool(self._missed or self._earlier),
            simulated=any(trace.header.simulated for trace in traces),
            findings=verdict.ranked(self._findings()),
            notes=tuple({(n.id, n.title): n for n in self._notes(complete)}.values()),
            losses=state.gaps.losses,
            hosts=tuple(self._hosts.values()),
            processes=tuple(process for _, process in self._members),
            ranges=tuple(ranges[:MAX_RANGES]),
        )
        narrowed = any(trace.narrowed for trace in traces) or not traces
        hung = max(self._unfinished(), key=lambda kernel: kernel[0], default=(0, None))
        return attrs.evolve(report, summary=verdict.summary(report, hung, narrowed=narrowed))

    def _unfinished(self) -> Iterator[tuple[int, str | None]]:
        """Each host's oldest kernel that never finished: for how long, and its name."""
        for machine, (_, ends) in self._windows.items():
            if found := self._state.activity.unfinished.get(machine.index):
                yield int(ends.max(initial=0)) - found[0], found[1]

    def _listed(self) -> Iterator[Life]:
        """Those that used a GPU, and whichever was the target."""
        state, targets = self._state, set()
        for trace in state.traces.values():
            if (pid := trace.header.pid) is not None and not trace.narrowed:
                life = state.census.holder(trace.machine, pid, trace.start_ns)
                state.homes.setdefault(life.index, trace)
                targets.add(life.index)
        tables = targets, self._kernels, self._calls, self._copies, state.driver.readings
        for index, life in state.census.lives.items():
            if self._has_events(index) or any(index in table for table in tables):
                yield life

    def _begun_earlier(self) -> dict[int, earlier.Retrying]:
        """The first retries that belong to no stall that we have."""
        found = {}
        for life, retrying in self._state.earlier.retrying.items():
            totals, starts = self._stalled.get(life), Episodes(*self._episodes[life]).starts
            is_unsure = totals and (totals.unmeasured or self._state.stalls.thinned)
            if not is_unsure and retrying.since_ns < starts.min(initial=HUGE):
                found[life] = retrying
        return found

    def _has_events(self, life: int) -> bool:
        tables = self._stalled, self._faults, self._migrations, self._unmaps, self._earlier
        return any(life in table for table in tables)

    def _when_traced(self, machine: Machine) -> tuple[Ints, Ints]:
        traces = self._state.hosts[machine].traces
        windows: list[list[int]] = []
        for start, end in sorted((t.start_ns, t.end_ns) for t in traces if t.start_ns is not None):
            if windows and start <= windows[-1][1]:
                windows[-1][1] = max(end, windows[-1][1])
            else:
                windows.append([start, end])
        starts, ends = np.array(windows, np.int64).reshape(-1, 2).T
        return starts, ends

    def _host(self, machine: Machine) -> HostReport:
        host, (starts, ends) = self._state.hosts[machine], self._windows[machine]
        start_ns = int(starts[0]) if len(starts) else None
        header = min(host.traces, key=lambda trace: trace.start_ns or 0).header

        def count(kind: type[records.Record]) -> int | None:
            found = host.incidents.count(kind)
            return found if found or any(trace.asked_for(kind) for trace in host.traces) else None

        return HostReport(
            host=header.host,
            start_ns=start_ns,
            start_unix_ns=header.unix_ns(start_ns),
            duration_ns=int((ends - starts).sum()),
            command=header.command,
            gpus=header.gpus,
            resets=count(records.ResetStart),
            vm_faults=count(records.VmFault),
            throttles=count(records.Throttle),
            settings=dict(host.settings),
            host_activity=dict(host.memory.totals) if len(host.memory) else None,
            counters=host.counters.results(),
            samples=self._places.samples(machine),
        )

    def _process(self, life: Life) -> ProcessReport:
        state, index, about = self._state, life.index, life.description
        home, episodes = state.homes[index], self.episodes(life)
        heard = self._has_events(index) or home.covers(life.pid)
        stalled = self._stalled.get(index)
        faults, latency = self._faults.get(index, (0, None))
        migrations = transfers(self._migrations, index, triggered=True)
        unmaps = max((count for _, count in self._unmaps.tuples(index)), default=0)

        def measured(found: object, kind: type[records.Record]) -> bool:
            return bool(found) or (heard and home.asked_for(kind))

        has_stalls, has_faults = (
            measured(stalled, records.QueueEvict),
            measured(faults, records.FaultStart),
        )
        has_moves = measured(migrations, records.MigrateStart)
        moved = [
            sum(m.size_bytes for m in migrations if m.direction == d) for d in ("to_gpu", "to_host")
        ]
        stalled, driver, missed = stalled or Totals(0, 0, 0, 0), None, False
        if rises := state.driver.rises(index, life.pid, life.start_ns):
            ours = episodes if has_stalls and not state.stalls.thinned else None
            driver, missed = state.driver.compare(index, rises, ours, moved if has_moves else None)
        longest = tuple(self._longest(life, episodes))
        kernels = tuple(self._kernels.get(index, ()))
        unknown = [] if has_stalls else ["stalls", "stalled_ns"]
        unknown += ([] if has_faults else ["faults"]) + (
            [] if has_moves else ["migrations", "migrated_bytes"]
        )
        if unknown:
            blanks: dict[str, Any] = dict.fromkeys(unknown)
            kernels = tuple(attrs.evolve(kernel, **blanks) for kernel in kernels)
        process = ProcessReport(
            host=home.header.host,
            pid=life.pid,
            name=life.name,
            job=about.job if about else None,
            rank=about.rank if about else None,
            container=about.container if about else None,
            exited=life.exit_ns is not None,
            observed_ns=max(self._observed(life), stalled.stalled_ns),
            stalls=stalled.stalls if has_stalls else None,
            stalled_ns=stalled.stalled_ns if has_stalls else None,
            longest_stall_ns=longest[0].duration_ns
            if longest
            else 0
            if has_stalls and not stalled.stalls
            else None,
            retries=stalled.retries if has_stalls else None,
            unmeasured_stalls=stalled.unmeasured if has_stalls else None,
            longest_stalls=longest,
            faults=faults if has_faults else None,
            fault_latency=latency,
            bytes_to_gpu=moved[0] if has_moves else None,
            bytes_to_host=moved[1] if has_moves else None,
            migrations=migrations,
            unmaps=unmaps if measured(unmaps, records.Unmap) else None,
            driver=driver,
            kernels=kernels,
            api_calls=tuple(self._calls.get(index, ())),
            copies=transfers(self._copies, index, triggered=False),
        )
        if missed:
            self._missed.append(process)
        return process

    def _observed(self, life: Life) -> int:
        """For how long it was both alive and traced."""
        edges = max(life.since_ns, life.start_ns or 0), life.exit_ns or HUGE
        first, last = (min(max(edge, 0), HUGE) for edge in edges)
        starts, ends = self._windows[life.machine]
        if len(starts) == 1:
            return min(last, int(ends[0])) - max(first, int(starts[0]))
        return int(np.diff(covered(starts, ends, np.array([first, last])))[0])

    def _longest(self, life: Life, episodes: Episodes) -> Iterator[LongStall]:
        state, (starts, ends, retries, flags) = self._state, episodes
        memory = state.hosts[life.machine].memory
        for row in np.argsort(starts - ends, kind="stable")[:LONGEST].tolist():
            start, how = int(starts[row]), int(flags[row])
            yield LongStall(
                time_ns=start,
                offset_ns=start - (self._hosts[life.machine].start_ns or 0),
                duration_ns=int(ends[row]) - start,
                triggers=state.stalls.triggers(how),
                retries=int(retries[row]),
                outcome="open" if how & IS_OPEN else "exited" if how & IS_EXITED else "complete",
                host_activity=memory.rises(starts[row : row + 1], ends[row : row + 1]),
                kernel=state.activity.running.get((life.index, start)),
            )

    def _findings(self) -> Iterator[Finding]:
        state, several = self._state, len(self._hosts) > 1
        stalls_before: dict[Machine, Counter[type]] = {
            machine: Counter() for machine in state.hosts
        }
        for life, process in self._members:
            host, episodes = state.hosts[life.machine], self.episodes(life)
            ranges: list[HotRange] = self.ranges.get(life.index, [])
            pulls = (
                row[3:]
                for row in self._migrations.tuples(life.index)
                if row[:3] == (TO_HOST, CPU_FAULT, 0)
            )
            case = stall_rules.Case(
                process=process,
                who=wording.who(process, with_host=several),
                host=self._hosts[life.machine],
                memory=host.memory,
                stalls=state.stalls,
                episodes=episodes,
                watched=life.description is not None or life.pid == life.machine.header.pid,
                ranges=ranges,
                refaults=self._places.search.refaults(life.index),
                pulls=next(pulls, (0,) * 5),
            )
            if retrying := self._earlier.get(life.index):
                last_ns = min(life.exit_ns or HUGE, state.homes[life.index].end_ns)
                yield from filter(None, [earlier.diagnose(retrying, process, case.who, last_ns)])
            yield from stall_rules.diagnose(case)
            yield from paging_rules.diagnose(case)
            for kind, incident in host.incidents.last.items():
                time_ns = max(incident.event.time_ns or 0, 0)
                near = (episodes.starts < time_ns) & (episodes.ends > time_ns - BEFORE_NS)
                stalls_before[life.machine][kind] += int(near.sum())
        for machine, host in state.hosts.items():
            since, kernel = state.activity.unfinished.get(machine.index, (HUGE, None))
            for incident in host.incidents.last.values():
                incident.kernel = kernel if since <= (incident.event.time_ns or 0) else None
            yield from incident_rules.diagnose(
                host.incidents,
                self._hosts[machine],
                machine.header,
                stalls_before[machine],
                with_host=several,
            )

    def _notes(self, complete: bool) -> Iterator[Finding]:
        state = self._state
        if not complete:
            yield wording.note(
                "incomplete", "An input is cut off or damaged", "It was read as far as possible."
            )
        yield from state.gaps.notes()
        if self._missed:
            yield verdict.missed(self._missed, with_host=len(self._hosts) > 1)
        yield from state.gaps.blindness(list(state.traces.values()))
        members: dict[Machine, list[tuple[Life, ProcessReport]]] = {}
        for member in self._members:
            members.setdefault(member[0].machine, []).append(member)
        for machine, found in members.items():
            if note := gaps.xnack_off(self._hosts[machine], found):
                yield note
        search = self._places.search
        exact = (
            search.has_all_faults(life, hot.address, hot.size_bytes)
            for life, found in self.ranges.items()
            for hot in found
        )
        limits = {
            wording.RANGES_THINNED: state.ranges.thinned or not all(exact),
            "The findings saw only the longest and the latest stalls": state.stalls.thinned,
            "Some mappings were left out, so ranges may have no name": state.mappings.full,
            "What overlapped the longest kernels is a lower bound": state.activity.overran,
            "Fault percentiles are right to fewer than three digits": state.latencies.digits < 3,
        }
        for title in (title for title, reached in limits.items() if reached):
            evidence = "A table reached its limit. The processes' totals are not affected."
            yield wording.note(
                "limit", title, evidence, "Narrow the report with --pid, --since or --until."
            )
        yield from self._places.notes()
        yield from state.gaps.notices()
