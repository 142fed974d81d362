"""One frame of `top`: lines of harmless text that fit the screen, each with a style.

From the top there are a title, the processes, the GPUs, sentences, and the keys. The sentences get
at most a third of a screen, and the two tables share what is left.
"""

import sys
import textwrap
from collections.abc import Callable, Sequence

import attrs

from tracer.text import SECOND_NS, format_duration, format_share, plural
from tracer.views.phrases import harmless
from tracer.views.style import BLANK, Line, Style
from tracer.views.top import cells, columns, remarks
from tracer.views.top.board import Board, Row
from tracer.views.top.cells import Look, Rated

EXITED_STAYS_NS = 10 * SECOND_NS
VIEWS = ("both", "processes", "GPUs")
ORDERS: dict[str, Callable[[Rated], tuple[float, ...]]] = {
    "stalled": lambda it: (cells.is_stopped(it.row), it.rates.stalled_ns, it.rates.faults),
    "faults": lambda it: (it.rates.faults,),
    "moved": lambda it: (it.rates.moved_bytes,),
    "pid": lambda it: (),
}
_GRID_CELL = 10  # a GPU's width in the grid
_FEW_GPUS = 8  # so many get a row each, even if processes then have to scroll
_LOW_SCREEN = 12  # lines
_MAX_SENTENCE = 1000  # characters
_MAX_HOST_NAME = 20
_INCIDENTS_IN_A_PIPE = 10  # in each frame; the summary has all
_UNLIMITED = sys.maxsize // 8


@attrs.define
class Choices:
    """What the keys have asked for."""

    order: str = "stalled"
    view: str = "both"
    scroll: int = 0


