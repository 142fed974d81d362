"""The tasks that read the driver's queues, and send what they held as batches.

Each descriptor has a small queue in the driver, which drops what does not fit. So reading does as
little as it can: it decodes into one `Decoder`, which gathers. There are three kinds of task.

- One reads the queues that can storm (faults, migrations, unmaps, evictions), all through one
  epoll descriptor. Under a steady flow it sleeps between reads, as `ReadPacer` allows. With
  `realtime`, a native pump reads those queues, and a task empties the pump.
- One reads the rare queues (resets, VM faults, process starts and ends) at once, because their
  lines carry no time. It reads the busy queues first, so that what led to an event precedes it.
- One sends. The first events after silence go out within a millisecond, and so do rare ones.
  After that it rests for as long as the most impatient sink allows.
"""

import contextlib
import errno
import os
import select
import time
from collections.abc import Sequence
from typing import NamedTuple

import trio

from tracer.files import forks
from tracer.kfd import device
from tracer.kfd.decoder import Decoder
from tracer.kfd.pacing import ReadPacer, Ticker
from tracer.kfd.pump import END_OF_INPUT, Pump
from tracer.kfd.scope import Scope
from tracer.kfd.stream import READ_SIZE, Capacity, Echoes, Stream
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
# A batch goes out at this size, however soon that is.
MAX_GATHERED_RECORDS = 32768
# Sending a large batch can take this long, so with a shorter pause we read between its steps.
SEND_SECONDS = 0.005
# While a burst lasts, the reader keeps the event loop for up to this long at a time.
BURST_SECONDS = 0.0005


class Queue(NamedTuple):
    """One of the driver's descriptors, and the stream that interprets its reads."""

    fd: int
    stream: Stream


class _QueueSet:
    """Queues behind one epoll descriptor, so that one task can wait for them all."""

    def __init__(self) -> None:
        self.epoll = select.epoll()
        self.queues: dict[int, Queue] = {}
        forks.private(self.epoll.fileno())

    def add(self, queue: Queue) -> None:
        # A worker may hand over its descriptors while the trace stops. They get one last read.
        if not self.epoll.closed:
            self.epoll.register(queue.fd, select.EPOLLIN)
        self.queues[queue.fd] = queue

    def discard(self, queue: Queue) -> None:
        if self.queues.pop(queue.fd, None) and not self.epoll.closed:
            with contextlib.suppress(OSError):
                self.epoll.unregister(queue.fd)

    def ready(self) -> list[Queue]:
        if self.epoll.closed:
            return list(self.queues.values())
        return [self.queues[fd] for fd, _ in self.epoll.poll(0, len(self.queues) or 1)]

    def close(self) -> None:
        forks.forget(self.epoll.fileno())
        self.epoll.close()


