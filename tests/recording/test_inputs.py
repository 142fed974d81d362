"""Reading several files, warning of damage, and the progress bar."""

import contextlib
import os
import resource
import subprocess
import sys

import pytest

from support import cli, json_lines
from support import exports as made
from support.recordings import write_batches
from tracer import records
from tracer.cli.inputs import open_files
from tracer.recording.paths import distinct


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_file_counts_once_under_any_name(folder):
    (folder / "a").touch()
    (folder / "b").touch()
    os.link("a", "hard")
    os.symlink("b", "soft")
    assert distinct(["a", "./a", "soft", "hard", "b", "gone", "gone"]) == ["a", "soft", "gone"]


def test_one_pid_in_two_logs_is_two_processes(folder):
    (folder / "a.log").write_text("9 1000 -42 d298 1\n")
    (folder / "b.log").write_text("a 1700 -42 d298 0\n")
    with open_files(["a.log", "b.log"]) as inputs:
        for _ in range(2):
            stalls = [(b.header.host, s.outcome) for b in inputs for s in b.records(records.Stall)]
            assert stalls == [("a.log", "open")]
        assert inputs.merged


def test_256_hosts_need_only_a_few_descriptors():
    for n in range(256):
        write_batches(f"{n}.msgpack", made.trace(made.stall(0, n), made.origin(f"node{n}")))

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    done = cli("export", ".", "--format", "jsonl", "--kind", "stall", preexec_fn=limit)
    lengths = {row["host"]: row["duration_ns"] for row in json_lines(done.stdout)}
    assert lengths == {f"node{n}": n for n in range(256)}
    cli("export", ".", "--format", "parquet", "-o", "out", "--kind", "stall", preexec_fn=limit)
    assert len(os.listdir("out")) == 256


def test_cut_off_files_are_exported_with_a_bounded_number_of_warnings():
    for n in range(13):
        write_batches(f"{n}.msgpack", made.trace(made.stall(0, 1), made.origin(f"n{n}"))[:-1])
    done = cli("export", ".", "--format", "jsonl", "--kind", "stall")
    assert len(json_lines(done.stdout)) == 13
    assert done.stderr.splitlines()[10:] == ["kfd-tracer: and 3 more problems in the inputs"]
    strict = cli("export", "0.msgpack", "-o", "out.jsonl", "--strict", status=1)
    assert "without --strict" in strict.stderr
    assert os.path.getsize("out.jsonl")


def on_a_terminal(*arguments, delay_s, term="xterm", stdout=subprocess.DEVNULL):
    write_batches("a.msgpack", made.trace(made.stall(0, 1)))
    code = f"from tracer.cli import main, progress; progress.DELAY_S = {delay_s}; "
    code += "progress.REFRESH_S = 0; main()"
    ours, theirs = os.openpty()
    with (
        open(ours, "rb", 0) as screen,
        subprocess.Popen(
            [sys.executable, "-c", code, "export", "a.msgpack", *arguments],
            stdout=theirs if stdout is None else stdout,
            stderr=theirs,
            env=os.environ | {"TERM": term},
        ),
    ):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # the end of a terminal is an error
            while data := screen.read(4096):
                shown += data
    return shown.decode()


def test_the_bar_is_erased_before_anything_is_said():
    for output, said in ("out.csv", "exported 3"), ("/dev/full", "cannot write"):
        shown = on_a_terminal("--format", "csv", "-o", output, delay_s=0)
        bar, _, after = shown.rpartition("\x1b[2K")
        assert "Reading" in bar
        assert after.startswith(f"kfd-tracer: {said}")
        assert "\x1b[?25l" not in shown


def test_no_bar_for_quick_work_a_dumb_terminal_or_among_the_records():
    assert "\x1b" not in on_a_terminal("-o", "a.csv", delay_s=3600)
    assert "\x1b" not in on_a_terminal("-o", "b.csv", delay_s=0, term="dumb")
    shown = on_a_terminal("--format", "csv", delay_s=0, stdout=None)
    assert shown.startswith("kind,")
    assert "\x1b" not in shown


def test_protobuf_is_not_written_to_a_terminal():
    shown = on_a_terminal("--format", "perfetto", "-o", "-", delay_s=0, stdout=None)
    assert "not text" in shown
