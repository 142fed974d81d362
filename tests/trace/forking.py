"""Programs that fork inside a trace. Each prints "ok", and test_fork.py runs them on the stand-in.

forking.py sync|asyncio|trio|pool
"""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import socket
import sys
import threading

import trio

import tracer


def descriptors():
    """What this process holds open, but for /dev/null."""
    found = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.append(os.readlink(f"/proc/self/fd/{fd}"))
    return sorted(path for path in found if path != os.devnull)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


PORT = free_port()


def arguments(**more):
    sources = tracer.sources
    return {
        "sources": [sources.Kfd(realtime=True, children=True), sources.Host(), sources.Counters()],
        "sinks": [
            tracer.sinks.File("out.msgpack", force=True),
            tracer.sinks.FlightRecorder("folder"),
            tracer.sinks.Metrics(PORT),
        ],
        **more,
    }


def check_child(before, *, own_sockets=0):
    kept = [path for path in descriptors() if path not in before]
    is_only_its_own = len(kept) == own_sockets and all("socket" in path for path in kept)
    if (
        not is_only_its_own
        or len(os.listdir("/proc/self/task")) > 1
        or threading.active_count() > 1
    ):
        print(kept, threading.enumerate(), file=sys.stderr, flush=True)
        os._exit(1)


def wait_for(child):
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def check_parent(trace):
    # The child's leaving would have ended the command with SIGTERM.
    assert trace.exit_status == 128 + 9
    with tracer.read("out.msgpack") as recording:
        assert [each.signal for each in recording.records(tracer.records.ProcessExit)] == [9]
        assert recording.complete


def under_sync():
    before = descriptors()
    with (
        tracer.sync.open_trace(**arguments(command=["sleep", "100"])) as trace,
        trace.subscribe(tracer.records.Stall) as stalls,
    ):
        child = os.fork()
        if child:
            wait_for(child)
            trace.send_signal(9)
        else:
            check_child(before)
            trace.stop()
            assert list(stalls) == []
        trace.wait()
    if not child:
        sys.exit()  # the long way out, through every finalizer
    check_parent(trace)


async def under_asyncio():
    before = descriptors()
    async with tracer.aio.open_trace(**arguments(command=["sleep", "100"])) as trace:
        child = os.fork()
        if child:
            wait_for(child)
            trace.send_signal(9)
            await trace.wait()
    if not child:
        check_child(before)
        sys.exit()  # which closes its copy of the loop
    check_parent(trace)


async def under_trio():
    before = descriptors()
    async with tracer.open_trace(**arguments(command=["sleep", "100"])) as trace:
        child = os.fork()
        if child:
            wait_for(child)
            trace.send_signal(9)
            await trace.wait()
        else:
            await trio.sleep(0.3)  # in which our tasks' timers run out
    if not child:
        check_child(before, own_sockets=4)
        woken = trio.Event()
        threading.Timer(0.01, trio.lowlevel.current_trio_token().run_sync_soon, [woken.set]).start()
        await woken.wait()
        sys.exit()
    check_parent(trace)


def with_a_pool():
    """The workers outlive the first trace, and the second needs the same folder and port."""
    with tracer.sync.open_trace(**arguments()):
        pool = multiprocessing.get_context("fork").Pool(2)
        assert pool.map(abs, [-1, -2]) == [1, 2]
    with pool, tracer.sync.open_trace(**arguments()):
        assert pool.map(abs, [-3]) == [3]


logging.disable()
{
    "sync": under_sync,
    "asyncio": lambda: asyncio.run(under_asyncio()),
    "trio": lambda: trio.run(under_trio),
    "pool": with_a_pool,
}[sys.argv[1]]()
print("ok")
