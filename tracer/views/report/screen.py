"""A report as lines for a terminal.

The answer comes first, then the incidents in order, the tables, and what could not be seen. To fit
a screen, the report is laid out again and again with less detail, giving up the least important
first.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracer.analysis.report.results import Finding, Incident, Report
from tracer.text import format_duration, plural
from tracer.views.report import background, layout, stall_tables
from tracer.views.report.background import LOWER_BOUNDS, REQUESTED, Remark
from tracer.views.report.layout import ALL, wrapped
from tracer.views.report.sections import sections
from tracer.views.report.subjects import Subjects
from tracer.views.style import BLANK, Line

# Notes whose cause `record` has already told of.
_SAID = ("notice", "text-log", "xnack-off", "no-driver", "no-privilege")
_LINES_OF_EVIDENCE = 5


class _Detail(NamedTuple):
    """How much of each part is shown."""

    explained: int = ALL  # findings that get their evidence and advice
    rows: int = ALL  # of each table
    tables: int = ALL
    incidents: int = ALL
    log_lines: int = ALL  # of each finding

    @property
    def is_full(self) -> bool:
        return self.rows == ALL

    def lines(self, most: int) -> int:
        """Return how many lines a sentence may take, if `most` is its limit on a screen."""
        return ALL if self.is_full else most


# From the most detail to the least.
_DETAILS = [
    *(_Detail(ALL, rows, ALL, incidents=20, log_lines=rows) for rows in (10, 5, 3)),
    *(_Detail(3, rows, ALL, incidents=12, log_lines=rows) for rows in (3, 2)),
    *(_Detail(3, 2, tables, incidents=8, log_lines=1) for tables in (8, 7, 6, 5, 4)),
    *(_Detail(2, 2, tables, incidents=8, log_lines=1) for tables in (4, 3)),
    *(_Detail(1, 2, tables, incidents=6, log_lines=1) for tables in (4, 3)),
    *(_Detail(1, 1, tables, incidents=4, log_lines=1) for tables in (3, 2)),
    *(_Detail(1, 1, tables, incidents=4, log_lines=0) for tables in (1, 0)),
    _Detail(1, 1, 0, incidents=2, log_lines=0),
    _Detail(1, 1, 1, incidents=0, log_lines=0),
]
# With groups, their rows are the last thing to go.
_GROUPED_DETAILS = [
    detail
    for rows in (10, 5, 3, 2, 1)
    for detail in (
        _Detail(3, rows, ALL, incidents=12, log_lines=1),
        _Detail(1, rows, 2, incidents=8, log_lines=0),
        _Detail(0, rows, 1, incidents=4, log_lines=0),
        _Detail(0, rows, 1, incidents=0, log_lines=0),
    )
]
_SHORT = _Detail(explained=1, rows=3, tables=1, incidents=0, log_lines=3)


def full(report: Report, *, width: int) -> list[Line]:
    """Return all of a report, in lines of at most `width` columns."""
    return list(_lines(report, _Detail(), width))


def fitted(report: Report, *, width: int, height: int) -> list[Line]:
    """Return as much of a report as fits in `height` lines."""
    for detail in _GROUPED_DETAILS if report.groups else _DETAILS:
        lines = list(_lines(report, detail, width))
        if len(lines) <= height:
            return lines
    warning = f"{LOWER_BOUNDS} " if report.lower_bounds else ""
    last = wrapped(f"{warning}The rest is in --full.", width, "aside")
    return [*lines[: max(height - len(last), 1)], *last]


def short(report: Report, *, width: int) -> list[Line]:
    """Return the answer and the main totals, for the end of a recording."""
    lines: list[Line] = []
    if not any(_is_answer(report, note) for note in report.notes if note.id in _SAID):
        lines += _answer(report, _SHORT, width)
    if any(p.stalls or p.faults or p.migrations for p in report.processes):
        totals = stall_tables.processes(Subjects(report, fold_healthy=True), 2)
        lines += layout.table(totals, width, keep_all=False)
        if report.lower_bounds:
            lines += wrapped(LOWER_BOUNDS, width, "aside")
    lines += wrapped(_kernels_sentence(report), width, most=1)
    lines += _remarks(background.counts(report, 2)[:2], width, most=2)
    notes = [note for note in report.notes if note.id not in _SAID and not _is_answer(report, note)]
    for note in notes[:3]:
        lines += wrapped(f"{note.title}. {note.advice}", width, hanging=2, most=3)
    return lines


def _kernels_sentence(report: Report) -> str:
    kernels = [calls for process in report.processes for calls in process.kernels]
    if not kernels:
        return ""
    dispatches = plural(sum(calls.count for calls in kernels), "dispatch", "dispatches")
    text = f"Kernels: {dispatches} took {format_duration(sum(c.total_ns for c in kernels))}"
    longest = max(kernels, key=lambda calls: calls.total_ns)
    return f"{text}, most in {longest.name}" if longest.name else text


def _lines(report: Report, detail: _Detail, width: int) -> Iterator[Line]:
    tables = sections(report, detail.rows, fold_healthy=not detail.is_full)
    drawn = [
        list(layout.table(section, width, keep_all=detail.is_full))
        for section in tables[: detail.tables]
    ]
    answer = list(_answer(report, detail, width))
    groups: list[Line] = []
    if report.groups:  # whoever asks for them wants them before any finding
        groups = [*_summary(report, width), BLANK, *drawn.pop(0)]
        answer = list(_findings(report, detail, width))
    scope = wrapped(background.scope(report), width, "aside", most=detail.lines(1))
    is_cut = len(tables) > detail.tables or any(section.more for section in tables)
    paragraphs = [
        groups,
        answer,
        list(_incidents(report, detail, width)),
        scope + (drawn.pop(0) if drawn else []),
        *drawn,
        list(_closing(report, detail, width, is_cut=is_cut)),
    ]
    for number, paragraph in enumerate(filter(None, paragraphs)):
        if number:
            yield BLANK
        yield from paragraph


def _is_answer(report: Report, note: Finding) -> bool:
    """Return whether a note is the report's summary, as when nothing at all could be seen."""
    return report.summary == f"{note.title}."


