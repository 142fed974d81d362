"""Faults, hangs and resets as findings, told in order.

An incident follows from an earlier one on the same GPU if it can be its consequence and comes soon
after it: a fault may hang the scheduler, and a hang leads to a reset. The first failure's finding
tells what followed, and comes first. A host's incidents with the same advice share one finding.
"""

from collections.abc import Iterator, Sequence

from tracer.analysis import wording
from tracer.analysis.findings import incident_evidence
from tracer.analysis.findings.facts import Facts
from tracer.analysis.findings.incident_advice import Advice, Situation, advise
from tracer.analysis.findings.incident_evidence import Case
from tracer.analysis.processes import Machine
from tracer.analysis.report.results import Finding
from tracer.analysis.totals.incident_fold import HostIncidents, HostStory
from tracer.logs.incident import Incident
from tracer.logs.incident_list import is_same_gpu
from tracer.text import MINUTE_NS, format_duration, plural

MAX_NAMED = 8

# A ring's time limit may be a minute, and `dmesg -H` gives only the minute.
_CONSEQUENCE_NS = 2 * MINUTE_NS + MINUTE_NS // 2
_MAX_LOOK_BACK = 64
# What each kind of incident can follow from.
_CAUSED_BY = {
    "scheduler-hang": ("vm-fault", "hardware-error", "smu-hang", "ring-timeout"),
    "ring-timeout": ("vm-fault", "hardware-error", "smu-hang", "scheduler-hang"),
    "smu-hang": ("hardware-error",),
    "gpu-reset": ("vm-fault", "hardware-error", "smu-hang", "scheduler-hang", "ring-timeout"),
    "hung-task": ("hardware-error", "smu-hang", "scheduler-hang", "ring-timeout", "gpu-reset"),
    "driver-crash": ("hardware-error", "smu-hang", "scheduler-hang", "ring-timeout", "gpu-reset"),
}
_ORIGINS = {
    "vm-fault": "the forbidden memory access",
    "hardware-error": "the hardware error",
    "smu-hang": "the power firmware stopped answering",
    "scheduler-hang": "the scheduler stopped answering",
    "ring-timeout": "the timeout",
    "gpu-reset": "the reset",
}
_CONSEQUENCES = {
    "scheduler-hang": "its scheduler stopped answering",
    "ring-timeout": "work on it timed out",
    "smu-hang": "its power firmware stopped answering",
    "hung-task": "a process got stuck in the driver",
    "driver-crash": "the driver crashed or locked up",
}


def find(facts: Facts) -> Iterator[Finding]:
    """Yield the findings about incidents: first failures, what followed, then mere slowdowns.

    It runs after the rules about stalls, whose findings say more than the log's slow restores do.
    """
    quoted = {
        line for found in facts.found_for.values() for each in found for line in each.kernel_log
    }
    groups: dict[tuple[str | None, str, Advice], list[Case]] = {}
    for machine, story in facts.fold(HostIncidents).stories.items():
        for case in _cases(facts, machine, story):
            if case.incident.id == "slow-restore" and quoted.intersection(case.incident.lines):
                continue
            advice = advise(Situation(case.incident, case.origin, case.context, case.host.versions))
            groups.setdefault((case.host.host, case.incident.id, advice), []).append(case)
    for (_, _, advice), cases in sorted(groups.items(), key=lambda group: _rank(group[1])):
        yield _finding(cases, advice)


def _rank(cases: Sequence[Case]) -> tuple[bool, bool, bool, bool]:
    """The worst story leads, and among equals the earliest."""
    first = cases[0]
    stories = [each for case in cases for each in (case.incident, *case.consequences)]
    return (
        not first.incident.is_fatal,
        first.origin is not None,
        not any(map(_needs_a_reboot, stories)),
        all(map(_spared_the_gpu, stories)),
    )


def _needs_a_reboot(incident: Incident) -> bool:
    if incident.id == "gpu-reset":
        return incident.recovered is False
    return incident.id in ("smu-hang", "driver-crash") or incident.cause == "lost"


def _spared_the_gpu(incident: Incident) -> bool:
    return incident.id == "oom-kill" or (incident.id == "ring-timeout" and bool(incident.recovered))


def _cases(facts: Facts, machine: Machine, story: HostStory) -> list[Case]:
    cases: list[Case] = []
    for incident in sorted(story.chosen, key=lambda incident: incident.story_order):
        if story.has_recording and _is_beside_the_point(incident, machine):
            continue
        case = Case(facts, machine, story, incident)
        for earlier in reversed(cases[-_MAX_LOOK_BACK:]):
            if _follows(incident, earlier):
                case.first = earlier.first or earlier
                case.first.consequences.append(incident)
                break
        cases.append(case)
    return cases


def _is_beside_the_point(incident: Incident, machine: Machine) -> bool:
    """Whether an incident, though listed, says nothing about the recorded jobs."""
    if incident.id == "oom-kill":
        return incident.pid not in machine.lives
    return incident.id == "hardware-error" and not incident.is_fatal


