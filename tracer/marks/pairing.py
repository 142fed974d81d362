"""Turns the entries of one process's ring into `Mark` records. Nothing in a ring is trusted."""

from typing import Any, NamedTuple

import msgpack

from tracer.clock import now_ns
from tracer.marks import ring
from tracer.records import Lost, Mark, Record
from tracer.records.schema import is_plain

MAX_OPEN_MARKS = 16_384
# One read takes about a millisecond at most, so that it cannot hold up the driver's readers.
_READ_BYTES = 16 << 10
_MAX_COUNT = 2**62


class _Begun(NamedTuple):
    time_ns: int
    tid: int
    name: str
    values: dict[str, Any]


def lost_marks(count: int | None) -> Lost:
    """Say that so many marks are missing, or for None that some may be."""
    return Lost(time_ns=now_ns(), where="marks", count=count, kinds=(Mark.kind,))


class MarkPairer:
    """Pairs the beginnings and ends of the marks of process `pid`. It owns `reader`."""

    def __init__(self, pid: int, reader: ring.Reader) -> None:
        self._pid = pid
        self._reader = reader
        self._open: dict[int, _Begun] = {}
        self._reported_lost = 0
        self._is_damaged = False

    @property
    def is_behind(self) -> bool:
        """Whether there is at least a full read waiting."""
        return not self._is_damaged and self._reader.waiting_bytes >= _READ_BYTES

    def read(self) -> list[Record]:
        """Return some of the marks that have ended, and any news of loss."""
        records: list[Record] = []
        if self._is_damaged:
            return records
        try:
            for entry in self._reader.take(_READ_BYTES):
                self._pair(entry, records)
        except ValueError:
            self._is_damaged = True
            return [*records, lost_marks(None)]

        lost = min(self._reader.counters[ring.LOST_MARKS], _MAX_COUNT)
        if lost > self._reported_lost:
            records.append(lost_marks(lost - self._reported_lost))
            self._reported_lost = lost
        return records

    def finish(self, *, exited: bool) -> list[Record]:
        """Return all that is left, the marks that never ended included, and close the ring."""
        records: list[Record] = []
        # The job may still be writing, so take no more than one ring's worth.
        for _ in range(2 * ring.CAPACITY // _READ_BYTES):
            if not self.is_behind:
                break
            records += self.read()
        records += self.read()

        an_end_was_lost = self._is_damaged or self._reader.counters[ring.LOST_ENDS] > 0
        for begun in self._open.values():
            if an_end_was_lost:
                records.append(self._mark(begun, "orphaned"))
            elif exited:
                records.append(self._mark(begun, "exited", now_ns()))
            else:
                records.append(self._mark(begun, "open"))
        self._open.clear()
        self._reader.close()
        return records

    def _pair(self, entry: ring.Entry, records: list[Record]) -> None:
        if not 0 <= entry.time_ns < _MAX_COUNT or entry.tid < 0:
            raise ValueError("an entry's time or thread is impossible")
        if not entry.details:
            begun = self._open.pop(entry.number, None)
            if begun is not None:
                records.append(self._mark(begun, "complete", entry.time_ns))
            return

        details = _unpack(entry.details)
        if details is None:
            records.append(lost_marks(1))
            return
        if len(self._open) >= MAX_OPEN_MARKS:
            oldest = self._open.pop(next(iter(self._open)))
            records.append(self._mark(oldest, "orphaned"))
        self._open[entry.number] = _Begun(entry.time_ns, entry.tid, *details)

    def _mark(self, begun: _Begun, outcome: Any, end_ns: int | None = None) -> Mark:
        return Mark(
            time_ns=begun.time_ns,
            pid=self._pid,
            tid=begun.tid,
            name=begun.name,
            duration_ns=None if end_ns is None else max(end_ns - begun.time_ns, 0),
            outcome=outcome,
            values=begun.values,
        )


def _unpack(details: bytes) -> tuple[str, dict[str, Any]] | None:
    """Return a mark's name and values, or None if a recording could not hold them."""
    try:
        name, values = msgpack.unpackb(details)
    except (ValueError, TypeError, msgpack.UnpackException):
        return None
    if isinstance(name, str) and isinstance(values, dict) and is_plain(values):
        return name, values
    return None
