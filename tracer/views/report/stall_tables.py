"""The tables of who was stopped, by what, and during which step."""

from collections.abc import Sequence

import attrs

from tracer.analysis import cause_words, wording
from tracer.analysis.mark_words import spell_mark
from tracer.analysis.report import verdict
from tracer.analysis.report.groups import cause_in_words
from tracer.analysis.report.results import (
    CauseTotal,
    DriverTotals,
    Group,
    LongStall,
    MarkReport,
    ProcessReport,
)
from tracer.text import format_duration, format_share, plural
from tracer.views import phrases
from tracer.views.report import background
from tracer.views.report.subjects import Owned, Subjects
from tracer.views.report.table import EXACT, Column, Section, tabulate

# The tables that answer the question get this many times the rows of the others.
_GROUP_ROWS, _PROCESS_ROWS = 4, 2
_MOST_SITES = _MOST_CAUSES = 3
_SLOWER = 1.1  # a step that took up to this many times the usual is not worth a row
_ENDINGS = {"open": "until the end", "exited": "until the exit"}


def groups(subjects: Subjects, limit: int) -> Section:
    """Return the table that `--by` asks for."""
    report, amounts = subjects.report, subjects.amounts
    by = report.grouped_by or "group"
    columns: list[Column[Group]] = [
        Column(by.capitalize(), lambda group: _group_name(group, by), is_number=False),
        Column("Stalled", lambda group: amounts.time(group.stalled_ns)),
        Column("Stalls", lambda group: amounts.count(group.stalls)),
        Column("Processes", lambda group: f"{group.processes:,}", dispensable=2),
    ]
    if by != "cause":
        columns += [
            Column("Resets", lambda group: amounts.count(group.resets)),
            Column("VM faults", lambda group: amounts.count(group.vm_faults), dispensable=1),
        ]

    def remarks(group: Group) -> list[str]:
        found = []
        if by != "cause" and group.causes:
            found.append(_lost_to(group))
        if by != "host" and group.hosts and background.has_several_hosts(report):
            found.append(f"on {background.some(group.hosts)}")
        return found

    shown, footer = list(report.groups), ""
    quiet = [group for group in shown if _is_quiet(group)]
    if subjects.fold_healthy and len(quiet) > 1:
        shown = [group for group in shown if not _is_quiet(group)]
        who = f"{len(quiet):,} {'other ' if shown else ''}{by}s"
        footer = _had_none(subjects, who, "stall")
    section = tabulate(shown, columns, _GROUP_ROWS * limit, remarks)
    worst_ns = max((group.stalled_ns or 0 for group in shown), default=0)
    rows = [
        row._replace(bar=(group.stalled_ns or 0) / max(worst_ns, 1))
        for row, group in zip(section.rows, shown, strict=False)
    ]
    return attrs.evolve(section, rows=rows, footer=footer)


def _is_quiet(group: Group) -> bool:
    return group.stalls == 0 and not (group.stalled_ns or group.resets or group.vm_faults)


def _had_none(subjects: Subjects, who: str, troubles: str) -> str:
    if subjects.report.lower_bounds:
        return f"{who} had no {troubles} that was seen."
    return f"{who} had no {troubles}."


def _group_name(group: Group, by: str) -> str:
    if group.key is None:
        return f"(no {by})" if by == "job" else "(unknown)"
    return cause_in_words(group.key) if by == "cause" else group.key


def _lost_to(group: Group) -> str:
    """Return what a group's time was lost to, such as "memory compaction 80%, fork 20%"."""
    costliest = list(group.causes.items())[:_MOST_CAUSES]
    return ", ".join(
        f"{cause_in_words(cause)} {format_share(lost_ns, group.stalled_ns)}"
        for cause, lost_ns in costliest
    )


