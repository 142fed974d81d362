"""The three places where frames can go: a file or pipe, a whole terminal, or its lower half.

Every method here may block on the terminal.
"""

import contextlib
import os
import termios
import tty
from collections.abc import Sequence
from typing import Any

from tracer import files
from tracer.views.style import BLANK, RESET, Line, is_colour_allowed, paint

_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"
_ALTERNATE_SCREEN, _NORMAL_SCREEN = "\x1b[?1049h", "\x1b[?1049l"
_CLEAR_LINE, _CLEAR_BELOW = "\x1b[2K", "\x1b[J"
_DOWN = "\x1bD"  # which scrolls at the bottom
_SCROLL_EVERYTHING = "\x1b[r"
_PIPE_WIDTH, _WIDEST_PIPE = 120, 1000


class Screen:
    """A file or a pipe: one frame after another, with no escape codes."""

    is_terminal = False

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.keyboard: int | None = None

    def size(self) -> tuple[int, int | None]:
        """The columns and lines that a frame may use."""
        columns = os.environ.get("COLUMNS", "")
        if columns.isdecimal() and int(columns) > 0:
            return min(int(columns), _WIDEST_PIPE), None
        return _PIPE_WIDTH, None

    def draw(self, lines: Sequence[Line]) -> None:
        self.print([*lines, BLANK])

    def print(self, lines: Sequence[Line]) -> None:
        self._write("".join(f"{line.text}\n" for line in lines))

    def leave(self) -> None:
        """Put the terminal back as it was. A later `draw` takes it again."""

    def close(self) -> None:
        self.leave()

    def _write(self, text: str) -> None:
        files.write_all(self.fd, text.encode())


class _Terminal(Screen):
    is_terminal = True

    def measure(self) -> tuple[int, int]:
        try:
            columns, lines = os.get_terminal_size(self.fd)
        except OSError:
            columns = lines = 0
        return columns or 80, lines or 24

    def size(self) -> tuple[int, int]:
        return self.measure()

    def _paint(self, lines: Sequence[Line], first: int, count: int) -> str:
        """Return the codes that draw `count` lines, from line `first` of the terminal on.

        All are drawn each time, which also mends whatever else was written over them.
        """
        colour = is_colour_allowed()
        rows = [*lines, *[BLANK] * count][:count]
        return "".join(
            f"\x1b[{number};1H{RESET}{_CLEAR_LINE}{paint(text, style, colour=colour)}"
            for number, (text, style) in enumerate(rows, first)
        )


class FullScreen(_Terminal):
    """The terminal's alternate screen, and its keys unless `keys` is false."""

    def __init__(self, fd: int, *, keys: bool) -> None:
        super().__init__(fd)
        self._is_taken = False
        self._modes: list[Any] | None = None
        if keys:
            with contextlib.suppress(OSError):  # opened anew, as stdin may be the trace
                self.keyboard = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)

    def draw(self, lines: Sequence[Line]) -> None:
        if not self._is_taken and self.keyboard is not None:
            with contextlib.suppress(termios.error):
                self._modes = termios.tcgetattr(self.keyboard)
                tty.setcbreak(self.keyboard, termios.TCSANOW)
        begin = "" if self._is_taken else _ALTERNATE_SCREEN + _HIDE_CURSOR + _NO_WRAP
        self._is_taken = True
        self._write(begin + self._paint(lines, 1, self.measure()[1]))

    def leave(self) -> None:
        if self._modes is not None and self.keyboard is not None:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(self.keyboard, termios.TCSANOW, self._modes)
        was_taken, self._is_taken, self._modes = self._is_taken, False, None
        if was_taken:
            with contextlib.suppress(OSError):  # the terminal has gone
                self._write(RESET + _WRAP + _SHOW_CURSOR + _NORMAL_SCREEN)

    def close(self) -> None:
        self.leave()
        if self.keyboard is not None:
            os.close(self.keyboard)
            self.keyboard = None


class Panel(_Terminal):
    """The lower half of a terminal. A launched command keeps the keys, and scrolls above."""

    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        self._taken: tuple[int, int] | None = None

    def size(self) -> tuple[int, int]:
        columns, lines = self.measure()
        return columns, max(lines // 2, 1)

    def draw(self, lines: Sequence[Line]) -> None:
        measured = self.measure()
        count = max(measured[1] // 2, 1)
        above = measured[1] - count
        begin = ""
        if self._taken != measured:
            make_room = f"{_DOWN * count}\x1b[{count}A"  # down, and up again
            scroll_only_above = f"{_SAVE_CURSOR}\x1b[1;{above}r{_RESTORE_CURSOR}"
            begin = self._release() + make_room + scroll_only_above
        self._taken = measured
        painted = self._paint(lines, above + 1, count)
        self._write(begin + _SAVE_CURSOR + _NO_WRAP + painted + _WRAP + _RESTORE_CURSOR)

    def _release(self) -> str:
        """Return the codes that give the lower half back."""
        if self._taken is None:
            return ""
        return _SAVE_CURSOR + _SCROLL_EVERYTHING + _RESTORE_CURSOR + _CLEAR_BELOW

    def leave(self) -> None:
        text, self._taken = self._release(), None
        with contextlib.suppress(OSError):
            self._write(text)


def choose_screen(*, has_command: bool, reads_stdin: bool) -> Screen:
    """Return where frames should go. A launched command keeps stdout, so then it is stderr."""
    remedy = "leave it open, so that the table can be shown"
    fd = files.standard_stream("stderr" if has_command else "stdout", remedy=remedy).fileno()
    if not os.isatty(fd) or os.environ.get("TERM", "dumb") == "dumb":
        return Screen(fd)
    if has_command:
        return Panel(fd)
    return FullScreen(fd, keys=not (reads_stdin and os.isatty(0)))
