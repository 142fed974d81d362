"""Each host's faults, hangs and resets, and its versions, as a fold.

`tracer.logs.incidents` does the reading, as it does for the live views. This adds what only a
report has: the surroundings of each incident, and the choice of processes.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tracer.analysis import wording
from tracer.analysis.processes import Machine
from tracer.analysis.report import results
from tracer.analysis.report.results import Finding, Versions
from tracer.analysis.totals.fold import Fields, Fold
from tracer.analysis.totals.incident_context import Context, Contexts
from tracer.analysis.totals.traces import HeldTrace
from tracer.logs import versions
from tracer.logs.boots import KERNEL_LOG, RUNTIME_STDERR
from tracer.logs.faults import COPY_ENGINE
from tracer.logs.incidents import Incident, Incidents
from tracer.records.batch import Batch
from tracer.records.coverage import DEVICE_FIGURES, Coverage
from tracer.records.header import Header
from tracer.records.roles import chosen_pids
from tracer.text import plural

if TYPE_CHECKING:
    from tracer.analysis.findings.facts import Facts
    from tracer.analysis.totals.state import State

_FIGURE_IDS = {"resets": "gpu-reset", "vm_faults": "vm-fault", "throttles": "throttled"}
_ALWAYS_LOGGED = ("resets", "vm_faults")  # so a kernel log without one shows that there was none


def is_crash_log(header: Header) -> bool:
    """Whether a trace was read from a saved kernel log or from a job's stderr."""
    return header.settings.get("format") in (KERNEL_LOG, RUNTIME_STDERR)


def has_kernel_log(header: Header) -> bool:
    """Whether a trace holds the kernel log's lines, so that having none means something."""
    context = header.settings.get("context")
    return isinstance(context, dict) and bool(context.get("kernel_log"))


def _would_log_incidents(header: Header) -> bool:
    """The kernel log of a machine with no GPU is silent whatever the job does."""
    has_no_gpu = not header.gpus and Coverage.of(header).scope == "none"
    return has_kernel_log(header) and (is_crash_log(header) or not has_no_gpu)


class HostStory:
    """What happened on one boot of one host. `chosen` has the incidents that the report lists."""

    def __init__(self) -> None:
        self.incidents = Incidents()
        self.contexts = Contexts()
        self.headers: list[Header] = []
        self.chosen: list[Incident] = []
        self.is_narrowed_by_pid = False

    def choose(self) -> None:
        """Leave out the incidents of processes that `--pid` or `--job` did not choose."""
        pids = chosen_pids(*self.headers)
        self.is_narrowed_by_pid = pids is not None
        self.chosen = [incident for incident in self.incidents.all() if incident.concerns(pids)]

    def count(self, id_: str) -> int:
        """Return how often something occurred among the chosen processes."""
        if self.is_narrowed_by_pid:
            return sum(incident.count for incident in self.chosen if incident.id == id_)
        return self.incidents.count(id_)

    def unix_ns(self, time_ns: int | None) -> int | None:
        """Return the wall-clock time, by the trace that began last before it."""
        dated = [header for header in self.headers if header.unix_ns(0) is not None]
        if time_ns is None or not dated:
            return None
        begun = [header for header in dated if (header.start_ns or 0) <= time_ns]
        return max(begun or dated[:1], key=lambda header: header.start_ns or 0).unix_ns(time_ns)

    @property
    def has_recording(self) -> bool:
        """Whether some input is more than a crash log."""
        return not all(map(is_crash_log, self.headers))


def suspect(incident: Incident, context: Context) -> str | None:
    """Return whose fault an incident likely is, given what a recording shows before it."""
    if incident.suspect or context.unmaps is None:
        return incident.suspect
    if context.unmaps.last.trigger == "unmap_from_cpu":
        return "job"  # it freed the memory itself
    return "driver" if incident.fault.unit == COPY_ENGINE else None


