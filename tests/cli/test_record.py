"""`record` as a wrapper: what the command sees, signals, and what goes wrong around it."""

import contextlib
import os
import pty
import re
import signal
import stat
import subprocess
import sys

import pytest

import tracer
from support import KFD_TRACER, cli, in_vm
from support.logs import CAPTURES
from support.runtime import unprivileged
from support.standin import wait_until
from tracer import records as r
from tracer.kfd import native


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(*kinds, path="trace.msgpack"):
    with tracer.read(path) as recording:
        return list(recording.records(*kinds)), recording.complete


def has_begun(path="trace.msgpack"):
    return os.path.exists(path) and os.path.getsize(path)


def test_a_real_recording_on_any_machine():
    done = cli("record", "--", sys.executable, "-c", "print('out'); bytearray(b'x') * (40 << 20)")
    assert done.stdout == "out\n"
    assert done.stderr.count("no AMD GPU was found") >= (not tracer.list_gpus())
    assert stat.S_IMODE(os.stat("trace.msgpack").st_mode) == 0o600
    records, complete = read()
    assert (complete, records[-1].kind, records[-1].exit_status) == (True, "process_exit", 0)
    assert "exists: choose another name" in cli("record", "--", "touch", "ran", status=1).stderr
    assert (read()[0], os.path.exists("ran")) == (records, False)


LOOK_AROUND = (
    'cat /proc/$$/environ; ls /proc/$$/fd; cat /proc/$$/limits; cut -d" " -f5,6,7,18,19,41 '
    '/proc/$$/stat; cat; printf "%s|" "$@"'
)
# No shell runs this one, because a shell changes its own signal mask around each fork.
LOOK_AT_SIGNALS = ["grep", "-E", "^(Sig[IB]|Umask|NoNewPrivs)", "/proc/self/status"]


# What the docs say that an unprivileged trace adds, in order to cover the command's workers.
FOR_WORKERS = re.compile(
    rb"(?:KFD_TRACER_SHIM_\w+|HSA_TOOLS_LIB|HSA_TOOLS_ROCPROFILER_V1_TOOLS)=.*?\0"
)


@pytest.mark.parametrize("covers_workers", [False, True])
@pytest.mark.parametrize("ignored", [[], [signal.SIGHUP, signal.SIGINT, signal.SIGCHLD]])
def test_the_command_sees_what_it_would_without_us(driver, ignored, covers_workers):
    def prepare():
        os.dup2(2, 7)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2] * bool(ignored))
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)

    env = {name: driver.env[name] for name in ("PATH", "LD_PRELOAD", "KFD_STANDIN")}
    options = {"env": env | {"ODD": "\udcff\n"}, "preexec_fn": prepare, "close_fds": False}
    options |= {"input": b"in", "capture_output": True}
    record = (
        [*unprivileged(), KFD_TRACER, "record"]
        if covers_workers
        else [KFD_TRACER, "record", "--no-children"]
    )

    def seen_either_way(job):
        alone = subprocess.run(job, **options)
        traced = subprocess.run([*record, "--force", "--", *job], **options)
        seen = FOR_WORKERS.sub(b"", traced.stdout) if covers_workers else traced.stdout
        assert (traced.returncode, seen) == (0, alone.stdout)
        return seen

    shell = ["bash", "-c", LOOK_AROUND, "bash", "--help", "", "\udcff"]
    assert seen_either_way(shell).endswith(b"in--help||\xff|")
    blocked = re.search(rb"SigBlk:\t(\w+)", seen_either_way(LOOK_AT_SIGNALS))[1]
    assert bool(int(blocked, 16) & 1 << signal.SIGUSR2 - 1) == bool(ignored)


