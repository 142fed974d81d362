"""Batches as a broker's messages, and back. See "On the wire" in docs/fleet.md.

Every message starts with its trace's header frame, so a reader can begin at any of them.
There are two topics. "records" messages carry the trace. "context" messages repeat now and then who
its processes are, for a reader that began late or has missed some; any other reader ignores them.
"""

import math
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from tracer.errors import InputError
from tracer.recording.compression import ZSTD
from tracer.recording.context import Context
from tracer.recording.encoder import Encoder
from tracer.recording.parser import Parser
from tracer.records import Lost
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.roles import CONTEXT

# Before compression. A broker takes 1 MiB unless it is told otherwise.
RECORDS_BYTES = 256 << 10
CONTEXT_BYTES = 128 << 10
MAX_TRACES = 16384
MAX_FINISHED = 65536

WHERE = "broker"


class Message(NamedTuple):
    """`number` counts a trace's messages from 1. `data[:header_bytes]` is the header frame."""

    subject: str
    number: int
    header_bytes: int
    data: bytes

    @property
    def key(self) -> str:
        """The random part of the subject, which all the messages of one trace share."""
        return self.subject.rsplit(".", 2)[-2]

    @property
    def is_context(self) -> bool:
        """Whether it only repeats records that describe things."""
        return self.subject.endswith(".context")


@attrs.define
class _Outgoing:
    subject: str
    context: Context = attrs.Factory(Context)
    number: int = 0


class Packer:
    """The publishing side, for any number of traces."""

    def __init__(self, stream: str) -> None:
        self._stream = stream
        self._encoder = Encoder(compress=True)
        self._traces: dict[Header, _Outgoing] = {}

    def pack(self, batch: Batch) -> Message:
        """Return the message for a batch, which should hold `RECORDS_BYTES` at most."""
        message = self._message(batch, "records")
        self.note(batch)
        return message

    def note(self, batch: Batch) -> None:
        """Take in the context of a batch, which may be one that is not sent."""
        if batch.header in self._traces:
            self._traces[batch.header].context.learn(batch)

    def contexts(self) -> list[Message]:
        """Return each trace's context message, which also shows that it is still running."""
        return [
            self._message(trace.context.batch(header, CONTEXT_BYTES), "context")
            for header, trace in self._traces.items()
        ]

    def _message(self, batch: Batch, topic: str) -> Message:
        header = batch.header
        if header not in self._traces:
            host = re.sub(r"[^A-Za-z0-9_-]", "_", (header.host or "unknown")[:64])
            self._traces[header] = _Outgoing(f"{self._stream}.{host}.{os.urandom(8).hex()}")
        trace = self._traces.pop(header) if batch.end else self._traces[header]
        trace.number += 1
        frames = []
        if trace.number > 1:  # the encoder gives a trace's first header frame by itself
            frames.append(self._encoder.header_frame(header))
        frames += self._encoder.encode(batch, repeated=topic == "context")
        return Message(f"{trace.subject}.{topic}", trace.number, len(frames[0]), b"".join(frames))


@attrs.define
class _Incoming:
    parser: Parser
    number: int = 0  # of its last message
    heard: float = 0  # when that came
    header: Header | None = None
    # The context that has been passed on since a late start or a gap. The next context message
    # supplies the rest. None while nothing is missing.
    heard_of: Context | None = None


class Unpacker:
    """The reading side. It gives each record once, and `Lost` for those that never came.

    Set `after_gap` once messages have been skipped: a trace may then have lost its beginning.
    """

    def __init__(self) -> None:
        self.after_gap = False
        self._traces: dict[str, _Incoming] = {}  # the longest silent first
        self._finished: dict[str, float] = {}  # the number of the last message

    def unpack(self, message: Message, now: float) -> Iterator[Batch]:
        """Yield a message's batches. If it is unreadable, end its trace and raise InputError."""
        key = message.key
        trace = self._traces.get(key)
        last = trace.number if trace else self._finished.get(key, 0)
        if message.number <= last:  # sent again after the broker had stopped watching for that
            return
        if not message.data.startswith(ZSTD):
            raise foreign(message.subject)
        if trace is None and len(self._traces) >= MAX_TRACES:
            yield from self._finish(next(iter(self._traces)))
        trace = self._traces.pop(key, None) or _Incoming(_parser(message))
        self._traces[key] = trace
        # A trace that we had not met may simply have begun before our reading did.
        should_have_met_it = last > 0 or self.after_gap
        lost_its_start = not trace.header and message.number > last + 1 and should_have_met_it
        if message.number != trace.number + 1:
            trace.heard_of = trace.heard_of or Context()
        trace.number, trace.heard = message.number, now
        try:
            for batch in self._read(trace, message):
                yield batch
                if lost_its_start:  # the batch just given was its header
                    lost_its_start = False
                    yield Batch([Lost(time_ns=None, where=WHERE)], header=batch.header)
        except InputError:  # which leaves its parser in the middle of a message
            yield from self._finish(key)
            self._forget(key, math.inf)
            raise

    def expire(self, before: float) -> Iterator[Batch]:
        """End, as cut short, the traces that were last heard from before this time."""
        while self._traces and next(iter(self._traces.values())).heard < before:
            yield from self._finish(next(iter(self._traces)))

    def stop(self) -> Iterator[Batch]:
        """End every trace where we have got to."""
        for batch in self.expire(math.inf):
            end = batch.end and attrs.evolve(batch.end, complete=True)
            yield batch.with_origin(batch.header, end)

    def _read(self, trace: _Incoming, message: Message) -> Iterator[Batch]:
        # A known header is slow to parse again, and says nothing but its position.
        skip = message.header_bytes if trace.header and not message.is_context else 0
        for batch in trace.parser.feed(message.data[skip:]):
            trace.header = trace.header or batch.header
            if batch.header is not trace.header:
                raise foreign(message.subject)
            if message.is_context and batch and not batch.count(Lost):
                continue
            if trace.heard_of:
                trace.heard_of.learn(batch)
            if batch.end:
                self._forget(message.key, math.inf)
                yield batch
                return
            yield batch
        if message.is_context and trace.heard_of and trace.header:
            known, trace.heard_of = trace.heard_of, None
            for batch in _parser(message).feed(message.data):
                news = [r for r in batch.records(*CONTEXT) if not known.knows(r)]
                if news:
                    yield Batch(news, header=trace.header)

    def _finish(self, key: str) -> list[Batch]:
        trace = self._traces[key]
        self._forget(key, trace.number)
        return [
            batch for batch in trace.parser.finish(stopped=True) if batch.header is trace.header
        ]

    def _forget(self, key: str, number: float) -> None:
        """Drop a trace, and from now on ignore its messages up to this number."""
        self._traces.pop(key, None)
        self._finished[key] = number
        if len(self._finished) > MAX_FINISHED:
            del self._finished[next(iter(self._finished))]


def _parser(message: Message) -> Parser:
    return Parser(f"the trace on {message.subject[:200]}", where=WHERE, headerless=False)


def foreign(place: str) -> InputError:
    """Build the error for messages that another program has put in our stream."""
    return InputError(
        f"messages on {place[:200]} are not kfd-tracer's, and are skipped",
        remedy="keep other publishers off this stream",
    )
