"""Completion, by pressing Tab in the real shells."""

import os
import select
import subprocess
import time
from pathlib import Path

import pytest

from support import KFD_TRACER, cli, need_program

SHELLS = {
    "bash": (["--norc", "--noprofile"], 'eval "$(kfd-tracer completion bash)"'),
    "zsh": (["-f"], 'autoload -U compinit; compinit -uD; eval "$(kfd-tracer completion zsh)"'),
}
CASES = {
    "expo": "export",
    "export --forma": "--format",
    "export --format perf": "perfetto",
    "export --kind page_f": "page_fault",
    "export overn": "overnight.msgpack",
}


@pytest.fixture
def place(tmp_path):
    (tmp_path / "overnight.msgpack").touch()
    path = f"{Path(KFD_TRACER).parent}:{os.environ['PATH']}"
    return {
        "cwd": tmp_path,
        "env": os.environ | {"PATH": path, "HOME": str(tmp_path), "TERM": "xterm"},
    }


def wait_for(terminal, text):
    shown, deadline = b"", time.monotonic() + 60
    while text.encode() not in shown:
        assert select.select([terminal], [], [], max(deadline - time.monotonic(), 0))[0], shown
        shown += os.read(terminal, 4096)


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes(shell, place):
    options, setup = SHELLS[shell]
    ours, theirs = os.openpty()
    command = ["setsid", "--ctty", need_program(shell), *options, "-i"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, **place) as running:
        try:
            os.write(ours, f"PS1=ready$((1+1)); {setup}\n".encode())
            wait_for(ours, "ready2")
            for typed, word in CASES.items():
                # Then go to the start of the line, and have it printed instead of run.
                os.write(ours, f"kfd-tracer {typed}\t\x01printf '<%s>' \n".encode())
                wait_for(ours, f"<{word}>")
        finally:
            running.kill()
            os.close(ours)
            os.close(theirs)


def test_fish_completes(place):
    asks = "".join(f"; complete -C 'kfd-tracer {typed}'" for typed in CASES)
    script = "kfd-tracer completion fish | source" + asks
    command = [need_program("fish"), "--no-config", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, check=True, **place)
    assert [line.split("\t")[0] for line in done.stdout.splitlines()] == list(CASES.values())


def test_the_shell_is_the_users_unless_named():
    assert "compdef" in cli("completion", env=os.environ | {"SHELL": "/bin/zsh"}).stdout
    refused = cli("completion", env=os.environ | {"SHELL": "/bin/tcsh"}, status=2)
    assert "name the shell: one of bash, zsh, fish" in refused.stderr