def processes(subjects: Subjects, limit: int) -> Section:
    """Return each process's totals. Those of which nothing was measured are left out."""
    amounts = subjects.amounts
    seen = [process for process in subjects.report.processes if _measured(process)]
    healthy = [process for process in seen if _is_healthy(process)]
    footer = ""
    if subjects.fold_healthy and len(healthy) > 1:
        seen = [process for process in seen if not _is_healthy(process)]
        footer = _healthy_sentence(subjects, healthy, has_others=bool(seen))
    columns: list[Column[ProcessReport]] = [
        *subjects.name_columns("Process"),
        Column("Stalled", lambda p: amounts.time(p.stalled_ns)),
        Column("Share", _stalled_share),
        Column("Stalls", lambda p: amounts.count(p.stalls)),
        Column("Longest", lambda p: amounts.time(p.longest_stall_ns), dispensable=3),
        Column("Retries", lambda p: amounts.count(p.retries), dispensable=5),
        Column("Faults", lambda p: amounts.count(p.faults)),
        Column("To GPU", lambda p: amounts.size(p.bytes_to_gpu), dispensable=2),
        Column("To host", lambda p: amounts.size(p.bytes_to_host), dispensable=2),
    ]
    section = tabulate(seen, columns, _PROCESS_ROWS * limit, _process_remarks)
    return attrs.evolve(section, footer=footer)


def _measured(process: ProcessReport) -> dict[str, int]:
    """Return how much of each kind of trouble a process had, for the kinds that were measured."""
    moved = None if process.bytes_to_gpu is None else len(process.migrations)
    figures = {"stall": process.stalls, "page fault": process.faults, "migration": moved}
    return {noun: count for noun, count in figures.items() if count is not None}


def _is_healthy(process: ProcessReport) -> bool:
    if process.stalls is None or verdict.stalled_ns(process):
        return False
    return not any(_measured(process).values())


def _healthy_sentence(
    subjects: Subjects, healthy: Sequence[ProcessReport], *, has_others: bool
) -> str:
    nouns = [noun for noun in _measured(healthy[0]) if all(noun in _measured(p) for p in healthy)]
    troubles = " or ".join(filter(None, [", ".join(nouns[:-1]), nouns[-1]]))
    who = f"{len(healthy):,} {'other ' if has_others else ''}processes"
    ranks = [process.rank for process in healthy if process.rank is not None]
    jobs = {process.job for process in healthy}
    if len(jobs) > 1 and None not in jobs:
        who += f" of {plural(len(jobs), 'job')}"
    elif len(ranks) == len(healthy) and len(jobs) == 1:
        who += f" (ranks {phrases.number_ranges(ranks)})"
    elif len({process.host for process in healthy}) == 1:
        who += f" (pids {phrases.number_ranges(process.pid for process in healthy)})"
    return _had_none(subjects, who, troubles)


def _stalled_share(process: ProcessReport) -> str:
    if process.stalled_ns == 0:
        return "0%"
    return format_share(process.stalled_ns, process.observed_ns)


def _process_remarks(process: ProcessReport) -> list[str]:
    remarks = []
    if process.namespace_pid not in (None, process.pid):
        remarks.append(f"pid {process.namespace_pid} in its container")
    if process.unmeasured_stalls:
        remarks.append(f"the end of {plural(process.unmeasured_stalls, 'stall')} was lost")
    return remarks


def causes(subjects: Subjects, limit: int) -> Section:
    """Return what the kernel named as the causes of stalls."""
    amounts = subjects.amounts
    found = subjects.collect(lambda p: p.causes, by=lambda cause: cause.stalled_ns)
    columns: list[Column[Owned[CauseTotal]]] = [
        Column("Stopped by", lambda row: cause_words.label(row.item.cause), is_number=False),
        Column("Stalled", lambda row: amounts.time(row.item.stalled_ns)),
        Column("Stalls", lambda row: amounts.count(row.item.stalls)),
        Column("Culprit", lambda row: _culprit(row.item, row.process), is_number=False),
    ]
    return subjects.tabulate(found, columns, limit, _cause_sites)


def _culprit(cause: CauseTotal | LongStall, victim: ProcessReport) -> str:
    if cause.cause == "numa_balancing":  # it runs in the job's thread, but is not the job's doing
        return "the kernel"
    if cause.culprit_pid == victim.pid:
        return "the process itself"
    if cause.culprit_pid is None and cause.culprit_name is None:
        return "other or unnamed tasks"  # those past the limit are summed, and have no name
    return cause_words.culprit(cause.culprit_name, cause.culprit_pid)


def _cause_sites(row: Owned[CauseTotal]) -> list[str]:
    sites = row.item.sites[:_MOST_SITES]
    return [f"called from {', '.join(map(wording.site, sites))}"] if sites else []


