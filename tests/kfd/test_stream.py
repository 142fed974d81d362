"""What a descriptor's reads mean, with and without the pump between."""

import contextlib
import os
import select

import pytest

from support import need, open_fds
from support.standin import wait_until
from tracer import records as r
from tracer.kfd import native
from tracer.kfd.decoder import Decoder
from tracer.kfd.device import LANES
from tracer.kfd.pump import Pump
from tracer.kfd.stream import Capacity, Echoes, Stream

FAULTS, _, _, QUEUES, _, VM_FAULTS, STARTS, _ = LANES
LINE = b"7 1000000000 -4242 @7f3a1c2(a) R\n"  # 33 bytes


def read(lane, *reads, minor=17):
    decoder = Decoder(4096)
    stream = Stream(10, lane, decoder, Capacity((1, minor)), Echoes())
    for data in reads:
        stream.feed_read(data)
    stream.finish()
    return list(decoder.take())


def losses(records):
    return [index for index, record in enumerate(records) if isinstance(record, r.Lost)]


@pytest.mark.parametrize(
    ("minor", "counts", "lost"),
    [
        (17, [28], False),  # 924 bytes, so the longest line still had room
        (17, [29], True),
        (23, [31], False),
        (23, [245], False),
        (23, [246], True),
        (17, [40, 31], False),  # the first read shows that the queue is the large one
    ],
)
def test_loss_is_suspected_when_a_line_might_not_have_fitted(minor, counts, lost):
    records = read(FAULTS, *(LINE * count for count in counts), minor=minor)
    assert losses(records) == ([sum(counts)] if lost else [])


def test_a_suspected_loss_has_no_count_and_names_its_gpu_and_kinds():
    lost = read(FAULTS, LINE * 31)[-1]
    assert (lost.count, lost.gpu_id, lost.kinds) == (None, 10, ("fault_start", "fault_end"))


def test_a_short_line_may_have_got_in_after_a_dropped_one():
    records = read(QUEUES, b"9 1000000000 -4242 a 1\n" * 43 + b"9 10 -4242 a 1\n" + b"a 1 -42 a\n")
    assert losses(records) == [44, 46]


def test_a_real_restores_nul_and_a_split_line_decode():
    assert read(QUEUES, b"a 5 -7 a \0\na 6 -", b"7 a \0\n") == [
        r.QueueRestore(time_ns=time_ns, pid=7, gpu_id=10) for time_ns in (5, 6)
    ]


@pytest.mark.parametrize(
    "name", ["x\n3 1 job hang", "\n9 1 -1 a 1", "\ne 1 -1 9", "a\n\nb\n", "\n2 1:1"]
)
def test_a_name_with_a_newline_forges_nothing(name):
    first, second = read(VM_FAULTS, f"1 7:{name}\n1 8:next\n".encode())
    assert (first.kind, first.name, second.name) == ("vm_fault", name, "next")


def test_a_line_that_comes_on_two_descriptors_counts_once():
    decoder, capacity, echoes = Decoder(4096), Capacity((1, 17)), Echoes()
    for _ in range(2):
        Stream(10, STARTS, decoder, capacity, echoes).feed_read(b"c 7 app\nc 7 app\n")
    assert decoder.take().count(r.ProcessStart) == 2


@contextlib.contextmanager
def pumped(queue_bytes, buffer_bytes):
    need(native.MODULE, "the C part is not built")
    before, (ours, theirs) = open_fds(), os.pipe()
    with open(ours, "rb", 0), open(theirs, "wb", 0) as pipe:

        def send(data):
            pipe.write(data)
            wait_until(lambda: not select.select([ours], [], [], 0)[0])

        with contextlib.closing(Pump([ours], queue_bytes, buffer_bytes)) as pump:
            yield pump, send, pipe
    assert open_fds() == before


def test_the_pump_joins_short_reads_and_keeps_long_ones_apart():
    with pumped(1024, 1 << 20) as (pump, send, _):
        for count in 20, 20, 30, 1:
            send(LINE * count)
        pump.stop()
        assert [(len(p.data) // 33, p.is_one_read) for p in pump.take()] == [
            (40, False),
            (30, True),
            (1, False),
        ]


def test_the_pump_counts_its_own_overflow():
    with pumped(8192, 10_000) as (pump, send, _):
        for count in [100] * 9 + [247]:
            send(LINE * count)
        pump.stop()
        pieces = pump.take()
        assert sum(len(piece.data) // 33 + piece.dropped for piece in pieces) == 1147
        assert pieces[-1].dropped > 247
        assert pieces[-1].dropped_long_read


def test_on_a_pipe_the_pump_waits_and_can_still_be_stopped():
    with pumped(None, 4096) as (pump, send, pipe):
        send(LINE * 200)
        send(LINE * 200)  # it holds this one, and waits for room
        pipe.write(LINE)
        taken = bytearray()
        wait_until(
            lambda: taken.extend(b"".join(p.data for p in pump.take())) or len(taken) >= 401 * 33
        )
        assert taken == LINE * 401
        send(LINE * 200)
        send(LINE * 200)
