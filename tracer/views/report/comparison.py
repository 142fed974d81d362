"""Two reports side by side. Pids differ between runs, so figures are compared, not processes.

A finding that is missing afterwards is called gone only if the second trace could have seen it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tracer.analysis import wording
from tracer.analysis.report.figures import FIGURES, Figure
from tracer.analysis.report.results import Report
from tracer.logs.incident import IDS as INCIDENT_IDS
from tracer.records.coverage import PROCESS_FIGURES
from tracer.views.report import layout
from tracer.views.report.background import LOWER_BOUNDS, SIMULATED
from tracer.views.report.layout import wrapped
from tracer.views.report.table import AT_LEAST, Column, Section, tabulate
from tracer.views.style import BLANK, Line

MAX_COUNTERS = 8
MAX_KERNELS = 5
_ALWAYS_SHOWN = ("duration", "stalled", "faults", "migrated")
_UNHARMED_BY_LOSS = ("duration", "fault-p50", "fault-p99", "lost")
_HEADLINES = {"stalled": "Time stalled", "migrated": "Migrated memory"}
_UNEQUAL_LENGTHS = 1.5  # from this ratio on
# The findings that the driver's events for a whole GPU show, and the figure that counts those.
_COUNTED_BY = {"gpu-reset": "resets", "vm-fault": "vm-faults", "throttled": "throttles"}
# The findings that page faults and migrations show. Any other is shown by stalls.
_PAGING_FINDINGS = ("ping-pong", "cpu-fault-storm")
_PAGING = ("faults", "migrations")


class _Pair(NamedTuple):
    """One figure of both reports. `can_lose` says that lost events make it a lower bound."""

    name: str
    figure: Figure
    before: float | None
    after: float | None
    can_lose: bool


class _Fates(NamedTuple):
    """What became of each finding. The `unseen` are missing, but could not have been seen."""

    new: list[str]
    gone: list[str]
    unseen: list[str]
    remaining: list[str]


def to_dict(before: Report, after: Report) -> dict[str, Any]:
    """Return what `diff --json` prints."""

    def side(report: Report) -> dict[str, Any]:
        return {
            "summary": report.summary,
            "complete": report.complete,
            "lower_bounds": report.lower_bounds,
            "simulated": report.simulated,
            "findings": _ids(report),
            "blind_spots": list(dict.fromkeys(spot.id for spot in report.blind_spots)),
        }

    def table(pairs: Iterator[_Pair]) -> dict[str, Any]:
        return {
            pair.name: {"unit": pair.figure.unit, "before": pair.before, "after": pair.after}
            for pair in pairs
        }

    return {
        "summary": _summary(before, after),
        **_fates(before, after)._asdict(),
        "before": side(before),
        "after": side(after),
        "figures": table(_figures(before, after)),
        "counters": table(_counters(before, after)),
        "kernels": table(_kernels(before, after)),
    }


def lines(before: Report, after: Report, *, width: int) -> list[Line]:
    """Return the comparison for a terminal that is `width` columns wide."""
    summary = _summary(before, after)
    if before.simulated or after.simulated:
        summary = SIMULATED + summary
    is_bad = after.findings or _fates(before, after).unseen
    found = wrapped(summary, width, "problem" if is_bad else "strong")
    for section in _sections(before, after):
        if section.rows:
            found += [BLANK, *layout.table(section, width)]
    found.append(BLANK)
    found += wrapped(f"Before: {before.summary}", width, hanging=2)
    found += wrapped(f"After: {after.summary}", width, hanging=2)
    return found + wrapped(" ".join(_cautions(before, after)), width, "aside")


def _sections(before: Report, after: Report) -> Iterator[Section]:
    def spell(pair: _Pair, value: float | None, report: Report) -> str:
        text = pair.figure.format(value)
        if pair.can_lose and value is not None and (report.lower_bounds or _misses_some(report)):
            return AT_LEAST + text
        return text

    def change(pair: _Pair) -> str:
        if pair.figure is FIGURES["findings"] and _fates(before, after).unseen:
            return ""
        if pair.can_lose and not _is_change_known(pair, before, after):
            return ""
        return _change(pair.before, pair.after)

    def section(title: str, pairs: Sequence[_Pair], limit: int) -> Section:
        columns: list[Column[_Pair]] = [
            Column(title, lambda pair: pair.name, is_number=False),
            Column("Before", lambda pair: spell(pair, pair.before, before)),
            Column("After", lambda pair: spell(pair, pair.after, after)),
            Column("Change", change),
        ]
        return tabulate(pairs, columns, limit)

    figures = [
        pair
        for pair in _figures(before, after)
        if pair.before or pair.after or pair.name in _ALWAYS_SHOWN
    ]
    kernels = list(_kernels(before, after))
    kernels.sort(key=lambda pair: -abs((pair.after or 0) - (pair.before or 0)))
    yield section("Figure", figures, len(figures))
    yield section("Counter", list(_counters(before, after)), MAX_COUNTERS)
    yield section("Time in GPU kernel", kernels, MAX_KERNELS)


def _cautions(before: Report, after: Report) -> Iterator[str]:
    if before.lower_bounds or after.lower_bounds:
        yield LOWER_BOUNDS
    shorter, longer = sorted(FIGURES["duration"].read(report) or 0 for report in (before, after))
    if longer > _UNEQUAL_LENGTHS * shorter:
        yield "The two differ in length, so totals compare only if they cover the same work."


def _ids(report: Report) -> list[str]:
    return list(dict.fromkeys(finding.id for finding in report.findings))


def _fates(before: Report, after: Report) -> _Fates:
    old, new = _ids(before), _ids(after)
    missing = [id_ for id_ in old if id_ not in new]
    gone = [id_ for id_ in missing if _could_have_seen(id_, before, after)]
    return _Fates(
        new=[id_ for id_ in new if id_ not in old],
        gone=gone,
        unseen=[id_ for id_ in missing if id_ not in gone],
        remaining=[id_ for id_ in new if id_ in old],
    )


def _could_have_seen(id_: str, before: Report, after: Report) -> bool:
    """Return whether the second trace would show a finding of the first, were it still there."""
    if id_ in INCIDENT_IDS:
        if id_ in _COUNTED_BY and FIGURES[_COUNTED_BY[id_]].read(after) is not None:
            return True
        return bool(after.hosts) and all(host.kernel_log_read for host in after.hosts)
    if _may_have_lost(after, _PAGING if id_ in _PAGING_FINDINGS else ("stalls",)):
        return False
    # What the kernel's probes found cannot be seen again without them.
    proven_ns = sum(f.cost_ns or 0 for f in before.findings if f.id == id_ and f.proven)
    if proven_ns and 2 * _unproven_ns(after) >= proven_ns:
        return False
    # The first trace found it without the kinds of event that it left out, so those do not matter.
    not_needed = {
        figure
        for spot in before.blind_spots
        if spot.id == "not-recorded"
        for figure in spot.figures
    }
    return all(not_needed.issuperset(spot.figures) for spot in after.blind_spots)


def _unproven_ns(report: Report) -> int:
    """Return the time in stalls of which the kernel named no cause."""
    return sum(
        (process.stalled_ns or 0) - sum(cause.stalled_ns for cause in process.causes)
        for process in report.processes
    )


def _may_have_lost(report: Report, needs: Sequence[str]) -> bool:
    """Return whether loss may hide some of the events that `needs` names, as in `Figure.needs`."""
    if "stalls" in needs and any(process.unmeasured_stalls for process in report.processes):
        return True
    kinds = {PROCESS_FIGURES[name].kind for name in needs}
    return bool(kinds) and any(
        loss.kinds is None or not kinds.isdisjoint(loss.kinds) for loss in report.losses
    )


def _misses_some(report: Report) -> bool:
    """Return whether a report's totals leave out processes or hosts that it could not see.

    A kind of event that was not recorded is different: its figures are None.
    """
    return any(spot.id not in ("not-recorded", "log-only") for spot in report.blind_spots)


def _is_change_known(pair: _Pair, before: Report, after: Report) -> bool:
    """Return False if a figure may only seem to have changed, because one trace saw less."""
    if pair.before is None or pair.after is None:
        return False
    lower = before if pair.after > pair.before else after
    return not _misses_some(lower) and not _may_have_lost(lower, pair.figure.needs)


def _summary(before: Report, after: Report) -> str:
    fates = _fates(before, after)
    groups = {
        "New": fates.new,
        "Gone": fates.gone,
        "Cannot tell, because the second trace could not have shown it": fates.unseen,
        "Still there": fates.remaining,
    }
    sentences = [f"{label}: {wording.listing(ids)}." for label, ids in groups.items() if ids]
    if not sentences:
        sentences.append("Neither has a finding.")
    for name, noun in _HEADLINES.items():
        figure = FIGURES[name]
        was, now = figure.read(before), figure.read(after)
        pair = _Pair(name, figure, was, now, can_lose=True)
        if was != now and _is_change_known(pair, before, after):
            verb = "fell" if (now or 0) < (was or 0) else "rose"
            is_bound = _may_have_lost(after, figure.needs) or not after.complete
            least = "at least " if is_bound and now else ""
            sentences.append(
                f"{noun} {verb} from {figure.format(was)} to {least}{figure.format(now)}."
            )
    for which, report in ("first", before), ("second", after):
        reasons = dict.fromkeys(spot.reason for spot in report.blind_spots if spot.id != "log-only")
        sentences += (f"In the {which} trace: {reason}." for reason in reasons)
    if fates.unseen and after.losses:
        sentences.append("The second trace lost events.")
    if fates.unseen and _unproven_ns(after) and any(found.proven for found in before.findings):
        sentences.append("The second trace has stalls with no proven cause: record it as root.")
    return " ".join(sentences)


def _figures(before: Report, after: Report) -> Iterator[_Pair]:
    for name, figure in FIGURES.items():
        can_lose = name not in _UNHARMED_BY_LOSS
        yield _Pair(name, figure, figure.read(before), figure.read(after), can_lose)


def _counters(before: Report, after: Report) -> Iterator[_Pair]:
    old: dict[str, float] = {}
    new: dict[str, float] = {}
    units = {}
    for totals, report in (old, before), (new, after):
        for counter in (counter for host in report.hosts for counter in host.counters):
            units[counter.name] = counter.unit
            if counter.total is not None:
                totals[counter.name] = totals.get(counter.name, 0) + counter.total
    for name, unit in units.items():
        figure = FIGURES["duration" if unit == "ns" else "faults"]  # for its unit alone
        yield _Pair(name, figure, old.get(name), new.get(name), can_lose=False)


def _kernels(before: Report, after: Report) -> Iterator[_Pair]:
    """Yield the time in each kernel. It is unknown for a report that has no kernels at all."""
    old, new = _time_in_kernels(before), _time_in_kernels(after)
    for name in {**old, **new}:
        times = old[name] if old else None, new[name] if new else None
        yield _Pair(name, FIGURES["kernel-time"], *times, can_lose=True)


def _time_in_kernels(report: Report) -> Counter[str]:
    times = Counter[str]()
    for process in report.processes:
        for calls in process.kernels:
            times[calls.name or "(unnamed)"] += calls.total_ns
    return times


def _change(old: float | None, new: float | None) -> str:
    if old is None or new is None:
        return ""
    if old == new:
        return "same"
    if old == 0:
        return "new"
    if new == 0:
        return "-100%"
    if new / old >= 10:
        return f"{new / old:,.0f} times"
    # Only what is all gone may read as -100%.
    percent = max(100 * (new - old) / old, -99.9)
    if abs(percent) < 10 or percent < -99:
        return f"{percent:+.1f}%"
    return f"{percent:+.0f}%"
