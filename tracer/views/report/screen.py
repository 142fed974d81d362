"""A report as lines for a terminal. It gives up detail, the least important first, to fit."""

import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from tracer.analysis.report.results import Finding, Report
from tracer.analysis.report.verdict import BLIND
from tracer.text import format_duration, plural, printable
from tracer.views.report.sections import Section, remarks, scope, sections
from tracer.views.style import BLANK, Line, Style

ALL = sys.maxsize // 8
LOWER_BOUNDS = "Events are or may be missing, so totals are lower bounds (≥)."
REQUESTED = "Sizes of migrations are what was requested; less may have moved."
SIMULATED = "[simulated] "
# Notes whose cause `record` has already told of.
_SAID = ("notice", "partial-coverage", "text-log", "xnack-off", *BLIND)


class _Detail(NamedTuple):
    explained: int  # findings that get their evidence and advice
    rows: int  # of each table
    tables: int


_DETAILS = [
    *(_Detail(ALL, rows, ALL) for rows in (10, 5, 3)),
    *(_Detail(3, rows, ALL) for rows in (3, 2)),
    *(_Detail(3, 2, tables) for tables in (8, 7, 6, 5, 4)),
    *(_Detail(2, 2, tables) for tables in (4, 3)),
    *(_Detail(1, 2, tables) for tables in (4, 3)),
    *(_Detail(1, 1, tables) for tables in (3, 2, 1)),
]


def full(report: Report, *, width: int) -> list[Line]:
    return list(_lines(report, _Detail(ALL, ALL, ALL), width))


def fitted(report: Report, *, width: int, height: int) -> list[Line]:
    for detail in _DETAILS:
        lines = list(_lines(report, detail, width))
        if len(lines) <= height:
            return lines
    return [*lines[: height - 1], Line("The rest is in --full.", "aside")]


def short(report: Report, *, width: int) -> list[Line]:
    """The answer and the main totals, for the end of a recording."""
    told = any(report.summary == f"{note.title}." for note in report.notes)
    lines = [] if told else list(_answer(report, _Detail(1, 3, 1), width))
    if any(p.stalls or p.faults or p.migrations for p in report.processes):
        lines += _table(sections(report, 2)[0], width, wrap=False)
        lines += wrapped(LOWER_BOUNDS, width, "aside") if report.lower_bounds else []
    if kernels := [calls for process in report.processes for calls in process.kernels]:
        dispatches = plural(sum(calls.count for calls in kernels), "dispatch", "dispatches")
        total, most = (
            sum(calls.total_ns for calls in kernels),
            max(kernels, key=lambda calls: calls.total_ns),
        )
        text = f"Kernels: {dispatches} took {format_duration(total)}"
        text += f", most in {most.name}" if most.name else ""
        lines += wrapped(text, width, most=1)
    for label, text in remarks(report, 2)[:2]:
        lines += wrapped(f"{label}: {text}", width, hanging=2, most=2)
    for note in [note for note in report.notes if note.id not in _SAID][:3]:
        lines += wrapped(f"{note.title}. {note.advice}", width, hanging=2, most=3)
    return lines


def table(section: Section, *, width: int) -> list[Line]:
    return list(_table(section, width, wrap=True))


def _lines(report: Report, detail: _Detail, width: int) -> Iterator[Line]:
    everything = detail.rows == ALL
    yield from _answer(report, detail, width)
    yield BLANK
    yield from wrapped(scope(report), width, "aside", most=ALL if everything else 1)
    tables = sections(report, detail.rows)
    for number, section in enumerate(tables[: detail.tables]):
        yield from [BLANK] * bool(number)
        yield from _table(section, width, wrap=everything)
    found = remarks(report, detail.rows) if detail.tables > 3 else []
    asides = [LOWER_BOUNDS] * report.lower_bounds
    asides += [REQUESTED] * any(process.migrations for process in report.processes)
    if len(tables) > detail.tables or any(section.more for section in tables):
        asides += [] if everything else ["--full shows more."]
    yield from [BLANK] * bool(found or report.notes or asides)
    for label, text in found:
        yield from wrapped(f"{label}: {text}", width, hanging=2, most=ALL if everything else 2)
    notes = [note for note in report.notes if everything or report.summary != f"{note.title}."]
    shown = max(detail.rows, 2) + 1
    for note in notes[:shown]:
        parts = f"Note: {note.title.rstrip('.')}.", note.evidence * everything, note.advice
        most = ALL if everything else 3 if detail.rows > 1 else 1
        yield from wrapped(" ".join(filter(None, parts)), width, hanging=2, most=most)
    if len(notes) > shown:
        asides.insert(
            0, f"{plural(len(notes) - shown, 'more note is', 'more notes are')} in --full."
        )
    yield from wrapped(" ".join(asides), width, "aside")


