"""A file that is used from worker threads, any of which may hang and be left behind."""

import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, Protocol, Self, TypeVar

import trio

CLOSE_TIMEOUT = 1.0
_PATIENT_CLOSE_TIMEOUT = 60.0
# Real time, for which a test's virtual clock is kept from jumping over one call.
_HOLD_CLOCK_SECONDS = 10.0
_SPIN_SECONDS = 0.0002


class _Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=_Closable)
T = TypeVar("T")


def has_jumping_clock() -> bool:
    """Say whether the clock jumps to the next deadline whenever every task waits, as in a test."""
    return getattr(trio.lowlevel.current_clock(), "autojump_threshold", math.inf) != math.inf


async def _on_thread(function: Callable[[], T]) -> T:
    """Run a function on a worker thread, which a cancellation leaves behind."""
    if not has_jumping_clock():
        return await trio.to_thread.run_sync(function, abandon_on_cancel=True)
    done = trio.Event()
    trio.lowlevel.spawn_system_task(_keep_busy, done)
    try:
        return await trio.to_thread.run_sync(function, abandon_on_cancel=True)
    finally:
        done.set()


async def _keep_busy(done: trio.Event) -> None:
    deadline = time.monotonic() + _HOLD_CLOCK_SECONDS
    while not done.is_set() and time.monotonic() < deadline:
        time.sleep(_SPIN_SECONDS)
        await trio.lowlevel.checkpoint()


class Blocking(Generic[C]):
    """Cancelling a call returns at once. The file is closed only after its last call has ended."""

    def __init__(self, opener: Callable[[], C]) -> None:
        self._opener = opener
        self._lock = threading.Lock()
        self._file: C | None = None
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._closed = True
        # With no call hanging, closing may take as long as a network file system needs.
        with trio.move_on_after(CLOSE_TIMEOUT if kind else _PATIENT_CLOSE_TIMEOUT, shield=True):
            await _on_thread(self._close)

    async def call(self, function: Callable[[C], T]) -> T:
        """Call `function` with the file, which is opened first if need be."""
        result: T = await _on_thread(functools.partial(self.call_here, function))
        return result

    def call_here(self, function: Callable[[C], Any]) -> Any:
        """Call `function` with the file on this thread, which must not be the event loop's.

        The file is opened first if need be. Once it has been closed, nothing is called.
        """
        with self._lock:
            if self._closed:
                return None
            if self._file is None:
                self._file = self._opener()
            return function(self._file)

    def _close(self) -> None:
        with self._lock:
            if self._file is not None:
                self._file.close()
