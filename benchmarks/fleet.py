"""32 simulated nodes through one nats-server on loopback, and the rate that one reader sustains.

The nodes publish first and the reader then works through the backlog, so that on a small machine
it does not share its cores with them. Run as a program, this file is that reader.
"""

import asyncio
import json
import math
import os
import sys
import time

import attrs
import trio

import tracer
from tracer import records, sinks, sources

NODES = 32
QUIET_EVENTS = 16  # in a message: one stall, on each of 8 GPUs


async def _read(url, sink):
    counted = {"events": 0, "lost": 0}

    async def count(batches):
        ended = 0
        async for batch in batches:
            counted["events"] += len(batch)
            counted["lost"] += batch.count(records.Lost)
            if (ended := ended + bool(batch.end)) == NODES:
                trace.stop()

    count.spans = False
    chosen = sinks.File(os.devnull) if sink == "file" else sinks.Metrics(0)
    source = sources.Nats(url, history=math.inf)
    async with tracer.open_trace(sources=[source], sinks=[chosen, count]) as trace:
        wall, cpu = time.perf_counter(), time.process_time()
        await trace.wait()
    times = {"wall_s": time.perf_counter() - wall, "cpu_s": time.process_time() - cpu}
    print(json.dumps(counted | times))


def _headers():
    gpus = tuple(
        tracer.Gpu(gpu_id=n, node=n, name="simulated", architecture="gfx942", simulated=True)
        for n in range(1, 9)
    )
    clock = {"start_ns": 0, "start_unix_ns": time.time_ns()}
    one = tracer.Header(target="all", gpus=gpus, simulated=True, **clock)
    return [attrs.evolve(one, host=f"node{n}", trace_id=f"{n:016x}") for n in range(NODES)]


async def _storm(url, batches):
    """Each node is a trace of its own, with its own sink and connection."""

    async def node(header):
        async def source(feed):
            for batch in batches:
                await feed.send(batch.with_origin(header))
            await feed.send(tracer.Batch(header=header, end=tracer.End(time_ns=None)))

        source.relays = True
        async with tracer.open_trace(
            sources=[source], sinks=[sinks.Nats(url, linger=600)]
        ) as trace:
            await trace.wait()

    async with trio.open_nursery() as nursery:
        for header in _headers():
            nursery.start_soon(node, header)


async def _quiet(url, turns):
    """The same sink's messages, without waiting 150 ms between them as a node would."""
    from tracer.fleet.broker import Broker
    from tracer.fleet.connection import open_connection
    from tracer.fleet.loop import open_loop
    from tracer.fleet.messages import Packer

    broker, headers = Broker(url), _headers()
    packer = Packer(broker.stream)
    async with open_loop() as loop, open_connection(loop, broker) as connection:
        for turn in range(turns):
            places = [
                {"time_ns": turn * 10**9 + n * 997, "pid": 7, "gpu_id": n} for n in range(1, 9)
            ]
            batch = tracer.Batch(
                [records.QueueEvict(trigger="svm", **place) for place in places]
                + [records.QueueRestore(**place) for place in places]
            )
            end = tracer.End(time_ns=None) if turn == turns - 1 else None
            for header in headers:
                await connection.publish(packer.pack(batch.with_origin(header, end)))


async def _stored(server, stream):
    import nats

    async with await nats.connect(server.url) as client:
        return (await client.jetstream().stream_info(stream)).state


def run(bench):
    from benchmarks import events
    from benchmarks.harness import KFD_TRACER, measure, spread
    from support.fleet import NatsServer

    each, turns = (5000, 10) if bench.quick else (500_000, 500)
    with tracer.read(events.recording(each)) as recording:
        batches = [batch for batch in recording.batches(spans=False) if batch]
    storm, quiet = NODES * sum(map(len, batches)), NODES * turns * QUIET_EVENTS

    def reader(stream, sink, expected):
        usage = measure([sys.executable, "-P", __file__, f"{server.url}/{stream}", sink])
        figures = json.loads(usage.stdout)
        assert (figures["events"], figures["lost"]) == (expected, 0), figures
        return usage._replace(cpu_s=figures["cpu_s"], wall_s=figures["wall_s"])

    def rates(name, usages, count, unit):
        by_cpu = spread([count / usage.cpu_s for usage in usages], "a CPU second")
        bench.row(name, f"{spread([count / usage.wall_s for usage in usages], unit)}; {by_cpu}")

    with NatsServer(bench.scratch).start() as server:
        trio.run(_storm, f"{server.url}/storm", batches)
        trio.run(_quiet, f"{server.url}/quiet", turns)
        files, metrics, small = bench.alternate(
            lambda: reader("storm", "file", storm),
            lambda: reader("storm", "metrics", storm),
            lambda: reader("quiet", "file", quiet),
        )
        rates(f"{NODES} simulated nodes in a storm, one reader recording", files, storm, "events/s")
        rates("The same, one reader serving metrics", metrics, storm, "events/s")
        rates(f"Messages of {QUIET_EVENTS} events, one reader", small, NODES * turns, "messages/s")
        bench.limit("The reader's peak memory", [u.peak_mb for u in (*files, *metrics)], "MB")
        size = asyncio.run(_stored(server, "storm")).bytes / storm
        bench.row("Stored by the broker, in a storm", f"{size:.1f} B an event")
        state = asyncio.run(_stored(server, "quiet"))
        bench.row("Stored for a small message", f"{state.bytes / state.messages:.0f} B")

        record = [KFD_TRACER, "record", "--quiet", "--from", events.log(4 * each)]
        sides = {
            "-o": ["-o", "one.msgpack.zst", "--force"],
            "--publish": ["--publish", f"{server.url}/one"],
            "--dir": ["--dir", "flight", "--max-size", "8M"],
            "--metrics": ["--metrics", "one.prom"],
        }
        runs = bench.alternate(*(lambda s=side: measure([*record, *s]) for side in sides.values()))
        baseline, *others = ([usage.cpu_s for usage in side] for side in runs)
        for option, cpu_s in zip(list(sides)[1:], others, strict=True):
            bench.ratio(f"A node's CPU with {option}, beside -o FILE.zst", cpu_s, baseline, "s")


if __name__ == "__main__":
    trio.run(_read, *sys.argv[1:])
