"""One trace as the analysis meets it: how long it was, and what it could see."""

from typing import Any

from tracer.analysis.processes import NO_TIME, Machine
from tracer.analysis.totals.tables import HUGE, raw
from tracer.records import Record
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.table import Table

_TICK_NS = 10_000_000  # to which a process's starting time is known


def _sane(time_ns: int) -> int:
    return min(max(time_ns, 0), HUGE)


class Trace:
    def __init__(self, machine: Machine, header: Header) -> None:
        self.machine, self.header = machine, header
        self.start_ns = None if header.start_ns is None else _sane(header.start_ns)
        self.end_ns = self.start_ns or 0
        self.complete = True
        self.narrowed = bool(header.settings.get("narrowed"))
        self.waiting: dict[type[Record], list[Table]] = {}

    def extend(self, batch: Batch) -> None:
        for table in batch.tables.values():
            times = raw(table, "time_ns")
            latest = int(times.max())
            if self.header.start_ns is None and latest != NO_TIME:
                earliest = int(times.min())
                earliest = _sane(int(times[times != NO_TIME].min()) if earliest < 0 else earliest)
                self.start_ns = earliest if self.start_ns is None else min(self.start_ns, earliest)
            self.end_ns = max(self.end_ns, _sane(latest))
        if batch.end:
            self.complete = batch.end.complete
            if batch.end.time_ns is not None:
                self.end_ns = max(_sane(batch.end.time_ns), self.start_ns or 0)

    def saw_birth(self, pid: int, start_ns: int | None) -> bool:
        """Whether a process that began at `start_ns` did nothing on a GPU before this trace."""
        if self.narrowed:
            return False
        if self.header.target == "command" and pid == self.header.pid:
            return True
        if start_ns is None or self.start_ns is None:
            return False
        return start_ns + _TICK_NS >= self.start_ns

    @property
    def driver(self) -> dict[str, Any] | None:
        """How the driver was read; None if it was not. A log is taken to hold everything."""
        settings = self.header.settings.get("kfd", {})
        return settings if isinstance(settings, dict) else None

    def asked_for(self, kind: type[Record]) -> bool:
        if self.driver is None:
            return self.header.simulated
        kinds = self.driver.get("kinds")
        return not isinstance(kinds, list | tuple) or kind.kind in kinds

    def covers(self, pid: int) -> bool:
        """Whether silence from this process means that nothing happened to it."""
        if self.driver is None:
            return False
        coverage = self.driver.get("coverage")
        if coverage == "process":
            return pid == self.header.pid
        return coverage != "device"
