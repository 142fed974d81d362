import os
import shutil
import threading

import pytest

import tracer
from support.fleet import (
    check_cancellation_leaks_nothing,
    faults,
    feeding,
    reported_lost,
    reset,
    stall,
    until,
)
from support.recordings import header
from tracer import Batch, End, records, sinks
from tracer.recording import context
from tracer.recording.context import Context
from tracer.recording.folder import host_name
from tracer.records.loss import Ledger

PROCESS = records.Process(time_ns=0, pid=7, name="train", job="4242", start_ns=0)
MAPPING = records.Mapping(time_ns=0, pid=7, address=4096, size_bytes=4096, path="/data")


def read(*paths, kinds=()):
    with tracer.read(*paths) as recording:
        return [r for batch in recording.batches(spans=False) for r in batch.records(*kinds)]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


async def record(folder, *groups, max_bytes=1 << 20):
    async with feeding(sinks.FlightRecorder(folder, max_bytes=max_bytes)) as feed:
        for group in groups:
            await feed.send(group)


async def test_the_files_together_hold_each_record_once_and_spans_pair_across_them(tmp_path):
    evict, restore = stall(5, 10**9)
    sent = [PROCESS, MAPPING, evict, *faults(0, 50_000), restore]
    await record(tmp_path, sent)
    assert len(list(tmp_path.iterdir())) > 2
    assert read(tmp_path) == sent
    with tracer.read(tmp_path) as recording:
        (found,) = recording.records(records.Stall)
    assert (found.duration_ns, found.outcome) == (10**9 - 5, "complete")
    assert (recording.complete, recording.problems) == (True, [])


async def test_each_file_stands_alone_with_its_context(tmp_path):
    other = records.Process(time_ns=0, pid=8, name="short")
    gone = records.ProcessExit(time_ns=1, pid=8)
    await record(tmp_path, [PROCESS, MAPPING, other, gone, *faults(0, 50_000)])
    for path in sorted(tmp_path.iterdir())[1:]:
        assert path.stat().st_mode & 0o777 == 0o600
        assert read(path, kinds=[records.Process, records.Mapping]) == [PROCESS, MAPPING]
        with tracer.read(path) as recording:
            assert not list(recording.records(records.Lost))
            assert recording.header.host == os.uname().nodename
        assert (recording.complete, recording.problems) == (True, [])


@pytest.mark.parametrize("max_bytes", [64 << 10, 300_000])
async def test_the_newest_records_are_kept_and_the_limit_holds_at_every_write(
    tmp_path, monkeypatch, max_bytes
):
    sizes, write = [], os.write
    monkeypatch.setattr(os, "write", lambda *a: (write(*a), sizes.append(size_of(tmp_path)))[0])
    sent = faults(0, 60_000)
    await record(tmp_path, [PROCESS, *sent], max_bytes=max_bytes)
    assert max_bytes >= max(sizes) >= size_of(tmp_path) > 0.7 * max_bytes
    process, *kept = read(tmp_path)
    assert process == PROCESS
    assert 1000 < len(kept) < len(sent)
    assert kept == sent[-len(kept) :]


async def test_only_its_own_files_are_removed_and_a_restart_counts_them(tmp_path):
    folder, stamp = tmp_path / "flight", "20200101T000000Z.msgpack.zst"
    await record(folder, faults(0, 10))
    (first,) = folder.iterdir()
    names = ["notes", "a.msgpack.zst", f"flight.elsewhere.00000001.{stamp}", f"{first.name}.keep"]
    for name in names:
        shutil.copy(first, folder / name)
    (folder / f"flight.{host_name()}.00000002.{stamp}").symlink_to("notes")
    (folder / f"flight.{host_name()}.00000003.{stamp}").mkdir()
    others = {path: path.lstat() for path in folder.iterdir() if path != first}
    await record(folder, faults(0, 30_000), max_bytes=64 << 10)
    assert not first.exists()
    assert {path: path.lstat() for path in others} == others


async def test_the_order_of_files_does_not_depend_on_the_wall_clock(tmp_path):
    await record(tmp_path, faults(0, 1))
    (first,) = tmp_path.iterdir()
    first.rename(tmp_path / f"flight.{host_name()}.00000001.29990101T000000Z.msgpack.zst")
    await record(tmp_path, faults(1, 1))
    assert read(tmp_path) == faults(0, 2)


@pytest.mark.parametrize(
    "urgent", [reset(), records.VmFault(time_ns=1, gpu_id=1, tid=7, name="train")]
)
async def test_an_urgent_record_is_synced_with_no_wait(tmp_path, monkeypatch, urgent):
    monkeypatch.setattr("tracer.sinks.file.FRAME_SECONDS", 3600)
    synced, sync = [], os.fdatasync
    monkeypatch.setattr(os, "fdatasync", lambda fd: (sync(fd), synced.append(read(tmp_path))))
    async with feeding(sinks.FlightRecorder(tmp_path)) as feed:
        await feed.send(faults(0, 3))
        await feed.send([urgent])
        assert await until(lambda: synced) == [[*faults(0, 3), urgent]]


