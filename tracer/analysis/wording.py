"""Phrases that findings and views share."""

from collections.abc import Iterable, Mapping

from tracer.analysis.report.results import Finding, HotRange, ProcessReport, Site
from tracer.text import format_duration, format_size

RANGES_THINNED = "The coldest addresses were dropped, so the ranges' figures are lower bounds"
SAID_EARLIER = "The tracer gave this warning while it was recording."

_MAX_PROCESS_NAME = 32
_MAX_FUNCTION_NAME = 60


def note(id_: str, title: str, evidence: str, advice: str = "") -> Finding:
    """Return an entry for `Report.notes`."""
    return Finding(id=id_, title=title, evidence=evidence, advice=advice)


def limit_note(title: str) -> Finding:
    """Return the note for a table that had to drop some of its detail."""
    return note(
        "limit",
        title,
        "A table reached its limit. The processes' totals are not affected.",
        "Narrow the report with --pid, --since or --until.",
    )


def sentence(text: str) -> str:
    """Return `text` with a capital, unless it begins with a name such as amdgpu.noretry."""
    first_word = text.partition(" ")[0]
    if not first_word.isalpha():
        return text
    return text[0].upper() + text[1:]


def who(process: ProcessReport, *, with_host: bool) -> str:
    """Name a process, as in "python (pid 4242 on node1, rank 5)"."""
    details = f"pid {process.pid}"
    if with_host and process.host:
        details += f" on {process.host}"
    if process.rank is not None:
        details += f", rank {process.rank}"
    if not process.name:
        return details
    return f"{shorten(process.name, _MAX_PROCESS_NAME)} ({details})"


def shorten(text: str, length: int) -> str:
    """Return `text`, cut to `length` characters with "..." if it is longer."""
    return text if len(text) <= length else f"{text[: length - 3]}..."


def listing(words: Iterable[str]) -> str:
    """Join words, as in "a, b and c"."""
    items = list(words)
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def rises(activity: Mapping[str, int]) -> str:
    """Spell the host's counters, as in "compact_stall +12, memory pressure 3 ms"."""
    parts = []
    for name, rise in activity.items():
        if name == "pressure_some_ns":
            parts.append(f"memory pressure {format_duration(rise)}")
        else:
            parts.append(f"{name} +{rise:,}")
    return ", ".join(parts)


def place(hot: HotRange) -> str:
    """Name a range of addresses, as in "2 MiB at 0x7f3a00000000 in anonymous memory"."""
    text = f"{format_size(hot.size_bytes)} at {hot.address:#x}"
    if hot.mapping == "[anonymous]":
        return f"{text} in anonymous memory"
    return f"{text} in {hot.mapping}" if hot.mapping else text


def site(found: Site) -> str:
    """Name a place in the code, as in "fill (app.c:12)", or as much of that as is known."""
    name = shorten(found.function, _MAX_FUNCTION_NAME) if found.function else f"{found.ip:#x}"
    if found.file and found.line:
        return f"{name} ({_base_name(found.file)}:{found.line})"
    if found.object:
        return f"{name} ({_base_name(found.object)})"
    return name


def _base_name(path: str) -> str:
    return path.rpartition("/")[2]
