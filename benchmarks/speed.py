"""CPU, memory, size and start-up of the main job."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import median, quantiles

from benchmarks import events
from benchmarks.harness import KFD_TRACER, measure
from support import standin
from tracer.clock import now_ns
from tracer.kfd.decoder import Decoder
from tracer.kfd.pairing import Pairers

RECORD = [KFD_TRACER, "record", "--quiet", "--force"]


def decode_and_pair(log):
    """As the baseline does: read the file, decode it and pair it. Returns CPU and two counts."""
    began, decoder, pairers = time.process_time(), Decoder(4096), Pairers()
    rest, count, spans = b"", 0, 0
    with open(log, "rb", 0) as file:
        while data := file.read(256 << 10):
            data = rest + data
            rest = data[decoder.feed(data, 0) :]
            (paired,) = pairers.feed(batch := decoder.take())
            count, spans = count + len(batch), spans + len(paired) - len(batch)
    return time.process_time() - began, count, spans


def throughput(bench):
    count = 200_000 if bench.quick else 10_000_000
    log, tenth = events.log(count), events.log(count // 10)
    ours, baseline, plain, small = bench.alternate(
        lambda: decode_and_pair(log),
        lambda: measure([events.baseline(), log]),
        lambda: measure([*RECORD, "--from", log, "-o", "plain.msgpack"]),
        lambda: measure([*RECORD, "--from", tenth, "-o", "small.msgpack"]),
    )
    assert list(ours[0][1:]) == list(map(int, baseline[0].stdout.split())), "the two disagree"
    theirs = [usage.cpu_s for usage in baseline]
    each = [[s / count * 1e9 for s in side] for side in ([run[0] for run in ours], theirs)]
    bench.ratio("Decode and pair, CPU an event", *each, "ns", at_most=0.33)
    name = f"`record --from` of {count:,} lines"
    bench.ratio(f"{name}, CPU", [usage.cpu_s for usage in plain], theirs, "s", at_most=0.5)
    peaks = [[usage.peak_mb for usage in side] for side in (plain, small)]
    bench.limit(f"{name}, peak memory", peaks[0], "MB", at_most=80)
    bench.ratio("The same, beside a tenth of the lines", *peaks, "MB", at_most=1.05)
    packed = measure([*RECORD, "--from", log, "-o", "packed.msgpack.zst"])
    sizes = [os.path.getsize(name) / count for name in ("packed.msgpack.zst", "plain.msgpack")]
    bench.limit("Compressed size an event", sizes[:1], "bytes", at_most=10)
    bench.limit("Plain size an event", sizes[1:], "bytes")
    bench.ratio("Compressing as well, CPU", [packed.cpu_s], theirs, "s")


def start_up(bench, library):
    def until_exec(env=None):
        began = time.time_ns()
        command = [*RECORD, "--", "date", "+%s%N"]
        done = subprocess.run(command, capture_output=True, check=True, env=env)
        return (int(done.stdout) - began) / 1e6

    def wall(*command):
        return measure(command).wall_s * 1e3

    gpus = standin.StandIn(bench.scratch / "start-up", library, gpus=8)
    sides = [[], [], [], []]
    for _ in range(4):
        results = bench.alternate(
            lambda: wall(sys.executable, "-c", "import trio"),
            lambda: wall(KFD_TRACER, "--help"),
            until_exec,
            lambda: until_exec(gpus.env),
        )
        sides = [[*old, *new] for old, new in zip(sides, results, strict=True)]
    bench.ratio("`--help`, beside `import trio`", sides[1], sides[0], "ms", at_most=0.5)
    bench.ratio("`record` up to the exec, no GPU", sides[2], sides[0], "ms", at_most=2)
    bench.ratio("`record` up to the exec, 8 GPUs", sides[3], sides[0], "ms", at_most=2)


def latency(bench, library):
    def one_run(number):
        gpus, delays = standin.StandIn(bench.scratch / f"tail-{number}", library), []
        command = [KFD_TRACER, "tail", "--kind", "queue_evict"]
        with subprocess.Popen(command, env=gpus.env, stdout=subprocess.PIPE) as tail:
            gpus.wait_for_reader()
            time.sleep(0.5)
            pauses = random.Random(number)
            for _ in range(10 if bench.quick else 200):
                time.sleep(pauses.uniform(0, 0.04))
                began = now_ns()
                gpus.emit(f"9 {began} -{os.getpid()} {gpus.gpu_ids[0]:x} 1")
                assert b"queue_evict" in tail.stdout.readline()
                delays.append((now_ns() - began) / 1e6)
            tail.terminate()
        return median(delays), quantiles(delays, n=100, method="inclusive")[98]

    runs = [one_run(number) for number in range(bench.rounds)]
    bench.limit("From an event to its line in `tail`, median", [r[0] for r in runs], "ms")
    bench.limit("The same, 99th percentile", [r[1] for r in runs], "ms", at_most=20)


def idle(bench, library):
    def cpu_ns(pid):
        tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
        return sum(int(task.read_text().split()[0]) for task in tasks)

    gpus, seconds = standin.StandIn(bench.scratch / "idle", library, gpus=64), 10 - 9 * bench.quick
    shares = []
    with subprocess.Popen(RECORD, env=gpus.env) as record:
        gpus.wait_for_reader()
        time.sleep(seconds)
        for _ in range(bench.rounds):
            before = cpu_ns(record.pid)
            time.sleep(seconds)
            shares.append((cpu_ns(record.pid) - before) / seconds / 1e7)
        record.terminate()
    bench.limit("Idle `record` on 64 GPUs, share of a core", shares, "%", at_most=0.3)


def run(bench):
    library = standin.build(bench.scratch)
    throughput(bench)
    start_up(bench, library)
    latency(bench, library)
    idle(bench, library)
