"""What the folds and the rules are given when a report is made.

A rule is a function from `Facts` to findings, named in `tracer.analysis.registry`. Most look at
one process at a time, and are written for `ProcessFacts` and wrapped in `each_process`.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from tracer.analysis import wording
from tracer.analysis.held_time import HeldTime
from tracer.analysis.processes import Life, Machine
from tracer.analysis.report.results import Finding, HostReport, HotRange, ProcessReport
from tracer.analysis.symbols.places import Places
from tracer.analysis.totals.fold import Fold
from tracer.analysis.totals.host_memory import Memory
from tracer.analysis.totals.paging import Paging, Pulls
from tracer.analysis.totals.stalls import Episodes, Stalls
from tracer.analysis.totals.tables import Ints
from tracer.analysis.totals.traces import HeldTrace
from tracer.records import Record

if TYPE_CHECKING:
    from tracer.analysis.totals.state import State

_Fold = TypeVar("_Fold", bound=Fold)


class Windows(NamedTuple):
    """The stretches of time that we hold of one machine, disjoint and in order, as arrays."""

    starts: Ints
    ends: Ints


class Facts:
    """The totals of all the inputs.

    The report is built in steps, so `ranges`, `hosts`, `processes` and `found_for` are filled in
    that order. A rule has all but the last. A fold has those that come before what it is asked for.
    """

    def __init__(self, state: "State") -> None:
        self.state = state
        self.several_hosts = len(state.hosts) > 1
        self.held = {machine: _held(host.main_traces()) for machine, host in state.hosts.items()}
        self.windows = {
            machine: Windows(np.array(held.starts, np.int64), np.array(held.ends, np.int64))
            for machine, held in self.held.items()
        }
        self.places = Places(state)
        self.ranges: dict[int, list[HotRange]] = {}  # by process, the hottest first
        self.hosts: dict[Machine, HostReport] = {}
        self.processes: list[ProcessFacts] = []  # the worst first
        self.found_for: dict[int, list[Finding]] = {}  # each process's own findings
        self._episodes = state.stalls.episodes()
        self._all_episodes = state.stalls.all_episodes()

    def fold(self, kind: type[_Fold]) -> _Fold:
        """Return the analysis's fold of a class."""
        return self.state.fold(kind)

    def episodes(self, life: Life) -> Episodes:
        """Return a process's stalls, with what several GPUs reported for the same time as one."""
        return Episodes(*self._episodes[life.index])

    def all_episodes(self, life: Life) -> Episodes:
        """Return those and, from its first sign, any stall that had begun before the trace."""
        return Episodes(*self._all_episodes[life.index])

    def sees(self, life: Life, kind: type[Record]) -> bool:
        """Return whether a process had no event of a kind if we have none."""
        home = self.state.homes[life.index]
        if life.index in self.state.with_events:
            return home.coverage.asked_for(kind)
        return home.coverage.sees(kind, life.pid, life.description)

    def observed_ns(self, life: Life) -> int:
        """Return for how long a process was both alive and traced."""
        return self.held[life.machine].observed_ns(life)


def _held(traces: Iterable[HeldTrace]) -> HeldTime:
    return HeldTime(
        (trace.start_ns, trace.end_ns) for trace in traces if trace.start_ns is not None
    )


class ProcessFacts:
    """What a rule knows about one process. `process` has its totals, and `host` its host's."""

    def __init__(self, facts: Facts, life: Life, process: ProcessReport) -> None:
        self.facts = facts
        self.life = life
        self.process = process

    @property
    def who(self) -> str:
        """The process in words, such as "python (pid 4242)"."""
        return wording.who(self.process, with_host=self.facts.several_hosts)

    @property
    def host(self) -> HostReport:
        return self.facts.hosts[self.life.machine]

    @property
    def memory(self) -> Memory:
        """What its host's memory management did over time."""
        return self.facts.state.hosts[self.life.machine].memory

    @property
    def stalls(self) -> Stalls:
        """The fold that can read the flags of `episodes`."""
        return self.facts.state.stalls

    @property
    def episodes(self) -> Episodes:
        return self.facts.episodes(self.life)

    @property
    def watched(self) -> bool:
        """Whether its exit would have been seen."""
        return self.life.description is not None or self.life.pid == self.life.machine.header.pid

    @property
    def ranges(self) -> list[HotRange]:
        return self.facts.ranges.get(self.life.index, [])

    @functools.cached_property
    def refaults(self) -> int:
        """On how many pages the GPU faulted after they were evicted from its memory."""
        return self.facts.places.search.refaults(self.life.index)

    @property
    def pulls(self) -> Pulls:
        """The migrations that CPU page faults caused."""
        return self.facts.fold(Paging).pulls(self.life)

    def finding(
        self, id_: str, title: str, evidence: str, advice: str, cost_ns: int | None
    ) -> Finding:
        """Return a finding about this process. `title` is what follows its name."""
        return Finding(
            id=id_,
            title=f"{self.who} {title}",
            evidence=evidence,
            advice=advice,
            processes=({"host": self.process.host, "pid": self.process.pid},),
            cost_ns=cost_ns,
        )


Rule = Callable[[Facts], Iterable[Finding]]


def each_process(diagnose: Callable[[ProcessFacts], Iterable[Finding]]) -> Rule:
    """Return the rule that asks `diagnose` about every process."""

    def rule(facts: Facts) -> Iterator[Finding]:
        for process in facts.processes:
            for finding in diagnose(process):
                facts.found_for.setdefault(process.life.index, []).append(finding)
                yield finding

    return rule
