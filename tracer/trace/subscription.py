"""Records one at a time, for `async for`."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Self, TypedDict, TypeVar

import trio

from tracer.records import Lost, Record
from tracer.records.batch import Batch
from tracer.records.filters import Filter
from tracer.records.header import NO_HEADER
from tracer.records.schema import fields
from tracer.text import plural
from tracer.trace.channels import Channel, Hub
from tracer.trace.feed import LOGGER

R = TypeVar("R", bound=Record, covariant=True)

# The sources get a turn after this many records, however large the batch.
RECORDS_PER_TURN = 64


class Narrowing(TypedDict, total=False):
    """The keyword arguments of `subscribe`, for its overloads."""

    pid: int | Iterable[int] | None
    gpu_id: int | Iterable[int] | None
    min_duration_ns: int | None


def make_filter(
    kinds: tuple[type[Record], ...],
    *,
    pid: int | Iterable[int] | None,
    gpu_id: int | Iterable[int] | None,
    min_duration_ns: int | None,
) -> Filter:
    """Build the filter for the arguments of `subscribe`."""
    for kind in kinds:
        fields(kind)  # this raises TypeError for what is no type of record
    return Filter(
        kinds=kinds, pids=_as_set(pid), gpu_ids=_as_set(gpu_id), min_duration_ns=min_duration_ns
    )


def _as_set(value: int | Iterable[int] | None) -> frozenset[int]:
    if isinstance(value, int):
        return frozenset([value])
    return frozenset(value or ())


def _remove_soon(pid: int, token: trio.lowlevel.TrioToken, hub: Hub, channel: Channel) -> None:
    if pid == os.getpid():  # a forked child has no event loop to call on
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(hub.remove, channel)


class Subscription(Generic[R]):
    """The records that `Trace.subscribe` chose. Iteration ends when the trace has.

    Use it with `async with`, and iterate with `async for`. `header` belongs to the record last
    given. Cancelling a receive loses nothing.
    """

    def __init__(self, hub: Hub, chosen: Filter, on_wait: Callable[[], None]) -> None:
        self.header = NO_HEADER
        self._pid = os.getpid()
        self._hub = hub
        self._kinds = chosen.kinds
        self._on_wait = on_wait
        self._channel = Channel(select=chosen)
        self._pieces: Iterator[Batch] = iter(())
        self._records: Iterator[Any] = iter(())
        hub.add(self._channel)
        # One that is dropped unclosed would fill up, and hold back a source that waits for room.
        token = trio.lowlevel.current_trio_token()
        weakref.finalize(self, _remove_soon, self._pid, token, hub, self._channel)

    @property
    def lost(self) -> int:
        """How many records were dropped because this subscriber fell behind.

        It also gets a `Lost` record for them if it asked for that type, or for every type.
        """
        return self._channel.missed_records

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> R:
        while True:
            record: R | None = next(self._records, None)
            if record is not None:
                return record
            await trio.lowlevel.checkpoint()
            piece = next(self._pieces, None)
            if piece is not None:
                self._records = iter(piece)
                continue
            batch = await self._next_batch()
            if batch is None:
                raise StopAsyncIteration
            self.header = batch.header
            self._pieces = batch.pieces(RECORDS_PER_TURN)

    async def _next_batch(self) -> Batch | None:
        self._on_wait()
        batch = await self._channel.receive()
        if batch is None or not self._kinds:
            return batch
        return batch.only(self._kinds)

    def _close(self) -> None:
        if self._pid != os.getpid():
            return
        self._hub.remove(self._channel)
        if self.lost and self._kinds and Lost not in self._kinds:
            LOGGER.warning(
                "a subscriber fell behind and missed %s: do less in its loop, or record to a file",
                plural(self.lost, "record"),
            )
