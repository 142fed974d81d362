"""The totals of each job, host, cause or day, and the sentences that lead such a report.

A process's time is charged first to the causes that the kernel named, then to the findings that
give a likely one, and what is left is unexplained. So a group's causes add up to its time.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from tracer import records
from tracer.analysis import cause_words, wording
from tracer.analysis.findings.facts import Facts, ProcessFacts
from tracer.analysis.processes import Machine
from tracer.analysis.report.results import Group, HostReport, Incident, ProcessReport, Report
from tracer.analysis.totals.causes import NO_CAUSE, StallCauses
from tracer.analysis.totals.days import MAX_DAYS, Days, day_name, day_of
from tracer.analysis.totals.tables import pick
from tracer.text import format_duration, plural

GROUPINGS = ("job", "host", "cause", "day")
UNEXPLAINED = "unexplained"
SEVERAL = "several"  # of one process, whose stalls fell on more than one day

# The findings that give a likely cause for stalls, and how to say it.
_LIKELY = {
    "host-memory-stalls": "the host's memory management",
    "numa-balancing": "NUMA balancing",
    "many-short-stalls": "many short stalls",
    "vram-oversubscribed": "lack of GPU memory",
}
_COUNTED = {"gpu-reset": "resets", "vm-fault": "vm_faults"}
_MAX_LEADERS = 3


class _Share(NamedTuple):
    """Some of a process's stalls. Only for a proven cause is it known how many."""

    stalled_ns: int | None
    stalls: int | None
    causes: dict[str, int]


@attrs.define
class _Row:
    stalled_ns: int | None = None
    stalls: int | None = None
    incidents: Counter[str] = attrs.Factory(Counter)
    causes: Counter[str] = attrs.Factory(Counter)
    is_counted: bool = True  # whether `stalls` has them all
    processes: int = 0
    machines: dict[Machine, None] = attrs.Factory(dict)
    harmed: dict[Machine, None] = attrs.Factory(dict)  # those with a stall or an incident

    def add(self, case: ProcessFacts, share: _Share) -> None:
        self.processes += 1
        self.machines[case.life.machine] = None
        if share.stalled_ns or share.stalls:
            self.harmed[case.life.machine] = None
        if share.stalled_ns is not None:
            self.stalled_ns = (self.stalled_ns or 0) + share.stalled_ns
        if share.stalls is not None:
            self.stalls = (self.stalls or 0) + share.stalls
        elif share.stalled_ns:
            self.is_counted = False
        self.causes.update(share.causes)


_Rows = dict[str | None, _Row]


def group(by: str, report: Report, facts: Facts) -> tuple[Group, ...]:
    """Return a group for each job, host, cause or day, the worst first."""
    rows: _Rows = defaultdict(_Row)
    _FILL[by](rows, report, facts)
    groups = [
        Group(
            key=key,
            stalled_ns=row.stalled_ns,
            stalls=row.stalls if row.is_counted else None,
            resets=None if by == "cause" else _incidents(row, "resets", facts),
            vm_faults=None if by == "cause" else _incidents(row, "vm_faults", facts),
            causes={cause: ns for cause, ns in row.causes.most_common() if ns},
            processes=row.processes,
            hosts=_host_names(row.harmed if by == "day" else row.machines),
        )
        for key, row in rows.items()
    ]
    return tuple(sorted(groups, key=_rank))


def _host_names(machines: Iterable[Machine]) -> tuple[str, ...]:
    return tuple(sorted({machine.header.host for machine in machines if machine.header.host}))


def _rank(found: Group) -> tuple[int, int, int, str]:
    figures = found.stalled_ns or 0, found.resets or 0, found.vm_faults or 0
    return -figures[0], -figures[1], -figures[2], found.key or ""


def _incidents(row: _Row, name: str, facts: Facts) -> int | None:
    is_measured = any(getattr(facts.hosts[machine], name) is not None for machine in row.machines)
    return row.incidents[name] if is_measured or row.incidents[name] else None


def _stalled_ns(process: ProcessReport) -> int | None:
    if process.stalled_ns is None and process.driver:
        return process.driver.stalled_ns
    return process.stalled_ns


def _whole(case: ProcessFacts) -> _Share:
    """Return all of a process's stalls, with the time of each cause."""
    stalled_ns = _stalled_ns(case.process)
    causes: Counter[str] = Counter()
    left_ns = stalled_ns or 0
    if left_ns:
        likely = case.facts.found_for.get(case.life.index, [])
        claims = [(total.cause, total.stalled_ns) for total in case.process.causes]
        claims += [(f.id, f.cost_ns or 0) for f in likely if f.id in _LIKELY and not f.proven]
        for cause, claimed_ns in [*claims, (UNEXPLAINED, left_ns)]:
            causes[cause] += min(claimed_ns, left_ns)
            left_ns -= min(claimed_ns, left_ns)
    return _Share(stalled_ns, case.process.stalls, dict(+causes))


