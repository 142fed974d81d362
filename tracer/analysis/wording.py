"""Phrases that findings and views share."""

import datetime
from collections.abc import Iterable, Mapping

from tracer.analysis.report.results import Finding, HotRange, ProcessReport, Site
from tracer.text import format_duration, format_size

RANGES_THINNED = "The coldest addresses were dropped, so the ranges' figures are lower bounds"


def note(id_: str, title: str, evidence: str, advice: str = "") -> Finding:
    return Finding(id=id_, title=title, evidence=evidence, advice=advice)


def sentence(text: str) -> str:
    """With a capital, unless it begins with a name such as perf_event or amdgpu.noretry."""
    return text[:1].upper() + text[1:] if text.partition(" ")[0].isalpha() else text


def who(process: ProcessReport, *, with_host: bool) -> str:
    place = f"pid {process.pid}" + (f" on {process.host}" if with_host and process.host else "")
    if process.rank is not None:
        place += f", rank {process.rank}"
    return f"{shorten(process.name, 32)} ({place})" if process.name else place


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def share(part: float, whole: float) -> str:
    if whole <= 0:
        return "?"
    percent = min(100 * part / whole, 100)
    return "<0.1%" if 0 < percent < 0.1 else f"{percent:.{0 if percent >= 9.95 else 1}f}%"


def listing(words: Iterable[str]) -> str:
    """Such as "a, b and c"."""
    *first, last = [*words] or [""]
    return f"{', '.join(first)} and {last}" if first else last


def rises(activity: Mapping[str, int]) -> str:
    """Such as "compact_stall +12, memory pressure 3 ms"."""
    return ", ".join(
        f"memory pressure {format_duration(rise)}"
        if name == "pressure_some_ns"
        else f"{name} +{rise:,}"
        for name, rise in activity.items()
    )


def place(hot: HotRange) -> str:
    name = "anonymous memory" if hot.mapping == "[anonymous]" else hot.mapping
    mapping = f" in {name}" if name else ""
    return f"{format_size(hot.size_bytes)} at {hot.address:#x}{mapping}"


def site(found: Site) -> str:
    """Such as "fill (app.c:12)", or as much of that as is known."""
    source = f"{found.file.rpartition('/')[2]}:{found.line}" if found.file and found.line else None
    where = source or (found.object and found.object.rpartition("/")[2])
    name = shorten(found.function, 60) if found.function else f"{found.ip:#x}"
    return f"{name} ({where})" if where else name


def wall_time(unix_ns: int | None) -> str | None:
    try:
        when = datetime.datetime.fromtimestamp((unix_ns or 0) // 10**9).astimezone()
    except (OverflowError, ValueError, OSError):
        return None
    return None if unix_ns is None else when.strftime("%Y-%m-%d %H:%M:%S %Z")
