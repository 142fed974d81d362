"""A source that needs no GPU."""

import heapq
import itertools
import os
from operator import itemgetter

import trio

from tracer.clock import now_ns
from tracer.kfd.decoder import Decoder
from tracer.kfd.device import LANES
from tracer.records import Record
from tracer.testing import scenario
from tracer.trace.feed import Feed


class SimulatedGpu:
    """Two made-up GPUs. The trace's header and its GPUs are marked `simulated`.

    The traced process, or else ours, bounces 2 MiB between the CPU and a GPU 40 times, and then has
    its queues stopped for 1.2 s by a made-up compaction of the host's memory. That takes two
    seconds; without `paced` it is all sent at once.
    """

    def __init__(self, *, paced: bool = True) -> None:
        self._paced = paced

    async def __call__(
        self, feed: Feed, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        kinds = [kind.kind for lane in LANES for kind in lane.kinds]
        settings = {"kinds": kinds, "coverage": "process", "pump": False, "priority": "normal"}
        feed.describe(gpus=scenario.GPUS, simulated=True, kfd=settings)
        # Unpaced, the story is back-dated, since no event can come from after the trace's end.
        start_ns = max(0, now_ns() - 2 * 10**9)
        if self._paced:
            task_status.started()
            await feed.wait_running()
            start_ns = now_ns()
        else:
            feed._begin_earlier(start_ns)
        decoder, pid = Decoder(scenario.PAGE_SIZE), feed.pid or os.getpid()
        story = heapq.merge(
            scenario.context(pid, start_ns), scenario.lines(pid, start_ns), key=itemgetter(0)
        )
        for ms, group in itertools.groupby(story, lambda part: (part[0] - start_ns) // 10**6):
            if self._paced:
                await trio.sleep(max(0, start_ns + (ms + 1) * 10**6 - now_ns()) / 1e9)
            for _, part in group:
                if isinstance(part, Record):
                    decoder.add(part)
                else:
                    decoder.feed(str(part).encode(), 0)
            feed.send_nowait(decoder.take())
        if not self._paced:
            task_status.started()