def _follows(incident: Incident, earlier: Case) -> bool:
    cause = earlier.incident
    if cause.id not in _CAUSED_BY.get(incident.id, ()) or not cause.is_fatal:
        return False
    if incident.cause == "user trigger" or not is_same_gpu(incident, cause):
        return False
    story = (earlier.first or earlier).consequences
    if any(each.id == "gpu-reset" and each.recovered for each in (cause, *story)):
        return False  # that story has ended
    if incident.time_ns is None or cause.end_ns is None:
        return incident.time_ns == cause.end_ns
    return incident.time_ns - cause.end_ns <= _CONSEQUENCE_NS


def _finding(cases: Sequence[Case], advice: Advice) -> Finding:
    first = cases[0]
    sentences = [
        incident_evidence.when(first, is_one_of_several=len(cases) > 1),
        *incident_evidence.about(first),
        advice.meaning,
        _sequel(first),
        *incident_evidence.before(first),
        _others(cases),
    ]
    hosts_and_pids = dict.fromkeys(
        (case.host.host, case.incident.pid) for case in cases if case.incident.pid is not None
    )
    remedy = advice.remedy.replace("{gpus}", _named([case.incident.gpu for case in cases]))
    is_reset = first.incident.id == "gpu-reset"
    down = [case.incident.gpu for case in cases if is_reset and case.incident.recovered is False]
    if down:
        remedy += f" If amd-smi list no longer shows {_named(down)}, power the machine off and on."
    return Finding(
        id=first.incident.id,
        title=_title(cases),
        evidence=" ".join(filter(None, sentences)),
        advice=remedy,
        processes=tuple({"host": host, "pid": pid} for host, pid in hosts_and_pids),
        kernel_log=_lines(first),
    )


def _lines(case: Case) -> tuple[str, ...]:
    """Return an incident's own lines or, where they explain nothing, those that came near it."""
    incident = case.incident
    is_unexplained = incident.id == "gpu-reset" and not (case.origin or incident.cause)
    if case.context.lines and (is_unexplained or not incident.lines):
        return tuple(line.text for line in case.context.lines)
    return tuple(incident.lines)


def _title(cases: Sequence[Case]) -> str:
    first = cases[0]
    title = first.incident.description
    gpus = {case.incident.gpu for case in cases if case.incident.has_gpu}
    if len(cases) > 1 and first.incident.id == "gpu-reset":
        title = _resets_title([case.incident for case in cases], len(gpus))
    elif len(cases) > 1:
        where = f" on {len(gpus):,} GPUs" if len(gpus) > 1 else ""
        title += f" (the first of {len(cases):,} such incidents{where})"
    reset = next((each for each in first.consequences if each.id == "gpu-reset"), None)
    if reset and len(cases) == 1:
        title += f"; then {_reset_words(reset)}"
    if first.host.host and any(host.host != first.host.host for host in first.facts.hosts.values()):
        return f"{first.host.host}: {title}"
    return title


def _resets_title(resets: Sequence[Incident], gpus: int) -> str:
    if gpus <= 1:
        title = f"{wording.sentence(resets[0].gpu)} was reset {len(resets):,} times"
    else:
        times = "" if gpus == len(resets) else f" {len(resets):,} times in all"
        title = f"{gpus:,} GPUs were reset{times}"
    causes = {reset.cause for reset in resets}
    if len(causes) == 1 and None not in causes:
        title += f" ({resets[0].cause})"
    failed = [reset.gpu for reset in resets if reset.recovered is False]
    if failed and len(failed) < len(resets):
        return f"{title}, and no recovery was seen of {_named(failed)}"
    return title + resets[0].outcome


def _reset_words(reset: Incident) -> str:
    if reset.cause == "GPU Hang":
        return f"the GPU hung, and was reset{reset.outcome}"
    return f"the GPU was reset{reset.outcome}"


def _sequel(case: Case) -> str | None:
    """Tell what followed from a first failure, or what a later one followed from."""
    incident = case.incident
    if case.origin is not None:
        gap = _gap(case.origin, incident)
        return f"It came {gap or 'just'} after {_ORIGINS[case.origin.id]}."
    if not case.consequences:
        return None
    steps = dict.fromkeys(
        _reset_words(each) if each.id == "gpu-reset" else _CONSEQUENCES[each.id]
        for each in case.consequences
    )
    gap = _gap(incident, case.consequences[0])
    told = "; then ".join(steps)
    if not any(each.id == "gpu-reset" or each.recovered for each in case.consequences):
        told += ". Nothing shows that the GPU came back"
    return f"{gap} later, {told}." if gap else f"Then {told}."


def _gap(earlier: Incident, later: Incident) -> str | None:
    if earlier.time_ns is None or later.time_ns is None or later.time_ns <= earlier.time_ns:
        return None
    return format_duration(later.time_ns - earlier.time_ns)


def _others(cases: Sequence[Case]) -> str | None:
    if len(cases) == 1:
        return None
    others = [incident_evidence.brief(case) for case in cases[1 : MAX_NAMED + 1]]
    if len(cases) > MAX_NAMED + 1:
        others.append(f"and {plural(len(cases) - MAX_NAMED - 1, 'more', 'more')}")
    return f"The {'other' if len(cases) == 2 else 'others'}: {'; '.join(others)}."


def _named(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    if len(distinct) > MAX_NAMED:
        distinct[MAX_NAMED:] = [f"{len(distinct) - MAX_NAMED:,} more"]
    return wording.listing(distinct)
