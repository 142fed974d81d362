"""Draws one host's timeline: a row each for incidents, marks, stalls and rates."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracer.analysis import cause_words, wording
from tracer.analysis.charts.results import (
    HostChart,
    MarkBand,
    MarkRow,
    ProcessChart,
    Series,
    StallBar,
    Stretch,
)
from tracer.analysis.mark_words import spell_mark
from tracer.analysis.report.results import Incident
from tracer.text import SECOND_NS, format_duration, format_size, plural
from tracer.views import phrases
from tracer.views.report.page import svg
from tracer.views.report.page.svg import TimeAxis

MAX_INCIDENTS = 1000
_SAME_BOOT_NS = 30 * SECOND_NS  # how far the wall clock may drift within one boot
_MAX_INCIDENT_LINES = 20  # that are drawn down through every row
_BAR_HEIGHT, _RATE_HEIGHT, _GAP = 16, 36, 6
_LABEL_LETTERS = 24


class _Rate(NamedTuple):
    """How a series is shown. `unit` is "ns", "bytes" or "count"."""

    label: str
    style: str
    unit: str


_RATES = {
    "kernel_ns": _Rate("Time in GPU kernels", "kernel", "ns"),
    "faults": _Rate("GPU page faults", "fault", "count"),
    "to_gpu": _Rate("Migrated to GPUs", "to-gpu", "bytes"),
    "to_host": _Rate("Migrated to the host", "to-host", "bytes"),
    "pgmigrate_success": _Rate("Host: pages moved", "host", "count"),
    "pgsteal": _Rate("Host: pages reclaimed", "host", "count"),
    "numa_pte_updates": _Rate("Host: NUMA page scans", "host", "count"),
}
_TIME_STALLED = _Rate("Stopped", "stalled", "ns")
_FORMATS: dict[str, Callable[[float], str]] = {
    "ns": format_duration,
    "bytes": format_size,
    "count": lambda count: f"{max(count, 1):,.0f}",
}


def draw(axis: TimeAxis, chart: HostChart, incidents: Sequence[Incident]) -> str | None:
    """Return the timeline as SVG, or None if it would be empty. `incidents` are any host's."""
    timeline = _Timeline(axis, chart)
    timeline.add_incidents([found for found in incidents if _is_on(chart, found)])
    for process in chart.processes:
        for row in process.marks:
            timeline.add_marks(process, row)
        if process.stalls:
            timeline.add_stalls(process)
    for series in chart.series:
        timeline.add_rate(series)
    return timeline.finish()


def _is_on(chart: HostChart, incident: Incident) -> bool:
    """Return whether an incident belongs to this boot of a host, and has a place on its chart."""
    host = chart.host
    if incident.host != host.host or incident.time_ns is None:
        return False
    if incident.unix_ns is not None and host.start_unix_ns is not None:
        boot_unix_ns = host.start_unix_ns - (host.start_ns or 0)
        if abs(incident.unix_ns - incident.time_ns - boot_unix_ns) > _SAME_BOOT_NS:
            return False
    return any(when.start_ns <= incident.time_ns <= when.end_ns for when in chart.traced)


