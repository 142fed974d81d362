"""As an async library: run a command, and say so whenever its queues were stopped for long.

python stall_alarm.py ./app
"""

import sys

import trio

import tracer
from tracer import records


async def main(command):
    # With no AMD GPU here, a simulated one stands in, and says so in the header.
    gpu = tracer.sources.Kfd() if tracer.list_gpus() else tracer.testing.SimulatedGpu(paced=False)
    async with (
        tracer.open_trace(sources=[gpu], command=command) as trace,
        trace.subscribe(records.Stall, min_duration_ns=100_000_000) as stalls,
    ):
        label = "[simulated] " if trace.header.simulated else ""
        async for stall in stalls:
            took = "a while" if stall.duration_ns is None else f"{stall.duration_ns / 1e9:g} s"
            print(f"{label}GPU {stall.gpu_id} stopped the job for {took}: {stall.triggers[0]}")
    return trace.exit_status


sys.exit(trio.run(main, sys.argv[1:] or ["true"]))
