"""The sentences of evidence about one incident. They say what was seen, never what was not."""

from collections.abc import Iterator

import attrs
import numpy as np

from tracer.analysis import wording
from tracer.analysis.findings.facts import Facts
from tracer.analysis.processes import Machine
from tracer.analysis.report.results import HostReport
from tracer.analysis.totals.allocations import Allocations
from tracer.analysis.totals.incident_context import BEFORE_NS, Context, Unmaps
from tracer.analysis.totals.incident_fold import HostStory
from tracer.analysis.totals.traces import sane
from tracer.logs.incident import Incident
from tracer.text import format_date, format_duration, format_size, plural

_MAX_KERNEL_NAME = 80
_COMPACTION = ("compact_stall", "compact_isolated")


@attrs.define(eq=False)
class Case:
    """An incident in its place. `first` is the failure that it followed from, if any."""

    facts: Facts
    machine: Machine
    story: HostStory
    incident: Incident
    first: "Case | None" = None
    consequences: list[Incident] = attrs.field(factory=list)

    @property
    def origin(self) -> Incident | None:
        """The first failure of its story, unless it is that itself."""
        return self.first.incident if self.first else None

    @property
    def context(self) -> Context:
        """What a recording shows before it."""
        return self.story.contexts.of(self.incident)

    @property
    def host(self) -> HostReport:
        """The totals of its host."""
        return self.facts.hosts[self.machine]


def _moment(case: Case) -> str | None:
    """Return the best that is known of an incident's time."""
    time_ns, start_ns = case.incident.time_ns, case.host.start_ns
    date = format_date(case.story.unix_ns(time_ns)) or case.incident.stamp
    if time_ns is None:
        return date
    if case.story.has_recording and start_ns is not None and time_ns >= start_ns:
        offset = format_duration(time_ns - start_ns)
        return f"{offset} ({date})" if date else offset
    return date or f"{time_ns / 1e9:,.3f} s by the log's clock"


def when(case: Case, *, is_one_of_several: bool) -> str | None:
    """Say when an incident began and, of a long burst, how long it went on."""
    incident, moment = case.incident, _moment(case)
    if moment is None:
        return None
    if is_one_of_several:
        on_gpu = f", on {incident.gpu}" if incident.has_gpu else ""
        return f"The first was at {moment}{on_gpu}."
    length_ns = (incident.end_ns or 0) - (incident.time_ns or 0)
    if incident.count > 1 and length_ns:
        return f"From {moment}, for {format_duration(length_ns)}."
    return f"At {moment}."


def brief(case: Case) -> str:
    """Name one of several incidents in a few words."""
    incident, moment = case.incident, _moment(case)
    names = incident.process, incident.gpu if incident.has_gpu else None
    who = " on ".join(filter(None, names)) or "one"
    return f"{who} at {moment}" if moment else who


def about(case: Case) -> Iterator[str]:
    """Yield what a recording or the runtime knows of this very incident."""
    incident, context = case.incident, case.context
    if incident.id == "vm-fault":
        yield from _about_fault(case)
    if incident.id in ("scheduler-hang", "gpu-reset") and case.origin is None:
        yield from _unanswered_eviction(case)
    if incident.id == "runlist-oversubscribed":
        yield from _gpu_processes(case)
    if incident.id == "gpu-reset" and incident.recovered:
        length_ns = (incident.end_ns or 0) - (incident.time_ns or 0)
        is_timed = length_ns and "begun" in incident.facts
        yield f"It recovered after {format_duration(length_ns)}." if is_timed else "It recovered."
    if "function" in incident.facts:
        yield f"It was in {incident.facts['function']}."
    if "kernel" in incident.facts:
        name = wording.shorten(incident.facts["kernel"], _MAX_KERNEL_NAME)
        yield f"The runtime names kernel {name}."
    elif context.kernel and incident.id in ("vm-fault", "scheduler-hang", "gpu-reset"):
        name = wording.shorten(context.kernel.name or "(unnamed)", _MAX_KERNEL_NAME)
        has_ended = context.kernel.duration_ns is not None
        yield f"Kernel {name} {'was running' if has_ended else 'had begun, and never finished'}."


