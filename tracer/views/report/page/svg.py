"""What the charts are drawn with: their one time axis, and a few SVG shapes.

A chart is drawn whole here, so the page can be read without scripts. Whatever stands for a time
also carries that time in `data-at`, as nanoseconds along the axis. To zoom, zoom.js works the
positions out again from those. Text from outside goes through `escape`.
"""

import datetime
import html
import json
from collections.abc import Iterable, Iterator, Sequence

import attrs

from tracer.analysis.charts.results import ROUND_LENGTHS_NS, HostChart, Stretch, round_step
from tracer.analysis.report.results import HostReport
from tracer.text import (
    DAY_NS,
    HOUR_NS,
    MICROSECOND_NS,
    MILLISECOND_NS,
    MINUTE_NS,
    SECOND_NS,
    format_duration,
    local_time,
)
from tracer.views.phrases import harmless

# A chart has labels on the left, then the plot, then scales on the right.
LEFT, WIDTH, RIGHT = 170, 830, 180
LETTER_WIDTH = 7
_AXIS_HEIGHT = 24
_MOST_TICKS = 9
# From this length on, an axis shows the time of day in place of the time since the start.
_DATED_FROM_NS = 10 * MINUTE_NS
_LONG_UNITS = (("d", DAY_NS), ("h", HOUR_NS), ("min", MINUTE_NS))
_SHORT_UNITS = (("s", SECOND_NS), ("ms", MILLISECOND_NS), ("µs", MICROSECOND_NS), ("ns", 1))


def escape(text: str) -> str:
    """Return `text` so that it stays text in an element or in a quoted attribute."""
    return html.escape(harmless(text))


@attrs.frozen
class TimeAxis:
    """An axis from 0 to `length_ns`.

    Hosts are lined up by the wall clock, with 0 at `origin_unix_ns`. If that is None, because
    some host's date is unknown, each host begins at 0.
    """

    length_ns: int
    origin_unix_ns: int | None = None

    @classmethod
    def spanning(cls, charts: Sequence[HostChart]) -> "TimeAxis":
        """Return the axis that holds all that was traced on some hosts."""
        dates = [chart.host.start_unix_ns for chart in charts]
        known = [date for date in dates if date is not None and local_time(date)]
        axis = cls(1, min(known) if known and len(known) == len(dates) else None)
        ends = [axis.place(chart.host, when.end_ns) for chart in charts for when in chart.traced]
        return attrs.evolve(axis, length_ns=max([*ends, 1]))

    def place(self, host: HostReport, time_ns: int) -> int:
        """Return where on the axis a time on that host's clock lies."""
        since_start_ns = time_ns - (host.start_ns or 0)
        if self.origin_unix_ns is None or host.start_unix_ns is None:
            return since_start_ns
        return since_start_ns + host.start_unix_ns - self.origin_unix_ns

    def stretch(self, host: HostReport, start_ns: int, end_ns: int) -> Stretch:
        return Stretch(self.place(host, start_ns), self.place(host, end_ns))

    def x(self, place_ns: int) -> float:
        return WIDTH * place_ns / self.length_ns

    @property
    def zone(self) -> datetime.timezone | None:
        """The zone that times of day are in, or None if the axis shows none.

        It is one offset for the whole axis, so that the axis has no jump when the clocks change.
        """
        if self.origin_unix_ns is None or self.length_ns < _DATED_FROM_NS:
            return None
        start = local_time(self.origin_unix_ns)
        if start is None or local_time(self.origin_unix_ns + self.length_ns) is None:
            return None
        return datetime.timezone(start.utcoffset() or datetime.timedelta())

    def say(self, place_ns: int) -> str:
        """Spell a place on the axis as a tick there would, but in full."""
        moment = self._moment(place_ns)
        if moment is None:
            return format_duration(place_ns)
        return moment.isoformat(" ", "milliseconds")

    def settings(self) -> str:
        """Return what zoom.js needs to know of the axis, as JSON."""
        settings = {
            "length": self.length_ns,
            "width": WIDTH,
            "letterWidth": LETTER_WIDTH,
            "mostTicks": _MOST_TICKS,
            "steps": ROUND_LENGTHS_NS,
            "clock": None,
        }
        local_ns = self._local_origin_ns()
        if local_ns is not None:
            # A double cannot hold nanoseconds since 1970, but it can since midnight.
            settings["clock"] = dict(zip(("day", "ns"), divmod(local_ns, DAY_NS), strict=True))
        return json.dumps(settings)

    def ticks(self) -> Iterator[tuple[int, str]]:
        """Yield the place and the label of each tick."""
        step = round_step(self.length_ns, _MOST_TICKS)
        first = -(self._local_origin_ns() or 0) % step
        for place in range(first, self.length_ns + 1, step):
            moment = self._moment(place)
            if moment is None:
                yield place, self._offset_label(place, step)
            elif step >= DAY_NS:
                yield place, f"{moment:%Y-%m-%d}"
            elif place == first or moment.time() == datetime.time():
                yield place, f"{moment:%Y-%m-%d %H:%M}"
            else:
                yield place, f"{moment:%H:%M}"

    def _offset_label(self, place_ns: int, step_ns: int) -> str:
        for name, unit in _LONG_UNITS:
            if step_ns >= unit:
                return f"{place_ns // unit:,} {name}"
        name, unit = next(pair for pair in _SHORT_UNITS if self.length_ns >= pair[1])
        decimals = max(len(str(unit)) - len(str(step_ns)), 0)
        return f"{place_ns / unit:,.{decimals}f} {name}"

    def _local_origin_ns(self) -> int | None:
        zone = self.zone
        if zone is None or self.origin_unix_ns is None:
            return None
        return self.origin_unix_ns + round(zone.utcoffset(None).total_seconds()) * SECOND_NS

    def _moment(self, place_ns: int) -> datetime.datetime | None:
        zone = self.zone
        if zone is None or self.origin_unix_ns is None:
            return None
        moment = local_time(self.origin_unix_ns + place_ns)
        return moment and moment.astimezone(zone).replace(tzinfo=None)


