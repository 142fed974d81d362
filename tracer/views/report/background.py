"""What a report says in sentences of its own: what was traced, with which software, and when.

The sentences may hold outside text. Whoever prints them makes it harmless.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracer.analysis import wording
from tracer.analysis.report import figures
from tracer.analysis.report.results import (
    CounterTotal,
    HostReport,
    Incident,
    Report,
    SampleTotal,
)
from tracer.text import (
    MINUTE_NS,
    format_date,
    format_duration,
    format_share,
    local_time,
    plural,
)
from tracer.views import phrases

SIMULATED = "[simulated] "
LOWER_BOUNDS = "Events are or may be missing, so totals are lower bounds (≥)."
REQUESTED = "Sizes of migrations are what was requested; less may have moved."
# In a trace this long, people look for a time of day, not for the time since its start.
_DATED_FROM_NS = 10 * MINUTE_NS
_MOST_MODELS = _MOST_HOST_NAMES = 3
_COUNTERS_PER_ROW = 4
_ALWAYS_RAN = 0.9995  # a share of the time that would print as 100%
_SUSPECTS = {
    "job": "the job",
    "driver": "the driver or firmware",
    "hardware": "the hardware",
    "host": "the host",
}


class Remark(NamedTuple):
    """A figure or a fact that needs no table."""

    label: str
    text: str


def labelled(report: Report, text: str) -> str:
    """Return `text`, marked as simulated if the report is."""
    return SIMULATED + text if report.simulated else text


def is_only_logs(report: Report) -> bool:
    """Return whether a report is of kernel logs or a job's output, with no recording."""
    logged = {spot.host for spot in report.blind_spots if spot.id == "log-only"}
    return not report.processes and all(host.host in logged for host in report.hosts)


def scope(report: Report, *, with_command: bool = True) -> str:
    """Return what was traced, in a line."""
    hosts = report.hosts
    if not hosts:
        return "No traced time was selected"
    names = {host.host for host in hosts}
    where = plural(len(names), "host") if len(names) > 1 else hosts[0].host
    if is_only_logs(report):
        text = f"Read from a log of {where}" if where else "Read from a log"
    else:
        text = f"Traced {format_duration(figures.traced_ns(report))}"
        text += f" on {where}" if where else ""
    start = format_date(min((h.start_unix_ns for h in hosts if h.start_unix_ns), default=None))
    if start:
        text += f", which begins at {start}" if is_only_logs(report) else f" from {start}"
    gpus_of = {host.host: host.gpus for host in hosts if host.gpus}  # once, however often it booted
    gpus = Counter(gpu.architecture or "GPU" for own in gpus_of.values() for gpu in own)
    for model, count in gpus.most_common(_MOST_MODELS):
        text += f", {count} x {model}"
    for label in "job", "container":
        values = {getattr(process, label) for process in report.processes}
        if len(values) == 1 and None not in values:
            text += f", {label} {wording.shorten(values.pop(), 32)}"
    if with_command and len(hosts) == 1 and hosts[0].command:
        text += f": {' '.join(hosts[0].command)}"
    return text


class Clock:
    """Spells times on a report's hosts: as dates if it is long, and otherwise from the start."""

    def __init__(self, report: Report) -> None:
        self._boots: dict[str | None, list[HostReport]] = {}
        for host in report.hosts:
            self._boots.setdefault(host.host, []).append(host)
        starts = [host.start_unix_ns for host in report.hosts if host.start_unix_ns is not None]
        length_ns = max((host.duration_ns for host in report.hosts), default=0)
        apart_ns = max(starts) - min(starts) if starts else 0
        self._is_dated = length_ns + apart_ns >= _DATED_FROM_NS

    def say(self, host_name: str | None, time_ns: int, offset_ns: int | None = None) -> str:
        """Spell `time_ns`. If it is known, `offset_ns` tells apart several boots of one host."""
        boots = self._boots.get(host_name, [])
        if offset_ns is not None:
            boots = [host for host in boots if (host.start_ns or 0) + offset_ns == time_ns]
        elif len(boots) > 1:
            boots = [b for b in boots if 0 <= time_ns - (b.start_ns or 0) <= b.duration_ns]
        if len(boots) != 1:
            return phrases.moment(None, None, time_ns)
        (host,) = boots
        offset_ns = time_ns - (host.start_ns or 0)
        if self._is_dated and host.start_unix_ns is not None:
            moment = local_time(host.start_unix_ns + offset_ns)
            if moment:
                return f"{moment:%Y-%m-%d %H:%M:%S}"
        return format_duration(offset_ns) if offset_ns else "0 s"


