"""Draws where a process's memory was over time. Low addresses are at the top."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from tracer.analysis import wording
from tracer.analysis.charts import results
from tracer.analysis.charts.results import AddressChart, AddressMap, Stretch
from tracer.analysis.findings.paging_rules import bounces
from tracer.analysis.report.results import HotRange
from tracer.text import format_size, plural
from tracer.views import phrases
from tracer.views.report.page import svg
from tracer.views.report.page.svg import TimeAxis, escape

_ROW_HEIGHT = 3
_LINE_HEIGHT = 14
_ROWS_PER_LABEL = 20
_PAGE_SIZE = 4096
# Each kind of cell's class in page.css, and what the key calls it.
_CELLS = {
    results.ON_GPU: ("on-gpu", "on a GPU"),
    results.ON_HOST: ("on-host", "on the host"),
    results.MOVED_TO_GPU: ("to-gpu", "moving to a GPU"),
    results.MOVED_TO_HOST: ("to-host", "moving to the host"),
    results.BOTH_WAYS: ("both", "both ways, too fast to draw"),
    results.FAULTED: ("fault", "GPU page faults"),
}


def draw(axis: TimeAxis, chart: AddressChart, *, with_host: bool) -> Iterator[str]:
    """Yield the HTML of one process's heading, key and charts."""
    yield f"<h3>{escape(wording.who(chart.process, with_host=with_host))}</h3>"
    entries = (
        f'<span><i class="{style}"></i>{name}</span>'
        for cell, (style, name) in _CELLS.items()
        if (cell == results.FAULTED) == chart.shows_faults
    )
    yield f'<p class="key">{"".join(entries)}</p>'
    when = axis.stretch(chart.host, *chart.overview.when)
    yield _chart(axis, when, chart.overview, chart.ranges, zooms=True)
    if chart.close_up and chart.close_up_range:
        start_ns, end_ns = chart.close_up.when
        place = escape(wording.place(chart.close_up_range))
        start = axis.say(axis.place(chart.host, start_ns))
        yield f'<p class="faint">Close up, from {start} on: the first round trips of {place}</p>'
        length_ns = end_ns - start_ns
        yield _chart(TimeAxis(length_ns), Stretch(0, length_ns), chart.close_up, [], zooms=False)


def _chart(
    axis: TimeAxis, when: Stretch, grid: AddressMap, ranges: Sequence[HotRange], *, zooms: bool
) -> str:
    height = _ROW_HEIGHT * len(grid.cells)
    addresses = " ".join(f"{address:x}" for address in grid.addresses)
    attributes = f' data-row="0 {height}" data-addresses="{addresses}"'
    cells = svg.layer(axis, when, len(grid.cells[0]), _paths(grid.cells), attributes)
    plot = [svg.lane(0, height), cells, *_last_column(axis, when, grid)]
    return svg.chart("Addresses by time", axis, height, plot, _labels(grid, ranges), zooms=zooms)


def _paths(rows: Sequence[bytes]) -> str:
    """Draw a path for each kind of cell. Equal neighbours, and equal rows, are one rectangle."""
    rectangles: dict[int, list[str]] = {}
    top = 0
    for row, equal_rows in itertools.groupby(rows):
        height = _ROW_HEIGHT * len(list(equal_rows))
        left = 0
        for cell, equal_cells in itertools.groupby(row):
            width = len(list(equal_cells))
            if cell != results.NOTHING:
                rectangles.setdefault(cell, []).append(f"M{left} {top}h{width}v{height}h-{width}z")
            left += width
        top += height
    return "".join(
        f'<path class="{_CELLS[cell][0]}" data-name="{_CELLS[cell][1]}" d="{"".join(shapes)}"/>'
        for cell, shapes in rectangles.items()
    )


def _last_column(axis: TimeAxis, when: Stretch, grid: AddressMap) -> Iterator[str]:
    """Draw the memory staying where its last migration left it, until the end of the axis."""
    resting = (results.ON_GPU, results.ON_HOST)
    last = [bytes([row[-1] if row[-1] in resting else results.NOTHING]) for row in grid.cells]
    if when.end_ns < axis.length_ns:
        yield svg.layer(axis, Stretch(when.end_ns, axis.length_ns), 1, _paths(last))


def _labels(grid: AddressMap, ranges: Sequence[HotRange]) -> Iterator[str]:
    """Yield addresses on the left, and on the right a bracket for each range that came back."""
    addresses: dict[int, int] = {}
    for hot in ranges:
        top = _ROW_HEIGHT * bisect.bisect_left(grid.addresses, hot.address)
        bottom = _ROW_HEIGHT * bisect.bisect_left(grid.addresses, hot.address + hot.size_bytes)
        if hot.round_trips > 1 and bottom - top >= _LINE_HEIGHT - 2:
            addresses[top] = hot.address
            yield from _bracket(hot, top, bottom)
    for row in range(0, len(grid.addresses) - 4, _ROWS_PER_LABEL):
        top = _ROW_HEIGHT * row
        if all(abs(top - taken) >= _LINE_HEIGHT for taken in addresses):
            addresses[top] = grid.addresses[row] // _PAGE_SIZE * _PAGE_SIZE
    for top, address in addresses.items():
        yield svg.text(-8, top + 10, f"{address:#x}", "end code")


def _bracket(hot: HotRange, top: int, bottom: int) -> Iterator[str]:
    yield f'<path class="bracket" d="M{svg.WIDTH + 2} {top + 1}h4V{bottom - 1}h-4"/>'
    lines = [plural(hot.round_trips, "round trip"), format_size(hot.size_bytes)]
    if bounces(hot):
        lines.append("ping-pong")
    if hot.allocation and hot.allocation.sites:
        lines.append(wording.shorten(phrases.source_line(hot.allocation.sites[0]), 20))
    del lines[max((bottom - top) // _LINE_HEIGHT, 1) :]
    first = (top + bottom - _LINE_HEIGHT * len(lines)) / 2 + 11
    style = "alarm" if bounces(hot) else "plain"
    for number, line in enumerate(lines):
        yield svg.text(svg.WIDTH + 10, first + _LINE_HEIGHT * number, line, style)
