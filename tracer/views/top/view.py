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
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import trio

from tracer.errors import OutputError, from_os_error
from tracer.records.batch import Batch
from tracer.text import SECOND_NS
from tracer.trace.channels import Batches
from tracer.trace.feed import Feed
from tracer.views.style import Line
from tracer.views.top.board import MAX_NOTICES, Board
from tracer.views.top.cells import Look
from tracer.views.top.frame import ORDERS, VIEWS, Choices, render
from tracer.views.top.screen import FullScreen, Screen

FIRST_FRAME_SECONDS = 0.25
FOLD_GAP_SECONDS = 0.05  # between two folds of a live trace
_PATIENCE_SECONDS = 2  # with a frame that is stuck in a pipe
# Frames are spaced out so that making them takes at most about this share of the time.
_SHARE_FOR_FRAMES = 0.2
_LOWEST_SUMMARY = 20  # lines
# A key is one byte or an escape sequence. The group is what tells the sequences apart.
_KEY = re.compile(rb"\x1b[\[O]([0-9;]*[A-Z~])|.", re.DOTALL)
_QUITS = (b"q", b"Q", b"\x04")
_SCROLLING_LETTERS = {b"k": -1, b"j": 1}
_SCROLLING_SEQUENCES = {b"A": -1, b"B": 1, b"5~": -10, b"6~": 10}  # arrows, Page Up and Down


def _next(names: tuple[str, ...], current: str) -> str:
    return names[(names.index(current) + 1) % len(names)]


def _choose(choices: Choices, key: re.Match[bytes]) -> None:
    if key[0] == b"s":
        choices.order = _next(tuple(ORDERS), choices.order)
        choices.scroll = 0
    elif key[0] == b"g":
        choices.view = _next(VIEWS, choices.view)
        choices.scroll = 0
    elif key[1]:
        choices.scroll += _SCROLLING_SEQUENCES.get(key[1], 0)
    else:
        choices.scroll += _SCROLLING_LETTERS.get(key[0], 0)


class Warnings(logging.Handler):
    """Keeps the trace's own warnings. They go to stderr too, but the full screen hides that."""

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
    """Shows a frame on `screen` every `interval_ns`. `is_local` means a live trace, here."""

    max_delay = 0.1  # seconds for which live sources may hold events back

    def __init__(self, screen: Screen, *, interval_ns: int, is_local: bool) -> None:
        self.has_quit = False
        self.warnings = Warnings()
        self._screen, self._interval_ns, self._is_local = screen, interval_ns, is_local
        self._board = Board(is_local=is_local)
        self._choices = Choices()
        self._has_ended = False
        self._is_hanging_up = False  # nobody is there to see another frame
        self._writing = threading.Lock()
        # One thread at a time may use the board, and one the screen.
        self._board_turn = trio.CapacityLimiter(1)
        self._screen_turn = trio.CapacityLimiter(1)
        self._redraw = trio.Event()

    async def __call__(self, batches: Batches) -> None:
        async with self._showing():
            async for first in batches:
                taken = [first, *batches.take_nowait()]
                await trio.to_thread.run_sync(self._fold, taken, limiter=self._board_turn)
                if self._is_local:
                    await trio.sleep(FOLD_GAP_SECONDS)
        await trio.to_thread.run_sync(self._board.read, limiter=self._board_turn)
        self._has_ended = True

    async def linger(self) -> None:
        """Go on showing an ended trace until a key or a signal says otherwise."""
        self._redraw = trio.Event()
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
            async with self._showing():
                await anext(signals)

    def print_summary(self) -> None:
        """Print the whole trace's figures, which stay on the screen."""
        self._screen.leave()
        self._has_ended, self._choices.scroll = True, 0
        # The lock is kept, so that no frame comes after the summary.
        if not self._writing.acquire(timeout=_PATIENCE_SECONDS):
            cause = "cannot show the table, because nothing reads it"
            raise OutputError(cause, remedy="check the program at the pipe's other end")
        if self._board.headers and not self._is_hanging_up:
            width, height = self._screen.size()
            look = self._look(width, height and max(height - 1, _LOWEST_SUMMARY))
            lines = render(self._board, look, self._choices, notices=self._notices(unseen=True))
            self._guarded(lambda: self._screen.print(lines))

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Give the terminal back, and draw nothing, while the block runs."""
        with self._writing:
            self._screen.leave()
            yield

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
        """Return this trace's warnings and those in what it replays, the newest first.

        With `unseen`, those that the user has seen on stderr are left out.
        """
        replayed = [] if self._is_local else list(self._board.notices)
        warnings = self.warnings.texts.items()
        ours = [text for text, was_hidden in warnings if was_hidden or not unseen]
        return list(reversed(replayed + ours))

    def _frame(self, advance: bool) -> list[Line]:
        if advance and not self._has_ended:
            self._board.read()
        choices, keys = self._choices, ""
        is_full = isinstance(self._screen, FullScreen)
        if self._screen.keyboard is not None:
            keys = f"q quit  s sort: {choices.order}  g show: {choices.view}  j k scroll"
            if self._has_ended:
                keys += "  (the trace has ended)"
        self.warnings.is_covered = is_full
        look, notices = self._look(*self._screen.size()), self._notices(unseen=not is_full)
        return render(self._board, look, choices, notices=notices, keys=keys)

    async def _draw_frames(self, quit_: Callable[[], None]) -> None:
        interval = self._interval_ns / SECOND_NS
        due = trio.current_time()
        if not self._has_ended:
            due += min(FIRST_FRAME_SECONDS, interval) if self._screen.is_terminal else interval
        while not self._is_hanging_up:
            with trio.move_on_at(due) as timer:
                await self._redraw.wait()
            self._redraw = trio.Event()
            # A key redraws the same figures. Only the timer moves them on.
            advance = timer.cancelled_caught
            async with self._board_turn:
                began = trio.current_time()
                lines = await trio.to_thread.run_sync(self._frame, advance)
            if advance:
                rest = max(interval / 2, (trio.current_time() - began) / _SHARE_FOR_FRAMES)
                due = max(due + interval, began + rest)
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
                raise from_os_error(OutputError, "cannot show the table", error) from error

    async def _answer_keys(self, keyboard: int, quit_: Callable[[], None]) -> None:
        while True:
            await trio.lowlevel.wait_readable(keyboard)
            try:
                typed = os.read(keyboard, 1024)
            except BlockingIOError:
                continue
            except OSError:
                typed = b""
            if not typed:  # the terminal has gone
                self._is_hanging_up = True
                return quit_()
            for key in _KEY.finditer(typed):
                if key[0] in _QUITS:
                    return quit_()
                _choose(self._choices, key)
            self._redraw.set()

    async def _answer_signals(
        self, quit_: Callable[[], None], *, task_status: trio.TaskStatus[None]
    ) -> None:
        numbers = [signal.SIGWINCH]
        if isinstance(self._screen, FullScreen):  # otherwise these are for the command
            numbers += signal.SIGTSTP, signal.SIGCONT, signal.SIGQUIT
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
