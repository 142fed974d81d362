"""The answer: which finding matters most or, where there is none, what that means."""

from collections.abc import Iterable, Sequence

import attrs

from tracer.analysis import wording
from tracer.analysis.report.results import Finding, ProcessReport, Report
from tracer.text import format_duration, format_size, plural

# These stop a job, so they come before whatever only slows it.
_FATAL = ("gpu-reset", "vm-fault", "stuck-restore")
# The notes that say that a kind of event could not be seen at all.
BLIND = ("no-driver", "no-privilege", "not-recorded")


def stalled_ns(process: ProcessReport) -> int | None:
    """Our figure or, where we saw less than happened, the driver's."""
    driver = process.driver
    if driver is None or driver.stalled_ns is None:
        return process.stalled_ns
    if process.stalled_ns is None or driver.agrees is False:
        return max(driver.stalled_ns, process.stalled_ns or 0)
    return process.stalled_ns


def _paging_ns(process: ProcessReport) -> int:
    """A GPU fault's time includes the migration that it causes."""
    faults = process.fault_latency.total_ns if process.fault_latency else 0
    moves = (way for way in process.migrations if not (faults and way.trigger == "pagefault_gpu"))
    return faults + sum(way.duration_ns for way in moves)


def time_lost(process: ProcessReport) -> int:
    return (stalled_ns(process) or 0) + _paging_ns(process)


def ranked(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """The worst first. Processes with the same trouble and remedy share one finding."""

    def rank(finding: Finding) -> tuple[int, int]:
        place = _FATAL.index(finding.id) if finding.id in _FATAL else len(_FATAL)
        return place, -(finding.cost_ns or 0)

    alike: dict[object, list[Finding]] = {}
    for finding in sorted(findings, key=rank):
        key = (finding.id, finding.advice) if finding.processes else len(alike)
        alike.setdefault(key, []).append(finding)
    merged = []
    for worst, *others in alike.values():
        if others:
            more = f" The same goes for {plural(len(others), 'other process', 'other processes')}."
            processes = tuple(process for same in (worst, *others) for process in same.processes)
            worst = attrs.evolve(worst, evidence=worst.evidence + more, processes=processes)
        merged.append(worst)
    return tuple(merged)


def missed(processes: Sequence[ProcessReport], *, with_host: bool) -> Finding:
    process = max(processes, key=time_lost)
    driver = process.driver
    assert driver is not None
    who = wording.who(process, with_host=with_host)
    return wording.note(
        "driver-counted-more",
        f"The driver's own counters show more than the events of {who}",
        f"It counted {format_duration(driver.stalled_ns)} stalled and "
        f"{format_size(driver.bytes_to_gpu)} to GPUs and {format_size(driver.bytes_to_host)} back; "
        f"the events add up to {format_duration(process.stalled_ns)}, "
        f"{format_size(process.bytes_to_gpu)} and {format_size(process.bytes_to_host)}.",
        "Events were lost, or the recording began during a stall.",
    )


def summary(report: Report, hung: tuple[int, str | None], *, narrowed: bool) -> str:
    """`hung` is the age at the end, and the name, of the oldest kernel that never finished."""
    if report.findings:
        return f"{report.findings[0].title}."
    if hung[0] >= 10**9:
        return (
            f"No known pattern matches, but kernel {wording.shorten(hung[1] or '(unnamed)', 80)} "
            f"had not finished at the end, {format_duration(hung[0])} after its dispatch."
        )
    several = len(report.hosts) > 1
    for process in report.processes:
        who, stalled = wording.who(process, with_host=several), stalled_ns(process)
        if stalled != process.stalled_ns and _matters(stalled or 0, process, 100):
            return (
                f"By the driver's counters, {who} was stopped for {format_duration(stalled)}. "
                "The events that would say why were not seen."
            )
        if process.unmeasured_stalls:
            lost = plural(process.unmeasured_stalls, "stall")
            return f"There is no telling how long {who} was stopped: the end of {lost} was lost."
        if (
            last := next((s for s in process.longest_stalls if s.outcome != "complete"), None)
        ) and (last.duration_ns >= 10**9):
            ending = "it exited" if last.outcome == "exited" else "the end: it may just have exited"
            return (
                f"No known pattern matches. The queues of {who} were stopped, with no retry, for "
                f"the {format_duration(last.duration_ns)} before {ending}."
            )
        if process.migrations and _matters(paging := _paging_ns(process), process, 20):
            return (
                f"No known pattern matches, but {who} spent {format_duration(paging)} "
                f"({wording.share(paging, process.observed_ns)} of the time) on faults and "
                "migrations."
            )
    duration = format_duration(max((host.duration_ns for host in report.hosts), default=0))
    partial = report.lower_bounds or any(
        note.id in (*BLIND, "partial-coverage") for note in report.notes
    )
    seen = "that was seen" if partial else "here"
    if events := _events(report):
        return f"Nothing {seen} explains a slowdown: {events} in {duration}."
    blind = [note for note in report.notes if note.id in BLIND]
    if blind:
        return f"{blind[0].title}."
    if narrowed:
        return "Nothing that was selected has a stall, a fault or a migration."
    silence = "the driver reported no stall, fault or migration"
    return f"Nothing {seen} explains a slowdown: {silence} in {duration}."


def _matters(time_ns: int, process: ProcessReport, one_in: int) -> bool:
    return time_ns >= 50_000_000 and (one_in * time_ns >= process.observed_ns or time_ns >= 10**10)


def _events(report: Report) -> str:
    processes = report.processes
    counts = {
        "stall": sum(process.stalls or 0 for process in processes),
        "page fault": sum(process.faults or 0 for process in processes),
        "migration": sum(way.count for process in processes for way in process.migrations),
    }
    events = wording.listing(plural(count, noun) for noun, count in counts.items() if count)
    return events and f"{events} took {format_duration(sum(map(time_lost, processes)))}"
