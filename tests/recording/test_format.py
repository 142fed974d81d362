"""The recording's format, and the promise that old recordings stay readable."""

import json
import stat
import struct
import subprocess
import sys
import zlib

import attrs
import msgpack
import pytest

import tracer
from support import TESTS, cli, json_lines, need_program, recordings
from support.samples import every_kind
from tracer import Batch, End, InputError, OutputError
from tracer import records as r
from tracer.files import Output
from tracer.recording import frames, summary
from tracer.recording.encoder import Encoder
from tracer.records.kfd import SPANS
from tracer.records.schema import KINDS

EVENTS = [kind for kind in KINDS if kind not in SPANS]
DATA = TESTS / "data"


def events(path, *more):
    with tracer.read(path, *more) as recording:
        return [record for batch in recording.batches(spans=False) for record in batch], recording


def evictions(*times):
    return [r.QueueEvict(time_ns=t, pid=7, gpu_id=10, trigger="svm") for t in times]


def bodies(path):
    with open(path, "rb") as file:
        return [frame[3] for frame in msgpack.Unpacker(file)]


def rewrite(path, changed):
    path.write_bytes(b"".join(frames.wrap(msgpack.packb(body)) for body in changed))


@pytest.mark.parametrize("name", ["a.msgpack", "a.msgpack.zst"])
def test_every_kind_comes_back_as_it_was(tmp_path, name):
    written = list(every_kind(EVENTS)) * 70  # enough for the columns to be shuffled
    header = recordings.header(command=("a", "b"), settings={"mine": {"list": [1, None]}})
    read, recording = events(recordings.write(tmp_path / name, written, header))
    assert read == written
    assert attrs.asdict(recording.header) == attrs.asdict(header)
    assert (recording.complete, recording.problems) == (True, [])


@pytest.mark.parametrize("name", ["format-1.msgpack", "format-1.msgpack.zst"])
def test_a_recording_of_format_1_still_opens_whole(name):
    """Never make these files again: add new ones beside them."""
    wanted = json.loads((DATA / "format-1.json").read_text())
    got = json_lines(cli("export", DATA / name, "--format", "jsonl", "--strict").stdout)
    assert len(got) == len(wanted["records"]) + wanted["filler"]
    for record, old in zip(
        (x for x in got if x.get("pid") != 999999), wanted["records"], strict=True
    ):
        assert record.items() >= old.items()
    filler = [x["address"] for x in got if x.get("pid") == 999999]
    assert filler == [n * 4096 for n in range(wanted["filler"])]
    with tracer.read(DATA / name) as recording:
        header = json.loads(json.dumps(attrs.asdict(recording.header)))
    gpus = zip(header.pop("gpus"), wanted["header"].pop("gpus"), strict=True)
    assert all(gpu.items() >= old.items() for gpu, old in gpus)
    assert header.items() >= wanted["header"].items()


def test_a_packed_recording_of_format_1_1_still_opens_whole():
    path = DATA / "format-1.1.msgpack.zst"
    wanted = json_lines((DATA / "format-1.1.jsonl").read_text())
    kinds = {record["kind"] for record in wanted}
    got = json_lines(cli("export", path, "--format", "jsonl", "--strict").stdout)
    for record, old in zip((x for x in got if x["kind"] in kinds), wanted, strict=True):
        assert record.items() >= old.items()
    with open(path, "rb") as file:
        (part,) = summary.read(file.fileno())
    assert part.count == len(wanted)


def test_a_stock_reader_walks_the_frames(tmp_path):
    path = recordings.write(tmp_path / "a.msgpack", evictions(5, 6))
    data, offset = path.read_bytes(), 0
    with open(path, "rb") as file:
        for magic, size, crc, _ in msgpack.Unpacker(file):
            assert (magic, crc) == ("tracer", zlib.crc32(data[offset + 18 : offset + 18 + size]))
            offset += 18 + size
    header, records, end = bodies(path)
    assert (offset, header["version"], end["type"]) == (len(data), [1, 1], "end")
    column = records["tables"][0]["columns"]["time_ns"]
    assert (column["type"], column["data"]) == ("<i8", struct.pack("<2q", 5, 6))


