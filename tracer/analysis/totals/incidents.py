"""Resets, VM faults and throttling: how many, and what led up to the last of each."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import get_args

import attrs

from tracer import records

BEFORE_NS = 10 * 10**9
AFTER_NS = 5 * 10**9
MAX_DISTINCT = 1024
MAX_LOG_LINES = 200

Event = records.ResetStart | records.ResetEnd | records.VmFault | records.Throttle
KINDS: tuple[type[Event], ...] = get_args(Event)


@attrs.define
class Incident:
    """The last event of its kind. Faults and migrations are counted when it arrives."""

    event: Event
    gpus: Counter[int | None] = attrs.Factory(Counter)
    recovered: bool = False
    log: list[records.KernelLog] = attrs.Factory(list)
    faults_before: int | None = None
    migrations_before: int | None = None
    kernel: str | None = None

    def is_near(self, time_ns: int | None) -> bool:
        if time_ns is None or self.event.time_ns is None:
            return False
        return -BEFORE_NS <= time_ns - self.event.time_ns <= AFTER_NS


class Incidents:
    """One host's."""

    def __init__(self) -> None:
        self.last: dict[type[records.Record], Incident] = {}
        self.throttle_reasons: dict[str, None] = {}
        self._log: deque[records.KernelLog] = deque(maxlen=MAX_LOG_LINES)

    def add(self, events: Iterable[Event], log: Iterable[records.KernelLog]) -> list[Incident]:
        """Starts must come before ends. Returns the incidents that have a new last event."""
        fresh = {}
        kind: type[records.Record]
        for event in events:
            if isinstance(event, records.ResetEnd) and self._ends_reset(event):
                continue
            kind = records.ResetStart if isinstance(event, records.ResetEnd) else type(event)
            incident = self.last.setdefault(kind, Incident(event))
            if event.gpu_id in incident.gpus or len(incident.gpus) < MAX_DISTINCT:
                incident.gpus[event.gpu_id] += 1
            if (event.time_ns or 0) >= (incident.event.time_ns or 0):
                incident.event, incident.recovered = event, isinstance(event, records.ResetEnd)
                fresh[kind] = incident
            if isinstance(event, records.Throttle) and len(self.throttle_reasons) < MAX_DISTINCT:
                self.throttle_reasons.update(dict.fromkeys(event.reasons[:64]))
        lines = list(log)
        for kind, incident in self.last.items():
            if kind in fresh:
                incident.log, incident.kernel = (
                    [e for e in self._log if incident.is_near(e.time_ns)],
                    None,
                )
            incident.log += (line for line in lines if incident.is_near(line.time_ns))
            del incident.log[2 * MAX_LOG_LINES :]
        self._log.extend(lines)
        return list(fresh.values())

    def count(self, kind: type[records.Record]) -> int:
        """A reset is written for every partition of a GPU, so the most on any one counts."""
        counts = self.last[kind].gpus.values() if kind in self.last else [0]
        return max(counts) if kind is records.ResetStart else sum(counts)

    def _ends_reset(self, end: records.ResetEnd) -> bool:
        """If not, the trace began during this reset."""
        reset = self.last.get(records.ResetStart)
        if reset is None or end.gpu_id not in reset.gpus:
            return False
        last = reset.event
        assert isinstance(last, records.ResetStart | records.ResetEnd)
        reset.recovered |= (last.gpu_id, last.sequence) == (end.gpu_id, end.sequence)
        return True
