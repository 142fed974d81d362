"""The check for GPU faults, hangs and resets since this machine booted."""

from collections import Counter

from tracer.clock import now_ns
from tracer.doctor.findings import Check
from tracer.host.kernel_log import LogReader
from tracer.logs.incidents import Incidents
from tracer.records.batch import Batch
from tracer.text import format_duration, plural

_ID = "incidents"
_MAX_READINGS = 500  # of 2,000 lines each, which is more than the largest log buffer holds
_REPORT = "journalctl -k -b | kfd-tracer report -"


def check() -> Check:
    """Say what the kernel log still holds of incidents. It changes nothing."""
    reader, incidents = LogReader(since_boot=True), Incidents()
    try:
        for _ in range(_MAX_READINGS):
            incidents.add(Batch(reader.read()))
            if not reader.has_more:
                break
    finally:
        reader.close()
    if reader.problem:
        detail = "earlier GPU faults, hangs and resets are unknown, as the kernel log is unreadable"
        return Check(_ID, "note", detail, f"sudo {_REPORT}")
    found = incidents.all()
    if not found:
        return Check(_ID, "ok", "no GPU fault, hang or reset in what the kernel log still holds")
    kinds = Counter(incident.id for incident in found)
    listing = ", ".join(f"{count:,} {id_}" for id_, count in kinds.items())
    age = format_duration(max(now_ns() - (found[-1].time_ns or 0), 0))
    detail = f"{plural(len(found), 'incident')} since boot ({listing}), the last {age} ago"
    return Check(_ID, "note", detail, _REPORT)
