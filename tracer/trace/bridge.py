"""A trace on a trio thread of its own, driven from another thread through futures.

On that thread the sources keep reading however long the caller's own loop or code blocks.

A forked child gets a copy of these objects, but not the thread. There the trace counts as over:
waiting returns, subscriptions end, and stopping or leaving does nothing.
"""

import contextlib
import os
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
        self.thread = threading.Thread(target=self._run, name="tracer", daemon=True)
        self._pid = os.getpid()
        self._opener = opener
        self._lock = threading.Lock()
        self._token: trio.lowlevel.TrioToken | None = None
        self._early_calls: list[Callable[[], object]] = []
        self._nursery: trio.Nursery | None = None
        self._scope = trio.CancelScope()
        self._leaving = trio.Event()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy."""
        return self._pid != os.getpid()

    def soon(self, function: Callable[[], object]) -> bool:
        """Call it on the trio thread. Return False if that has ended."""
        if self.is_inherited:
            return False
        with self._lock:
            if self._token is None:
                self._early_calls.append(function)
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
        """Leave `open_trace`: normally, or with `cancel` as after an exception."""
        self.soon(self._scope.cancel if cancel else self._leaving.set)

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
        for function in self._early_calls:
            function()
        with self._scope:
            async with trio.open_nursery() as nursery, self._opener() as self.trace:
                self._nursery = nursery
                self.started.set_result(None)
                try:
                    await self._leaving.wait()
                finally:
                    self._nursery = None


class RemoteTrace:
    """What the traces of `tracer.aio` and `tracer.sync` have in common."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge

    @property
    def header(self) -> Header:
        """The facts about this machine, its GPUs and the target. A replayed batch has its own."""
        return self._bridge.trace.header

    @property
    def notices(self) -> tuple[Notice, ...]:
        """What the sources have said so far about what they cannot see."""
        return self._bridge.trace.notices

    @property
    def exit_status(self) -> int | None:
        """A launched command's exit status, once it has exited: 128 + N if signal N ended it."""
        return self._bridge.trace.exit_status

    @property
    def exit_signal(self) -> int | None:
        """The signal that ended a launched command, or None if none has."""
        return self._bridge.trace.exit_signal

    def stop(self, *, wait_for_sinks: bool = True) -> None:
        """Begin to end the trace, and return at once. A launched command runs on.

        Without `wait_for_sinks`, a sink that has not finished is given up, which is an OutputError.
        """
        self._bridge.soon(lambda: self._bridge.trace.stop(wait_for_sinks=wait_for_sinks))

    def send_signal(self, number: int) -> None:
        """Send a signal to a launched command, unless it has exited."""

        async def send() -> None:
            self._bridge.trace.send_signal(number)

        self._bridge.submit(send, None).result()

    def _wait(self) -> Future[None]:
        return self._bridge.submit(self._bridge.trace.wait, None)

    def _subscribe(self, kinds: tuple[type[Record], ...], **filters: Any) -> Subscription[Any]:
        async def subscribe() -> Subscription[Any] | None:
            return self._bridge.trace.subscribe(*kinds, **filters)

        subscription = self._bridge.submit(subscribe, None).result()
        if subscription is None:
            raise RuntimeError(
                "the trace has been left, or is another process's: subscribe inside its block"
            )
        return subscription


class RemoteSubscription(Generic[R]):
    """Batches cross the threads, and the records are built on the caller's."""

    def __init__(self, bridge: Bridge, subscription: Subscription[R]) -> None:
        self.header = NO_HEADER
        self._bridge = bridge
        self._subscription = subscription
        self._records: Iterator[Any] = iter(())
        # A request is kept until its batch is taken, so that an interruption loses nothing.
        self._pending: Future[Batch | None] | None = None

    @property
    def lost(self) -> int:
        """How many records were dropped because this subscriber fell behind."""
        return self._subscription.lost

    def _request(self) -> Future[Batch | None]:
        if self._pending is None or self._bridge.is_inherited:
            self._pending = self._bridge.submit(self._subscription._next_batch, None)
        return self._pending

    def _accept(self, batch: Batch | None) -> bool:
        """Take the answer to `_request`. Return False at the end."""
        self._pending = None
        if batch is None:
            return False
        self.header = batch.header
        self._records = iter(batch)
        return True

    def _close(self) -> None:
        self._bridge.soon(self._subscription._close)
