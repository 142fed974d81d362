"""The three places where frames can go. Every method here may block on the terminal."""

import contextlib
import os
import select
import sys
import termios
import tty
from collections.abc import Sequence
from typing import Any

from tracer.errors import OutputError
from tracer.views.top.frame import Line

_STYLES = {"title": "1", "heading": "7", "alarm": "1;31", "faint": "2"}
_SAVE, _RESTORE, _DOWN = "\x1b7", "\x1b8", "\x1bD"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"


class Screen:
    """A file or a pipe: one frame after another, with no escape codes."""

    is_terminal = False

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.keyboard: int | None = None

    def size(self) -> tuple[int, int | None]:
        """The columns and lines that a frame may use."""
        columns = os.environ.get("COLUMNS", "")
        return min(int(columns) or 120, 1000) if columns.isdecimal() else 120, None

    def draw(self, lines: Sequence[Line]) -> None:
        self.print([*lines, Line("")])

    def print(self, lines: Sequence[Line]) -> None:
        self._write("".join(f"{line.text}\n" for line in lines))

    def leave(self) -> None:
        """Put the terminal back as it was. A later `draw` takes it again."""

    def close(self) -> None:
        self.leave()

    def _write(self, text: str) -> None:
        data = memoryview(text.encode())
        while data:
            try:
                data = data[os.write(self.fd, data) :]
            except BlockingIOError:  # another program made the terminal nonblocking
                select.select([], [self.fd], [])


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
        """All of the lines each time, which also mends whatever else was written over them."""
        styles = _STYLES | {"alarm": "1"} if os.environ.get("NO_COLOR") else _STYLES
        rows = [*lines, *[Line("")] * count][:count]
        return "".join(
            f"\x1b[{first + index};1H\x1b[0m\x1b[2K\x1b[{styles.get(style, 0)}m{text}\x1b[0m"
            for index, (text, style) in enumerate(rows)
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
        begin = "" if self._is_taken else f"\x1b[?1049h\x1b[?25l{_NO_WRAP}"
        self._is_taken = True
        self._write(begin + self._paint(lines, 1, self.measure()[1]))

    def leave(self) -> None:
        if self._modes is not None and self.keyboard is not None:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(self.keyboard, termios.TCSANOW, self._modes)
        was_taken, self._is_taken, self._modes = self._is_taken, False, None
        if was_taken:
            with contextlib.suppress(OSError):  # the terminal has gone
                self._write(f"\x1b[0m{_WRAP}\x1b[?25h\x1b[?1049l")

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
        above, begin = measured[1] - count, ""
        if self._taken != measured:  # scroll to make room, then keep the command out of it
            begin = f"{self._release()}{_DOWN * count}\x1b[{count}A{_SAVE}\x1b[1;{above}r{_RESTORE}"
        self._taken = measured
        painted = self._paint(lines, above + 1, count)
        self._write(f"{begin}{_SAVE}{_NO_WRAP}{painted}{_WRAP}{_RESTORE}")

    def _release(self) -> str:
        return f"{_SAVE}\x1b[r{_RESTORE}\x1b[J" if self._taken else ""

    def leave(self) -> None:
        text, self._taken = self._release(), None
        with contextlib.suppress(OSError):
            self._write(text)


def choose_screen(*, has_command: bool, reads_stdin: bool) -> Screen:
    """A launched command keeps stdout, so its frames go to stderr."""
    fd, name = (2, "stderr") if has_command else (1, "stdout")
    if getattr(sys, name) is None:  # by now its number may be another file's
        raise OutputError(f"{name} is closed, so there is nowhere to show the table: leave it open")
    if not os.isatty(fd) or os.environ.get("TERM", "dumb") == "dumb":
        return Screen(fd)
    return Panel(fd) if has_command else FullScreen(fd, keys=not (reads_stdin and os.isatty(0)))