class Poller:
    """One trace's descriptors, all feeding one decoder. It is `feed.peers.driver`.

    Leaving `stack` closes it. The caller enters the descriptors' own cleanup before `serve`.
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
        self._decoder = Decoder(os.sysconf("SC_PAGE_SIZE"))
        self._capacity = Capacity(version)
        self._echoes = Echoes()
        self._pacer = ReadPacer(self._capacity)
        self._busy = stack.enter_context(contextlib.closing(_QueueSet()))
        self._rare = stack.enter_context(contextlib.closing(_QueueSet()))
        self._ticker = stack.enter_context(contextlib.closing(Ticker()))
        self._pumps: dict[Pump, list[Queue]] = {}
        self._received = {kind.kind: 0 for lane in lanes for kind in lane.kinds}
        self._has_news = trio.Event()
        self._sent_at = self._rest_until = 0.0
        self._resting = trio.CancelScope()  # cancelled when a rare event cuts the rest short
        self._is_sending = False
        self._is_closed = False
        self._has_warned = False

    def queue(self, gpu_id: int, lane: device.Lane, fd: int) -> Queue:
        """Wrap a descriptor, for `serve`."""
        return Queue(fd, Stream(gpu_id, lane, self._decoder, self._capacity, self._echoes))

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
            self._read_everything()
            self._send(even_if_empty=True)

    def _serve(
        self,
        queues: Sequence[Queue],
        stack: contextlib.ExitStack,
        nursery: trio.Nursery,
        *,
        is_last_to_close: bool,
    ) -> str:
        pumped = [queue for queue in queues if queue.stream.lane.busy and self._realtime]
        pump = None
        if pumped:
            pump = Pump([queue.fd for queue in pumped], self._capacity.size_bytes)
            self._pumps[pump] = pumped
            nursery.start_soon(self._poll_pump, pump)
        stack.callback(self._finish, queues, pump, last=is_last_to_close)
        for queue in queues:
            if pump and queue.stream.lane.busy:
                continue
            try:
                self._set_of(queue).add(queue)
            except OSError as error:
                self._fail(queue, error.errno or errno.EIO)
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

    def _set_of(self, queue: Queue) -> _QueueSet:
        return self._busy if queue.stream.lane.busy else self._rare

    async def _poll_busy(self) -> None:
        pacer = self._pacer
        while True:
            self._ticker.set_period(pacer.pause)
            if pacer.pause:
                await trio.lowlevel.wait_readable(self._ticker.fd)
                self._ticker.clear()
                self._read_ready(self._busy)
            else:
                await trio.lowlevel.wait_readable(self._busy.epoll)
                # A burst can fill a queue in less time than a turn of the event loop takes.
                deadline = time.monotonic() + BURST_SECONDS
                while self._read_ready(self._busy) and time.monotonic() < deadline:
                    pass
            now = time.monotonic()
            pacer.end_round(now)
            count = self._decoder.count()
            if count >= MAX_GATHERED_RECORDS:
                self._send_and_rest()
            elif not pacer.pause:
                if count:
                    self._has_news.set()
            elif now + pacer.pause > self._rest_until + 2 * GATHER_SECONDS:
                # We are awake anyway, which saves the sending task's wake-ups.
                self._send_and_rest()

    async def _poll_rare(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._rare.epoll)
            self._read_everything()
            self._rest_until = min(self._rest_until, self._sent_at + REST_SECONDS)
            self._has_news.set()
            self._resting.cancel()

    async def _poll_pump(self, pump: Pump) -> None:
        while True:
            await trio.lowlevel.wait_readable(pump.fileno())
            await trio.sleep(GATHER_SECONDS)
            while self._take(pump):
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

    def _read_ready(self, queues: _QueueSet) -> bool:
        """Read each queue that holds anything, once. Return whether there was one."""
        ready = queues.ready()
        for queue in ready:
            self._read(queue)
        return bool(ready)

    def _read_everything(self) -> None:
        for pump in self._pumps:
            # More than one batch's worth is left to the pump's own task.
            self._take(pump)
        self._read_ready(self._busy)
        self._read_ready(self._rare)

    def _read(self, queue: Queue) -> None:
        try:
            data = os.read(queue.fd, READ_SIZE)
        except BlockingIOError:
            return
        except OSError as error:
            self._fail(queue, error.errno or errno.EIO)
            return
        if data:
            self._pacer.count_read(queue.fd, len(data))
            queue.stream.feed_read(data)
        else:
            self._fail(queue, END_OF_INPUT)

    def _take(self, pump: Pump) -> bool:
        """Decode what the pump holds, up to a full batch. Return whether the batch is full."""
        queues = self._pumps[pump]
        while pieces := pump.take():
            for piece in pieces:
                queue = queues[piece.source]
                if piece.dropped:
                    queue.stream.lost("pump", piece.dropped)
                if piece.dropped_long_read:
                    queue.stream.lost("driver")
                if piece.is_one_read:
                    queue.stream.feed_read(piece.data)
                else:
                    queue.stream.feed(piece.data)
                if piece.error:
                    self._fail(queue, piece.error)
            if self._decoder.count() >= MAX_GATHERED_RECORDS:
                return True
        return False

    def _fail(self, queue: Queue, number: int) -> None:
        self._set_of(queue).discard(queue)
        queue.stream.lost("read_error")
        self._has_news.set()
        cause = "the descriptor was closed" if number == END_OF_INPUT else os.strerror(number)
        self._feed.notice(
            "driver_failed",
            f"cannot read GPU {queue.stream.gpu_id}'s events any more ({cause}), so they are "
            "missing from here on: see dmesg, then start tracing again",
        )

    def _take_batch(self) -> Batch:
        batch = self._decoder.take()
        for kind in batch.tables:
            if kind.kind in self._received:
                self._received[kind.kind] += batch.count(kind)
        return batch

    def _read_more(self) -> Batch:
        for pump in self._pumps:
            while self._take(pump):
                pass
        self._read_everything()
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
            self._read_ready(self._busy)
        batch, pids = self._scope.choose(batch)
        if read_meanwhile:
            self._read_ready(self._busy)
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
        unread = [queue for queue in queues if queue.fd in self._set_of(queue).queues]
        if pump:
            with contextlib.closing(pump):
                pump.stop()
                while self._take(pump):
                    self._send()
            unread += self._pumps.pop(pump)
        for queue in sorted(unread, key=lambda queue: not queue.stream.lane.busy):
            self._read(queue)
            self._set_of(queue).discard(queue)
        for queue in queues:
            queue.stream.finish()
        self._send(even_if_empty=last, last=last)
        self._is_closed |= last
