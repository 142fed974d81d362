"""Each host's resets, VM faults and throttling, as a fold and a rule."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tracer import records
from tracer.analysis.findings import incident_rules
from tracer.analysis.processes import Machine
from tracer.analysis.report.results import Finding
from tracer.analysis.totals import incidents
from tracer.analysis.totals.fold import Chunk, Fields, Fold, Handlers
from tracer.analysis.totals.tables import HUGE, Recent
from tracer.analysis.totals.traces import HeldTrace
from tracer.records.coverage import DEVICE_FIGURES

if TYPE_CHECKING:
    from tracer.analysis.findings.facts import Facts
    from tracer.analysis.totals.state import State


class HostIncidents(Fold):
    """The fold of what concerns a whole GPU."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        self._events: list[incidents.Event] = []
        self._log: list[records.KernelLog] = []

    def handlers(self) -> Handlers:
        return {
            **dict.fromkeys(incidents.KINDS, self._add_events),
            records.KernelLog: lambda chunk: self._log.extend(chunk.table.records()),
        }

    def after_chunks(self, trace: HeldTrace) -> None:
        activity, machine = self.state.activity, trace.machine
        for incident in self.state.hosts[machine].incidents.add(self._events, self._log):
            time_ns = incident.event.time_ns
            if time_ns is not None:
                incident.faults_before = self._before(activity.faults, machine, time_ns)
                incident.migrations_before = self._before(activity.moves, machine, time_ns)
        self._events, self._log = [], []

    def host_fields(self, machine: Machine, facts: "Facts") -> Fields:
        host = self.state.hosts[machine]
        fields = {}
        for name, kind in DEVICE_FIGURES.items():
            count = host.incidents.count(kind)
            is_measured = any(trace.coverage.measures(kind) for trace in host.traces)
            fields[name] = count if count or is_measured else None
        return fields

    def _add_events(self, chunk: Chunk) -> None:
        self._events += chunk.table.records()

    def _before(self, recent: Recent, machine: Machine, time_ns: int) -> int:
        """Return how many of a machine's recent spans began in the seconds before an incident."""
        count = 0
        for lives, starts, *_ in recent.parts:
            near = (starts <= time_ns) & (starts >= max(time_ns, 0) - incidents.BEFORE_NS)
            for life, spans in zip(*np.unique(lives[near], return_counts=True), strict=True):
                if self.state.processes.lives[life].machine is machine:
                    count += int(spans)
        return count


def find(facts: "Facts") -> Iterator[Finding]:
    """Yield a finding for each kind of incident on each host."""
    state = facts.state
    stalls_before: dict[Machine, Counter[type]] = {machine: Counter() for machine in state.hosts}
    for case in facts.processes:
        for kind, incident in state.hosts[case.life.machine].incidents.last.items():
            time_ns, episodes = max(incident.event.time_ns or 0, 0), case.episodes
            near = (episodes.starts < time_ns) & (episodes.ends > time_ns - incidents.BEFORE_NS)
            stalls_before[case.life.machine][kind] += int(near.sum())
    for machine, host in state.hosts.items():
        since_ns, kernel = state.activity.unfinished.get(machine.index, (HUGE, None))
        for incident in host.incidents.last.values():
            incident.kernel = kernel if since_ns <= (incident.event.time_ns or 0) else None
        yield from incident_rules.diagnose(
            host.incidents,
            facts.hosts[machine],
            machine.header,
            stalls_before[machine],
            with_host=facts.several_hosts,
        )