def _by_job(rows: _Rows, report: Report, facts: Facts) -> None:
    members: dict[Machine, list[ProcessFacts]] = defaultdict(list)
    for case in facts.processes:
        rows[_job_of(case)].add(case, _whole(case))
        members[case.life.machine].append(case)
    for machine, incident in _counted_incidents(report, facts):
        present = [case for case in members[machine] if _was_there(case, incident.time_ns)]
        # A reset takes every job on the host with it, and a fault is one process's.
        if incident.id == "vm-fault":
            present = [case for case in present if case.process.pid == incident.pid][:1]
        for job in set(map(_job_of, present)) or {None}:
            rows[job].machines[machine] = None
            rows[job].incidents[_COUNTED[incident.id]] += incident.count


def _job_of(case: ProcessFacts) -> str | None:
    """Where no scheduler names a job, as under Kubernetes, its container stands for it."""
    return case.process.job or case.process.container


def _was_there(case: ProcessFacts, time_ns: int | None) -> bool:
    if time_ns is None:
        return True
    first_ns, last_ns = case.life.lifetime()
    return first_ns <= time_ns <= last_ns


def _by_host(rows: _Rows, report: Report, facts: Facts) -> None:
    for machine, host in facts.hosts.items():
        row = rows[host.host]
        row.machines[machine] = None
        row.incidents.update({name: getattr(host, name) or 0 for name in _COUNTED.values()})
        if _saw_stalls(host, report):
            row.stalled_ns, row.stalls = row.stalled_ns or 0, row.stalls or 0
    for case in facts.processes:
        rows[case.process.host].add(case, _whole(case))


def _saw_stalls(host: HostReport, report: Report) -> bool:
    spots = (spot for spot in report.blind_spots if spot.host == host.host)
    return not any("stalls" in spot.figures for spot in spots)


def _by_cause(rows: _Rows, report: Report, facts: Facts) -> None:
    for case in facts.processes:
        causes = _whole(case).causes
        counts: dict[str, int | None] = dict.fromkeys(causes)
        for total in case.process.causes:
            counts[total.cause] = (counts.get(total.cause) or 0) + total.stalls
        unproven = [cause for cause, count in counts.items() if count is None]
        if len(unproven) == 1 and case.process.stalls is not None:
            proven = sum(total.stalls for total in case.process.causes)
            counts[unproven[0]] = max(case.process.stalls - proven, 0)
        for cause, stalled_ns in causes.items():
            rows[cause].add(case, _Share(stalled_ns, counts[cause], {cause: stalled_ns}))


def _by_day(rows: _Rows, report: Report, facts: Facts) -> None:
    for trace in facts.state.traces.values():
        if trace.start_ns is not None:
            first, last = (
                day_of(trace.header.unix_ns(ns)) for ns in (trace.start_ns, trace.end_ns)
            )
            for day in range(first, min(max(last, first), first + MAX_DAYS) + 1):
                row = rows[day_name(day)]
                row.machines[trace.machine] = None
                if trace.coverage.measures(records.Stall):
                    row.stalled_ns, row.stalls = 0, 0
    totals = facts.fold(Days).totals()
    for case in facts.processes:
        days, whole = totals.tuples(case.life.index), _whole(case)
        if not days and whole.stalled_ns:  # the driver's counters do not say when
            rows[None].add(case, whole)
        causes = _causes_by_day(case, whole, {day: time_ns for day, _, time_ns in days})
        for day, stalls, stalled_ns in days:
            rows[day_name(day)].add(case, _Share(stalled_ns, stalls, causes[day]))
    for machine, incident in _counted_incidents(report, facts):
        row = rows[day_name(day_of(incident.unix_ns))]
        row.machines[machine] = row.harmed[machine] = None
        row.incidents[_COUNTED[incident.id]] += incident.count


