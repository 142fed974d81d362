"""python -m benchmarks [--quick] [--rounds N] [AREA...]"""

import argparse
import importlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT, Bench

AREAS = (
    "peers",
    "speed",
    "loss",
    "host",
    "perf",
    "report",
    "history",
    "logs",
    "runtime",
    "marks",
    "export",
    "fleet",
)
BY_HAND = ("soak", "causes")

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("areas", nargs="*", metavar="AREA", help=", ".join(AREAS + BY_HAND))
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--quick", action="store_true", help="small inputs; the figures mean nothing")
options = parser.parse_args()
if unknown := set(options.areas) - {*AREAS, *BY_HAND}:
    parser.error(f"no such area: {', '.join(sorted(unknown))}")

# Measure the installed package, not the sources beside us.
sys.path[0] = str(ROOT / "tests")

missed = 0
for area in options.areas or AREAS:
    print(f"\n## {area}\n\n| Measure | kfd-tracer | Baseline | Target | |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="kfd-tracer-bench-") as scratch:
        os.chdir(scratch)
        rounds = 1 if options.quick else options.rounds
        bench = Bench(Path(scratch), rounds=rounds, quick=options.quick)
        importlib.import_module(f"benchmarks.{area}").run(bench)
        missed += bench.missed
        os.chdir(ROOT)
print(f"\nTargets missed: {missed}")
