"""What every benchmark shares: measuring a command, and printing a row beside its baseline.

def run(bench):
    ours, theirs = bench.alternate(lambda: measure([KFD_TRACER, ...]), lambda: measure([...]))
    bench.ratio("Report, CPU", [u.cpu_s for u in ours], [u.cpu_s for u in theirs], "s", at_most=1)
    bench.limit("Report, peak memory", [u.peak_mb for u in ours], "MB", at_most=300)
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
KFD_TRACER = str(Path(sys.executable).with_name("kfd-tracer"))
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kfd-tracer-bench"

# A child's peak memory starts at its parent's, so a small process in between does the measuring.
_METER = """
import os, sys, time
start = time.perf_counter()
os.set_inheritable(int(sys.argv[1]), False)
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
figures = [usage.ru_utime + usage.ru_stime, time.perf_counter() - start, usage.ru_maxrss * 1024e-6]
os.write(int(sys.argv[1]), repr(figures).encode())
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Usage(NamedTuple):
    cpu_s: float  # user and system, with the children that it waited for
    wall_s: float
    peak_mb: float
    stdout: str | None


def measure(command, **options):
    """Run a command to its end. `options` are subprocess.run's; stdout is kept by default."""
    options.setdefault("stdout", subprocess.PIPE)
    ours, theirs = os.pipe()
    with open(ours) as figures:
        with open(theirs, "w"):
            done = subprocess.run(
                [sys.executable, "-ISc", _METER, str(theirs), *map(str, command)],
                pass_fds=[theirs],
                check=True,
                text=True,
                **options,
            )
        return Usage(*json.load(figures), done.stdout)


def compile_c(source, *flags):
    """Build one C file into the cache, unless that is up to date."""
    CACHE.mkdir(parents=True, exist_ok=True)
    built = CACHE / (Path(source).stem + (".so" if "-shared" in flags else ""))
    if not built.exists() or built.stat().st_mtime < Path(source).stat().st_mtime:
        strict = ["-O2", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE"]
        subprocess.run(["gcc", *strict, "-o", built, source, *flags], check=True)
    return built


def spread(values, unit):
    """The median and the range."""

    def number(value):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    middle = f"{number(median(values))} {unit}".strip()
    if min(values) == max(values):
        return middle
    return f"{middle} ({number(min(values))} to {number(max(values))})"


class Bench:
    """`quick` asks for small inputs and one round: it shows only that a benchmark still runs."""

    def __init__(self, scratch, *, rounds, quick):
        self.scratch = scratch  # an empty folder, removed afterwards
        self.rounds = rounds
        self.quick = quick
        self.missed = 0

    def alternate(self, *sides):
        """Call each side in turn, `rounds` times over. Returns each side's results."""
        return list(zip(*([side() for side in sides] for _ in range(self.rounds)), strict=True))

    def row(self, name, ours, baseline="", target="", met=None):
        """A line of the table, from text."""
        self.missed += met is False
        verdict = "" if met is None else "met" if met else "MISSED"
        print(f"| {name} | {ours} | {baseline} | {target} | {verdict} |", flush=True)

    def ratio(self, name, ours, baseline, unit, *, at_most=None):
        """Our median may be `at_most` times the baseline's."""
        ratio = median(ours) / median(baseline)
        target = f"{ratio:.2f} times" + ("" if at_most is None else f"; at most {at_most:g}")
        met = None if at_most is None else ratio <= at_most
        self.row(name, spread(ours, unit), spread(baseline, unit), target, met)

    def limit(self, name, ours, unit, *, at_most=None, baseline=None):
        """Our median may be `at_most` so much."""
        target = "" if at_most is None else f"at most {at_most:g} {unit}"
        met = None if at_most is None else median(ours) <= at_most
        self.row(name, spread(ours, unit), spread(baseline, unit) if baseline else "", target, met)
