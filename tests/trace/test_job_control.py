"""The terminal's signals, under a real interactive shell, with and without `record`."""

import contextlib
import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys

import pytest

import tracer
from support import KFD_TRACER, need_program
from support.standin import wait_until
from tracer.host import procfs

CTRL_C, CTRL_Z, CTRL_BACKSLASH = "\x03", "\x1a", "\x1c"
RECORD = f"{KFD_TRACER} record -q --force --"
# Says who it is, and then echoes what is typed, unless it is told to keep off the terminal.
JOB = """
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.SIG_DFL)
if "stubborn" in sys.argv:
    signal.signal(signal.SIGTSTP, lambda *_: os.write(1, b"I go on\\n"))
print(f"job {os.getpid()}.", flush=True)
while "deaf" in sys.argv:
    time.sleep(1)
for line in sys.stdin:
    print(f"read {line.strip()}.", flush=True)
"""


class Shell:
    def __init__(self, terminal, pid):
        self.terminal, self.pid = terminal, pid
        self._unread = ""

    def type(self, text):
        self.terminal.write(text.encode())

    def expect(self, pattern):
        while not (found := re.search(pattern, self._unread)):
            assert select.select([self.terminal], [], [], 60)[0], self._unread
            self._unread += self.terminal.read(4096).decode()
        self._unread = self._unread[found.end() :]
        return found

    def start(self, command):
        self.type(command + "\n")
        return int(self.expect(r"job (\d+)\.")[1])

    def status(self):
        self.expect("prompt>")
        self.type("echo status $?.\n")
        status = int(self.expect(r"status (\d+)\.")[1])
        self.expect("prompt>")
        return status

    def check_reading(self, word):
        self.type(f"{word}\n")
        self.expect(f"read {word}\\.")


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "job").write_text(JOB)
    ours, theirs = pty.openpty()

    def log_in():
        for number in signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGHUP:
            signal.signal(number, signal.SIG_DFL)
        os.login_tty(theirs)

    command = [need_program("bash"), "--norc", "--noediting", "-i"]
    variables = os.environ | {"PS1": "prompt>", "HISTFILE": ""}
    options = {"env": variables, "cwd": tmp_path, "preexec_fn": log_in, "close_fds": False}
    with subprocess.Popen(command, **options) as bash, open(ours, "r+b", 0) as terminal:
        os.close(theirs)
        opened = Shell(terminal, bash.pid)
        opened.type("ulimit -c 0\n")
        opened.expect("(?s)prompt>.*prompt>")
        try:
            yield opened
        finally:
            for pid in procfs.pids():
                with contextlib.suppress(ProcessLookupError):
                    if os.getsid(pid) == bash.pid:
                        os.kill(pid, signal.SIGKILL)


def job(*words):
    return shlex.join([sys.executable, "-IS", "job", *words])


def is_stopped(pid):
    return procfs.read_stat(pid).state == "T"


def exit_in(folder):
    with tracer.read(folder / "trace.msgpack") as recording:
        *_, last = recording.records(tracer.records.ProcessExit)
        assert recording.complete
        return last.exit_status


@pytest.mark.parametrize("before", ["", RECORD], ids=["alone", "traced"])
@pytest.mark.parametrize("wrapper", ["", "timeout 1h"])
def test_reading_stopping_continuing_and_interrupting(shell, tmp_path, before, wrapper):
    pid = shell.start(f"{before} {wrapper} {job()}")
    shell.check_reading("one")
    shell.type(CTRL_Z)
    wait_until(lambda: is_stopped(pid))  # until then it could read what we type for the shell
    assert shell.status() == 128 + signal.SIGTSTP
    shell.type("fg\n")
    wait_until(lambda: not is_stopped(pid))
    shell.check_reading("two")
    shell.type(CTRL_C)
    assert shell.status() == 128 + signal.SIGINT
    assert not procfs.is_running(pid)
    assert not before or exit_in(tmp_path) == 130


def test_in_a_pipeline_the_signals_are_passed_on(shell, tmp_path):
    pid = shell.start(f"{RECORD} timeout 1h {job('deaf')} | cat")
    wait_until(lambda: (tmp_path / "trace.msgpack").stat().st_size)
    shell.type(CTRL_Z)
    assert shell.status() == 128 + signal.SIGTSTP
    wait_until(lambda: is_stopped(pid))
    shell.type("fg\n")
    wait_until(lambda: not is_stopped(pid))
    shell.type(CTRL_BACKSLASH)
    shell.expect("prompt>")
    wait_until(lambda: not procfs.is_running(pid))
    assert exit_in(tmp_path) == 128 + signal.SIGQUIT


def test_a_job_that_will_not_stop_keeps_the_terminal(shell, tmp_path):
    shell.start(f"{RECORD} {job('stubborn')}")
    wait_until(lambda: (tmp_path / "trace.msgpack").stat().st_size)
    shell.type(CTRL_Z)
    shell.expect("I go on")
    shell.check_reading("still")
    shell.type("\x04")
    assert shell.status() == 0


@pytest.mark.parametrize("wrapper", ["", "timeout 1h"])
def test_ctrl_c_ends_the_shells_loop(shell, tmp_path, wrapper):
    shell.start(f"for n in 1 2; do {RECORD} {wrapper} {job()}; touch went-on; done")
    shell.check_reading("one")
    shell.type(CTRL_C)
    shell.expect("prompt>|job ")
    assert not (tmp_path / "went-on").exists()


def test_a_closed_terminal_hangs_up_the_job(shell, tmp_path):
    pid = shell.start(f"{RECORD} timeout 1h {job('deaf')}")
    record = procfs.read_stat(procfs.read_stat(pid).parent).parent
    shell.terminal.close()
    wait_until(lambda: not procfs.is_running(pid) and not procfs.is_running(record))
    assert exit_in(tmp_path) == 128 + signal.SIGHUP


def test_a_stop_by_pid_does_not_stop_the_recording(shell):
    pid = shell.start(f"{RECORD} {job()}")
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: is_stopped(pid))
    os.kill(pid, signal.SIGCONT)
    shell.check_reading("again")
    shell.type("\x04")
    assert shell.status() == 0


def test_a_job_that_began_in_the_background_can_read_after_fg(shell):
    shell.start(f"{RECORD} timeout 1h {job()} &")
    shell.type("fg\n")
    shell.expect("timeout 1h")
    shell.check_reading("one")
    shell.type(CTRL_C)
    assert shell.status() == 128 + signal.SIGINT
