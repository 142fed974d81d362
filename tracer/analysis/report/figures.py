"""A report's main figures by name, for `--fail-if` and `diff`. It imports no numpy."""

import difflib
import re
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from tracer.analysis.report import verdict
from tracer.analysis.report.results import ProcessReport, Report
from tracer.text import format_duration, format_size, parse_duration, parse_size

Unit = Literal["ns", "bytes", "count", "share"]
Read = Callable[[Report], float | None]


class Figure(NamedTuple):
    unit: Unit
    read: Read

    def format(self, value: float | None) -> str:
        if value is None:
            return "?"
        if self.unit in ("ns", "bytes"):
            return format_duration(value) if self.unit == "ns" else format_size(value)
        return f"{value:,.0f}" if self.unit == "count" else f"{100 * value:.3g}%"


def _fold(fold: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fold(known) if known else None


def _each(
    fold: Callable[[list[float]], float], of: Callable[[ProcessReport], float | None], events: str
) -> Read:
    """With no process at all it is 0, provided that the `events` would have been seen."""

    def read(report: Report) -> float | None:
        if report.processes:
            return _fold(fold, map(of, report.processes))
        for note in report.notes:
            if note.id in ("no-driver", "no-privilege"):
                return None
            if note.id == "not-recorded" and events in note.title.lower():
                return None
        return 0

    return read


def _stalled_share(process: ProcessReport) -> float | None:
    stalled = verdict.stalled_ns(process)
    return stalled and min(stalled / max(process.observed_ns, 1), 1)


def _migrated(process: ProcessReport) -> int | None:
    return (
        None
        if process.bytes_to_gpu is None
        else process.bytes_to_gpu + (process.bytes_to_host or 0)
    )


def _migrations(process: ProcessReport) -> int | None:
    return None if process.bytes_to_gpu is None else sum(way.count for way in process.migrations)


def _round_trips(report: Report) -> float | None:
    seen = FIGURES["migrations"].read(report) is not None
    return max((hot.round_trips for hot in report.ranges), default=0) if seen else None


def _latency(name: str) -> Read:
    found: Callable[[ProcessReport], int] = lambda process: getattr(process.fault_latency, name)  # noqa: E731
    return lambda report: _fold(max, (found(p) for p in report.processes if p.fault_latency))


def _of_hosts(name: str) -> Read:
    return lambda report: _fold(sum, (getattr(host, name) for host in report.hosts))


def _of_runtime(table: str, name: str) -> Read:
    return lambda report: _fold(
        sum, (getattr(row, name) for p in report.processes for row in getattr(p, table))
    )


FIGURES = {
    "duration": Figure("ns", lambda report: _fold(max, (h.duration_ns for h in report.hosts))),
    "stalled": Figure("ns", _each(max, verdict.stalled_ns, "stalls")),
    "stalled-share": Figure("share", _each(max, _stalled_share, "stalls")),
    "longest-stall": Figure("ns", _each(max, lambda p: p.longest_stall_ns, "stalls")),
    "stalls": Figure("count", _each(sum, lambda p: p.stalls, "stalls")),
    "retries": Figure("count", _each(sum, lambda p: p.retries, "stalls")),
    "faults": Figure("count", _each(sum, lambda p: p.faults, "faults")),
    "fault-p50": Figure("ns", _latency("p50_ns")),
    "fault-p99": Figure("ns", _latency("p99_ns")),
    "migrations": Figure("count", _each(sum, _migrations, "migrations")),
    "migrated": Figure("bytes", _each(sum, _migrated, "migrations")),
    "to-gpu": Figure("bytes", _each(sum, lambda p: p.bytes_to_gpu, "migrations")),
    "to-host": Figure("bytes", _each(sum, lambda p: p.bytes_to_host, "migrations")),
    "round-trips": Figure("count", _round_trips),
    "kernels": Figure("count", _of_runtime("kernels", "count")),
    "kernel-time": Figure("ns", _of_runtime("kernels", "total_ns")),
    "copied": Figure("bytes", _of_runtime("copies", "size_bytes")),
    "resets": Figure("count", _of_hosts("resets")),
    "vm-faults": Figure("count", _of_hosts("vm_faults")),
    "throttles": Figure("count", _of_hosts("throttles")),
    "lost": Figure("count", lambda report: sum(loss.reports for loss in report.losses)),
    "findings": Figure("count", lambda report: len(report.findings)),
}
_EXAMPLES = {"ns": "100ms", "bytes": "2GiB", "count": "10", "share": "5%"}


class Condition(NamedTuple):
    text: str
    name: str
    above: bool
    limit: float

    def holds(self, value: float) -> bool:
        return value > self.limit if self.above else value < self.limit


def parse_condition(text: str) -> Condition:
    """From text like "stalled>100ms". The names of JSON fields are taken too."""
    found = re.fullmatch(r"\s*([\w-]+)\s*([<>])\s*([\w.,% ]+?)\s*", text[:200])
    if not found or len(text) > 200:
        raise ValueError(
            f"{text!r} is not a condition: write a figure, > or <, and a value, in quotes, "
            "like 'stalled>100ms'"
        )
    spelled, value = found[1].lower().replace("_", "-"), found[3]
    name = spelled.removesuffix("-ns").removeprefix("bytes-")
    if name == "stalled" and value.endswith("%"):
        name = "stalled-share"
    if name not in FIGURES:
        near = difflib.get_close_matches(name, FIGURES, 3) or FIGURES
        raise ValueError(f"there is no figure {found[1]!r}: try {', '.join(near)}")
    unit = FIGURES[name].unit
    try:
        limit = _parse_value(
            value, "count" if spelled.endswith("-ns") and value.isdecimal() else unit
        )
    except ValueError:
        example = f"{name}{found[2]}{_EXAMPLES[unit]}"
        raise ValueError(
            f"{value!r} is not a value for {name}: write it like '{example}'"
        ) from None
    return Condition(text.strip(), name, found[2] == ">", limit)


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
