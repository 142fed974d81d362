"""What `record`, `tail`, `top` and `demo` share: running a plan as a well-behaved wrapper."""

import contextlib
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import AsyncIterator

import trio

from tracer.cli import allocator
from tracer.cli.job_control import JobControl, Suspension
from tracer.cli.messages import say
from tracer.cli.plan import Plan
from tracer.errors import InputError, TracerError
from tracer.host import lineage, strays
from tracer.opening import open_trace
from tracer.text import SECOND_NS
from tracer.trace.feed import LOGGER, Feed
from tracer.trace.nursery import Trace, sole_error

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Job launchers send these to the process that they started, meaning the job.
_ALSO_FORWARDED = (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
# How long, in seconds, a thread that writes may keep the interpreter from the tasks that read.
_SWITCH_INTERVAL = 0.0001


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def _original_environment() -> dict[str, str]:
    """Return the environment as we were given it. The interpreter may since have added LC_CTYPE."""
    try:
        with open("/proc/self/environ", "rb") as file:
            pairs = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
    except OSError:
        return dict(os.environ)
    return {name: value for name, equals, value in pairs if name and equals}


async def _allow_many_fds(feed: Feed) -> None:
    """Raise our limit on open files. As a source, it runs after the command has got the old one."""
    with contextlib.suppress(OSError, ValueError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class _Run:
    """One plan's trace, and the tasks beside it that answer signals and keep the time."""

    def __init__(self, plan: Plan, while_suspended: Suspension) -> None:
        self._plan = plan
        self._while_suspended = while_suspended
        self.job_control: JobControl | None = None

    async def main(self) -> None:
        with trio.open_signal_receiver(*self._signals_to_answer()) as signals:
            async with trio.open_nursery() as helpers:
                helpers.start_soon(self._answer, signals, helpers.cancel_scope)
                await self._trace(helpers)
                helpers.cancel_scope.cancel()

    def _signals_to_answer(self) -> list[signal.Signals]:
        numbers = [*_STOPPING, *_ALSO_FORWARDED] if self._plan.command else _STOPPING
        # One that we were told to ignore, as by nohup, stays ignored for us and the command.
        answered = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        # But a script's `&` ignores SIGINT, and with no command, `kill -INT` can only mean us.
        if not self._plan.command:
            answered.append(signal.SIGINT)
        return answered or [signal.SIGURG]  # trio wants at least one, and this one is harmless

    async def _trace(self, helpers: trio.Nursery) -> None:
        plan = self._plan
        async with open_trace(
            sources=plan.sources if plan.target == "from" else [_allow_many_fds, *plan.sources],
            sinks=plan.sinks,
            command=plan.command or None,
            pid=plan.pid,
            all_processes=plan.target in ("all", "from"),
            env=_original_environment(),
            user=plan.user,
        ) as trace:
            plan.trace = trace
            if plan.command:
                self.job_control = JobControl(trace, self._while_suspended)
                helpers.start_soon(self.job_control.run)
            # Start-up's objects never die, and walking them would hold up the readers.
            gc.freeze()
            if plan.duration_ns is not None:
                helpers.start_soon(self._stop_after, plan.duration_ns, trace)
            await trace.wait()

    async def _answer(self, signals: AsyncIterator[int], start_up: trio.CancelScope) -> None:
        """A command gets the signal, and we record until it exits. Otherwise the trace stops."""
        was_asked_to_stop = False
        async for number in signals:
            trace = self._plan.trace
            if trace is None:
                if number in _STOPPING:
                    self._plan.interrupted_by = number
                    start_up.cancel()
                continue
            if self.job_control:
                self.job_control.pass_on(number)
                if trace.exit_status is None:
                    continue
            if number in _STOPPING:
                # A second Ctrl-C means that a sink is keeping the user waiting.
                is_impatient = was_asked_to_stop and number == signal.SIGINT
                was_asked_to_stop = True
                trace.stop(wait_for_sinks=not is_impatient)

    async def _stop_after(self, duration_ns: int, trace: Trace) -> None:
        await trio.sleep(duration_ns / SECOND_NS)
        trace.stop()
        if self._plan.command:
            await trace.wait()
            if trace.exit_status is None:
                say("the time is up, so tracing has ended; waiting for the command")


def run(plan: Plan, *, while_suspended: Suspension = contextlib.nullcontext) -> int:
    """Run a plan's trace. Return the exit status: the command's if it failed, else 1 if we did.

    When Ctrl-Z has stopped the command, we stop too, inside `while_suspended()`.
    """
    LOGGER.addHandler(_Say())
    LOGGER.propagate = False
    sys.setswitchinterval(_SWITCH_INTERVAL)
    allocator.keep_freed_buffers()
    running = _Run(plan, while_suspended)
    try:
        trio.run(running.main)
    except BaseExceptionGroup as group:
        _, unexpected = group.split(TracerError)
        if plan.trace is None or unexpected:
            raise sole_error(group) from None
        _say_all(group)
        plan.failed = True
    if plan.trace is None:  # a signal ended the start-up
        return 128 + (plan.interrupted_by or 0)
    if running.job_control:
        running.job_control.die_as_the_command_did()
        _mention_orphans(plan.trace)
    has_problems = any(getattr(source, "problems", None) for source in plan.sources)
    if plan.strict and has_problems and not plan.failed:
        cause = "the input is cut off or damaged"
        raise InputError(cause, remedy="without --strict, that is a warning")
    return plan.trace.exit_status or int(plan.failed)


def _mention_orphans(trace: Trace) -> None:
    left = lineage.orphans()
    if left and not any(notice.topic == strays.TOPIC for notice in trace.notices):
        say(strays.orphans_text(left))


def _say_all(error: BaseException) -> None:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            _say_all(inner)
    else:
        say(str(error))
