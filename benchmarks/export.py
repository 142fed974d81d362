"""Exporting a long recording, and merging the recordings of many hosts."""

import shutil
import subprocess

import attrs

import tracer
from benchmarks import events
from benchmarks.harness import KFD_TRACER, measure
from tracer.recording.encoder import Encoder

FORMATS = "jsonl", "csv", "perfetto", "parquet"


def export(bench, source, format):
    out = bench.scratch / "out" if format == "parquet" else "/dev/null"
    command = [KFD_TRACER, "export", source, "--format", format, "-o", out]
    usage = measure(command, stderr=subprocess.DEVNULL)
    shutil.rmtree(bench.scratch / "out", ignore_errors=True)
    return usage


def cluster(folder, hosts, count):
    """The same `count` events, as recorded by each of so many hosts."""
    folder.mkdir()
    with tracer.read(events.recording(count)) as recording:
        batches = list(recording.batches(spans=False))
    for number in range(hosts):
        header = attrs.evolve(batches[0].header, host=f"node{number}", trace_id=f"{number:016x}")
        encoder = Encoder(compress=True)
        with open(folder / f"node{number}.msgpack.zst", "wb") as file:
            for batch in batches:
                file.writelines(encoder.encode(batch.with_origin(header, batch.end)))
    return folder


def compare(bench, name, job, large, small, *, times):
    """`large` is so many `times` the size of `small`, and may cost a quarter more than that."""
    ours, theirs = bench.alternate(lambda: job(large), lambda: job(small))
    cpu = [[usage.cpu_s for usage in side] for side in (ours, theirs)]
    memory = [[usage.peak_mb for usage in side] for side in (ours, theirs)]
    bench.ratio(f"{name}: CPU", *cpu, "s", at_most=1.25 * times)
    bench.limit(f"{name}: peak memory", memory[0], "MB", at_most=300, baseline=memory[1])


def run(bench):
    count = 20_000 if bench.quick else 10_000_000
    large, small = events.recording(count), events.recording(count // 10)
    for format in FORMATS:
        name = f"Export {count:,} events to {format}, against a tenth of them"
        compare(bench, name, lambda path, f=format: export(bench, path, f), large, small, times=10)

    hosts, each = (16, 2000) if bench.quick else (256, 40_000)
    many = cluster(bench.scratch / "many", hosts, each)
    few = cluster(bench.scratch / "few", hosts // 8, each)
    jobs = {
        "Parquet": lambda path: export(bench, path, "parquet"),
        "a report": lambda path: measure([KFD_TRACER, "report", path, "--json"]),
    }
    for goal, job in jobs.items():
        name = f"Merge {hosts} hosts of {each:,} events into {goal}, against {hosts // 8}"
        compare(bench, name, job, many, few, times=8)
