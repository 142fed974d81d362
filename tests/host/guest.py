"""What test_vm.py runs in the VM rig, as root. Each scene leaves files named after it.

Python is slow to start there, so every scene is a fork of this one process.
"""

import contextlib
import ctypes
import importlib
import os
import re
import runpy
import subprocess
import sys
import time
import traceback
from pathlib import Path

import trio

import tracer
import tracer.cli
from tracer import records, sinks, sources

# Imported here once, rather than in each scene.
for module in [
    "views.top.view",
    "cli.tracing",
    "doctor.checks",
    "sources.kfd",
    "sources.host",
    "sources.runtime",
    "sinks.file",
]:
    importlib.import_module(f"tracer.{module}")

# By its path, since the `support` package would bring in pytest.
Seen = runpy.run_path(str(Path(__file__).parent.parent / "support/host.py"))["Seen"]

NOBODY = 65534
CONTAINER = "0123456789ab" + "c" * 52
PR_SET_DUMPABLE, CLONE_NEWNS, CLONE_NEWPID = 4, 0x20000, 0x20000000
LIBC = ctypes.CDLL(None)
# Its pid, then a line for each line that it has run.
OBEY = 'exec 3</dev/kfd; echo $$; while read -r line; do eval "$line"; echo; done'
WORK = (
    "printf 'burst 3\\nmigrate_start size=8\\nmigrate_end size=8\\nvram size=2\\n' >$INJECT;"
    "echo evict >$INJECT; sleep 0.3; echo restore >$INJECT"
)
os.environ["INJECT"] = "/dev/kfd-inject"


class Job:
    def __init__(self, *prefix, **variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(
            [*prefix, "sh", "-c", OBEY], env=os.environ | variables, **pipes
        )
        self.pid = int(self.process.stdout.readline())

    def do_now(self, line):
        print(line, file=self.process.stdin, flush=True)
        self.process.stdout.readline()

    async def do(self, line):
        await trio.to_thread.run_sync(self.do_now, line)

    def end(self):
        self.process.communicate("exit\n")  # no end of file comes while our forks hold the pipe


@contextlib.asynccontextmanager
async def recording(name, *, children=False, **target):
    seen = Seen()
    chosen = [sources.Kfd(children=children, exclude_self=True), sources.Host(interval=0.3)]
    outputs = [sinks.File(f"{name}.msgpack"), seen.sink]
    async with tracer.open_trace(sources=chosen, sinks=outputs, **target) as seen.trace:
        await seen.wait_for(records.HostSettings)
        yield seen


def start(function, *, user=0):
    if pid := os.fork():
        return pid
    try:
        if user:
            os.setgroups([])
            os.setgid(user)
            os.setuid(user)
            LIBC.prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def finish(pid):
    assert os.waitpid(pid, 0)[1] == 0


def command_line(output, *arguments):
    def run():
        os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), 1)
        sys.argv[1:] = arguments
        with contextlib.suppress(SystemExit):
            tracer.cli.main()

    return run


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def holds(path, pattern):
    return lambda: os.path.exists(path) and re.search(pattern, Path(path).read_text())


async def everything():
    cgroup = Path(f"/sys/fs/cgroup/slurm/job_812/docker-{CONTAINER}.scope")
    cgroup.mkdir(parents=True)
    Path("/proc/sys/vm/swappiness").write_text("33")
    enter = ["sh", "-c", f'echo 0 >{cgroup}/cgroup.procs; exec "$@"', "sh"]
    job = Job(*enter, "unshare", "-pf", HSA_XNACK="1", SLURM_PROCID="3", PASSWORD="s3cret")
    async with recording("everything", all_processes=True) as seen:
        await job.do(WORK)
        Path("/proc/sys/vm/compact_memory").write_text("1")
        Path("/proc/sys/vm/swappiness").write_text("44")
        for line in "<4>usb 1-1: not ours\n", "<3>amdgpu: ring timeout \x1b[2J\n":
            Path("/dev/kmsg").write_text(line)
        await seen.wait_for(records.KernelLog)
        await seen.wait_for(records.Mapping, path="[stack]")
        await job.do("true")
        await seen.wait_for(records.Stall)


async def clock():
    job = Job()
    async with recording("clock", pid=job.pid) as seen:
        await job.do("echo evict >$INJECT")
        for count, seconds in enumerate([7200, -3600], 1):
            time.clock_settime(time.CLOCK_REALTIME, time.time() + seconds)
            with trio.fail_after(60):
                while len(seen.of(records.Notice, topic="clock")) < count:
                    await trio.sleep(0.05)
        await job.do("echo restore >$INJECT")
        await seen.wait_for(records.Stall)


