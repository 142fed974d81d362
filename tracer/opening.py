"""`open_trace`, for trio. `aio` and `sync` run this on a thread of their own."""

import contextlib
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import trio

from tracer import sources as our_sources
from tracer.trace.nursery import Sink, Source, Trace, sole_error
from tracer.trace.target import open_target

if TYPE_CHECKING:
    from tracer.trace.bridge import Bridge

# How long the first batches are kept for a subscriber that is about to come.
PATIENCE = ContextVar("PATIENCE", default=0.0)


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
    """Trace the calling process, a `command` (with `env`), another `pid`, or `all_processes`.

    The default sources are `Kfd()` and `Host()`. On entry, every source and sink has started.

    Leaving the block, even by cancellation, stops the sources, drains them, and gives the sinks
    `shutdown_timeout` seconds to finish. It then waits for a launched command; after an exception
    or a cancellation it ends the command instead, with SIGTERM and then SIGKILL.

    A source or sink that fails leaves the others, and the command, running. Its error is raised
    on leaving: as itself, or in an ExceptionGroup if there were several.
    """
    chosen: list[Source] = (
        [our_sources.Kfd(), our_sources.Host()] if sources is None else [*sources]
    )
    if not chosen:
        raise ValueError("a trace needs at least one source")
    failure = None
    async with open_target(command, pid, all_processes, env) as target:
        try:
            async with trio.open_nursery() as nursery:
                trace = Trace(nursery, target, shutdown_timeout, PATIENCE.get())
                try:
                    await trace._start(chosen, list(sinks))
                    yield trace
                except BaseException as error:
                    failure = error  # raised below, where the nursery cannot wrap it
                await trace._shut_down()
        except BaseExceptionGroup as group:
            failure = sole_error(group)
        if failure:
            raise failure
        if command is not None:
            await target.wait()
    if trace._errors:
        raise sole_error(BaseExceptionGroup("several sources or sinks failed", trace._errors))


def on_thread(**arguments: Any) -> "Bridge":
    """`open_trace`, ready to start on a thread of its own."""
    from tracer.trace.bridge import Bridge

    def opener() -> contextlib.AbstractAsyncContextManager[Trace]:
        PATIENCE.set(0.25)
        return open_trace(**arguments)

    return Bridge(opener)
