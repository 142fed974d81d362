"""Puts the page together: the answer, the incidents, the charts and the tables."""

import base64
import hashlib
import html
from collections.abc import Iterator
from importlib import resources

from tracer.analysis import wording
from tracer.analysis.charts.results import Charts, HostChart, Stretch
from tracer.analysis.report.results import Finding, Incident, Report
from tracer.text import format_duration, plural
from tracer.views.report import background
from tracer.views.report.page import addresses, svg, timeline
from tracer.views.report.page.svg import TimeAxis, escape
from tracer.views.report.sections import sections
from tracer.views.report.table import Row, Section

MAX_ROWS = 50
_OPEN_INCIDENTS = 20  # any more are listed too, but folded away
_NOTEBOOK_HEIGHT = 800  # pixels


def render(report: Report) -> str:
    """Return the page of a report. It has charts if the analysis was asked to keep them."""
    tables = sections(report, MAX_ROWS)
    # Someone who asks for groups wants them before anything else.
    groups = [_table(tables.pop(0))] if report.groups else []
    charts = list(_charts(report, report.charts)) if report.charts else []
    body = [*_answer(report), *groups, *_findings(report), *_incidents(report), *charts]
    body += _details(report, tables)
    # The policy allows our own script alone, so no text from a recording could ever run.
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
    if charts:
        script = _resource("zoom.js")
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy += f"; script-src 'sha256-{digest}'"
        body.append(f'<div id="tip" hidden></div><script>{script}</script>')
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">\n'
        f"<title>kfd-tracer: {escape(wording.shorten(background.scope(report), 100))}</title>\n"
        f"<style>{_resource('page.css')}</style></head><body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def embedded(report: Report) -> str:
    """Return the page in a frame, so that its styles and script stay out of a notebook's."""
    page = html.escape(render(report))
    return (
        f'<iframe title="kfd-tracer report" sandbox="allow-scripts" height="{_NOTEBOOK_HEIGHT}" '
        f'style="width: 100%; border: 0" srcdoc="{page}"></iframe>'
    )


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _aside(text: str) -> str:
    return f'<p class="faint">{escape(text)}</p>'


def _labelled(label: str, text: str) -> str:
    return f"<p><b>{escape(label)}.</b> {escape(text)}</p>"


def _log(lines: tuple[str, ...]) -> str:
    text = "\n".join(map(escape, lines))
    return f"<pre>{text}</pre>" if lines else ""


def _left_out(count: int, noun: str, nouns: str) -> Iterator[str]:
    if count > 0:
        more = plural(count, f"more {noun}", f"more {nouns}")
        yield _aside(f"Not shown: {more}. Narrow the report with --pid, --job or --host.")


def _answer(report: Report) -> Iterator[str]:
    yield _aside(f"kfd-tracer: {wording.shorten(background.scope(report), 300)}")
    yield f"<h1>{escape(background.labelled(report, report.summary))}</h1>"
    if report.lower_bounds:
        yield f'<p class="alarm">{background.LOWER_BOUNDS}</p>'


def _findings(report: Report) -> Iterator[str]:
    for finding in report.findings[:MAX_ROWS]:
        yield _finding(finding, with_title=report.summary != f"{finding.title}.")
    yield from _left_out(len(report.findings) - MAX_ROWS, "finding", "findings")


def _finding(finding: Finding, *, with_title: bool) -> str:
    parts = [f"<code>{escape(finding.id)}</code>"]
    if finding.proven:
        parts.append('<span class="proven">Proven by the kernel</span>')
    if with_title:
        parts.append(f"<h3>{escape(finding.title)}.</h3>")
    parts.append(_labelled("Evidence", finding.evidence))
    parts.append(_log(finding.kernel_log))
    parts.append(_labelled("Advice", finding.advice))
    return f'<section class="finding">{"".join(parts)}</section>'


def _incidents(report: Report) -> Iterator[str]:
    if not report.incidents:
        return
    with_host = background.has_several_hosts(report)
    rows = [_incident(incident, with_host=with_host) for incident in report.incidents]
    first, others = rows[:_OPEN_INCIDENTS], rows[_OPEN_INCIDENTS:]
    yield "<h2>What happened, in order</h2>"
    yield f'<table class="incidents">{"".join(first)}</table>'
    if others:
        yield f"<details><summary>{plural(len(others), 'later incident')}</summary>"
        yield f'<table class="incidents">{"".join(others)}</table></details>'


def _incident(incident: Incident, *, with_host: bool) -> str:
    text = escape(background.incident_text(incident, with_host=with_host))
    if incident.lines:
        summary = f"{plural(len(incident.lines), 'line')} of the log"
        text += f"<details><summary>{summary}</summary>{_log(incident.lines)}</details>"
    date = escape(background.incident_time(incident))
    return f'<tr><td class="date">{date}</td><td>{text}</td></tr>'