def marks(subjects: Subjects, limit: int) -> Section:
    """Return the steps, requests or ranges that were stopped longest, and then the slowest."""

    def badness(mark: MarkReport) -> tuple[int, int]:
        return mark.stalled_ns or 0, (mark.duration_ns or 0) - (mark.usual_ns or 0)

    def began(row: Owned[MarkReport]) -> str:
        return subjects.clock.say(row.process.host, row.item.time_ns)

    columns: list[Column[Owned[MarkReport]]] = [
        Column("Slowest steps", lambda row: spell_mark(row.item.name, row.item.values), False),
        Column("At", began, dispensable=1),
        Column("Took", lambda row: format_duration(row.item.duration_ns)),
        Column("Usually", lambda row: format_duration(row.item.usual_ns)),
        Column("Stalled", lambda row: subjects.amounts.time(row.item.stalled_ns)),
    ]
    found = subjects.collect(lambda p: p.marks, by=badness)
    if subjects.fold_healthy:
        found = [row for row in found if _stands_out(row.item)]
    return subjects.tabulate(found, columns, limit, lambda row: ())


def _stands_out(mark: MarkReport) -> bool:
    if mark.stalled_ns or mark.duration_ns is None or mark.usual_ns is None:
        return True
    return mark.duration_ns > _SLOWER * mark.usual_ns


def longest_stalls(subjects: Subjects, limit: int) -> Section:
    """Return the longest stalls of any process."""

    def began(row: Owned[LongStall]) -> str:
        return subjects.clock.say(row.process.host, row.item.time_ns, row.item.offset_ns)

    columns: list[Column[Owned[LongStall]]] = [
        Column("Longest stalls", lambda row: format_duration(row.item.duration_ns), False),
        Column("At", began),
        Column("Trigger", lambda row: "+".join(row.item.triggers), is_number=False),
        Column("Retries", lambda row: f"{row.item.retries:,}", dispensable=1),
    ]
    found = subjects.collect(lambda p: p.longest_stalls, by=lambda stall: stall.duration_ns)
    section = subjects.tabulate(found, columns, limit, _stall_remarks)
    timed = sum((p.stalls or 0) - (p.unmeasured_stalls or 0) for p in subjects.report.processes)
    return attrs.evolve(section, more=max(timed - len(section.rows), 0))


def _stall_remarks(row: Owned[LongStall]) -> list[str | None]:
    stall = row.item
    remarks = [_ENDINGS.get(stall.outcome)]
    if stall.cause:
        remarks.append(f"by {cause_words.label(stall.cause)}: {_culprit(stall, row.process)}")
    if stall.kernel:
        remarks.append(f"in {wording.shorten(stall.kernel, 60)}")
    if stall.host_activity is not None:
        remarks.append(f"host: {wording.rises(stall.host_activity) or 'quiet'}")
    return remarks


def driver_counters(subjects: Subjects, limit: int) -> Section:
    """Return the driver's own totals. Those that disagree with the events come first."""
    found = subjects.collect(
        lambda process: [process.driver] if process.driver else [],
        by=lambda driver: not driver.agrees,
    )
    if subjects.fold_healthy:
        # Where the events say that nothing happened, a row of zeros would only repeat that.
        found = [row for row in found if _counted(row.item) or not _is_healthy(row.process)]
    name = subjects.name_columns("Driver's counters")[0]
    columns: list[Column[Owned[DriverTotals]]] = [
        Column(name.title, lambda row: name.cell(row.process), is_number=False),
        Column("Stalled", lambda row: EXACT.time(row.item.stalled_ns)),
        Column("Faults", lambda row: EXACT.count(row.item.faults)),
        Column("To GPU", lambda row: EXACT.size(row.item.bytes_to_gpu)),
        Column("To host", lambda row: EXACT.size(row.item.bytes_to_host)),
        Column("The events", _agreement, is_number=False),
    ]
    return tabulate(found, columns, limit)


def _counted(driver: DriverTotals) -> bool:
    return any((driver.stalled_ns, driver.faults, driver.bytes_to_gpu, driver.bytes_to_host))


def _agreement(row: Owned[DriverTotals]) -> str:
    if not row.process.covered:
        return "were not traced"
    if row.item.agrees is None:
        return "not compared"
    if row.item.agrees:
        return "agree"
    if verdict.stalled_ns(row.process) != row.process.stalled_ns:
        return "show less"
    return "differ"
