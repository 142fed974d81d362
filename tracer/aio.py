"""`open_trace` for asyncio. The trace, with its sources and sinks, runs on a trio thread."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, Unpack, overload

from tracer import lazy, opening
from tracer.records import Record
from tracer.trace.bridge import Bridge, RemoteSubscription, RemoteTrace
from tracer.trace.nursery import A, B, C, D, E, Sink, Source
from tracer.trace.subscription import Narrowing

__all__ = ["Subscription", "Trace", "open_trace"]
lazy.list_public_names(__name__)

R = TypeVar("R", bound=Record, covariant=True)
_T = TypeVar("_T")
_WAKE_SECONDS = 0.25


class Subscription(RemoteSubscription[R]):
    """The records that `Trace.subscribe` chose. Iteration ends when the trace has.

    Use it with `async with`, and iterate with `async for`. `header` belongs to the record last
    given. Cancelling a receive loses nothing.
    """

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
            if not self._accept(await _result_of(self._request())):
                raise StopAsyncIteration


class Trace(RemoteTrace):
    """A running trace, as `tracer.aio.open_trace` gives it.

    It ends when its block is left, `stop` is called, the traced process exits, every source has
    returned, or its last sink has with no subscriber left.
    """

    # With one type variable, a type checker would take the types' common base, not their union.
    @overload
    def subscribe(self, **narrowing: Unpack[Narrowing]) -> Subscription[Record]: ...
    @overload
    def subscribe(self, a: type[A], /, **narrowing: Unpack[Narrowing]) -> Subscription[A]: ...
    @overload
    def subscribe(
        self, a: type[A], b: type[B], /, **narrowing: Unpack[Narrowing]
    ) -> Subscription[A | B]: ...
    @overload
    def subscribe(
        self, a: type[A], b: type[B], c: type[C], /, **narrowing: Unpack[Narrowing]
    ) -> Subscription[A | B | C]: ...
    @overload
    def subscribe(
        self, a: type[A], b: type[B], c: type[C], d: type[D], /, **narrowing: Unpack[Narrowing]
    ) -> Subscription[A | B | C | D]: ...
    @overload
    def subscribe(
        self,
        a: type[A],
        b: type[B],
        c: type[C],
        d: type[D],
        e: type[E],
        /,
        **narrowing: Unpack[Narrowing],
    ) -> Subscription[A | B | C | D | E]: ...
    @overload
    def subscribe(self, *kinds: type[A], **narrowing: Unpack[Narrowing]) -> Subscription[A]: ...
    def subscribe(
        self,
        *kinds: type[Record],
        pid: int | Iterable[int] | None = None,
        gpu_id: int | Iterable[int] | None = None,
        min_duration_ns: int | None = None,
    ) -> Subscription[Any]:
        """Subscribe to the records of these types, or of all. Use the result with `async with`.

        `pid` and `gpu_id` keep the records of those processes and GPUs, and `min_duration_ns` the
        spans that last at least so long. A subscription made straight after opening the trace gets
        everything from its start, and a later one what comes from then on.
        """
        chosen = self._subscribe(kinds, pid=pid, gpu_id=gpu_id, min_duration_ns=min_duration_ns)
        return Subscription(self._bridge, chosen)

    async def wait(self) -> None:
        """Wait until the trace has ended and its sinks have finished. Cancelling stops nothing."""
        await _result_of(self._wait())


@contextlib.asynccontextmanager
async def open_trace(
    *,
    sources: Iterable[Source] | None = None,
    sinks: Iterable[Sink] = (),
    command: Sequence[str | os.PathLike[str]] | None = None,
    pid: int | None = None,
    all_processes: bool = False,
    env: Mapping[str, str] | None = None,
    user: str | int | None = None,
    shutdown_timeout: float = 10.0,
) -> AsyncIterator[Trace]:
    """Trace what the GPU driver does to a job, under asyncio: `async with open_trace() as t`.

    The target is the calling process, or else one of: a `command` to launch, another `pid`, and
    `all_processes`. A command gets the variables in `env`, or ours, and root may run it as `user`.
    `sources` default to `Kfd`, which also covers a command's workers, `Host` and `Causes`.
    `sinks` are trio functions that each get every batch. On entry, all of them have started.
    They run on a thread of their own, so that your code may block without losing events.

    Leaving the block, even by cancellation, stops the sources, drains them, and gives the sinks
    `shutdown_timeout` seconds to finish. It then waits for a launched command; after an exception
    or a cancellation it ends the command instead, with SIGTERM and then SIGKILL. In a forked
    child, leaving does nothing, and the parent's trace goes on.

    A source or sink that fails leaves the others, and the command, running. Its error is raised
    on leaving: as itself, or in an ExceptionGroup if there were several.
    """
    opener = functools.partial(
        opening.open_for_another_thread,
        sources=sources,
        sinks=sinks,
        command=command,
        pid=pid,
        all_processes=all_processes,
        env=env,
        user=user,
        shutdown_timeout=shutdown_timeout,
    )
    bridge = Bridge(opener)
    bridge.thread.start()
    try:
        await _result_of(bridge.started)
        if not bridge.finished.done():
            yield Trace(bridge)
            bridge.leave(cancel=False)
        if not bridge.is_inherited:
            await _result_of(bridge.finished)
    finally:
        if not bridge.is_inherited:
            await _shut_down(bridge)


async def _shut_down(bridge: Bridge) -> None:
    """End the trace's thread. A cancellation takes effect only once that is done."""
    bridge.leave(cancel=True)
    cancelled = None
    while not bridge.finished.done():
        try:
            await _result_of(bridge.finished)
        except asyncio.CancelledError as error:
            cancelled = error
        except Exception:  # the error that is already on its way matters more
            break
    bridge.thread.join()
    if cancelled:
        raise cancelled


async def _result_of(future: concurrent.futures.Future[_T]) -> _T:
    """Wait for the trace's thread, even where it can no longer wake this loop.

    That is so once a forked child has closed its copy of the loop, with which it shares an epoll.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def wake() -> None:
        nonlocal timer
        timer = loop.call_later(_WAKE_SECONDS, wake)

    timer = loop.call_later(_WAKE_SECONDS, wake)
    try:
        return await asyncio.wrap_future(future)
    finally:
        timer.cancel()
