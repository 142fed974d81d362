"""Time that we do not hold was not traced, and what we hold twice counts once."""

import shutil

import msgpack
import pytest

import tracer
from support import exports as made
from support import history, recordings
from support.exports import START, S
from support.fleet import feeding, until
from tracer import Batch, End, records, sinks, sources
from tracer.analysis import analyse
from tracer.recording import frames
from tracer.recording.encoder import Encoder
from tracer.recording.parser import Parser

HEADER = made.origin("node1", boot_id="boot")


def second(number):
    """Half of it is a stall."""
    tick = records.HostActivity(time_ns=START + (number + 1) * S, interval_ns=S, vmstat={})
    return [*made.stall(number * S, number * S + S // 2), tick]


def without_since(frame):
    body = msgpack.unpackb(frame)[3]
    body.pop("since_ns", None)
    return frames.wrap(msgpack.packb(body))


@pytest.fixture(params=["format 1.1", "format 1.0"])
def rotated(request, tmp_path):
    """Five files of ten seconds each."""
    encoder, paths = Encoder(), []
    for number in range(5):
        found = [Batch(second(10 * number + n), header=HEADER) for n in range(10)]
        found += [Batch(header=HEADER, end=End(time_ns=START + 50 * S))] * (number == 4)
        written = [frame for batch in found for frame in encoder.encode(batch)]
        written += encoder.continued()
        if request.param == "format 1.0":
            written = map(without_since, written)
        paths.append(tmp_path / f"{number}.msgpack")
        paths[-1].write_bytes(b"".join(written))
    return paths


def held(*paths):
    with tracer.read(*paths) as recording:
        ends = [batch for batch in recording.batches() if batch.end]
    assert all(batch.header.unix_ns(START) == made.UNIX for batch in ends)
    return [((b.header.start_ns - START) / S, (b.end.time_ns - START) / S) for b in ends]


def stalled(*paths):
    (process,) = analyse(tracer.read(*paths)).processes
    return process.stalled_ns / S, process.stalled_ns / process.observed_ns


def test_after_rotation_or_alone_a_file_begins_where_its_records_do(rotated):
    assert held(*rotated) == [(0, 50)]
    assert held(*rotated[3:]) == [(30, 50)]
    assert held(rotated[2]) == [(20, 30)]
    assert stalled(*rotated[3:]) == (10, 0.5)
    assert stalled(rotated[2]) == (5, 0.5)


def test_a_missing_file_is_a_hole(rotated):
    del rotated[1:3]
    assert held(*rotated) == [(0, 10), (30, 50)]
    assert stalled(*rotated) == (15, 0.5)


def test_a_late_reader_of_a_stream_begins_where_it_joined():
    encoder = Encoder()
    encoder.encode(Batch(second(0) + second(1), header=HEADER))
    (first,) = Parser("broker", headerless=False).feed(encoder.header_frame(HEADER))
    assert first.header.start_ns == START + 2 * S


def test_a_file_named_twice_or_copied_counts_once(rotated, tmp_path):
    copies = [shutil.copy(path, tmp_path / f"{path.name}.copy") for path in rotated]
    for more in rotated, copies, copies[2:3]:
        assert held(*rotated, *more) == [(0, 50)]
    (tmp_path / "early").write_bytes(rotated[0].read_bytes()[:4000])
    with tracer.read(tmp_path / "early", *rotated) as recording:
        assert len(list(recording.records(records.QueueEvict))) == 50


def test_overlapping_traces_in_one_file_count_once(tmp_path):
    def trace(name, seconds):
        header = made.origin("node1", boot_id="boot", trace_id=name)
        return made.trace([record for number in seconds for record in second(number)], header)

    both = [*trace("job", range(3, 6)), *trace("node", range(10))]
    with tracer.read(recordings.write_batches(tmp_path / "a.msgpack", both)) as recording:
        assert len(list(recording.records(records.Stall))) == 10


def test_the_stream_itself_says_that_it_was_damaged(rotated):
    data = bytearray(rotated[1].read_bytes())
    data[len(data) // 2] ^= 1
    rotated[1].write_bytes(data)
    assert not analyse(tracer.read(*rotated).batches()).complete


def test_a_folder_is_read_without_a_file_of_zeros_or_one_that_goes(rotated, tmp_path):
    (tmp_path / "5.msgpack").write_bytes(bytes(4096))
    (tmp_path / "6.msgpack").touch()
    with tracer.read(tmp_path) as recording:
        rotated[0].unlink()
        assert len(list(recording.records(records.Stall))) == 40
    gone, zeros = recording.problems
    assert "0.msgpack was removed while we were reading" in gone
    assert "5.msgpack" in zeros and "left out" in zeros
    for path in rotated[1:]:
        path.unlink()
    with pytest.raises(tracer.InputError, match=r"5\.msgpack"):
        list(tracer.read(tmp_path))


@pytest.mark.parametrize("make", [sinks.File, sinks.FlightRecorder])
async def test_a_recorder_that_is_still_running_is_normal(tmp_path, make):
    sink = make(tmp_path / "out")
    async with feeding(sink) as feed:
        await feed.send(second(0))
        await until(lambda: sink.statistics().written_records)
        with tracer.read(tmp_path / "out") as recording:
            end = list(recording.batches())[-1].end
        assert (recording.complete, recording.problems) == (True, [])
        assert (end.complete, end.running) == (True, True)
        (path,) = [path for path in tmp_path.rglob("*") if path.is_file()]
        with tracer.read(shutil.copy(path, tmp_path / "copy")) as recording:
            assert list(recording) and not recording.complete


def test_hosts_are_merged_by_the_wall_clock(tmp_path):
    for number in range(3):
        header = made.origin(f"n{number}", start_unix_ns=made.UNIX + number * 7 * S // 3)
        found = [Batch(second(2 * n) + second(2 * n + 1), header=header) for n in range(5)]
        found.append(Batch(header=header, end=End(time_ns=START + 10 * S)))
        recordings.write_batches(tmp_path / f"{2 - number}.msgpack.zst", found)

    def read(**options):
        batches = tracer.read(tmp_path, **options).batches(spans=False)
        return [(b.header.unix_ns(r.time_ns), b.header.host, r.kind) for b in batches for r in b]

    merged = read(in_time_order=True)
    assert [row[0] for row in merged] == sorted(row[0] for row in read())
    assert sorted(merged) == sorted(read()) != read()


async def test_following_a_folder_goes_on_with_the_next_file(tmp_path):
    source = history.write_packed(tmp_path / "all", history.batches("a", 2, each_second=False))
    first, last = sorted(source.iterdir())
    (tmp_path / "live").mkdir()
    shutil.copy(first, tmp_path / "live")
    replay = sources.Replay(tmp_path / "live", follow=True)
    async with (
        tracer.open_trace(sources=[replay]) as trace,
        trace.subscribe(records.Process, records.ResetStart) as found,
    ):
        async for record in found:
            if last.exists():
                last.rename(tmp_path / "live" / last.name)
            kind = record.kind
    assert (kind, replay.problems) == ("reset_start", [])
