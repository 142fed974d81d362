"""The sink and the source against a real nats-server."""

import asyncio
import contextlib
import math
import re
import shutil

import attrs
import nats
import pytest
import trio

import tracer
from support.fleet import (
    HOSTILE,
    TIMEOUT,
    Collector,
    NatsServer,
    check_cancellation_leaks_nothing,
    faults,
    feeding,
    reported_lost,
    reset,
    stall,
    until,
)
from support.recordings import header
from tracer import Batch, End, records, sinks, sources

PROCESS = records.Process(time_ns=0, pid=7, name="train", job="4242")


@contextlib.asynccontextmanager
async def following(url, **options):
    got = Collector()
    async with tracer.open_trace(sources=[sources.Nats(url, **options)], sinks=[got]):
        yield got


def publishing(url, relays=False, **options):
    return feeding(sinks.Nats(url, **{"linger": TIMEOUT} | options), relays=relays)


async def as_admin(broker, work):
    """Run `work(jetstream)` with a stock client."""

    async def run():
        async with await nats.connect(broker.url) as client:
            return await work(client.jetstream())

    return await trio.to_thread.run_sync(asyncio.run, run())


async def stored(jetstream):
    state = (await jetstream.stream_info("kfd-tracer")).state
    numbers = range(state.first_seq, state.last_seq + 1) if state.messages else ()
    return [await jetstream.get_msg("kfd-tracer", number) for number in numbers]


def make_stream(**limits):
    return lambda js: js.add_stream(name="kfd-tracer", subjects=["kfd-tracer.>"], **limits)


async def test_a_trace_arrives_whole_with_its_header_and_pairs_there(broker):
    sent = [PROCESS, *stall(1, 9), *faults(0, 60_000)]
    async with publishing(broker.url) as feed:
        await feed.send(sent)
    got = Collector()
    async with (
        tracer.open_trace(sources=[sources.Nats(broker.url)], sinks=[got]) as trace,
        trace.subscribe(records.Stall) as stalls,
    ):
        assert (await anext(stalls)).duration_ns == 8
        await until(got.ends)
    assert got.records() == sent
    (one,) = {batch.header for batch in got.batches}
    assert attrs.asdict(one) == attrs.asdict(feed._header)
    assert [end.complete for end in got.ends()] == [True]


async def test_the_messages_are_a_recording_and_a_hostile_host_is_one_token(broker, tmp_path):
    name = HOSTILE.replace("\udcff", "")
    async with publishing(f"{broker.url}/kfd-tracer", relays=True) as feed:
        await feed.send(Batch(faults(0, 30_000), header=header(host=name), end=End(time_ns=1)))
    messages = await as_admin(broker, stored)
    (subject,) = {message.subject for message in messages}
    assert re.fullmatch(r"kfd-tracer\.[\w-]+\.[0-9a-f]{16}\.records", subject, re.ASCII)
    for first in 0, len(messages) - 1:
        (path := tmp_path / "a.msgpack.zst").write_bytes(b"".join(m.data for m in messages[first:]))
        with tracer.read(path) as recording:
            found = list(recording.records(records.FaultStart))
            assert (recording.header.host, recording.complete) == (name, True)
        assert found == faults(0, 30_000)[-len(found) :]
        assert (len(found) == 30_000) == (first == 0)


async def test_hosts_come_in_the_order_of_the_wall_clock(broker, monkeypatch):
    monkeypatch.setattr("tracer.fleet.order.HOLD_SECONDS", 2)
    # One booted an hour before the other, and is published after it.
    early, late = header(host="early"), header(host="late", start_ns=3600 * 10**9)
    async with publishing(broker.url, relays=True) as feed:
        for one, times in (late, [2, 4, 6]), (early, [1, 3, 5]):
            events = [reset(one.start_ns + n) for n in times]
            await feed.send(Batch(events, header=one, end=End(time_ns=one.start_ns + 9)))
    async with following(broker.url) as got:
        await until(lambda: len(got.ends()) == 2)
    times = [b.header.unix_ns(r.time_ns) - early.start_unix_ns for b in got.batches for r in b]
    assert times == [1, 2, 3, 4, 5, 6]


async def test_a_late_reader_gets_the_context_once_and_an_early_one_not_again(broker, monkeypatch):
    monkeypatch.setattr("tracer.fleet.publisher.CONTEXT_SECONDS", 0.05)

    async def contexts():
        return sum(m.subject.endswith(".context") for m in await as_admin(broker, stored))

    async with following(broker.url) as early, publishing(broker.url) as feed:
        await feed.send([PROCESS, reset(1)])
        await until(lambda: len(early.records()) == 2)
        async with following(broker.url, history=0) as late:
            before = await contexts()
            await feed.send([reset(2)])
            while await contexts() < before + 3:
                await trio.sleep(0.05)
            await feed.send([reset(3)])
            await until(lambda: reset(3) in late.records() and reset(3) in early.records())
    assert early.records() == [PROCESS, reset(1), reset(2), reset(3)]
    assert sorted(late.records(), key=lambda r: r.time_ns) == [PROCESS, reset(2), reset(3)]
    assert [end.complete for end in late.ends()] == [True]


