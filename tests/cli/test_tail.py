import json
import os
import pty
import subprocess

import attrs
import pytest

import tracer
from support import KFD_TRACER, cli, json_lines, recordings
from support.logs import CAPTURES, S
from support.recordings import GPU0, GPU1
from support.samples import every_kind
from tracer import records as r
from tracer.records.schema import KINDS, fields

HOSTILE = "\x1b[2J\x9b[red]\n\u202e"


@pytest.fixture
def story(tmp_path):
    def on_both(kind, time_ns, **fields):
        return [
            kind(time_ns=time_ns + n, pid=7, gpu_id=g, **fields) for n, g in enumerate([GPU0, GPU1])
        ]

    fault = {"pid": 8, "gpu_id": GPU1, "address": 0x5000}
    records = [
        r.Process(time_ns=0, pid=7, name="train.py"),
        *on_both(r.QueueEvict, S, trigger="userptr"),
        r.FaultStart(time_ns=2 * S, access="read", **fault),
        r.FaultEnd(time_ns=2 * S + 1500, resolution="updated", **fault),
        *on_both(r.QueueRestore, 9 * S),
        r.Lost(time_ns=10 * S, where="driver", gpu_id=GPU0, kinds=("unmap",)),
    ]
    header = recordings.header(host=os.uname().nodename)
    return recordings.write(tmp_path / "story.msgpack", records, header)


def test_aligned_lines_with_names_and_one_for_a_stall_on_every_gpu(story):
    assert cli("tail", "--from", story, env=os.environ | {"TZ": "UTC"}).stdout.splitlines() == [
        "08:00:01.000000 queue_evict   2 GPUs         train.py[7]                   queues stopped: userptr",  # noqa: E501
        "08:00:02.000000 page_fault    gfx90a#10006   [8]                   1.5 µs  read at 0x5000, updated",  # noqa: E501
        "08:00:09.000000 queue_restore 2 GPUs         train.py[7]                   queues restored",  # noqa: E501
        "08:00:01.000000 stall         2 GPUs         train.py[7]              8 s  userptr",
        "08:00:10.000000 lost          gfx90a#53912   -                             possibly some records (unmap): the driver's queue was full",  # noqa: E501
    ]


@pytest.mark.parametrize(
    ("filters", "kinds"),
    [
        (["--kind", "stall", "--kind", "fault-start"], "fault_start stall stall lost"),
        (["--pid", "8"], "fault_start fault_end page_fault lost"),
        (["--only-pid", "8", "--kind", "page_fault,stall"], "page_fault lost"),
        (["--gpu", "gfx90a#10006", "--kind", "stall"], "stall"),
        (["--min-duration", "1ms"], "stall stall lost"),
    ],
)
def test_filters(story, filters, kinds):
    records = json_lines(cli("tail", "--json", "--from", story, *filters).stdout)
    assert [record["kind"] for record in records] == kinds.split()


def test_json_is_what_export_gives():
    log = CAPTURES / "linux-6.12.raw"
    assert (
        cli("tail", "--json", "--from", log).stdout
        == cli("export", log, "--format", "jsonl").stdout
    )


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_only_on_a_terminal_that_wants_it(story, env, coloured):
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as terminal, open(theirs, "wb"):
        env = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | env
        subprocess.run([KFD_TRACER, "tail", "--from", story], stdout=theirs, env=env, check=True)
        assert (b"\x1b[" in terminal.read(4096)) == coloured


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_every_kind_prints_one_line_and_hostile_text_stays_text(tmp_path, form):
    def spoil(record):
        texts = [name for name, field in fields(type(record)).items() if field.form == "text"]
        return attrs.evolve(record, **dict.fromkeys(texts, HOSTILE))

    gpus = (tracer.Gpu(gpu_id=102, architecture=HOSTILE),)
    header = recordings.header(host=HOSTILE, gpus=gpus)
    path = recordings.write(tmp_path / "a.msgpack", map(spoil, every_kind()), header)
    lines = cli("tail", "--from", path, "--kind", "all", *form).stdout.split("\n")[:-1]
    assert all(line.isprintable() for line in lines)
    kinds = (
        {x["kind"] for x in json_lines("\n".join(lines))} if form else {x.split()[2] for x in lines}
    )
    assert kinds == {kind.kind for kind in KINDS}


def test_a_closed_pipe_ends_it_quietly(tmp_path):
    (log := tmp_path / "a.log").write_bytes(b"b 1 -7 @1(1) a 1\n" * 200_000)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([KFD_TRACER, "tail", "--from", log], **pipes) as tail:
        assert b"unmap" in tail.stdout.readline()
        tail.stdout.close()
        errors = [line for line in tail.stderr if b"C part" not in line]
    assert (tail.returncode, errors) == (0, [])


def test_following_a_log_that_grows_and_is_rotated(tmp_path):
    (log := tmp_path / "a.log").write_text("9 1 -7 a 1\na 5 -")
    command = [KFD_TRACER, "tail", "--from", log, "--follow"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as tail:
        assert "queue_evict" in tail.stdout.readline()
        with open(log, "a") as file:
            file.write("7 a R\n")
        assert "put off" in tail.stdout.readline()
        log.rename(tmp_path / "a.log.1")
        log.write_text("a 9 -7 a 0\n")
        assert "queue_restore" in tail.stdout.readline()
        assert "8 ns  userptr, 1 retry" in tail.stdout.readline()
        tail.stdout.close()  # which ends it, though it has nothing more to print
    assert tail.returncode == 0


def test_with_a_command_it_prints_to_stderr_unless_told(tmp_path):
    done = cli("tail", "--", "echo", "hello")
    assert (done.stdout, "process_exit" in done.stderr) == ("hello\n", True)
    done = cli("tail", "--print-to", tmp_path / "lines", "--", "true")
    assert ("process_exit" in done.stderr, "process_exit" in (tmp_path / "lines").read_text()) == (
        False,
        True,
    )


def test_list_shows_the_gpus(driver):
    assert "40002   2     gfx90a        standin  0000:02:00.0" in cli("list", env=driver.env).stdout
    listed = json.loads(cli("list", "--json", env=driver.env).stdout)
    assert [gpu["gpu_id"] for gpu in listed["gpus"]] == driver.gpu_ids


def test_the_demo_is_labelled_and_diagnoses_both_troubles(tmp_path):
    shown = cli("demo", "-o", tmp_path / "demo.msgpack").stdout
    assert "SIMULATED DATA" in shown
    report = json.loads(cli("report", tmp_path / "demo.msgpack", "--json").stdout)
    assert {"ping-pong", "host-memory-stalls"} <= {finding["id"] for finding in report["findings"]}
    records = json_lines(cli("export", tmp_path / "demo.msgpack", "--format", "jsonl").stdout)
    assert all(record["simulated"] for record in records)
