"""A file that is used from worker threads, any of which may hang and be left behind."""

import threading
from collections.abc import Callable
from typing import Any, Generic, Protocol, Self, TypeVar

import trio

CLOSE_TIMEOUT = 1.0


class _Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=_Closable)
T = TypeVar("T")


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
        with trio.move_on_after(CLOSE_TIMEOUT if kind else 60, shield=True):
            await trio.to_thread.run_sync(self._close, abandon_on_cancel=True)

    async def call(self, function: Callable[[C], T]) -> T:
        """Call `function` with the file, which is opened first if need be."""

        def locked() -> Any:
            with self._lock:
                if self._closed:
                    return None
                if self._file is None:
                    self._file = self._opener()
                return function(self._file)

        result: T = await trio.to_thread.run_sync(locked, abandon_on_cancel=True)
        return result

    def _close(self) -> None:
        with self._lock:
            if self._file is not None:
                self._file.close()