def render(
    board: Board, look: Look, choices: Choices, *, notices: Sequence[str] = (), keys: str = ""
) -> list[Line]:
    """Return a frame. With `keys`, it fills the screen, and those are its last line."""
    rows = [row for row in board.processes if look.is_summary or not _has_long_exited(row)]
    processes = _sorted([cells.rate(row, look) for row in rows], choices.order)
    height = look.height or _UNLIMITED
    head = [
        Line(_title(board, look, len(processes)), "strong"),
        *remarks.host_activity(board, look),
    ]
    if keys and len(head) == 1 and height > _LOW_SCREEN:
        head.append(BLANK)  # so that the table does not jump when the host gets busy
    foot = _sentences(board, processes, look, notices, room=height // 3)
    if keys:
        foot.append(Line(keys, "aside"))
    room = max(height - len(head) - len(foot), 1)
    body = _Tables(board, look, choices).lines(processes, room)[:room]
    if keys:
        body += [BLANK] * (room - len(body))
    return [
        Line(cells.fit(text.rstrip(), look.width, look).rstrip(), style)
        for text, style in [*head, *body, *foot][:height]
    ]


def _has_long_exited(row: Row) -> bool:
    exit_ns = cells.exit_time(row)
    return exit_ns is not None and row.now_ns - exit_ns >= EXITED_STAYS_NS


def _sorted(rows: Sequence[Rated], order: str) -> list[Rated]:
    by_name = sorted(rows, key=lambda it: (it.row.subject.header.host or "", cells.number(it.row)))
    return sorted(by_name, key=ORDERS[order], reverse=True)


def _title(board: Board, look: Look, processes: int) -> str:
    headers = list(board.headers.values())
    parts = ["top"]
    if any(header.simulated for header in headers):
        parts.append("SIMULATED")
    hosts = {header.host or header for header in headers}  # each may have booted more than once
    gpus = {(row.subject.header.host, cells.number(row)) for row in board.gpus}
    if len(hosts) > 1:
        parts.append(plural(len(hosts), "host"))
    elif headers and headers[0].host:
        parts.append(headers[0].host[:_MAX_HOST_NAME])
    parts += plural(processes, "process", "processes"), plural(len(gpus), "GPU")
    if look.is_summary:
        parts.append(f"over all {format_duration(board.elapsed_ns)}")
    else:
        window_ns = min(board.elapsed_ns, cells.WINDOW * look.interval_ns)
        parts.append(f"over the last {format_duration(window_ns)}")
    return "  ".join(parts)


def _sentences(
    board: Board, processes: Sequence[Rated], look: Look, notices: Sequence[str], room: int
) -> list[Line]:
    """Return the lines below the tables. Incidents and causes leave room for the caveats."""
    caveats = _wrap([*remarks.caveats(board), *map(Line, notices)], look)
    causes = _wrap(list(remarks.causes(board, processes)), look)
    reserved = min(len(caveats), room // 3)
    incidents = _latest(
        remarks.incidents(board), look, room - reserved - min(len(causes), room // 4)
    )
    return [*[*incidents, *causes][: room - reserved], *caveats][:room]


def _latest(incidents: list[Line], look: Look, room: int) -> list[Line]:
    """Return as many of the latest incidents as fit, and how many earlier ones do not."""
    most = min(len(incidents), room if look.is_summary else _INCIDENTS_IN_A_PIPE)
    for shown in range(most, 0, -1):
        lines = _wrap(incidents[-shown:], look)
        if shown < len(incidents):
            earlier = plural(len(incidents) - shown, "earlier incident")
            lines.insert(0, Line(f"{earlier}: kfd-tracer report lists them all.", "aside"))
        if len(lines) <= room:
            return lines
    return incidents[-1:]


def _wrap(sentences: Sequence[Line], look: Look) -> list[Line]:
    return [
        Line(part, style)
        for text, style in sentences
        for part in textwrap.wrap(harmless(text[:_MAX_SENTENCE]), look.width)
    ]


class _Tables:
    """The processes and the GPUs, in the room that there is."""

    def __init__(self, board: Board, look: Look, choices: Choices) -> None:
        self._board, self._look, self._choices = board, look, choices
        has_ranks = any(map(cells.rank, board.processes))
        self._columns = columns.choose(look, hosts=len(board.headers) > 1, ranks=has_ranks)

    def lines(self, processes: list[Rated], room: int) -> list[Line]:
        choices = self._choices
        gpus = [cells.rate(row, self._look) for row in self._board.gpus]
        below = self._gpus_below(gpus, len(processes), room) if choices.view == "both" else []
        room -= len(below)
        of_gpus = choices.view == "GPUs"
        rows = _sorted(gpus, choices.order) if of_gpus else processes
        hidden = len(rows) - len(_page(rows, room, 0))
        choices.scroll = max(min(choices.scroll, hidden), 0)
        above = self._table(rows, room, choices.scroll, of_gpus=of_gpus)
        if not rows:
            above.append(Line(remarks.why_empty(self._board)))
        return above + below

    def _gpus_below(self, gpus: list[Rated], processes: int, room: int) -> list[Line]:
        """Return the GPUs as a table or a grid, leaving the processes a third of the room."""
        for_processes = 1 + max(min(processes, room // 3), 1)  # with their heading
        left = room - for_processes - 1  # after a blank line
        if not gpus or left <= 1:
            return []
        everything_fits = len(gpus) + processes + 3 <= room
        if len(gpus) < left and (everything_fits or len(gpus) <= _FEW_GPUS):
            return [BLANK, *self._table(gpus, left, 0, of_gpus=True)]
        return [BLANK, *self._grid(gpus, left)]

    def _table(self, rows: Sequence[Rated], room: int, scroll: int, *, of_gpus: bool) -> list[Line]:
        shown = _page(rows, room, scroll)
        lines = [Line(columns.heading(self._columns, self._look, of_gpus=of_gpus), "bar")]
        lines += (Line(columns.line(it, self._columns, self._look), _style(it.row)) for it in shown)
        if len(shown) < len(rows):
            lines.append(Line(f"{scroll + 1} to {scroll + len(shown)} of {len(rows):,}", "aside"))
        return lines[:room]

    def _grid(self, gpus: Sequence[Rated], room: int) -> list[Line]:
        """Return many GPUs in few lines. If even so they do not fit, the most stalled ones."""
        across = max((self._look.width + 1) // _GRID_CELL, 1)
        most = across * (room - 1)
        title = "GPUs and time stalled (! stopped now, * faulting or migrating)"
        if len(gpus) > most:
            title = f"The worst {most} of {len(gpus):,} {title}"
            gpus = _sorted(gpus, "stalled")[:most]
        lines = [Line(title, "bar")]
        for start in range(0, len(gpus), across):
            part = gpus[start : start + across]
            has_stopped = any(cells.is_stopped(gpu.row) for gpu in part)
            lines.append(
                Line(" ".join(map(_grid_cell, part)), "problem" if has_stopped else "plain")
            )
        return lines


def _page(rows: Sequence[Rated], room: int, scroll: int) -> Sequence[Rated]:
    """Return the rows that fit under a heading and, if some do not, above a line that says so."""
    if len(rows) < room:
        return rows
    return rows[scroll : scroll + max(room - 2, 1)]


def _style(row: Row) -> Style:
    if cells.is_stopped(row):
        return "problem"
    return "plain" if cells.exit_time(row) is None else "aside"


def _grid_cell(gpu: Rated) -> str:
    row, rates = gpu
    sign = " "
    if cells.is_stopped(row):
        sign = "!"
    elif rates.faults or rates.moved_bytes:
        sign = "*"
    share = format_share(rates.stalled_ns, SECOND_NS) if "stalls" in row.known else "?"
    # There is room for three characters: "100", "62%", "8.5" or "<.1".
    share = share.replace("<0", "<")[:3]
    return f"{cells.number(row):>5}{sign}{share:>3}"
