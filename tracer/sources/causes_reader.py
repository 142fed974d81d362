"""The running part of the `Causes` source: from the probes' hits to records.

Two tasks do the work. One drains the probes' rings, and builds a record for each eviction whose
victim the trace wants. It never blocks, so the rings keep their room and a culprit's name is read
before it exits. The other hands those records to a thread that unwinds the culprit's stack, and
then sends them. So a cause follows its eviction by some milliseconds, and a short stall may be
sent before it.
"""

import threading
import time
from collections.abc import Callable

import trio

from tracer.clock import now_ns
from tracer.perf.probes import culprits, driver_loss
from tracer.perf.probes.culprits import Identified, Inspector
from tracer.perf.probes.evictions import MAX_GAP_NS, Evictions
from tracer.perf.probes.hits import Point
from tracer.perf.probes.probe_set import ProbeSet
from tracer.perf.probes.victims import Victims
from tracer.records import Lost, Record
from tracer.records.batch import Batch
from tracer.records.causes import Invalidation, StallCause
from tracer.trace.feed import Feed

# The longest waits between drains. A wakeup can be missed, and tracepoints give none.
IDLE_SECONDS = 2.0
BUSY_SECONDS = 0.05
# The shortest, which bounds our cost in a storm of evictions.
REST_SECONDS = 0.005
# Past these, records are sent without user stacks: a culprit's locks or files may be stuck.
INSPECTION_SECONDS = 2.0
MAX_UNINSPECTED = 256
SYMBOLS_SECONDS = 60.0  # between looks for new kernel modules


class Reader:
    """Turns one trace's hits into records. Call `start`, then `run`, and `close` in any case."""

    def __init__(self, feed: Feed, probes: ProbeSet) -> None:
        self._feed, self._probes = feed, probes
        self._driver = feed.peers.driver
        self._evictions = Evictions(probes.symbols)
        self._victims = Victims(self._driver.wants) if self._driver else None
        self._loss: driver_loss.DriverLoss | None = None
        self._inspector = Inspector()
        self._uninspected: list[Identified] = []
        self._has_work = trio.Event()
        self._inspecting = threading.Lock()
        self._waiting = trio.CancelScope()
        self._busy_until_ns = 0
        self._refresh_at = time.monotonic()
        self._is_ending = False

    @property
    def counts_loss(self) -> bool:
        """Whether the events that the driver drops are being counted."""
        return self._loss is not None

    async def start(self) -> None:
        """Begin to see the driver's events, and to count them if we are sent them all."""
        driver = self._driver
        if driver is None:
            return
        if driver.has_every_gpu and driver.coverage in ("all", "descendants"):
            wanted = driver_loss.functions_to_count(driver.received().keys())
            counted = await trio.to_thread.run_sync(self._probes.count_calls, wanted)
            if counted:
                self._loss = driver_loss.DriverLoss(
                    counted, self._probes.calls, len(driver.gpu_ids)
                )
        self._feed.peers.driver_tap = self._tap
        driver.drain()

    async def run(self) -> None:
        """Send causes until cancelled, and then the last ones."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._inspect_forever)
                while True:
                    await self._wait()
                    self._drain()
                    await trio.sleep(REST_SECONDS)
        finally:
            self._is_ending = True
            self._drain()
            self.close()
            with trio.CancelScope(shield=True):
                await self._inspect()

    def close(self) -> None:
        """Stop seeing the driver's events."""
        self._feed.peers.driver_tap = None

    def _tap(self, batch: Batch, read_more: Callable[[], Batch], last: bool) -> Batch:
        """See each batch of the driver's events, before other processes' are left out."""
        if self._loss:
            batch = self._loss.account(batch, read_more, now_ns(), last=last or self._is_ending)
        if self._victims and self._victims.see(batch):
            self._busy_until_ns = now_ns() + MAX_GAP_NS // 4
            self._waiting.cancel()
        return batch

    async def _wait(self) -> None:
        is_busy = (
            self._probes.holds_hits
            or now_ns() < self._busy_until_ns
            or (self._victims.is_waiting if self._victims else True)
        )
        with trio.move_on_after(BUSY_SECONDS if is_busy else IDLE_SECONDS) as self._waiting:
            await trio.lowlevel.wait_readable(self._probes.wakeups)

    def _drain(self) -> None:
        drained = self._probes.drain(last=self._is_ending)
        if Point.INVALIDATION in drained.gaps:
            self._evictions.forget_invalidations()
            self._report_gap(Invalidation, "invalidations came too fast, so some are missing")
        found = [each for each in map(self._evictions.add, drained.hits) if each]
        has_gap = bool(drained.gaps & {Point.EVICTION, Point.TIMER})
        victims = self._victims
        if victims and self._driver:
            for eviction in found:
                victims.add(eviction)
            if victims.is_waiting or self._is_ending:
                self._driver.drain()
            found = victims.take(now_ns())
            has_gap |= victims.has_dropped
            victims.has_dropped = False
        if has_gap:
            self._report_gap(StallCause, "stalls came too fast, so some have no proven cause")

        symbols, names = self._probes.symbols, self._probes.names
        identified = [culprits.identify(eviction, symbols, names) for eviction in found]
        room = max(MAX_UNINSPECTED - len(self._uninspected), 0)
        self._uninspected += identified[:room]
        self._feed.send_nowait([each.record for each in identified[room:]])
        if self._uninspected:
            self._has_work.set()
        self._feed.send_nowait(
            [
                culprits.invalidation(changes, names)
                for changes in self._evictions.take_changes()
                if victims is None or victims.is_wanted(changes.victim)
            ]
        )

    def _report_gap(self, kind: type[Record], text: str) -> None:
        self._feed.send_nowait([Lost(time_ns=now_ns(), where="perf", kinds=(kind.kind,))])
        self._feed.notice("causes", text)

    async def _inspect_forever(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work = trio.Event()
            with trio.CancelScope(shield=True):
                await self._inspect()

    async def _inspect(self) -> None:
        """Send the waiting records, with what the thread could add to them in its time."""
        waiting, self._uninspected = self._uninspected, []
        if not waiting:
            return
        completed: list[StallCause] = []
        with trio.move_on_after(INSPECTION_SECONDS):
            await trio.to_thread.run_sync(
                self._complete, waiting, completed, abandon_on_cancel=True
            )
        done = list(completed)
        self._feed.send_nowait([*done, *(each.record for each in waiting[len(done) :])])

    def _complete(self, waiting: list[Identified], completed: list[StallCause]) -> None:
        """Run on the thread. An abandoned one may still be at work, or be stuck for good."""
        if not self._inspecting.acquire(timeout=INSPECTION_SECONDS):
            return
        try:
            for identified in waiting:
                completed.append(self._inspector.complete(identified))
            if time.monotonic() >= self._refresh_at:
                self._refresh_at = time.monotonic() + SYMBOLS_SECONDS
                self._probes.symbols.refresh()
        finally:
            self._inspecting.release()
