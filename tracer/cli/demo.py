"""`kfd-tracer demo`: a tour that needs no GPU."""

import os
import sys
import tempfile

from tracer import records, sinks, sources
from tracer.cli import declare, summary, tracing
from tracer.cli.options.output import OutputOptions
from tracer.cli.plan import Plan
from tracer.testing import SimulatedGpu

# A real process with real page faults, which lives as long as the simulated GPU's story.
_JOB = "import time\nfor _ in range(22): bytes(bytearray(b'x') * (8 << 20)); time.sleep(0.1)"


@declare.command("demo")
def command(output: OutputOptions) -> int:
    """Take a tour with a simulated GPU: trace a real command, watch it, and get a diagnosis."""
    print(
        "Tracing a real Python process. Its counters are real. The rest is simulated: two GPUs\n"
        "bounce some memory to and fro, then the host compacts memory and stalls them.\n\n"
        "What `kfd-tracer tail` shows, without the faults and migrations:",
        flush=True,
    )
    plan = Plan(target="command", command=(sys.executable, "-c", _JOB))
    plan.sources = [SimulatedGpu(), sources.Host(), sources.Counters()]
    plan.sinks = [sinks.Terminal(kinds=[records.QueueEvict, records.QueueRestore, records.Stall])]
    with tempfile.TemporaryDirectory(prefix="kfd-tracer-demo-") as folder:
        name = output.output or os.path.join(folder.replace("%", "%%"), "demo.msgpack")
        output.add_recording(plan, name)
        status = tracing.run(plan)
        if status != 0:
            return status
        print("\nWhat `kfd-tracer report` says:", flush=True)
        summary.print_report(summary.read_report(str(plan.recording)))
    print("\nNow trace your own job: kfd-tracer record -- ./app")
    return 0