async def test_history_is_how_far_back_it_starts(broker):
    async with publishing(broker.url) as feed:
        await feed.send([reset(1)])
    await trio.sleep(0.3)
    async with (
        following(broker.url, history=0.2) as recent,
        following(broker.url, history=math.inf) as everything,
    ):
        async with publishing(broker.url) as feed:
            await feed.send([reset(2)])
        await until(lambda: recent.ends() and len(everything.ends()) == 2)
    assert recent.records() == [reset(2)]
    assert sorted(record.time_ns for record in everything.records()) == [1, 2]


async def test_a_full_spool_counts_what_it_gives_up_but_keeps_a_reset(tmp_path, caplog):
    with NatsServer(tmp_path) as broker:
        async with publishing(broker.url, spool_bytes=100_000) as feed:
            for start in range(0, 100_000, 10_000):
                await feed.send(faults(start, 10_000))
            await feed.send([reset(), records.Lost(time_ns=1, where="sink", count=5)])
            for _ in range(5):  # which cannot all be taken before the others have been dealt with
                await feed.send(faults(0, 30_000))
            await trio.to_thread.run_sync(broker.start)
        async with following(broker.url) as got:
            await until(got.ends)
    arrived = got.records(records.FaultStart)
    assert 0 < len(arrived) < 50_000
    assert got.records(records.ResetStart) == [reset()]
    assert len(arrived) + reported_lost(got.records()) == 250_000 + 5
    refused, resumed, account = caplog.messages
    assert f"cannot publish to {broker.url}: Connection refused" in refused
    assert "resumed" in resumed
    assert f"gave up {250_000 - len(arrived):,} records" in account


async def test_a_source_that_can_wait_loses_nothing_to_a_small_spool(broker, monkeypatch):
    monkeypatch.setattr("tracer.fleet.publisher.PATIENCE_SECONDS", TIMEOUT)
    async with publishing(broker.url, spool_bytes=1) as feed:
        await feed.send(faults(0, 60_000))
    async with following(broker.url) as got:
        await until(got.ends)
    assert got.records() == faults(0, 60_000)


async def test_a_frozen_broker_holds_up_no_other_sink_and_a_resend_is_no_duplicate(
    broker, monkeypatch, caplog
):
    monkeypatch.setattr("tracer.fleet.connection.REPLY_TIMEOUT", 0.5)
    monkeypatch.setattr("tracer.fleet.connection.CONNECT_TIMEOUT", 0.5)
    local = Collector()
    async with following(broker.url) as got:
        async with feeding(sinks.Nats(broker.url, linger=TIMEOUT), local) as feed:
            feed.send_nowait([reset()])
            await until(got.records)
            broker.freeze()
            feed.send_nowait(faults(0, 1000))
            await until(lambda: any("no answer" in message for message in caplog.messages))
            feed.send_nowait(faults(1000, 1000))
            await until(lambda: len(local.records()) == 2001)
            broker.thaw()
        await until(got.ends)
    assert got.records() == [reset(), *faults(0, 2000)]
    ids = [message.headers["Nats-Msg-Id"] for message in await as_admin(broker, stored)]
    assert len(ids) == len(set(ids))


async def test_a_duplicate_that_the_broker_lets_through_and_foreign_messages(broker, caplog):
    await as_admin(broker, make_stream(duplicate_window=0.1))
    async with publishing(broker.url) as feed:
        await feed.send(faults(0, 30_000))

    async def meddle(jetstream):
        for old in await stored(jetstream):
            while (await jetstream.publish(old.subject, old.data, headers=old.headers)).duplicate:
                await asyncio.sleep(0.05)
        await jetstream.publish("kfd-tracer.x", b"hello")
        forged = {"Nats-Msg-Id": f"{'0' * 16}.1", "Kfd-Tracer-Header-Bytes": "9"}
        await jetstream.publish(f"kfd-tracer.x.{'0' * 16}.records", b"hello", headers=forged)

    await as_admin(broker, meddle)
    async with publishing(broker.url) as feed:
        await feed.send([reset()])
    async with following(broker.url) as got:
        await until(lambda: len(got.ends()) == 2)
    assert got.records(records.FaultStart, records.Lost) == faults(0, 30_000)
    assert got.records(records.ResetStart) == [reset()]
    assert ["not kfd-tracer's" in message for message in caplog.messages] == [True, True]


