"""From the folds' totals to a `Report`.

The report is built from the inside out: hot ranges, hosts, processes, findings, notes, and last the
summary. At each step the fields that say who and when are filled here, and each fold adds its own.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import attrs

from tracer.analysis import registry, wording
from tracer.analysis.findings import xnack
from tracer.analysis.findings.facts import Facts, ProcessFacts
from tracer.analysis.processes import Life, Machine
from tracer.analysis.report import blind_spots, groups, summary, verdict
from tracer.analysis.report.results import (
    Finding,
    HostReport,
    HotRange,
    ProcessReport,
    Report,
)
from tracer.analysis.totals.driver_counters import DriverCounters
from tracer.analysis.totals.fold import Fold
from tracer.analysis.totals.losses import Losses
from tracer.records.coverage import Coverage

if TYPE_CHECKING:
    from tracer.analysis.totals.state import State

MAX_RANGES = 20


class Assembly:
    """Builds a report from what a `State` has so far."""

    def __init__(self, state: "State") -> None:
        state.flush()
        self._state = state
        self._process_folds = _overriding(state.folds, "process_fields")
        facts = self.facts = Facts(state)
        for fold in state.folds:
            fold.prepare(facts)
        for index, ranges in facts.places.ranges().items():
            facts.ranges[index] = [self._range(state.processes.lives[index], hot) for hot in ranges]
        facts.hosts = {machine: self._host(machine) for machine in state.hosts}
        cases = [ProcessFacts(facts, life, self._process(life)) for life in self._listed()]
        facts.processes = sorted(cases, key=lambda case: -verdict.time_lost(case.process))

    def report(self, *, complete: bool) -> Report:
        """Return the report. `complete` says whether all the inputs could be read whole."""
        state, facts = self._state, self.facts
        traces = state.traces.values()
        complete = complete and all(trace.complete for trace in traces)
        facts.found_for.clear()
        findings = verdict.ranked(found for rule in registry.RULES for found in rule(facts))
        spots, blind_notes = blind_spots.find(facts)
        notes = self._notes(blind_notes, findings, complete=complete)
        ranges = [hot for found in facts.ranges.values() for hot in found]
        fields: dict[str, Any] = {
            "summary": "",
            "complete": complete,
            "lower_bounds": not complete or self._has_missed_events(),
            "simulated": any(trace.header.simulated for trace in traces),
            "findings": findings,
            "notes": tuple({(note.id, note.title): note for note in notes}.values()),
            "blind_spots": spots,
            "hosts": tuple(facts.hosts.values()),
            "processes": tuple(case.process for case in facts.processes),
            "ranges": tuple(sorted(ranges, key=_heat, reverse=True)[:MAX_RANGES]),
        }
        for fold in state.folds:
            fields.update(fold.report_fields(facts))
        report = Report(**fields)
        if state.by is not None:
            found = groups.group(state.by, report, facts)
            report = attrs.evolve(report, groups=found, grouped_by=state.by)
        return attrs.evolve(report, summary=summary.summarise(report, facts))

    def _has_missed_events(self) -> bool:
        state = self._state
        return (
            state.fold(Losses).lowers_totals
            or bool(state.fold(DriverCounters).missed)
            or state.stalls.has_earlier
        )

    def _listed(self) -> Iterator[Life]:
        """Yield the processes that used a GPU or were described, and each trace's target."""
        state = self._state
        listed = set(state.with_events)
        for trace in state.traces.values():
            if trace.header.pid is not None and not trace.selected:
                life = state.processes.holder(trace.machine, trace.header.pid, trace.start_ns)
                state.note_home(life.index, trace)
                listed.add(life.index)
        own_work: set[int] = set()
        for fold in state.folds:
            # The driver's counters are read again under an alias's other pid.
            (listed if isinstance(fold, DriverCounters) else own_work).update(fold.listed())
        listed |= own_work
        for index, life in state.processes.lives.items():
            if life.is_alias and index not in state.with_events and index not in own_work:
                continue
            if index in listed or (life.is_shown and index in state.homes):
                yield life

    def _range(self, life: Life, hot: HotRange) -> HotRange:
        for fold in self._state.folds:
            fields = fold.range_fields(life, hot, self.facts)
            if fields:
                hot = attrs.evolve(hot, **fields)
        return hot

    def _host(self, machine: Machine) -> HostReport:
        starts, ends = self.facts.windows[machine]
        start_ns = int(starts[0]) if len(starts) else None
        traces = sorted(
            self._state.hosts[machine].main_traces(), key=lambda trace: trace.start_ns or 0
        )
        # A log beside a recording knows less about the host than the recording does.
        header = next((trace.header for trace in traces if trace.header.gpus), traces[0].header)
        fields: dict[str, Any] = {
            "host": header.host,
            "start_ns": start_ns,
            "start_unix_ns": header.unix_ns(start_ns),
            "duration_ns": int((ends - starts).sum()),
            "command": header.command,
            "gpus": header.gpus,
        }
        for fold in self._state.folds:
            fields.update(fold.host_fields(machine, self.facts))
        return HostReport(**fields)

    def _process(self, life: Life) -> ProcessReport:
        state = self._state
        home = state.homes[life.index]
        fields: dict[str, Any] = {
            "host": home.header.host,
            "pid": life.pid,
            "name": life.name,
            "job": life.job,
            "rank": life.rank,
            "container": life.container,
            "namespace_pid": life.namespace_pid,
            "covered": life.index in state.with_events or home.covers(life),
            "exited": life.exit_ns is not None,
            "exit_status": life.exit.exit_status if life.exit else None,
            "signal": life.exit.signal if life.exit else None,
        }
        for fold in self._process_folds:
            fields.update(fold.process_fields(life, self.facts))
        observed_ns = max(self.facts.observed_ns(life), fields["stalled_ns"] or 0)
        return ProcessReport(observed_ns=observed_ns, **fields)

    def _notes(
        self, blind_notes: list[Finding], findings: tuple[Finding, ...], *, complete: bool
    ) -> Iterator[Finding]:
        """Yield the notes, those that most affect the answer first."""
        state, facts = self._state, self.facts
        if not complete:
            title = "An input is cut off or damaged"
            yield wording.note("incomplete", title, "It was read as far as possible.")
        losses = state.fold(Losses)
        yield from losses.notes(facts)
        yield from blind_notes
        if any(_is_driver_log(trace.coverage) for trace in state.traces.values()):
            yield wording.note(
                "text-log",
                "A text log does not show lost events, or what the host did",
                "It holds only the driver's lines.",
                "A live kfd-tracer record keeps both.",
            )
        if not findings:  # with a finding, the slowness has a better explanation
            yield from xnack.notes(facts)
        for fold in state.folds:
            if fold is not losses:
                yield from fold.notes(facts)
        yield from losses.notice_notes(findings)


def _overriding(folds: list[Fold], method: str) -> list[Fold]:
    """Return the folds that have a method of their own, to save calls for each process."""
    return [fold for fold in folds if getattr(type(fold), method) is not getattr(Fold, method)]


def _is_driver_log(coverage: Coverage) -> bool:
    return coverage.target == "log" and coverage.scope != "none"


def _heat(hot: HotRange) -> tuple[int, int, int]:
    return hot.round_trips, hot.bytes_to_gpu + hot.bytes_to_host, hot.faults
