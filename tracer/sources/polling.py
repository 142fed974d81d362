"""The tasks that read the driver's queues, and send what they held as batches.

Each descriptor has a small queue in the driver, which drops what does not fit. So reading does as
little as it can: a `QueueReader` decodes, and gathers the records. There are three kinds of task.

- One reads the queues that can storm (faults, migrations, unmaps, evictions), all through one
  epoll descriptor. Under a steady flow it sleeps between reads, as `ReadPacer` allows. With
  `realtime`, a native pump reads those queues, and a task empties the pump.
- One reads the rare queues (resets, VM faults, process starts and ends) at once, because their
  lines carry no time. It reads the busy queues first, so that what led to an event precedes it.
- One sends. The first events after silence go out within a millisecond, and so do rare ones.
  After that it rests for as long as the most impatient sink allows.
"""

import contextlib
import os
import time
from collections.abc import Sequence

import trio

from tracer.files import forks
from tracer.kfd import device
from tracer.kfd.pacing import Ticker
from tracer.kfd.pump import Pump
from tracer.kfd.queues import MAX_GATHERED_RECORDS, Queue, QueueReader
from tracer.kfd.scope import Scope
from tracer.records import Lost
from tracer.records.batch import Batch
from tracer.trace.channels import DEFAULT_MAX_DELAY
from tracer.trace.feed import Feed
from tracer.trace.target import wait_for_exit

# This short wait lets the lines that the driver writes to each GPU in turn travel together.
GATHER_SECONDS = 0.001
# Building and sending a batch costs as much as many reads, so batches are at least this far apart.
REST_SECONDS = DEFAULT_MAX_DELAY - GATHER_SECONDS
# After a batch of so many records, nobody is waiting for any one of them.
STORM_RECORDS = 80
STORM_REST_SECONDS = 0.05
# Sending a large batch can take this long, so with a shorter pause we read between its steps.
SEND_SECONDS = 0.005
# While a burst lasts, the reader keeps the event loop for up to this long at a time.
BURST_SECONDS = 0.0005


