"""One trace as the analysis meets it: which time we hold of it, and what it could see."""

from tracer.analysis.processes import NO_TIME, Life, Machine
from tracer.analysis.totals.tables import HUGE
from tracer.records import Record
from tracer.records.arrays import raw
from tracer.records.batch import Batch
from tracer.records.coverage import Coverage
from tracer.records.header import Header
from tracer.records.table import Table


def sane(time_ns: int) -> int:
    """Return a time from an input, moved into the range in which times can be added."""
    return min(max(time_ns, 0), HUGE)


class HeldTrace:
    """An unbroken stretch of one trace, from `start_ns` to `end_ns`.

    `start_ns` is None while a log has shown no time. `narrowed` says that we hold only a part of
    the trace: a window, some processes, or what a flight recorder has not yet deleted.
    """

    def __init__(self, index: int, machine: Machine, header: Header) -> None:
        self.index = index
        self.machine = machine
        self.header = header
        self.coverage = Coverage.of(header)
        self.start_ns = None if header.start_ns is None else sane(header.start_ns)
        self.end_ns = self.start_ns or 0
        self.complete = True
        self.narrowed = bool(header.settings.get("narrowed"))
        self.selected = self.narrowed and not header.settings.get("joined_late")
        self.waiting: dict[type[Record], list[Table]] = {}  # for the next round

    def extend(self, batch: Batch) -> None:
        """Make the stretch reach over a batch."""
        for table in batch.tables.values():
            times = raw(table, "time_ns")
            latest_ns = int(times.max())
            self.end_ns = max(self.end_ns, sane(latest_ns))
            if self.header.start_ns is None and latest_ns != NO_TIME:
                earliest_ns = int(times.min())
                if earliest_ns == NO_TIME:
                    earliest_ns = int(times[times != NO_TIME].min())
                if self.start_ns is None or earliest_ns < self.start_ns:
                    self.start_ns = sane(earliest_ns)
        if batch.end:
            self.complete = batch.end.complete
            if batch.end.time_ns is not None:
                self.end_ns = max(sane(batch.end.time_ns), self.start_ns or 0)

    def covers(self, life: Life) -> bool:
        """Return whether this trace was given a process's events."""
        return self.coverage.covers(life.pid, life.description)

    def overlaps(self, other: "HeldTrace") -> bool:
        """Return whether two traces of one machine ran at the same time."""
        return (self.start_ns or 0) < other.end_ns and (other.start_ns or 0) < self.end_ns