async def reuse():
    async with recording("reuse", all_processes=True) as seen:
        for holder, work in ("first", "echo evict >$INJECT"), ("second", WORK):
            Path("/proc/sys/kernel/ns_last_pid").write_text("19999")
            job = Job(HSA_HOLDER=holder)
            await seen.wait_for(records.Process, environment={"HSA_HOLDER": holder})
            await job.do(work)
            if holder == "first":
                await seen.wait_for(records.QueueEvict)
                job.end()
        await seen.wait_for(records.Stall, outcome="complete")


async def forks():
    job = Job()
    async with recording("forks", pid=job.pid) as seen:
        with trio.fail_after(120):
            for count in 20, 40, 60:  # no more at a time than the driver's queue holds
                await job.do("for i in $(seq 20); do (echo evict >$INJECT); (true); (true); done")
                while len(seen.of(records.QueueEvict)) < count:
                    await trio.sleep(0.05)
            await job.do(WORK)
            while len(seen.of(records.Stall)) < 61:
                await trio.sleep(0.05)


async def launched(name):
    script = f"exec 3</dev/kfd; {WORK}; until [ -e {name}.go ]; do sleep 0.1; done"
    async with recording(name, command=["sh", "-c", script]) as seen:
        stall = await seen.wait_for(records.Stall)
        await seen.wait_for(records.Mapping, pid=stall.pid, path="[stack]")
        with trio.fail_after(60):
            while not any(found.evicted_ms for found in seen.of(records.ProcessCounters)):
                await trio.sleep(0.05)
        Path(f"{name}.go").touch()
        await seen.trace.wait()


async def workers(name):
    command = [sys.executable, "-IS", Path(__file__).with_name("workers_job.py"), f"{name}.go"]
    async with recording(name, children=True, command=command) as seen:
        stall = await seen.wait_for(records.Stall)
        await seen.wait_for(records.Process, pid=stall.pid, name="covered")
        missed = await seen.wait_for(records.Process, name="uncovered", covered=False)
        with trio.fail_after(60):
            while seen.header.settings["context"]["host_pids"] and not any(
                found.evicted_ms for found in seen.of(records.ProcessCounters, pid=missed.pid)
            ):
                await trio.sleep(0.05)
        Path(f"{name}.go").touch()
        await seen.trace.wait()


def in_container():
    def first_process():
        assert LIBC.unshare(CLONE_NEWNS) == 0
        assert LIBC.mount(b"proc", b"/proc", b"proc", 0, None) == 0
        finish(start(lambda: trio.run(launched, "container"), user=NOBODY))
        finish(start(lambda: trio.run(workers, "container-workers"), user=NOBODY))
        finish(start(command_line("container.json", "doctor", "--json")))

    assert LIBC.unshare(CLONE_NEWPID) == 0
    finish(start(first_process))


def anothers_process():
    """`top` and a recording as nobody, of root's process, which has stalled before."""
    job = Job(HSA_XNACK="1")
    job.do_now(WORK)

    async def attach():
        async with recording("attached", pid=job.pid) as seen:
            await seen.wait_for(records.ProcessCounters, faults=3)
            Path("attached.txt").write_text("ready")
            await seen.wait_for(records.ProcessCounters, faults=6, pages_in=16)

    top = command_line("top.txt", "top", "--pid", str(job.pid), "--interval", "0.5s")
    watchers = [start(lambda: trio.run(attach), user=NOBODY), start(top, user=NOBODY)]
    wait_until(holds("attached.txt", "ready"))
    wait_until(holds("top.txt", "8 KiB"))
    job.do_now(WORK)
    wait_until(holds("top.txt", r"\? +[\d.]+ m?s "))
    finish(watchers[0])
    job.end()
    finish(watchers[1])


def doctors():
    finish(start(command_line("root.json", "doctor", "--json")))
    os.chmod("/dev/kfd", 0o660)
    finish(start(command_line("refused.json", "doctor", "--json"), user=NOBODY))
    os.chmod("/dev/kfd", 0o666)
    finish(start(command_line("nobody.json", "doctor", "--json"), user=NOBODY))


if __name__ == "__main__":
    assert os.path.exists("/dev/kfd-inject"), "this sets the clock and sysctls: only in the VM rig"
    os.umask(0)
    for scene in everything, reuse, forks, clock:
        finish(start(lambda scene=scene: trio.run(scene)))
    finish(start(lambda: trio.run(launched, "launched"), user=NOBODY))
    finish(start(lambda: trio.run(workers, "workers"), user=NOBODY))
    for scene in in_container, anothers_process, doctors:
        finish(start(scene))
