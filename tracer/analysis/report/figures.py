"""A report's main figures by name, for `--fail-if` and `diff`. It imports no numpy."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Literal, NamedTuple

from tracer.analysis.report import verdict
from tracer.analysis.report.results import ProcessReport, Report
from tracer.text import format_duration, format_size, parse_duration, parse_size

Unit = Literal["ns", "bytes", "count", "share"]
Read = Callable[[Report], float | None]
_Combine = Callable[[list[float]], float]

_HANGS = ("ring-timeout", "scheduler-hang", "smu-hang")
_EXAMPLES = {"ns": "100ms", "bytes": "2GiB", "count": "10", "share": "5%"}
_MAX_CONDITION = 200  # characters
_CONDITION = re.compile(r"\s*(?P<figure>[\w-]+)\s*(?P<sign>[<>])\s*(?P<value>[\w.,% ]+?)\s*")


class Figure(NamedTuple):
    """One number about a report. `read` gives None if nobody measured it.

    `needs` names the events of processes that it is made from, as in `BlindSpot.figures`.
    """

    unit: Unit
    read: Read
    needs: tuple[str, ...] = ()

    def format(self, value: float | None) -> str:
        """Return a value of this figure for people."""
        if value is None:
            return "?"
        if self.unit == "ns":
            return format_duration(value)
        if self.unit == "bytes":
            return format_size(value)
        if self.unit == "share":
            return f"{100 * value:.3g}%"
        return f"{value:,.0f}"


def _combined(combine: _Combine, values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return combine(known) if known else None


def _of_processes(
    unit: Unit, combine: _Combine, of: Callable[[ProcessReport], float | None], events: str
) -> Figure:
    """Return a figure that is 0 with no process at all, if the `events` would have been seen."""

    def read(report: Report) -> float | None:
        if report.processes:
            return _combined(combine, map(of, report.processes))
        if any(events in spot.figures for spot in report.blind_spots):
            return None
        return 0

    return Figure(unit, read, (events,))


def traced_ns(report: Report) -> int | None:
    """Return the longest that any host was traced, over all its boots."""
    by_host: Counter[Hashable] = Counter()
    for number, boot in enumerate(report.hosts):
        by_host[boot.host or number] += boot.duration_ns
    return max(by_host.values(), default=None)


def _stalled_share(process: ProcessReport) -> float | None:
    stalled_ns = verdict.stalled_ns(process)
    if stalled_ns is None:
        return None
    return min(stalled_ns / max(process.observed_ns, 1), 1)


def _migrated(process: ProcessReport) -> int | None:
    if process.bytes_to_gpu is None:
        return None
    return process.bytes_to_gpu + (process.bytes_to_host or 0)


def _migrations(process: ProcessReport) -> int | None:
    if process.bytes_to_gpu is None:
        return None
    return sum(way.count for way in process.migrations)


def _round_trips(report: Report) -> float | None:
    if FIGURES["migrations"].read(report) is None:
        return None
    return max((hot.round_trips for hot in report.ranges), default=0)


def _latency(name: str) -> Figure:
    def read(report: Report) -> float | None:
        latencies = (process.fault_latency for process in report.processes)
        return _combined(max, (getattr(latency, name) for latency in latencies if latency))

    return Figure("ns", read, ("faults",))


def _of_hosts(name: str) -> Figure:
    return Figure("count", lambda report: _combined(sum, (getattr(h, name) for h in report.hosts)))


def _of_runtime(unit: Unit, table: str, name: str) -> Figure:
    def read(report: Report) -> float | None:
        rows = (row for process in report.processes for row in getattr(process, table))
        return _combined(sum, (getattr(row, name) for row in rows))

    return Figure(unit, read)


def _of_incidents(ids: tuple[str, ...] | None = None) -> Figure:
    def read(report: Report) -> float | None:
        count = sum(1 for incident in report.incidents if ids is None or incident.id in ids)
        # Whatever shows a host's resets would show its other incidents too.
        was_watched = any(host.resets is not None for host in report.hosts)
        return count if count or was_watched else None

    return Figure("count", read)


def _lost(report: Report) -> float | None:
    if not report.losses and any(note.id == "text-log" for note in report.notes):
        return None
    return sum(loss.reports for loss in report.losses)


FIGURES = {
    "duration": Figure("ns", traced_ns),
    "stalled": _of_processes("ns", max, verdict.stalled_ns, "stalls"),
    "stalled-share": _of_processes("share", max, _stalled_share, "stalls"),
    "longest-stall": _of_processes("ns", max, lambda process: process.longest_stall_ns, "stalls"),
    "stalls": _of_processes("count", sum, lambda process: process.stalls, "stalls"),
    "retries": _of_processes("count", sum, lambda process: process.retries, "stalls"),
    "faults": _of_processes("count", sum, lambda process: process.faults, "faults"),
    "fault-p50": _latency("p50_ns"),
    "fault-p99": _latency("p99_ns"),
    "migrations": _of_processes("count", sum, _migrations, "migrations"),
    "migrated": _of_processes("bytes", sum, _migrated, "migrations"),
    "to-gpu": _of_processes("bytes", sum, lambda process: process.bytes_to_gpu, "migrations"),
    "to-host": _of_processes("bytes", sum, lambda process: process.bytes_to_host, "migrations"),
    "round-trips": Figure("count", _round_trips, ("migrations",)),
    "kernels": _of_runtime("count", "kernels", "count"),
    "kernel-time": _of_runtime("ns", "kernels", "total_ns"),
    "copied": _of_runtime("bytes", "copies", "size_bytes"),
    "resets": _of_hosts("resets"),
    "vm-faults": _of_hosts("vm_faults"),
    "throttles": _of_hosts("throttles"),
    "hangs": _of_incidents(_HANGS),
    "incidents": _of_incidents(),
    "lost": Figure("count", _lost),
    "findings": Figure(
        "count", lambda report: len(report.findings), ("stalls", "faults", "migrations")
    ),
}


class Condition(NamedTuple):
    """That the figure `name` is `above` a limit, or else below it. `text` is as it was written."""

    text: str
    name: str
    above: bool
    limit: float

    def holds(self, value: float) -> bool:
        return value > self.limit if self.above else value < self.limit


def parse_condition(text: str) -> Condition:
    """Read a condition such as "stalled>100ms". The names of JSON fields are taken too.

    Raises ValueError, with a message that says what to write.
    """
    found = _CONDITION.fullmatch(text) if len(text) <= _MAX_CONDITION else None
    if not found:
        raise ValueError(
            f"{text!r} is not a condition: write a figure, > or <, and a value, in quotes, "
            "like 'stalled>100ms'"
        )
    spelled, value = found["figure"].lower().replace("_", "-"), found["value"]
    name = spelled.removesuffix("-ns").removeprefix("bytes-")
    if name == "stalled" and value.endswith("%"):
        name = "stalled-share"
    if name not in FIGURES:
        near = difflib.get_close_matches(name, FIGURES, 3) or FIGURES
        raise ValueError(f"there is no figure {found['figure']!r}: try {', '.join(near)}")
    unit = FIGURES[name].unit
    has_unit_in_name = spelled.endswith("-ns") and value.isdecimal()
    try:
        limit = _parse_value(value, "count" if has_unit_in_name else unit)
    except ValueError:
        example = f"{name}{found['sign']}{_EXAMPLES[unit]}"
        message = f"{value!r} is not a value for {name}: write it like '{example}'"
        raise ValueError(message) from None
    return Condition(text.strip(), name, found["sign"] == ">", limit)


def _parse_value(text: str, unit: Unit) -> float:
    if text == "0":
        return 0
    if unit == "bytes":
        return parse_size(text)
    if unit == "ns" and text[-1].isalpha():  # a bare number could be meant in any unit
        return parse_duration(text)
    if unit == "share" and re.fullmatch(r"[0-9.]+ ?%", text):
        return float(text[:-1]) / 100
    if unit == "count" and re.fullmatch(r"[0-9]+(?:[,_][0-9]{3})*", text):
        return int(text.replace(",", ""))
    raise ValueError(text)
