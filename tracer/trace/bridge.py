"""A trace on a trio thread of its own, driven from another thread through futures.

On that thread the sources keep reading however long the caller's own loop or code blocks.
"""

import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

import trio

from tracer.records import Notice, Record
from tracer.records.batch import Batch
from tracer.records.header import NO_HEADER, Header
from tracer.trace.nursery import Trace, sole_error
from tracer.trace.subscription import Subscription

T = TypeVar("T")
R = TypeVar("R", bound=Record, covariant=True)

Opener = Callable[[], AbstractAsyncContextManager[Trace]]


def _promise() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()  # so that no waiter can cancel it
    return future


class Bridge:
    """`started` is done when the trace runs or has failed to; `finished`, when all is closed."""

    def __init__(self, opener: Opener) -> None:
        self.started: Future[None] = _promise()
        self.finished: Future[None] = _promise()
        self.trace: Trace
        self._opener = opener
        self._lock = threading.Lock()
        self._token: trio.lowlevel.TrioToken | None = None
        self._early: list[Callable[[], object]] = []
        self._nursery: trio.Nursery | None = None
        self._scope, self._leaving = trio.CancelScope(), trio.Event()
        self.thread = threading.Thread(target=self._run, name="tracer", daemon=True)

    def _run(self) -> None:
        try:
            trio.run(self._main)
        except BaseException as error:
            self.finished.set_exception(sole_error(error))
        else:
            self.finished.set_result(None)
        if not self.started.done():
            self.started.set_result(None)

    async def _main(self) -> None:
        with self._lock:
            self._token = trio.lowlevel.current_trio_token()
        for function in self._early:
            function()
        with self._scope:
            async with trio.open_nursery() as nursery, self._opener() as self.trace:
                self._nursery = nursery
                self.started.set_result(None)
                try:
                    await self._leaving.wait()
                finally:
                    self._nursery = None

    def soon(self, function: Callable[[], object]) -> bool:
        """Call it on the trio thread. Returns False if that has ended."""
        with self._lock:
            if self._token is None:
                self._early.append(function)
                return True
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function)
            return True
        return False

    def submit(self, function: Callable[[], Awaitable[T]], otherwise: T) -> Future[T]:
        """Run it in the trace. Once the trace has been left, the result is `otherwise`."""
        future: Future[T] = _promise()

        async def run() -> None:
            try:
                future.set_result(await function())
            except Exception as error:
                future.set_exception(error)
            finally:
                if not future.done():
                    future.set_result(otherwise)

        def start() -> None:
            if self._nursery:
                self._nursery.start_soon(run)
            else:
                future.set_result(otherwise)

        if not self.soon(start):
            future.set_result(otherwise)
        return future

    def leave(self, *, cancel: bool) -> None:
        """As leaving `open_trace`: normally, or with `cancel` as after an exception."""
        self.soon(self._scope.cancel if cancel else self._leaving.set)


class RemoteTrace:
    """What the two faces' traces have in common. See `tracer.Trace`."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge

    @property
    def header(self) -> Header:
        return self._bridge.trace.header

    @property
    def notices(self) -> tuple[Notice, ...]:
        return self._bridge.trace.notices

    @property
    def exit_status(self) -> int | None:
        return self._bridge.trace.exit_status

    def stop(self) -> None:
        self._bridge.soon(self._bridge.trace.stop)

    def _wait(self) -> Future[None]:
        return self._bridge.submit(self._bridge.trace.wait, None)

    def _subscribe(self, kinds: tuple[type[Record], ...], **filters: Any) -> Subscription[Any]:
        async def subscribe() -> Subscription[Any] | None:
            return self._bridge.trace.subscribe(*kinds, **filters)

        if (subscription := self._bridge.submit(subscribe, None).result()) is None:
            raise RuntimeError("the trace has been left: subscribe inside its block")
        return subscription


class RemoteSubscription(Generic[R]):
    """Batches cross the threads, and the records are built on the caller's."""

    def __init__(self, bridge: Bridge, subscription: Subscription[R]) -> None:
        self.header = NO_HEADER
        self._bridge, self._subscription = bridge, subscription
        self._records: Iterator[Any] = iter(())
        self._next: Future[Batch | None] | None = (
            None  # kept, so that an interruption loses nothing
        )

    @property
    def lost(self) -> int:
        return self._subscription.lost

    async def _fetch(self) -> Batch | None:
        with contextlib.suppress(StopAsyncIteration):
            return await self._subscription._next_batch()
        return None

    def _request(self) -> Future[Batch | None]:
        self._next = self._next or self._bridge.submit(self._fetch, None)
        return self._next

    def _accept(self, batch: Batch | None) -> bool:
        self._next = None
        if batch is not None:
            self.header, self._records = batch.header, iter(batch)
        return batch is not None

    def _close(self) -> None:
        self._bridge.soon(self._subscription._close)
