"""Puts spans into batches, each after the record that ends it. The same live and on reading.

`spans.py` has the rules. This module runs them over batches: through c/pair.c on whole columns, or
where that is not built, record by record.
"""

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from tracer import records
from tracer.kfd import native
from tracer.kfd.lines import TIMED_CODES, TIMED_COLUMNS
from tracer.kfd.spans import EVERYTHING, FAULTS, MAX_TRIGGERS, MIGRATIONS, STALLS, Cut, Spans
from tracer.records import Record
from tracer.records.base import OUTCOMES
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.kfd import EVICT_TRIGGERS, SPANS
from tracer.records.schema import CODES, enum_name
from tracer.records.table import Column, Table

MAX_TRACES = 16384  # being paired at once

_TABLES = {
    **dict.fromkeys(["fault_start", "fault_end"], FAULTS),
    **dict.fromkeys(["migrate_start", "migrate_end"], MIGRATIONS),
    **dict.fromkeys(["queue_evict", "queue_restore"], STALLS),
}
_EVENTS = tuple(kind for kind in TIMED_COLUMNS if kind.kind in _TABLES)
_CUTTERS = (records.Lost, records.Dropped, records.ProcessEnd, records.ProcessExit)
_RELEVANT = frozenset((*_EVENTS, *_CUTTERS))
_AT_END = Cut(EVERYTHING, "open")

# The columns that c/pair.c returns.
_SPAN_COLUMNS: dict[type[Record], tuple[str, ...]] = {
    kind: (*names, "duration_ns", "outcome")
    for kind, names in {
        records.PageFault: (*TIMED_COLUMNS[records.FaultStart], "resolution"),
        records.Migration: (*TIMED_COLUMNS[records.MigrateStart], "error"),
        records.Stall: ("time_ns", "pid", "gpu_id", "triggers", "retries"),
    }.items()
}
_TRIGGERS = struct.Struct(f"h{MAX_TRIGGERS}h")  # how many, then which
# A `Cut` for C: its GPU, pid and time; its tables and outcome; and which of the first three it has.
_CUT = struct.Struct("qqqhh???x")
_TIME_BYTES = 8  # every kind's first column is its time


def _cut(record: Record) -> Cut | None:
    """Return what a loss or an exit does to open spans. Other records do nothing to them."""
    match record:
        case records.Lost(kinds=None, gpu_id=gpu_id):
            return Cut(EVERYTHING, "orphaned", gpu_id=gpu_id)
        case records.Lost(kinds=kinds, gpu_id=gpu_id):
            tables = 0
            for kind in kinds or ():
                tables |= _TABLES.get(kind, 0)
            return Cut(tables, "orphaned", gpu_id=gpu_id)
        case records.Dropped():  # it does not say what
            return Cut(EVERYTHING, "orphaned")
        case records.ProcessEnd(tid=pid) | records.ProcessExit(pid=pid):
            return Cut(EVERYTHING, "exited", pid=pid, time_ns=record.time_ns)
    return None


class _Paired(NamedTuple):
    """A batch's order with its spans put in, and the tables of those spans."""

    order: bytes
    spans: Sequence[Table]


class _PythonPairer:
    def __init__(self) -> None:
        self._spans = Spans()

    def feed(self, batch: Batch, last: Cut | None) -> _Paired:
        relevant = iter(batch.only(_RELEVANT))
        codes = {CODES[kind] for kind in _RELEVANT}
        order = bytearray()
        spans: list[Record] = []
        for code in batch.order:
            order.append(code)
            if code in codes:
                for span in self._ended_by(next(relevant)):
                    order.append(CODES[type(span)])
                    spans.append(span)
        still_open = self._spans.cut(last) if last else []
        order += bytes(CODES[type(span)] for span in still_open)
        return _Paired(bytes(order), list(Batch(spans + still_open).tables.values()))

    def _ended_by(self, record: Record) -> Sequence[Record]:
        cut = _cut(record) if type(record) in _CUTTERS else None
        return self._spans.cut(cut) if cut else self._spans.after(record)


@functools.lru_cache(maxsize=1024)
def _trigger_names(numbers: tuple[int, ...]) -> tuple[str, ...]:
    count, *triggers = numbers
    return tuple(enum_name(EVICT_TRIGGERS, number) for number in triggers[:count])


def _pack(cut: Cut | None) -> bytes:
    if cut is None:
        return b""
    limits = cut.gpu_id, cut.pid, cut.time_ns
    values = [limit or 0 for limit in limits]
    given = [limit is not None for limit in limits]
    return _CUT.pack(*values, cut.tables, OUTCOMES.index(cut.outcome), *given)


class _NativePairer:
    def __init__(self) -> None:
        self._pairer = native.MODULE.Pairer(
            TIMED_CODES[: len(_EVENTS)],
            bytes(CODES[kind] for kind in _SPAN_COLUMNS),
            bytes(CODES[kind] for kind in _CUTTERS),
        )

    def feed(self, batch: Batch, last: Cut | None) -> _Paired:
        events = tuple(_columns_of(batch, kind) for kind in _EVENTS)
        cuts = b"".join(_pack(_cut(record)) for record in batch.records(*_CUTTERS))
        order, packed = self._pairer.feed(batch.order, events, cuts + _pack(last))
        tables = []
        for (kind, names), made in zip(_SPAN_COLUMNS.items(), packed, strict=True):
            if not made:
                continue
            columns: dict[str, Column] = dict(zip(names, made, strict=True))
            if kind is records.Stall:
                numbers = _TRIGGERS.iter_unpack(made[names.index("triggers")])
                columns["triggers"] = list(map(_trigger_names, numbers))
            tables.append(Table(kind, len(made[0]) // _TIME_BYTES, columns))
        return _Paired(order, tables)


def _columns_of(batch: Batch, kind: type[Record]) -> tuple[Column | None, ...] | None:
    if kind not in batch.tables:
        return None
    return tuple(map(batch.tables[kind].columns.get, TIMED_COLUMNS[kind]))


class Pairers:
    """A pairer for each trace. A trace's last batch also gets the spans that are still open."""

    def __init__(self) -> None:
        self._pairers: dict[Header, _PythonPairer | _NativePairer] = {}

    def feed(self, batch: Batch) -> list[Batch]:
        """Return the batch with its spans, after those of any trace that had to be given up."""
        if batch.is_paired:
            return [batch]
        # Spans that a source made itself are made again, so that none is there twice.
        if not batch.tables.keys().isdisjoint(SPANS):
            batch = batch.without(SPANS)
        given_up = []
        if batch.header not in self._pairers:
            if batch.tables.keys().isdisjoint(_EVENTS):
                return [batch]
            if len(self._pairers) >= MAX_TRACES:
                given_up = self._close(next(iter(self._pairers)), Cut(EVERYTHING, "orphaned"))
            self._pairers[batch.header] = _NativePairer() if native.MODULE else _PythonPairer()
        elif not batch.end and _RELEVANT.isdisjoint(batch.tables):
            return [batch]
        if batch.end:
            order, spans = self._pairers.pop(batch.header).feed(batch, _AT_END)
        else:
            order, spans = self._pairers[batch.header].feed(batch, None)
        return [*given_up, batch.with_tables([*batch.tables.values(), *spans], order)]

    def finish(self) -> list[Batch]:
        """Return the open spans of traces that never ended."""
        return [batch for header in list(self._pairers) for batch in self._close(header, _AT_END)]

    def _close(self, header: Header, cut: Cut) -> list[Batch]:
        order, spans = self._pairers.pop(header).feed(Batch(), cut)
        return [Batch.from_tables(spans, order, header=header)] if order else []
