"""The bounded channel to each sink or subscriber, and the hub that feeds them all.

Sources send batches to the one `Hub`. It pairs events into spans, if any channel wants those, and
offers each batch to every channel. Until the trace is running it keeps them in a backlog, so that a
subscriber who comes straight after the start misses nothing.

A live source cannot wait, because the kernel will not. When a channel is full, its batches are
dropped for that receiver alone and entered in a ledger. The ledger becomes `Lost` records, in the
place of the gap, as soon as there is room. So for each receiver, received + reported lost = sent.
A source that can wait, such as a replay, waits for the slowest channel and loses nothing.

`Channel` is the hub's end, and `Batches` the sink's.
"""

import math
from collections.abc import Callable
from typing import Self

import attrs
import trio

from tracer.kfd.pairing import Pairers
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.loss import Ledger

# What one channel holds before a live source's batches are dropped for that receiver alone.
MAX_BATCHES = 4096
MAX_RECORDS = 250_000
# A source that can wait does so much sooner, which keeps a replay's memory small.
WAIT_AT_RECORDS = 30_000
WAIT_AT_BATCHES = 64
# How many seconds a live source may hold its records, unless every receiver allows it more.
DEFAULT_MAX_DELAY = 0.01
LONGEST_MAX_DELAY = 1.0


@attrs.frozen(kw_only=True)
class BatchesStatistics:
    """A snapshot of one sink's channel, from `Batches.statistics`.

    `waiting_batches` and `waiting_records` have been sent and not yet taken. `missed_records`
    counts all that were dropped because the sink was behind. `is_live` turns true with the first
    batch from a source that cannot wait for the sink. `local_header` is the header of this
    machine's own sources, and None before the trace runs or if it only relays.
    """

    waiting_batches: int
    waiting_records: int
    missed_records: int
    is_live: bool
    local_header: Header | None


class Channel:
    """The batches on their way to one receiver.

    With `spans` it gets paired batches. `select` narrows each batch before it takes up room.
    `max_delay` is how many seconds the receiver is content to wait for a live event.
    """

    def __init__(
        self,
        *,
        spans: bool = True,
        select: Callable[[Batch], Batch] | None = None,
        max_delay: float = DEFAULT_MAX_DELAY,
    ) -> None:
        self.spans = spans
        self.max_delay = max_delay
        self.missed_records = 0
        self.local_header: Header | None = None
        # Unbounded for trio, because the bound that matters counts records.
        self._send, self._receive = trio.open_memory_channel[Batch](math.inf)
        self._select = select
        self._waiting_batches = 0
        self._waiting_records = 0
        self._missed = Ledger("sink")
        self._room = trio.lowlevel.ParkingLot()
        self._is_closed = False
        self._is_live = False

    async def receive(self) -> Batch | None:
        """Return the next batch, or None at the end. Cancelling this loses nothing."""
        try:
            return self._taken(await self._receive.receive())
        except trio.EndOfChannel:
            return None

    def take_nowait(self) -> list[Batch]:
        """Return every batch that is waiting."""
        return [self._taken(self._receive.receive_nowait()) for _ in range(self._waiting_batches)]

    def statistics(self) -> BatchesStatistics:
        return BatchesStatistics(
            waiting_batches=self._waiting_batches,
            waiting_records=self._waiting_records,
            missed_records=self.missed_records,
            is_live=self._is_live,
            local_header=self.local_header,
        )

    def offer(self, batch: Batch, *, waited: bool = False) -> None:
        """Queue a batch, or count it as missed. One whose source `waited` for room always fits."""
        if not waited:
            self._is_live = True
        if self._select and batch:
            batch = self._select(batch)
            if not batch and not batch.end:
                return
        if waited or batch.end or self._has_room_for(batch):
            self._report_missed()
            self._put(batch)
        else:
            self.missed_records += len(batch)
            self._missed.add(batch)

    def is_crowded(self) -> bool:
        """Whether a source that can wait should."""
        if self._is_closed:
            return False
        return self._waiting_records >= WAIT_AT_RECORDS or self._waiting_batches >= WAIT_AT_BATCHES

    async def wait_for_receiver(self) -> None:
        """Wait until the receiver takes a batch, or the channel is closed."""
        await self._room.park()

    def close(self) -> None:
        """End the channel. What waits in it can still be received."""
        self._report_missed()
        self._is_closed = True
        self._send.close()
        self._room.unpark_all()

    def _has_room_for(self, batch: Batch) -> bool:
        if not self._waiting_batches:
            return True  # however large it is
        if self._waiting_batches >= MAX_BATCHES:
            return False
        return self._waiting_records + len(batch) <= MAX_RECORDS

    def _put(self, batch: Batch) -> None:
        self._waiting_batches += 1
        self._waiting_records += len(batch)
        self._send.send_nowait(batch)

    def _taken(self, batch: Batch) -> Batch:
        self._waiting_batches -= 1
        self._waiting_records -= len(batch)
        if not self._waiting_batches:
            self._report_missed()
        self._room.unpark_all()
        return batch

    def _report_missed(self) -> None:
        if self._missed:
            for batch in self._missed.take():
                self._put(batch)


