"""perf samples, from mmap rings, on the driver's clock."""

import contextlib
import mmap
from collections.abc import Iterable

import trio

from tracer.perf import refusals, ring, sampling, tasks
from tracer.perf.descriptors import MISSED_THREADS, Scope
from tracer.perf.names import parse
from tracer.records import Lost, Sample
from tracer.records.batch import Batch
from tracer.text import format_size
from tracer.trace.feed import Feed

# Registering with epoll swallows a wakeup that is pending, a full ring gives no more, and a few
# records give none at all. So no wait is longer than this. With a file's own delay, it keeps what
# `kill -9` can cost under a quarter of a second.
DRAIN_INTERVAL = 0.08
# /proc/PID/maps waits for a lock that a stalled process may hold for a long time.
EXISTING_TIMEOUT = 10.0
MAX_RING_BYTES = 1 << 30


class Samples:
    """Samples events, each as EVENT, EVENT/PERIOD or EVENT/NHz, and sends `Sample` records.

    `Mapping` and `TaskName` records come with them, so that addresses can be named later. It
    follows the target's threads, and the threads and children that they start. An event that
    cannot be had is an UnavailableError before a command starts.

    `callchain` adds each sample's stack. `ring_bytes`, a power of two, is the kernel's buffer for
    each event on each CPU. When cancelled, it sends what the rings still hold and closes them.
    """

    def __init__(
        self, names: str | Iterable[str], *, callchain: bool = False, ring_bytes: int | None = None
    ) -> None:
        if ring_bytes is not None and not (
            ring_bytes.bit_count() == 1 and mmap.PAGESIZE <= ring_bytes <= MAX_RING_BYTES
        ):
            raise ValueError(f"ring_bytes must be a power of two from {mmap.PAGESIZE} to 2**30")
        groups = parse(names, sampling=True)
        self._groups = [tuple(map(sampling.with_default_rate, group)) for group in groups]
        self._callchain, self._ring_bytes = callchain, ring_bytes

    async def __call__(
        self, feed: Feed, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        scope = Scope(feed.pid, held=feed.target.kind == "command")
        rings = sampling.Sampling(
            self._groups, scope, callchain=self._callchain, ring_bytes=self._ring_bytes
        )
        with contextlib.closing(rings):
            self._describe(feed, rings)
            rings.start_changes()
            if not scope.held:
                await _send_existing(feed, rings)
            rings.start()
            task_status.started()
            try:
                while True:
                    with trio.move_on_after(DRAIN_INTERVAL):
                        await trio.lowlevel.wait_readable(rings.wakeups)
                    _send(feed, rings.drain(), rings)
            except trio.Cancelled:
                _send(feed, rings.finish(), rings)
                raise
            finally:
                trio.lowlevel.notify_closing(rings.wakeups)

    def _describe(self, feed: Feed, rings: sampling.Sampling) -> None:
        narrowed = rings.descriptors.user_only
        if narrowed:
            text = f"sampling {', '.join(narrowed)} in user mode only: {refusals.how_to_allow(1)}"
            feed.notice("perf", text)
        if rings.descriptors.missed_threads:
            feed.notice("perf", MISSED_THREADS)
        if rings.ring_bytes < (self._ring_bytes or sampling.MIN_RING):
            feed.notice(
                "perf",
                f"perf's rings have only {format_size(rings.ring_bytes)} each, so a burst of "
                f"samples may be lost: {refusals.NO_MEMORY}",
            )
        if not ring.fence():
            feed.notice(
                "perf",
                "this processor needs memory fences to read perf's rings, so a sample may be "
                "wrong: install libatomic",
            )
        described = dict(feed.header.settings.get("samples", {}))
        for event in (event for group in self._groups for event in group):
            described[event.name] = {
                "period": event.period,
                "frequency_hz": event.frequency_hz,
                "user_only": event.name in narrowed,
            }
        feed.describe(samples=described)


async def _send_existing(feed: Feed, rings: sampling.Sampling) -> None:
    found = None
    # Shielded, so that a cancelled trace does not leave the thread behind with a file open.
    with trio.move_on_after(EXISTING_TIMEOUT, shield=True):
        found = await trio.to_thread.run_sync(tasks.existing, feed.pid, abandon_on_cancel=True)
    feed.send_nowait(rings.names.follow(found or ()))
    if found is None or len(found) >= tasks.MAX_EXISTING:
        feed.notice(
            "perf",
            "the mappings that exist already are too many or too slow to read, so some addresses "
            "will have no name: trace one process, or launch it under the tracer",
        )


def _send(feed: Feed, batch: Batch, rings: sampling.Sampling) -> None:
    feed.send_nowait(batch)
    if not batch.count(Lost):
        return
    for lost in batch.records(Lost):
        if lost.where == "perf_throttle":
            text = (
                "the kernel paused sampling, because it was too frequent: use a longer period, "
                "or raise kernel.perf_event_max_sample_rate"
            )
        elif lost.kinds == (Sample.kind,):
            step = "" if rings.ring_bytes == rings.wanted_bytes else ", or raise ulimit -l"
            text = f"a perf ring overflowed, so samples are missing: use a longer period{step}"
        else:
            text = (
                "a perf ring overflowed, so mappings are missing and some addresses will have no "
                "name: trace fewer processes"
            )
        feed.notice(lost.where, text)
