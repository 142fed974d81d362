"""`record` beside AMD's own two readers of the driver's events, at steady rates on the ROCm rig.

`HSA_SVM_PROFILE` is a thread of the real runtime, and smi_reader.c a loop around the real
libamd_smi. Each reader gets the same flow in turn. The flow has real-time priority, so this needs
root. The rig's stand-in GPU uses some CPU inside AMD's readers even when idle, and that is taken
off their figures. Nothing is taken off ours.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import tracer
from benchmarks import events
from benchmarks.harness import KFD_TRACER, ROOT, spread
from support.standin import wait_until
from tracer.kfd.lines import TIMED_COLUMNS

SECONDS = 10
SETTLE_SECONDS = 1
# producer.c's first GPU and pid, and the rig's GPU, as the driver's lines spell them.
PRODUCERS_GPU, PRODUCERS_PID, RIGS_GPU = b"9c41", b" -3100200 ", b"1234"
HSA_JOB = """
import ctypes, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
hsa = ctypes.CDLL("libhsa-runtime64.so.1")
hsa.hsa_init()
signal.sigwait([signal.SIGTERM])
hsa.hsa_shut_down()
"""


class Flow(NamedTuple):
    queue_bytes: int
    rate: int
    group: int
    at_most: float | None = None  # our CPU, as a multiple of HSA_SVM_PROFILE's

    def __str__(self):
        return f"{self.queue_bytes // 1024} KiB, {self.rate:,}/s in groups of {self.group}"


FLOWS = [
    Flow(8192, 1_000, 4, at_most=2),
    Flow(8192, 10_000, 4, at_most=1),
    Flow(8192, 40_000, 4, at_most=0.5),
    Flow(8192, 100_000, 100, at_most=0.33),
    Flow(1024, 1_000, 4),
    Flow(1024, 10_000, 4),
    Flow(1024, 40_000, 4),
]


class Reader(NamedTuple):
    command: list[str]
    output: str
    descriptors: int

    @property
    def is_ours(self):
        return self.output.endswith(".msgpack")


OURS = Reader([KFD_TRACER, "record", "-o", "flow.msgpack"], "flow.msgpack", 8)
PROFILE = Reader(["env", "HSA_SVM_PROFILE=svm.log", sys.executable, "-c", HSA_JOB], "svm.log", 1)
SMI = Reader(["./smi_reader", "smi.log"], "smi.log", 1)


class Result(NamedTuple):
    core_percent: float
    lost_percent: float


def rig_environment():
    rig = [sys.executable, ROOT / "tests/rigs/rocm-rig/rocm-rig", "--rocm", "experimental"]
    lines = subprocess.check_output([*rig, "--with", "smi", "--env"], text=True)
    return os.environ | dict(line.split("=", 1) for line in lines.splitlines())


def build_smi_reader(environment):
    packages = environment["ROCM_RIG_WITH"]
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-isystem", f"{packages}/usr/include"]
    library = next(Path(packages, "lib").glob("libamd_smi.so*"))
    link = [library, "-Wl,--allow-shlib-undefined"]
    source = ROOT / "benchmarks/smi_reader.c"
    subprocess.run(["gcc", *flags, source, *link, "-o", "smi_reader"], check=True)


def write_lines(count, pid):
    """The events are about a real process, so that the host's context has its usual work."""
    lines = subprocess.check_output([events.producer(), str(count), "1"])
    lines = lines.replace(PRODUCERS_GPU, RIGS_GPU).replace(PRODUCERS_PID, b" -%d " % pid)
    Path("flow.txt").write_bytes(lines)


def cpu_seconds(pid):
    """The kernel's clock for a whole process, which includes the threads that have ended."""
    return time.clock_gettime(~pid << 3 | 2)


def count_events(reader):
    if not reader.is_ours:
        return Path(reader.output).read_bytes().count(b"\n")
    with tracer.read(reader.output) as recording:
        batches = recording.batches(spans=False)
        return sum(batch.count(kind) for batch in batches for kind in TIMED_COLUMNS)


def measure(reader, flow, count, environment):
    """Put one reader through one flow."""
    Path(reader.output).unlink(missing_ok=True)
    storm = ["chrt", "-f", "2", "smi_storm", *map(str, (flow.rate, flow.group, flow.queue_bytes))]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        environment = environment | {"ROCM_RIG_EVENTS": folder}
        if reader.is_ours and flow.queue_bytes == 8192:
            environment["ROCM_RIG_KFD_MINOR"] = "18"  # the first version with the large queue
        quiet = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = stack.enter_context(subprocess.Popen(reader.command, **quiet))
        stack.callback(process.terminate)
        wait_until(lambda: len(list(Path(folder).glob("*.client"))) >= reader.descriptors)
        time.sleep(SETTLE_SECONDS)
        idle_share = 0
        if not reader.is_ours:
            before = cpu_seconds(process.pid)
            time.sleep(SETTLE_SECONDS)
            idle_share = (cpu_seconds(process.pid) - before) / SETTLE_SECONDS
        before, began = cpu_seconds(process.pid), time.monotonic()
        with open("flow.txt") as lines:
            subprocess.run(storm, stdin=lines, check=True, **quiet)
        time.sleep(0.3)  # for the last frame to be written
        used = cpu_seconds(process.pid) - before - idle_share * (time.monotonic() - began)
    return Result(100 * used * flow.rate / count, 100 * (1 - count_events(reader) / count))


def compare(bench, flow, pid, environment):
    count = flow.rate // 5 if bench.quick else flow.rate * SECONDS
    write_lines(count, pid)
    ours, profile, smi = bench.alternate(
        lambda: measure(OURS, flow, count, environment),
        lambda: measure(PROFILE, flow, count, environment),
        lambda: measure(SMI, flow, count, environment),
    )
    for name, theirs, at_most in ("HSA_SVM_PROFILE", profile, flow.at_most), ("AMD SMI", smi, None):
        cpu = [[run.core_percent for run in side] for side in (ours, theirs)]
        bench.ratio(f"{flow}: CPU, beside {name}", *cpu, "% of a core", at_most=at_most)
        lost, they_lost = ([run.lost_percent for run in side] for side in (ours, theirs))
        met = min(lost) <= max(they_lost)
        bench.row(f"{flow}: loss", spread(lost, "%"), spread(they_lost, "%"), "no more", met)


def run(bench):
    environment = rig_environment()
    build_smi_reader(environment)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as job:
        for flow in FLOWS[:1] if bench.quick else FLOWS:
            compare(bench, flow, job.pid, environment)
        job.communicate(b"\n")
