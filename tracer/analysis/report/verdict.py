"""Which finding matters most, and how much time a process lost. It imports no numpy."""

from collections.abc import Hashable, Iterable, Sequence

import attrs

from tracer.analysis.report.results import Finding, ProcessReport
from tracer.logs.incidents import FATAL
from tracer.text import format_duration, plural

# These stop a job, so they come before whatever only slows it. Each tier keeps its rules' order.
_TIERS = (("job-killed",), FATAL, ("stuck-restore",))
_TIER_OF = {id_: tier for tier, ids in enumerate(_TIERS) for id_ in ids}


def stalled_ns(process: ProcessReport) -> int | None:
    """Return our figure for the time stalled or, where we saw less than happened, the driver's."""
    driver = process.driver
    if driver is None or driver.stalled_ns is None:
        return process.stalled_ns
    if process.stalled_ns is None or driver.agrees is False:
        return max(driver.stalled_ns, process.stalled_ns or 0)
    return process.stalled_ns


def paging_ns(process: ProcessReport) -> int:
    """Return the time in GPU page faults and migrations."""
    faults_ns = process.fault_latency.total_ns if process.fault_latency else 0
    total_ns = faults_ns
    for way in process.migrations:
        # A GPU fault's time includes the migration that it causes.
        if not (faults_ns and way.trigger == "pagefault_gpu"):
            total_ns += way.duration_ns
    return total_ns


def time_lost(process: ProcessReport) -> int:
    """Return the time in stalls, faults and migrations, by which processes are put in order."""
    return (stalled_ns(process) or 0) + paging_ns(process)


def ranked(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Return the findings, worst first. Processes with the same trouble and remedy share one."""
    alike: dict[Hashable, list[Finding]] = {}
    for number, finding in enumerate(findings):
        # A finding with no cost is about one event, and stands alone.
        is_shared = finding.processes and (
            finding.cost_ns is not None or finding.id == "job-killed"
        )
        key = (finding.id, finding.advice, finding.proven) if is_shared else number
        alike.setdefault(key, []).append(finding)
    return tuple(sorted(map(_joined, alike.values()), key=_rank))


def _rank(finding: Finding) -> tuple[int, int]:
    return _TIER_OF.get(finding.id, len(_TIERS)), -(finding.cost_ns or 0)


def _joined(findings: Sequence[Finding]) -> Finding:
    """Return the worst process's finding, with the other processes and their cost added."""
    ordered = sorted(findings, key=_rank)
    worst = ordered[0]
    if len(ordered) == 1:
        return worst
    others = plural(len(ordered) - 1, "other process", "other processes")
    more = f" The same goes for {others}."
    cost_ns = None
    if worst.cost_ns is not None:
        cost_ns = sum(finding.cost_ns or 0 for finding in ordered)
        more += f" Together they lost {format_duration(cost_ns)}."
    return attrs.evolve(
        worst,
        evidence=worst.evidence + more,
        processes=tuple(process for finding in ordered for process in finding.processes),
        cost_ns=cost_ns,
    )
