"""An asyncio loop on a thread of its own, for trio to run nats-py on."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import trio

T = TypeVar("T")

CLOSE_TIMEOUT = 3.0


class Loop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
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

    def _set(self, event: trio.Event) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(event.set)

    def _run(self) -> None:
        try:
            self._loop.run_forever()
            self._loop.run_until_complete(_cancel_the_rest())
        finally:
            self._loop.close()
            self._set(self._stopped)


async def _cancel_the_rest() -> None:
    # More than once, because nats-py swallows a cancellation here and there.
    for _ in range(20):
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=0.05)
        await asyncio.sleep(0)  # a transport closes its socket on the next turn


@contextlib.asynccontextmanager
async def open_loop() -> AsyncIterator[Loop]:
    """Leaving, even by cancellation, ends the loop's tasks and its thread."""
    loop = Loop()
    try:
        loop._thread.start()
    except RuntimeError as error:
        loop._loop.close()
        raise BlockingIOError(11, "cannot start a thread") from error
    try:
        yield loop
    finally:
        loop._loop.call_soon_threadsafe(loop._loop.stop)
        with trio.move_on_after(CLOSE_TIMEOUT, shield=True):
            await loop._stopped.wait()
            loop._thread.join()  # which has nothing left to do
