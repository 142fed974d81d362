"""The spool, and the task that empties it into a broker.

One message is on its way at a time. So a trace's messages are stored in order whatever fails, and
the only one that can be sent twice is known by its id.

When the spool is full, new records are given up and counted in a ledger. As soon as there is room,
the ledger's `Lost` records go first, in the place of what is missing.
"""

from collections import deque
from typing import NamedTuple

import trio

from tracer.fleet.broker import Broker
from tracer.fleet.connection import open_connection, pause
from tracer.fleet.failures import BrokerError
from tracer.fleet.loop import Loop
from tracer.fleet.messages import RECORDS_BYTES, Message, Packer
from tracer.records import Lost
from tracer.records.batch import Batch
from tracer.records.loss import Ledger
from tracer.records.roles import URGENT
from tracer.text import format_duration, plural, printable
from tracer.trace.feed import LOGGER

CONTEXT_SECONDS = 30.0
# With a full spool we wait for a broker that is merely slow, so that a file's replay loses nothing.
# A live source never waits for us: its channel drops, and says what.
PATIENCE_SECONDS = 5.0
RESERVE_BYTES = 1 << 20  # beyond the spool, for urgent records
_OVERHEAD_BYTES = 256  # what Python spends on a message, beside its data


class _Spooled(NamedTuple):
    message: Message
    records: int


class Publisher:
    """Run `keep_sending` and `keep_telling` as tasks, `add` each batch, and then `drain`.

    `failure` is why the broker cannot be used just now.
    """

    def __init__(self, broker: Broker, spool_bytes: int) -> None:
        self.failure: BrokerError | None = None
        self._broker = broker
        self._limit = spool_bytes
        self._packer = Packer(broker.stream)
        self._packing = trio.Lock()
        self._ledger = Ledger("spool")
        self._spool: deque[_Spooled] = deque()
        self._size_bytes = 0
        self._refused = 0  # records in messages that were too large for the broker
        self._changed = trio.lowlevel.ParkingLot()
        self._progress = trio.current_time()  # when the broker last took something

    @property
    def given_up(self) -> int:
        """The records that will never be sent."""
        return self._ledger.given_up + self._refused

    @property
    def unconfirmed(self) -> int | None:
        """The records in the spool, or None if it is empty."""
        return sum(spooled.records for spooled in self._spool) if self._spool else None

    async def add(self, batch: Batch) -> None:
        """Spool a batch, or as much of it as there is room for."""
        async with self._packing:
            for piece in batch.pieces_within(RECORDS_BYTES):
                await self._wait_for_room()
                if not self._is_full():
                    await self._pack(*self._ledger.take(), piece)
                    continue
                urgent = piece.only(URGENT).with_origin(piece.header)
                if urgent and self._size_bytes < self._limit + RESERVE_BYTES:
                    await self._pack(urgent)
                    piece = piece.without(URGENT)
                self._ledger.add(piece)
                self._packer.note(piece)

    async def drain(self, linger: float) -> None:
        """Wait for the spool to empty, unless the broker refuses us or is silent for `linger`."""
        async with self._packing:
            await self._pack(*self._ledger.take())
            self._progress = trio.current_time()
            while self._spool and not (self.failure and self.failure.lasting):
                if not await self._wait(linger):
                    return

    async def keep_telling(self) -> None:
        """Send the context now and then, and word of a gap once there is room for it."""
        due = trio.current_time() + CONTEXT_SECONDS
        while True:
            await trio.sleep(min(1.0, CONTEXT_SECONDS))
            async with self._packing:
                if self._is_full() or self.failure:
                    continue
                await self._pack(*self._ledger.take())
                if trio.current_time() >= due:
                    due = trio.current_time() + CONTEXT_SECONDS
                    for message in await trio.to_thread.run_sync(self._packer.contexts):
                        self._append(message, 0)

    async def keep_sending(self, loop: Loop) -> None:
        """Send the spool's messages, connecting again after each failure, until cancelled."""
        failures = 0
        failing_since = 0.0
        while True:
            try:
                async with open_connection(loop, self._broker) as connection:
                    while True:
                        while not self._spool:
                            await self._changed.park()
                        self._sent(stored=await connection.publish(self._spool[0].message))
                        if self.failure:
                            self._recovered(trio.current_time() - failing_since)
                        failures = 0
            except BrokerError as error:
                if not failures:
                    failing_since = trio.current_time()
                if failures or error.lasting:  # once is only a connection that went stale
                    self._failed(error)
                await pause(failures)
                failures += 1

    def _failed(self, error: BrokerError) -> None:
        if not self.failure or (error.lasting and error.cause != self.failure.cause):
            LOGGER.warning("%s", printable(f"cannot publish to {self._broker}: {error}"))
        self.failure = error
        self._changed.unpark_all()

    def _recovered(self, seconds: float) -> None:
        self.failure = None
        LOGGER.warning(
            "publishing to %s resumed after %s, with %s given up so far",
            self._broker,
            format_duration(seconds * 1e9),
            plural(self.given_up, "record"),
        )

    def _sent(self, *, stored: bool) -> None:
        message, count = self._spool.popleft()
        if not stored:  # a reader counts these from the frames' positions
            if count and not self._refused:
                LOGGER.warning(
                    "%s takes no message of %s, so records are given up: raise its max_payload "
                    "and the stream's max_msg_size to 1 MiB",
                    self._broker,
                    plural(len(message.data), "byte"),
                )
            self._refused += count
        self._size_bytes -= len(message.data) + _OVERHEAD_BYTES
        self._progress = trio.current_time()
        self._changed.unpark_all()

    def _is_full(self) -> bool:
        return self._size_bytes >= self._limit

    async def _wait_for_room(self) -> None:
        while self._is_full() and not self.failure:
            if not await self._wait(PATIENCE_SECONDS):
                return

    async def _wait(self, seconds: float) -> bool:
        """Wait for any change. Return False if the broker has taken nothing for `seconds`."""
        with trio.move_on_at(self._progress + seconds):
            await self._changed.park()
        return trio.current_time() < self._progress + seconds

    async def _pack(self, *batches: Batch) -> None:
        for batch in batches:
            message = await trio.to_thread.run_sync(self._packer.pack, batch)
            self._append(message, len(batch) - batch.count(Lost))

    def _append(self, message: Message, count: int) -> None:
        if not self._spool:
            self._progress = trio.current_time()
        self._spool.append(_Spooled(message, count))
        self._size_bytes += len(message.data) + _OVERHEAD_BYTES
        self._changed.unpark_all()
