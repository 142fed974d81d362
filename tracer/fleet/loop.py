"""An asyncio loop on a thread of its own, for trio to run nats-py on.

A loop serves one connection at a time. It makes that connection's socket, so it can also drop it
at once, which nats-py offers no way to do: its `close` waits to send what is buffered, and a
stalled broker never takes that.
"""

import asyncio
import contextlib
import errno
import selectors
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import trio

from tracer.files import forks

T = TypeVar("T")

CLOSE_TIMEOUT = 3.0
_CANCEL_ROUNDS = 20
_CANCEL_ROUND_SECONDS = 0.05


class _EventLoop(asyncio.SelectorEventLoop):
    """Remembers the connections that are made on it, and keeps them from forked children."""

    def __init__(self) -> None:
        super().__init__(forks.private(selectors.EpollSelector()))
        self.transports: list[asyncio.Transport] = []

    async def sock_connect(self, sock: socket.socket, address: Any) -> None:
        await super().sock_connect(forks.private(sock), address)

    async def create_connection(self, *arguments: Any, **options: Any) -> Any:
        transport, protocol = await super().create_connection(*arguments, **options)
        self.transports.append(transport)
        return transport, protocol


class Loop:
    """The loop and its thread. Get one from `open_loop`."""

    def __init__(self) -> None:
        self._loop = _EventLoop()
        # nats-py's own tasks die noisily with their connection. Ours report through `call`.
        self._loop.set_exception_handler(lambda loop, context: None)
        self._token = trio.lowlevel.current_trio_token()
        self._stopped = trio.Event()
        self._thread = threading.Thread(target=self._run, name="kfd-tracer nats", daemon=True)

    async def call(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Run an asyncio function there. Cancelling this cancels it, and does not wait for it."""

        async def run() -> T:
            return await function(*arguments)

        await trio.lowlevel.checkpoint_if_cancelled()
        done = trio.Event()
        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        future.add_done_callback(lambda _: self._set(done))
        try:
            await done.wait()
        finally:
            future.cancel()
        if future.cancelled():  # nats-py does that to whoever waits when it closes
            raise ConnectionResetError("the connection closed")
        return future.result()

    async def drop_connection(self, close_client: Callable[[], Awaitable[None]]) -> None:
        """Close the socket without sending what is buffered, and end every task that used it."""

        async def drop() -> None:
            while self._loop.transports:
                self._loop.transports.pop().abort()
            with contextlib.suppress(Exception):  # it may find that its socket has gone
                await asyncio.wait_for(close_client(), 1)
            await _cancel_other_tasks()

        await self.call(drop)

    def start(self) -> None:
        """Start the thread, or raise OSError."""
        try:
            self._thread.start()
        except RuntimeError as error:
            self._loop.close()
            raise BlockingIOError(errno.EAGAIN, "cannot start a thread") from error

    async def stop(self) -> None:
        """End the loop's tasks and its thread. This waits a few seconds even if cancelled."""
        self._loop.call_soon_threadsafe(self._loop.stop)
        with trio.move_on_after(CLOSE_TIMEOUT, shield=True):
            await self._stopped.wait()
            self._thread.join()  # which has nothing left to do

    def _set(self, event: trio.Event) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(event.set)

    def _run(self) -> None:
        try:
            self._loop.run_forever()
            self._loop.run_until_complete(_cancel_other_tasks())
        finally:
            self._loop.close()
            self._set(self._stopped)


async def _cancel_other_tasks() -> None:
    # More than once, because nats-py swallows a cancellation here and there.
    for _ in range(_CANCEL_ROUNDS):
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=_CANCEL_ROUND_SECONDS)
        await asyncio.sleep(0)  # a transport closes its socket on the next turn


@contextlib.asynccontextmanager
async def open_loop() -> AsyncIterator[Loop]:
    """Start a loop. Leaving, even by cancellation, ends its tasks and its thread."""
    loop = Loop()
    loop.start()
    try:
        yield loop
    finally:
        await loop.stop()
