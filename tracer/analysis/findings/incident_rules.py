"""A reset, a VM fault or throttling is a finding by itself. This adds what came before it."""

from collections.abc import Iterator

from tracer import records
from tracer.analysis import wording
from tracer.analysis.report.results import Finding, HostReport
from tracer.analysis.totals.incidents import BEFORE_NS, Incident, Incidents
from tracer.records.header import Header
from tracer.text import format_duration, plural

MAX_LOG_LINES = 20
_CAUSES = {
    "hang": "Work on the GPU stopped making progress. Look for a kernel that never finishes "
    "(record with --runtime), or for an earlier VM fault.",
    "RAS": "The hardware reported an error. Read its counts with amd-smi metric --ecc, and take "
    "the GPU out of service if they rise.",
    "user trigger": "Somebody asked for this reset, as with amd-smi reset.",
}


def diagnose(
    incidents: Incidents,
    host: HostReport,
    header: Header,
    stalls_before: dict[type, int],
    *,
    with_host: bool,
) -> Iterator[Finding]:
    for kind, incident in incidents.last.items():
        event, count = incident.event, incidents.count(kind)
        gpus = [str(gpu_id) for gpu_id in incident.gpus if gpu_id is not None]
        where = "a GPU" if not gpus else f"GPU {gpus[0]}" if len(gpus) == 1 else f"{len(gpus)} GPUs"
        where += f" on {host.host}" if with_host and host.host else ""
        times = "" if count == 1 else f" {count:,} times"
        if isinstance(event, records.Throttle):
            id_, title = "throttled", f"{where} slowed down{times} to stay within its limits"
            fact, advice = _throttled(list(incidents.throttle_reasons))
        elif isinstance(event, records.VmFault):
            id_, title = "vm-fault", f"{where} made a forbidden memory access{times}"
            fact = f"The driver names thread {event.tid} ({event.name}), which attached to the GPU."
            advice = (
                "A kernel likely ran past a buffer, or used one that was freed. To find which, "
                "record with --runtime, or run with AMD_SERIALIZE_KERNEL=3."
            )
        else:
            id_, title = "gpu-reset", f"{where} {'were' if len(gpus) > 1 else 'was'} reset{times}"
            title += f": {event.cause}" if event.cause else ""
            fact = "It recovered." if incident.recovered else "No recovery was seen."
            known = (text for word, text in _CAUSES.items() if word in (event.cause or ""))
            advice = next(known, "Look in the kernel log (dmesg) for the cause.")
            advice += " Jobs that were on the GPU have to be restarted."
        before = _before(incident, incidents, stalls_before[kind])
        log = sorted(incident.log, key=lambda line: abs((line.time_ns or 0) - (event.time_ns or 0)))
        log = sorted(log[:MAX_LOG_LINES], key=lambda line: line.time_ns or 0)
        yield Finding(
            id=id_,
            title=wording.sentence(title),
            evidence=f"{_when(event.time_ns, count, host, header)}{fact}{before}",
            advice=advice,
            kernel_log=tuple(line.text for line in log),
        )


def _when(time_ns: int | None, count: int, host: HostReport, header: Header) -> str:
    if time_ns is None or host.start_ns is None:
        return ""
    wall = wording.wall_time(header.unix_ns(time_ns))
    offset = format_duration(max(time_ns - host.start_ns, 0))
    return f"{'At' if count == 1 else 'The last was at'} {offset}{f' ({wall})' if wall else ''}. "


def _before(incident: Incident, incidents: Incidents, stalls: int) -> str:
    if (time_ns := incident.event.time_ns) is None:
        return ""
    counts = {
        "stall": stalls,
        "page fault": incident.faults_before,
        "migration": incident.migrations_before,
    }
    seen = [plural(count, noun) for noun, count in counts.items() if count]
    nouns = {
        records.VmFault: "a VM fault",
        records.Throttle: "throttling",
        records.ResetStart: "a reset",
    }
    for kind, noun in nouns.items():
        other = incidents.last.get(kind)
        if (
            other
            and other is not incident
            and 0 <= time_ns - (other.event.time_ns or 0) <= BEFORE_NS
        ):
            seen.append(noun)
    text = (
        f" In the {format_duration(BEFORE_NS)} before: {wording.listing(seen) or 'no other event'}."
    )
    if incident.kernel:
        text += f" Kernel {wording.shorten(incident.kernel, 80)} had begun, and never finished."
    return text


def _throttled(reasons: list[str]) -> tuple[str, str]:
    words = [reason.upper() for reason in reasons]
    hot = [word for word in words if word.startswith(("TEMP_", "VRHOT", "PROCHOT"))]
    advice = ["It is too hot: check its cooling, and the air that reaches it."] if hot else []
    if len(hot) < len(words):
        advice.append(
            "It met a power or current limit: compare its cap with amd-smi static --limit."
        )
    fact = f"Reasons: {', '.join(reasons[:12])}." if reasons else "The driver gave no reason."
    return (
        f"{fact} The driver reports at most about one a minute.",
        " ".join(advice) or "Watch its temperature and power with amd-smi monitor.",
    )
