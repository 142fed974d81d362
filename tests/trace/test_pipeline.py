"""The nursery, its channels and its shutdown, with sources and sinks written as a user would."""

import os
import sys

import pytest
import trio

import tracer
from support import open_fds, recordings
from tracer import records as r
from tracer.testing import SimulatedGpu
from tracer.trace.channels import MAX_RECORDS


def evict(time_ns, pid=7, gpu_id=10):
    return r.QueueEvict(time_ns=time_ns, pid=pid, gpu_id=gpu_id, trigger="svm")


def restore(time_ns, pid=7, gpu_id=10):
    return r.QueueRestore(time_ns=time_ns, pid=pid, gpu_id=gpu_id)


def sending(*records):
    async def source(feed):
        await feed.send(records)

    return source


def collecting(into):
    async def sink(batches):
        async for batch in batches:
            into.extend(batch)

    return sink


def read(path, *kinds):
    with tracer.read(path) as recording:
        return list(recording.records(*kinds)), recording.complete


async def test_a_file_a_sink_and_a_subscriber_get_the_same_records(tmp_path):
    sunk, sinks = [], [tracer.sinks.File(tmp_path / "a.msgpack")]
    async with (
        tracer.open_trace(
            sources=[SimulatedGpu(paced=False)], sinks=[*sinks, collecting(sunk)]
        ) as trace,
        trace.subscribe() as everything,
    ):
        subscribed = [record async for record in everything]
    assert read(tmp_path / "a.msgpack") == (sunk, True)
    assert subscribed == sunk
    assert [(s.duration_ns, s.retries) for s in sunk if s.kind == "stall"] == [
        (1_200_000_000, 2)
    ] * 2
    assert trace.header.simulated
    assert all(gpu.simulated for gpu in trace.header.gpus)


@pytest.mark.parametrize(
    ("filters", "starts"),
    [
        ({}, [1, 2, 3]),
        ({"pid": 8}, [2]),
        ({"gpu_id": [11, 12]}, [3]),
        ({"min_duration_ns": 20}, [2, 3]),
    ],
)
async def test_subscribing_with_filters(filters, starts):
    source = sending(evict(1), evict(2, pid=8), evict(3, gpu_id=11), restore(9), restore(22, pid=8))
    async with (
        tracer.open_trace(sources=[source]) as trace,
        trace.subscribe(r.Stall, **filters) as stalls,
    ):
        assert [stall.time_ns async for stall in stalls] == starts


async def test_a_slow_sink_is_told_what_it_missed_and_holds_up_nobody():
    batch, release, fast, counts = (
        tracer.Batch([r.Unknown(time_ns=1, text="x")] * 10_000),
        trio.Event(),
        [],
        [],
    )

    async def source(feed):
        await feed.wait_running()
        for _ in range(40):
            feed.send_nowait(batch)
            await trio.lowlevel.checkpoint()
        release.set()

    async def keeps_up(batches):
        fast.extend([len(batch) async for batch in batches])

    async def slow(batches):
        await release.wait()
        async for batch in batches:
            counts.append((batch.count(r.Unknown), sum(x.count for x in batch.records(r.Lost))))

    async with tracer.open_trace(sources=[source], sinks=[keeps_up, slow]) as trace:
        await trace.wait()
    received, lost = map(sum, zip(*counts, strict=True))
    assert (sum(fast), received, lost) == (400_000, MAX_RECORDS, 400_000 - MAX_RECORDS)


async def test_a_loss_among_what_a_sink_missed_is_still_told():
    losses = [r.Lost(time_ns=1, where="pump", count=7), r.Lost(time_ns=1, where="driver")]
    sunk = []

    async def source(feed):
        await feed.wait_running()
        feed.send_nowait(tracer.Batch([r.Unknown(time_ns=1, text="x")] * MAX_RECORDS))
        for _ in range(2):
            feed.send_nowait([r.Unknown(time_ns=1, text="x"), *losses])

    async def sink(batches):
        async for batch in batches:
            sunk.extend((lost.where, lost.count) for lost in batch.records(r.Lost))

    async with tracer.open_trace(sources=[source], sinks=[sink]) as trace:
        await trace.wait()
    assert sunk == [("pump", 14), ("driver", None), ("sink", 2)]


async def test_a_replay_waits_for_a_slow_sink(tmp_path):
    (log := tmp_path / "a.log").write_bytes(b"b 1 -7 @1(1) a 1\n" * 400_000)
    counts = []

    async def slow(batches):
        async for batch in batches:
            counts.append(len(batch))
            await trio.sleep(0.002)

    async with tracer.open_trace(sources=[tracer.sources.Replay(log)], sinks=[slow]) as trace:
        await trace.wait()
    assert sum(counts) == 400_000


async def test_a_failed_sink_leaves_the_others_and_its_error_arrives_as_itself(tmp_path):
    failed = trio.Event()

    async def failing(batches):
        await anext(batches)
        failed.set()
        raise KeyError("mine")

    async def source(feed):
        await failed.wait()
        await feed.send([evict(1)])

    with pytest.raises(KeyError, match="mine"):
        sinks = [failing, tracer.sinks.File(tmp_path / "a.msgpack")]
        async with tracer.open_trace(sources=[source], sinks=sinks) as trace:
            await trace.wait()
    assert read(tmp_path / "a.msgpack", r.QueueEvict) == ([evict(1)], True)


