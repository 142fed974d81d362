"""Run in the VM rig: record this process while it injects a ping-pong and a stall."""

import os

import trio

import tracer
from tracer import records, sinks, sources

RANGE = "addr=0x7f0000000 size=512"


def inject(*lines):
    with open("/dev/kfd-inject", "w") as device:
        print(*lines, sep="\n", file=device)


async def main():
    chosen, outputs = [sources.Kfd(), sources.Host(interval=0.1)], [sinks.File("trace.msgpack")]
    async with (
        tracer.open_trace(sources=chosen, sinks=outputs) as trace,
        trace.subscribe(records.ProcessCounters, records.Migration) as seen,
    ):

        async def wait_for(kind, condition=lambda record: True):
            async for record in seen:
                if isinstance(record, kind) and condition(record):
                    return

        # Counters rise from their first reading, so one has to come before the work.
        inject("vram size=1")
        await wait_for(records.ProcessCounters, lambda found: found.vram_bytes)
        for way in ["trigger=1", "trigger=2 from=53912"] * 10:
            inject(f"migrate_start {RANGE} {way}")
            await trio.sleep(0.02)
            inject(f"migrate_end {RANGE} {way}")
            await wait_for(records.Migration)
        inject("evict trigger=2", "evict gpu=1 trigger=2")
        await trio.sleep(0.6)
        inject("rescheduled", "restore", "restore gpu=1")
        await wait_for(records.ProcessCounters, lambda found: found.evicted_ms and found.vram_bytes)


trio.run(main)
os.chmod("trace.msgpack", 0o644)
