"""What --runtime adds to the job's calls, and whether it keeps up, on the rig's newest ROCm."""

import json
import os
import subprocess
import sys

import tracer
from benchmarks.harness import KFD_TRACER, ROOT, measure
from tracer.records import Allocation, ApiCall, Free, Kernel, Lost

TARGETS_US = {
    "call": ("a HIP call", 0.25),
    "launch": ("a kernel launch", 4),
    "allocation": ("an allocation", 5),
    "free": ("a free", 5),
}


def rig_environment():
    rig = ROOT / "tests/rigs/rocm-rig/rocm-rig"
    command = [sys.executable, rig, "--rocm", "experimental", "--env"]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    variables = dict(line.split("=", 1) for line in lines.splitlines())
    return os.environ | variables | {"ROCM_RIG_KERNEL_US": "0"}


def build(folder, environment):
    job, libraries = folder / "runtime_job", f"{environment['ROCM_RIG_PREFIX']}/lib"
    flags = "--no-default-config -O2 -x hip --offload-arch=gfx90a -nogpulib -nogpuinc -fPIC"
    flags += " -fhip-new-launch-api --sysroot=/ --gcc-toolchain=/usr -Wall -Wextra -Werror -c"
    source = ROOT / "benchmarks/runtime_job.hip"
    clang = environment["ROCM_RIG_CLANG"]
    subprocess.run([clang, *flags.split(), source, "-o", f"{job}.o"], check=True)
    link = [f"{libraries}/libamdhip64.so", "-Wl,--allow-shlib-undefined"]
    subprocess.run(["gcc", f"{job}.o", *link, "-o", job], check=True)
    return job


def check_whole(path, figures):
    """For the job, dropping a record is cheaper than keeping it, so that must not have happened.

    What a slow disk then costs the file makes no difference to the job.
    """
    taken = 0
    with tracer.read(path) as recording:
        for batch in recording.batches(spans=False):
            taken += sum(map(batch.count, (ApiCall, Kernel, Allocation, Free)))
            for lost in batch.records(Lost):
                if lost.where == "runtime":
                    raise RuntimeError(f"the trace buffer overflowed: {lost}")
                taken += lost.count or 0
    # A launch is three calls and a kernel. Each timed allocation or free is a call and a record,
    # and comes with one of the other that is not timed.
    fourfold = sum(figures[key]["count"] for key in ("launch", "allocation", "free"))
    if taken < figures["call"]["count"] + 4 * fourfold:
        raise RuntimeError(f"only {taken} records for {figures}")


def compare(bench, job, environment, how, clocks, cores=None):
    path = bench.scratch / "trace.msgpack"
    options = {"env": environment, "preexec_fn": cores and (lambda: os.sched_setaffinity(0, cores))}

    def untraced():
        return json.loads(measure(job, **options).stdout)

    def traced():
        record = [KFD_TRACER, "record", "--runtime", "--quiet", "--force", "-o", path, "--"]
        figures = json.loads(measure([*record, *job], **options).stdout)
        check_whole(path, figures)
        return figures

    ours, theirs = bench.alternate(traced, untraced)
    for key, (name, at_most) in TARGETS_US.items():
        for clock in clocks:
            baseline = [figures[key][clock] for figures in theirs]
            added = [a[key][clock] - b for a, b in zip(ours, baseline, strict=True)]
            title = f"Added to {name}, {clock} time, {how}"
            bench.limit(title, added, "µs", at_most=at_most, baseline=baseline)


def steady(bench, job, environment):
    """A million calls a second, which must all be in the file."""
    path, seconds = bench.scratch / "steady.msgpack", 1 if bench.quick else 10
    record = [KFD_TRACER, "record", "--runtime", "--quiet", "--force", "-o", path, "--"]
    missing, rates, cores = [], [], []
    for _ in range(bench.rounds):
        usage = measure([*record, job, "steady", seconds], env=environment)
        made = json.loads(usage.stdout)
        with tracer.read(path) as recording:
            kept = sum(batch.count(ApiCall) for batch in recording.batches(spans=False))
        missing.append(max(made["count"] - kept, 0))
        rates.append(made["rate"] / 1e6)
        cores.append((usage.cpu_s - made["cpu_s"]) / seconds)
    title = f"A million HIP calls a second for {seconds} s"
    bench.limit(f"{title}: the rate reached", rates, "million")
    bench.limit(f"{title}: most missing from the file in a round", [max(missing)], "", at_most=0)
    bench.limit(f"{title}: the tracer's CPU", cores, "cores")


def run(bench):
    environment = rig_environment()
    program = build(bench.scratch, environment)
    job = [program, 3 if bench.quick else 41]
    # On a small machine the tracer, and the thread that plays the GPU, preempt the job.
    first, *others = sorted(os.sched_getaffinity(0))
    if others:
        compare(bench, [*job, first], environment, "on its own core", ["wall"], others)
    compare(bench, job, environment, "sharing all cores", ["wall", "CPU"])
    steady(bench, program, environment)