def test_zstd_gives_the_plain_stream_and_takes_a_whole_one(tmp_path):
    written, zstd = evictions(*range(100_000)), need_program("zstd")
    recordings.write(tmp_path / "a.msgpack.zst", written)
    subprocess.run([zstd, "-qd", tmp_path / "a.msgpack.zst"], check=True)
    subprocess.run([zstd, "-q", tmp_path / "a.msgpack", "-o", tmp_path / "whole"], check=True)
    assert len(bodies(tmp_path / "a.msgpack")) > 4
    assert events(tmp_path / "a.msgpack")[0] == events(tmp_path / "whole")[0] == written


def test_unknown_frames_kinds_and_fields_are_skipped(tmp_path):
    notice = r.Notice(time_ns=6, topic="a", text="b")
    path = recordings.write(tmp_path / "a.msgpack", [*evictions(5), notice, *evictions(7)])
    header, records, end = bodies(path)
    header |= {"version": [1, 9], "weather": "fine"}
    records["tables"][0]["columns"]["new"] = {"type": "<c16"}
    records["tables"][1]["kind"] = "new"
    rewrite(path, [header, {"type": "index"}, records, end])
    read, recording = events(path)
    assert (read, recording.complete) == (evictions(5, 7), True)


def test_a_newer_major_version_is_refused(tmp_path):
    header, *rest = bodies(path := recordings.write(tmp_path / "a.msgpack", evictions(5)))
    rewrite(path, [header | {"version": [2, 0]}, *rest])
    with pytest.raises(InputError, match=r"format 2.*upgrade kfd-tracer"):
        events(path)


def rotate(folder, groups):
    encoder, header = Encoder(), recordings.header()
    for number, group in enumerate(groups):
        end = End(time_ns=99) if group is groups[-1] else None
        made = encoder.encode(Batch(group, header=header, end=end)) + encoder.continued()
        (folder / f"{number}.msgpack").write_bytes(b"".join(made))


def test_a_trace_goes_on_across_files_and_a_missing_one_is_counted(tmp_path):
    restore = r.QueueRestore(time_ns=9, pid=7, gpu_id=10)
    rotate(tmp_path, [evictions(1), [r.Unknown(time_ns=2, text="x")] * 3, [restore]])
    with tracer.read(tmp_path) as recording:
        assert [stall.duration_ns for stall in recording.records(r.Stall)] == [8]
        assert recording.complete
    assert events(tmp_path / "1.msgpack")[1].complete
    (tmp_path / "1.msgpack").unlink()
    with tracer.read(tmp_path) as recording:
        lost, stall = recording.records(r.Lost, r.Stall)
        assert (lost.count, stall.outcome, recording.complete) == (3, "orphaned", False)


def test_a_record_too_large_for_a_frame_becomes_a_loss(tmp_path):
    huge = r.Unknown(time_ns=6, text="x" * frames.MAX_BODY)
    read, _ = events(recordings.write(tmp_path / "a.msgpack", [*evictions(5), huge, *evictions(7)]))
    lost = r.Lost(time_ns=6, where="too_large", count=1, kinds=("unknown",))
    assert read == [*evictions(5), lost, *evictions(7)]


def test_reading_imports_neither_trio_nor_numpy():
    code = (
        "import sys, tracer\n"
        "with tracer.read(sys.argv[1]) as recording: assert list(recording)\n"
        "print({'trio', 'numpy'} & set(sys.modules))"
    )
    done = subprocess.check_output([sys.executable, "-c", code, DATA / "format-1.msgpack"])
    assert done == b"set()\n"


def test_a_pipe_gives_its_header_and_then_every_record():
    code = "import tracer\nwith tracer.read('-') as r: print(r.header.target, len(list(r)))"
    done = subprocess.check_output([sys.executable, "-c", code], input=b"9 1 -7 a 1\na 2 -7 a\n")
    assert done == b"log 3\n"


def test_reading_starts_again_after_closing():
    with tracer.read(DATA / "format-1.msgpack") as recording:
        assert recording.header.pid == 7
    with recording:
        assert len(list(recording)) > 100


def test_an_old_file_survives_until_the_first_write(tmp_path):
    (path := tmp_path / "old").write_bytes(b"precious")
    with pytest.raises(OutputError, match="--force"):
        Output(path)
    Output(path, force=True).close()
    assert path.read_bytes() == b"precious"
    output = Output(path, force=True)
    output.write(b"new")
    output.close()
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", 0o600)
