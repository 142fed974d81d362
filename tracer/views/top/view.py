"""`top` as a sink: it folds batches, draws frames, and answers keys and signals.

Folding and drawing are done on worker threads, so neither a storm nor a stopped terminal holds up
the tasks that read the driver.
"""

import contextlib
import locale
import logging
import os
import re
import signal
import threading
from collections.abc import AsyncIterator, Callable
from typing import Any

import trio

from tracer.errors import OutputError, remedy
from tracer.records.batch import Batch
from tracer.trace.channels import Batches
from tracer.trace.feed import Feed
from tracer.views.top.board import MAX_NOTICES, Board
from tracer.views.top.cells import Look
from tracer.views.top.frame import ORDERS, VIEWS, Choices, Line, render
from tracer.views.top.screen import FullScreen, Screen

# Seconds until the first frame, and between two folds of a live trace.
FIRST_FRAME, FOLD_GAP = 0.25, 0.05
_KEY = re.compile(rb"\x1b[\[O][0-9;]*[A-Z~]|.", re.DOTALL)
_SCROLLS = {b"A": -1, b"k": -1, b"B": 1, b"j": 1, b"5~": -10, b"6~": 10}


def _next(names: tuple[str, ...], current: str) -> str:
    return names[(names.index(current) + 1) % len(names)]


class Warnings(logging.Handler):
    """The trace's own. They go to stderr too, where the full screen hides them."""

    def __init__(self) -> None:
        super().__init__()
        self.is_covered = False
        self.texts: dict[str, bool] = {}  # with whether each came while stderr was covered

    def emit(self, record: logging.LogRecord) -> None:
        latest = list(self.texts.items())[-MAX_NOTICES:]
        self.texts = dict([*latest, (record.getMessage(), self.is_covered)])