@pytest.mark.parametrize(
    ("job", "status"),
    [
        (["sh", "-c", "exit 42"], 42),
        (["sh", "-c", "kill -9 $$"], 137),
        (["nonesuch"], 127),
        (["/etc/passwd"], 126),
    ],
)
def test_the_commands_status_is_ours(job, status):
    cli("record", "-q", "--", *job, status=status)
    assert os.path.exists("trace.msgpack") == (status not in (126, 127))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("job", [[], ["--", "sleep", "600"]])
def test_a_signal_leaves_a_whole_file_and_no_child(number, job):
    command = [KFD_TRACER, "record", "-q", *job]
    default = lambda: signal.signal(number, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, start_new_session=True, preexec_fn=default) as record:
        wait_until(has_begun)
        record.send_signal(number)
    assert record.returncode == (128 + number if job else 0)
    assert read()[1]
    with pytest.raises(ProcessLookupError):
        os.killpg(record.pid, 0)


def test_a_signal_ends_a_start_up_that_hangs():
    os.mkfifo("unread")
    with subprocess.Popen([KFD_TRACER, "record", "-o", "unread", "--", "touch", "ran"]) as record:
        wait_until(lambda: len(os.listdir(f"/proc/{record.pid}/task")) > 1)  # one is opening it
        record.terminate()
    assert (record.returncode, os.listdir()) == (143, ["unread"])


def test_a_file_on_the_path_that_cannot_be_run(tmp_path):
    (tmp_path / "app").touch()
    cli("record", "--", "app", status=126, env=os.environ | {"PATH": str(tmp_path)})


def test_a_guard_does_not_pass_because_its_recording_is_gone():
    cli("record", "--fail-if", "stalled>1s", "--", "rm", "trace.msgpack", status=1)


@contextlib.contextmanager
def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    command = [KFD_TRACER, *arguments]

    def log_in():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.login_tty(theirs)

    with (
        open(ours, "r+b", 0) as terminal,
        subprocess.Popen(command, preexec_fn=log_in, close_fds=False) as process,
    ):
        os.close(theirs)
        yield process, terminal


def read_until(terminal, text):
    seen = b""
    while text not in seen:
        seen += terminal.read(4096)
    return seen


COUNTS_INTERRUPTS = """
import signal, sys, time
got = []
signal.signal(signal.SIGINT, lambda *_: got.append(1))
print("ready", sys.stdin.isatty(), flush=True)
while not got: time.sleep(0.01)
time.sleep(0.5)
sys.exit(10 + len(got))
"""


def test_ctrl_c_reaches_the_command_once_and_we_record_to_its_end():
    with on_a_terminal("record", "-q", "--", sys.executable, "-c", COUNTS_INTERRUPTS) as (
        record,
        terminal,
    ):
        read_until(terminal, b"ready True")
        terminal.write(b"\x03")
    assert record.returncode == 11
    assert read(r.ProcessExit)[0][-1].exit_status == 11


def test_a_closed_terminal_leaves_a_whole_file():
    with on_a_terminal("tail", "-o", "trace.msgpack") as (tail, terminal):
        wait_until(has_begun)
        terminal.close()
    assert (tail.returncode, read()[1]) == (0, True)


