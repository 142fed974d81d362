"""What the context costs: idle, while events come, and at start-up. The driver's sysfs is made of
plain files here, with a folder for each of 64 GPUs in each process."""

import contextlib
import subprocess
import sys
import time

import trio

import tracer
from tracer import sinks, sources
from tracer.host import counters

GPUS = 64
FILES = [
    *("stats_{}/evicted_ms", "vram_{}"),
    *("counters_{}/faults", "counters_{}/page_in", "counters_{}/page_out"),
]
# Seconds from making the source to its being ready, with the imports that only it needs.
START = """
import time, trio, tracer, tracer.opening, tracer.sources.kfd
async def main():
    async def first(feed):
        global start
        start = time.process_time()
    async def host(feed, task_status):
        await tracer.sources.Host()(feed, task_status=task_status)
    async with tracer.open_trace(sources=[first, host]):
        print(time.process_time() - start)
trio.run(main)
"""


@contextlib.contextmanager
def gpu_processes(root, count):
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(subprocess.Popen("cat", stdin=subprocess.PIPE))
            for _ in range(count)
        ]
        for index, job in enumerate(jobs):
            for gpu in range(GPUS):
                for name in FILES:
                    path = root / str(job.pid) / name.format(gpu + 1)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_text("4096\n" if gpu == index else "0\n")
        counters.KFD_PROC = str(root)
        yield [job.pid for job in jobs]


async def share_of_core(path, pids, settle, seconds):
    """Percent of a core, with events from `pids` 20 times a second."""

    async def events(feed):
        while pids:
            feed.peers.host.saw(pids)
            await trio.sleep(0.05)

    chosen, outputs = [sources.Host(), events], [sinks.File(path, force=True)]
    async with tracer.open_trace(sources=chosen, sinks=outputs, all_processes=True):
        await trio.sleep(settle)
        start = time.process_time()
        await trio.sleep(seconds)
        return (time.process_time() - start) / seconds * 100


def run(bench):
    # A process counts as young, and is read more often, for its first ten seconds.
    settle, seconds = (0.1, 0.2) if bench.quick else (12, 30)
    path = bench.scratch / "context.msgpack"
    for count, is_busy in (0, False), (8, False), (64, False), (8, True):
        (root := bench.scratch / f"{count}-{is_busy}").mkdir()
        with gpu_processes(root, min(count, 2) if bench.quick else count) as pids:
            share = trio.run(share_of_core, path, pids * is_busy, settle, seconds)
        name = f"Context, {'during events' if is_busy else 'idle'}, {count} processes on 64 GPUs"
        bench.limit(name, [share], "% of a core", at_most=None if is_busy else 0.3)
    command = [sys.executable, "-c", START]
    times = [float(subprocess.check_output(command)) * 1e3 for _ in range(bench.rounds)]
    bench.limit("Context, CPU at start-up", times, "ms")
