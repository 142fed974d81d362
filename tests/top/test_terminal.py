"""`top` in a real terminal: tmux, on a socket of the test's own."""

import os
import re
import select
import shlex
import signal
import subprocess
import time

import pytest

from support import KFD_TRACER, need_program, recordings
from tracer import Gpu, records

TOP = f"{shlex.quote(KFD_TRACER)} top --interval 0.1s"
# The alternate screen, the cursor, wrapping, and the top and bottom of the scrolling region.
STATE = "#{alternate_on} #{cursor_flag} #{wrap_flag} #{scroll_region_upper} #{scroll_region_lower}"


class Tmux:
    def __init__(self, folder):
        self.folder = folder
        self.command = [need_program("tmux"), "-u", "-f", "/dev/null", "-S", folder / "socket"]

    def __call__(self, *arguments):
        variables = os.environ | {"LC_ALL": "C.UTF-8", "PS1": "ready> ", "HISTFILE": ""}
        options = {"capture_output": True, "text": True, "check": True, "env": variables}
        return subprocess.run([*self.command, *arguments], **options).stdout

    def type(self, line):
        self("send-keys", "-l", line + "\n")

    def wait_for(self, pattern, *, history=False):
        deadline = time.monotonic() + 60
        while True:
            screen = self("capture-pane", "-p", *(["-S", "-"] if history else []))
            if re.search(pattern, screen, re.MULTILINE):
                return screen
            assert time.monotonic() < deadline, screen
            time.sleep(0.05)

    def start_top(self, arguments):
        """Unlike bash, sh does not put the terminal's modes right by itself."""
        self.type(f"stty -g >before; sh -c 'echo $$ >pid; exec \"$@\"' - {TOP} {arguments}")

    def pid(self):
        return int((self.folder / "pid").read_text())

    def check_restored(self, status=0, lines=24):
        self.wait_for(r"ready>\s*\Z")
        self.type("status=$?; stty -g >after; echo status $status.")
        screen = self.wait_for(r"^status \d+\.")
        assert f"status {status}." in screen and "Traceback" not in screen
        assert (self.folder / "before").read_text() == (self.folder / "after").read_text()
        assert self("display", "-p", STATE).split() == ["0", "1", "1", "0", str(lines - 1)]
        return screen


@pytest.fixture
def tmux(open_folder):
    tmux = Tmux(open_folder)
    tmux("new-session", "-d", "-x", "80", "-y", "24", "-c", open_folder, "sh", "-i")
    try:
        tmux.wait_for("ready>")
        yield tmux
    finally:
        tmux("kill-session")


def follow(tmux):
    """A log in which process 4242 is still stopped. The retry shows that it is not exiting."""
    (tmux.folder / "log").write_text("9 1000000000 -4242 d298 1\na 1000000001 -4242 d298 R\n")
    tmux.start_top("--from log --follow")
    return tmux.wait_for(r"4242 .* 100% .*█ .* stopped now for \d")


def test_it_is_live_survives_a_resize_and_restores_the_terminal(tmux):
    follow(tmux)
    assert tmux("display", "-p", STATE).startswith("1 0 0")
    tmux.wait_for(r"stopped now for [1-9]\.\d s")
    tmux("resize-window", "-x", "3", "-y", "2")
    tmux.wait_for(r"\Ato…")
    tmux("resize-window", "-x", "160", "-y", "40")
    assert tmux.wait_for(r"TO HOST/s(.*\n){30,}q quit").count("4242") == 1
    with open(tmux.folder / "log", "a") as log:
        log.write("a 61000000000 -4242 d298 0\n")
    assert "stopped" not in tmux.wait_for(r"4242 .* 1 +60 s .*\?$")
    tmux("send-keys", "q")
    assert re.search(r"4242 .* 60 s", tmux.check_restored(lines=40))


@pytest.mark.parametrize("how", ["C-c", "C-\\", signal.SIGTERM])
def test_every_way_out_restores_the_terminal(tmux, how):
    follow(tmux)
    tmux("send-keys", how) if isinstance(how, str) else os.kill(tmux.pid(), how)
    assert "ended in" in tmux.check_restored()


def test_it_gives_the_terminal_back_while_suspended(tmux):
    follow(tmux)
    tmux("send-keys", "C-z")
    tmux.check_restored(status=128 + signal.SIGSTOP)
    tmux.type("clear; fg")
    tmux.wait_for("stopped now for")
    tmux("send-keys", "q")
    tmux.check_restored()


def test_it_ends_when_its_terminal_does(tmux):
    follow(tmux)
    pidfd = os.pidfd_open(tmux.pid())
    tmux("new-window", "sh")
    tmux("kill-window", "-t", ":0")
    with open(pidfd) as exited:
        assert select.select([exited], [], [], 60)[0]


def test_64_partitions_hostile_names_and_the_keys(tmux):
    gpus = tuple(Gpu(gpu_id=60000 + n, architecture="gfx942", partition=n % 8) for n in range(64))
    names = ["\x1b]2;owned\x07", "\x1b[?1049l", "a\nb[red]", "日本語の長い名前です"]
    found = [records.Process(time_ns=0, pid=100 + n, name=names[n % 4]) for n in range(30)]
    found.append(records.QueueEvict(time_ns=0, pid=102, gpu_id=60063, trigger="ttm"))
    recordings.write(tmux.folder / "t", found, recordings.header(gpus=gpus), end_ns=10**9)
    tmux.start_top("--from t")
    screen = tmux.wait_for("the trace has ended")
    assert all(str(gpu.gpu_id) in screen for gpu in gpus)
    assert "\\x1b[?1049l" in screen and re.search(r"STATE\n +102 a\\nb\[red\] +100%", screen)
    assert tmux("display", "-p", "#{alternate_on} #{m:*owned*,#{pane_title}}") == "1 0\n"
    tmux("send-keys", "s", "s", "s", "Down", "j")
    tmux.wait_for(r"^3 to \d+ of 30(.*\n)+.*sort: pid")
    tmux("send-keys", "g", "g", *["NPage"] * 9)
    tmux.wait_for(r"60063 gfx942 part 7 +100%")
    tmux("send-keys", "C-c")
    tmux.check_restored()


def test_a_command_keeps_its_keys_and_its_output(tmux):
    script = "read line; seq 101 160; echo got $line; read line; exit 7"
    tmux.start_top(f"-- sh -c '{script}'")
    tmux.wait_for(r"STALLED.*\n +\d+ sh ")
    tmux.type("quiet")
    tmux.wait_for(r"got quiet\n(.*\n)*top .*\n(.*\n)*.*STALLED")
    tmux.type("")
    tmux.check_restored(status=7)
    output = "".join(f"{number}\n" for number in range(101, 161))
    assert tmux.wait_for(output + "got quiet", history=True).count("STALLED") == 1


def test_with_a_command_it_gives_the_lower_half_back_while_suspended(tmux):
    tmux.start_top("-- sh -c 'read line; exit 7'")
    tmux.wait_for(r"STALLED.*\n +\d+ sh ")
    tmux("send-keys", "C-z")
    tmux.check_restored(status=128 + signal.SIGTSTP)
    tmux.type("clear; fg")
    tmux.wait_for(r"STALLED.*\n +\d+ sh ")
    tmux.type("")
    tmux.check_restored(status=7)