def test_duration_ends_the_recording_and_the_command_runs_on():
    command = [KFD_TRACER, "record", "-q", "--duration", "50ms", "--", "sh", "-c", "cat; exit 5"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as record:
        wait_until(lambda: has_begun() and read()[1])
        assert record.poll() is None
    assert record.returncode == 5


def test_attaching_ends_with_the_process():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        record = subprocess.Popen([KFD_TRACER, "record", "-q", "--pid", str(job.pid)])
        wait_until(has_begun)
    assert record.wait() == 0
    assert [each.pid for each in read(r.ProcessExit)[0]] == [job.pid]


def test_a_child_that_outlives_the_command_is_named_and_left_alone():
    job = "sleep 600 >/dev/null 2>&1 & echo $!"
    done = cli("record", "-q", "--", "sh", "-c", job, start_new_session=True)
    os.kill(int(done.stdout), signal.SIGKILL)
    assert f"the command left 1 process running ({int(done.stdout)})" in done.stderr
    assert read()[1]


def test_an_unwritable_folder_is_refused_before_the_command_runs():
    done = cli("record", "-o", "/proc/nowhere", "--", "touch", "ran", status=1)
    assert done.stderr.splitlines()[-1].startswith("kfd-tracer: cannot write /proc/nowhere: ")
    assert os.listdir() == []


FULL_DISK = """
mkdir /tmp/small && mount -t tmpfs -o size=64k small /tmp/small
"$0" record -q -o /tmp/small/a.msgpack -- sh -c '
    echo "burst 4000 unmap gap_us=1000 pid=$$" >/dev/kfd-inject; sleep 1; echo finished' >out 2>err
echo $? >status; cp /tmp/small/a.msgpack .; chmod 644 a.msgpack
"""


def test_a_full_disk_keeps_what_was_written_and_the_job_finishes(open_folder):
    in_vm("sh", "-c", FULL_DISK, KFD_TRACER, share=open_folder)
    assert [(open_folder / name).read_text() for name in ("out", "status")] == ["finished\n", "1\n"]
    (line,) = [line for line in (open_folder / "err").read_text().splitlines() if "write" in line]
    assert "No space left on device; free some space" in line
    unmaps, complete = read(r.Unmap, path=open_folder / "a.msgpack")
    assert (len(unmaps) > 50, complete) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--pid", "1", "--all"], 2, "give only one of"),
        (["--pid", "4194305"], 1, "there is no process 4194305"),
        (["--duration", "soon"], 2, "is not a duration"),
        (["--events", "stal"], 2, "try stall"),
        (["--events", "counter"], 2, "not among the driver's events"),
        (["--follow"], 2, "--follow needs --from"),
        (["--from", "missing"], 1, "cannot read missing: No such file"),
        (["--from", "."], 1, "holds no recording"),
        (["--from", "/etc/passwd"], 1, "has no driver line"),
        (["--from", "-"], 1, "standard input is empty"),
        (["--from", "/etc/passwd", "--page-size", "1000"], 2, "is not a page size"),
        (["-o", "", "--", "true"], 1, "cannot write"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_file(arguments, status, message):
    lines = cli("record", *arguments, status=status).stderr.splitlines()
    about_the_machine = "C part", "no AMD GPU", "not counting"
    (line,) = [line for line in lines if not any(words in line for words in about_the_machine)]
    assert message in line
    assert os.listdir() == []


def test_bad_input_costs_nothing_that_was_there(tmp_path):
    cli("record", "-q", "--from", CAPTURES / "linux-6.1.raw")
    before = read()
    cli("record", "--force", "--from", "/etc/passwd", status=1)
    assert (
        "also the input" in cli("record", "--force", "--from", "./trace.msgpack", status=1).stderr
    )
    assert read() == before == read(path=CAPTURES / "linux-6.1.raw")


@pytest.mark.parametrize("options", [[], ["--realtime"]])
def test_a_pipe_loses_nothing(options):
    lines = "".join(f"b {n} -7 @{n:x}(1) a 1\n" for n in range(100_000))
    cli("record", "-q", "--from", "-", "-o", "a.msgpack.zst", *options, input=lines)
    with tracer.read("a.msgpack.zst") as recording:
        assert [unmap.time_ns for unmap in recording.records(r.Unmap)] == list(range(100_000))
        assert ("priority" in recording.header.settings) == bool(options and native.MODULE)


def test_a_guard_does_not_pass_a_command_that_left_its_work_running(driver):
    job = ["sh", "-c", "sleep 100 >&- 2>&- & echo $!"]
    options = {"env": driver.env, "start_new_session": True, "status": 4}
    done = cli("record", "--fail-if", "stalled>1s", "--", *job, **options)
    os.kill(int(done.stdout), signal.SIGKILL)
    assert "stalls cannot be ruled out" in " ".join(cli("report", "trace.msgpack").stdout.split())