def _charts(report: Report, charts: Charts) -> Iterator[str]:
    """Yield the charts, or nothing if there is nothing to draw."""
    axis = TimeAxis.spanning(charts.hosts)
    with_host = len(report.hosts) > 1
    drawn = []
    for chart in charts.hosts:
        picture = timeline.draw(axis, chart, report.incidents)
        if picture and with_host:
            drawn.append(f"<h3>{escape(chart.host.host or 'A log')}</h3>")
        if picture:
            drawn.append(picture)
            drawn += _left_out(chart.processes_left_out, "process", "processes")
    if not drawn:
        return
    yield f"<section><h2>{background.labelled(report, 'Timeline')}</h2>"
    yield _toolbar(axis, charts)
    yield from drawn
    if axis.zone:
        yield _aside(f"Times of day are in {axis.zone}.")
    yield from _left_out(charts.hosts_left_out, "host", "hosts")
    if charts.addresses:
        yield "<h2>Where the memory was</h2>"
        yield _aside(
            "Stripes along a row are memory going back and forth (ping-pong). Gaps between "
            "addresses are closed, and ranges that came back are enlarged."
        )
        for picture_of_memory in charts.addresses:
            yield from addresses.draw(axis, picture_of_memory, with_host=with_host)
        yield from _left_out(charts.addresses_left_out, "process", "processes")
    yield "</section>"


def _toolbar(axis: TimeAxis, charts: Charts) -> str:
    """Return the controls for zooming. They stay hidden unless the script runs."""
    places = {"Whole trace": Stretch(0, axis.length_ns)}
    stalls = [stall for chart in charts.hosts for stall in _stalls_on_axis(axis, chart)]
    if stalls:
        start_ns, end_ns = max(stalls, key=lambda stall: stall.end_ns - stall.start_ns)
        length_ns = end_ns - start_ns
        label = f"Longest stall ({format_duration(length_ns)})"
        places[label] = Stretch(start_ns - 2 * length_ns, end_ns + 2 * length_ns)
    buttons = "".join(f"<button {svg.at(when)}>{label}</button>" for label, when in places.items())
    return (
        f'<div id="zoom" data-axis="{escape(axis.settings())}" hidden>'
        f'<button id="back">Back</button>{buttons}<span id="showing"></span> '
        '<span class="faint">Drag across a chart to zoom, and point at it for details.</span></div>'
    )


def _stalls_on_axis(axis: TimeAxis, chart: HostChart) -> Iterator[Stretch]:
    for process in chart.processes:
        for stall in process.stalls:
            yield axis.stretch(chart.host, stall.start_ns, stall.end_ns)


def _details(report: Report, tables: list[Section]) -> Iterator[str]:
    counts = background.counts(report, MAX_ROWS)
    if tables or counts:
        yield "<h2>Totals</h2>"
        yield from map(_table, tables)
        yield from (_labelled(label, text) for label, text in counts)
        asides = ['What nobody measured is "?".']
        if any(process.migrations for process in report.processes):
            asides.append(background.REQUESTED)
        meanings = background.trigger_meanings(report)
        asides += (f"The trigger {trigger} means that {text}." for trigger, text in meanings)
        yield _aside(" ".join(asides))
    versions = background.versions(report, MAX_ROWS)
    if versions:
        yield "<h2>Software</h2>"
        yield from (_labelled(label, text) for label, text in versions)
    if report.notes:
        yield "<h2>Lost, or not seen</h2>"
    for note in report.notes:
        yield _labelled(note.title.rstrip("."), f"{note.evidence} {note.advice}")
        yield _log(note.kernel_log)


def _table(section: Section) -> str:
    styles = ["number" if heading.is_number else "name" for heading in section.headings]

    def line(tag: str, row: Row) -> str:
        pairs = zip(styles, row.cells, strict=True)
        cells = [f'<{tag} class="{style}">{escape(cell)}</{tag}>' for style, cell in pairs]
        if row.bar is not None:
            cells.append(f'<td class="bar"><i style="width: {100 * row.bar:.1f}%"></i></td>')
        cells.append(f'<{tag} class="remark">{escape(row.remark)}</{tag}>')
        return f"<tr>{''.join(cells)}</tr>"

    lines = []
    if section.rows:
        lines.append(line("th", Row([heading.text for heading in section.headings])))
        lines += (line("td", row) for row in section.rows)
    more = f"and {section.more:,} more" if section.more else ""
    for text in filter(None, [more, section.footer]):
        lines.append(f'<tr><td class="remark" colspan="{len(styles) + 1}">{escape(text)}</td></tr>')
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'
