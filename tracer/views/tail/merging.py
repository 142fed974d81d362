"""Folds the evictions, restores and stalls that each GPU reports into one line apiece."""

from collections import deque
from collections.abc import Hashable

from tracer import records as r
from tracer.records.header import Header
from tracer.views.tail.lines import Line

# The driver stops a process on one GPU after another. Records this close tell of the same thing.
TOGETHER_NS = 50_000_000
MAX_SERIES = 65536
# Each GPU's descriptor is read in turn, so one may be many lines ahead of the next.
_LINES_REMEMBERED = 64


class Merger:
    """Remembers the latest lines of each process, so that another GPU's record can join one."""

    def __init__(self) -> None:
        self._recent: dict[Hashable, deque[Line]] = {}

    def line(self, header: Header, record: r.Record) -> Line | None:
        """Return a new line, or None if the record has joined an earlier one."""
        if isinstance(record, r.Lost) and record.count == 0:
            return None  # it only marks a place, and a neighbouring record has the count
        gpu_id = getattr(record, "gpu_id", None)
        line = Line(header, record, [gpu_id])
        series = _series(record)
        if series is None:
            return line
        if len(self._recent) >= MAX_SERIES:
            self._recent.clear()
        earlier = self._recent.setdefault((header, series), deque(maxlen=_LINES_REMEMBERED))
        for old in earlier:
            if gpu_id not in old.gpu_ids and _are_together(old.record, record):
                old.gpu_ids.append(gpu_id)
                return None
        earlier.append(line)
        return line


def _series(record: r.Record) -> Hashable:
    """Return what two records must share to be one line, or None if this kind is never folded."""
    match record:
        case r.QueueEvict():
            return record.pid, record.trigger
        case r.QueueRestore():
            return record.pid, record.rescheduled
        case r.Stall():
            return record.pid, record.triggers, record.outcome
    return None


def _are_together(first: r.Record, second: r.Record) -> bool:
    starts_apart = (first.time_ns or 0) - (second.time_ns or 0)
    ends_apart = starts_apart + _duration(first) - _duration(second)
    return max(abs(starts_apart), abs(ends_apart)) <= TOGETHER_NS


def _duration(record: r.Record) -> int:
    return getattr(record, "duration_ns", None) or 0
