"""Which step or request was slow, on which rank, and whether the driver had stopped it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tracer import records
from tracer.analysis import wording
from tracer.analysis.findings.facts import Facts, ProcessFacts
from tracer.analysis.mark_words import spell_mark
from tracer.analysis.report import verdict
from tracer.analysis.report.results import Finding
from tracer.analysis.totals.losses import Losses
from tracer.analysis.totals.marks import Marks, TimedMark, series_name
from tracer.analysis.totals.tables import covered
from tracer.text import MILLISECOND_NS, format_duration, plural

# A mark is slow if it took this many times its usual duration, and at least this much longer.
_SLOW_FACTOR = 2
_LEAST_EXCESS_NS = 50 * MILLISECOND_NS
# A stall matters to a mark if it is this long, and is either this share of the whole mark or half
# of what made it slow.
_LEAST_STALL_NS = 20 * MILLISECOND_NS
_STALLED_SHARE = 0.2
_OTHERS_NAMED = 3
# Slow marks are compared with this many of the worst stalled ones.
_MAX_COMPARED = 100


class _Case(NamedTuple):
    """One mark of one process."""

    owner: ProcessFacts
    mark: TimedMark

    @property
    def stalled_ns(self) -> int:
        return self.mark.report.stalled_ns or 0

    @property
    def is_slow(self) -> bool:
        usual_ns = self.mark.report.usual_ns
        if usual_ns is None or self.mark.excess_ns < _LEAST_EXCESS_NS:
            return False
        return self.mark.elapsed_ns >= _SLOW_FACTOR * usual_ns

    @property
    def is_stalled(self) -> bool:
        return self.is_held_up_by(self.stalled_ns)

    def is_held_up_by(self, stalled_ns: int) -> bool:
        """Whether so much time in stalls matters to this mark."""
        if stalled_ns < _LEAST_STALL_NS:
            return False
        if self.is_slow and 2 * stalled_ns >= self.mark.excess_ns:
            return True
        return stalled_ns >= _STALLED_SHARE * self.mark.elapsed_ns

    @property
    def subject(self) -> str:
        """The mark and its process, such as "step 7 on rank 5"."""
        name = spell_mark(self.mark.report.name, self.mark.report.values)
        rank = self.owner.process.rank
        if rank is None:
            return f"{name} in {self.owner.who}"
        return f"{name} on rank {rank}"

    @property
    def how_long(self) -> str:
        """Its duration, such as "took 1.6 s against a usual 100 ms"."""
        elapsed = format_duration(self.mark.elapsed_ns)
        words = f"took {elapsed}" if self.mark.has_ended else f"had not ended after {elapsed}"
        if self.mark.report.usual_ns is None:
            return words
        return f"{words} against a usual {format_duration(self.mark.report.usual_ns)}"

    def coincides_with(self, other: "_Case") -> bool:
        """Whether the two ran at the same time in one job, or are the same step on two hosts."""
        if self.owner.process.job != other.owner.process.job:
            return False
        ours, theirs = self.mark.report, other.mark.report
        if self.owner.life.machine is not other.owner.life.machine:
            return bool(ours.values) and (ours.name, ours.values) == (theirs.name, theirs.values)
        return (
            ours.time_ns < theirs.time_ns + other.mark.elapsed_ns
            and theirs.time_ns < ours.time_ns + self.mark.elapsed_ns
        )


def find(facts: Facts) -> Iterator[Finding]:
    """Yield a finding for the marks that were stopped, and one for those that were only slow."""
    stalled: list[_Case] = []
    slow: list[_Case] = []
    for owner in facts.processes:
        for mark in facts.fold(Marks).timed(owner.life, facts):
            case = _Case(owner, mark)
            if case.is_stalled:
                stalled.append(case)
            elif case.is_slow and not mark.is_first:  # The first is expected to be: it warms up.
                slow.append(case)

    # Of marks that nest, the step is the one to name: it is slow, it has a number, and it is longer
    # than its parts.
    stalled.sort(
        key=lambda case: (
            case.is_slow,
            bool(case.mark.report.values),
            case.stalled_ns,
            case.mark.elapsed_ns,
        ),
        reverse=True,
    )
    slow.sort(key=lambda case: (bool(case.mark.report.values), case.mark.excess_ns), reverse=True)

    # Ranks wait for each other, so one that is stopped makes the same step slow on all of them.
    waiting: list[_Case] = []
    unexplained: list[_Case] = []
    for case in slow:
        if not any(map(case.coincides_with, stalled[:_MAX_COMPARED])):
            unexplained.append(case)
        elif case.coincides_with(stalled[0]):
            waiting.append(case)
    if stalled:
        yield _stopped(stalled, waiting)
    if unexplained:
        yield _not_stopped(unexplained)


def _stopped(cases: Sequence[_Case], waiting: Sequence[_Case]) -> Finding:
    worst = cases[0]
    evidence = [f"The GPU queues of {worst.owner.who} ran nothing for that time."]
    others = {case.owner.life.index for case in waiting} - {worst.owner.life.index}
    if others:
        evidence.append(
            f"It was slow in {plural(len(others), 'other process', 'other processes')} too, with "
            "no stall there: they likely waited for this one."
        )
    evidence += _others(cases, "stopped")
    advice = "See the finding on this process's stalls for the cause and the remedy."
    if not worst.owner.facts.found_for.get(worst.owner.life.index):
        advice = "Record again as root, so that the kernel can say who stopped the queues."
    return Finding(
        id="stalled-step",
        title=f"{worst.subject} {worst.how_long}, and was stopped for "
        f"{format_duration(worst.stalled_ns)} of it",
        evidence=" ".join(evidence),
        advice=advice,
        processes=_processes(cases),
        cost_ns=worst.stalled_ns,
    )


def _not_stopped(cases: Sequence[_Case]) -> Finding:
    worst = cases[0]
    process = worst.owner.process
    advice = "Look beyond stalls: at data loading, communication between ranks, or the kernels."
    colleague, colleague_ns = _most_stopped_colleague(worst)
    job = [other for other in worst.owner.facts.processes if _are_colleagues(worst.owner, other)]
    unseen = [each for each in (worst.owner, *job) if not _saw_every_stall(each)]
    if colleague and worst.is_held_up_by(colleague_ns):
        conclusion = (
            f"{colleague.who} of the same job was stopped for {format_duration(colleague_ns)} "
            "of that time"
        )
        evidence = "It likely waited for that process."
        advice = "See the finding on that process's stalls for the cause and the remedy."
    elif not worst.mark.was_traced:
        conclusion = "whether it was stopped is not known"
        evidence = "It lies outside the time that was traced, in part or in whole."
        advice = "Record for as long as the job runs, and widen any --since or --until."
    elif unseen:
        conclusion = "whether it was stopped is not known"
        evidence = f"Not every stall of {unseen[0].who} could be seen."
        advice = "See the notes for what was missed, and record again."
    elif worst.stalled_ns:
        conclusion = f"it was stopped for only {format_duration(worst.stalled_ns)} of that"
        evidence = f"The stalls of {worst.owner.who} account for little of the extra time."
    else:
        conclusion = "it was not stalled"
        evidence = f"The driver did not stop the GPU queues of {worst.owner.who} in that time."
    paging_ns = verdict.paging_ns(process)
    if 2 * paging_ns >= worst.mark.excess_ns:
        evidence += (
            f" Page faults and migrations took {format_duration(paging_ns)} of the whole run, "
            "and may be the cause."
        )
    return Finding(
        id="slow-step",
        title=f"{worst.subject} {worst.how_long}, but {conclusion}",
        evidence=" ".join([evidence, *_others(cases, "slow")]),
        advice=advice,
        processes=_processes(cases),
    )


def _most_stopped_colleague(case: _Case) -> tuple[ProcessFacts | None, int]:
    """Return the other process of its job that was stopped longest during a mark, and how long.

    A server marks its requests in one process, and uses the GPU in another.
    """
    facts, start_ns = case.owner.facts, case.mark.report.time_ns
    edges = np.array([start_ns, start_ns + case.mark.elapsed_ns], np.int64)
    stopped_ns = {}
    for other in facts.processes:
        if other.process.stalled_ns and _are_colleagues(case.owner, other):
            stalls = facts.all_episodes(other.life)
            before_ns, until_end_ns = covered(stalls.starts, stalls.ends, edges).tolist()
            stopped_ns[other] = until_end_ns - before_ns
    return max(stopped_ns.items(), key=lambda item: item[1], default=(None, 0))


def _are_colleagues(one: ProcessFacts, other: ProcessFacts) -> bool:
    """Whether two processes of one host are of one Slurm job, or of one launched command."""
    if one is other or one.life.machine is not other.life.machine:
        return False
    if one.process.job is not None:
        return one.process.job == other.process.job
    homes = one.facts.state.homes
    home = homes[one.life.index]
    return home is homes[other.life.index] and home.coverage.scope in ("process", "descendants")


def _saw_every_stall(owner: ProcessFacts) -> bool:
    process = owner.process
    if not owner.facts.sees(owner.life, records.Stall):
        # A wrapper that was not covered has no stalls to miss, but one with marks or counters may.
        return not (process.marks or process.driver)
    if process.unmeasured_stalls or verdict.stalled_ns(process) != process.stalled_ns:
        return False
    return not owner.facts.fold(Losses).may_lack(owner.life.machine, records.QueueEvict)


def _others(cases: Sequence[_Case], adjective: str) -> list[str]:
    """Return a sentence on the next worst marks of the same sort as the worst, if there are any."""
    sort = series_name(cases[0].mark.report.name)
    others = [case for case in cases[1:] if series_name(case.mark.report.name) == sort]
    if not others:
        return []
    named = [
        f"{case.subject} ({format_duration(case.mark.elapsed_ns)})"
        for case in others[:_OTHERS_NAMED]
    ]
    if len(others) > _OTHERS_NAMED:
        named.append(f"{len(others) - _OTHERS_NAMED:,} more")
    return [f"Also {adjective}: {wording.listing(named)}."]


def _processes(cases: Sequence[_Case]) -> tuple[dict[str, object], ...]:
    owners = dict.fromkeys(case.owner for case in cases)
    return tuple({"host": owner.process.host, "pid": owner.process.pid} for owner in owners)
