"""Sources that cooperate through `feed.peers`, and what a sink may ask of its channel."""

import itertools
import os
import sys

import pytest
import trio

import tracer
from support.host import puppet, watching
from tracer import records
from tracer.host import procfs
from tracer.trace import channels


async def idle(feed):
    await trio.sleep_forever()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
async def test_a_source_finds_its_peers_in_any_order(order):
    found = []

    async def offers(feed, *, task_status):
        await trio.sleep(0.001)
        feed.peers.has_runtime = True
        task_status.started()

    async def needs(feed, *, task_status):
        await feed.peers.wait_for_others()
        found.append(feed.peers.has_runtime)
        feed.describe(**{f"late{len(found)}": True})
        task_status.started()

    sources = [[offers, needs, needs][index] for index in order]
    async with tracer.open_trace(sources=sources) as trace:
        assert found == [True, True]
        assert trace.header.settings == {"late1": True, "late2": True}


async def test_a_source_that_fails_after_waiting_fails_the_start():
    async def fails(feed, *, task_status):
        await feed.peers.wait_for_others()
        raise tracer.UnavailableError("no")

    with pytest.raises(tracer.UnavailableError):
        async with tracer.open_trace(sources=[fails, idle]):
            pytest.fail("the trace started")


async def test_a_source_adds_a_variable_to_the_job(capfd):
    async def adds(feed, *, task_status):
        with feed.target.changed_variables({"ADDED": "yes", "HOME": None}):
            task_status.started()
            await trio.sleep_forever()

    command = ["sh", "-c", "echo $ADDED ${HOME-none}"]
    async with tracer.open_trace(sources=[adds], command=command):
        assert "ADDED" not in os.environ
    assert capfd.readouterr().out == "yes none\n"
    before = dict(os.environ)
    async with tracer.open_trace(sources=[adds]):
        assert os.environ["ADDED"] == "yes"
    assert os.environ == before


async def test_a_bystander_is_described_and_flushed_before_its_exit():
    def flush(pid):
        seen.feed.send_nowait([records.Unknown(time_ns=None, text=str(pid))])

    with puppet() as plain, puppet() as mapped:
        async with watching(interval=0.01) as seen:
            seen.feed.peers.describe_processes([plain.pid])
            seen.feed.peers.describe_processes([mapped.pid], mappings=True)
            await seen.wait_for(records.Process, pid=plain.pid)
            await seen.wait_for(records.Mapping, pid=mapped.pid)
            with seen.feed.peers.before_exit(flush):
                plain.end()
                exit_ = await seen.wait_for(records.ProcessExit, pid=plain.pid)
    [last_word] = seen.of(records.Unknown, text=str(plain.pid))
    assert seen.records.index(last_word) < seen.records.index(exit_)
    assert not seen.of(records.Mapping, pid=plain.pid)


async def test_statistics_show_what_waits_and_what_was_missed(monkeypatch):
    monkeypatch.setattr(channels, "MAX_RECORDS", 4)
    sent, snapshots = trio.Event(), []

    async def source(feed):
        await feed.wait_running()
        for _ in range(5):
            feed.send_nowait([records.Unknown(time_ns=1, text="x")] * 2)
        sent.set()
        await trio.sleep_forever()

    async def sink(batches):
        await sent.wait()
        snapshots.append(batches.statistics())

    async with tracer.open_trace(sources=[source], sinks=[sink]) as trace:
        await trace.wait()
    [seen] = snapshots
    assert (seen.waiting_records, seen.missed_records, seen.is_live) == (4, 6, True)
    assert seen.local_header is trace.header


async def test_a_process_whose_main_thread_has_exited_can_be_traced():
    code = (
        "import ctypes, sys, threading\n"
        "threading.Thread(target=sys.stdin.read).start()\n"
        "ctypes.CDLL(None).pthread_exit(None)"
    )
    job = await trio.lowlevel.open_process([sys.executable, "-c", code], stdin=-1)
    try:
        with trio.fail_after(60):
            while procfs.read_stat(job.pid).state != "Z":
                await trio.sleep(0.01)
            async with tracer.open_trace(sources=[idle], pid=job.pid) as trace:
                exits = trace.subscribe(records.ProcessExit)
                await job.stdin.aclose()
                assert (await anext(exits)).pid == job.pid
    finally:
        job.kill()
        await job.wait()


def test_a_name_cannot_forge_the_fields_of_stat():
    fields = "S 7 8 9 0 -1 2097152 0 0 0 0 0 0 0 0 20 0 3 0 0 0 0"
    stat = procfs.parse_stat(f"5 (a) Z 1 (\n) {fields}\n".encode())
    assert stat == ("a) Z 1 (\n", "S", 7, 8, 9, 3, 0, True, False)
    assert procfs.parse_stat(b"5 (cut) S 7") is None
    assert procfs.parse_stat(b"") is None
