"""A source that needs no GPU."""

import itertools
import os

import trio

from tracer.clock import now_ns
from tracer.errors import UnavailableError
from tracer.kfd.decoder import Decoder
from tracer.kfd.device import LANES
from tracer.testing import story as stories
from tracer.text import MILLISECOND_NS, SECOND_NS, format_duration
from tracer.trace.feed import Feed


class SimulatedGpu:
    """A source of two made-up GPUs. The trace's header and its GPUs are marked `simulated`.

    They act out a `story`. In the default one, which takes two seconds, the traced process bounces
    2 MiB between the CPU and a GPU 40 times, and then has its queues stopped for 1.2 s while the
    host compacts memory. If the story is not `paced`, it is all sent at once, as having just
    happened. The source returns when the story is over, and cancelling it leaves the rest untold.
    """

    def __init__(self, story: stories.Story | None = None, *, paced: bool = True) -> None:
        self._story = stories.demo_story() if story is None else story
        self._paced = paced

    async def __call__(
        self, feed: Feed, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        kinds = [kind.kind for lane in LANES for kind in lane.kinds]
        settings = {
            "kinds": kinds,
            "coverage": "process",
            # A story has no workers, so none can have been missed.
            "finds_workers": True,
            "pump": False,
            "priority": "normal",
        }
        feed.describe(gpus=stories.GPUS, simulated=True, kfd=settings)
        if self._paced:
            task_status.started()
            await feed.wait_running()
            await self._tell(feed, now_ns())
        else:
            await self._tell(feed, self._back_date(feed))
            task_status.started()

    def _back_date(self, feed: Feed) -> int:
        """Move the trace's start so far back that the story fits before its end."""
        length_ns = stories.length_ns(self._story)
        start_ns = now_ns() - length_ns
        if start_ns < 0:
            raise UnavailableError(
                f"a story of {format_duration(length_ns)} would begin before this machine booted",
                remedy="shorten it",
            )
        feed._begin_earlier(start_ns)
        return start_ns

    async def _tell(self, feed: Feed, start_ns: int) -> None:
        decoder = Decoder(stories.PAGE_SIZE)
        moments = stories.tell(self._story, feed.pid or os.getpid(), start_ns)
        # What happens within one millisecond goes in one batch.
        for millisecond, group in itertools.groupby(moments, lambda m: m[0] // MILLISECOND_NS):
            await self._wait_until((millisecond + 1) * MILLISECOND_NS)
            for _, event in group:
                if isinstance(event, str):
                    decoder.feed(event.encode(), 0)
                else:
                    decoder.add(event)
            feed.send_nowait(decoder.take())
        await self._wait_until(start_ns + stories.length_ns(self._story))

    async def _wait_until(self, time_ns: int) -> None:
        if self._paced:
            await trio.sleep(max(0, time_ns - now_ns()) / SECOND_NS)
