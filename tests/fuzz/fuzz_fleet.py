"""A broker's URL, and any sequence of messages, sound, altered, repeated or missing."""

import contextlib
import itertools
import math
import random

from tracer import Batch, End, Header, InputError, records
from tracer.fleet.broker import Broker
from tracer.fleet.messages import Packer, Unpacker
from tracer.fleet.order import WallOrder
from tracer.sinks.metrics import _render
from tracer.sinks.series import Series


def _messages():
    packer, made = Packer("s"), []
    headers = [Header(trace_id=name, host=name, start_ns=0, start_unix_ns=0) for name in "ab"]
    for turn, header in itertools.product(range(4), headers):
        events = [
            records.Process(time_ns=turn, pid=turn, name="x"),
            records.QueueEvict(time_ns=turn, pid=turn, gpu_id=1, trigger="svm"),
        ]
        end = End(time_ns=9) if turn == 3 else None
        made += [packer.pack(Batch(events, header=header, end=end)), *packer.contexts()[:1]]
    return made


MESSAGES = _messages()


def seeds():
    urls = [b"nats://u:p@a:1,b/s", b"tls://t@[::1]"]
    return urls + [random.Random(seed).randbytes(60) for seed in range(40)]


def check(data):
    with contextlib.suppress(ValueError):
        assert "@" not in str(Broker(data.decode("utf-8", "surrogateescape")))
    unpacker, order, series, given = Unpacker(), WallOrder(), Series(2), []
    is_sound = True
    for now, (which, change, place) in enumerate(zip(*[iter(data)] * 3, strict=False)):
        message = MESSAGES[which % len(MESSAGES)]
        other = MESSAGES[place % len(MESSAGES)]
        changes = [
            {"data": message.data[: place * 3]},
            {"data": message.data[:place] + data + message.data[place:]},
            {"data": other.data},
            {"data": message.data + other.data},
            {"number": place},
            {"header_bytes": place},
        ]
        if change < len(changes):
            message, is_sound = message._replace(**changes[change]), False
        with contextlib.suppress(InputError):
            for batch in unpacker.unpack(message, now):
                order.put(batch, now)
        for batch in unpacker.expire(now - 1 if change == 255 else -1):
            order.put(batch, now)
        given += order.take(now)
    given += [*order.take(math.inf), *unpacker.stop()]
    for batch in given:
        series.add(batch, 0)
    _render(series.snapshot(10**10, lambda header: 0))
    ended = [batch.header for batch in given if batch.end]
    assert len(ended) == len(set(ended)) and set(ended) == {batch.header for batch in given}
    if is_sound:
        events = [(b.header.host, r) for b in given for r in b.records(records.QueueEvict)]
        assert len(events) == len(set(events))
