"""`open_trace` for asyncio. The trace, with its sources and sinks, runs on a trio thread."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Self, TypeVar

from tracer import opening
from tracer.records import Record
from tracer.trace.bridge import RemoteSubscription, RemoteTrace
from tracer.trace.nursery import Sink, Source

__all__ = ["Subscription", "Trace", "open_trace"]

R = TypeVar("R", bound=Record, covariant=True)
K = TypeVar("K", bound=Record)


class Subscription(RemoteSubscription[R]):
    """As `tracer.Subscription`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> R:
        while (record := next(self._records, None)) is None:
            if not self._accept(await asyncio.wrap_future(self._request())):
                raise StopAsyncIteration
        return record  # type: ignore[no-any-return]


class Trace(RemoteTrace):
    """As `tracer.Trace`."""

    def subscribe(
        self,
        *kinds: type[K],
        pid: int | Iterable[int] | None = None,
        gpu_id: int | Iterable[int] | None = None,
        min_duration_ns: int | None = None,
    ) -> Subscription[K]:
        chosen = self._subscribe(kinds, pid=pid, gpu_id=gpu_id, min_duration_ns=min_duration_ns)
        return Subscription(self._bridge, chosen)

    async def wait(self) -> None:
        await asyncio.wrap_future(self._wait())


@contextlib.asynccontextmanager
async def open_trace(
    *,
    sources: Iterable[Source] | None = None,
    sinks: Iterable[Sink] = (),
    command: Sequence[str | os.PathLike[str]] | None = None,
    pid: int | None = None,
    all_processes: bool = False,
    env: Mapping[str, str] | None = None,
    shutdown_timeout: float = 10.0,
) -> AsyncIterator[Trace]:
    """As `tracer.open_trace`. A cancellation takes effect once the trace has shut down."""
    bridge = opening.on_thread(
        sources=sources,
        sinks=sinks,
        command=command,
        pid=pid,
        all_processes=all_processes,
        env=env,
        shutdown_timeout=shutdown_timeout,
    )
    bridge.thread.start()
    try:
        await asyncio.wrap_future(bridge.started)
        if not bridge.finished.done():
            yield Trace(bridge)
            bridge.leave(cancel=False)
        await asyncio.wrap_future(bridge.finished)
    finally:
        bridge.leave(cancel=True)
        cancelled = None
        while not bridge.finished.done():
            try:
                await asyncio.wrap_future(bridge.finished)
            except asyncio.CancelledError as error:
                cancelled = error
            except Exception:  # the error that is already on its way matters more
                break
        bridge.thread.join()
        if cancelled:
            raise cancelled