def incident_time(incident: Incident) -> str:
    """Return an incident's date or, failing that, what is known of its time."""
    return phrases.moment(incident.unix_ns, incident.stamp, incident.time_ns)


def incident_text(incident: Incident, *, with_host: bool) -> str:
    """Return what happened, where, how often and whose fault it likely was, in sentences."""
    text = phrases.incident(incident)
    if with_host and incident.host:
        text = f"On {incident.host}: {text}"
    text = f"{wording.sentence(text)}."
    if incident.suspect:
        text += f" Suspect: {_SUSPECTS.get(incident.suspect, incident.suspect)}."
    return text


def has_several_hosts(report: Report) -> bool:
    return len({host.host for host in report.hosts}) > 1


def software(host: HostReport) -> list[Remark]:
    """Return the versions that are known for a host, and its changed driver parameters."""
    versions = host.versions
    firmware = ", ".join(f"{name} {version}" for name, version in versions.firmware.items())
    parameters = ", ".join(f"{name}={value}" for name, value in versions.parameters.items())
    parts = {
        "kernel": versions.kernel,
        "driver": versions.driver,
        "firmware": firmware,
        "ROCm runtime": versions.runtime,
        "kfd-tracer": versions.tracer,
        "changed amdgpu parameters": parameters,
    }
    return [Remark(label, text) for label, text in parts.items() if text]


def versions(report: Report, limit: int) -> list[Remark]:
    """Return a remark for each set of versions, naming its hosts if they differ."""
    hosts_by_text: dict[str, list[str]] = {}
    for host in report.hosts:
        text = "; ".join(f"{label}: {text}" for label, text in software(host))
        if text:
            hosts_by_text.setdefault(text, []).append(host.host or "an unnamed host")
    if [len(hosts) for hosts in hosts_by_text.values()] == [len(report.hosts)]:
        return [Remark("Versions", text) for text in hosts_by_text]
    found = [Remark(f"Versions on {some(names)}", text) for text, names in hosts_by_text.items()]
    return found[:limit]


def some(names: Sequence[str]) -> str:
    """Return a few of `names`, and how many more there are."""
    names = list(dict.fromkeys(names))
    if len(names) <= _MOST_HOST_NAMES:
        return wording.listing(names)
    return ", ".join(names[:_MOST_HOST_NAMES]) + _and_more(len(names) - _MOST_HOST_NAMES)


def counts(report: Report, limit: int) -> list[Remark]:
    """Return the perf counters and samples of the first `limit` hosts."""
    found = []
    for host in report.hosts[:limit]:
        where = f" on {host.host}" if has_several_hosts(report) else ""
        if host.counters:
            shown = host.counters[: _COUNTERS_PER_ROW * limit]
            text = ", ".join(f"{counter.name} {_counter_text(counter)}" for counter in shown)
            more = _and_more(len(host.counters) - len(shown))
            found.append(Remark(f"Counters{where}", text + more))
        for samples in host.samples[:limit]:
            found.append(Remark(f"Samples{where}", _samples_text(samples, limit)))
    return found


def trigger_meanings(report: Report) -> Iterator[Remark]:
    """Explain each of the driver's words for a trigger that the report's tables have."""
    used: set[str | None] = set()
    for process in report.processes:
        used.update(trigger for stall in process.longest_stalls for trigger in stall.triggers)
        used.update(way.trigger for way in process.migrations)
    for trigger, meaning in phrases.TRIGGERS.items():
        if trigger in used:
            yield Remark(trigger, meaning)


def _counter_text(counter: CounterTotal) -> str:
    if counter.total is None:
        return "?"
    if counter.unit == "ns":
        text = format_duration(counter.total)
    else:
        number = f"{counter.total:,.0f}" if counter.total >= 100 else f"{counter.total:.3g}"
        text = f"{number} {counter.unit or ''}".strip()
    if counter.running_share is not None and counter.running_share < _ALWAYS_RAN:
        return f"about {text} (ran {format_share(counter.running_share)} of the time)"
    return text


def _samples_text(samples: SampleTotal, limit: int) -> str:
    text = f"{samples.count:,} of {samples.event}"
    sites = [
        f"{wording.site(site)} {format_share(site.count, samples.count)}"
        for site in samples.sites[:limit]
    ]
    if sites:
        text += f", most in {', '.join(sites)}"
    return text


def _and_more(count: int) -> str:
    return f" and {count:,} more" if count > 0 else ""
