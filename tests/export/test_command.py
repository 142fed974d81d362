"""`kfd-tracer export` as a user runs it: where output goes, and what happens when it cannot."""

import os
import resource
import shutil
import signal
import stat
import subprocess
import sys

import pytest

from support import KFD_TRACER, cli, json_lines
from support import exports as made
from support.exports import UNIX
from support.recordings import write_batches
from tracer import OutputError
from tracer.export.parquet import FILES
from tracer.files import filling_folder, replacing

FORMATS = ["jsonl", "csv", "perfetto", "parquet"]
LOG = "9 1000 -42 d298 1\na 1700 -42 d298 0\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_batches("a.msgpack", made.trace(made.stall(1, 4), made.origin("a")))
    return tmp_path


def big():
    calls = [made.call(n * n, n, f"call {n}") for n in range(5000)]
    return write_batches("big.msgpack", made.trace(calls))


def refusal(*arguments, status=1, **options):
    (line,) = cli("export", *arguments, status=status, **options).stderr.splitlines()
    return line


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def test_one_trace_has_no_host_and_several_have(folder):
    def stalls(*files, **options):
        done = cli("export", *files, "--format", "jsonl", "--kind", "stall", **options)
        assert not done.stderr
        return [(row.get("host"), row.get("unix_ns")) for row in json_lines(done.stdout)]

    write_batches("b.msgpack", made.trace(made.stall(2, 4), made.origin("b")))
    joined = (folder / "a.msgpack").read_bytes() + (folder / "b.msgpack").read_bytes()
    (folder / "joined").write_bytes(joined)
    (folder / "c.log").write_text(LOG)
    both = [("a", UNIX + 1), ("b", UNIX + 2)]
    assert stalls("a.msgpack") == [(None, None)]
    assert stalls(".") == stalls("joined") == both
    assert stalls("-", input=joined, text=False)[1] == both[1]
    assert stalls("a.msgpack", "c.log") == [("c.log", None), both[0]]  # texts are read first


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_the_suffix_chooses_and_only_force_replaces(folder, format):
    out = f"out.{format}"
    assert cli("export", "a.msgpack", "-o", out).stderr.endswith(f"exported 3 records to {out}\n")
    assert stat.S_IMODE(os.stat(out).st_mode) in (0o600, 0o700)
    before, other = contents(folder), big()
    before["big.msgpack"] = (folder / other).read_bytes()
    assert "--force" in refusal(other, "-o", out)
    assert sys.executable in refusal(other, sys.executable, "-o", out, "--force")
    assert contents(folder) == before
    cli("export", other, "-o", out, "--force")
    assert contents(folder) != before
    assert sorted(os.listdir()) == ["a.msgpack", "big.msgpack", out]


@pytest.mark.parametrize("name", ["a.msgpack", "hard", "soft", "./sub/../a.msgpack"])
def test_an_input_is_never_overwritten(folder, name):
    os.link("a.msgpack", "hard")
    os.symlink("a.msgpack", "soft")
    os.mkdir("sub")
    before = contents(folder)
    assert "one of the inputs" in refusal(".", "--format", "csv", "-o", name, "--force")
    assert contents(folder) == before


def test_nor_is_one_that_the_shell_redirected(folder):
    before = contents(folder)
    with open("a.msgpack", "ab") as appended, open("a.msgpack", "rb") as same:
        streams = {"stdout": appended, "stderr": subprocess.PIPE, "capture_output": False}
        assert "stdout is one of the inputs" in refusal("a.msgpack", "--format", "csv", **streams)
        line = refusal("-", "--format", "csv", "-o", "a.msgpack", "--force", stdin=same)
        assert "one of the inputs" in line
    assert "not a folder" in refusal("a.msgpack", "--format=parquet", "-o", "a.msgpack", "--force")
    assert contents(folder) == before


def test_force_removes_only_an_earlier_export_from_a_folder(folder):
    cli("export", "a.msgpack", "--format", "parquet", "-o", ".", "--force")
    (folder / "host=a/kind=stall/mine.parquet").write_text("mine")
    cli("export", big(), "--format", "parquet", "-o", ".", "--force", "--kind", "api_call")
    assert sorted(name for name, data in contents(folder).items() if data) == [
        *("a.msgpack", "big.msgpack", "host=a/kind=stall/mine.parquet"),
        *("host=node1/kind=api_call/part-0.parquet", "host=node1/kind=trace/part-1.parquet"),
    ]
    assert os.listdir("host=a") == ["kind=stall"]


