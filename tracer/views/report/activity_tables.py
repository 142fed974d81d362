"""The tables of memory that moved, and of the work that the job gave its GPUs."""

from collections.abc import Callable
from typing import TypeVar

from tracer.analysis import wording
from tracer.analysis.report.results import (
    Calls,
    HotRange,
    KernelCalls,
    Latency,
    Transfers,
)
from tracer.text import format_duration, format_size
from tracer.views import phrases
from tracer.views.report.subjects import Owned, Subjects
from tracer.views.report.table import UNKNOWN, Amounts, Column, Section, tabulate

AnyCalls = TypeVar("AnyCalls", bound=Calls)
_MOST_KERNELS = 3
_DIRECTIONS = {
    "to_gpu": "to GPU",
    "to_host": "to host",
    "gpu_to_gpu": "GPU to GPU",
    "host_to_host": "within the host",
}


def ranges(subjects: Subjects, limit: int) -> Section:
    """Return the address ranges that moved or faulted most."""
    report = subjects.report
    is_thinned = any(note.title == wording.RANGES_THINNED for note in report.notes)
    amounts = Amounts(report.lower_bounds or is_thinned)
    columns: list[Column[HotRange]] = [
        Column("Busiest memory", lambda hot: f"{hot.address:#x}", is_number=False),
        Column("Size", lambda hot: format_size(hot.size_bytes)),
        Column("Round trips", lambda hot: amounts.count(hot.round_trips)),
        Column("Moved", lambda hot: amounts.size(hot.bytes_to_gpu + hot.bytes_to_host)),
        Column("Faults", lambda hot: amounts.count(hot.faults)),
    ]
    if len(report.processes) > 1:
        columns.insert(1, Column("Pid", lambda hot: subjects.pid(hot.host, hot.pid)))
    return tabulate(report.ranges, columns, limit, _range_remarks)


def _range_remarks(hot: HotRange) -> list[str | None]:
    remarks = [hot.mapping]
    if hot.allocation:
        remarks = [f"in {phrases.allocation(hot.allocation)}"]
    if hot.kernels:
        names = (wording.shorten(name, 60) for name in hot.kernels[:_MOST_KERNELS])
        remarks.append(f"pulled to the GPU by {', '.join(names)}")
    if hot.pulled_back_by:
        remarks.append(f"pulled back by {', '.join(map(wording.site, hot.pulled_back_by))}")
    return remarks


def kernels(subjects: Subjects, limit: int) -> Section:
    """Return the GPU kernels that ran longest. Those that never finished come first."""
    amounts = subjects.amounts
    columns: list[Column[Owned[KernelCalls]]] = _call_columns("GPU kernels", "Runs", amounts)
    columns += [
        Column("Faults", lambda row: amounts.count(row.item.faults), dispensable=1),
        Column("Migrated", lambda row: amounts.size(row.item.migrated_bytes), dispensable=1),
        Column("Stalled", lambda row: amounts.time(row.item.stalled_ns)),
    ]

    def remarks(row: Owned[KernelCalls]) -> list[str]:
        counted = (f"{name} {value:,}" for name, value in row.item.counters.items())
        return [*_unfinished(row), ", ".join(counted)]

    found = subjects.collect(lambda p: p.kernels, by=lambda c: (c.unfinished, c.total_ns))
    return subjects.tabulate(found, columns, limit, remarks)


def api_calls(subjects: Subjects, limit: int) -> Section:
    """Return the runtime's functions in which the job spent most time."""
    found = subjects.collect(lambda p: p.api_calls, by=lambda calls: calls.total_ns)
    columns: list[Column[Owned[Calls]]] = _call_columns("API calls", "Calls", subjects.amounts)
    return subjects.tabulate(found, columns, limit, _unfinished)


def _call_columns(title: str, noun: str, amounts: Amounts) -> list[Column[Owned[AnyCalls]]]:
    def if_ended(calls: Calls, time_ns: int) -> int | None:
        return time_ns if calls.count > calls.unfinished else None

    return [
        Column(title, lambda row: row.item.name or "(unnamed)", is_number=False),
        Column(noun, lambda row: amounts.count(row.item.count)),
        Column("Time", lambda row: amounts.time(if_ended(row.item, row.item.total_ns))),
        Column("Longest", lambda row: format_duration(if_ended(row.item, row.item.longest_ns))),
    ]


def _unfinished(row: Owned[AnyCalls]) -> list[str]:
    return [f"{row.item.unfinished:,} never finished"] if row.item.unfinished else []


def migrations(subjects: Subjects, limit: int) -> Section:
    """Return the memory that the driver moved, by direction and trigger."""
    columns = _transfer_columns("Migrations", "Requested", subjects.amounts)
    columns.insert(1, Column("Trigger", lambda row: row.item.trigger or "", is_number=False))
    found = subjects.collect(lambda p: p.migrations, by=lambda way: way.size_bytes)
    return subjects.tabulate(found, columns, limit, _transfer_remarks)


def copies(subjects: Subjects, limit: int) -> Section:
    """Return the memory that the job copied, by direction."""
    columns = _transfer_columns("Copies", "Size", subjects.amounts)
    found = subjects.collect(lambda p: p.copies, by=lambda way: way.size_bytes)
    return subjects.tabulate(found, columns, limit, _transfer_remarks)


def _transfer_columns(title: str, size: str, amounts: Amounts) -> list[Column[Owned[Transfers]]]:
    def direction(row: Owned[Transfers]) -> str:
        return _DIRECTIONS.get(row.item.direction, row.item.direction)

    def time(row: Owned[Transfers]) -> str:
        has_ended = row.item.count > row.item.unfinished
        return amounts.time(row.item.duration_ns if has_ended else None)

    def rate(row: Owned[Transfers]) -> str:
        speed = row.item.bytes_per_second
        return UNKNOWN if speed is None else f"{format_size(speed)}/s"

    return [
        Column(title, direction, is_number=False),
        Column("Count", lambda row: amounts.count(row.item.count)),
        Column(size, lambda row: amounts.size(row.item.size_bytes)),
        Column("Time", time),
        Column("Rate", rate, dispensable=1),
    ]


def _transfer_remarks(row: Owned[Transfers]) -> list[str]:
    counts = {"failed": row.item.failed, "with no end": row.item.unfinished}
    return [", ".join(f"{count:,} {what}" for what, count in counts.items() if count)]


def fault_latency(subjects: Subjects, limit: int) -> Section:
    """Return how long each process's GPU page faults took."""

    def duration(title: str, of: Callable[[Latency], int]) -> Column[Owned[Latency]]:
        return Column(title, lambda row: format_duration(of(row.item)))

    name = subjects.name_columns("Time per page fault")[0]
    columns: list[Column[Owned[Latency]]] = [
        Column(name.title, lambda row: name.cell(row.process), is_number=False),
        duration("Median", lambda latency: latency.p50_ns),
        duration("p90", lambda latency: latency.p90_ns),
        duration("p99", lambda latency: latency.p99_ns),
        duration("Longest", lambda latency: latency.max_ns),
        Column("In all", lambda row: subjects.amounts.time(row.item.total_ns)),
    ]
    found = subjects.collect(
        lambda process: [process.fault_latency] if process.fault_latency else [],
        by=lambda latency: latency.total_ns,
    )
    return tabulate(found, columns, limit)
