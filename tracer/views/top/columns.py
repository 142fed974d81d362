"""The columns of `top`, and which of them a screen has room for."""

from collections.abc import Callable
from typing import NamedTuple

from tracer.text import SECOND_NS, format_share, format_size
from tracer.views.top import cells
from tracer.views.top.board import Row
from tracer.views.top.cells import Look, Rated
from tracer.views.top.history import Figures

# Room to spare goes to these, in this order, up to these widths. Each takes that part of it.
_GROWTH = (("STATE", 42, 1), ("HISTORY", 40, 1 / 2), ("TRAFFIC", 40, 1))

Cell = Callable[[Rated, int], str]  # is given the column's width


class Column(NamedTuple):
    """One column. Where room is short, the highest `dispensable` goes first, and 0 never does.

    `needs` is the figure that must have been measured, or else the cell is "?".
    """

    title: str
    width: int
    dispensable: int
    cell: Cell
    needs: str | None = None
    is_number: bool = True
    gpu_title: str | None = None


def _of_row(text: Callable[[Row], str]) -> Cell:
    return lambda rated, _: text(rated.row)


def _of_rates(text: Callable[[Figures], str]) -> Cell:
    return lambda rated, _: text(rated.rates)


def _drawn(text: Callable[[Row, Look, int], str], look: Look) -> Cell:
    return lambda rated, width: text(rated.row, look, width)


def _size(amount: Callable[[Figures], float]) -> Cell:
    return _of_rates(lambda rates: format_size(round(amount(rates))))


def _all_columns(look: Look) -> list[Column]:
    share = _of_rates(lambda rates: format_share(rates.stalled_ns, SECOND_NS))
    return [
        Column("HOST", 10, 2, _of_row(lambda row: row.subject.header.host or "?"), is_number=False),
        Column("PID", 7, 0, _of_row(lambda row: str(cells.number(row))), gpu_title="GPU"),
        Column("NAME", 15, 3, _of_row(cells.name), is_number=False),
        Column("RANK", 4, 4, _of_row(cells.rank), gpu_title=" "),
        Column("JOB", 12, 12, _of_row(cells.whereabouts), is_number=False, gpu_title="PCI"),
        Column("STALLED", 7, 1, share, "stalls"),
        Column("HISTORY", 7, 6, _drawn(cells.stall_sparkline, look), is_number=False),
        Column("STALLS", 6, 10, _of_row(cells.stalls), "stalls"),
        Column("IN ALL", 8, 8, _of_row(cells.time_stalled), "stalls"),
        Column("FAULTS/s", 8, 4, _of_rates(lambda rates: cells.count(rates.faults)), "faults"),
        Column("MOVED/s", 8, 5, _size(lambda rates: rates.moved_bytes), "migrations"),
        Column("TRAFFIC", 7, 7, _drawn(cells.traffic_sparkline, look), is_number=False),
        Column("TO GPU/s", 8, 13, _size(lambda rates: rates.bytes_to_gpu), "migrations"),
        Column("TO HOST/s", 9, 13, _size(lambda rates: rates.bytes_to_host), "migrations"),
        Column("VRAM", 8, 11, _of_row(lambda row: format_size(row.vram_bytes))),
        Column("STATE", 22, 2, _drawn(cells.state, look), is_number=False),
    ]


def choose(look: Look, *, hosts: bool, ranks: bool) -> list[Column]:
    """Return the columns that fit. HOST and RANK are there only where they tell rows apart."""
    is_wanted = {"HOST": hosts, "RANK": ranks}
    columns = [column for column in _all_columns(look) if is_wanted.get(column.title, True)]
    while _spare(columns, look) < 0:
        last = max(column.dispensable for column in columns)
        if last == 0:
            return columns
        columns = [column for column in columns if column.dispensable != last]
    for title, widest, part in _GROWTH:
        for index, column in enumerate(columns):
            if column.title == title:
                width = min(column.width + int(_spare(columns, look) * part), widest)
                columns[index] = column._replace(width=width)
    return columns


def _spare(columns: list[Column], look: Look) -> int:
    return look.width - sum(column.width for column in columns) - (len(columns) - 1)


def heading(columns: list[Column], look: Look, *, of_gpus: bool) -> str:
    titles = [
        column.gpu_title if of_gpus and column.gpu_title else column.title for column in columns
    ]
    return _join(titles, columns, look)


def line(rated: Rated, columns: list[Column], look: Look) -> str:
    def cell(column: Column) -> str:
        if column.needs and column.needs not in rated.row.known:
            return "?"
        return column.cell(rated, column.width)

    return _join(list(map(cell, columns)), columns, look)


def _join(texts: list[str], columns: list[Column], look: Look) -> str:
    return " ".join(
        cells.fit(text, column.width, look, right=column.is_number)
        for text, column in zip(texts, columns, strict=True)
    )
