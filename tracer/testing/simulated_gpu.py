"""A source that needs no GPU."""

import itertools
import os

import trio

from tracer.clock import now_ns
from tracer.kfd.decoder import Decoder
from tracer.kfd.device import LANES
from tracer.testing import scenario
from tracer.trace.feed import Feed


class SimulatedGpu:
    """Two made-up GPUs. The trace's header and its GPUs are marked `simulated`.

    The traced process, or else ours, bounces 2 MiB between the CPU and a GPU 40 times, and then has
    its queues stopped for 1.2 s. That takes two seconds; without `paced` it is all sent at once.
    """

    def __init__(self, *, paced: bool = True) -> None:
        self._paced = paced

    async def __call__(
        self, feed: Feed, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        kinds = [kind.kind for lane in LANES for kind in lane.kinds]
        settings = {"kinds": kinds, "coverage": "process", "pump": False, "priority": "normal"}
        feed.describe(gpus=scenario.GPUS, simulated=True, kfd=settings)
        decoder, pid = Decoder(scenario.PAGE_SIZE), feed.pid or os.getpid()
        if not self._paced:
            # Back-dated, since no event can come from after the trace's end.
            start_ns = max(0, now_ns() - 2 * 10**9)
            feed._begin_earlier(start_ns)
            decoder.feed("".join(line for _, line in scenario.lines(pid, start_ns)).encode(), 0)
            feed.send_nowait(decoder.take())
            task_status.started()
            return
        task_status.started()
        await feed.wait_running()
        start_ns = now_ns()
        lines = scenario.lines(pid, start_ns)
        for ms, group in itertools.groupby(lines, lambda line: (line[0] - start_ns) // 10**6):
            await trio.sleep(max(0, start_ns + (ms + 1) * 10**6 - now_ns()) / 1e9)
            decoder.feed("".join(line for _, line in group).encode(), 0)
            feed.send_nowait(decoder.take())
