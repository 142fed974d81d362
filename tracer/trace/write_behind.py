"""Writing to a `Blocking` file without waiting for each write to end.

Waking the event loop after a small write costs more than the write does. So the worker thread wakes
it only if the next write is waiting, or if this one has failed.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from typing import Generic

import trio

from tracer.trace.blocking import Blocking, C, has_jumping_clock


class Writer(Generic[C]):
    """Runs one call at a time. If one fails while nobody waits, it cancels `scope`."""

    def __init__(self, file: Blocking[C], scope: trio.CancelScope) -> None:
        self._file = file
        self._scope = scope
        self._token = trio.lowlevel.current_trio_token()
        self._is_running = False
        self._ended: trio.Event | None = None  # while somebody waits
        self._failure: BaseException | None = None

    async def start(self, function: Callable[[C], None]) -> None:
        """Wait for the previous call, and then begin to call `function` with the file."""
        if has_jumping_clock():  # which would jump over a call that no task waits for
            await self._file.call(function)
            return
        await self.wait()
        self._is_running = True
        trio.lowlevel.start_thread_soon(functools.partial(self._run, function), self._report_end)

    async def wait(self) -> None:
        """Wait until no call runs. Raise what the last one raised."""
        # The event is set up before each look, so that an end cannot slip in between the two.
        self._ended = trio.Event()
        while self._is_running:
            await self._ended.wait()
            self._ended = trio.Event()
        self._ended = None
        if self._failure is not None:
            raise self._failure

    def _run(self, function: Callable[[C], None]) -> None:
        try:
            self._file.call_here(function)
        except BaseException as failure:
            self._failure = failure

    def _report_end(self, _: object) -> None:
        """Like `_run`, this is called on the worker thread."""
        self._is_running = False
        ended = self._ended
        with contextlib.suppress(trio.RunFinishedError):  # the call was left behind long ago
            if ended is not None:
                self._token.run_sync_soon(ended.set)
            elif self._failure is not None:
                self._token.run_sync_soon(self._scope.cancel)


@contextlib.asynccontextmanager
async def write_behind(file: Blocking[C]) -> AsyncIterator[Writer[C]]:
    """The block ends after its last call has. A failed call ends it at once, with that error."""
    with trio.CancelScope() as scope:
        writer = Writer(file, scope)
        yield writer
    await writer.wait()
