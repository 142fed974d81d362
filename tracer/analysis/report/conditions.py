"""Checking a report against conditions, for `--fail-if` and for tests. It imports no numpy.

A condition names something bad, such as "stalled>100ms". If it holds, the check has failed. If it
does not, the check has passed only where the inputs could have shown it to hold.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

import attrs

from tracer.analysis.report.figures import FIGURES, Condition, parse_condition
from tracer.analysis.report.results import BlindSpot, Loss, ProcessReport, Report

FAILED_STATUS = 3
UNCOVERED_STATUS = 4

Outcome = Literal["failed", "passed", "unseen"]

# The blind spots in which a process may have used a GPU without our getting its events.
_HIDE_PROCESSES = ("uncovered-workers", "partial-coverage", "no-privilege", "no-driver")
# The figures that the driver's own count of the time stalled can settle.
_BOUNDED_BY_COUNTERS = ("stalled", "stalled-share", "longest-stall")
_OF_HOSTS = {"resets": "resets", "vm-faults": "vm_faults", "throttles": "throttles"}
_EXACT_DESPITE_LOSS = ("lost", "duration")
_WHY_UNMEASURED = {
    "throttles": "only Instinct GPUs report throttling, and only when asked",
    "vm-faults": "they were not asked for, or this GPU writes them only to the kernel log",
    "kernels": "record with --runtime",
    "kernel-time": "record with --runtime",
    "copied": "record with --runtime",
    "fault-p50": "no page fault was seen to end",
    "fault-p99": "no page fault was seen to end",
    "lost": "a text log does not show loss",
}


@attrs.frozen(kw_only=True)
class Check:
    """The result of checking one condition. `message` says it in a sentence.

    `outcome` is "failed" if the condition holds, "passed" if it is known not to, and "unseen" if
    the inputs could not show either. `value` is the figure, as far as it was measured.

    `uncovered` says that the figure looks good while some of the job's GPU processes were not, or
    may not have been, traced. That is "unseen", unless the driver's own counters settle it.
    `no_gpu` says that the machine had no AMD GPU. `caveat` marks a pass whose message is worth
    showing, as when events were lost.
    """

    condition: Condition
    outcome: Outcome
    value: float | None
    message: str
    uncovered: bool = False
    no_gpu: bool = False
    caveat: bool = False


def check(report: Report, *conditions: str | Condition) -> tuple[Check, ...]:
    """Check a report against conditions such as "stalled>100ms", and return a `Check` for each.

    Raises ValueError if a text is not a condition.
    """
    parsed = [parse_condition(each) if isinstance(each, str) else each for each in conditions]
    return tuple(_check(report, condition) for condition in parsed)


def exit_status(checks: Iterable[Check]) -> int:
    """Return a command's exit status: 3 if a check failed, 4 if one only seems to pass, else 0.

    A figure that nothing could measure, as on a machine with no GPU, gives 0.
    """
    status = 0
    for each in checks:
        if each.outcome == "failed":
            return FAILED_STATUS
        if each.outcome == "unseen" and each.uncovered:
            status = UNCOVERED_STATUS
    return status


def _check(report: Report, condition: Condition) -> Check:
    name, figure = condition.name, FIGURES[condition.name]
    value = figure.read(report)
    spots = [spot for spot in report.blind_spots if _hides(spot, name)]
    no_gpu = bool(report.blind_spots) and all(spot.id == "no-gpu" for spot in report.blind_spots)
    measured = f"{name} is {figure.format(value)}"

    def result(outcome: Outcome, words: str, **flags: bool) -> Check:
        label = {"failed": "Failed", "passed": "Passed", "unseen": "Not checked"}[outcome]
        message = f"{label} '{condition.text}': {words}"
        return Check(condition=condition, outcome=outcome, value=value, message=message, **flags)

    if value is None:
        why = _lower_case(spots[0].reason) if spots else _WHY_UNMEASURED.get(name)
        words = f"nothing measured {name}" + (f" ({why})" if why else "")
        return result("unseen", words, no_gpu=no_gpu)
    if condition.holds(value):
        side = "over" if condition.above else "under"
        return result("failed", f"{measured}, {side} the limit of {figure.format(condition.limit)}")
    if not condition.above:  # what was not seen can only add to it
        return result("passed", measured)
    if name in ("kernels", "kernel-time") and any(map(_hides_kernels, report.losses)):
        return result("unseen", f"{measured} in what was seen, but some kernels could not be seen")
    if name in _OF_HOSTS:
        unmeasured = [host for host in report.hosts if getattr(host, _OF_HOSTS[name]) is None]
        if unmeasured:
            return result("unseen", f"nothing measured {name} on {unmeasured[0].host or 'a host'}")
    if spots:
        hiding = [spot for spot in spots if spot.id in _HIDE_PROCESSES]
        if hiding == spots and _counters_settle(report, condition, spots):
            words = (
                f"{measured}, but in part by the driver's counters, which leave out a stall that "
                f"had not ended: {_lower_case(spots[0].reason)}"
            )
            return result("passed", words, uncovered=True, caveat=True)
        reason = _lower_case((hiding or spots)[0].reason)
        words = f"{measured} in what was seen, but {reason}"
        return result("unseen", words, uncovered=bool(hiding), no_gpu=no_gpu)
    if report.lower_bounds and name not in _EXACT_DESPITE_LOSS:
        words = f"{measured}, but that is only a lower bound, since events are or may be missing"
        return result("passed", words, caveat=True)
    return result("passed", measured)


def _hides_kernels(loss: Loss) -> bool:
    return loss.where == "runtime" and loss.count is None and "kernel" in (loss.kinds or ())


def _hides(spot: BlindSpot, name: str) -> bool:
    if name == "findings" and spot.id == "log-only":
        return False  # a kernel log has findings of its own
    return not set(spot.figures).isdisjoint(FIGURES[name].needs)


def _counters_settle(report: Report, condition: Condition, spots: Sequence[BlindSpot]) -> bool:
    """Return whether the driver's counters keep every untraced process within the limit.

    They stand in only for a trace that could have had nothing else. A launched job's workers can be
    covered, and one of them that is stopped for good would never show in its counters.
    """
    if condition.name not in _BOUNDED_BY_COUNTERS:
        return False
    for spot in spots:
        if spot.id != "no-privilege":
            return False
        # A wrapper that never opened the GPU has no counters.
        untraced = [
            process
            for process in report.processes
            if process.host == spot.host and not process.covered and process.driver
        ]
        if not untraced or not all(_is_within(process, condition) for process in untraced):
            return False
    return True


def _is_within(process: ProcessReport, condition: Condition) -> bool:
    if process.driver is None or process.driver.stalled_ns is None:
        return False
    # The other two figures have the counter in them already.
    return condition.name != "longest-stall" or process.driver.stalled_ns <= condition.limit


def _lower_case(sentence: str) -> str:
    return sentence[:1].lower() + sentence[1:]
