"""Batches in, frames out."""

import math
import os
from collections.abc import Iterator
from typing import Any

import attrs

from tracer.errors import OutputError
from tracer.recording import bodies, compression, frames, headers, tables, times
from tracer.records import Lost
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.kfd import SPANS

FRAME_BYTES = 512 << 10


@attrs.define
class _Progress:
    """How far one trace has been written."""

    name: str
    written: int = 0  # records so far, from which a reader counts those that it misses
    latest_ns: int | None = None  # of those
    announced: bool = False  # whether this file has its header


class Encoder:
    """Frames for any number of traces. Each frame names its own, so they may interleave."""

    def __init__(self, compress: bool = False) -> None:
        self._compress = compress
        self._traces: dict[Header, _Progress] = {}

    def encode(self, batch: Batch, *, repeated: bool = False) -> list[bytes]:
        """Return a header frame if it is due, the records without their spans, and any end frame.

        `repeated` marks context that an earlier file of the trace holds too.
        """
        trace = self._trace(batch.header)
        made = [] if trace.announced else [self.header_frame(batch.header)]
        trace.announced = True
        events = batch.without(SPANS)
        if events:
            made += self._records(trace, events, repeated)
            if not repeated:
                trace.latest_ns = times.latest_ns(events, trace.latest_ns)
        if batch.end:
            del self._traces[batch.header]
            made.append(self._end(trace, time_ns=batch.end.time_ns, complete=batch.end.complete))
        return made

    def header_frame(self, header: Header) -> bytes:
        """Return the frame with which a reader can join the trace at this point."""
        trace = self._trace(header)
        fields = headers.pack(header)
        if trace.latest_ns is not None:
            fields["since_ns"] = trace.latest_ns
        body = self._body("header", trace, **fields)
        if len(body) > frames.MAX_BODY:
            raise OutputError(
                "the header is too large for a frame", remedy="describe less in its settings"
            )
        return self._frame(body)

    def continued(self) -> list[bytes]:
        """End a file whose traces go on in the next, which then starts with their headers."""
        announced = [trace for trace in self._traces.values() if trace.announced]
        for trace in announced:
            trace.announced = False
        return [self._end(t, time_ns=None, complete=True, continued=True) for t in announced]

    def give_up(self, batch: Batch) -> None:
        """Note a batch that could not be written, so that its trace begins anew after it.

        The caller reports the loss. Positions start again, or a reader would count it twice.
        """
        for trace in self._traces.values():
            trace.written, trace.announced = 0, False
        trace = self._trace(batch.header)
        trace.latest_ns = times.latest_ns(batch, trace.latest_ns)

    def _trace(self, header: Header) -> _Progress:
        if header not in self._traces:
            self._traces[header] = _Progress(header.trace_id or os.urandom(8).hex())
        return self._traces[header]

    def _end(self, trace: _Progress, **fields: Any) -> bytes:
        return self._frame(self._body("end", trace, **fields))

    def _records(self, trace: _Progress, batch: Batch, repeated: bool) -> Iterator[bytes]:
        by_size = round(batch.size_bytes() / FRAME_BYTES)
        parts = max(by_size, math.ceil(len(batch) / tables.MAX_RECORDS))
        marks = {"repeated": True} if repeated else {}
        for piece in batch.pieces(math.ceil(len(batch) / parts)):
            packed = tables.pack(piece, shuffled=self._compress)
            body = self._body("records", trace, **marks, **packed)
            if len(body) <= frames.MAX_BODY:
                if not repeated:
                    trace.written += len(piece)
                yield self._frame(body)
            elif len(piece) > 1:
                for half in piece.pieces(math.ceil(len(piece) / 2)):
                    yield from self._records(trace, half, repeated)
            else:
                (record,) = piece
                lost = Lost(
                    time_ns=record.time_ns, where="too_large", count=1, kinds=(record.kind,)
                )
                yield from self._records(trace, Batch([lost]), repeated)

    def _body(self, type_: str, trace: _Progress, **fields: Any) -> bytes:
        return bodies.encode(
            {"type": type_, "trace": trace.name, "position": trace.written, **fields}
        )

    def _frame(self, body: bytes) -> bytes:
        frame = frames.wrap(body)
        return compression.compress(frame) if self._compress else frame
