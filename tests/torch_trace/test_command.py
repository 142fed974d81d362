"""A PyTorch trace as an input of the commands and of `tracer.read`."""

import gzip
import json
from collections import Counter

import tracer
from support import cli, json_lines, shared_data
from support import exports as made
from support.exports import MS, START, UNIX, S, trace_processor
from support.recordings import write_batches
from support.torch_trace import PID, document, step
from tracer import Batch, End, records

MI250 = "pytorch-mi250-kineto.json.gz"
BASE_NS = UNIX - 85 * 86400 * S


def job(folder):
    """Ten steps of 100 ms from a container, of which step 7 is stopped for 1.5 s more."""
    events, at = [], S
    for number in range(10):
        length = 1600 * MS if number == 7 else 100 * MS
        events += step(number, (UNIX + at - BASE_NS) // 1000, length // 1000)
        at += length
    trace = document(events, base_ns=BASE_NS, distributedInfo={"rank": 5}, host_name="container")
    (folder / "torch.json.gz").write_bytes(gzip.compress(trace))
    process = records.Process(time_ns=START, pid=70, namespace_pid=PID, name="train", job="9001")
    found = [process, *made.stall(1750 * MS, 3250 * MS, pid=70)]
    recording = write_batches(folder / "trace.msgpack", made.trace(found, made.origin(boot_id="b")))
    return recording, folder / "torch.json.gz"


def test_the_report_names_the_step_that_was_stalled_in_either_order(tmp_path):
    files = job(tmp_path)
    for order in files, files[::-1]:
        (process,) = json.loads(cli("report", *order, "--json").stdout)["processes"]
        assert (process["pid"], process["job"], process["rank"]) == (70, "9001", 5)
        mark = process["marks"][0]
        assert (mark["values"], mark["stalled_ns"]) == ({"number": 7}, 1500 * MS)
    assert "ProfilerStep 7" in " ".join(cli("report", *files).stdout.split())


def test_the_export_is_one_timeline(tmp_path):
    cli("export", *job(tmp_path), "-o", tmp_path / "both.pftrace")
    with trace_processor(tmp_path / "both.pftrace") as query:
        chosen = "name in ('ProfilerStep 7', 'stall: userptr')"
        rows = query(f"select ts - {UNIX}, dur from slice where {chosen} order by ts")
        assert rows == [(1700 * MS, 1600 * MS), (1750 * MS, 1500 * MS)]
        assert query("select name from track where parent_id is null") == [("node1",)]
        assert query("select name from track where name like 'train%'") == [("train 70 (rank 5)",)]
        assert query("select count(*) from flow") == [(10,)]


def test_a_trace_of_another_day_is_said_not_to_match(tmp_path):
    recording, _ = job(tmp_path)
    (tmp_path / "old.json").write_bytes(document(step(1, 1000, 100)))
    done = cli("report", recording, tmp_path / "old.json")
    assert "no recording here covers" in " ".join((done.stdout + done.stderr).split())


def test_the_real_trace_alone_from_a_file_a_pipe_and_the_library():
    path = shared_data(MI250)
    counts = {"kernel": 14, "copy": 2, "api_call": 21, "mark": 3, "process": 1}
    for source, data in (path, b""), ("-", path.read_bytes()):
        done = cli("export", source, "--format", "jsonl", input=data, text=False)
        assert Counter(row["kind"] for row in json_lines(done.stdout)) == counts
    with tracer.read(path) as recording:
        assert Counter(record.kind for record in recording) == counts


def test_the_real_trace_beside_a_constructed_stall(tmp_path):
    path, first_step_unix_ns = shared_data(MI250), 1739836029603187439
    header = made.origin(boot_id="b", start_unix_ns=first_step_unix_ns - S)
    stall = made.stall(S + 2 * MS, S + 8 * MS, pid=597913)
    recording = write_batches(tmp_path / "trace.msgpack", made.trace(stall, header))
    (process,) = json.loads(cli("report", recording, path, "--json").stdout)["processes"]
    mark = process["marks"][0]
    assert (mark["name"], mark["values"]) == ("ProfilerStep", {"number": 1})
    assert (mark["time_ns"], mark["stalled_ns"]) == (START + S, 6 * MS)


def test_a_step_after_the_recording_ended_gets_no_all_clear(tmp_path):
    _, torch = job(tmp_path)
    process = records.Process(time_ns=START, pid=70, namespace_pid=PID, name="train")
    origin = made.origin(boot_id="b")
    batches = [
        Batch([process], header=origin),
        Batch(header=origin, end=End(time_ns=START + 1600 * MS)),
    ]
    recording = write_batches(tmp_path / "short.msgpack", batches)
    done = cli("report", recording, torch, "--json", "--fail-if", "stalled>100ms")
    report = json.loads(done.stdout)
    assert report["hosts"][0]["duration_ns"] == 1600 * MS
    assert report["summary"].endswith("but whether it was stopped is not known.")
    assert [spot["id"] for spot in report["blind_spots"]] == ["outside-recording"]
    assert "Not checked" in done.stderr
