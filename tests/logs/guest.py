"""Runs in the VM rig: has the kernel print a crash, and saves what the real tools make of it.

The lines are ours, printed by the rig's module. The kernel's log, its boot lines, the kill for lack
of memory, dmesg and the journal are real.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import attrs

import tracer
from tracer.doctor import incidents

DMESG = {
    "plain": [],
    "ctime": ["-T"],
    "human": ["-H", "--nopager"],
    "iso": ["--time-format", "iso", "-x"],
    "delta": ["-d"],
    "raw": ["-r"],
    "notime": ["-t"],
    "colour": ["--color=always"],
}


def print_story():
    previous = 0
    for seconds, text in json.loads(Path("story.json").read_text()):
        time.sleep(seconds - previous)
        previous = seconds
        Path("/dev/kfd-inject").write_text(f"log 3 {text}\n")


def run_out_of_memory():
    root = Path("/dev/shm/cgroups")
    root.mkdir()
    subprocess.run(["mount", "-t", "cgroup2", "none", root], check=True)
    (root / "cgroup.subtree_control").write_text("+memory")
    (root / "small").mkdir()
    (root / "small/memory.max").write_text("8M")
    script = f"echo $$ >{root}/small/cgroup.procs; exec dd if=/dev/zero of=/dev/null bs=64M count=1"
    assert subprocess.run(["sh", "-c", script]).returncode == -9


def save(name, *command):
    with open(name, "wb") as file:
        subprocess.run(command, stdout=file, check=True)


def wait_for_journal(words):
    while not any(words in path.read_bytes() for path in Path("/run/log").glob("journal/*/*")):
        time.sleep(0.5)


@contextlib.contextmanager
def journal():
    """Keep a journal meanwhile, and then copy it out. It dates a line when it first sees it."""
    Path("/etc/machine-id").write_text("0123456789abcdef" * 2 + "\n")
    Path("/etc/systemd/journald.conf").write_text("[Journal]\nStorage=volatile\n")
    for folder in "/run/systemd/journal", "/run/log/journal":
        os.makedirs(folder, exist_ok=True)
    with subprocess.Popen(["/lib/systemd/systemd-journald"]) as daemon:
        try:
            Path("/dev/kfd-inject").write_text("log 6 the test begins\n")
            wait_for_journal(b"the test begins")
            yield
            wait_for_journal(b"Killed process")
        finally:
            daemon.terminate()
    subprocess.run("cp /run/log/journal/*/*.journal .", shell=True, check=True)


def main():
    socket.sethostname("node1")
    checks = [incidents.check()]
    sources, sinks = [tracer.sources.Host()], [tracer.sinks.File("live.msgpack")]
    with journal(), tracer.sync.open_trace(sources=sources, sinks=sinks):
        print_story()
        run_out_of_memory()
    checks.append(incidents.check())
    Path("doctor.json").write_text(json.dumps([attrs.asdict(check) for check in checks]))
    for name, options in DMESG.items():
        save(f"dmesg-{name}.txt", "dmesg", *options)
    with open("kmsg.txt", "wb") as file:
        subprocess.run(
            ["dd", "if=/dev/kmsg", "iflag=nonblock", "bs=8k"],
            stdout=file,
            stderr=subprocess.DEVNULL,
        )
    Path("release").write_text(os.uname().release)


if __name__ == "__main__":
    sys.exit(main())
