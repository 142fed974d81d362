"""Two reports side by side. Pids differ between runs, so figures are compared, not processes."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from tracer.analysis import wording
from tracer.analysis.report import verdict
from tracer.analysis.report.figures import FIGURES, Figure
from tracer.analysis.report.results import Report
from tracer.views.report import screen
from tracer.views.report.sections import Section
from tracer.views.style import Line

MAX_KERNELS = 5
_ALWAYS = ("duration", "stalled", "faults", "migrated")
_EXACT = ("duration", "fault-p50", "fault-p99", "lost")  # that loss does not make lower bounds

_Row = tuple[str, Figure, float | None, float | None]


def to_dict(before: Report, after: Report) -> dict[str, Any]:
    def side(report: Report) -> dict[str, Any]:
        flags = {name: getattr(report, name) for name in ("complete", "lower_bounds", "simulated")}
        return {"summary": report.summary, **flags, "findings": _ids(report)}

    def table(rows: Iterator[_Row]) -> dict[str, Any]:
        return {name: {"unit": f.unit, "before": old, "after": new} for name, f, old, new in rows}

    return {
        "summary": _summary(before, after),
        "before": side(before),
        "after": side(after),
        "figures": table(_figures(before, after)),
        "counters": table(_counters(before, after)),
        "kernels": table(_kernels(before, after)),
    }


def lines(before: Report, after: Report, *, width: int) -> list[Line]:
    label = screen.SIMULATED * (before.simulated or after.simulated)
    found = screen.wrapped(
        label + _summary(before, after), width, "problem" if after.findings else "strong"
    )
    figures = [row for row in _figures(before, after) if row[2] or row[3] or row[0] in _ALWAYS]
    kernels = sorted(_kernels(before, after), key=lambda row: -abs((row[3] or 0) - (row[2] or 0)))
    for title, rows, limit in (
        ("Figure", figures, len(figures)),
        ("Counter", list(_counters(before, after)), 8),
        ("Time in kernel", kernels, MAX_KERNELS),
    ):
        cells = []
        for name, figure, old, new in rows[:limit]:
            bounded = title != "Counter" and name not in _EXACT
            values = [
                "≥" * (bounded and report.lower_bounds and value is not None) + figure.format(value)
                for report, value in ((before, old), (after, new))
            ]
            cells.append([name, *values, _change(old, new)])
        if cells:
            section = Section(
                [title, "Before", "After", "Change"], "<>>>", cells, len(rows) - len(cells)
            )
            found += [Line(""), *screen.table(section, width=width)]
    found.append(Line(""))
    for name, report in ("Before", before), ("After", after):
        found += screen.wrapped(f"{name}: {report.summary}", width, hanging=2)
    cautions = [screen.LOWER_BOUNDS] * (before.lower_bounds or after.lower_bounds)
    short, long = sorted(FIGURES["duration"].read(report) or 0 for report in (before, after))
    if long > 1.5 * short:
        cautions.append(
            "The two differ in length, so totals compare only if they cover the same work."
        )
    return found + screen.wrapped(" ".join(cautions), width, "aside")


def _ids(report: Report) -> list[str]:
    return list(dict.fromkeys(finding.id for finding in report.findings))


def _summary(before: Report, after: Report) -> str:
    old, new = _ids(before), _ids(after)
    # What could not be seen afterwards has not been shown to be gone.
    blind = {note.title for note in after.notes if note.id in verdict.BLIND} - {
        n.title for n in before.notes
    }
    groups = {
        "New": [id_ for id_ in new if id_ not in old],
        "Not seen, but could not have been" if blind else "Gone": [
            id_ for id_ in old if id_ not in new
        ],
        "Still there": [id_ for id_ in new if id_ in old],
    }
    parts = [f"{label}: {wording.listing(ids)}." for label, ids in groups.items() if ids]
    parts = parts or ["Neither has a finding."]
    for name, noun in ("stalled", "Time stalled"), ("migrated", "Migrated memory"):
        figure = FIGURES[name]
        was, now = figure.read(before), figure.read(after)
        if was is not None and now is not None and was != now:
            verb, least = "fell" if now < was else "rose", "at least " * after.lower_bounds
            parts.append(f"{noun} {verb} from {figure.format(was)} to {least}{figure.format(now)}.")
    return " ".join(parts)


def _figures(before: Report, after: Report) -> Iterator[_Row]:
    for name, figure in FIGURES.items():
        yield name, figure, figure.read(before), figure.read(after)


def _counters(before: Report, after: Report) -> Iterator[_Row]:
    sides: list[dict[str, float]] = [{}, {}]
    units = {}
    for side, report in zip(sides, (before, after), strict=True):
        for counter in (counter for host in report.hosts for counter in host.counters):
            units[counter.name] = counter.unit
            if counter.total is not None:
                side[counter.name] = side.get(counter.name, 0) + counter.total
    for name, unit in units.items():
        figure = FIGURES["duration" if unit == "ns" else "faults"]
        yield name, figure, sides[0].get(name), sides[1].get(name)


def _kernels(before: Report, after: Report) -> Iterator[_Row]:
    old, new = Counter[str](), Counter[str]()
    for side, report in (old, before), (new, after):
        for calls in (calls for process in report.processes for calls in process.kernels):
            side[calls.name or "(unnamed)"] += calls.total_ns
    for name in {**old, **new}:
        yield name, FIGURES["kernel-time"], old[name] if old else None, new[name] if new else None


def _change(old: float | None, new: float | None) -> str:
    if old is None or new is None:
        return ""
    if old == new or not old:
        return "same" if old == new else "new"
    percent = 100 * (new - old) / old
    percent = max(percent, -99.9) if new else percent
    if percent >= 900:
        return f"{new / old:,.0f} times"
    return f"{percent:+.{1 if abs(percent) < 10 or (new and percent < -99) else 0}f}%"
