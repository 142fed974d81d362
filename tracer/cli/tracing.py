"""What `record`, `tail`, `top` and `demo` share: running a plan as a well-behaved wrapper."""

import contextlib
import ctypes
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import AsyncIterator

import trio

from tracer.cli.messages import say
from tracer.cli.plan import Plan
from tracer.errors import InputError, TracerError
from tracer.host import lineage
from tracer.opening import open_trace
from tracer.text import plural
from tracer.trace.feed import LOGGER, Feed
from tracer.trace.nursery import Trace, sole_error
from tracer.trace.target import Command

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Job launchers send these to the process that they started, meaning the job.
_ALSO_FORWARDED = (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def _original_environment() -> dict[str, str]:
    """As we were given it. The interpreter may since have added LC_CTYPE."""
    try:
        with open("/proc/self/environ", "rb") as file:
            pairs = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
    except OSError:
        return dict(os.environ)
    return {name: value for name, equals, value in pairs if name and equals}


async def _allow_many_fds(feed: Feed) -> None:
    """A source, so that it runs after the command has inherited the limit as it was."""
    with contextlib.suppress(OSError, ValueError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _has_keyboard() -> bool:
    """Whether a terminal's Ctrl-C goes to our process group, and so to the command itself."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", 0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


async def _obey(signals: AsyncIterator[int], plan: Plan, start_up: trio.CancelScope) -> None:
    """A command gets the signal, and we record until it exits. Otherwise the trace stops."""
    asked = False
    async for number in signals:
        if (trace := plan.trace) is None:
            if number in _STOPPING:
                plan.interrupted_by = number
                start_up.cancel()
        elif isinstance(trace._target, Command) and trace.exit_status is None:
            if number not in _FROM_KEYBOARD or not _has_keyboard():
                trace._target.send_signal(number)
        elif number in _STOPPING:
            if asked and number == signal.SIGINT:  # again, so a sink is keeping the user waiting
                trace._hurry()
            asked = True
            trace.stop()


async def _stop_after(duration_ns: int, trace: Trace) -> None:
    await trio.sleep(duration_ns / 1e9)
    trace.stop()
    if trace._target.kind == "command":
        await trace.wait()
        if trace.exit_status is None:
            say("the time is up, so tracing has ended; waiting for the command")


async def _trace(plan: Plan, signals: AsyncIterator[int]) -> None:
    async with trio.open_nursery() as helpers:
        helpers.start_soon(_obey, signals, plan, helpers.cancel_scope)
        async with open_trace(
            sources=plan.sources if plan.target == "from" else [_allow_many_fds, *plan.sources],
            sinks=plan.sinks,
            command=plan.command or None,
            pid=plan.pid,
            all_processes=plan.target in ("all", "from"),
            env=_original_environment(),
        ) as trace:
            plan.trace = trace
            # Start-up's objects never die, and walking them would hold up the readers.
            gc.freeze()
            if plan.duration_ns is not None:
                helpers.start_soon(_stop_after, plan.duration_ns, trace)
            await trace.wait()
        helpers.cancel_scope.cancel()


async def _main(plan: Plan) -> None:
    # One that we were told to ignore, as by nohup, stays ignored for us and the command. But a
    # script's `&` ignores SIGINT, and with no command, `kill -INT` can only be meant for us.
    numbers = _STOPPING + (_ALSO_FORWARDED if plan.command else ())
    handled = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    handled += [] if plan.command else [signal.SIGINT]
    with trio.open_signal_receiver(*handled or [signal.SIGURG]) as signals:
        await _trace(plan, signals)


def _tune_process() -> None:
    # How long a thread that writes may keep the interpreter from the tasks that read.
    sys.setswitchinterval(0.0001)
    # glibc would give each frame's buffers back to the kernel, and fault them in again.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 8 << 20)
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)


def run(plan: Plan) -> int:
    """Returns the exit status: the command's if it failed, else 1 if we did."""
    LOGGER.addHandler(_Say())
    LOGGER.propagate = False
    _tune_process()
    failed = False
    try:
        trio.run(_main, plan)
    except BaseExceptionGroup as group:
        if plan.trace is None or group.split(TracerError)[1]:
            raise sole_error(group) from None
        _say_all(group)
        failed = True
    plan.failed = failed
    if plan.interrupted_by and plan.trace is None:
        return 128 + plan.interrupted_by
    if plan.command and (left := lineage.orphans()):
        pids = ", ".join(map(str, sorted(left)[:5]))
        say(
            f"the command left {plural(len(left), 'process', 'processes')} running ({pids}), no "
            "longer traced: make it wait for them, or use --all"
        )
    if plan.strict and not failed and any(getattr(s, "problems", None) for s in plan.sources):
        raise InputError("the input is cut off or damaged: without --strict, that is a warning")
    return (plan.trace and plan.trace.exit_status) or int(failed)


def _say_all(error: BaseException) -> None:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            _say_all(inner)
    else:
        say(str(error))