def _about_fault(case: Case) -> Iterator[str]:
    incident = case.incident
    if incident.client:
        yield f"The log names client {incident.client}."
    elif incident.fault.reason:
        yield f"The runtime's reason: {incident.fault.reason}."
    is_stranger = incident.pid is not None and incident.pid not in case.machine.lives
    if is_stranger and case.host.command:
        yield "That process is not known to be part of the recorded job."
    place = _place_of_fault(case)
    if place:
        yield f"The address is {place}."
    if case.context.unmaps and incident.time_ns is not None:
        yield _unmaps(case, case.context.unmaps, incident.time_ns)


def _place_of_fault(case: Case) -> str | None:
    """The runtime's message names no process, so there the address must fit only one."""
    incident, lives = case.incident, case.machine.lives
    if incident.address is None:
        return None
    pids = list(lives) if incident.pid is None else [incident.pid]
    allocations, places = case.facts.fold(Allocations), []
    for pid in filter(lives.__contains__, pids):
        life = case.facts.state.processes.holder(case.machine, pid, incident.time_ns)
        places.append(allocations.place(life, incident.address, incident.time_ns, case.facts))
    found = list(filter(None, places))
    return found[0] if len(found) == 1 else None


def _unmaps(case: Case, unmaps: Unmaps, time_ns: int) -> str:
    last = unmaps.last
    age = format_duration(max(time_ns - last.time_ns, 0))
    at_least = "at least " if case.context.is_partial else ""
    text = (
        f"Just before it came {at_least}{plural(unmaps.count, 'unmap')} of the "
        f"{format_size(last.size_bytes)} with that address, the last {age} before"
    )
    if last.trigger == "unmap_from_cpu":
        return f"{text}, by the process itself."
    memory = case.facts.state.hosts[case.machine].memory
    rises = memory.rises(np.array([sane(unmaps.first_ns)]), np.array([sane(last.time_ns)]))
    if not rises:
        return f"{text}."
    did = "compacted" if any(name in rises for name in _COMPACTION) else "moved"
    return f"{text}, while the host {did} memory ({wording.rises(rises)})."


def _unanswered_eviction(case: Case) -> Iterator[str]:
    incident, stall = case.incident, case.context.eviction
    is_schedulers = incident.id == "scheduler-hang" or incident.suspect == "driver"
    if stall is None or not is_schedulers or set(stall.triggers) <= {"suspend"}:
        return
    holders = case.machine.lives.get(stall.pid, [])
    name = holders[0].name if len(holders) == 1 else None
    who = f"{name} ({stall.pid})" if name else f"pid {stall.pid}"
    age = format_duration(max((incident.time_ns or 0) - stall.time_ns, 0))
    yield (
        f"{age} earlier the driver had asked it to stop the queues of {who} (an eviction, "
        f"trigger {stall.triggers[0]}), and the scheduler never answered."
    )


def _gpu_processes(case: Case) -> Iterator[str]:
    time_ns = case.incident.time_ns or 0
    alive = [
        process
        for process in case.facts.processes
        if process.life.machine is case.machine
        and (process.life.start_ns or 0) <= time_ns
        and (process.life.exit_ns is None or process.life.exit_ns >= time_ns)
    ]
    if alive:
        yield f"The recording shows {plural(len(alive), 'process', 'processes')} on the GPUs."


def before(case: Case) -> Iterator[str]:
    """Yield what else the host's GPUs did in the seconds before a first failure."""
    time_ns, context = case.incident.time_ns, case.context
    if time_ns is None or case.origin or case.incident.id not in ("vm-fault", "gpu-reset"):
        return
    stalls, time_ns = 0, sane(time_ns)
    for process in case.facts.processes:
        if process.life.machine is case.machine:
            episodes = process.episodes
            stalls += int(
                ((episodes.starts < time_ns) & (episodes.ends > time_ns - BEFORE_NS)).sum()
            )
    counts = {"stall": stalls, "page fault": context.faults, "migration": context.migrations}
    seen = [plural(count, noun) for noun, count in counts.items() if count]
    if seen:
        at_least = "at least " if context.is_partial else ""
        yield f"In the {format_duration(BEFORE_NS)} before: {at_least}{wording.listing(seen)}."
