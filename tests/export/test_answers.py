"""Each process's stalls with their causes, incidents and marks, in Parquet, CSV and Perfetto."""

import csv
import io

import duckdb
import pytest

import tracer
from support import cli, perf
from support import exports as made
from support.exports import GPU, MS, START, S, trace_processor
from support.recordings import write_batches
from tracer import Gpu, records
from tracer.analysis import analyse
from tracer.export.derived import with_derived_rows
from tracer.records import derived
from tracer.sources import Samples

PCI = "0000:0a:00.0"
GPUS = tuple(Gpu(gpu_id=GPU + n, pci_address=PCI, partition=n) for n in range(8))
MES_HANG = f"amdgpu {PCI}: amdgpu: MES failed to respond to msg=REMOVE_QUEUE"


def stall_everywhere(start, end, pid):
    """As the driver reports it: once for each GPU, a moment apart."""
    return [event for n in range(8) for event in made.stall(start + n, end, pid, GPU + n)]


def cause(at, pid, name, **culprit):
    return records.StallCause(time_ns=START + at - 1000, pid=pid, cause=name, **culprit)


def described(at, pid, **facts):
    return records.Process(time_ns=START + at, pid=pid, start_ns=START + at, **facts)


def step(number, at, length, **changes):
    times = {"time_ns": START + at, "duration_ns": length, "outcome": "complete"}
    return records.Mark(pid=1, tid=1, name="step", values={"number": number}, **times | changes)


def story():
    """Job 9001's rank 5 is stopped twice. Its pid then passes to job 9002. The GPU hangs."""
    python = {"python_file": "/app/train.py", "python_function": "save", "python_line": 88}
    python |= {"user_stack": (1,), "user_files": ("/bin/python3",), "user_offsets": (1,)}
    python |= {"user_build_ids": ("",)}
    return made.in_order(
        [
            described(0, 1, name="train", job="9001", rank=5, container="c1"),
            step(7, S - 50 * MS, 3 * S),
            cause(S, 1, "compaction", culprit_pid=41, culprit_name="kcompactd0"),
            *stall_everywhere(S, 3 * S, 1),
            cause(5 * S, 1, "fork", culprit_pid=1, culprit_name="train", **python),
            *stall_everywhere(5 * S, 6 * S, 1),
            records.ProcessExit(time_ns=START + 7 * S, pid=1),
            described(10 * S, 1, name="serve", job="9002"),
            *stall_everywhere(11 * S, 15 * S, 1),
            records.KernelLog(time_ns=START + 20 * S, text=MES_HANG),
            *(
                kind(time_ns=START + at + n, gpu_id=GPU + n, sequence=1)
                for kind, at in [(records.ResetStart, 21 * S), (records.ResetEnd, 46 * S)]
                for n in range(8)
            ),
        ]
    )


@pytest.fixture
def files(tmp_path):
    """The node's recording, and a second one of the same boot and time."""
    headers = [made.origin(gpus=GPUS, boot_id="b", trace_id=name) for name in ("node", "job")]
    return [
        write_batches(tmp_path / f"{header.trace_id}.msgpack", made.trace(story(), header))
        for header in headers
    ]


def test_parquet_sums_by_job_as_the_report_does(files, tmp_path):
    cli("export", *files, "--format", "parquet", "-o", tmp_path / "out")

    def query(columns, kind, rest=""):
        path = tmp_path / f"out/*/kind={kind}/*.parquet"
        return duckdb.sql(f"select {columns} from '{path}' {rest}").fetchall()

    by_job = dict(query("job, sum(duration_ns)", "process_stall", "group by job"))
    with tracer.read(*files) as recording:
        groups = analyse(recording, by="job").groups
    assert by_job == {"9001": 3 * S, "9002": 4 * S}
    assert by_job == {group.key: group.stalled_ns for group in groups if group.stalls}
    columns = "rank, container, cause, culprit_name, site, len(gpu_ids)"
    assert query(columns, "process_stall", "order by time_ns") == [
        (5, "c1", "compaction", "kcompactd0", None, 8),
        (5, "c1", "fork", "train", "save (train.py:88)", 8),
        (None, None, None, None, None, 8),
    ]
    assert query("id, pci_address, count, duration_ns // 1000000000", "incident") == [
        ("scheduler-hang", PCI, 1, 0),
        ("gpu-reset", PCI, 1, 25),
    ]


