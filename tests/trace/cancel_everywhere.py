"""Cancels a whole trace at each of its steps in turn, and checks that nothing is left behind.

cancel_everywhere.py trio|asyncio|sync     prints how many steps there were
"""

import asyncio
import contextlib
import gc
import itertools
import logging
import os
import signal
import sys
import threading

import trio

import tracer


class AtStep(trio.abc.Instrument):
    """A task takes a step between two checkpoints."""

    def __init__(self, step, cancel):
        self.left, self.cancel, self.has_fired = step, cancel, False

    def before_task_step(self, task):
        self.left -= 1
        if self.left < 0 and not self.has_fired:
            self.has_fired = True
            self.cancel()


def arguments():
    with contextlib.suppress(FileNotFoundError):
        os.unlink("out.msgpack")
    return {
        "sources": [
            tracer.sources.Kfd(realtime=True),
            tracer.sources.Host(),
            tracer.sources.Counters(),
        ],
        "sinks": [tracer.sinks.File("out.msgpack")],
        "command": ["true"],
    }


@contextlib.contextmanager
def instrumented(instrument):
    """Watch the trio thread that the other two faces start."""
    real = trio.run
    trio.run = lambda *a: real(*a, instruments=[instrument])
    try:
        yield
    finally:
        trio.run = real


def under_trio(step):
    async def main():
        with scope:
            async with tracer.open_trace(**arguments()) as trace, trace.subscribe() as records:
                async for _ in records:
                    pass

    scope = trio.CancelScope()
    trio.run(main, instruments=[instrument := AtStep(step, scope.cancel)])
    return instrument.has_fired


def under_asyncio(step):
    async def traced():
        async with tracer.aio.open_trace(**arguments()) as trace, trace.subscribe() as records:
            async for _ in records:
                pass

    async def main():
        task, loop = asyncio.create_task(traced()), asyncio.get_running_loop()
        instrument = AtStep(step, lambda: loop.call_soon_threadsafe(task.cancel))
        with instrumented(instrument):
            await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        return instrument.has_fired

    return asyncio.run(main())


def under_sync(step):
    interrupted, main = threading.Event(), threading.main_thread().ident

    def on_signal(*_):
        interrupted.set()
        raise KeyboardInterrupt

    def interrupt():
        signal.pthread_kill(main, signal.SIGINT)
        interrupted.wait(0.1)

    signal.signal(signal.SIGINT, on_signal)
    with (
        instrumented(instrument := AtStep(step, interrupt)),
        contextlib.suppress(KeyboardInterrupt),
        tracer.sync.open_trace(**arguments()) as trace,
        trace.subscribe() as records,
    ):
        list(records)
    return instrument.has_fired


def state():
    gc.collect()
    names = []
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm") as comm:
            names.append(comm.read())
    try:
        child = os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        child = None
    # trio keeps its idle worker threads for some seconds.
    threads = [t.name for t in threading.enumerate() if t.name.startswith("tracer")]
    return sorted(os.listdir("/proc/self/fd")), names.count("kfd-pump\n"), threads, child


logging.disable()
before, run = state(), globals()[f"under_{sys.argv[1]}"]
for step in itertools.count():
    was_cancelled = run(step)
    assert state() == before, (step, state(), before)
    if os.path.exists("out.msgpack"):
        with tracer.read("out.msgpack") as recording:
            list(recording)
            assert recording.complete, step
    if not was_cancelled:
        print(step)
        break
