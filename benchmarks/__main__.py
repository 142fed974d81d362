"""python -m benchmarks [--quick] [--rounds N] [AREA...]"""

import argparse
import importlib
import tempfile
from pathlib import Path

from benchmarks.harness import Bench

AREAS = ("speed", "loss", "perf", "report", "runtime", "export", "fleet")
BY_HAND = ("soak",)

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("areas", nargs="*", metavar="AREA", help=", ".join(AREAS + BY_HAND))
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--quick", action="store_true", help="small inputs; the figures mean nothing")
options = parser.parse_args()
if unknown := set(options.areas) - {*AREAS, *BY_HAND}:
    parser.error(f"no such area: {', '.join(sorted(unknown))}")

missed = 0
for area in options.areas or AREAS:
    print(f"\n## {area}\n\n| Measure | kfd-tracer | Baseline | Target | |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="kfd-tracer-bench-") as scratch:
        rounds = 1 if options.quick else options.rounds
        bench = Bench(Path(scratch), rounds=rounds, quick=options.quick)
        importlib.import_module(f"benchmarks.{area}").run(bench)
        missed += bench.missed
print(f"\nTargets missed: {missed}")
