"""Says when an incident is ready to be printed, and where among the other lines.

An incident is made of several lines and events, so it is printed once they have had time to
arrive. That is judged by its host's own clock: the time of the latest record, plus however long we
have since waited for another. A reset is printed again if the GPU recovers later than that.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from tracer.logs.incidents import EXIT_NS, Incident, Incidents
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.overlap import boot_key
from tracer.records.roles import chosen_pids
from tracer.text import SECOND_NS
from tracer.views.tail.lines import IncidentLine, Line

MAX_HOSTS = 4096
_MAX_UNRECOVERED = 256


class _Host:
    """The incidents of one boot of one host."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self._incidents = Incidents()
        self._now_ns = 0
        self._waits_until_ns: int | None = None
        self._has_ended = False
        self._unrecovered: list[Incident] = []  # resets that were printed as such

    @property
    def is_waiting(self) -> bool:
        return self._waits_until_ns is not None

    def add(self, batch: Batch) -> None:
        self.header = batch.header
        has_changed = bool(self._incidents.add(batch))
        if has_changed or self.is_waiting:
            times = (table.numbers("time_ns")[-1] for table in batch.tables.values())
            self._now_ns = max([self._now_ns, *times])
            self._has_ended = batch.end is not None
        if has_changed:
            self._waits_until_ns = self._now_ns + EXIT_NS

    def waited(self, seconds: float) -> None:
        if self.is_waiting:
            self._now_ns += round(seconds * SECOND_NS)

    def take(self, *, everything: bool) -> list[Incident]:
        if self._waits_until_ns is None:
            return []
        everything = everything or self._has_ended or self._now_ns >= self._waits_until_ns
        if everything:
            self._waits_until_ns = None
        settled = self._incidents.take_settled(None if everything else self._now_ns)
        recovered = [reset for reset in self._unrecovered if reset.recovered]
        resets = self._unrecovered + [found for found in settled if found.id == "gpu-reset"]
        self._unrecovered = [reset for reset in resets if not reset.recovered][-_MAX_UNRECOVERED:]
        return recovered + settled


class IncidentWatch:
    """Follows the incidents of every host. `pids` and `gpu_ids`, if any, choose among them."""

    def __init__(self, pids: Collection[int] = (), gpu_ids: Collection[int] = ()) -> None:
        self._pids, self._gpu_ids = pids, gpu_ids
        self._hosts: dict[Hashable, _Host] = {}
        self._waiting: dict[_Host, None] = {}

    @property
    def is_waiting(self) -> bool:
        """Whether `take` may have something to give, even if no more records come."""
        return bool(self._waiting)

    def add(self, batch: Batch) -> None:
        key = boot_key(batch.header)
        if key not in self._hosts:
            if len(self._hosts) >= MAX_HOSTS:
                del self._hosts[next(iter(self._hosts))]
            self._hosts[key] = _Host(batch.header)
        host = self._hosts[key]
        host.add(batch)
        if host.is_waiting:
            self._waiting[host] = None

    def waited(self, seconds: float) -> None:
        """Let the hosts' clocks run on, for a time in which no record came."""
        for host in self._waiting:
            host.waited(seconds)

    def take(self, *, everything: bool) -> list[IncidentLine]:
        """Return the incidents that have settled or, at the end, `everything` that is left."""
        found = [
            IncidentLine(host.header, incident)
            for host in self._waiting
            for incident in host.take(everything=everything)
            if self._is_wanted(host.header, incident)
        ]
        self._waiting = {host: None for host in self._waiting if host.is_waiting}
        return found

    def _is_wanted(self, header: Header, incident: Incident) -> bool:
        if not (incident.concerns(self._pids or None) and incident.concerns(chosen_pids(header))):
            return False
        gpu_ids = set(incident.gpu_ids)
        if incident.pci_address:
            gpu_ids |= {g.gpu_id for g in header.gpus if g.pci_address == incident.pci_address}
        return not (self._gpu_ids and gpu_ids and gpu_ids.isdisjoint(self._gpu_ids))


class _Placed(NamedTuple):
    moment_ns: float
    line: IncidentLine


def interleave(
    lines: Sequence[Line], incidents: Sequence[IncidentLine]
) -> Iterator[Line | IncidentLine]:
    """Put each incident after the last sign of it. One with no time goes at the end."""
    waiting = [_Placed(_moment(line.header, line.incident.end_ns), line) for line in incidents]
    waiting.sort(key=lambda placed: placed.moment_ns)
    waiting.reverse()
    for line in lines:
        if line.record.time_ns is not None:
            while waiting and waiting[-1].moment_ns < _moment(line.header, line.record.time_ns):
                yield waiting.pop().line
        yield line
    yield from (placed.line for placed in reversed(waiting))


def _moment(header: Header, time_ns: int | None) -> float:
    if time_ns is None:
        return float("inf")
    return header.unix_ns(time_ns) or time_ns
