"""A process that was already stopped when tracing began, so that the cause was not seen."""

from collections.abc import Iterator

from tracer.analysis import wording
from tracer.analysis.findings.facts import ProcessFacts
from tracer.analysis.report.results import Finding
from tracer.analysis.totals.stalls import IS_OPEN, Episodes
from tracer.analysis.totals.tables import pick
from tracer.text import MILLISECOND_NS, SECOND_NS, format_duration, plural

_LEAST_NS = 50 * MILLISECOND_NS  # a shorter one is no finding
_STUCK_ADVICE = (
    "No remedy is confirmed. The queues cannot restart while the pages that they need are swapped "
    "out or keep moving, so check the process's VmSwap and the host's free memory before you "
    "restart the job."
)


def diagnose(case: ProcessFacts) -> Iterator[Finding]:
    """Yield a finding for the longest stall of a process that began before a trace did."""
    if not case.stalls.has_earlier:
        return
    episodes = case.facts.all_episodes(case.life)
    earlier = Episodes(*pick(episodes, case.stalls.began_earlier(episodes.flags)))
    lengths = earlier.ends - earlier.starts
    if lengths.max(initial=0) < _LEAST_NS:
        return
    row = int(lengths.argmax())
    length_ns = int(lengths[row])
    is_stuck = bool(earlier.flags[row] & IS_OPEN) and length_ns >= SECOND_NS
    ending = "and still was at the end, after" if is_stuck else "and stayed so for at least"
    evidence = (
        f"The driver tried {plural(int(earlier.retries[row]), 'time')} to restart its GPU queues, "
        "and failed. They were stopped before the trace, so when and why is not known."
    )
    rose = case.memory.rises(earlier.starts[row : row + 1], earlier.ends[row : row + 1])
    if rose:
        evidence += f" Meanwhile on the host: {wording.rises(rose)}."
    yield case.finding(
        "stuck-restore" if is_stuck else "unexplained-stalls",
        f"was already stopped when tracing began, {ending} {format_duration(length_ns)}",
        evidence,
        _STUCK_ADVICE if is_stuck else "Trace for longer, to see the next one begin.",
        length_ns,
    )