class Poller:
    """One trace's descriptors, all feeding one decoder. It is `feed.peers.driver`.

    Leaving `stack` closes it. The caller enters the descriptors' own cleanup before `start`.
    """

    def __init__(
        self,
        feed: Feed,
        scope: Scope,
        lanes: Sequence[device.Lane],
        version: tuple[int, int],
        stack: contextlib.ExitStack,
        *,
        realtime: bool,
    ) -> None:
        self.coverage = scope.coverage
        self.gpu_ids: list[int] = []
        self.has_every_gpu = False
        # What a worker must open for us. The GPUs' own events come to us already.
        self.masks = [lane.mask for lane in lanes if lane is not device.DEVICE_LANE]
        self._feed = feed
        self._scope = scope
        self._realtime = realtime
        self._reader = QueueReader(version, stack, self._report_failure)
        self._decoder, self._pacer = self._reader.decoder, self._reader.pacer
        self._ticker = stack.enter_context(contextlib.closing(Ticker()))
        self._received = {kind.kind: 0 for lane in lanes for kind in lane.kinds}
        self._has_news = trio.Event()
        self._sent_at = self._rest_until = 0.0
        self._resting = trio.CancelScope()  # cancelled when a rare event cuts the rest short
        self._is_sending = False
        self._is_closed = False
        self._has_warned = False

    def queue(self, gpu_id: int, lane: device.Lane, fd: int) -> Queue:
        """Wrap a descriptor, for `start`."""
        return self._reader.queue(gpu_id, lane, fd)

    def start(
        self, queues: Sequence[Queue], stack: contextlib.ExitStack, nursery: trio.Nursery
    ) -> str:
        """Start the tasks, on the trace's own queues. Return the priority that their reads have."""
        self._learn_driver_pid(queues, self._feed.pid)
        priority = self._serve(queues, stack, nursery, is_last_to_close=True)
        nursery.start_soon(self._poll_busy)
        nursery.start_soon(self._poll_rare)
        nursery.start_soon(self._send_when_due)
        return priority

    async def serve_fds(self, fds: Sequence[tuple[int, int, int]], pid: int) -> None:
        """Read a worker's (gpu_id, mask, fd) until it exits, and then close them."""
        lanes = {lane.mask: lane for lane in device.LANES}
        with contextlib.ExitStack() as stack:
            for _, _, fd in fds:
                stack.callback(forks.close, forks.private(fd))
            queues = [self.queue(gpu_id, lanes[mask], fd) for gpu_id, mask, fd in fds]
            for queue in queues:
                os.set_blocking(queue.fd, False)
                device.enable(queue.fd, queue.stream.lane.mask)
            self._learn_driver_pid(queues, pid)
            async with trio.open_nursery() as nursery:
                self._serve(queues, stack, nursery, is_last_to_close=False)
                await wait_for_exit(pid)
                nursery.cancel_scope.cancel()

    def wants(self, pid: int) -> bool:
        """Whether this process's events are kept, when the driver sends them."""
        return self._scope.wants(pid)

    def received(self) -> dict[str, int]:
        """Count the events read so far, by kind, those of other processes included."""
        return dict(self._received)

    def drain(self) -> None:
        """Read and send all that the driver holds now."""
        if not self._is_closed:
            self._reader.read_everything()
            self._send(even_if_empty=True)

    def _serve(
        self,
        queues: Sequence[Queue],
        stack: contextlib.ExitStack,
        nursery: trio.Nursery,
        *,
        is_last_to_close: bool,
    ) -> str:
        pump = self._reader.add(queues, realtime=self._realtime)
        stack.callback(self._finish, queues, pump, last=is_last_to_close)
        if pump:
            nursery.start_soon(self._poll_pump, pump)
        return pump.priority if pump else "normal"

    def _learn_driver_pid(self, queues: Sequence[Queue], pid: int | None) -> None:
        """In a container, the first event on a process's own queue shows its pid on the host."""
        if pid is None or not self._scope.learns_pids:
            return

        def renumber(driver_pid: int) -> None:
            if self._feed.peers.host:
                self._feed.peers.host.renumber(pid, driver_pid)

        for queue in queues:
            if queue.stream.lane.busy:
                queue.stream.on_first_pid = renumber

    async def _poll_busy(self) -> None:
        reader, pacer = self._reader, self._pacer
        while True:
            if pacer.pause:
                self._ticker.set_period(pacer.pause)
                await trio.lowlevel.wait_readable(self._ticker.fd)
                self._ticker.clear()
                began = time.monotonic()
                reader.read_ready(reader.busy)
            else:
                await self._wait_for_events()
                began = time.monotonic()
                # A burst can fill a queue in less time than a turn of the event loop takes.
                deadline = began + BURST_SECONDS
                while reader.read_ready(reader.busy) and time.monotonic() < deadline:
                    pass
            now = time.monotonic()
            pacer.end_round(began, now)
            count = self._decoder.count()
            if count >= MAX_GATHERED_RECORDS:
                self._send_and_rest()
            elif not pacer.pause:
                if count:
                    self._has_news.set()
            elif now + pacer.pause > self._rest_until + 2 * GATHER_SECONDS:
                # We are awake anyway, which saves the sending task's wake-ups.
                self._send_and_rest()

    async def _wait_for_events(self) -> None:
        epoll, alert_until = self._reader.busy.epoll, self._pacer.alert_until
        if time.monotonic() < alert_until:
            # A burst has just ended, so this is the best moment for the other tasks' turn.
            await trio.lowlevel.checkpoint()
            # If one of them has more to do, it keeps the core awake, and must not wait for us.
            is_idle = not trio.lowlevel.current_statistics().tasks_runnable
            if is_idle and self._ticker.nap_until_readable(epoll.fileno(), alert_until):
                return
        self._ticker.set_period(0)
        await trio.lowlevel.wait_readable(epoll)

    async def _poll_rare(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._reader.rare.epoll)
            self._reader.read_everything()
            self._rest_until = min(self._rest_until, self._sent_at + REST_SECONDS)
            self._has_news.set()
            self._resting.cancel()

    async def _poll_pump(self, pump: Pump) -> None:
        while True:
            await trio.lowlevel.wait_readable(pump.fileno())
            await trio.sleep(GATHER_SECONDS)
            while self._reader.read_pump(pump):
                self._send()
                # The pump's buffer is larger than a channel, so the sinks may have a turn first.
                await trio.lowlevel.checkpoint()
                with trio.move_on_after(REST_SECONDS):
                    await self._feed.wait_for_room()
            self._send()
            await trio.sleep(REST_SECONDS)

    async def _send_when_due(self) -> None:
        while True:
            await self._has_news.wait()
            with trio.CancelScope() as self._resting:
                await trio.sleep(max(self._rest_until - time.monotonic(), GATHER_SECONDS))
            if self._resting.cancelled_caught:
                await trio.sleep(max(self._rest_until - time.monotonic(), GATHER_SECONDS))
            self._has_news = trio.Event()
            self._send_and_rest()
            if self._decoder.count():
                self._has_news.set()

    def _send_and_rest(self) -> None:
        is_storm = self._decoder.count() > STORM_RECORDS
        self._sent_at = time.monotonic()
        self._send(read_meanwhile=is_storm and self._pacer.pause < SEND_SECONDS)
        max_delay = self._feed.max_delay()
        if is_storm:
            max_delay = max(max_delay, STORM_REST_SECONDS)
        self._pacer.limit = max_delay / 2
        self._rest_until = self._sent_at + max_delay - GATHER_SECONDS

    def _report_failure(self, gpu_id: int, cause: str) -> None:
        self._has_news.set()
        self._feed.notice(
            "driver_failed",
            f"cannot read GPU {gpu_id}'s events any more ({cause}), so they are "
            "missing from here on: see dmesg, then start tracing again",
        )

    def _take_batch(self) -> Batch:
        batch = self._decoder.take()
        for kind in batch.tables:
            if kind.kind in self._received:
                self._received[kind.kind] += batch.count(kind)
        return batch

    def _read_more(self) -> Batch:
        self._reader.read_everything(empty_pumps=True)
        return self._take_batch()

    def _send(
        self, *, even_if_empty: bool = False, last: bool = False, read_meanwhile: bool = False
    ) -> None:
        """Send what has been gathered. A large batch takes long enough for a queue to fill."""
        if self._is_sending or not (even_if_empty or self._decoder.count()):
            return
        batch = self._take_batch()
        tap = self._feed.peers.driver_tap
        if tap is not None and not self._is_closed:
            self._is_sending = True  # the tap may call `drain`
            try:
                batch = tap(batch, self._read_more, last)
            finally:
                self._is_sending = False
        if read_meanwhile:
            self._reader.read_ready(self._reader.busy)
        batch, pids = self._scope.choose(batch)
        if read_meanwhile:
            self._reader.read_ready(self._reader.busy)
        self._feed.send_nowait(batch)
        if pids and self._feed.peers.host:
            self._feed.peers.host.saw(pids)
        if not self._has_warned and batch.count(Lost):
            self._warn({lost.where for lost in batch.records(Lost)})

    def _warn(self, places: set[str]) -> None:
        if "pump" in places:
            cause = "the buffer of --realtime overflowed"
        elif "driver" in places:
            cause = "the driver's queue was full"
        else:
            return
        self._has_warned = True
        remedy = "ask for fewer kinds with --events" if self._realtime else "try --realtime"
        self._feed.notice("loss", f"{cause}, so events may be missing: {remedy}")

    def _finish(self, queues: Sequence[Queue], pump: Pump | None, *, last: bool) -> None:
        """Read these queues for the last time, and send what they held."""
        for _ in self._reader.remove(queues, pump):
            self._send()
        self._send(even_if_empty=last, last=last)
        self._is_closed |= last
