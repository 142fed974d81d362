"""`doctor`'s findings as text."""

import textwrap
from collections.abc import Iterator

from tracer.doctor.findings import Examination
from tracer.text import printable

_SIGHTS = {
    "launched_events": "the driver's events for a command that kfd-tracer launches",
    "all_events": "the driver's events for processes that run already (--pid, --all)",
    "process_counters": "the driver's counters for any process (--pid, top)",
    "host_activity": "what the host's memory management does meanwhile",
    "kernel_log": "amdgpu's lines in the kernel log",
    "perf": "perf counters and samples (-e, --sample)",
    "runtime": "HIP calls, copies and kernels (--runtime)",
}


def _hanging(lead: str, text: str, width: int) -> list[str]:
    return textwrap.wrap(
        printable(text),
        max(width, 50),
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_on_hyphens=False,
        break_long_words=False,
    )


def lines(examination: Examination, width: int) -> Iterator[str]:
    yield "What can be seen here"
    for name, is_seen in examination.can_see.items():
        yield from _hanging(f"  {'yes' if is_seen else 'NO':<4} ", _SIGHTS[name], width)
    yield ""
    yield "Why"
    for check in examination.checks:
        status = "GAP" if check.status == "gap" else check.status
        lead = f"  {status:<4} {check.id:<12} "
        yield from _hanging(lead, check.detail, width)
        if check.remedy:
            yield from _hanging("-> ".rjust(len(lead) + 3), check.remedy, width)
