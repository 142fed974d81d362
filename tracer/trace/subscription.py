"""Records one at a time, for `async for`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar

import trio

from tracer.records import Lost, Record
from tracer.records.batch import Batch
from tracer.records.filters import Filter
from tracer.records.header import NO_HEADER
from tracer.text import plural
from tracer.trace.channels import Batches, Hub
from tracer.trace.feed import LOGGER

R = TypeVar("R", bound=Record, covariant=True)

# The sources get a turn after this many records, however large the batch.
RECORDS_PER_TURN = 64


def _remove_soon(token: trio.lowlevel.TrioToken, hub: Hub, channel: Batches) -> None:
    with contextlib.suppress(trio.RunFinishedError):
        token.run_sync_soon(hub.remove, channel)


class Subscription(Generic[R]):
    """The records that `Trace.subscribe` chose. Iteration ends when the trace has.

    `lost` counts those that were dropped because this subscriber fell behind. It also gets a
    `Lost` record for them if it asked for that type, or for every type. `header` belongs to the
    record last given. Cancelling a receive loses nothing.
    """

    def __init__(self, hub: Hub, chosen: Filter, on_wait: Callable[[], None]) -> None:
        self.header = NO_HEADER
        self._hub = hub
        self._kinds = chosen.kinds
        self._on_wait = on_wait
        self._channel = hub.add(Batches(select=chosen))
        self._pieces: Iterator[Batch] = iter(())
        self._records: Iterator[Any] = iter(())
        # One that is dropped unclosed would fill up, and hold back a source that waits for room.
        weakref.finalize(self, _remove_soon, trio.lowlevel.current_trio_token(), hub, self._channel)

    @property
    def lost(self) -> int:
        return self._channel._missed_records

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> R:
        while (record := next(self._records, None)) is None:
            await trio.lowlevel.checkpoint()
            if (piece := next(self._pieces, None)) is None:
                batch = await self._next_batch()
                self.header, self._pieces = batch.header, batch.pieces(RECORDS_PER_TURN)
            else:
                self._records = iter(piece)
        return record  # type: ignore[no-any-return]

    async def _next_batch(self) -> Batch:
        self._on_wait()
        batch = await anext(self._channel)
        return batch.only(self._kinds) if self._kinds else batch

    def _close(self) -> None:
        self._hub.remove(self._channel)
        if self.lost and self._kinds and Lost not in self._kinds:
            LOGGER.warning(
                "a subscriber fell behind and missed %s: do less in its loop, or record to a file",
                plural(self.lost, "record"),
            )
