"""What a real broker cannot readily be made to do, and what the fuzzer found."""

import math

import pytest

from support.fleet import reset
from support.recordings import header
from tracer import Batch, End, InputError, records
from tracer.fleet import order
from tracer.fleet.messages import Packer, Unpacker
from tracer.fleet.order import WallOrder

UNKNOWN_LOSS = records.Lost(time_ns=None, where="broker")


def messages(count):
    packer, one = Packer("s"), header()
    ends = [*[None] * (count - 1), End(time_ns=9)]
    return [packer.pack(Batch([reset(n)], header=one, end=end)) for n, end in enumerate(ends)]


def unpack(unpacker, *chosen):
    return [record for one in chosen for batch in unpacker.unpack(one, 0) for record in batch]


def test_a_missed_beginning_is_loss_only_if_messages_were_skipped():
    last, skipping = messages(3)[-1], Unpacker()
    skipping.after_gap = True
    assert unpack(Unpacker(), last) == [reset(2)]
    assert unpack(skipping, last) == [UNKNOWN_LOSS, reset(2)]


def test_a_trace_that_was_taken_for_dead_comes_back_without_a_duplicate():
    sent, unpacker = messages(5), Unpacker()
    unpack(unpacker, sent[0])
    assert [batch.end.complete for batch in unpacker.expire(1)] == [False]
    assert unpack(unpacker, sent[0], sent[1]) == [reset(1)]
    assert list(unpacker.expire(1))
    assert unpack(unpacker, sent[3]) == [UNKNOWN_LOSS, reset(3)]


def test_nothing_after_a_traces_end_is_read():
    (first,), other = messages(1), messages(2)[0]
    assert unpack(Unpacker(), first._replace(data=first.data + other.data)) == [reset(0)]


def test_a_message_of_another_trace_cuts_this_one_short_for_good():
    (first, second, third), unpacker, given = messages(3), Unpacker(), []
    unpack(unpacker, first)
    with pytest.raises(InputError, match="not kfd-tracer's"):
        given.extend(unpacker.unpack(second._replace(data=messages(2)[0].data, header_bytes=0), 0))
    assert [batch.end.complete for batch in given] == [False]
    assert unpack(unpacker, third) == []


def test_a_wrong_clock_delays_nobody_and_a_trace_keeps_its_order():
    ahead, held = header(start_unix_ns=2**62), WallOrder()
    held.put(Batch([reset(5), reset(3)], header=ahead), 0)
    held.put(Batch([reset(7)], header=header()), 0)
    assert not list(held.take(order.HOLD_SECONDS / 2))
    assert [r.time_ns for batch in held.take(order.HOLD_SECONDS) for r in batch] == [7, 5, 3]
    assert held.due == math.inf


def test_what_is_held_is_bounded(monkeypatch):
    monkeypatch.setattr(order, "MAX_BATCHES", 10)
    held = WallOrder()
    held.put(Batch(map(reset, range(30)), header=header()), 0)
    assert len(list(held.take(0))) == 20
