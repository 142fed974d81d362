"""What each host was set to, and what its memory management did."""

from typing import TYPE_CHECKING

from tracer import records
from tracer.analysis.processes import Machine
from tracer.analysis.totals.fold import Chunk, Fields, Fold, Handlers
from tracer.analysis.totals.host_memory import MAX_READINGS

if TYPE_CHECKING:
    from tracer.analysis.findings.facts import Facts
    from tracer.analysis.totals.state import State

MAX_SETTINGS = 1024  # of one host


class HostContext(Fold):
    """Fills the `memory` and `settings` of each of the state's hosts."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        self._readings = 0

    def handlers(self) -> Handlers:
        return {records.HostActivity: self._add_activity, records.HostSettings: self._add_settings}

    def host_fields(self, machine: Machine, facts: "Facts") -> Fields:
        host = self.state.hosts[machine]
        return {
            "settings": dict(host.settings),
            "host_activity": dict(host.memory.totals) if len(host.memory) else None,
        }

    def _add_settings(self, chunk: Chunk) -> None:
        known = self.state.hosts[chunk.machine].settings
        for settings in chunk.table.values("settings"):
            if len(known) < MAX_SETTINGS:
                known.update(settings)

    def _add_activity(self, chunk: Chunk) -> None:
        hosts = self.state.hosts
        hosts[chunk.machine].memory.add_table(chunk.table)
        self._readings += chunk.table.length
        # Each host keeps one reading however often they are halved.
        if self._readings > MAX_READINGS + len(hosts):
            for host in hosts.values():
                host.memory.halve()
            self._readings = sum(len(host.memory) for host in hosts.values())