class Finite:
    """A replay that notes whether it came to its end, as opposed to being stopped."""

    def __init__(self, source: Any) -> None:
        self.has_run_out = False
        self._source = source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    async def __call__(
        self, feed: Feed, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        await self._source(feed, task_status=task_status)
        self.has_run_out = True


class Top:
    def __init__(
        self, screen: Screen, *, interval_ns: int, is_local: bool, joined_late: bool = False
    ) -> None:
        self.has_quit = False
        self.warnings = Warnings()
        self._screen, self._interval_ns, self._is_local = screen, interval_ns, is_local
        self._board = Board(is_local=is_local, joined_late=joined_late)
        self._choices = Choices()
        self._has_ended = self._is_hanging_up = False
        self._writing = threading.Lock()
        self._board_turn, self._screen_turn = trio.CapacityLimiter(1), trio.CapacityLimiter(1)
        self._redraw = trio.Event()

    async def __call__(self, batches: Batches) -> None:
        async with self._showing():
            async for first in batches:
                taken = [first, *batches.take_nowait()]
                await trio.to_thread.run_sync(self._fold, taken, limiter=self._board_turn)
                if self._is_local:
                    await trio.sleep(FOLD_GAP)
        await trio.to_thread.run_sync(self._board.read, limiter=self._board_turn)
        self._has_ended = True

    async def linger(self) -> None:
        """Go on showing an ended trace until a key or a signal says otherwise."""
        self._redraw = trio.Event()
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
            async with self._showing():
                await anext(signals)

    def print_summary(self) -> None:
        """The whole trace's figures, to stay on the screen."""
        self._screen.leave()
        self._has_ended, self._choices.scroll = True, 0
        if not self._writing.acquire(timeout=2):  # kept, so that no frame comes after
            raise OutputError("cannot show the table: nothing reads it; check the pipe's other end")
        if self._board.headers and not self._is_hanging_up:
            width, height = self._screen.size()
            look = self._look(width, height and max(height - 1, 20))
            lines = render(self._board, look, self._choices, notices=self._notices(unseen=True))
            self._guarded(lambda: self._screen.print(lines))

    @contextlib.asynccontextmanager
    async def _showing(self) -> AsyncIterator[None]:
        """Draw while the block runs. Quitting cancels it."""
        async with trio.open_nursery() as nursery:

            def quit_() -> None:
                self.has_quit = True
                nursery.cancel_scope.cancel()

            if self._screen.is_terminal:
                await nursery.start(self._answer_signals, quit_)
            if self._screen.keyboard is not None:
                nursery.start_soon(self._answer_keys, self._screen.keyboard, quit_)
            nursery.start_soon(self._draw_frames, quit_)
            yield
            nursery.cancel_scope.cancel()

    def _fold(self, batches: list[Batch]) -> None:
        for batch in batches:
            self._board.add(batch)

    def _look(self, width: int, height: int | None) -> Look:
        is_unicode = locale.getencoding().lower() in ("utf-8", "utf8")
        return Look(width, height, self._interval_ns, self._has_ended, is_unicode)

    def _notices(self, *, unseen: bool) -> list[str]:
        """Newest first: this trace's warnings, and those in what it replays."""
        ours = [
            text for text, was_hidden in self.warnings.texts.items() if was_hidden or not unseen
        ]
        return [*([] if self._is_local else self._board.notices), *ours][::-1]

    def _frame(self, advance: bool) -> list[Line]:
        if advance and not self._has_ended:
            self._board.read()
        choices, keys = self._choices, ""
        is_full = isinstance(self._screen, FullScreen)
        if self._screen.keyboard is not None:
            keys = f"q quit  s sort: {choices.order}  g show: {choices.view}  j k scroll"
            keys += "  (the trace has ended)" if self._has_ended else ""
        self.warnings.is_covered = is_full
        look, notices = self._look(*self._screen.size()), self._notices(unseen=not is_full)
        return render(self._board, look, choices, notices=notices, keys=keys)

    async def _draw_frames(self, quit_: Callable[[], None]) -> None:
        interval = self._interval_ns / 1e9
        first = min(FIRST_FRAME, interval) if self._screen.is_terminal else interval
        due = trio.current_time() + (0 if self._has_ended else first)
        while not self._is_hanging_up:
            with trio.move_on_at(due) as timer:
                await self._redraw.wait()
            self._redraw = trio.Event()
            if advance := timer.cancelled_caught:
                due = max(due + interval, trio.current_time() + interval / 2)
            lines = await trio.to_thread.run_sync(self._frame, advance, limiter=self._board_turn)
            await trio.to_thread.run_sync(
                self._draw,
                lines,
                limiter=self._screen_turn,
                # A pipe's reader may never come back, whereas a terminal has to be put right.
                abandon_on_cancel=not self._screen.is_terminal,
            )
        quit_()

    def _draw(self, lines: list[Line]) -> None:
        with self._writing:
            self._guarded(lambda: self._screen.draw(lines))

    def _guarded(self, write: Callable[[], None]) -> None:
        try:
            write()
        except OSError as error:
            self._is_hanging_up = True
            if not isinstance(error, BrokenPipeError):  # as in `| head`: no failure
                raise OutputError(f"cannot show the table: {remedy(error)}") from error

    async def _answer_keys(self, keyboard: int, quit_: Callable[[], None]) -> None:
        choices = self._choices
        while True:
            await trio.lowlevel.wait_readable(keyboard)
            try:
                typed = os.read(keyboard, 1024)
            except BlockingIOError:
                continue
            except OSError:
                typed = b""
            self._is_hanging_up |= not typed
            for key in _KEY.findall(typed or b"q"):
                if key in (b"q", b"Q", b"\x04"):
                    return quit_()
                if key == b"s":
                    choices.order, choices.scroll = _next(tuple(ORDERS), choices.order), 0
                elif key == b"g":
                    choices.view, choices.scroll = _next(VIEWS, choices.view), 0
                elif len(key) > 2 or key.islower():
                    choices.scroll += _SCROLLS.get(key[2:] or key, 0)
            self._redraw.set()

    async def _answer_signals(
        self, quit_: Callable[[], None], *, task_status: trio.TaskStatus[None]
    ) -> None:
        numbers = [signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT]
        if isinstance(self._screen, FullScreen):  # otherwise Ctrl-\ is for the command
            numbers.append(signal.SIGQUIT)
        with trio.open_signal_receiver(*numbers) as signals:
            task_status.started()
            async for number in signals:
                if number == signal.SIGQUIT:
                    quit_()
                elif number == signal.SIGTSTP:
                    async with self._screen_turn:
                        await trio.to_thread.run_sync(self._screen.leave)
                        signal.raise_signal(signal.SIGSTOP)
                self._redraw.set()