async def test_a_hung_sink_is_given_up_and_the_file_is_whole(tmp_path):
    async def hung(batches):
        await trio.sleep_forever()

    before, sinks = open_fds(), [hung, tracer.sinks.File(tmp_path / "a.msgpack")]
    with pytest.raises(tracer.OutputError, match="the sink hung did not finish within 2 s"):
        async with tracer.open_trace(
            sources=[sending(evict(1))], sinks=sinks, shutdown_timeout=2
        ) as trace:
            await anext(trace.subscribe())
    assert read(tmp_path / "a.msgpack", r.QueueEvict) == ([evict(1)], True)
    assert open_fds() == before


async def test_a_stalled_file_system_holds_up_neither_the_trace_nor_its_end(tmp_path):
    os.mkfifo(path := tmp_path / "stalled")
    many = [evict(n) for n in range(20_000)]  # more than the pipe holds
    with (
        open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb"),
        pytest.raises(tracer.OutputError, match="the sink File did not finish"),
    ):
        async with tracer.open_trace(
            sources=[sending(*many)], sinks=[tracer.sinks.File(path)], shutdown_timeout=0.2
        ) as trace:
            evictions = trace.subscribe(r.QueueEvict)
            assert [await anext(evictions) for _ in many] == many


async def test_a_source_is_drained_once_more_when_it_is_stopped():
    async def source(feed):
        try:
            await trio.sleep_forever()
        finally:
            feed.send_nowait([evict(1)])

    sunk = []
    async with tracer.open_trace(sources=[source], sinks=[collecting(sunk)]):
        pass
    assert [(x.kind, getattr(x, "outcome", None)) for x in sunk] == [
        ("queue_evict", None),
        ("stall", "open"),
    ]


async def test_a_source_that_cannot_start_keeps_the_command_from_running(tmp_path):
    async def refused(feed, *, task_status):
        raise tracer.UnavailableError("no")

    with pytest.raises(tracer.UnavailableError, match="no"):
        async with tracer.open_trace(sources=[refused], command=["touch", tmp_path / "ran"]):
            pytest.fail("the block ran")
    assert os.listdir(tmp_path) == []


async def test_a_commands_status_and_exit_are_recorded():
    sunk, command = [], [sys.executable, "-c", "raise SystemExit(9)"]
    async with tracer.open_trace(
        sources=[sending()], sinks=[collecting(sunk)], command=command
    ) as trace:
        await trace.wait()
    assert (trace.exit_status, sunk[-1].exit_status, sunk[-1].pid) == (9, 9, trace.header.pid)


async def test_with_no_gpu_the_library_says_so_or_raises():
    if tracer.list_gpus():
        pytest.skip("this machine has an AMD GPU")
    async with tracer.open_trace() as trace:
        assert [notice.topic for notice in trace.notices] == ["no_gpu"]
    with pytest.raises(tracer.UnavailableError, match="no AMD GPU was found"):
        async with tracer.open_trace(sources=[tracer.sources.Kfd(required=True)]):
            pass


async def test_following_a_recording_to_its_end(tmp_path):
    whole = recordings.write(tmp_path / "whole", [evict(1), restore(5)]).read_bytes()
    (path := tmp_path / "growing").write_bytes(whole[:-30])
    async with tracer.open_trace(sources=[tracer.sources.Replay(path, follow=True)]) as trace:
        stalls = trace.subscribe(r.Stall)
        assert (await anext(stalls)).duration_ns == 4
        with open(path, "ab") as file:
            file.write(whole[-30:])
        assert [stall async for stall in stalls] == []


async def test_a_later_subscriber_gets_no_span_made_across_the_gap():
    send, receive = trio.open_memory_channel(0)

    async def source(feed):
        async for records in receive:
            await feed.send(records)

    async with tracer.open_trace(sources=[source]) as trace:
        async with trace.subscribe() as first:
            await send.send([evict(1)])
            await anext(first)
        for records in [restore(2)], []:
            await send.send(records)
        async with trace.subscribe(r.Stall) as stalls, send:
            await send.send([evict(10), restore(11)])
            assert (await anext(stalls)).time_ns == 10


async def test_the_trace_ends_with_its_only_sink_however_early():
    async def endless(feed):
        await trio.sleep_forever()

    async def done(batches):
        pass

    for subscribes in False, True:
        async with tracer.open_trace(sources=[endless], sinks=[done]) as trace:
            if subscribes:
                async with trace.subscribe():
                    await trio.lowlevel.checkpoint()
            with trio.fail_after(60):
                await trace.wait()


async def test_what_is_lost_before_the_start_is_counted():
    async def eager(feed):
        for n in range(5000):
            feed.send_nowait([r.Unknown(time_ns=n, text="x")])

    async with tracer.open_trace(sources=[eager]) as trace, trace.subscribe(r.Unknown) as lines:
        assert len([line async for line in lines]) + lines.lost == 5000


def test_a_subscription_that_is_dropped_holds_up_no_replay(tmp_path):
    (log := tmp_path / "a.log").write_bytes(b"b 1 -7 @1(1) a 1\n" * 200_000)
    with tracer.sync.open_trace(sources=[tracer.sources.Replay(log)]) as trace:
        assert next(trace.subscribe()).kind == "unmap"
        trace.wait()


def test_a_callers_mistakes_are_value_and_type_errors():
    with pytest.raises(ValueError, match="not among the driver's events"):
        tracer.sources.Kfd(kinds=[r.Counter])
    with pytest.raises(TypeError, match="reasons must be a tuple"):
        tracer.Batch([r.Throttle(time_ns=1, gpu_id=1, reasons=["a", 1], count=1)])
    with pytest.raises(ValueError, match="NUL"), tracer.sync.open_trace(command=["echo", "a\0"]):
        pass
    with pytest.raises(TypeError, match="pid cannot be None"):
        tracer.Batch([evict(1, pid=None)])
    with pytest.raises(ValueError, match="out of the range"):
        tracer.Batch([evict(1, pid=2**40)])