def at(when: Stretch) -> str:
    """Return the attribute that tells zoom.js where on the axis an element lies."""
    return f'data-at="{when.start_ns} {when.end_ns}"'


def span(
    axis: TimeAxis, when: Stretch, style: str, y: int, height: int, tip: str, label: str = ""
) -> str:
    """Draw a stretch of the axis, at least a pixel wide. `label` is shown in it where it fits."""
    left = min(max(axis.x(when.start_ns), 0), WIDTH - 1)
    width = max(min(axis.x(when.end_ns), WIDTH) - left, 1)
    shape = f'x="{left:.1f}" y="{y}" width="{width:.1f}" height="{height}"'
    labelled = f' data-label="{escape(label)}"' if label else ""
    drawn = (
        f'<rect class="{style}" {shape} {at(when)}{labelled}><title>{escape(tip)}</title></rect>'
    )
    if label and width > LETTER_WIDTH * (len(label) + 1):
        drawn += text(left + 3, y + 12, label, "inside")
    return drawn


def layer(axis: TimeAxis, when: Stretch, columns: int, content: str, attributes: str = "") -> str:
    """Stretch a drawing that is `columns` wide over a stretch of the axis."""
    scale = axis.x(when.end_ns - when.start_ns) / columns
    transform = f"translate({axis.x(when.start_ns):.3f}) scale({scale:.6g} 1)"
    return (
        f'<g {at(when)} data-columns="{columns}" transform="{transform}"{attributes}>{content}</g>'
    )


def lane(y: int, height: int) -> str:
    """Draw the background of one row of a plot."""
    return f'<rect class="lane" y="{y}" width="{WIDTH}" height="{height}"/>'


def text(x: float, y: float, words: str, style: str) -> str:
    return f'<text class="{style}" x="{x:.1f}" y="{y:.1f}">{escape(words)}</text>'


def chart(
    name: str,
    axis: TimeAxis,
    height: int,
    plot: Iterable[str],
    labels: Iterable[str],
    *,
    zooms: bool = True,
) -> str:
    """Put a chart together: `plot` is cut off at the plot's edges, and `labels` lie beside it."""
    ticks = "".join(
        f'<path d="M{axis.x(place):.1f} 0v6"/>{text(axis.x(place), 18, label, "middle")}'
        for place, label in axis.ticks()
    )
    box = f"{-LEFT} 0 {LEFT + WIDTH + RIGHT} {height + _AXIS_HEIGHT}"
    style = "chart zooms" if zooms else "chart"
    return (
        f'<svg class="{style}" role="img" aria-label="{escape(name)}" viewBox="{box}">'
        f'<svg class="plot" width="{WIDTH}" height="{height}">{"".join(plot)}</svg>'
        f'<g class="ticks" transform="translate(0 {height})">{ticks}</g>{"".join(labels)}</svg>'
    )
