"""Why a process's managed memory was slow. docs/report.md has each rule's threshold."""

from collections.abc import Iterator

from tracer.analysis import wording
from tracer.analysis.findings.stall_rules import SECOND, Case
from tracer.analysis.report.results import Finding, HotRange
from tracer.analysis.totals.ranges import PER_PROCESS
from tracer.text import format_duration, format_size, plural

MIN_ROUND_TRIPS = 8
_SAMPLE = "To name the CPU's code, record with --sample page-faults/1."


def bounces(hot: HotRange) -> bool:
    """Whether faults keep bringing it back. A prefetch is meant; an eviction has its own rule."""
    by_faults = sum(hot.returned_by.get(name, 0) for name in ("pagefault_cpu", "pagefault_gpu"))
    if hot.round_trips < MIN_ROUND_TRIPS or 2 * by_faults < sum(hot.returned_by.values()):
        return False
    period = hot.last_ns - hot.first_ns
    return hot.round_trips * SECOND >= period or 1000 * hot.duration_ns >= period


def diagnose(case: Case) -> Iterator[Finding]:
    bouncing = [hot for hot in case.ranges if bounces(hot)]
    if any(not _trifling(case, hot.duration_ns, hot.last_ns - hot.first_ns) for hot in bouncing):
        yield _ping_pong(case, bouncing)
    if len(bouncing) < PER_PROCESS and (storm := _storm(case, bouncing)):
        yield storm


def _trifling(case: Case, cost_ns: int, period_ns: int) -> bool:
    """A moment's flurry in a long run, as while a job starts."""
    return max(10_000 * cost_ns, 1000 * period_ns) < case.process.observed_ns


def _ping_pong(case: Case, bouncing: list[HotRange]) -> Finding:
    worst = max(bouncing, key=lambda hot: hot.duration_ns)
    cost = sum(hot.duration_ns for hot in bouncing)
    by_cpu, by_gpu = (worst.returned_by.get(f"pagefault_{side}", 0) for side in ("cpu", "gpu"))
    evidence = (
        f"{wording.place(worst)} made {plural(worst.round_trips, 'round trip')} in "
        f"{format_duration(worst.last_ns - worst.first_ns)}, moving "
        f"{format_size(worst.bytes_to_gpu + worst.bytes_to_host)}."
    )
    if worst.pulled_back_by:
        evidence += f" The CPU pulled it back in {wording.site(worst.pulled_back_by[0])}."
    if others := len(bouncing) - 1:
        least = "At least " if len(bouncing) == PER_PROCESS else ""
        evidence += f" {least}{plural(others, 'other range')} did the same."
    if by_gpu > by_cpu:
        sides = "GPUs"
        advice = (
            "Give each GPU a buffer of its own, or fix the range on one with hipMemAdvise "
            "(hipMemAdviseSetPreferredLocation) and let the others reach it there "
            "(hipMemAdviseSetAccessedBy)."
        )
    else:
        sides = "the CPU and the GPU"
        advice = (
            "Keep what each side touches in separate buffers, fix the range on one side with "
            "hipMemAdvise (hipMemAdviseSetPreferredLocation), or move it ahead of use with "
            "hipMemPrefetchAsync." + ("" if case.host.samples else f" {_SAMPLE}")
        )
    title = (
        f"spent {format_duration(cost)} on ping-pong: {sides} likely take turns on the same memory"
    )
    return case.finding("ping-pong", title, evidence, advice, cost)


def _storm(case: Case, bouncing: list[HotRange]) -> Finding | None:
    count, size_bytes, cost, first_ns, last_ns = case.pulls
    unexplained = count - sum(hot.returned_by.get("pagefault_cpu", 0) for hot in bouncing)
    if unexplained < max(200, count // 2) or size_bytes > count << (
        21 if unexplained >= 1000 else 18
    ):
        return None
    period = last_ns - first_ns
    if (count * SECOND < 50 * period and 100 * cost < period) or _trifling(case, cost, period):
        return None
    evidence = (
        f"{plural(count, 'CPU page fault')} in {format_duration(period)} each brought back "
        f"{format_size(size_bytes / count)} on average, {format_size(size_bytes)} in all."
    )
    hottest = max(
        case.ranges, key=lambda hot: hot.returned_by.get("pagefault_cpu", 0), default=None
    )
    if hottest:
        evidence += f" The range with most is {wording.place(hottest)}"
        sites = hottest.pulled_back_by
        evidence += f", touched in {wording.site(sites[0])}." if sites else "."
    return case.finding(
        "cpu-fault-storm",
        f"spent {format_duration(cost)} on small migrations: CPU threads likely touch pages that "
        "are in VRAM",
        evidence,
        "Bring the range back in one piece before the CPU's part: hipMemPrefetchAsync to "
        "hipCpuDeviceId, or one pass over it from one thread."
        + ("" if case.host.samples else f" {_SAMPLE}"),
        cost,
    )
