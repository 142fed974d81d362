"""Frames' bodies in, batches out: which trace each belongs to, and what is missing between them."""

import itertools
from collections.abc import Iterator
from typing import Any

import attrs
import msgpack

from tracer.errors import InputError
from tracer.recording import headers
from tracer.recording import tables as columns
from tracer.recording.tables import Malformed, expect
from tracer.records import Lost
from tracer.records.batch import Batch
from tracer.records.header import End, Header
from tracer.records.schema import DTYPES

MAX_TRACES = 16384  # begun and not ended
MAX_MAPS = 2 * columns.MAX_RECORDS  # in one frame, where each may take one byte


@attrs.define
class _Trace:
    header: Header
    position: int | None  # of the next record, where that is known
    latest_ns: int | None = None
    continued: bool = False  # its file has ended, and it goes on in another
    has_context: bool = False  # so the records that a new file repeats are not needed
    after_damage: bool = False


def _unpack(body: bytes) -> dict[str, Any]:
    maps = itertools.count()

    def counted(value: dict[str, Any]) -> dict[str, Any]:
        if next(maps) > MAX_MAPS:
            raise Malformed
        return value

    try:
        value = msgpack.unpackb(
            body, use_list=False, unicode_errors="backslashreplace", object_hook=counted
        )
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException):
        raise Malformed from None
    return value if type(value) is dict else {}


def _time(value: Any) -> int | None:
    if expect(value, int, None) is not None and abs(value) >= 2**63:
        raise Malformed
    time_ns: int | None = value
    return time_ns


class Traces:
    """The traces that are being read. One of these lasts over all the files of a reading.

    `missing` counts the records that frames' positions show to be absent, and `cut_short` the
    traces that never ended. With `headerless` off, a trace is skipped until its header comes.
    """

    def __init__(self, where: str = "file", *, headerless: bool = True) -> None:
        self.missing = self.cut_short = 0
        self._where, self._headerless = where, headerless
        self._open: dict[str, _Trace] = {}

    def __len__(self) -> int:
        return sum(not trace.continued for trace in self._open.values())

    def take(self, packed: bytes, name: str) -> list[Batch]:
        """Raises Malformed before it has changed anything."""
        body = _unpack(packed)
        if (type_ := body.get("type")) not in ("header", "records", "end"):
            return []
        if type_ == "header":
            self._check_version(body, name)
        key, position = expect(body.get("trace"), str), expect(body.get("position"), int)
        if not 0 <= position < 2**62:
            raise Malformed
        if type_ == "header":
            return list(self._header(key, position, headers.unpack(body)))
        if type_ == "records":
            batch, count = columns.unpack(body), len(body["order"])
            return list(self._records(key, position, batch, 0 if body.get("repeated") else count))
        end = End(time_ns=_time(body.get("time_ns")), complete=bool(body.get("complete", True)))
        return list(self._end(key, position, None if body.get("continued") else end))

    def _check_version(self, body: dict[str, Any], name: str) -> None:
        major = expect(next(iter(expect(body.get("version"), tuple)), None), int)
        if major > headers.FORMAT[0]:
            raise InputError(
                f"{name} is in format {major}, and this kfd-tracer reads up to "
                f"{headers.FORMAT[0]}: upgrade kfd-tracer"
            )

    def _begin(self, key: str, header: Header, position: int | None) -> Iterator[Batch]:
        if len(self._open) >= MAX_TRACES:
            yield from self._close(next(iter(self._open)))
        self._open[key] = _Trace(header, position, header.start_ns)
        yield Batch(header=header)

    def _header(self, key: str, position: int, header: Header) -> Iterator[Batch]:
        trace = self._open.get(key)
        if trace and trace.continued and position < (trace.position or 0):
            yield from self._close(key)  # its files were given out of order
        if key not in self._open:
            yield from self._begin(key, header, position)
        elif trace and trace.continued:
            trace.continued = False
            yield from self._reach(trace, position)

    def _records(self, key: str, position: int, batch: Batch, count: int) -> Iterator[Batch]:
        if key not in self._open:
            if not self._headerless:
                return
            yield from self._begin(key, Header(trace_id=key), None)
        trace = self._open[key]
        trace.continued = False
        if position < (trace.position or 0):
            return  # sent twice
        yield from self._reach(trace, position)
        if count or not trace.has_context:
            trace.position = position + count
            trace.has_context |= bool(count)
            for table in batch.tables.values():
                if (last := table.numbers("time_ns")[-1]) != DTYPES["i8"][2]:
                    trace.latest_ns = max(last, trace.latest_ns or last)
            yield batch.with_origin(trace.header)

    def _end(self, key: str, position: int, end: End | None) -> Iterator[Batch]:
        if (trace := self._open.get(key)) is None:
            return
        yield from self._reach(trace, position)
        if end is None:
            trace.continued = True
        else:
            self.cut_short += not end.complete
            yield Batch(header=self._open.pop(key).header, end=end)

    def _reach(self, trace: _Trace, position: int) -> Iterator[Batch]:
        # Without its header we cannot know where in the trace this file began.
        count = None if trace.position is None else position - trace.position
        if position and (count is None or count > 0):
            self.missing += count or 0
            trace.has_context = False
            yield self._lost(trace, count)
        trace.position, trace.after_damage = max(position, trace.position or 0), False

    def _lost(self, trace: _Trace, count: int | None) -> Batch:
        lost = Lost(time_ns=trace.latest_ns, where=self._where, count=count)
        return Batch([lost], header=trace.header)

    def damage(self) -> None:
        """Each trace's next frame will show what this cost it. One with none may have lost any."""
        for trace in self._open.values():
            trace.after_damage = not trace.continued

    def _close(self, key: str) -> Iterator[Batch]:
        trace = self._open.pop(key)
        if trace.after_damage:
            yield self._lost(trace, None)
        self.cut_short += not trace.continued
        yield Batch(header=trace.header, end=End(time_ns=trace.latest_ns, complete=trace.continued))

    def close(self, *, continued_too: bool) -> Iterator[Batch]:
        """End the traces that have no end frame."""
        for key, trace in list(self._open.items()):
            if continued_too or not trace.continued:
                yield from self._close(key)
