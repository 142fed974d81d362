"""What the folds and the rules are given when a report is made.

A rule is a function from `Facts` to findings, named in `tracer.analysis.registry`. Most look at
one process at a time, and are written for `ProcessFacts` and wrapped in `each_process`.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from tracer.analysis import wording
from tracer.analysis.processes import Life, Machine
from tracer.analysis.report.results import Finding, HostReport, HotRange, ProcessReport
from tracer.analysis.symbols.places import Places
from tracer.analysis.totals.fold import Fold
from tracer.analysis.totals.host_memory import Memory
from tracer.analysis.totals.paging import Paging, Pulls
from tracer.analysis.totals.stalls import Episodes, Stalls
from tracer.analysis.totals.tables import HUGE, Ints, covered
from tracer.analysis.totals.traces import HeldTrace, sane
from tracer.records import Record

if TYPE_CHECKING:
    from tracer.analysis.totals.state import State

_Fold = TypeVar("_Fold", bound=Fold)


class Windows(NamedTuple):
    """The stretches of time that we hold of one machine, disjoint and in order."""

    starts: Ints
    ends: Ints

    @classmethod
    def of(cls, traces: Iterable[HeldTrace]) -> "Windows":
        timed = [(trace.start_ns, trace.end_ns) for trace in traces if trace.start_ns is not None]
        starts: list[int] = []
        ends: list[int] = []
        for start_ns, end_ns in sorted(timed):
            if ends and start_ns <= ends[-1]:
                ends[-1] = max(end_ns, ends[-1])
            else:
                starts.append(start_ns)
                ends.append(end_ns)
        return cls(np.array(starts, np.int64), np.array(ends, np.int64))

    def held_ns(self, first_ns: int, last_ns: int) -> int:
        """Return how much of the time between two moments we hold."""
        if len(self.starts) == 1:
            return max(min(last_ns, int(self.ends[0])) - max(first_ns, int(self.starts[0])), 0)
        before, after = covered(self.starts, self.ends, np.array([first_ns, last_ns])).tolist()
        return max(int(after - before), 0)


class Facts:
    """The totals of all the inputs.

    The report is built in steps, so `ranges`, `hosts`, `processes` and `found_for` are filled in
    that order. A rule has all but the last. A fold has those that come before what it is asked for.
    """

    def __init__(self, state: "State") -> None:
        self.state = state
        self.several_hosts = len(state.hosts) > 1
        self.windows = {
            machine: Windows.of(host.main_traces()) for machine, host in state.hosts.items()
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

    def lifetime(self, life: Life) -> tuple[int, int]:
        """Return the widest times between which a process may have been alive."""
        first_ns = max(life.since_ns, life.start_ns or 0)
        last_ns = HUGE if life.exit_ns is None else life.exit_ns
        holders = life.machine.lives[life.pid]
        if life.exit_ns is None and life is not holders[-1]:
            last_ns = holders[holders.index(life) + 1].since_ns
        return sane(first_ns), sane(last_ns)

    def observed_ns(self, life: Life) -> int:
        """Return for how long a process was both alive and traced."""
        return self.windows[life.machine].held_ns(*self.lifetime(life))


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
