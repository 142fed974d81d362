"""What the way of recording kept out of sight, so that no view gives an all-clear while blind.

Each blind spot is data for `--fail-if` and `diff`, and each sort of them is a note for the reader.
A trace that saw too little is no blind spot if another trace of that host saw everything meanwhile.
"""

from collections.abc import Iterable, Iterator, Sequence

from tracer.analysis import wording
from tracer.analysis.findings.facts import Facts, ProcessFacts
from tracer.analysis.report.results import BlindSpot, Finding
from tracer.analysis.totals.driver_counters import DriverCounters
from tracer.analysis.totals.losses import NO_DRIVER_TOPICS, Losses
from tracer.analysis.totals.traces import HeldTrace
from tracer.records.coverage import PROCESS_FIGURES
from tracer.records.roles import chosen_pids
from tracer.text import SECOND_NS, format_duration, plural

_EVERYTHING = tuple(PROCESS_FIGURES)
_EDGE_NS = SECOND_NS  # by which a trace may outlast the one that stands in for it
_MAX_NAMED = 3
_OTHER_TOOLS = ("log", "torch")  # the targets of inputs that we did not record
_COVER_WORKERS = (
    "Launch the job with kfd-tracer record -- COMMAND, without --no-children, and let its workers "
    "inherit its environment. Or record as root."
)


def find(facts: Facts) -> tuple[tuple[BlindSpot, ...], list[Finding]]:
    """Return the blind spots, and the notes that explain them."""
    spots: list[BlindSpot] = []
    notes: dict[str, Finding] = {}
    uncovered = _uncovered_workers(facts)
    by_host: dict[str | None, list[int]] = {}
    for case in uncovered:
        by_host.setdefault(case.process.host, []).append(case.process.pid)
    if uncovered:
        note = notes["uncovered-workers"] = _workers_note(uncovered)
        spots += (
            BlindSpot(
                id=note.id, host=host, figures=_EVERYTHING, reason=note.title, pids=tuple(pids)
            )
            for host, pids in by_host.items()
        )
    explained = {facts.state.homes[case.life.index] for case in uncovered}
    for host in facts.state.hosts.values():
        for trace in _not_made_up_for(host.traces):
            for id_, figures, note in _of_trace(trace, facts, names_workers=trace in explained):
                notes.setdefault(note.id, note)
                host_name = trace.header.host
                spots.append(BlindSpot(id=id_, host=host_name, figures=figures, reason=note.title))
    for host_name, note in _outside_the_traces(facts):
        notes.setdefault(note.id, note)
        spots.append(BlindSpot(id=note.id, host=host_name, figures=_EVERYTHING, reason=note.title))
    return tuple(dict.fromkeys(spots)), list(notes.values())


def _outside_the_traces(facts: Facts) -> Iterator[tuple[str | None, Finding]]:
    """Yield a host and a note wherever the user asks about something that was not traced."""
    traces = facts.state.traces.values()
    is_by_process = any(
        chosen_pids(trace.header) is not None and trace.coverage.scope != "none" for trace in traces
    )
    if not traces or (is_by_process and not facts.processes):
        yield None, _NOTHING_SELECTED
    for trace in traces:
        if trace.header.target == "torch" and trace.start_ns is not None:
            traced_ns = facts.held[trace.machine].between(trace.start_ns, trace.end_ns)
            if trace.end_ns - trace.start_ns - traced_ns > _EDGE_NS:
                yield trace.header.host, _OUTSIDE_RECORDING


def _not_made_up_for(traces: Sequence[HeldTrace]) -> Iterator[HeldTrace]:
    """Yield those of one machine's traces for which no other stands in."""
    recordings = [trace for trace in traces if trace.header.target not in _OTHER_TOOLS]
    witnesses = [trace for trace in recordings if _saw_everything(trace)]
    for trace in recordings or traces:
        is_made_up_for = not _saw_everything(trace) and any(
            (witness.start_ns or 0) - _EDGE_NS <= (trace.start_ns or 0)
            and trace.end_ns <= witness.end_ns + _EDGE_NS
            for witness in witnesses
        )
        if not is_made_up_for:
            yield trace


def _saw_everything(trace: HeldTrace) -> bool:
    return trace.coverage.scope == "all" and not _not_asked_for(trace)


def _not_asked_for(trace: HeldTrace) -> tuple[str, ...]:
    asked_for = trace.coverage.asked_for
    return tuple(name for name, kind in PROCESS_FIGURES.items() if not asked_for(kind))


