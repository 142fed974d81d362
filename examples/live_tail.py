"""As a live tail: print two simulated GPUs' evictions as they happen, beside a sink of our own.

python live_tail.py
"""

import trio

import tracer
from tracer import records, sinks


async def count_faults(batches: tracer.Batches) -> None:
    total = 0
    async for batch in batches:
        total += batch.count(records.PageFault)  # without building the records
    print(f"{total} simulated page faults were not shown")


async def main():
    terminal = sinks.Terminal(kinds=[records.QueueEvict, records.Stall])
    gpus = tracer.testing.SimulatedGpu()  # on a real machine: tracer.sources.Kfd()
    async with tracer.open_trace(sources=[gpus], sinks=[terminal, count_faults]) as trace:
        await trace.wait()


trio.run(main)
