"""The page's pictures, as SVG. Text from outside goes through `escape`."""

import html
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tracer.analysis import wording
from tracer.analysis.findings.paging_rules import bounces
from tracer.analysis.report.results import HotRange
from tracer.analysis.totals.stalls import Episodes
from tracer.analysis.totals.tables import covered
from tracer.text import format_duration, format_size, plural, printable
from tracer.views.report.grids import BINS, COLUMNS, Axis, Residence

LEFT, WIDTH, RIGHT = 150, 900, 130
_ROW, _LANE, _GAP = 3, 36, 10
_CELLS = ("", "on-host", "on-gpu", "to-host", "to-gpu", "both", "fault")


class Lane(NamedTuple):
    """A value for each bin, and how to say one."""

    label: str
    style: str
    values: Sequence[float]
    say: Callable[[float], str]


def escape(text: str) -> str:
    return html.escape(printable(text))


def timeline(
    axis: Axis,
    stalls: Sequence[tuple[str, Episodes]],
    lanes: Sequence[Lane],
    marks: Sequence[tuple[str, int]],
) -> str:
    parts, y = [], 8 + 14 * len(marks)
    for label, episodes in stalls:
        parts += _frame(label, "stopped", y, 16)
        parts += _stalls(axis, episodes, y)
        y += 16 + _GAP // 2
    y += _GAP // 2
    for lane in lanes:
        if (peak := max(lane.values)) > 0:
            parts += _frame(lane.label, f"up to {lane.say(peak)}", y, _LANE)
            for step, value in enumerate(lane.values):
                if value > peak / 1e6:
                    height, width = max(_LANE * value / peak, 1), WIDTH / BINS
                    tip = f"{lane.say(value)} at {format_duration(axis.length_ns * step / BINS)}"
                    parts.append(
                        _box(lane.style, step * width, y + _LANE - height, width, height, tip)
                    )
            y += _LANE + _GAP
    for number, (label, time_ns) in enumerate(sorted(marks, key=lambda mark: mark[1])):
        x = WIDTH * min(max(axis.place(time_ns), 0), 1)
        parts.append(f'<path class="mark" d="M{x:.1f} {14 * number + 2}V{y - _GAP}"/>')
        parts.append(_text(x + 4, 14 * number + 12, label, "alarm"))
    return _svg("Timeline", y, [*_ticks(axis, axis.start_ns, y), *parts])


def addresses(
    picture: Residence, hot: Sequence[HotRange], origin_ns: int, *, row: int = _ROW
) -> str:
    """Low addresses are at the top. Each run of equal cells is one rectangle."""
    cells, found = picture.cells(), picture.addresses
    height, scale = row * len(cells), WIDTH // COLUMNS
    paths: dict[int, list[str]] = {}
    firsts = [0, *(np.flatnonzero((cells[1:] != cells[:-1]).any(axis=1)) + 1).tolist()]
    for top, bottom in zip(firsts, [*firsts[1:], len(cells)], strict=True):
        lefts = np.flatnonzero(np.diff(cells[top], prepend=-1)).tolist()
        for left, right in zip(lefts, [*lefts[1:], COLUMNS], strict=True):
            if kind := int(cells[top, left]):
                width = scale * (right - left)
                box = f"M{scale * left} {row * top}h{width}v{row * (bottom - top)}h-{width}z"
                paths.setdefault(kind, []).append(box)
    parts = [_box("lane", 0, 0, WIDTH, height)]
    parts += (
        f'<path class="{_CELLS[kind]}" d="{"".join(boxes)}"/>' for kind, boxes in paths.items()
    )
    labels: dict[int, int] = {}
    for each in hot:
        top, bottom = (
            row * np.searchsorted(found, [each.address, each.address + each.size_bytes])
        ).tolist()
        if bottom - top >= 12 and each.round_trips > 1:
            labels[top] = each.address
            style, middle = "alarm" if bounces(each) else "", (top + bottom) / 2
            parts.append(f'<path class="mark" d="M{WIDTH + 2} {top + 1}h4V{bottom - 1}h-4"/>')
            lines = [plural(each.round_trips, "round trip")]
            if bottom - top >= 40:
                lines = ["ping-pong"] * bounces(each) + [*lines, format_size(each.size_bytes)]
            for number, line in enumerate(lines):
                parts.append(
                    _text(WIDTH + 10, middle + 14 * number - 7 * len(lines) + 11, line, style)
                )
    for top in range(0, height - 12, 20 * _ROW):
        if all(abs(top - taken) >= 14 for taken in labels):
            labels[top] = int(found[top // row]) & -4096
    parts += (_text(-8, top + 10, f"{address:#x}", "end code") for top, address in labels.items())
    return _svg(
        "Addresses by time",
        height + _GAP,
        [*_ticks(picture.axis, origin_ns, height + _GAP), *parts],
    )


def _stalls(axis: Axis, episodes: Episodes, y: int) -> Iterator[str]:
    if len(episodes.starts) <= BINS:
        for start, end in zip(episodes.starts.tolist(), episodes.ends.tolist(), strict=True):
            left, right = (WIDTH * min(max(axis.place(time), 0), 1) for time in (start, end))
            length, offset = map(format_duration, (end - start, start - axis.start_ns))
            tip = f"stopped for {length} at {offset}"
            yield _box("stall", left, y, max(right - left, 1), 16, tip)
        return
    edges = axis.edges()
    stalled = np.diff(covered(episodes.starts, episodes.ends, edges)).tolist()
    for step, (part, whole) in enumerate(zip(stalled, np.diff(edges).tolist(), strict=True)):
        if part:
            height, tip = (
                max(16 * part / whole, 2),
                f"stopped {wording.share(part, whole)} of the time",
            )
            yield _box("stall", step * WIDTH / BINS, y + 16 - height, WIDTH / BINS, height, tip)


def _ticks(axis: Axis, origin_ns: int, y: int) -> Iterator[str]:
    power = 10 ** max(math.floor(math.log10(axis.length_ns / 10)), 0)
    step = next(
        power * times for times in (1, 2, 5, 10, 20) if axis.length_ns <= 10 * power * times
    )
    first = axis.start_ns - origin_ns
    unit, name = next(
        pair
        for pair in ((10**9, "s"), (10**6, "ms"), (10**3, "µs"), (1, "ns"))
        if max(abs(first), axis.length_ns) >= pair[0]
    )
    digits = max(len(str(unit)) - len(str(step)), 0)
    for offset in range(-(-first // step) * step, first + axis.length_ns + 1, step):
        x = WIDTH * axis.place(origin_ns + offset)
        yield f'<path class="tick" d="M{x:.1f} {y - _GAP}v6"/>'
        yield _text(x, y + 8, f"{offset / unit:,.{digits}f} {name}", "middle")


def _frame(label: str, scale: str, y: int, height: int) -> list[str]:
    baseline = y + height / 2 + 4
    texts = (
        _text(-8, baseline, wording.shorten(label, 22), "end"),
        _text(WIDTH + 8, baseline, scale, "faint"),
    )
    return [_box("lane", 0, y, WIDTH, height), *texts]


def _box(style: str, x: float, y: float, width: float, height: float, tip: str = "") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect class="{style}" {place}>{tip and f"<title>{escape(tip)}</title>"}</rect>'


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text class="{style}" x="{x:.1f}" y="{y:.1f}">{escape(text)}</text>'


def _svg(name: str, height: int, parts: Sequence[str]) -> str:
    box = f"{-LEFT} 0 {LEFT + WIDTH + RIGHT} {height + 16}"
    return f'<svg role="img" aria-label="{name}" viewBox="{box}">{"".join(parts)}</svg>'