def _of_trace(
    trace: HeldTrace, facts: Facts, *, names_workers: bool
) -> Iterator[tuple[str, tuple[str, ...], Finding]]:
    """Yield the id, the hidden figures and the note of each of a trace's blind spots."""
    coverage = trace.coverage
    if coverage.scope == "none" and coverage.target in _OTHER_TOOLS:
        yield "log-only", _EVERYTHING, _LOG_ONLY
        return
    if coverage.scope == "none":
        yield "no-driver" if coverage.gpus else "no-gpu", _EVERYTHING, _no_driver(trace, facts)
        return
    if coverage.scope == "device":
        yield "no-privilege", _EVERYTHING, _NO_PRIVILEGE
        return
    if not names_workers and (note := _possible_workers(trace, facts)):
        yield note.id, _EVERYTHING, note
    figures = _not_asked_for(trace)
    if figures:
        note = wording.note(
            "not-recorded",
            f"{wording.sentence(wording.listing(figures))} were not recorded",
            "They were not asked for, or the driver is older than Linux 6.1.",
            "Record with --events all.",
        )
        yield note.id, figures, note


def _no_driver(trace: HeldTrace, facts: Facts) -> Finding:
    notices = facts.fold(Losses).notices
    said = next((notice for notice in notices if notice.topic in NO_DRIVER_TOPICS), None)
    others_saw = any(other.coverage.scope != "none" for other in facts.state.traces.values())
    where = " in some traces" if others_saw else ""
    why = "the driver could not be read" if trace.coverage.gpus else "no AMD GPU was found"
    title = f"No GPU events could be seen{where}: {why}"
    if said is None:
        evidence = "The recording's header says so."
        return wording.note("no-driver", title, evidence, "Run kfd-tracer doctor there.")
    return wording.note("no-driver", title, f"{wording.sentence(said.text)}.")  # with its remedy


def _possible_workers(trace: HeldTrace, facts: Facts) -> Finding | None:
    """Return a note if the job may have had GPU processes of which the trace has no sign."""
    coverage = trace.coverage
    # Where the driver's counters were read, each of the job's GPU processes has been found.
    was_searched = coverage.finds_workers or (
        coverage.scope == "process" and trace in facts.fold(DriverCounters).traces_with_readings
    )
    warning = facts.fold(Losses).coverage_warnings.get(trace)
    if trace in facts.fold(Losses).stray_warnings:
        warning = facts.fold(Losses).stray_warnings[trace]
    elif was_searched or not (coverage.may_miss_workers or warning):
        return None
    evidence = "Without root, the driver gives us only the events of the command's own process."
    if warning:
        evidence = f"While recording, the tracer warned: {warning}."
    return wording.note(
        "partial-coverage",
        "Some of the job's processes may not have been traced, so stalls cannot be ruled out",
        evidence,
        "" if warning else _COVER_WORKERS,
    )


def _uncovered_workers(facts: Facts) -> list[ProcessFacts]:
    """Return the processes that used a GPU, but whose events were not given to us."""
    found = []
    for case in facts.processes:
        if case.process.covered or facts.state.homes[case.life.index].coverage.scope != "process":
            continue
        description = case.life.description
        if case.process.driver or (description and description.covered is False):
            found.append(case)
    return found


def _workers_note(workers: Sequence[ProcessFacts]) -> Finding:
    names = [case.who for case in workers[:_MAX_NAMED]]
    if len(workers) > _MAX_NAMED:
        names.append(f"{len(workers) - _MAX_NAMED:,} more")
    count = plural(len(workers), "GPU process", "GPU processes")
    return Finding(
        id="uncovered-workers",
        title=f"The job had {count} whose events were not traced, so stalls cannot be ruled out",
        evidence=f"Not traced: {wording.listing(names)}. {_by_counters(workers)}",
        advice=_COVER_WORKERS,
        processes=tuple({"host": case.process.host, "pid": case.process.pid} for case in workers),
    )


def _by_counters(workers: Iterable[ProcessFacts]) -> str:
    counters = (case.process.driver for case in workers if case.process.driver)
    known = [driver.stalled_ns for driver in counters if driver.stalled_ns is not None]
    if not known:
        return "The driver's own counters were not read either."
    return (
        f"The driver's own counters show up to {format_duration(max(known))} stalled in one "
        "process, but leave out a stall that had not ended."
    )


_NO_PRIVILEGE = wording.note(
    "no-privilege",
    "Stalls, faults and migrations could not be seen without CAP_SYS_ADMIN",
    "Without it, the driver gives a process only its own events.",
    "Record as root, or launch the job with kfd-tracer record -- COMMAND.",
)
_LOG_ONLY = wording.note(
    "log-only",
    "These inputs do not show whether the driver stalled a job",
    "Only a recording has the driver's stalls, page faults and migrations.",
    "If a job is slow, run it with kfd-tracer record -- COMMAND.",
)
_NOTHING_SELECTED = wording.note(
    "nothing-selected",
    "Nothing that was traced matches the selection",
    "The time lies outside the inputs, or no process that they know of has that pid.",
    "Widen --since and --until, or check --pid.",
)
_OUTSIDE_RECORDING = wording.note(
    "outside-recording",
    "A part of the PyTorch trace lies outside the recording, so stalls there cannot be ruled out",
    "Only the recording shows what the driver did.",
    "Launch the job with kfd-tracer record -- COMMAND, and let it run to the end.",
)
