"""`open_trace`, for trio. `aio` and `sync` run this on a thread of their own."""

import contextlib
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import trio

from tracer import sources as our_sources
from tracer.errors import CommandError, UnavailableError, from_os_error
from tracer.files import forks
from tracer.host import procfs
from tracer.host.users import user_to_become
from tracer.sources.marks import read_marks
from tracer.trace import forked
from tracer.trace.command import Command
from tracer.trace.nursery import Sink, Source, Trace, only_relay, sole_error
from tracer.trace.target import Target

# How many seconds the first batches are kept for a subscriber that is about to come.
_PATIENCE = ContextVar("PATIENCE", default=0.0)
_PATIENCE_FOR_ANOTHER_THREAD = 0.25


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
    """Trace what the GPU driver does to a job, under trio: `async with open_trace() as trace`.

    The target is the calling process, or else one of: a `command` to launch, another `pid`, and
    `all_processes`. A command gets the variables in `env`, or ours, and root may run it as `user`.
    `sources` default to `Kfd`, which also covers a command's workers, `Host` and `Causes`.
    `sinks` are trio functions that each get every batch. On entry, all of them have started.

    Leaving the block, even by cancellation, stops the sources, drains them, and gives the sinks
    `shutdown_timeout` seconds to finish. It then waits for a launched command; after an exception
    or a cancellation it ends the command instead, with SIGTERM and then SIGKILL. In a forked
    child, leaving does nothing, and the parent's trace goes on.

    A source or sink that fails leaves the others, and the command, running. Its error is raised
    on leaving: as itself, or in an ExceptionGroup if there were several.
    """
    if (command is not None) + (pid is not None) + all_processes > 1:
        raise ValueError("give only one of command, pid and all_processes")
    if user is not None and command is None:
        raise ValueError("user is who runs a command, so give a command too")
    if sources is None:
        # The calling process's own environment is changed only on request.
        sources = [
            our_sources.Kfd(children=command is not None),
            our_sources.Host(),
            our_sources.Causes(),
        ]
    chosen = list(sources)
    if not chosen:
        raise ValueError("a trace needs at least one source")
    our_pid = os.getpid()
    async with contextlib.AsyncExitStack() as stack:
        target: Target
        if command is None:
            target = _existing_target(pid, all_processes=all_processes)
        else:
            target = _launch(command, os.environ if env is None else env, user)
            stack.push_async_callback(target.aclose)
        try:
            async with _run(target, chosen, list(sinks), shutdown_timeout) as trace:
                yield trace
        finally:
            if os.getpid() != our_pid:
                forks.never_clean_up(stack.pop_all())


def open_for_another_thread(**arguments: Any) -> contextlib.AbstractAsyncContextManager[Trace]:
    """Call `open_trace` for a caller on another thread, who needs longer to subscribe."""
    _PATIENCE.set(_PATIENCE_FOR_ANOTHER_THREAD)
    return open_trace(**arguments)


def _existing_target(pid: int | None, *, all_processes: bool) -> Target:
    if all_processes:
        return Target("all", None)
    if pid is None or pid == os.getpid():
        return Target("self", os.getpid())
    if not procfs.is_running(pid):
        cause = f"there is no process {pid}"
        raise UnavailableError(cause, remedy="find the job's pid with ps or pgrep")
    return Target("pid", pid)


def _launch(
    command: Sequence[str | os.PathLike[str]], env: Mapping[str, str], user: str | int | None
) -> Command:
    if isinstance(command, str | bytes) or not command:
        raise TypeError("command must be a list of words, such as ['./app', '--fast']")
    words = [os.fspath(word) for word in command]
    has_nul = any("\0" in text for text in [*words, *env, *env.values()])
    if has_nul or any(not name or "=" in name for name in env):
        raise ValueError("a command cannot hold a NUL, nor a variable's name an equals sign")
    try:
        return Command(words, env, None if user is None else user_to_become(user))
    except OSError as error:
        remedy = "check the limits in ulimit -a"
        raise from_os_error(CommandError, f"cannot run {words[0]}", error, remedy=remedy) from error


@contextlib.asynccontextmanager
async def _run(
    target: Target, sources: list[Source], sinks: list[Sink], shutdown_timeout: float
) -> AsyncIterator[Trace]:
    # Every live trace of a process or a command takes its marks.
    companions: list[Source] = []
    if target.pid is not None and not only_relay(sources):
        companions.append(read_marks)
    failure, our_pid = None, os.getpid()
    try:
        async with trio.open_nursery() as nursery:
            trace = Trace(nursery, target, shutdown_timeout, _PATIENCE.get())
            with forked.kept_from_children(nursery):
                try:
                    await trace._start(sources, sinks, companions)
                    yield trace
                except BaseException as error:
                    failure = error  # raised below, where the nursery cannot wrap it
                if os.getpid() == our_pid:
                    await trace._shut_down()
    except BaseExceptionGroup as group:
        failure = sole_error(group)
    if failure:
        raise failure
    if os.getpid() != our_pid:
        return
    if target.kind == "command":
        await target.wait()
    if trace._errors:
        raise sole_error(BaseExceptionGroup("several sources or sinks failed", trace._errors))