def test_what_appears_meanwhile_or_is_a_dangling_link_is_left_alone(folder):
    with pytest.raises(OutputError, match="exists"), replacing("out", force=False):
        (folder / "out").write_text("theirs")
    theirs = folder / "history/host=a/kind=b/part-0.parquet"
    with (
        pytest.raises(OutputError, match="exists"),
        filling_folder("history", FILES, force=False),
    ):
        theirs.parent.mkdir(parents=True)
        theirs.write_text("theirs")
    assert (folder / "out").read_text() == theirs.read_text() == "theirs"
    os.symlink("elsewhere", "link")
    assert "exists" in refusal("a.msgpack", "--format", "csv", "-o", "link")
    assert sorted(os.listdir()) == ["a.msgpack", "history", "link", "out"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_write_that_fails_midway_gives_one_line_and_leaves_nothing(format):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    line = refusal(big(), "--format", format, "-o", "out", preexec_fn=limit)
    assert line == "kfd-tracer: cannot write out: File too large; raise the limit (ulimit -f)"
    assert sorted(os.listdir()) == ["a.msgpack", "big.msgpack"]


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_places_that_cannot_be_written(format):
    os.mkdir("locked", 0o555)
    # Without this capability, permissions bind root too.
    mortal = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*mortal, KFD_TRACER, "export", "a.msgpack", "--format", format, "-o", "locked/out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "cannot write locked/out: Permission denied; check" in done.stderr
    line = refusal("a.msgpack", "--format", format, "-o", "no\x1b\udcff\nsuch/out")
    assert "cannot write no\\x1b\\udcff\\nsuch/out: No such file" in line


def test_devices_pipes_and_folders_as_a_file():
    options = "a.msgpack", "--format", "csv", "-o"
    assert "No space left" in refusal(*options, "/dev/full")
    assert "Is a directory" in refusal(*options, ".")
    assert "Is a directory" in refusal(*options, "new/")
    assert cli("export", *options, "/dev/stdout").stdout.count("\n") == 4
    assert "stdout is closed" in refusal(*options, "-", preexec_fn=lambda: os.close(1))


@pytest.mark.parametrize("format", ["jsonl", "perfetto"])
def test_a_closed_pipe_gives_one_line(format):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        arguments = big(), "--format", format, "-o"
        streams = {"stdout": pipe, "stderr": subprocess.PIPE, "capture_output": False}
        assert "stopped early" in refusal(*arguments, "-", status=0, **streams)


@pytest.mark.parametrize(
    ("format", "number"), [("csv", signal.SIGINT), ("parquet", signal.SIGTERM)]
)
def test_an_interrupted_export_leaves_nothing(folder, format, number):
    with subprocess.Popen(
        [KFD_TRACER, "export", "-", "--format", format, "-o", "out"],
        stdin=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as running:
        running.stdin.write(LOG.encode() * 30_000)  # returns once it is being read
        assert list(folder.rglob(".kfd-tracer-partial-*"))
        running.send_signal(number)
        running.stdin.close()
    assert running.returncode == 128 + number
    assert os.listdir() == ["a.msgpack"]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "add --format, with one of jsonl, csv"),
        (["--format", "perfetto"], "add -o trace.pftrace"),
        (["--format", "parquet", "-o", "-"], "add -o FOLDER"),
        (["--format", "csv", "--kind", "stalls"], "no kind 'stalls'; try stall"),
    ],
)
def test_wrong_usage(arguments, text):
    assert text in refusal("a.msgpack", *arguments, status=2)


@pytest.mark.parametrize(("module", "extra"), [("pyarrow", "parquet"), ("perfetto", "perfetto")])
def test_a_missing_extra_gives_the_command_that_installs_it(module, extra):
    hide = f"import sys; sys.modules[{module!r}] = None; import tracer.cli; tracer.cli.main()"
    command = [sys.executable, "-c", hide, "export", "a.msgpack", "-o"]
    done = subprocess.run([*command, f"out.{extra}"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "pip install" in done.stderr
    assert f"[{extra}]" in done.stderr
    assert os.listdir() == ["a.msgpack"]
    subprocess.run([*command, "out.csv"], check=True)


def test_to_arrow_says_so_too():
    hide = "import sys, tracer; sys.modules['pyarrow'] = None; r = tracer.read('a.msgpack'); "
    code = hide + "print(r.to_numpy('stall')['duration_ns']); r.to_arrow('stall')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[3]\n"
    assert "UnavailableError: Parquet or Arrow output needs the 'parquet' extra" in done.stderr


def test_what_is_worth_knowing_is_said():
    write_batches("job.msgpack", made.training_job())
    done = cli("export", "job.msgpack", "--format", "jsonl", "--kind", "stall")
    assert "may be missing in 1 place: add --kind lost" in done.stderr
    assert "exported 1 record (simulated) to stdout" in done.stderr
    done = cli("export", "a.msgpack", "--format", "csv", "--kind", "kernel")
    assert done.stdout.count("\n") == 1
    assert "no records of those kinds" in done.stderr
    assert "(some simulated)" in cli("export", ".", "-o", "both.csv").stderr
    shutil.copy("a.msgpack", "copy.msgpack")
    line = refusal("a.msgpack", "copy.msgpack", "--format", "jsonl", status=0)
    assert "a trace is in the inputs twice, and is counted once" in line


def test_a_log_beside_a_recording_cannot_share_its_timeline(folder):
    (folder / "c.log").write_text(LOG)
    done = cli("export", "a.msgpack", "c.log", "-o", "out.pftrace")
    assert "export it by itself" in done.stderr


@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_hostile_file_task_and_host_names_stay_text(folder, format):
    name = os.fsdecode(b"=a\x1b[2J\n\xff.log")
    (folder / name).write_bytes(b"1 2a:=x\x07\xff\n" + LOG.encode())
    traces = [
        b for text in made.HOSTILE for b in made.trace(made.every_kind(text), made.origin(text))
    ]
    write_batches("hostile.msgpack", traces)
    done = cli("export", name, "hostile.msgpack", "--format", format, text=False)
    lines = done.stdout.decode().split("\n")
    assert all(line.isprintable() for line in lines)
    if format == "jsonl":
        rows = json_lines(done.stdout)
        assert {row["host"] for row in rows} == {*made.HOSTILE, "=a\x1b[2J\n\\xff.log"}
        assert {row["name"] for row in rows if row["kind"] == "kernel"} == set(made.HOSTILE)
    else:
        assert lines[1].startswith("vm_fault,1000,,'=a\\x1b[2J\\n\\xff.log,")
        assert ",'=x\\x07\\xff," in lines[1]
