"""The source that asks the kernel who stopped a process's queues.

It is among the defaults, and most traces cannot have probes. So their code is imported only
once it is known that this one can.
"""

import contextlib
import functools
from typing import TYPE_CHECKING

import trio

from tracer.errors import UnavailableError
from tracer.perf import refusals as perf_refusals
from tracer.perf.probes import refusals
from tracer.trace.feed import Feed

if TYPE_CHECKING:
    from tracer.perf.probes.probe_set import ProbeSet


class Causes:
    """Names the task, the mechanism and the code that stopped the queues: a `StallCause` a stall.

    It probes the running kernel, which needs root or CAP_PERFMON. Where that is not allowed, or
    there is no GPU driver, it returns at once, and the header's settings say why. Beside a `Kfd`
    source it reports on that source's processes, and gives the driver's `Lost` records a count.
    Alone, it reports on every process.

    `invalidations` also probes each change to memory that a GPU has mapped. That names the memory
    that was hit, and sends `Invalidation` records for what keeps a stall going. It is heavier, and
    needs tracefs. If it cannot be had, that is an UnavailableError before a command starts.

    When cancelled it sends the causes that it has, and removes every probe.
    """

    def __init__(self, *, invalidations: bool = False) -> None:
        self._invalidations = invalidations

    async def __call__(
        self, feed: Feed, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        probes = await self._open(feed)
        if probes is None:
            task_status.started()
            return
        try:
            from tracer.sources.causes_reader import Reader

            await feed.peers.wait_for_others()
            reader = Reader(feed, probes)
            with contextlib.closing(reader):
                await reader.start()
                self._describe(feed, probes, counts_loss=reader.counts_loss)
                task_status.started()
                await reader.run()
        finally:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(probes.close)

    async def _open(self, feed: Feed) -> "ProbeSet | None":
        try:
            refusals.check_possible()
            from tracer.perf.probes.probe_set import ProbeSet

            opener = functools.partial(ProbeSet, invalidations=self._invalidations)
            return await trio.to_thread.run_sync(opener)
        except UnavailableError as error:
            if self._invalidations:
                cause = f"cannot probe invalidations: {error.cause}"
                raise UnavailableError(cause, remedy=error.remedy) from None
            has_driver = not isinstance(error, refusals.NoDriverError)
            reason = {"has_driver": has_driver, "cause": error.cause, "remedy": error.remedy}
            feed.describe(causes={"method": None, **reason})
            # Whoever has the privilege expects the probes. Others hear of them from the report.
            if has_driver and perf_refusals.is_privileged():
                feed.notice("causes", f"stalls will have only likely causes, because {error}")
            return None

    def _describe(self, feed: Feed, probes: "ProbeSet", *, counts_loss: bool) -> None:
        feed.describe(
            causes={
                "method": probes.method,
                "probes": probes.attached,
                "invalidations": self._invalidations,
                "counts_loss": counts_loss,
            }
        )
        for limit in probes.limits:
            feed.notice("causes", str(limit))
