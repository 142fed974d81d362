"""The rules that pair events into spans. This is the readable reference for c/pair.c."""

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

MAX_OPEN = 65536  # of each kind; past that, the oldest is orphaned
MAX_AGE_NS = 600 * 10**9  # of a fault or migration. A stall may last for ever.
MAX_TRIGGERS = 8

FAULTS, MIGRATIONS, STALLS, EVERYTHING = 1, 2, 4, 7


class Cut(NamedTuple):
    """Ends the open spans of some `tables`, because of a loss, an exit or the end of the trace."""

    tables: int
    outcome: str
    gpu_id: int | None = None
    pid: int | None = None
    time_ns: int | None = None  # of an exit, which spares what began later under the same pid


@attrs.define
class _Stopped:
    time_ns: int
    pid: int
    gpu_id: int
    triggers: list[str] = attrs.Factory(list)
    depth: int = 0
    retries: int = 0


_Start = FaultStart | MigrateStart | _Stopped


def _span(start: _Start, outcome: str, end_ns: int | None = None, **end: Any) -> Record:
    duration_ns = None if end_ns is None else min(max(end_ns - start.time_ns, 0), 2**63 - 1)
    fields = attrs.asdict(start, recurse=False)
    fields.update(outcome=outcome, duration_ns=duration_ns)
    if isinstance(start, _Stopped):
        del fields["depth"]
        fields["triggers"] = tuple(start.triggers)
        return Stall(**fields)
    return (PageFault if isinstance(start, FaultStart) else Migration)(**fields, **end)


def _gpu(start: _Start) -> int:
    """The GPU whose descriptor carried it."""
    return (
        (start.src_gpu_id or start.dst_gpu_id) if isinstance(start, MigrateStart) else start.gpu_id
    )


class Spans:
    def __init__(self) -> None:
        self._open: dict[int, OrderedDict[tuple[Any, ...], Any]] = {
            table: OrderedDict() for table in (FAULTS, MIGRATIONS, STALLS)
        }

    def after(self, event: Record) -> Sequence[Record]:
        """The spans that this event ends."""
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
            name = "resolution" if isinstance(event, FaultEnd) else "error"
            yield _span(start, "complete", event.time_ns, **{name: getattr(event, name)})
            return
        if start:
            yield _span(start, "orphaned")

    def _evict(self, event: QueueEvict) -> Iterator[Record]:
        stalls, key = self._open[STALLS], (event.pid, event.gpu_id)
        if key not in stalls:
            if len(stalls) >= MAX_OPEN:
                yield _span(stalls.popitem(last=False)[1], "orphaned")
            stalls[key] = _Stopped(event.time_ns, event.pid, event.gpu_id)
        stall = stalls[key]
        stall.depth += 1  # evictions nest, and the queues run again after the last restore
        if event.trigger not in stall.triggers and len(stall.triggers) < MAX_TRIGGERS:
            stall.triggers.append(event.trigger)

    def _restore(self, event: QueueRestore) -> Iterator[Record]:
        stalls, key = self._open[STALLS], (event.pid, event.gpu_id)
        if (stall := stalls.get(key)) is None:
            return  # tracing began in mid-stall, or the eviction was lost
        if event.rescheduled:
            stall.retries += 1
        else:
            stall.depth -= 1
            if not stall.depth:
                yield _span(stalls.pop(key), "complete", event.time_ns)

    def cut(self, cut: Cut) -> list[Record]:
        spans = []
        for table, starts in self._open.items():
            for key, start in list(starts.items()) if table & cut.tables else ():
                if (
                    cut.gpu_id in (None, _gpu(start))
                    and cut.pid in (None, start.pid)
                    and (cut.time_ns is None or start.time_ns <= cut.time_ns)
                ):
                    spans.append(_span(starts.pop(key), cut.outcome, cut.time_ns))
        return spans
