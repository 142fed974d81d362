"""Each process's longest stalls, with their causes and what the host and the job were doing.

A week of a cluster has a hundred thousand processes, so the stalls of all of them are chosen, and
set against their host's readings, at once.
"""

from typing import TYPE_CHECKING

import numpy as np

from tracer.analysis.processes import Life, Machine
from tracer.analysis.report.results import LongStall
from tracer.analysis.totals import host_memory
from tracer.analysis.totals.activity import LONGEST
from tracer.analysis.totals.causes import StallCauses
from tracer.analysis.totals.fold import Fields, Fold
from tracer.analysis.totals.stalls import IS_EXITED, IS_OPEN
from tracer.analysis.totals.tables import Index, Ints, Rows, joined, pick, starts_of

if TYPE_CHECKING:
    from tracer.analysis.findings.facts import Facts
    from tracer.analysis.totals.state import State


class LongStalls(Fold):
    """Takes no records: it fills `longest_stalls` from what the other folds have."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        # By process: start, end, retries, flags, and the stall's position in `_activity`.
        self._longest = Index(joined([], 6))
        self._activity: list[dict[str, int] | None] = []
        self._triggers: dict[int, tuple[str, ...]] = {}  # by flags

    def prepare(self, facts: "Facts") -> None:
        rows = _longest_of_each(self.state.stalls.all_episodes().rows)
        lives, starts, ends, _, flags = rows
        self._longest = Index([*rows, np.arange(len(lives))])
        self._triggers = {each: self.state.stalls.triggers(each) for each in set(flags.tolist())}
        self._activity = [None] * len(lives)
        for machine, positions in self._by_machine().items():
            self._read_host(machine, positions, starts[positions], ends[positions])

    def process_fields(self, life: Life, facts: "Facts") -> Fields:
        causes, running = facts.fold(StallCauses), self.state.activity.running
        origin_ns = facts.hosts[life.machine].start_ns or 0
        stalls = []
        for start_ns, end_ns, retries, flags, position in self._longest.tuples(life.index):
            cause = causes.cause_of(life, start_ns)
            stall = LongStall(
                time_ns=start_ns,
                offset_ns=start_ns - origin_ns,
                duration_ns=end_ns - start_ns,
                triggers=self._triggers[flags],
                retries=retries,
                outcome=_outcome(flags),
                host_activity=self._activity[position],
                kernel=running.get((life.index, start_ns)),
                cause=cause.cause if cause else None,
                culprit_pid=cause.culprit_pid if cause else None,
                culprit_name=cause.culprit_name if cause else None,
            )
            stalls.append(stall)
        return {"longest_stalls": tuple(stalls)}

    def _by_machine(self) -> dict[Machine, Ints]:
        """Return the positions of the chosen stalls of each machine that has readings."""
        positions: dict[Machine, list[int]] = {}
        for index, first, stop in self._longest.runs():
            machine = self.state.processes.lives[index].machine
            if len(self.state.hosts[machine].memory):
                positions.setdefault(machine, []).extend(range(first, stop))
        return {machine: np.array(found) for machine, found in positions.items()}

    def _read_host(self, machine: Machine, positions: Ints, starts: Ints, ends: Ints) -> None:
        was_read, rises = self.state.hosts[machine].memory.during(starts, ends)
        for position, row in zip(positions[was_read].tolist(), rises[was_read], strict=True):
            named = zip(host_memory.NAMES, row.tolist(), strict=True)
            self._activity[position] = {name: rise for name, rise in named if rise}


def _longest_of_each(stalls: Rows) -> Rows:
    """Return at most `LONGEST` stalls of each process, the longest first and then the earliest."""
    lives, starts, ends, *_ = stalls
    order = np.lexsort((starts - ends, lives))
    firsts = starts_of(lives[order])
    places = np.arange(len(order)) - np.repeat(firsts, np.diff([*firsts, len(order)]).astype(int))
    return pick(stalls, order[places < LONGEST])


def _outcome(flags: int) -> str:
    if flags & IS_OPEN:
        return "open"
    return "exited" if flags & IS_EXITED else "complete"
