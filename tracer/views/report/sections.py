"""A report's tables as plain cells. Whoever prints them makes the text harmless."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from tracer.analysis import wording
from tracer.analysis.report import verdict
from tracer.analysis.report.results import (
    Calls,
    CounterTotal,
    HostReport,
    HotRange,
    KernelCalls,
    LongStall,
    ProcessReport,
    Report,
    Transfers,
)
from tracer.text import format_duration, format_size, plural

T = TypeVar("T")
_WAYS = {
    "to_gpu": "to GPU",
    "to_host": "to host",
    "gpu_to_gpu": "GPU to GPU",
    "host_to_host": "in host",
}
_ENDINGS = {"open": "until the end", "exited": "until the exit"}


class Section(NamedTuple):
    """The first heading is the title. `align` has < or > for each column.

    A row may have one more cell than there are headings: a remark, which follows it.
    """

    headings: list[str]
    align: str
    rows: list[list[str]]
    more: int


def sections(report: Report, limit: int) -> list[Section]:
    """The most important first, each with at most `limit` rows."""
    return [section for section in _Tables(report, limit).all() if section.rows]


def scope(report: Report) -> str:
    """What was traced, in a line."""
    if not report.hosts:
        return "No trace"
    host, several = report.hosts[0], len(report.hosts) > 1
    duration = format_duration(max(host.duration_ns for host in report.hosts))
    start = wording.wall_time(
        min((h.start_unix_ns for h in report.hosts if h.start_unix_ns), default=None)
    )
    place = plural(len(report.hosts), "host") if several else host.host
    parts = [
        f"Traced {duration}{f' on {place}' if place else ''}{f' from {start}' if start else ''}"
    ]
    gpus = Counter(gpu.architecture or "GPU" for host in report.hosts for gpu in host.gpus)
    parts += (f"{count} x {name}" for name, count in gpus.most_common(3))
    command = "" if several or not host.command else f": {' '.join(host.command)}"
    return ", ".join(parts) + command


def counter_text(counter: CounterTotal) -> str:
    if counter.total is None:
        return "?"
    total = f"{counter.total:,.0f}" if counter.total >= 100 else f"{counter.total:.3g}"
    text = (
        format_duration(counter.total) if counter.unit == "ns" else f"{total} {counter.unit or ''}"
    )
    if counter.running_share is not None and counter.running_share < 0.9995:
        return f"about {text.strip()} (ran {wording.share(counter.running_share, 1)} of the time)"
    return text.strip()


def remarks(report: Report, limit: int) -> list[tuple[str, str]]:
    """Figures that need no table, each with its label."""
    found = []
    for host in report.hosts[:limit]:
        where = f" on {host.host}" if len(report.hosts) > 1 else ""
        if host.counters:
            counted = (f"{c.name} {counter_text(c)}" for c in host.counters[: 4 * limit])
            found.append(
                (f"Counters{where}", ", ".join(counted) + _and_more(len(host.counters) - 4 * limit))
            )
        found += ((f"Samples{where}", text) for text in _samples(host, limit))
    return found


def _and_more(count: int) -> str:
    return f" and {count:,} more" if count > 0 else ""


def _samples(host: HostReport, limit: int) -> Iterator[str]:
    for samples in host.samples[:limit]:
        sites = [
            f"{wording.site(s)} {wording.share(s.count, samples.count)}"
            for s in samples.sites[:limit]
        ]
        yield f"{samples.count:,} of {samples.event}" + (
            f", most in {', '.join(sites)}" if sites else ""
        )


class _Tables:
    def __init__(self, report: Report, limit: int) -> None:
        self._report, self._limit = report, limit
        self._least = "≥" if report.lower_bounds else ""
        self._hosts, self._pids = len(report.hosts) > 1, len(report.processes) > 1

    def all(self) -> Iterator[Section]:
        processes = self._report.processes
        seen = [p for p in processes if (p.stalls, p.faults, p.bytes_to_gpu) != (None, None, None)]
        headings = "Process|Stalled|Share|Stalls|Longest|Retries|Faults|To GPU|To host"
        yield self._table(headings, "<>>>>>>>>", seen, self._process, times=2)
        stalls = [(p, stall) for p in processes for stall in p.longest_stalls[: self._limit]]
        stalls.sort(key=lambda pair: -pair[1].duration_ns)
        yield self._owned(
            "Longest stalls|At|Trigger|Retries", "<><>", stalls, self._stall
        )._replace(
            more=sum((p.stalls or 0) - (p.unmeasured_stalls or 0) for p in processes)
            - len(stalls[: self._limit])
        )
        ranges = [(hot, hot) for hot in self._report.ranges]
        headings = "Hottest ranges|Size|Round trips|Moved|Faults"
        yield self._owned(headings, "<>>>>", ranges, self._range)
        kernels = self._largest(
            lambda p: p.kernels, lambda calls: calls.total_ns + (calls.unfinished << 62)
        )
        headings = "Kernels|Runs|Time|Longest|Faults|Migrated|Stalled"
        yield self._owned(headings, "<>>>>>>", kernels, self._kernel)
        moves = self._largest(lambda p: p.migrations, lambda way: way.size_bytes)
        yield self._owned(
            "Migrations|Trigger|Count|Requested|Time|Rate", "<<>>>>", moves, self._transfers
        )
        faulted = [p for p in processes if p.fault_latency]
        yield self._table(
            "Fault latency|p50|p90|p99|Longest|In all", "<>>>>>", faulted, self._latency
        )
        copies = self._largest(lambda p: p.copies, lambda way: way.size_bytes)
        yield self._owned("Copies|Count|Size|Time|Rate", "<>>>>", copies, self._transfers)
        calls = self._largest(lambda p: p.api_calls, lambda calls: calls.total_ns)
        yield self._owned("API calls|Calls|Time|Longest", "<>>>", calls, self._calls)
        counted = sorted(
            (p for p in processes if p.driver), key=lambda p: bool(p.driver and p.driver.agrees)
        )
        headings = "Driver's counters|Stalled|Faults|To GPU|To host|Our totals"
        yield self._table(headings, "<>>>><", counted, self._driver)

    def _largest(
        self, of: Callable[[ProcessReport], Sequence[T]], size: Callable[[T], int]
    ) -> list[tuple[ProcessReport, T]]:
        pairs = [(process, row) for process in self._report.processes for row in of(process)]
        return sorted(pairs, key=lambda pair: -size(pair[1]))

    def _table(
        self,
        headings: str,
        align: str,
        items: Sequence[T],
        row: Callable[[T], list[str]],
        times: int = 1,
    ) -> Section:
        rows = [row(item) for item in items[: self._limit * times]]
        return Section(headings.split("|"), align, rows, len(items) - len(rows))

    def _owned(
        self,
        headings: str,
        align: str,
        items: Sequence[tuple[ProcessReport | HotRange, T]],
        row: Callable[[T], list[str]],
    ) -> Section:
        """A table that, where there are several processes, says whose each row is."""
        table = self._table(headings, align, items, lambda pair: row(pair[1]))
        if not self._pids:
            return table
        table.headings.insert(1, "Pid")
        for cells, (owner, _) in zip(table.rows, items, strict=False):
            cells.insert(1, self._pid(owner))
        return table._replace(align=f"{align[0]}>{align[1:]}")

    def _pid(self, owner: ProcessReport | HotRange) -> str:
        return f"{owner.host}:{owner.pid}" if self._hosts and owner.host else str(owner.pid)

    def _name(self, process: ProcessReport) -> str:
        return f"{self._pid(process)} {process.name or ''}".strip()

    def _count(self, count: int | None) -> str:
        return "?" if count is None else f"{self._least}{count:,}"

    def _time(self, time_ns: int | None) -> str:
        return (
            "?" if time_ns is None else self._least + (format_duration(time_ns) if time_ns else "0")
        )

    def _size(self, size: int | None) -> str:
        return "?" if size is None else self._least + (format_size(size) if size else "0")

    def _process(self, process: ProcessReport) -> list[str]:
        stalled, lost = process.stalled_ns, process.unmeasured_stalls
        return [
            self._name(process),
            self._time(stalled),
            "?"
            if stalled is None
            else wording.share(stalled, process.observed_ns)
            if stalled
            else "0%",
            self._count(process.stalls),
            self._time(process.longest_stall_ns),
            *map(self._count, (process.retries, process.faults)),
            *map(self._size, (process.bytes_to_gpu, process.bytes_to_host)),
            f"the end of {plural(lost, 'stall')} was lost" if lost else "",
        ]

    def _stall(self, stall: LongStall) -> list[str]:
        said = [
            _ENDINGS.get(stall.outcome),
            stall.kernel and f"in {wording.shorten(stall.kernel, 60)}",
        ]
        if stall.host_activity is not None:
            said.append(f"host: {wording.rises(stall.host_activity) or 'quiet'}")
        times = map(format_duration, (stall.duration_ns, stall.offset_ns))
        return [
            *times,
            "+".join(stall.triggers),
            f"{stall.retries:,}",
            "; ".join(filter(None, said)),
        ]

    def _range(self, hot: HotRange) -> list[str]:
        said = [hot.mapping] if hot.mapping else []
        if hot.pulled_back_by:
            said.append(f"pulled back by {', '.join(map(wording.site, hot.pulled_back_by))}")
        least = (
            "≥"
            if any(note.title == wording.RANGES_THINNED for note in self._report.notes)
            else self._least
        )
        moved = format_size(hot.bytes_to_gpu + hot.bytes_to_host)
        counts = (least + text for text in (f"{hot.round_trips:,}", moved, f"{hot.faults:,}"))
        return [f"{hot.address:#x}", format_size(hot.size_bytes), *counts, "; ".join(said)]

    def _transfers(self, way: Transfers) -> list[str]:
        odd = {"failed": way.failed, "with no end": way.unfinished}
        return [
            _WAYS.get(way.direction, way.direction),
            *([way.trigger] if way.trigger else []),
            self._count(way.count),
            self._size(way.size_bytes),
            self._time(way.duration_ns if way.count > way.unfinished else None),
            "?" if way.bytes_per_second is None else f"{format_size(way.bytes_per_second)}/s",
            ", ".join(f"{count:,} {what}" for what, count in odd.items() if count),
        ]

    def _latency(self, process: ProcessReport) -> list[str]:
        latency = process.fault_latency
        assert latency is not None
        times = latency.p50_ns, latency.p90_ns, latency.p99_ns, latency.max_ns
        return [self._name(process), *map(format_duration, times), self._time(latency.total_ns)]

    def _calls(self, calls: Calls) -> list[str]:
        ended = calls.count > calls.unfinished
        return [
            calls.name or "(unnamed)",
            self._count(calls.count),
            self._time(calls.total_ns if ended else None),
            format_duration(calls.longest_ns if ended else None),
            f"{calls.unfinished:,} never finished" if calls.unfinished else "",
        ]

    def _kernel(self, calls: KernelCalls) -> list[str]:
        *cells, remark = self._calls(calls)
        met = (
            self._count(calls.faults),
            self._size(calls.migrated_bytes),
            self._time(calls.stalled_ns),
        )
        counted = (f"{name} {value:,}" for name, value in calls.counters.items())
        return [*cells, *met, ", ".join(filter(None, (remark, *counted)))]

    def _driver(self, process: ProcessReport) -> list[str]:
        driver = process.driver
        assert driver is not None
        differ = "are too low" if verdict.stalled_ns(process) != process.stalled_ns else "differ"
        return [
            self._name(process),
            format_duration(driver.stalled_ns) if driver.stalled_ns != 0 else "0",
            "?" if driver.faults is None else f"{driver.faults:,}",
            *(
                format_size(size) if size != 0 else "0"
                for size in (driver.bytes_to_gpu, driver.bytes_to_host)
            ),
            "not compared" if driver.agrees is None else "agree" if driver.agrees else differ,
        ]