async def test_a_file_or_folder_that_is_taken_away_is_replaced(tmp_path):
    folder = tmp_path / "flight"
    async with feeding(sinks.FlightRecorder(folder)) as feed:
        await feed.send([PROCESS, reset()])
        await until(lambda: size_of(folder) and read(folder))
        folder.rename(tmp_path / "kept")
        await feed.send(faults(0, 3))
    assert read(tmp_path / "kept") == [PROCESS, reset()]
    assert read(folder) == [PROCESS, *faults(0, 3)]


async def test_a_second_recorder_in_one_folder_is_refused(tmp_path):
    async with feeding(sinks.FlightRecorder(tmp_path)):
        with pytest.raises(tracer.OutputError, match="another flight recorder"):
            await record(tmp_path)
    await record(tmp_path)


async def test_it_counts_what_it_cannot_write_and_carries_on(tmp_path, caplog):
    folder = tmp_path / "flight"
    driver = records.Lost(time_ns=3, where="driver", gpu_id=1)
    async with feeding(sinks.FlightRecorder(folder)) as feed:
        await feed.send([reset()])
        await until(lambda: size_of(folder) and read(folder))
        folder.rename(tmp_path / "kept")
        folder.touch()
        await feed.send([PROCESS, *faults(0, 99), driver])
        await feed.send([records.Lost(time_ns=4, where="file", count=900), reset(5)])
        await until(lambda: caplog.messages)
        folder.unlink()
        await feed.send([reset(6)])
    found = read(tmp_path / "kept", folder)
    assert PROCESS in found  # as context
    assert driver in found
    written = [r for r in found if isinstance(r, records.ResetStart)]
    assert written[0] == reset() and written[-1] == reset(6)
    assert len(written) + reported_lost(r for r in found if r != driver) == 3 + 100 + 900
    assert ["it is a file" in message for message in caplog.messages] == [True, False]


async def test_a_stalled_disk_holds_up_no_source_and_its_cost_is_counted(
    tmp_path, monkeypatch, caplog
):
    stalled, moving, sync = threading.Event(), threading.Event(), os.fdatasync
    monkeypatch.setattr(os, "fdatasync", lambda fd: (stalled.set(), moving.wait(), sync(fd)))
    batch = Batch(faults(0, 10_000))
    async with feeding(sinks.FlightRecorder(tmp_path)) as feed:
        feed.send_nowait([reset()])
        await until(stalled.is_set)
        for _ in range(40):
            feed.send_nowait(batch)
        moving.set()
    with tracer.read(tmp_path) as recording:
        written = sum(batch.count(records.FaultStart) for batch in recording.batches(spans=False))
        assert 0 < reported_lost(recording.records(records.Lost)) == 400_000 - written
    assert ["too slow" in message for message in caplog.messages] == [True]


async def test_many_traces_share_the_files(tmp_path):
    headers = [header(host=f"node{n}") for n in range(3)]
    async with feeding(sinks.FlightRecorder(tmp_path, max_bytes=1 << 20), relays=True) as feed:
        for start in range(0, 20_000, 5000):
            for one in headers:
                await feed.send(Batch([PROCESS] * (not start) + faults(start, 5000), header=one))
        for one in headers:
            await feed.send(Batch(header=one, end=End(time_ns=10**9)))
    found = {}
    with tracer.read(tmp_path) as recording:
        for batch in recording.batches(spans=False):
            found.setdefault(batch.header.host, []).extend(batch)
    assert recording.complete
    assert found == {one.host: [PROCESS, *faults(0, 20_000)] for one in headers}


async def test_cancellation_leaks_nothing(tmp_path):
    await check_cancellation_leaks_nothing(lambda: record(tmp_path, [reset()]), range(1, 70))


def test_context_forgets_what_no_longer_holds():
    load = records.CodeObjectLoad(
        time_ns=0, pid=7, code_object_id=1, gpu_id=1, address=0, size_bytes=1, uri="a"
    )
    known = Context()
    known.learn(Batch([PROCESS, MAPPING, load]))
    known.learn(Batch([records.CodeObjectUnload(time_ns=1, pid=7, code_object_id=1)]))
    assert list(known.batch(header(), 10**6)) == [PROCESS, MAPPING]
    heir = records.Process(time_ns=9, pid=7, name="other", start_ns=8)
    known.learn(Batch([heir]))
    assert list(known.batch(header(), 10**6)) == [heir]


def test_context_is_bounded_and_processes_outlast_mappings(monkeypatch):
    monkeypatch.setattr(context, "MAX_BYTES", 6400)
    mappings = [records.Mapping(time_ns=n, pid=7, address=n, size_bytes=1) for n in range(500)]
    known = Context()
    known.learn(Batch([PROCESS, *mappings]))
    assert list(known.batch(header(), 10**6)) == [PROCESS, *mappings[-100:]]
    assert list(known.batch(header(), 220)) == [PROCESS, *mappings[-2:]]


def test_gaps_keep_their_sum_within_a_bound():
    gaps, one = Ledger("file"), header()
    losses = [records.Lost(time_ns=n, where=f"w{n}", count=2) for n in range(1000)]
    gaps.add(Batch([*losses, *faults(0, 5)], header=one, end=End(time_ns=1)))
    (batch,) = gaps.take()
    assert len(batch) < 300
    assert (reported_lost(batch), batch.end, gaps.given_up) == (2005, End(time_ns=1), 5)
