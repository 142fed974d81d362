"""Why a process's managed memory was slow: ping-pong, and storms of CPU faults."""

from collections.abc import Iterator

from tracer.analysis import wording
from tracer.analysis.findings.facts import ProcessFacts
from tracer.analysis.report.results import Finding, HotRange
from tracer.analysis.totals.allocations import PAGE_BYTES, origin
from tracer.analysis.totals.ranges import PER_PROCESS
from tracer.text import SECOND_NS, format_duration, format_size, plural

# A range bounces if it made this many round trips, and either one a second or this share of time.
MIN_ROUND_TRIPS = 8
_MIN_BOUNCING_SHARE = 0.001
# A storm has this many migrations, and either this many a second or this share of the time.
_MIN_STORM = 200
_MIN_STORM_RATE = 50
_MIN_STORM_SHARE = 0.01
# Its migrations are small on average. With very many, larger ones are a storm too.
_SMALL_BYTES = 256 << 10
_VERY_MANY = 1000
_SMALL_AMONG_VERY_MANY_BYTES = 2 << 20
# Less than both of these shares of a process's time is a moment's flurry, as while a job starts.
_TRIFLING_COST_SHARE = 0.0001
_TRIFLING_PERIOD_SHARE = 0.001

_MAX_KERNELS_NAMED = 2
_MAX_KERNEL_NAME = 60
_CPU_AND_GPU_ADVICE = (
    "Move it in one piece before each side's turn with hipMemPrefetchAsync, or keep it in system "
    "memory, where the GPU can still reach it: hipMemAdvise(pointer, size, "
    "hipMemAdviseSetPreferredLocation, hipCpuDeviceId). Preferring a GPU does not help, since the "
    "CPU always pulls back what it touches. If each side needs only a part of it, make those parts "
    "separate allocations."
)
_TWO_GPUS_ADVICE = (
    "Give each GPU a buffer of its own, or fix the range on one with hipMemAdvise "
    "(hipMemAdviseSetPreferredLocation) and let the others reach it there "
    "(hipMemAdviseSetAccessedBy)."
)
_STORM_ADVICE = (
    "Bring the range back in one piece before the CPU's part: hipMemPrefetchAsync to "
    "hipCpuDeviceId, or one pass over it from one thread."
)
_SAMPLE_ADVICE = " To name the CPU's code, record with --sample page-faults/1."


def bounces(hot: HotRange) -> bool:
    """Tell whether faults keep bringing a range back from a GPU.

    A prefetch is what the job asked for, and eviction from a full GPU has a rule of its own.
    """
    by_faults = _by_cpu(hot) + _by_other_gpu(hot)
    if hot.round_trips < MIN_ROUND_TRIPS or 2 * by_faults < sum(hot.returned_by.values()):
        return False
    period_ns = hot.last_ns - hot.first_ns
    is_frequent = hot.round_trips * SECOND_NS >= period_ns
    return is_frequent or hot.duration_ns >= _MIN_BOUNCING_SHARE * period_ns


def diagnose(case: ProcessFacts) -> Iterator[Finding]:
    """Yield a process's `ping-pong` and `cpu-fault-storm` findings."""
    bouncing = [hot for hot in case.ranges if bounces(hot)]
    if any(not _is_trifling(case, hot.duration_ns, hot.last_ns - hot.first_ns) for hot in bouncing):
        yield _ping_pong(case, bouncing)
    # With a full list, ranges that are not on it may explain the rest of the CPU's faults.
    if len(bouncing) < PER_PROCESS and _has_storm(case, bouncing):
        yield _storm(case)


def _by_cpu(hot: HotRange) -> int:
    return hot.returned_by.get("pagefault_cpu", 0)


def _by_other_gpu(hot: HotRange) -> int:
    return hot.returned_by.get("pagefault_gpu", 0)


def _is_trifling(case: ProcessFacts, cost_ns: int, period_ns: int) -> bool:
    observed_ns = case.process.observed_ns
    is_cheap = cost_ns < _TRIFLING_COST_SHARE * observed_ns
    return is_cheap and period_ns < _TRIFLING_PERIOD_SHARE * observed_ns


