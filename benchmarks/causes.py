"""What the kernel probes cost, in the VM rig: to an idle recorder, and to a job that stalls.

The guest's clock follows its instructions, at 2 ns each, so the host's load does not matter.
Its two CPUs take turns on that clock, so the recorder's work counts against the job too.
"""

import os

from support import scenarios


def run(bench):
    if os.environ.get("KFD_TRACER_RIGS") != "1":
        bench.row("The probes' cost", "not measured: set KFD_TRACER_RIGS=1")
        return
    part = scenarios.part("cost", [str(bench.rounds), "1" if bench.quick else "10"])
    seen = scenarios.run_guest(bench.scratch, part, qemu="-icount shift=1").seen("cost")
    ours, without = seen["probes"], seen["none"]
    added = [a - b for a, b in zip(ours["idle"], without["idle"], strict=True)]
    bench.ratio("Idle `record --all`, CPU", ours["idle"], without["idle"], "% of a core")
    bench.limit("Of which the probes", added, "% of a core", at_most=0.1)
    bench.ratio("The madvise scenario, time", ours["job"], without["job"], "s", at_most=1.05)