def _summary(report: Report, width: int) -> list[Line]:
    return wrapped(background.labelled(report, report.summary), width, "strong")


def _answer(report: Report, detail: _Detail, width: int) -> Iterator[Line]:
    if not report.findings:
        yield from _summary(report, width)
        for note in report.notes:
            if _is_answer(report, note):
                yield from wrapped(f"{note.evidence} {note.advice}", width, indent=2)
        return
    # Around the worst findings, the summary may say how the job ended and what was not traced.
    before, _, after = report.summary.partition(f"{report.findings[0].title}.")
    for finding in report.findings[1:2]:
        after = after.replace(f"{finding.title}.", "")
    yield from wrapped(before.strip(), width, "strong")
    yield from _findings(report, detail, width)
    yield from wrapped(after.strip(), width, "warning")


def _findings(report: Report, detail: _Detail, width: int) -> Iterator[Line]:
    shown = max(detail.explained, detail.rows + 2) if detail.explained else 1
    for number, finding in enumerate(report.findings[:shown]):
        title = background.labelled(report, f"{finding.title}. [{finding.id}]")
        if finding.proven:
            title += " [proven]"
        yield from wrapped(title, width, "problem", hanging=2)
        if number < detail.explained:
            yield from _explanation(finding, detail, width)
    others = report.findings[shown:]
    if others:
        ids = ", ".join(dict.fromkeys(finding.id for finding in others))
        yield from wrapped(f"And {plural(len(others), 'more finding')}: {ids}", width, "problem")


def _explanation(finding: Finding, detail: _Detail, width: int) -> Iterator[Line]:
    most = detail.lines(_LINES_OF_EVIDENCE)
    yield from wrapped(f"Evidence: {finding.evidence}", width, indent=2, hanging=2, most=most)
    most = detail.lines(2 if detail.log_lines > 2 else 1)
    yield from _log_lines(finding.kernel_log[: detail.log_lines], width, most, indent=2)
    yield from wrapped(f"Advice: {finding.advice}", width, indent=2, hanging=2)


def _log_lines(texts: Sequence[str], width: int, most: int, *, indent: int) -> Iterator[Line]:
    for text in texts:
        yield from wrapped(f"Log: {text}", width, "aside", indent=indent, hanging=2, most=most)


def _incidents(report: Report, detail: _Detail, width: int) -> Iterator[Line]:
    """List the incidents. Of too many, the first show how it began and the last how it ended."""
    incidents = report.incidents
    if not incidents or not detail.incidents:
        return
    yield Line("What happened, in order", "strong")
    left_out = max(len(incidents) - detail.incidents, 0)
    first = detail.incidents // 2 if left_out else len(incidents)
    quoted = {text for finding in report.findings for text in finding.kernel_log}
    with_host = background.has_several_hosts(report)
    has_times = any(incident.time_ns is not None or incident.stamp for incident in incidents)

    def listed(incident: Incident) -> Iterator[Line]:
        text = background.incident_text(incident, with_host=with_host)
        if has_times:
            text = f"{background.incident_time(incident)}  {text}"
        yield from wrapped(text, width, indent=2, hanging=2, most=detail.lines(3))
        if detail.is_full and not quoted.issuperset(incident.lines):
            yield from _log_lines(incident.lines, width, ALL, indent=4)

    for incident in incidents[:first]:
        yield from listed(incident)
    if left_out:
        yield Line(f"  ... and {left_out:,} more, which --full lists", "aside")
    for incident in incidents[first + left_out :]:
        yield from listed(incident)


def _closing(report: Report, detail: _Detail, width: int, *, is_cut: bool) -> Iterator[Line]:
    """Yield the remarks, the notes on what could not be seen, and how to read the figures."""
    if detail.tables > 3:
        yield from _remarks(background.counts(report, detail.rows), width, detail.lines(2))
    if detail.tables > 1:
        yield from _remarks(background.versions(report, detail.rows), width, detail.lines(3))
    notes = [note for note in report.notes if detail.is_full or not _is_answer(report, note)]
    shown = max(detail.rows, 2) + 1
    for note in notes[:shown]:
        evidence = note.evidence if detail.is_full else ""
        text = " ".join(filter(None, [f"Note: {note.title.rstrip('.')}.", evidence, note.advice]))
        yield from wrapped(text, width, hanging=2, most=detail.lines(3 if detail.rows > 1 else 1))
        yield from _log_lines(note.kernel_log[: detail.log_lines], width, detail.lines(1), indent=2)
    asides = []
    if len(notes) > shown:
        asides.append(f"{plural(len(notes) - shown, 'more note is', 'more notes are')} in --full.")
    if report.lower_bounds:
        asides.append(LOWER_BOUNDS)
    if any(process.migrations for process in report.processes):
        asides.append(REQUESTED)
    if detail.is_full:
        meanings = background.trigger_meanings(report)
        asides += (f"The trigger {trigger} means that {text}." for trigger, text in meanings)
    elif is_cut or (report.incidents and not detail.incidents):
        asides.append("--full shows more.")
    yield from wrapped(" ".join(asides), width, "aside")


def _remarks(remarks: Sequence[Remark], width: int, most: int) -> Iterator[Line]:
    for label, text in remarks:
        yield from wrapped(f"{label}: {text}", width, hanging=2, most=most)
