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


def run(bench):
    count = 20_000 if bench.quick else 10_000_000
    large, small = events.recording(count), events.recording(count // 10)
    for format in FORMATS:
        name = f"Export {count:,} events to {format}, against a tenth of them"
        compare(bench, name, lambda path, f=format: export(bench, path, f), large, small, times=10)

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