def _answer(report: Report, detail: _Detail, width: int) -> Iterator[Line]:
    label = SIMULATED * report.simulated
    if not report.findings:
        yield from wrapped(label + report.summary, width, "strong")
        for note in report.notes:
            if report.summary == f"{note.title}.":
                yield from wrapped(f"{note.evidence} {note.advice}", width, indent=2)
        return
    shown = max(detail.explained, detail.rows + 2)
    for number, finding in enumerate(report.findings[:shown]):
        yield from wrapped(f"{label}{finding.title}. [{finding.id}]", width, "problem", hanging=2)
        if number < detail.explained:
            yield from _explanation(finding, detail.rows, width)
    if more := report.findings[shown:]:
        ids = ", ".join(dict.fromkeys(finding.id for finding in more))
        yield from wrapped(f"And {plural(len(more), 'more finding')}: {ids}", width, "problem")


def _explanation(finding: Finding, rows: int, width: int) -> Iterator[Line]:
    most = ALL if rows == ALL else 5
    yield from wrapped(f"Evidence: {finding.evidence}", width, indent=2, hanging=2, most=most)
    for text in finding.kernel_log[:rows]:
        yield from wrapped(
            f"Log: {text}", width, "aside", indent=2, hanging=2, most=ALL if rows == ALL else 1
        )
    yield from wrapped(f"Advice: {finding.advice}", width, indent=2, hanging=2)


def wrapped(
    text: str,
    width: int,
    style: Style = "plain",
    *,
    indent: int = 0,
    hanging: int = 0,
    most: int = ALL,
) -> list[Line]:
    lines = textwrap.wrap(
        printable(text[:4096]),
        width,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hanging),
        break_on_hyphens=False,
        max_lines=most,
        placeholder=" ...",
    )
    return [Line(line, style) for line in lines]


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 3) + "..."


def _widths(rows: Sequence[Sequence[str]], count: int, width: int) -> tuple[list[int], str]:
    """The columns and the gap between them. The widest, which holds names, gives way."""
    widths = [max(cell_len(row[column]) for row in rows) for column in range(count)]
    gap = (
        "  " if sum(sorted(widths)[:-1]) + min(max(widths), 18) + 2 * (count - 1) <= width else " "
    )
    for _ in range(3):
        excess, widest = sum(widths) + len(gap) * (count - 1) - width, widths.index(max(widths))
        if excess > 0 and widths[widest] > 14:
            widths[widest] = max(widths[widest] - excess, 14)
    return widths, gap


def _table(section: Section, width: int, *, wrap: bool) -> Iterator[Line]:
    count = len(section.headings)
    rows = [[printable(cell[:4096]) for cell in row] for row in (section.headings, *section.rows)]
    if section.more:
        rows[0][0] += f" (+{section.more:,})"
    widths, gap = _widths(rows, count, width)
    for number, row in enumerate(rows):
        cells, remark = [], "".join(row[count:])
        for text, room, align in zip(row, widths, section.align, strict=False):
            cut = _cut(text, room)
            if wrap and cut != text:
                remark = f"{text}; {remark}".removesuffix("; ")
            padding = " " * (room - cell_len(cut))
            cells.append(cut + padding if align == "<" else padding + cut)
        line = gap.join(cells)
        if remark and cell_len(line) + 2 + cell_len(remark) <= width:
            line, remark = f"{line}  {remark}", ""
        yield Line(line.rstrip(), "plain" if number else "strong")
        yield from wrapped(remark, width, "aside", indent=2, most=ALL if wrap else 1)
