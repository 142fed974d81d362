"""Exporting a long recording, and merging the recordings of many hosts."""

import json
import shutil
import subprocess

import attrs

import tracer
from benchmarks import events
from benchmarks.harness import KFD_TRACER, measure
from tracer.recording.encoder import Encoder

# For each format, how many times the C baseline's CPU it may take.
FORMATS = {"jsonl": 2, "csv": 2, "perfetto": 4, "parquet": None}


def export(bench, source, format):
    out = bench.scratch / "out" if format == "parquet" else "/dev/null"
    command = [KFD_TRACER, "export", source, "--format", format, "-o", out]
    usage = measure(command, stderr=subprocess.DEVNULL)
    shutil.rmtree(bench.scratch / "out", ignore_errors=True)
    return usage


def cluster(folder, hosts, count):
    """The same `count` events from each host: a file for each, and one in which they take turns."""
    folder.mkdir()
    with tracer.read(events.recording(count)) as recording:
        batches = list(recording.batches(spans=False))
    headers = [
        attrs.evolve(batches[0].header, host=f"node{number}", trace_id=f"{number:016x}")
        for number in range(hosts)
    ]
    for header in headers:
        write(folder / f"{header.host}.msgpack.zst", batches, [header])
    pieces = [piece for batch in batches for piece in batch.pieces(2000)]
    return folder, write(folder.with_suffix(".msgpack.zst"), pieces, headers)


def write(path, batches, headers):
    encoder = Encoder(compress=True)
    with open(path, "wb") as file:
        for batch in batches:
            for header in headers:
                file.writelines(encoder.encode(batch.with_origin(header, batch.end)))
    return path


def compare(bench, name, job, large, small, *, times):
    """`large` is so many `times` the size of `small`, and may cost a quarter more than that."""
    ours, theirs = bench.alternate(lambda: job(large), lambda: job(small))
    cpu = [[usage.cpu_s for usage in side] for side in (ours, theirs)]
    memory = [[usage.peak_mb for usage in side] for side in (ours, theirs)]
    bench.ratio(f"{name}: CPU", *cpu, "s", at_most=1.25 * times)
    bench.limit(f"{name}: peak memory", memory[0], "MB", at_most=300, baseline=memory[1])


def beside_the_baseline(bench, format, count):
    """The baseline only parses and pairs the same events, and writes nothing."""
    log, large, small = events.log(count), events.recording(count), events.recording(count // 10)
    ours, tenth, baseline = bench.alternate(
        lambda: export(bench, large, format),
        lambda: export(bench, small, format),
        lambda: measure([events.baseline(), log]),
    )
    name = f"Export {count:,} events to {format}"
    cpu = [[usage.cpu_s for usage in side] for side in (ours, tenth, baseline)]
    bench.ratio(
        f"{name}: CPU, against the C baseline", cpu[0], cpu[2], "s", at_most=FORMATS[format]
    )
    bench.ratio(f"{name}: CPU, against a tenth of them", cpu[0], cpu[1], "s", at_most=12.5)
    memory = [[usage.peak_mb for usage in side] for side in (ours, tenth)]
    bench.limit(f"{name}: peak memory", memory[0], "MB", at_most=300, baseline=memory[1])


def pytorch_trace(path, steps):
    """A constructed profiler trace. As in a real one, all the calls come before their kernels."""
    categories = "user_annotation", "cpu_op", "cuda_runtime", "kernel"
    with open(path, "w") as file:
        file.write('{"schemaVersion": 1, "traceEvents": [')
        for category in categories:
            for step in range(steps):
                name = f"ProfilerStep#{step}" if category == "user_annotation" else "x" * 200
                launch = {"correlation": step + 1, "grid": [4, 1, 1], "block": [64, 1, 1]}
                event = {"ph": "X", "cat": category, "name": name, "pid": 7, "tid": 7}
                print(json.dumps(event | {"ts": step * 100, "dur": 9.5, "args": launch}), file=file)
                file.write(",")
        file.write('{}], "baseTimeNanoseconds": 1800000000000000000}')
    return path


def pytorch(bench, steps):
    large = pytorch_trace(bench.scratch / "large.json", steps)
    small = pytorch_trace(bench.scratch / "small.json", steps // 10)
    name = (
        f"Export a PyTorch trace of {large.stat().st_size / 1e6:.0f} MB to jsonl, against a tenth"
    )
    compare(bench, name, lambda path: export(bench, path, "jsonl"), large, small, times=10)


def run(bench):
    count = 20_000 if bench.quick else 10_000_000
    for format in FORMATS:
        beside_the_baseline(bench, format, count)
    pytorch(bench, 200 if bench.quick else 100_000)

    hosts, each = (16, 2000) if bench.quick else (256, 40_000)
    many, many_in_one = cluster(bench.scratch / "many", hosts, each)
    few, few_in_one = cluster(bench.scratch / "few", hosts // 8, each)
    jobs = {
        "Parquet": lambda path: export(bench, path, "parquet"),
        "a report": lambda path: measure([KFD_TRACER, "report", path, "--json"]),
    }
    for goal, job in jobs.items():
        name = f"Merge {hosts} hosts of {each:,} events into {goal}, against {hosts // 8}"
        compare(bench, name, job, many, few, times=8)
    name = f"The same {hosts} hosts, interleaved in one file, into Parquet, against {hosts // 8}"
    compare(bench, name, jobs["Parquet"], many_in_one, few_in_one, times=8)
