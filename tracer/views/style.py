"""Colour, and writing styled lines to a stream.

Views say what a piece of text is, such as a heading or a problem. Only this module knows which
escape codes that means, and when a stream may have them.
"""

import contextlib
import os
from collections.abc import Iterable
from typing import Literal, NamedTuple, TextIO

Style = Literal[
    "plain",
    "strong",  # an answer, a title or a table's heading
    "bar",  # a heading across the whole screen
    "aside",
    "problem",
    "warning",
    "gap",  # something that was lost, or could not be seen
    "transfer",
    "fault",
    "work",
]

_BOLD = "1"
# The parameters of the terminal's "select graphic rendition" sequence.
_CODES: dict[Style, str] = {
    "strong": _BOLD,
    "bar": "7",
    "aside": "2",
    "problem": "1;31",
    "warning": "33",
    "gap": "1;35",
    "transfer": "36",
    "fault": "34",
    "work": "32",
}
# What is left of the styles under NO_COLOR, which forbids colours but not emphasis.
_CODES_WITHOUT_COLOUR: dict[Style, str] = {
    "strong": _BOLD,
    "bar": _CODES["bar"],
    "aside": _CODES["aside"],
    "problem": _BOLD,
}
RESET = "\x1b[0m"

# The columns and lines that a report gets in a file or a pipe.
_PAGE_SIZE = 100, 48
_NARROWEST, _WIDEST, _LOWEST = 40, 120, 24
_LINES_FOR_PROMPT = 2


class Line(NamedTuple):
    """A line of text that is already safe to print, and how it should look."""

    text: str
    style: Style = "plain"


BLANK = Line("")


def is_colour_allowed() -> bool:
    """Return False if the user has asked every program to leave colours out."""
    return not os.environ.get("NO_COLOR")


def wants_colour(stream: TextIO) -> bool:
    """Return whether `stream` is a terminal that should get colours."""
    return stream.isatty() and is_colour_allowed() and os.environ.get("TERM") != "dumb"


def paint(text: str, style: Style, *, colour: bool = True) -> str:
    """Return `text` in `style`. Without `colour`, only bold, dim and reverse are used."""
    code = (_CODES if colour else _CODES_WITHOUT_COLOUR).get(style)
    if code is None:
        return text
    return f"\x1b[{code}m{text}{RESET}"


def spell_in_ascii(text: str) -> str:
    """Replace the signs that we print ourselves, for a stream that is not UTF-8."""
    return text.replace("µ", "u").replace("≥", ">=")


def write_lines(lines: Iterable[Line], stream: TextIO | None) -> None:
    """Write and flush `lines`, in colour if `stream` wants it. A closed stream is None.

    An `OSError`, such as that of a broken pipe, is left to the caller.
    """
    if stream is None:
        return
    colour = wants_colour(stream)
    is_unicode = (stream.encoding or "utf-8").lower().startswith("utf")
    for text, style in lines:
        if not is_unicode:
            text = spell_in_ascii(text)
        if colour:
            text = paint(text, style)
        stream.write(f"{text}\n")
    stream.flush()


def screen_size(stream: TextIO | None) -> tuple[int, int]:
    """Return the columns and lines that a report may fill. A file or a pipe gets a page's worth."""
    columns = lines = 0
    if stream is not None:
        with contextlib.suppress(OSError, ValueError):
            columns, lines = os.get_terminal_size(stream.fileno())
    if not columns or not lines:
        return _PAGE_SIZE
    return min(max(columns, _NARROWEST), _WIDEST), max(lines, _LOWEST) - _LINES_FOR_PROMPT
