"""Sampling every one of a million page faults, beside `perf record -e page-faults -c 1 -d`."""

import os
import re
import subprocess
from typing import NamedTuple

import tracer
from benchmarks.harness import KFD_TRACER, ROOT, compile_c, measure
from tracer.records import Lost, Sample


class Run(NamedTuple):
    own_s: float  # the recorder's CPU time, less what it takes for a workload of one page
    workload_s: float
    size_mb: float
    lost: int


def _cpu(command):
    """The recorder's CPU time from the workload's start to its own exit, and the workload's."""
    usage = measure(command, stderr=subprocess.DEVNULL)
    workload_s, before_s = map(float, usage.stdout.split()[-2:])
    return usage.cpu_s - before_s - workload_s, workload_s


def _our_losses(path, faults):
    with tracer.read(path) as recording:
        batches = [(b.count(Sample), list(b.records(Lost))) for b in recording.batches(spans=False)]
    reported = sum(gap.count or 1 for _, gaps in batches for gap in gaps)
    return max(reported, faults - sum(count for count, _ in batches))


def _perf_losses(path, faults):
    said = measure(["perf", "report", "--stats", "-i", path], stderr=subprocess.DEVNULL).stdout
    return max(0, faults - int(re.search(r"SAMPLE events: +(\d+)", said)[1]))


def run(bench):
    workload = compile_c(ROOT / "tests/perf/workload.c", "-pthread")
    pages, rounds = (10_000, 1) if bench.quick else (100_000, 10)

    def side(recorder, name, losses):
        def once():
            path = bench.scratch / name
            command = [*recorder, "-o", path, "--", workload]
            fixed_s, _ = _cpu([*command, 1])
            os.unlink(path)
            own_s, workload_s = _cpu([*command, pages, f"rounds={rounds}"])
            size_mb, lost = path.stat().st_size / 1e6, losses(path, pages * rounds)
            os.unlink(path)
            return Run(own_s - fixed_s, workload_s, size_mb, lost)

        return once

    ours = [KFD_TRACER, "record", "--quiet", "--sample", "page-faults/1"]
    theirs = ["perf", "--buildid-dir", bench.scratch / "ids", "record", "-e", "page-faults"]
    theirs += ["-c", "1", "-d"]
    plain, perf, packed, perf_z = bench.alternate(
        side(ours, "trace.msgpack", _our_losses),
        side(theirs, "perf.data", _perf_losses),
        side(ours, "trace.msgpack.zst", _our_losses),
        side([*theirs, "-z"], "perf.data", _perf_losses),
    )

    def compare(name, field, unit, mine, baseline, at_most=None):
        figures = ([getattr(each, field) for each in runs] for runs in (mine, baseline))
        bench.ratio(f"Sampling, {name}", *figures, unit, at_most=at_most)

    lost = [max(each.lost for each in runs) for runs in (plain + packed, perf + perf_z)]
    bench.limit("Sampling, most lost in a run", lost[:1], "samples", at_most=0, baseline=lost[1:])
    compare("our CPU less start-up", "own_s", "s", plain, perf, 1)
    compare("our CPU less start-up, compressed, beside -z", "own_s", "s", packed, perf_z)
    compare("the workload's CPU", "workload_s", "s", plain, perf, 1.1)
    compare("file", "size_mb", "MB", plain, perf)
    compare("compressed file, beside -z", "size_mb", "MB", packed, perf_z, 1)