class _Timeline:
    """Adds rows from the top down."""

    def __init__(self, axis: TimeAxis, chart: HostChart) -> None:
        self._axis, self._chart = axis, chart
        self._y = 0
        self._plot: list[str] = []
        self._labels: list[str] = []
        self._incident_times: list[Stretch] = []

    def add_incidents(self, incidents: Sequence[Incident]) -> None:
        timed = [(found, found.time_ns) for found in incidents if found.time_ns is not None]
        if not timed:
            return
        scale = f"{len(timed):,} in all"
        if len(timed) > MAX_INCIDENTS:
            scale = f"first {MAX_INCIDENTS:,} of {len(timed):,}"
        y = self._add_row("Incidents", scale, _BAR_HEIGHT)
        for incident, time_ns in timed[:MAX_INCIDENTS]:
            when = self._stretch(time_ns, time_ns)
            tip = f"{self._axis.say(when.start_ns)}: {phrases.incident(incident)}"
            self._plot.append(svg.span(self._axis, when, "incident", y, _BAR_HEIGHT, tip))
            self._incident_times.append(when)

    def add_marks(self, process: ProcessChart, row: MarkRow) -> None:
        scale = f"{row.count:,} in all"
        if len(row.bands) < row.count:
            scale = f"{len(row.bands):,} longest of {row.count:,}"
        y = self._add_row(f"{_owner(process)}: {row.name}", scale, _BAR_HEIGHT)
        for band, shade in zip(row.bands, itertools.cycle(("band", "band other"))):
            when = self._stretch(band.start_ns, band.end_ns)
            name = spell_mark(row.name, band.values)
            style = "band stopped" if band.stalled_ns else shade
            tip = self._mark_tip(name, band, when)
            self._plot.append(svg.span(self._axis, when, style, y, _BAR_HEIGHT, tip, name))

    def add_stalls(self, process: ProcessChart) -> None:
        total = format_duration(process.process.stalled_ns)
        label = f"{_owner(process)} {process.process.name or ''}"
        y = self._add_row(label, f"stopped {total}", _BAR_HEIGHT)
        if process.time_stalled:
            series = process.time_stalled
            self._add_area(series, _TIME_STALLED, series.step_ns, y, _BAR_HEIGHT)
        for stall in process.stalls:
            when = self._stretch(stall.start_ns, stall.end_ns)
            tip = self._stall_tip(stall, when)
            self._plot.append(svg.span(self._axis, when, "stall", y, _BAR_HEIGHT, tip))

    def add_rate(self, series: Series) -> None:
        peak = max(series.values)
        if peak <= 0:
            return
        rate = _RATES[series.name]
        scale = f"up to {_FORMATS[rate.unit](peak)} in {format_duration(series.step_ns)}"
        y = self._add_row(rate.label, scale, _RATE_HEIGHT)
        self._add_area(series, rate, peak, y, _RATE_HEIGHT)

    def finish(self) -> str | None:
        if not self._y:
            return None
        height = self._y - _GAP
        for gap in self._gaps():
            self._plot.append(svg.span(self._axis, gap, "untraced", 0, height, "Not traced"))
        if len(self._incident_times) <= _MAX_INCIDENT_LINES:
            for when in self._incident_times:
                self._plot.append(svg.span(self._axis, when, "incident-line", 0, height, ""))
        return svg.chart("Timeline", self._axis, height, self._plot, self._labels)

    def _stretch(self, start_ns: int, end_ns: int) -> Stretch:
        return self._axis.stretch(self._chart.host, start_ns, end_ns)

    def _gaps(self) -> list[Stretch]:
        """Return the parts of the axis that no recording of this host covers."""
        edges = [0]
        for when in self._chart.traced:
            edges += self._stretch(*when)
        edges.append(self._axis.length_ns)
        gaps = map(Stretch, edges[::2], edges[1::2])
        return [gap for gap in gaps if gap.end_ns > gap.start_ns]

    def _add_row(self, label: str, scale: str, height: int) -> int:
        """Draw an empty row, and return where its top is."""
        y, self._y = self._y, self._y + height + _GAP
        baseline = y + height / 2 + 4
        self._plot.append(svg.lane(y, height))
        self._labels.append(svg.text(-8, baseline, wording.shorten(label, _LABEL_LETTERS), "end"))
        self._labels.append(svg.text(svg.WIDTH + 8, baseline, scale, "faint"))
        return y

    def _add_area(self, series: Series, rate: _Rate, peak: float, y: int, height: int) -> None:
        """Draw a series as columns. Neighbours of the same height are one."""
        bottom = y + height
        tops = [bottom - max(round(height * v / peak), 1) if v > 0 else None for v in series.values]
        outline, left = [], 0
        for top, run in itertools.groupby(tops):
            right = left + len(list(run))
            if top is not None:
                outline.append(f"M{left} {bottom}V{top}H{right}V{bottom}")
            left = right
        values = " ".join(f"{value:.4g}" for value in series.values)
        attributes = (
            f' data-row="{y} {height}" data-name="{rate.label}" data-unit="{rate.unit}"'
            f' data-values="{values}"'
        )
        columns = len(series.values)
        when = self._stretch(series.start_ns, series.start_ns + columns * series.step_ns)
        path = f'<path class="area {rate.style}" d="{"".join(outline)}"/>'
        self._plot.append(svg.layer(self._axis, when, columns, path, attributes))

    def _mark_tip(self, name: str, band: MarkBand, when: Stretch) -> str:
        tip = f"{name} at {self._axis.say(when.start_ns)}"
        if band.end_ns > band.start_ns:
            tip += f" took {format_duration(band.end_ns - band.start_ns)}"
        if band.stalled_ns:
            tip += f", and was stopped for {format_duration(band.stalled_ns)} of it"
        return tip

    def _stall_tip(self, stall: StallBar, when: Stretch) -> str:
        length = format_duration(stall.end_ns - stall.start_ns)
        tip = f"Stopped for {length} at {self._axis.say(when.start_ns)}"
        if stall.cause:
            tip += f" by {cause_words.describe(stall.cause)}"
        details = ["+".join(stall.triggers)]
        if stall.retries:
            details.append(plural(stall.retries, "retry", "retries"))
        return f"{tip}. Trigger: {', '.join(details)}"


def _owner(chart: ProcessChart) -> str:
    process = chart.process
    if process.rank is None:
        return str(process.pid)
    return f"rank {process.rank}, {process.pid}"
