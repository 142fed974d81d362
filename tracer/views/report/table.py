"""A table of plain cells, as the text, Markdown and HTML views all take it.

The cells may hold outside text. Whoever prints them makes it harmless.
"""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import attrs

from tracer.text import format_duration, format_size

T = TypeVar("T")
UNKNOWN = "?"
AT_LEAST = "≥"


class Heading(NamedTuple):
    """The top of one column. Where room is short, the highest `dispensable` goes first."""

    text: str
    is_number: bool = True
    dispensable: int = 0


class Row(NamedTuple):
    """`remark` follows the cells. `bar` is a length from 0 to 1, for views that can draw one."""

    cells: list[str]
    remark: str = ""
    bar: float | None = None


@attrs.frozen
class Section:
    """A table. Its first heading is its title.

    `more` rows were left out, and `footer` is a sentence that stands for rows that were folded.
    """

    headings: list[Heading]
    rows: list[Row]
    more: int = 0
    footer: str = ""


@attrs.frozen
class Column(Generic[T]):
    """A heading, and how to make its cell from an item."""

    title: str
    cell: Callable[[T], str]
    is_number: bool = True
    dispensable: int = 0


def tabulate(
    items: Sequence[T],
    columns: Sequence[Column[T]],
    limit: int,
    remark: Callable[[T], Sequence[str | None]] = lambda item: (),
) -> Section:
    """Make a table of the first `limit` items. The parts of a remark that are empty are skipped."""
    rows = [
        Row([column.cell(item) for column in columns], "; ".join(filter(None, remark(item))))
        for item in items[:limit]
    ]
    headings = [Heading(column.title, column.is_number, column.dispensable) for column in columns]
    return Section(headings, rows, more=len(items) - len(rows))


@attrs.frozen
class Amounts:
    """Spells totals, marked as lower bounds if they are. What nobody measured is "?"."""

    are_lower_bounds: bool = False

    def count(self, count: int | None) -> str:
        return self._spell(count, "{:,}".format)

    def time(self, time_ns: int | None) -> str:
        return self._spell(time_ns, format_duration)

    def size(self, size_bytes: int | None) -> str:
        return self._spell(size_bytes, format_size)

    def _spell(self, value: int | None, spell: Callable[[int], str]) -> str:
        if value is None:
            return UNKNOWN
        text = spell(value) if value else "0"
        return AT_LEAST + text if self.are_lower_bounds else text


EXACT = Amounts()