async def test_what_the_broker_loses_with_its_store_is_counted(broker):
    async with following(broker.url) as got:
        async with publishing(broker.url) as feed:
            await feed.send(faults(0, 10))
            await until(got.records)
            broker.kill()
            shutil.rmtree(broker.store)
            await trio.to_thread.run_sync(broker.start)
            await feed.send(faults(10, 10))
        await until(got.ends)
    assert got.records() == faults(0, 20)


async def test_a_message_that_is_too_large_is_counted_by_the_reader(tmp_path, caplog):
    with NatsServer(tmp_path, "max_payload: 8192").start() as broker:
        async with following(broker.url) as got:
            async with publishing(broker.url) as feed:
                await feed.send([reset(1)])
                await feed.send([*faults(0, 5000), reset(2)])
                await until(lambda: any("max_payload" in message for message in caplog.messages))
                await feed.send([reset(3)])
            await until(got.ends)
    assert got.records(records.ResetStart)[-1] == reset(3)
    assert len(got.records(records.ResetStart)) + reported_lost(got.records()) == 5003
    assert "gave up 5,001 records" in caplog.messages[-1]


async def test_a_slow_reader_is_told_what_the_stream_discarded(broker, monkeypatch, caplog):
    monkeypatch.setattr("tracer.fleet.connection.PULL_MESSAGES", 1)
    await as_admin(broker, make_stream(max_msgs=3))
    got, go = Collector(), trio.Event()

    async def slow(batches):
        async for batch in batches:
            got.batches.append(batch)
            if batch:
                await go.wait()

    slow.spans = False
    async with tracer.open_trace(sources=[sources.Nats(broker.url)], sinks=[slow]):
        async with publishing(broker.url) as feed:
            await feed.send([reset()])
            await until(got.records)
            batch = Batch(faults(0, 50_000))
            for _ in range(8):
                await feed.send(batch)
        go.set()
        await until(got.ends)
    losses = got.records(records.Lost)
    assert {lost.where for lost in losses} == {"broker"}
    assert sum(map(len, got.batches)) - len(losses) + reported_lost(losses) == 400_001
    assert any("discarded messages" in message for message in caplog.messages)


async def test_an_absent_broker_is_an_error_that_counts_what_was_left(tmp_path, caplog):
    url = NatsServer(tmp_path).url
    with pytest.raises(tracer.OutputError, match=f"gave up 10 records that {url} did not take"):
        async with publishing(url, linger=0.1) as feed:
            await feed.send(faults(0, 10))
            await until(lambda: caplog.messages)
    assert sum("Connection refused" in message for message in caplog.messages) == 1
    with pytest.raises(tracer.UnavailableError, match="refused: check that nats-server runs"):
        async with following(url):
            pass


async def test_any_one_server_of_several_will_do_and_streams_are_apart(broker, tmp_path):
    both = f"{NatsServer(tmp_path).url},{broker.url}"
    for stream, time_ns in ("a", 1), ("b", 2):
        async with publishing(f"{both}/{stream}") as feed:
            await feed.send([reset(time_ns)])
    async with following(f"{both}/b") as got:
        await until(got.ends)
    assert got.records() == [reset(2)]


async def test_a_broker_without_jetstream_is_named(tmp_path):
    with (
        NatsServer(tmp_path, jetstream=False).start() as broker,
        pytest.raises(tracer.UnavailableError, match="--jetstream"),
    ):
        async with following(broker.url):
            pass


async def test_a_dead_publisher_is_cut_short_and_a_quiet_stream_explains_itself(
    broker, monkeypatch, caplog
):
    monkeypatch.setattr("tracer.sources.nats.SILENCE_SECONDS", 0.5)
    monkeypatch.setattr("tracer.fleet.connection.PULL_SECONDS", 0.1)
    async with following(broker.url) as got:
        await until(lambda: any("nothing has come" in message for message in caplog.messages))
        async with publishing(broker.url, relays=True) as feed:
            await feed.send(Batch([reset(5)], header=header()))
        assert await until(got.ends) == [End(time_ns=5, complete=False)]


async def test_cancelling_the_sink_leaks_nothing(broker):
    async def run():
        async with publishing(broker.url) as feed:
            await feed.send([reset()])

    await check_cancellation_leaks_nothing(run, range(1, 90, 3))


async def test_cancelling_the_source_leaks_nothing(broker):
    async def run():
        async with following(broker.url):
            await trio.sleep(0.01)

    await check_cancellation_leaks_nothing(run, range(1, 50))


async def test_a_sink_that_is_given_up_on_a_frozen_broker_leaks_nothing(broker, caplog):
    async def run():
        broker.thaw()
        with contextlib.suppress(tracer.OutputError):
            async with feeding(sinks.Nats(broker.url), shutdown_timeout=0.05) as feed:
                await trio.sleep(0.02)
                broker.freeze()
                await feed.send(faults(0, 5000))

    await check_cancellation_leaks_nothing(run, [5, 10, 15, 20, 25, 30, 1000])
    assert any("gave up 5,000 records" in message for message in caplog.messages)
