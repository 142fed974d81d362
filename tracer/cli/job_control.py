"""Making a terminal's signals act on a launched command as they would without us.

The terminal sends Ctrl-C, Ctrl-Z and the rest to its foreground process group. The command starts
in our group, so usually it gets them itself, and we only have to follow it: we stop when it has
stopped, so that the shell takes over, and not before.

Some commands, such as `timeout`, move to a group of their own. Run directly from a shell they lead
their group already, so that changes nothing. Under us it cuts them off from the terminal, and there
are two remedies:

- If we lead our group and are alone in it, we hand the terminal to the command's group, as the
  shell would have. It can then also read from it. We take it back when the command stops or exits.
- Otherwise, as in a pipeline, we keep the terminal and pass its signals on to that group.
"""

import atexit
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable

import trio

from tracer.host import procfs
from tracer.trace.nursery import Trace

Suspension = Callable[[], contextlib.AbstractContextManager[object]]

FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
# Nothing tells a parent that its child has changed its group, so we look, ever less often.
_FIRST_LOOK_SECONDS = 0.01
_LAST_LOOK_SECONDS = 1.0
_FOREGROUND_LOOK_SECONDS = 0.5


class JobControl:
    """Stands between the terminal and a trace's command, for as long as that runs.

    We are stopped only inside `while_suspended()`, so that a view can give the terminal back.
    """

    def __init__(self, trace: Trace, while_suspended: Suspension) -> None:
        assert trace.header.pid is not None
        self._trace = trace
        self._while_suspended = while_suspended
        self._pid = trace.header.pid
        self._terminal: int | None = None
        with contextlib.suppress(OSError):
            self._terminal = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
        self._has_lent_terminal = False
        self._was_asked_to_stop = False
        self._may_be_interrupted = False  # by the keyboard, as against `kill`

    def pass_on(self, number: int) -> None:
        """Give the command a signal that we got, unless it has had it too."""
        group = self._own_group()
        is_from_keyboard = number in FROM_KEYBOARD and self._is_in_foreground()
        self._may_be_interrupted |= is_from_keyboard
        if group is not None and (is_from_keyboard or number == signal.SIGHUP):
            _signal_group(group, number)
        elif not is_from_keyboard:
            self._trace.send_signal(number)

    async def run(self) -> None:
        """Follow the command until cancelled. Without a terminal there is nothing to follow."""
        if self._terminal is None:
            return
        # A signal that is ignored stays so, and `top` may be using SIGWINCH.
        numbers = [signal.SIGCHLD, signal.SIGCONT]
        if signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
            numbers.append(signal.SIGTSTP)
        if signal.getsignal(signal.SIGWINCH) == signal.SIG_DFL:
            numbers.append(signal.SIGWINCH)
        try:
            with trio.open_signal_receiver(*numbers) as signals:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._watch_group)
                    await self._answer(signals)
        finally:
            self._take_terminal()
            os.close(self._terminal)
            self._terminal = None

    def die_as_the_command_did(self) -> None:
        """If Ctrl-C killed the command, have it kill us too, once all else is done.

        A shell goes on with its loop or script unless its child died of SIGINT. It shows the same
        status, 130, either way. A session's leader has no such shell above it.
        """
        was_interrupted = self._may_be_interrupted and self._trace.exit_signal == signal.SIGINT
        if was_interrupted and os.getsid(0) != os.getpid():
            atexit.register(_interrupt_ourselves)

    async def _answer(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if number == signal.SIGCHLD:
                self._follow_command()
            elif number == signal.SIGCONT:
                self._resume()
            elif number == signal.SIGTSTP:
                self._ask_to_stop()
            elif (group := self._own_group()) is not None:
                _signal_group(group, number)

    async def _watch_group(self) -> None:
        gap = _FIRST_LOOK_SECONDS
        while self._own_group() is None:
            await trio.sleep(gap)
            gap = min(1.5 * gap, _LAST_LOOK_SECONDS)
        was_in_foreground = False
        while True:  # `fg` gives no signal to a job that is running, so we keep looking
            is_in_foreground = self._is_in_foreground()
            group = self._lend_terminal() if is_in_foreground and not was_in_foreground else None
            if group is not None:
                _signal_group(group, signal.SIGCONT)  # it may have been stopped for reading early
            was_in_foreground = is_in_foreground and group is None
            await trio.sleep(_FOREGROUND_LOOK_SECONDS)

    def _ask_to_stop(self) -> None:
        if not self._is_running():
            with self._while_suspended():
                _stop_ourselves()
            return
        self._was_asked_to_stop = True
        group = self._own_group()
        if group is not None:
            _signal_group(group, signal.SIGTSTP)
        elif not self._is_in_foreground():  # so it came from `kill`, and perhaps to us alone
            self._trace.send_signal(signal.SIGTSTP)
        self._follow_command()

    def _follow_command(self) -> None:
        if not self._is_running():
            self._take_terminal()
            return
        # Whoever stops the command by its pid, such as a debugger, would not know to wake us.
        if not (self._was_asked_to_stop or self._has_lent_terminal):
            return
        with contextlib.suppress(ChildProcessError):
            stop = os.waitid(os.P_PID, self._pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
            if stop and (self._was_asked_to_stop or stop.si_status == signal.SIGTSTP):
                self._take_terminal()
                with self._while_suspended():
                    _stop_ourselves()
                self._resume()

    def _resume(self) -> None:
        was_asked_to_stop, self._was_asked_to_stop = self._was_asked_to_stop, False
        self._lend_terminal()
        group = self._own_group()
        if group is not None:
            _signal_group(group, signal.SIGCONT)
        elif was_asked_to_stop and self._is_stopped():  # so SIGCONT came to us alone
            self._trace.send_signal(signal.SIGCONT)

    def _lend_terminal(self) -> int | None:
        """Put the command's own group in the foreground, if that is right. Then return it."""
        group = self._own_group()
        if self._terminal is None or group is None or not self._is_in_foreground():
            return None
        if not _is_alone_in_own_group():
            return None
        # From the background we must still be able to print, and to take the terminal back.
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        try:
            os.tcsetpgrp(self._terminal, group)
        except OSError:  # it has left our session too, or has just exited
            return None
        self._has_lent_terminal = self._may_be_interrupted = True
        return group

    def _take_terminal(self) -> None:
        if self._has_lent_terminal and self._terminal is not None:
            self._has_lent_terminal = False
            with contextlib.suppress(OSError):  # it has hung up
                # If someone has stopped us meanwhile, the shell has taken the terminal itself.
                if os.tcgetpgrp(self._terminal) != _group_of(os.getppid()):
                    os.tcsetpgrp(self._terminal, os.getpgrp())

    def _stat(self) -> procfs.Stat | None:
        # Once it has been reaped, its pid may be another's.
        if self._trace.exit_status is None:
            with contextlib.suppress(OSError):
                return procfs.read_stat(self._pid)
        return None

    def _is_running(self) -> bool:
        stat = self._stat()
        return stat is not None and stat.is_alive

    def _is_stopped(self) -> bool:
        stat = self._stat()
        return stat is not None and stat.state == "T"

    def _own_group(self) -> int | None:
        """Return the command's process group, if it has left ours."""
        stat = self._stat()
        if stat is None or stat.group == os.getpgrp():
            return None
        return stat.group

    def _is_in_foreground(self) -> bool:
        if self._terminal is not None:
            with contextlib.suppress(OSError):
                return os.tcgetpgrp(self._terminal) == os.getpgrp()
        return False


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def _is_alone_in_own_group() -> bool:
    members = [pid for pid in procfs.pids() if _group_of(pid) == os.getpgrp()]
    return members == [os.getpgrp()] == [os.getpid()]


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _stop_ourselves() -> None:
    """Stop as Ctrl-Z stops any process, and return when continued.

    Where no shell could continue us, the kernel discards the signal, and this returns at once.
    """
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)


def _interrupt_ourselves() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)
