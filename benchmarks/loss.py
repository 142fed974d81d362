"""How much of a storm is lost, beside the C reader, on the queue that producer.c models."""

import contextlib
import shutil
import subprocess
import sys
import time
from statistics import median
from typing import NamedTuple

import tracer
from benchmarks import events
from benchmarks.harness import KFD_TRACER, spread
from support import standin
from tracer.kfd.lines import TIMED_COLUMNS

BURST = 100
OUTPUT = "storm.msgpack"
RECORD = [KFD_TRACER, "record", "--quiet", "--force", "-o", OUTPUT]
BLOCKING_SUBSCRIBER = f"""
import signal, time, trio, tracer

async def main():
    async with tracer.open_trace(
        sources=[tracer.sources.Kfd(realtime=True)],
        sinks=[tracer.sinks.File({OUTPUT!r}, force=True)],
        all_processes=True,
    ) as trace, trace.subscribe(tracer.records.Stall) as stalls:
        token = trio.lowlevel.current_trio_token()
        signal.signal(signal.SIGTERM, lambda *_: token.run_sync_soon(trace.stop))
        blocked = 0
        async for _ in stalls:
            if time.monotonic() > blocked + 0.02:
                time.sleep(0.05)
                blocked = time.monotonic()

trio.run(main)
"""


class Storm(NamedTuple):
    queue_bytes: int
    rate: int
    gpus: int
    burst: int

    def __str__(self):
        shape = "in bursts" if self.burst > 1 else "steady"
        gpus = f"{self.gpus} GPU{'s' * (self.gpus > 1)}"
        return f"{self.queue_bytes // 1024} KiB, {self.rate:,}/s {shape}, {gpus}"


class Result(NamedTuple):
    lost_percent: float
    rate: float
    peak_mb: float


def storms(queue_bytes, rate):
    shapes = (1, BURST) if rate < 1_000_000 else (1,)  # a burst is a million a second
    return [Storm(queue_bytes, rate, gpus, burst) for gpus in (1, 8) for burst in shapes]


def weather(bench, library, storm, command, *, is_ours=True):
    """One reader through one storm. What it lost is what was produced less what it has."""
    count = storm.rate // 5 if bench.quick else 2 * storm.rate
    folder = bench.scratch / "driver"
    gpus = standin.StandIn(folder, library, gpus=storm.gpus, queue_bytes=storm.queue_bytes)
    produce = [
        events.producer(),
        count,
        storm.gpus,
        folder,
        storm.queue_bytes,
        storm.rate,
        storm.burst,
    ]
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(open("reader.out", "w+"))
        reader = stack.enter_context(
            subprocess.Popen(command, env=gpus.env, stdout=output, stderr=subprocess.DEVNULL)
        )
        stack.callback(reader.terminate)
        gpus.wait_for_reader(8 if is_ours else 1)
        time.sleep(0.4)
        accepted, _, rate = map(int, subprocess.check_output(list(map(str, produce))).split())
        time.sleep(0.1)
        with open(f"/proc/{reader.pid}/status") as status:
            peak_kb = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    shutil.rmtree(folder)
    assert reader.returncode == 0, f"{command[0]} failed; real-time priority needs root"
    if is_ours:
        with tracer.read(OUTPUT) as recording:
            batches = list(recording.batches(spans=False))
        received = sum(batch.count(kind) for batch in batches for kind in TIMED_COLUMNS)
        losses = [lost for batch in batches for lost in batch.records(tracer.records.Lost)]
        assert losses or received == count, "a loss was not reported"
        assert received >= accepted - sum(lost.count or 0 for lost in losses), "lost uncounted"
    else:
        with open("reader.out") as output:
            received = int(output.read().split()[0])
    return Result(100 * (count - received) / count, rate, peak_kb * 1024e-6)


def compare(bench, library, name, storm, command, *, realtime, at_most=None):
    """With no `at_most`, the target is the baseline's loss, within the spread of the runs."""
    baseline = [events.baseline(), "--live", str(storm.gpus), *["--realtime"] * realtime]
    ours, theirs = bench.alternate(
        lambda: weather(bench, library, storm, command),
        lambda: weather(bench, library, storm, baseline, is_ours=False),
    )
    lost, they_lost = ([run.lost_percent for run in side] for side in (ours, theirs))
    if at_most is None:
        target, met = "the baseline's", min(lost) <= max(they_lost)
    else:
        target, met = f"at most {at_most:g} %", median(lost) <= at_most
    if (rate := median(run.rate for run in ours)) < 0.95 * storm.rate:
        target, met = f"{target}; only {rate:,.0f}/s were produced", False
    bench.row(f"{name}: {storm}", spread(lost, "%"), spread(they_lost, "%"), target, met)
    return ours


def run(bench):
    library, peaks = standin.build(bench.scratch), []
    some = slice(1 if bench.quick else None)
    targets = [(8192, 100_000, 0), (8192, 250_000, 0), (8192, 1_000_000, 1), (1024, 100_000, 0.5)]
    for queue_bytes, rate, at_most in targets[some]:
        for storm in storms(queue_bytes, rate)[some]:
            command = [*RECORD, "--realtime"]
            peaks += compare(
                bench, library, "`--realtime`", storm, command, realtime=True, at_most=at_most
            )
    command = [sys.executable, "-c", BLOCKING_SUBSCRIBER]
    for storm in storms(8192, 100_000)[some]:
        compare(bench, library, "Loop blocked", storm, command, realtime=True, at_most=0)
    for queue_bytes, rate in [(8192, 10_000), (8192, 100_000), (1024, 10_000), (1024, 100_000)][
        some
    ]:
        for storm in storms(queue_bytes, rate)[some]:
            peaks += compare(bench, library, "Default", storm, RECORD, realtime=False)
    tail = [KFD_TRACER, "tail", *RECORD[3:]]
    compare(bench, library, "`tail -o`", storms(8192, 100_000)[0], tail, realtime=False)
    bench.limit(
        "Peak memory, the most in any storm", [max(r.peak_mb for r in peaks)], "MB", at_most=80
    )
