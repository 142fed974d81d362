"""The answer in a sentence or two: the worst finding or, where there is none, what that means.

An all-clear ("Nothing here explains a slowdown") is the last resort. Before it come how the job
ended, whatever is odd without matching a pattern, and whatever the inputs could not show.
"""

from collections.abc import Iterator

from tracer.analysis import wording
from tracer.analysis.findings import job_death, xnack
from tracer.analysis.findings.facts import Facts, ProcessFacts
from tracer.analysis.report import figures, groups, verdict
from tracer.analysis.report.results import ProcessReport, Report
from tracer.text import MILLISECOND_NS, SECOND_NS, format_duration, format_share, plural

_LEAST_NS = 50 * MILLISECOND_NS  # less time than this is never worth a remark
_ALWAYS_NS = 10 * SECOND_NS  # and this much always is
_STALLED_SHARE = 0.01
_PAGING_SHARE = 0.05
_MAX_KERNEL_NAME = 80
_WORKERS = ("uncovered-workers", "partial-coverage")


def summarise(report: Report, facts: Facts) -> str:
    """Return the summary of a report that has everything else."""
    sentences = [job_death.interruption(facts)]
    leaders = groups.lead(report, facts) if report.grouped_by else None
    if leaders:
        sentences += (
            f"{found.title}." for found in report.findings[:1] if found.id == "job-killed"
        )
        sentences.append(leaders)
        if report.blind_spots:
            sentences.append(f"{report.blind_spots[0].reason}.")
    elif report.findings:
        first, *others = report.findings
        sentences.append(f"{first.title}.")
        if first.id == "job-killed" and others:
            sentences.append(f"{others[0].title}.")
        sentences.append(_untraced_workers(report))
    else:
        oddity = next(_oddities(report, facts), None)
        if oddity:
            sentences += oddity, _untraced_workers(report)
        else:
            sentences.append(_quiet(report, facts))
    return " ".join(filter(None, sentences))


def _untraced_workers(report: Report) -> str | None:
    pids = sum(len(spot.pids) for spot in report.blind_spots)
    if pids:
        return f"The events of {plural(pids, 'GPU process', 'GPU processes')} were not traced."
    return None


def _oddities(report: Report, facts: Facts) -> Iterator[str]:
    """Yield what matches no pattern, but stands in the way of an all-clear."""
    age_ns, kernel = max(_unfinished_kernels(facts), key=lambda found: found[0], default=(0, None))
    if age_ns >= SECOND_NS:
        name = wording.shorten(kernel or "(unnamed)", _MAX_KERNEL_NAME)
        yield (
            f"No known pattern matches, but kernel {name} had not finished at the end, "
            f"{format_duration(age_ns)} after its dispatch."
        )
    for case in facts.processes:
        yield from _of_process(case)


def _unfinished_kernels(facts: Facts) -> Iterator[tuple[int, str | None]]:
    """Yield each host's oldest kernel that never finished: for how long, and its name."""
    for machine, windows in facts.windows.items():
        found = facts.state.activity.unfinished.get(machine.index)
        if found:
            yield int(windows.ends.max(initial=0)) - found[0], found[1]


def _of_process(case: ProcessFacts) -> Iterator[str]:
    process = case.process
    stalled_ns = verdict.stalled_ns(process)
    if stalled_ns != process.stalled_ns and _matters(stalled_ns or 0, process, _STALLED_SHARE):
        yield (
            f"By the driver's counters, {case.who} was stopped for {format_duration(stalled_ns)}. "
            "The events that would say why were not seen."
        )
    if process.unmeasured_stalls:
        lost = plural(process.unmeasured_stalls, "stall")
        yield f"There is no telling how long {case.who} was stopped: the end of {lost} was lost."
    last_stalls = [
        (stall.duration_ns, stall.outcome == "exited")
        for stall in process.longest_stalls
        if stall.outcome != "complete" and not stall.retries
    ]
    if case.life.index in case.stalls.leavings:
        last_stalls.append(case.stalls.leavings[case.life.index])
    for duration_ns, has_exited in last_stalls:
        if duration_ns >= SECOND_NS:
            ending = "it exited" if has_exited else "the end: it may just have exited"
            yield (
                f"No known pattern matches. The queues of {case.who} were stopped, with no retry, "
                f"for the {format_duration(duration_ns)} before {ending}."
            )
    paging_ns = verdict.paging_ns(process)
    if process.migrations and _matters(paging_ns, process, _PAGING_SHARE):
        yield (
            f"No known pattern matches, but {case.who} spent {format_duration(paging_ns)} "
            f"({format_share(paging_ns, process.observed_ns)} of the time) on faults and "
            "migrations."
        )


def _matters(time_ns: int, process: ProcessReport, share: float) -> bool:
    if time_ns < _LEAST_NS:
        return False
    return time_ns >= min(share * process.observed_ns, _ALWAYS_NS)


def _quiet(report: Report, facts: Facts) -> str:
    """Return the summary of a report in which nothing stands out."""
    for fold in facts.state.folds:
        said = fold.quiet_summary(facts)
        if said:
            return said
    duration = format_duration(figures.traced_ns(report) or 0)
    events = _events(report)
    if report.blind_spots:
        spots = sorted(report.blind_spots, key=lambda spot: spot.id not in _WORKERS)
        if not events:
            return f"{spots[0].reason}."
        return f"{spots[0].reason}. In what was seen, {events} in {duration}."
    traces = facts.state.traces.values()
    if not events and (not traces or any(trace.selected for trace in traces)):
        return "Nothing that was selected has a stall, a fault or a migration."
    seen = "that was seen" if report.lower_bounds else "here"
    events = events or "the driver reported no stall, fault or migration"
    answer = f"Nothing {seen} explains a slowdown: {events} in {duration}."
    if any(note.id == "xnack-off" for note in report.notes):
        return f"{answer} {xnack.CAVEAT}"
    return answer


def _events(report: Report) -> str | None:
    processes = report.processes
    counts = {
        "stall": sum(process.stalls or 0 for process in processes),
        "page fault": sum(process.faults or 0 for process in processes),
        "migration": sum(way.count for process in processes for way in process.migrations),
    }
    if not any(counts.values()):
        return None
    events = wording.listing(plural(count, noun) for noun, count in counts.items() if count)
    return f"{events} took {format_duration(sum(map(verdict.time_lost, processes)))}"
