"""Lays out what `doctor` and `list` have found as text."""

import textwrap
from collections.abc import Iterable, Iterator

from tracer.doctor.findings import Examination
from tracer.text import printable

_NARROWEST = 50
_WIDTH_OF_NAMES = 96
_WHAT_IT_SHOWS = {
    "launched_events": "stalls, faults and resets of a command that kfd-tracer launches",
    "all_events": "the same for processes that are running already (--pid, --all)",
    "causes": "which task caused each stall, and from which line of code",
    "process_counters": "the driver's running totals for any process (--pid, top)",
    "host_activity": "what the host's memory management does meanwhile",
    "kernel_log": "the GPU driver's lines in the kernel log",
    "perf": "perf counters and samples (-e, --sample)",
    "runtime": "HIP calls, copies and GPU kernels (--runtime)",
}


def lines(examination: Examination, width: int) -> Iterator[str]:
    """Yield what `doctor` prints, in lines of about `width` columns."""
    yield "What can be seen here"
    for name, is_seen in examination.can_see.items():
        answer = "yes" if is_seen else "NO"
        yield from _hanging(f"  {answer:<4} ", _WHAT_IT_SHOWS[name], width)
    yield ""
    yield "Why"
    for check in examination.checks:
        status = "GAP" if check.status == "gap" else check.status
        lead = f"  {status:<4} {check.id:<12} "
        yield from _hanging(lead, check.detail, width)
        if check.remedy:
            yield from _hanging(f"{' ' * len(lead)}-> ", check.remedy, width)


def name_lines(names: Iterable[str], indent: int) -> list[str]:
    """Return names side by side, none of them broken, so that each can be copied."""
    return _hanging(" " * indent, "  ".join(names), _WIDTH_OF_NAMES)


def _hanging(lead: str, text: str, width: int) -> list[str]:
    return textwrap.wrap(
        printable(text),
        max(width, _NARROWEST),
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_on_hyphens=False,
        break_long_words=False,
    )