def _causes_by_day(
    case: ProcessFacts, whole: _Share, times: dict[int, int]
) -> dict[int, dict[str, int]]:
    """Share a process's causes out over its days. A finding does not say which stalls it means."""
    if len(times) == 1:
        return dict.fromkeys(times, whole.causes)
    found: dict[int, dict[str, int]] = {day: {} for day in times}
    unplaced = Counter(whole.causes)
    if case.process.causes:
        fold, episodes = case.facts.fold(StallCauses), case.episodes
        numbers = fold.numbers_of(case.life, episodes)
        for cause in {total.cause for total in case.process.causes}:
            wanted = [
                n for n in set(numbers.tolist()) - {NO_CAUSE} if fold.causes[n].cause == cause
            ]
            starts, ends = pick([episodes.starts, episodes.ends], np.isin(numbers, wanted))
            for day, time_ns in case.facts.fold(Days).split(case.life, starts, ends).items():
                found[day][cause] = time_ns
                unplaced[cause] -= time_ns
    rest = list(+unplaced)
    for day, time_ns in times.items():
        label = rest[0] if len(rest) == 1 else SEVERAL
        found[day][label] = found[day].get(label, 0) + time_ns - sum(found[day].values())
    return found


_FILL: dict[str, Callable[[_Rows, Report, Facts], None]] = {
    "job": _by_job,
    "host": _by_host,
    "cause": _by_cause,
    "day": _by_day,
}


def _counted_incidents(report: Report, facts: Facts) -> Iterator[tuple[Machine, Incident]]:
    """Yield each reset and VM fault, with the boot of its host in which it happened."""
    boots: dict[str | None, list[Machine]] = defaultdict(list)
    for machine in facts.hosts:
        boots[machine.header.host].append(machine)

    def distance_ns(machine: Machine, incident: Incident) -> int:
        return abs((machine.header.unix_ns(incident.time_ns) or 0) - (incident.unix_ns or 0))

    for incident in report.incidents:
        if incident.id in _COUNTED and boots[incident.host]:
            yield min(boots[incident.host], key=lambda m: distance_ns(m, incident)), incident


def cause_in_words(cause: str) -> str:
    """Return a key of `Group.causes` for people, such as "memory compaction"."""
    if cause == "many-short-stalls":  # which is a pattern, and names no cause
        return _LIKELY[cause]
    if cause in _LIKELY:
        return f"{_LIKELY[cause]} (likely)"
    if cause == UNEXPLAINED:
        return "causes that are not known"
    if cause == SEVERAL:
        return "several causes"
    return cause_words.label(cause)


def lead(report: Report, facts: Facts) -> str | None:
    """Return the sentences that say who lost most and to what, or None if nobody lost anything."""
    assert report.grouped_by is not None
    sentences = [_leaders(report.grouped_by, report.groups)]
    for other in "job", "host":
        if other != report.grouped_by:
            groups = [found for found in group(other, report, facts) if found.key is not None]
            if len(groups) > 1:
                sentences.append(_leaders(other, groups[:1]))
    return " ".join(filter(None, sentences)) or None


def _leaders(by: str, groups: Sequence[Group]) -> str | None:
    harmed = [found for found in groups if found.stalled_ns or found.resets or found.vm_faults]
    if not harmed:
        return None
    worst, *others = harmed[:_MAX_LEADERS]
    if by == "cause":
        rest = [f"{_name(by, found)} ({format_duration(found.stalled_ns)})" for found in others]
        text = f"Most time was lost to {_name(by, worst)}: {format_duration(worst.stalled_ns)}."
    else:
        rest = [f"{_name(by, found)} ({_harm(found)})" for found in others]
        subject = _name(by, worst)
        text = f"{subject[:1].upper()}{subject[1:]} lost most: {_harm(worst)}."
    return f"{text} Then {wording.listing(rest)}." if rest else text


def _name(by: str, found: Group) -> str:
    if by == "cause":
        return cause_in_words(found.key or UNEXPLAINED)
    if found.key is None:
        return {"job": "work outside any job", "host": "an unnamed host", "day": "undated work"}[by]
    return found.key if by == "day" else f"{by} {wording.shorten(found.key, 64)}"


def _harm(found: Group) -> str:
    """Return what a group lost, as in "12 s, mostly to reclaim, and 1 reset"."""
    parts = []
    if found.stalled_ns:
        cause, cause_ns = next(iter(found.causes.items()), (UNEXPLAINED, found.stalled_ns))
        if cause_ns == found.stalled_ns:
            how_much = "to"
        elif 2 * cause_ns > found.stalled_ns:
            how_much = "mostly to"
        else:
            how_much = "above all to"
        parts.append(f"{format_duration(found.stalled_ns)}, {how_much} {cause_in_words(cause)}")
    counts = {"GPU reset": found.resets, "VM fault": found.vm_faults}
    incidents = [plural(count, noun) for noun, count in counts.items() if count]
    if incidents:
        parts.append(wording.listing(incidents))
    return ", with ".join(parts)
