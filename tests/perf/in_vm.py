"""Runs inside the VM rig, where it may change sysctls and clocks. Writes what it saw as JSON."""

import ctypes
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import trio

import tracer
from tracer.clock import now_ns
from tracer.perf import CounterSet, tracepoints
from tracer.records import Counter, Lost, Notice, Sample
from tracer.sources import Counters, Samples

WORKLOAD = "./workload"
NOBODY = 65534


def sysctl(name, value):
    Path("/proc/sys/kernel", name).write_text(str(value))


def in_child(function, *arguments):
    """The result of a function, or its refusal, from a process that it may spoil."""
    ours, theirs = os.pipe()
    if not (pid := os.fork()):
        try:
            result = function(*arguments)
        except tracer.UnavailableError as error:
            result = str(error)
        except BaseException:
            result = traceback.format_exc()
        os.write(theirs, json.dumps(result).encode())
        os._exit(0)
    os.close(theirs)
    with open(ours) as answer:
        result = json.load(answer)
    os.waitpid(pid, 0)
    return result


def traced(*sources, work):
    """Every record, from tracing this process while it runs the workload and drains nothing."""
    found = []

    async def keep(batches):
        async for batch in batches:
            found.extend(batch)

    async def main():
        async with tracer.open_trace(sources=sources, sinks=[keep]):
            subprocess.run([WORKLOAD, *work], stdout=subprocess.DEVNULL, check=True)

    trio.run(main)
    return found


def count_as_nobody(name, everything):
    os.setuid(NOBODY)
    with CounterSet(name, all_processes=everything) as counters:
        return "user only" if counters.user_only else "allowed"


def tracepoints_as_nobody():
    os.setuid(NOBODY)
    return tracepoints.names()


def overflow():
    found = traced(Samples("page-faults", ring_bytes=4096), Counters("page-faults"), work=["2000"])
    return {
        "samples": sum(isinstance(record, Sample) for record in found),
        "lost": sum(r.count for r in found if isinstance(r, Lost) and r.kinds == ("sample",)),
        "counted": [record.value for record in found if isinstance(record, Counter)][-1],
    }


def throttle():
    sysctl("perf_event_max_sample_rate", 1)
    found = traced(Samples("cpu-clock/200000"), work=["1", "spin=300"])
    return {
        "gaps": [[r.where, r.count] for r in found if isinstance(r, Lost)][:1],
        "notices": [record.topic for record in found if isinstance(record, Notice)],
    }


def after_suspend():
    """Where a tracepoint's sample falls, as a share of its trace, with BOOTTIME a day ahead."""
    assert ctypes.CDLL(None).unshare(0x80) == 0  # CLONE_NEWTIME, which our children get
    Path("/proc/self/timens_offsets").write_text("boottime 86400 0")
    return in_child(exec_sample)


def exec_sample():
    before = now_ns()
    found = traced(Samples("sched:sched_process_exec"), work=["1"])
    (sample,) = (record for record in found if isinstance(record, Sample))
    return [(sample.time_ns - before) / (now_ns() - before), sample.fields["filename"]]


def main():
    seen = {"unmounted": in_child(tracepoints.names)}
    subprocess.run(["mount", "-t", "tracefs", "nodev", "/sys/kernel/tracing"], check=True)
    seen["closed"] = in_child(tracepoints_as_nobody)
    for level in 3, 2, 1, 0:
        sysctl("perf_event_paranoid", level)
        asked = ("page-faults", False), ("context-switches", False), ("page-faults", True)
        seen[level] = [in_child(count_as_nobody, *each) for each in asked]
    for case in overflow, after_suspend, throttle:
        seen[case.__name__] = in_child(case)
    Path(sys.argv[1]).write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