class HostIncidents(Fold):
    """The fold of faults, hangs and resets. `stories` has each host's."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        self.stories: dict[Machine, HostStory] = {}
        self._shares = 1

    def add_batch(self, batch: Batch, trace: HeldTrace) -> None:
        story = self.stories.get(trace.machine)
        if story is None:
            story = self.stories[trace.machine] = HostStory()
            self._share_memory(story)
        story.contexts.add(batch, story.incidents.add(batch))

    def _share_memory(self, newcomer: HostStory) -> None:
        """The hosts' shares halve whenever their number doubles, so that this is seldom done."""
        if len(self.stories) > self._shares:
            self._shares = 2 * len(self.stories)
            for story in self.stories.values():
                story.contexts.share_with(self._shares)
        else:
            newcomer.contexts.share_with(self._shares)

    def prepare(self, facts: "Facts") -> None:
        for machine, host in self.state.hosts.items():
            story = self.stories.setdefault(machine, HostStory())
            story.headers = [trace.header for trace in host.traces]
            story.choose()
            for incident in story.chosen:
                holders = machine.lives.get(incident.pid or 0, [])
                if incident.name is None and len(holders) == 1:
                    incident.name = holders[0].name

    def lines(self, machine: Machine, id_: str) -> tuple[str, ...]:
        """Return the kernel log's lines about one kind of incident on a host."""
        chosen = self.stories[machine].chosen
        return tuple(line for each in chosen if each.id == id_ for line in each.lines)

    def host_fields(self, machine: Machine, facts: "Facts") -> Fields:
        host, story = self.state.hosts[machine], self.stories[machine]
        fields: dict[str, object] = {
            "kernel_log_read": any(map(_would_log_incidents, story.headers)),
            "versions": _versions(story, host.settings),
            "settings": {
                name: value
                for name, value in host.settings.items()
                if not name.startswith(versions.VERSION_PREFIXES)
            },
        }
        for name, kind in DEVICE_FIGURES.items():
            count = story.count(_FIGURE_IDS[name])
            is_measured = any(trace.coverage.measures(kind) for trace in host.traces)
            is_logged = name in _ALWAYS_LOGGED and fields["kernel_log_read"]
            fields[name] = count if count or is_measured or is_logged else None
        return fields

    def report_fields(self, facts: "Facts") -> Fields:
        listed = [
            _result(incident, story, facts.hosts[machine].host)
            for machine, story in self.stories.items()
            for incident in story.chosen
        ]
        if all(incident.unix_ns is not None for incident in listed):
            listed.sort(key=lambda incident: incident.unix_ns or 0)
        return {"incidents": tuple(listed)}

    def notes(self, facts: "Facts") -> Iterator[Finding]:
        stories = self.stories.values()
        forgotten = sum(story.incidents.forgotten for story in stories)
        if forgotten:
            yield wording.limit_note(f"The oldest {plural(forgotten, 'incident')} are not listed")
        yield from _unexplained_note(list(stories))
        if any(map(_has_undated_incident, stories)):
            yield wording.note(
                "log-clock",
                "The log gives no full date, so its times are shown as it wrote them",
                "Its year, its time zone or its clock is missing, and we do not guess them.",
                "For exact dates, save it with journalctl -k -o short-iso-precise.",
            )
        if any(header.settings.get("assumed_zone") for s in stories for header in s.headers):
            yield wording.note(
                "log-clock",
                "The log gives no time zone, so its dates were taken to be in this machine's",
                "They come from the time that its writer put before the first event.",
                "Set TZ to the zone of the machine that wrote it.",
            )

    def quiet_summary(self, facts: "Facts") -> str | None:
        stories = self.stories.values()
        complaints = sum(story.incidents.unexplained.count for story in stories)
        has_crashed = any(story.incidents.unexplained.has_kernel_crash for story in stories)
        if has_crashed and complaints:
            return (
                "The kernel crashed or locked up. The log does not show whether the GPU driver "
                f"was the cause, but has {plural(complaints, 'complaint')} from it."
            )
        if has_crashed:
            return (
                "The kernel log shows no GPU fault, hang or reset, but the kernel crashed or "
                "locked up, with no sign of the GPU driver in its stack."
            )
        if complaints:
            return (
                "The kernel log shows no GPU fault, hang or reset that we know, but has "
                f"{plural(complaints, 'other complaint')} from the driver."
            )
        if not stories or any(story.has_recording for story in stories):
            return None
        if any(trace.selected for trace in self.state.traces.values()):
            return "Nothing that was selected has a GPU fault, hang or reset."
        lines = sum(story.incidents.driver_lines for story in stories)
        if lines:
            return (
                "Nothing is wrong in this kernel log: no GPU fault, hang or reset in "
                f"{plural(lines, 'line')} from the amdgpu driver."
            )
        return (
            "Nothing is wrong in this kernel log, but it has no line from the amdgpu driver: "
            "check that it is from the right machine and boot (journalctl -k -b -1 is the last)."
        )


def _has_undated_incident(story: HostStory) -> bool:
    is_undated = bool(story.chosen) and story.unix_ns(0) is None
    return is_undated and any(
        header.settings.get("format") == KERNEL_LOG for header in story.headers
    )


def _unexplained_note(stories: list[HostStory]) -> Iterator[Finding]:
    """After a failure the driver complains of much, so only a quiet host's complaints count."""
    quiet = [s.incidents.unexplained for s in stories if not any(i.is_fatal for i in s.chosen)]
    count = sum(unexplained.count for unexplained in quiet)
    if count:
        lines = tuple(dict.fromkeys(line for each in quiet for line in each.lines))[:10]
        yield Finding(
            id="unexplained-log-lines",
            title=f"The driver logged {plural(count, 'complaint')} that we have no pattern for",
            evidence=f"The first: {wording.shorten(lines[0], 200)}",
            advice="Many are harmless. If the job failed at that time, quote them in a bug report.",
            kernel_log=lines,
        )


def _result(incident: Incident, story: HostStory, host: str | None) -> results.Incident:
    return results.Incident(
        id=incident.id,
        host=host,
        time_ns=incident.time_ns,
        unix_ns=story.unix_ns(incident.time_ns),
        description=incident.description,
        pci_address=incident.pci_address,
        pid=incident.pid,
        name=incident.name,
        count=incident.count,
        suspect=suspect(incident, story.contexts.of(incident)),
        recovered=incident.recovered,
        address=incident.address,
        access=incident.access,
        client=incident.client,
        lines=tuple(incident.lines),
        stamp=incident.stamp,
        end_ns=incident.end_ns,
        gpu_ids=incident.gpu_ids,
    )


def _versions(story: HostStory, settings: dict[str, str]) -> Versions:
    boot = story.incidents.boot
    known = boot.versions | settings
    kernels = (header.kernel for header in reversed(story.headers))
    tracers = (header.tracer_version for header in reversed(story.headers))
    driver = known.get(versions.PACKAGE)
    if driver is None and any(name in settings for name in versions.PARAMETERS):
        driver = "the kernel's own"
    elif driver is None and versions.DRM in known:
        driver = f"DRM {known[versions.DRM]}"
    return Versions(
        kernel=next(filter(None, kernels), known.get(versions.KERNEL)),
        driver=driver,
        firmware={
            name.removeprefix(versions.FIRMWARE): value
            for name, value in known.items()
            if name.startswith(versions.FIRMWARE)
        },
        runtime=known.get(versions.RUNTIME),
        tracer=next(filter(None, tracers), None),
        parameters=boot.parameters | versions.changed_parameters(settings),
    )