class Batches:
    """What a sink iterates over: `async for batch in batches`. It ends when the trace has.

    A sink that falls behind a live source misses batches, and gets a `Lost` record with their
    count in their place. Cancelling a receive loses nothing.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        batch = await self._channel.receive()
        if batch is None:
            raise StopAsyncIteration
        return batch

    def take_nowait(self) -> list[Batch]:
        """Return every batch that is waiting, for a sink that works in bulk. There may be none."""
        return self._channel.take_nowait()

    def statistics(self) -> BatchesStatistics:
        """Return how far behind this sink is, and how many records it has missed."""
        return self._channel.statistics()


class Hub:
    """Sends each batch to every channel. `on_change` is called when it opens, or a channel goes."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.channels: list[Channel] = []
        self.opened = trio.Event()
        self._on_change = on_change
        self._backlog = Channel(spans=False)
        self._pairers = Pairers()
        self._is_pairing = False
        self._is_closed = False

    def add(self, channel: Channel) -> None:
        """Send this channel all batches from now on."""
        if self._is_closed:
            channel.close()
        else:
            self.channels.append(channel)

    def remove(self, channel: Channel) -> None:
        """Close a channel, unless that has been done."""
        if channel in self.channels:
            self.channels.remove(channel)
            channel.close()
            self._on_change()

    def max_delay(self) -> float:
        """Return how many seconds the most impatient receiver lets a live source hold records."""
        delay = min((channel.max_delay for channel in self.channels), default=DEFAULT_MAX_DELAY)
        return min(max(delay, DEFAULT_MAX_DELAY), LONGEST_MAX_DELAY)

    def open(self, local_header: Header | None, stamp: Callable[[Batch], Batch]) -> None:
        """Start delivering: the header, and then the backlog, which `stamp` gives that header."""
        self.opened.set()
        self._backlog.close()
        for channel in self.channels:
            channel.local_header = local_header
            channel.missed_records += self._backlog.missed_records
        if local_header is not None:
            self._deliver(Batch(header=local_header), waited=True)
        for batch in self._backlog.take_nowait():
            self._deliver(stamp(batch), waited=True)
        self._on_change()

    def send_nowait(self, batch: Batch) -> None:
        """Send at once. A channel that is full misses the batch."""
        if self.opened.is_set():
            self._deliver(batch, waited=False)
        else:
            self._backlog.offer(batch)

    async def send(self, batch: Batch) -> None:
        """Send when every channel has room. If cancelled, send nothing."""
        await self.opened.wait()
        await self.wait_for_room()
        self._deliver(batch, waited=True)

    async def wait_for_room(self) -> None:
        """Wait until no channel is crowded."""
        while crowded := [channel for channel in self.channels if channel.is_crowded()]:
            await crowded[0].wait_for_receiver()

    def close(self) -> None:
        """Send the spans that are still open, and close every channel."""
        for batch in self._pairers.finish():
            for channel in self.channels:
                if channel.spans:
                    channel.offer(batch, waited=True)
        self._is_closed = True
        for channel in list(self.channels):
            self.remove(channel)

    def _deliver(self, batch: Batch, *, waited: bool) -> None:
        # A file holds only events, so recording alone never pays for pairing.
        # Once begun it must go on, or a later subscriber would get spans made across the gap.
        if not self._is_pairing:
            self._is_pairing = any(channel.spans for channel in self.channels)
        paired = self._pairers.feed(batch) if self._is_pairing else [batch]
        for channel in self.channels:
            if channel.spans:
                for part in paired:
                    channel.offer(part, waited=waited)
            else:
                channel.offer(batch, waited=waited)
