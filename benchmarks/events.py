"""The benchmarks' input: producer.c's mix of events on 8 GPUs, kept between runs."""

import subprocess

from benchmarks.harness import CACHE, KFD_TRACER, ROOT, compile_c


def producer():
    return compile_c(ROOT / "benchmarks/producer.c")


def baseline():
    """`baseline FILE` parses and pairs a log, and prints how many events and spans it found."""
    return compile_c(ROOT / "benchmarks/baseline.c")


def _cached(name, newer_than, make):
    path = CACHE / name
    if not path.exists() or path.stat().st_mtime < newer_than.stat().st_mtime:
        with open(partial := CACHE / f"partial-{name}", "wb") as file:
            subprocess.run(make, stdout=file, check=True)
        partial.rename(path)
    return path


def log(count):
    return _cached(f"{count}.log", producer(), [producer(), str(count), "8"])


def recording(count):
    record = [KFD_TRACER, "record", "--quiet", "--from", log(count), "-o", "-"]
    return _cached(f"{count}.msgpack", log(count), record)
