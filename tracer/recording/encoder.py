"""Batches in, frames out."""

import os
from collections.abc import Iterator
from typing import Any

import attrs
import msgpack

from tracer.errors import OutputError
from tracer.recording import compression, frames, headers
from tracer.recording import tables as columns
from tracer.records import Lost
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.kfd import SPANS

FRAME_BYTES = 512 << 10


@attrs.define
class _Trace:
    name: str
    written: int = 0  # records so far, from which a reader counts those that it misses
    announced: bool = False


class Encoder:
    """Frames for any number of traces. Each frame names its own, so they may interleave."""

    def __init__(self, compress: bool = False) -> None:
        self._compress = compress
        self._traces: dict[Header, _Trace] = {}

    def encode(self, batch: Batch, *, repeated: bool = False) -> list[bytes]:
        """A header frame if it is due, the records without their spans, and any end frame.

        `repeated` marks context that an earlier file of the trace holds too.
        """
        trace = self._trace(batch.header)
        made = [] if trace.announced else [self.header_frame(batch.header)]
        trace.announced = True
        if events := batch.without(SPANS):
            made += self._records(trace, events, repeated)
        if batch.end:
            del self._traces[batch.header]
            made.append(self._end(trace, time_ns=batch.end.time_ns, complete=batch.end.complete))
        return made

    def header_frame(self, header: Header) -> bytes:
        body = self._body("header", self._trace(header), **headers.pack(header))
        if len(body) > frames.MAX_BODY:
            raise OutputError("the header is too large for a frame: describe less in its settings")
        return self._frame(body)

    def continued(self) -> list[bytes]:
        """End a file whose traces go on in the next, which then starts with their headers."""
        announced = [trace for trace in self._traces.values() if trace.announced]
        for trace in announced:
            trace.announced = False
        return [self._end(t, time_ns=None, complete=True, continued=True) for t in announced]

    def _trace(self, header: Header) -> _Trace:
        if header not in self._traces:
            self._traces[header] = _Trace(header.trace_id or os.urandom(8).hex())
        return self._traces[header]

    def _end(self, trace: _Trace, **fields: Any) -> bytes:
        return self._frame(self._body("end", trace, **fields))

    def _records(self, trace: _Trace, batch: Batch, repeated: bool) -> Iterator[bytes]:
        parts = max(
            round(batch.size_bytes() / FRAME_BYTES), -(-len(batch) // columns.MAX_RECORDS), 1
        )
        marks = {"repeated": True} if repeated else {}
        for piece in batch.pieces(-(-len(batch) // parts)):
            packed = columns.pack(piece, shuffled=self._compress)
            body = self._body("records", trace, **marks, **packed)
            if len(body) <= frames.MAX_BODY:
                trace.written += 0 if repeated else len(piece)
                yield self._frame(body)
            elif len(piece) > 1:
                for half in piece.pieces(-(-len(piece) // 2)):
                    yield from self._records(trace, half, repeated)
            else:
                (record,) = piece
                lost = Lost(
                    time_ns=record.time_ns, where="too_large", count=1, kinds=(record.kind,)
                )
                yield from self._records(trace, Batch([lost]), repeated)

    def _body(self, type_: str, trace: _Trace, **fields: Any) -> bytes:
        body = {"type": type_, "trace": trace.name, "position": trace.written, **fields}
        packed: bytes = msgpack.packb(body, unicode_errors="backslashreplace")
        return packed

    def _frame(self, body: bytes) -> bytes:
        frame = frames.wrap(body)
        return compression.compress(frame) if self._compress else frame
