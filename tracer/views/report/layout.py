"""Fits sentences and tables into the width of a terminal, and makes their text harmless."""

import sys
import textwrap
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size

from tracer.views.phrases import harmless
from tracer.views.report.table import Heading, Section
from tracer.views.style import Line, Style

ALL = sys.maxsize // 8  # as a limit, none
_MAX_TEXT = 4096  # characters of one cell or sentence
_NARROWEST_NAME = 14
_ROOMY_NAME = 18  # a wider gap between columns must leave this much for names


def wrapped(
    text: str,
    width: int,
    style: Style = "plain",
    *,
    indent: int = 0,
    hanging: int = 0,
    most: int = ALL,
) -> list[Line]:
    """Break `text` into at most `most` lines. Later ones are indented by `hanging` more."""
    lines = textwrap.wrap(
        harmless(text[:_MAX_TEXT]),
        width,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hanging),
        break_on_hyphens=False,
        max_lines=most,
        placeholder=" ...",
    )
    return [Line(line, style) for line in lines]


def table(section: Section, width: int, *, keep_all: bool = True) -> Iterator[Line]:
    """Lay out a table. Where it is too wide, names are cut and dispensable columns go.

    With `keep_all`, whatever was cut or dropped follows its row.
    """
    headings = section.headings
    titles = [heading.text for heading in headings]
    if section.more:
        titles[0] += f" (+{section.more:,})"
    grid = [
        [harmless(cell[:_MAX_TEXT]) for cell in cells]
        for cells in (titles, *(row.cells for row in section.rows))
    ]
    widths, gap = _fit(headings, grid, width)

    def join(cells: Sequence[str]) -> str:
        return gap.join(
            _pad(_cut(cells[column], room), room, right=headings[column].is_number)
            for column, room in widths.items()
        )

    if section.rows:
        yield Line(join(grid[0]).rstrip(), "strong")
    for row, cells in zip(section.rows, grid[1:], strict=True):
        parts = list(_overflow(headings, cells, widths)) if keep_all else []
        line, remark = join(cells), harmless("; ".join(filter(None, [*parts, row.remark])))
        if remark and cell_len(f"{line}  {remark}") <= width:
            yield Line(f"{line}  {remark}")
        else:
            yield Line(line.rstrip())
            yield from wrapped(remark, width, "aside", indent=2, most=ALL if keep_all else 1)
    yield from wrapped(section.footer, width, hanging=2, most=ALL if keep_all else 2)


def _fit(
    headings: Sequence[Heading], grid: Sequence[Sequence[str]], width: int
) -> tuple[dict[int, int], str]:
    """Return the width of each column that stays, and the gap between them."""
    widths = {column: max(cell_len(row[column]) for row in grid) for column in range(len(headings))}

    def needed(gap: str, name_width: int) -> int:
        least = (w if headings[c].is_number else min(w, name_width) for c, w in widths.items())
        return sum(least) + len(gap) * (len(widths) - 1)

    while needed(" ", _NARROWEST_NAME) > width:
        column = max(widths, key=lambda column: headings[column].dispensable)
        if not headings[column].dispensable:
            break
        del widths[column]
    gap = "  " if needed("  ", _ROOMY_NAME) <= width else " "
    names = [column for column in widths if not headings[column].is_number]
    for column in sorted(names, key=lambda column: -widths[column]):
        excess = needed(gap, ALL) - width
        if excess > 0 and widths[column] > _NARROWEST_NAME:
            widths[column] = max(widths[column] - excess, _NARROWEST_NAME)
    return widths, gap


def _overflow(
    headings: Sequence[Heading], cells: Sequence[str], widths: dict[int, int]
) -> Iterator[str]:
    """Yield the cells of a row that the table does not show whole."""
    for column, cell in enumerate(cells):
        if column not in widths:
            if cell:
                yield f"{headings[column].text}: {cell}"
        elif cell_len(cell) > widths[column]:
            yield cell


def _cut(text: str, width: int) -> str:
    if cell_len(text) <= width:
        return text
    return set_cell_size(text, width - len("...")) + "..."


def _pad(text: str, width: int, *, right: bool) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if right else text + padding
