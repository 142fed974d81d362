"""The rules that pair events into spans. This is the readable reference for c/pair.c.

Three tables hold what has begun and not ended, oldest first.

- A fault or a migration is a start and an end with the same key. A second start orphans the first,
  and so does great age, since older drivers write no end after a failure.
- A stall runs from a process's first eviction on a GPU to the restore that balances it. Evictions
  nest, and a restore that was put off only counts as a retry.
- A `Cut` ends open spans from outside: after a loss, at an exit, or at the end of the trace.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from tracer.records import (
    FaultEnd,
    FaultStart,
    MigrateEnd,
    MigrateStart,
    Migration,
    PageFault,
    QueueEvict,
    QueueRestore,
    Record,
    Stall,
)
from tracer.records.kfd import EvictTrigger

MAX_OPEN = 65536  # of each kind; past that, the oldest is orphaned
MAX_AGE_NS = 600 * 10**9  # of a fault or migration. A stall may last for ever.
MAX_TRIGGERS = 8
_MAX_DURATION_NS = 2**63 - 1

# The tables, as bits.
FAULTS, MIGRATIONS, STALLS = 1, 2, 4
EVERYTHING = FAULTS | MIGRATIONS | STALLS


class Cut(NamedTuple):
    """Ends the open spans of some `tables`, because of a loss, an exit or the end of the trace."""

    tables: int
    outcome: str
    gpu_id: int | None = None
    pid: int | None = None
    time_ns: int | None = None  # of an exit, which spares what began later under the same pid


@attrs.define
class _OpenStall:
    time_ns: int
    pid: int
    gpu_id: int
    triggers: list[EvictTrigger] = attrs.Factory(list)
    depth: int = 0
    retries: int = 0


_Start = FaultStart | MigrateStart | _OpenStall


def _span(start: _Start, outcome: str, end_ns: int | None = None, **end: Any) -> Record:
    duration_ns = None
    if end_ns is not None:
        duration_ns = min(max(end_ns - start.time_ns, 0), _MAX_DURATION_NS)
    fields = attrs.asdict(start, recurse=False)
    fields.update(outcome=outcome, duration_ns=duration_ns)
    if isinstance(start, _OpenStall):
        del fields["depth"]
        fields["triggers"] = tuple(start.triggers)
        return Stall(**fields)
    if isinstance(start, FaultStart):
        return PageFault(**fields, **end)
    return Migration(**fields, **end)


def _gpu(start: _Start) -> int:
    """Return the GPU whose descriptor carried it."""
    if isinstance(start, MigrateStart):
        return start.src_gpu_id or start.dst_gpu_id  # the other is 0, the host
    return start.gpu_id


def _is_cut(start: _Start, cut: Cut) -> bool:
    if cut.time_ns is not None and start.time_ns > cut.time_ns:
        return False
    return cut.gpu_id in (None, _gpu(start)) and cut.pid in (None, start.pid)


class Spans:
    """The open spans of one trace."""

    def __init__(self) -> None:
        self._open: dict[int, OrderedDict[tuple[Any, ...], Any]] = {
            table: OrderedDict() for table in (FAULTS, MIGRATIONS, STALLS)
        }

    def after(self, event: Record) -> Sequence[Record]:
        """Take in an event, and return the spans that it ends."""
        match event:
            case FaultStart() | FaultEnd():
                return list(self._pair(FAULTS, (event.pid, event.gpu_id, event.address), event))
            case MigrateStart() | MigrateEnd():
                route = event.src_gpu_id, event.dst_gpu_id, event.trigger
                key = event.pid, event.address, event.size_bytes, *route
                return list(self._pair(MIGRATIONS, key, event))
            case QueueEvict():
                return list(self._evict(event))
            case QueueRestore():
                return list(self._restore(event))
        return ()

    def _pair(
        self,
        table: int,
        key: tuple[Any, ...],
        event: FaultStart | FaultEnd | MigrateStart | MigrateEnd,
    ) -> Iterator[Record]:
        starts = self._open[table]
        while starts and event.time_ns - next(iter(starts.values())).time_ns > MAX_AGE_NS:
            yield _span(starts.popitem(last=False)[1], "orphaned")
        start = starts.pop(key, None)
        if isinstance(event, FaultStart | MigrateStart):
            # A process handles one at a time, so a second start means that the first failed.
            if start is None and len(starts) >= MAX_OPEN:
                start = starts.popitem(last=False)[1]
            starts[key] = event
        elif start and event.time_ns >= start.time_ns:
            if isinstance(event, FaultEnd):
                yield _span(start, "complete", event.time_ns, resolution=event.resolution)
            else:
                yield _span(start, "complete", event.time_ns, error=event.error)
            return
        if start:
            yield _span(start, "orphaned")

    def _evict(self, event: QueueEvict) -> Iterator[Record]:
        stalls, key = self._open[STALLS], (event.pid, event.gpu_id)
        if key not in stalls:
            if len(stalls) >= MAX_OPEN:
                yield _span(stalls.popitem(last=False)[1], "orphaned")
            stalls[key] = _OpenStall(event.time_ns, event.pid, event.gpu_id)
        stall = stalls[key]
        stall.depth += 1  # evictions nest, and the queues run again after the last restore
        if event.trigger not in stall.triggers and len(stall.triggers) < MAX_TRIGGERS:
            stall.triggers.append(event.trigger)

    def _restore(self, event: QueueRestore) -> Iterator[Record]:
        stalls, key = self._open[STALLS], (event.pid, event.gpu_id)
        stall = stalls.get(key)
        if stall is None:
            return  # tracing began in mid-stall, or the eviction was lost
        if event.rescheduled:
            stall.retries += 1
        else:
            stall.depth -= 1
            if not stall.depth:
                yield _span(stalls.pop(key), "complete", event.time_ns)

    def cut(self, cut: Cut) -> list[Record]:
        """End the open spans that a cut applies to, and return them."""
        spans = []
        for table, starts in self._open.items():
            if not table & cut.tables:
                continue
            for key, start in list(starts.items()):
                if _is_cut(start, cut):
                    spans.append(_span(starts.pop(key), cut.outcome, cut.time_ns))
        return spans