def test_the_drivers_own_records_come_once_from_traces_that_overlap(files):
    done = cli("export", *files, "--format", "jsonl", "--kind", "stall")
    assert len(done.stdout.splitlines()) == 3 * 8


def test_text_has_the_derived_rows_only_when_asked(files):
    assert "process_stall" not in cli("export", files[0], "--format", "jsonl").stdout
    done = cli("export", files[0], "--format", "csv", "--kind", "process_stall")
    rows = csv.DictReader(io.StringIO(done.stdout))
    assert [(row["job"], row["cause"]) for row in rows] == [
        ("9001", "compaction"),
        ("9001", "fork"),
        ("9002", ""),
    ]


def test_perfetto_draws_steps_causes_and_incidents_under_the_right_process(files, tmp_path):
    cli("export", *files, "-o", tmp_path / "out.pftrace")
    with trace_processor(tmp_path / "out.pftrace") as query:
        rows = query(
            "select parent.name as owner, track.name as row, slice.name, dur / 1000000000 "
            "from slice join track on track.id = track_id "
            "join track parent on parent.id = track.parent_id "
            "where category in ('mark', 'process_stall', 'incident') order by ts"
        )
        train = "train 1 (rank 5)"
        assert rows[:3] == [
            (train, "Marks of thread 1", "step 7", 3),
            (train, "Stopped", "stopped by memory compaction by kcompactd0 (41)", 2),
            (train, "Stopped", "stopped by fork by the process itself", 1),
        ]
        hang, reset = rows[3:]
        assert (hang[:2], reset[:2], reset[3]) == (("node1", "Incidents"),) * 2 + (25,)
        assert "MES" in hang[2]
        assert "reset" in reset[2]
        assert query("select count(*) from track where name = 'serve 1'") == [(1,)]
        (why,) = query("select distinct string_value from args where key = 'debug.why'")
        assert why[0].startswith("the host moved or changed")


def test_perfetto_names_a_process_that_only_the_driver_named(tmp_path):
    (tmp_path / "a.log").write_text("9 1000 -42 d298 1\na 1700 -42 d298 0\nc 2a python\n")
    cli("export", tmp_path / "a.log", "-o", tmp_path / "out.pftrace")
    with trace_processor(tmp_path / "out.pftrace") as query:
        assert query("select name from track where name like '% 42'") == [("python 42",)]


async def test_a_real_sample_carries_its_function_and_line(tmp_path, capfd):
    perf.need_perf_events()
    program = perf.build_workload(tmp_path / "app", "-g")
    sink = await perf.traced(Samples("page-faults", callchain=True), command=[program, "1"])
    ((_, _, address),) = perf.regions(capfd.readouterr().out)
    source = perf.WORKLOAD_SOURCE.read_text().splitlines()
    line = next(number for number, text in enumerate(source, 1) if "THE FAULT" in text)
    cli("export", write_batches(tmp_path / "a.msgpack", sink.batches), "-o", tmp_path / "a.pftrace")
    with trace_processor(tmp_path / "a.pftrace") as query:
        arguments = dict(
            query(
                "select key, display_value from args where arg_set_id in (select arg_set_id "
                f"from args where key = 'debug.address' and int_value = {address})"
            )
        )
    assert (arguments["debug.function"], arguments["debug.line"]) == ("touch", str(line))
    assert arguments["debug.file"].endswith("workload.c")
    assert "main (workload.c:" in arguments["debug.callers"]


def test_the_early_stalls_of_a_long_recording_keep_their_causes():
    header, count = made.origin(), 12_000
    span = {"gpu_id": GPU, "triggers": ("userptr",), "retries": 0, "outcome": "complete"}
    found = []
    for at in range(S, (count + 1) * S, S):
        stall = records.Stall(time_ns=START + at, pid=1, duration_ns=MS, **span)
        found += [cause(at, 1, "madvise"), stall]
    first, whole, last = made.trace(found, header, START + (count + 1) * S)
    batches = with_derived_rows([first, *whole.pieces(1000), last], pytest.fail)
    causes = [row.cause for batch in batches for row in batch.records(derived.ProcessStall)]
    assert causes == ["madvise"] * count
