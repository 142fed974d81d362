"""One frame of `top`: lines of harmless text that fit the screen, each with a style."""

import textwrap
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import attrs

from tracer.analysis.live import LiveProcess
from tracer.text import format_duration, plural, printable
from tracer.views.top import cells
from tracer.views.top.board import Board, Row, events_known
from tracer.views.top.cells import Look
from tracer.views.top.history import Figures

Style = Literal["plain", "title", "heading", "alarm", "faint"]
Rated = tuple[Row, Figures]

EXITED_STAYS_NS = 10 * 10**9
VIEWS = ("both", "processes", "GPUs")
ORDERS: dict[str, Callable[[Row, Figures], tuple[float, ...]]] = {
    "stalled": lambda row, rates: (_is_stopped(row), rates.stalled_ns, rates.faults),
    "faults": lambda row, rates: (rates.faults,),
    "moved": lambda row, rates: (rates.bytes_to_gpu + rates.bytes_to_host,),
    "pid": lambda row, rates: (),
}
_CELL = 10  # a GPU's width in the grid


class Line(NamedTuple):
    text: str
    style: Style = "plain"


@attrs.define
class Choices:
    """What the keys have asked for."""

    order: str = "stalled"
    view: str = "both"
    scroll: int = 0


def _is_stopped(row: Row) -> bool:
    return row.subject.totals.stopped_ns is not None


def _exit_ns(row: Row) -> int | None:
    return row.subject.exit_ns if isinstance(row.subject, LiveProcess) else None


def _sorted(rows: Sequence[Rated], order: str) -> list[Rated]:
    by_number = sorted(
        rows, key=lambda pair: (pair[0].subject.header.host or "", cells.number(pair[0]))
    )
    return sorted(by_number, key=lambda pair: ORDERS[order](*pair), reverse=True)


def _title(board: Board, look: Look, processes: int) -> str:
    headers = list(board.headers.values())
    parts = ["SIMULATED"] if any(header.simulated for header in headers) else []
    if len(headers) > 1:
        parts.append(plural(len(headers), "host"))
    elif headers and headers[0].host:
        parts.append(headers[0].host[:20])
    parts += plural(processes, "process", "processes"), plural(len(board.gpus), "GPU")
    window_ns = board.elapsed_ns
    if not look.is_summary:
        window_ns = min(window_ns, cells.WINDOW * look.interval_ns)
    which = "all" if look.is_summary else "the last"
    return "  ".join(["top", *parts, f"over {which} {format_duration(window_ns)}"])


def _activity(board: Board, look: Look) -> list[Line]:
    """The counters of the host's memory management that rose fastest just now."""
    activity = board.activity
    if look.is_summary or len(board.headers) != 1 or not activity or not activity.vmstat:
        return []
    risen = sorted(activity.vmstat.items(), key=lambda pair: -pair[1])
    seconds = max(activity.interval_ns, 1) / 1e9
    text = ", ".join(f"{name} {cells.count(rise / seconds)}/s" for name, rise in risen[:3])
    is_fresh = board.newest_ns - (activity.time_ns or 0) < 2 * max(look.interval_ns, 10**9)
    return [Line(f"host: {text}", "faint")] if is_fresh else []


def _remarks(board: Board, look: Look, notices: Sequence[str]) -> list[str]:
    remarks = []
    if board.losses:
        gaps = plural(board.losses, "place")
        remarks.append(f"Events may be missing in {gaps}, so the figures are lower bounds.")
    if board.forgotten:
        remarks.append(f"{plural(board.forgotten, 'older process', 'older processes')} left out.")
    if any(row.from_counters for row in board.processes):
        remarks.append("From counters: a stall shows only when it ends. Root sees it at once.")
    return [*remarks, *notices]


def _nobody(board: Board) -> str:
    headers = list(board.headers.values())
    if not headers:
        return "Nothing has arrived yet."
    if not board.gpus and not any(map(events_known, headers)):
        return "No AMD GPU can be seen here: kfd-tracer doctor says why."
    return "No process has used a GPU so far."


