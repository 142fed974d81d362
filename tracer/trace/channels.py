"""The bounded channel to each sink or subscriber, and the fan-out that pairs on the way."""

import math
from collections.abc import Callable
from typing import Self

import attrs
import trio

from tracer.kfd.pairing import Pairers
from tracer.records import Lost
from tracer.records.batch import Batch
from tracer.records.header import Header

# What one channel holds before a live source's batches are dropped for that receiver alone.
MAX_BATCHES = 4096
MAX_RECORDS = 250_000
# A source that can wait does so much sooner, which keeps a replay's memory small.
WAIT_AT_RECORDS = 30_000
WAIT_AT_BATCHES = 64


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


class Batches:
    """What a sink iterates over: `async for batch in batches`. It ends when the trace has.

    A sink that falls behind a live source misses batches, and gets a `Lost` record with their
    count in their place. Cancelling a receive loses nothing.
    """

    def __init__(
        self, *, spans: bool = True, select: Callable[[Batch], Batch] | None = None
    ) -> None:
        # Unbounded for trio, because the bound that matters counts records.
        self._send, self._receive = trio.open_memory_channel[Batch](math.inf)
        self._spans = spans
        self._select = select
        self._held_batches = self._held_records = self._missed_records = 0
        self._missed: dict[tuple[Header, str, bool], Lost] = {}
        self._room = trio.lowlevel.ParkingLot()
        self._closed = False
        self._is_live = False  # some source cannot wait for us
        self._local: Header | None = None  # that of this machine's own sources

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        try:
            return self._taken(await self._receive.receive())
        except trio.EndOfChannel:
            raise StopAsyncIteration from None

    def take_nowait(self) -> list[Batch]:
        """Every batch that is waiting, for a sink that works in bulk."""
        return [self._taken(self._receive.receive_nowait()) for _ in range(self._held_batches)]

    def statistics(self) -> BatchesStatistics:
        """Return how far behind this sink is, and how many records it has missed."""
        return BatchesStatistics(
            waiting_batches=self._held_batches,
            waiting_records=self._held_records,
            missed_records=self._missed_records,
            is_live=self._is_live,
            local_header=self._local,
        )

    def _taken(self, batch: Batch) -> Batch:
        self._held_batches -= 1
        self._held_records -= len(batch)
        if not self._held_batches:
            self._report_missed()
        self._room.unpark_all()
        return batch

    def _put(self, batch: Batch) -> None:
        self._held_batches += 1
        self._held_records += len(batch)
        self._send.send_nowait(batch)

    def _offer(self, batch: Batch, *, waited: bool = False) -> None:
        self._is_live |= not waited
        if self._select and batch:
            batch = self._select(batch)
            if not batch and not batch.end:
                return
        full = self._held_batches >= MAX_BATCHES or self._held_records + len(batch) > MAX_RECORDS
        if full and self._held_batches and not waited and not batch.end:
            self._miss(batch)
        else:
            self._report_missed()
            self._put(batch)

    def _miss(self, batch: Batch) -> None:
        self._missed_records += len(batch)
        if others := batch.without([Lost]):
            time_ns, kinds = next(iter(next(others.pieces(1)))).time_ns, others.tables
            lost = Lost(
                time_ns=time_ns,
                where="sink",
                count=len(others),
                kinds=tuple(sorted(k.kind for k in kinds)),
            )
            self._note(batch.header, lost)
        for lost in batch.records(Lost):  # the gaps that these marked must stay marked
            self._note(batch.header, lost)

    def _note(self, header: Header, lost: Lost) -> None:
        """Add to the one record that will stand for all the loss of its sort."""
        key = header, lost.where, lost.count is None
        if old := self._missed.get(key):
            lost = attrs.evolve(
                old,
                count=None if old.count is None else old.count + (lost.count or 0),
                gpu_id=old.gpu_id if old.gpu_id == lost.gpu_id else None,
                kinds=old.kinds and lost.kinds and tuple(sorted({*old.kinds, *lost.kinds})),
            )
        self._missed[key] = lost

    def _report_missed(self) -> None:
        for (header, *_), lost in self._missed.items():
            self._put(Batch([lost], header=header))
        self._missed.clear()

    def _is_crowded(self) -> bool:
        return not self._closed and (
            self._held_records >= WAIT_AT_RECORDS or self._held_batches >= WAIT_AT_BATCHES
        )

    def _close(self) -> None:
        self._report_missed()
        self._closed = True
        self._send.close()
        self._room.unpark_all()


class Hub:
    """Sends each batch to every channel. Until `open`, it keeps them for those yet to come."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change  # called when it opens, and when a channel has left
        self._is_pairing = False
        self.channels: list[Batches] = []
        self.opened = trio.Event()
        self._backlog = Batches(spans=False)
        self._pairers = Pairers()
        self._closed = False

    def add(self, channel: Batches) -> Batches:
        if self._closed:
            channel._close()
        else:
            self.channels.append(channel)
        return channel

    def remove(self, channel: Batches) -> None:
        if channel in self.channels:
            self.channels.remove(channel)
            channel._close()
            self._on_change()

    def open(self, first: Batch | None, stamp: Callable[[Batch], Batch]) -> None:
        """Start delivering: `first`, then what was kept, which only now can have its header."""
        self.opened.set()
        self._backlog._close()
        for channel in self.channels:
            channel._local = None if first is None else first.header
            channel._missed_records += self._backlog._missed_records
        for batch in [*([] if first is None else [first]), *self._backlog.take_nowait()]:
            self._deliver(stamp(batch), waited=True)
        self._on_change()

    def send_nowait(self, batch: Batch) -> None:
        if self.opened.is_set():
            self._deliver(batch, waited=False)
        else:
            self._backlog._offer(batch)

    async def send(self, batch: Batch) -> None:
        await self.opened.wait()
        await self.wait_for_room()
        self._deliver(batch, waited=True)

    async def wait_for_room(self) -> None:
        while crowded := [channel for channel in self.channels if channel._is_crowded()]:
            await crowded[0]._room.park()

    def _deliver(self, batch: Batch, *, waited: bool) -> None:
        # A file holds only events, so recording alone never pays for pairing.
        # Once begun it must go on, or a later subscriber would get spans made across the gap.
        self._is_pairing = self._is_pairing or any(channel._spans for channel in self.channels)
        paired = self._pairers.feed(batch) if self._is_pairing else [batch]
        for channel in self.channels:
            for part in paired if channel._spans else [batch]:
                channel._offer(part, waited=waited)

    def close(self) -> None:
        for batch in self._pairers.finish():
            for channel in self.channels:
                if channel._spans:
                    channel._offer(batch, waited=True)
        self._closed = True
        for channel in list(self.channels):
            self.remove(channel)