def _named(hot: HotRange) -> str:
    """Name a range by its allocation if we can, as in "2 MiB from jacobi.hip:19"."""
    allocation = hot.allocation
    if allocation is None:
        return wording.place(hot)
    site = allocation.sites[0] if allocation.sites else None
    whole = f"{format_size(allocation.size_bytes)} {origin(site, allocation.address)}"
    if hot.size_bytes + PAGE_BYTES > allocation.size_bytes:
        return whole
    return f"{format_size(hot.size_bytes)} of the {whole}"


def _who_pulled(hot: HotRange) -> str:
    """Return a sentence on the code that moved a range, with a space before it, or nothing."""
    cpu_code = wording.site(hot.pulled_back_by[0]) if hot.pulled_back_by else None
    if not hot.kernels:
        return f" The CPU pulled it back in {cpu_code}." if cpu_code else ""
    names = [wording.shorten(name, _MAX_KERNEL_NAME) for name in hot.kernels[:_MAX_KERNELS_NAMED]]
    if len(hot.kernels) > _MAX_KERNELS_NAMED:
        names.append("others")
    there = f" It was pulled to the GPU by {wording.listing(names)}"
    return f"{there}, and back by {cpu_code}." if cpu_code else f"{there}."


def _with_sampling(case: ProcessFacts, advice: str) -> str:
    return advice if case.host.samples else advice + _SAMPLE_ADVICE


def _ping_pong(case: ProcessFacts, bouncing: list[HotRange]) -> Finding:
    worst = max(bouncing, key=lambda hot: hot.duration_ns)
    cost_ns = sum(hot.duration_ns for hot in bouncing)
    evidence = (
        f"{_named(worst)} made {plural(worst.round_trips, 'round trip')} in "
        f"{format_duration(worst.last_ns - worst.first_ns)}, moving "
        f"{format_size(worst.bytes_to_gpu + worst.bytes_to_host)}.{_who_pulled(worst)}"
    )
    if len(bouncing) > 1:
        least = "At least " if len(bouncing) == PER_PROCESS else ""
        evidence += f" {least}{plural(len(bouncing) - 1, 'other range')} did the same."
    if _by_other_gpu(worst) > _by_cpu(worst):
        sides, advice = "GPUs", _TWO_GPUS_ADVICE
    else:
        sides, advice = "the CPU and the GPU", _with_sampling(case, _CPU_AND_GPU_ADVICE)
    spent = format_duration(cost_ns)
    title = f"spent {spent} on ping-pong: {sides} likely take turns on the same memory"
    return case.finding("ping-pong", title, evidence, advice, cost_ns)


def _has_storm(case: ProcessFacts, bouncing: list[HotRange]) -> bool:
    count, size_bytes, cost_ns, first_ns, last_ns = case.pulls
    unexplained = count - sum(map(_by_cpu, bouncing))
    if unexplained < max(_MIN_STORM, count // 2):
        return False
    small_bytes = _SMALL_AMONG_VERY_MANY_BYTES if unexplained >= _VERY_MANY else _SMALL_BYTES
    if size_bytes > count * small_bytes:
        return False
    period_ns = last_ns - first_ns
    is_frequent = count * SECOND_NS >= _MIN_STORM_RATE * period_ns
    is_costly = cost_ns >= _MIN_STORM_SHARE * period_ns
    return (is_frequent or is_costly) and not _is_trifling(case, cost_ns, period_ns)


def _storm(case: ProcessFacts) -> Finding:
    count, size_bytes, cost_ns, first_ns, last_ns = case.pulls
    evidence = (
        f"{plural(count, 'CPU page fault')} in {format_duration(last_ns - first_ns)} each brought "
        f"back {format_size(size_bytes / count)} on average, {format_size(size_bytes)} in all."
    )
    if case.ranges:
        hottest = max(case.ranges, key=_by_cpu)
        evidence += f" The range with most is {_named(hottest)}"
        if hottest.pulled_back_by:
            evidence += f", touched in {wording.site(hottest.pulled_back_by[0])}"
        evidence += "."
    title = (
        f"spent {format_duration(cost_ns)} on small migrations: CPU threads likely touch pages "
        "that are in VRAM"
    )
    advice = _with_sampling(case, _STORM_ADVICE)
    return case.finding("cpu-fault-storm", title, evidence, advice, cost_ns)