def _table(
    rows: Sequence[Rated], look: Look, room: int, scroll: int, *, hosts: bool, of_gpus: bool
) -> list[Line]:
    columns = cells.choose_columns(look, hosts=hosts)
    lines = [Line(cells.heading(columns, look, of_gpus=of_gpus), "heading")]
    shown = rows if len(rows) < room else rows[scroll : scroll + max(room - 2, 1)]
    for row, rates in shown:
        style: Style = "alarm" if _is_stopped(row) else "faint" if _exit_ns(row) else "plain"
        lines.append(Line(cells.line(row, rates, columns, look), style))
    if len(shown) < len(rows):
        lines.append(Line(f"{scroll + 1} to {scroll + len(shown)} of {len(rows):,}", "faint"))
    return lines[:room]


def _grid(gpus: Sequence[Rated], look: Look, room: int) -> list[Line]:
    """Many GPUs in few lines. If even so they do not fit, the most stalled ones."""
    across = max((look.width + 1) // _CELL, 1)
    title = "GPUs and time stalled (! stopped now, * faulting or migrating)"
    if len(gpus) > (most := across * max(room - 1, 0)):
        title = f"The worst {most} of {len(gpus):,} {title}"
        gpus = _sorted(gpus, "stalled")[:most]
    texts = []
    for row, rates in gpus:
        mark = "!" if _is_stopped(row) else "*" if any(rates[1:]) else " "
        share = cells.percent(rates.stalled_ns / 1e9)[:3] if "stalls" in row.known else "?"
        texts.append(f"{cells.number(row):>5}{mark}{share:>3}")
    rows = (" ".join(texts[start : start + across]) for start in range(0, len(texts), across))
    lines = [Line(text, "alarm" if "!" in text else "plain") for text in rows]
    return [Line(title, "heading"), *lines][:room]


def _body(
    board: Board, processes: list[Rated], look: Look, choices: Choices, room: int
) -> list[Line]:
    gpus = [(row, cells.rate(row, look)) for row in board.gpus]
    hosts = len(board.headers) > 1
    below: list[Line] = []
    if choices.view == "both" and gpus:
        left = room - 1 - max(min(len(processes), room // 3), 1) - 1
        if len(gpus) < left and len(gpus) + len(processes) < max(room - 2, len(processes) + 9):
            below = _table(gpus, look, left, 0, hosts=hosts, of_gpus=True)
        elif left > 1:
            below = _grid(gpus, look, left)
        below = [Line(""), *below] if below else []
    of_gpus = choices.view == "GPUs"
    rows, room = _sorted(gpus if of_gpus else processes, choices.order), room - len(below)
    most = len(rows) - max(room - 2, 1) if len(rows) >= room else 0
    choices.scroll = max(min(choices.scroll, most), 0)
    above = _table(rows, look, room, choices.scroll, hosts=hosts, of_gpus=of_gpus)
    return [*above, *([] if rows else [Line(_nobody(board))]), *below]


def render(
    board: Board, look: Look, choices: Choices, *, notices: Sequence[str] = (), keys: str = ""
) -> list[Line]:
    """With a height, `keys` is the last line of the screen, and the remarks get a quarter."""
    processes = [
        (row, cells.rate(row, look))
        for row in board.processes
        if look.is_summary or row.now_ns - (_exit_ns(row) or row.now_ns) < EXITED_STAYS_NS
    ]
    head = [Line(_title(board, look, len(processes)), "title"), *_activity(board, look)]
    height = look.height or 10**6
    if keys and len(head) == 1 and height > 12:  # so that the table does not jump
        head.append(Line(""))
    wrapped = [
        Line(text)
        for remark in _remarks(board, look, notices)
        for text in textwrap.wrap(printable(remark[:1000]), look.width)
    ]
    foot = [*wrapped[: height // 4], *([Line(keys, "faint")] if keys else [])]
    room = max(height - len(head) - len(foot), 1)
    body = _body(board, processes, look, choices, room)[:room]
    gap = [Line("")] * (room - len(body) if keys else 0)
    lines = [*head, *body, *gap, *foot][:height]
    return [
        Line(cells.fit(text.rstrip(), look.width, look).rstrip(), style) for text, style in lines
    ]
