"""Charges each stall to the cause that the kernel's probes found for it.

A long run repeats a few causes very many times. So each distinct one is kept once, and of each
record only its time and that cause's number. Stalls are matched when a report is made, or when
the fold of stalls stops keeping them one by one.
"""

from array import array
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import attrs
import numpy as np

from tracer.analysis import cause_matching, cause_words, wording
from tracer.analysis.processes import Life, Machine
from tracer.analysis.report.results import CauseTotal, Finding, Site
from tracer.analysis.symbols.lookup import Symbols
from tracer.analysis.symbols.places import site_at
from tracer.analysis.totals.fold import NO_OWNER, Chunk, Fields, Fold, Handlers
from tracer.analysis.totals.stalls import Episodes
from tracer.analysis.totals.tables import HUGE, Index, Ints, Rows, ints, joined
from tracer.analysis.totals.traces import HeldTrace
from tracer.records.causes import Invalidation, StallCause

if TYPE_CHECKING:
    from tracer.analysis.findings.facts import Facts
    from tracer.analysis.totals.state import State

MAX_RECORDS = 2_000_000  # whose stalls have not been matched yet
MAX_DISTINCT = 20_000  # causes; later ones lose their stacks, and then their culprits
MAX_INVALIDATIONS = 100_000
MAX_CULPRITS = 20  # that are listed for one process; the rest are summed by cause
MAX_SITES = 3
MAX_PLACES = 20  # that are named for one culprit, since each may read an ELF file
NO_CAUSE = -1

# What does not tell one cause from another.
_INCIDENTAL = ("time_ns", "pid", "culprit_tid", "address", "size_bytes")
_DISTINGUISHING = [
    field.name for field in attrs.fields(StallCause) if field.name not in _INCIDENTAL
]


class Charge(NamedTuple):
    """The stalls of one process that had the same cause in every detail."""

    cause: StallCause
    stalls: int
    stalled_ns: int


class _Timeline:
    """One victim's causes: when each came, and its number."""

    def __init__(self) -> None:
        self.times = array("q")
        self.numbers = array("q")

    def sort(self) -> None:
        times = np.array(self.times, np.int64)
        if (np.diff(times) < 0).any():
            self.keep(times.argsort(kind="stable"))

    def keep(self, rows: Ints) -> None:
        self.times = array("q", np.array(self.times, np.int64)[rows].tobytes())
        self.numbers = array("q", np.array(self.numbers, np.int64)[rows].tobytes())

    def forget(self, ends: Ints, other_ends: Ints) -> int:
        """Drop the causes of, and during, the stalls that have these ends. Return how many."""
        times = np.array(self.times, np.int64)
        # A cause belongs to the first stall that ends after it.
        next_end = np.append(ends, HUGE)[np.searchsorted(ends, times)]
        next_other_end = np.append(other_ends, HUGE)[np.searchsorted(other_ends, times)]
        self.keep(np.flatnonzero(next_other_end <= next_end))
        return len(times) - len(self.times)

    def match(self, starts: Ints, ends: Ints, unmeasured: Ints) -> Ints:
        """Return the row of each stall's cause, or NO_CAUSE.

        `unmeasured` are the starts of other stalls, whose ends were lost.
        """
        self.sort()
        all_ends = np.sort(np.concatenate([[-1], ends, unmeasured + cause_matching.SHORTEST_NS]))
        # A stall of no length must not be taken for the one before itself.
        previous = np.searchsorted(all_ends, starts, "right") - 1 - (ends == starts)
        pairs = zip(starts.tolist(), all_ends[previous.clip(0)].tolist(), strict=True)
        rows = (cause_matching.find_cause(self.times, *pair) for pair in pairs)
        return np.array([NO_CAUSE if row is None else row for row in rows], np.int64)


class StallCauses(Fold):
    """The fold of `StallCause` and `Invalidation` records. `causes` has each distinct cause."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        self.causes: list[StallCause] = []
        self._numbers: dict[tuple[object, ...], int] = {}
        # By process. Causes that name no victim are under their machine.
        self._timelines: dict[int | Machine, _Timeline] = {}
        self._length = 0
        self._is_full = False
        self._invalidations: dict[int, list[Invalidation]] = {}
        self._invalidation_count = 0
        # By process and cause's number: the count and time of the stalls that are no longer kept.
        self._dropped: dict[int, tuple[Counter[int], Counter[int]]] = {}
        self._matched: dict[int, tuple[Ints, Ints]] = {}
        self._symbols: dict[Machine, Symbols] = {}
        self._unmeasured = Index(joined([], 2))  # by process: the starts of stalls with no end
        self._to_charge: list[Rows] = []  # process, start and end of stalls just dropped
        state.stalls.on_drop.append(self._note_dropped)

    def handlers(self) -> Handlers:
        return {StallCause: self._add_causes, Invalidation: self._add_invalidations}

    def after_chunks(self, trace: HeldTrace) -> None:
        if self._to_charge and self._timelines:
            self._charge_dropped()
        self._to_charge = []

    def prepare(self, facts: "Facts") -> None:
        self._matched, self._symbols = {}, {}
        if self._timelines:
            self._charge_dropped()
        for life_index in self._victims():
            life = self.state.processes.lives[life_index]
            episodes = facts.episodes(life)
            numbers = self._match(life, episodes.starts, episodes.ends)
            self._matched[life_index] = episodes.starts, numbers

    def numbers_of(self, life: Life, episodes: Episodes) -> Ints:
        """Return the index in `causes` for each of a process's episodes, or NO_CAUSE."""
        if life.index not in self._matched:
            return np.full(len(episodes.starts), NO_CAUSE, np.int64)
        return self._matched[life.index][1]

    def cause_of(self, life: Life, start_ns: int) -> StallCause | None:
        """Return the cause of the stall that began then. Its time and address are another's."""
        if life.index not in self._matched:
            return None
        starts, numbers = self._matched[life.index]
        row = int(np.searchsorted(starts, start_ns))
        if row == len(starts) or starts[row] != start_ns or numbers[row] == NO_CAUSE:
            return None
        return self.causes[int(numbers[row])]

    def charges(self, numbers: Ints, lengths: Ints) -> list[Charge]:
        """Sum some stalls of a process by their causes' numbers, the costliest first."""
        counts: Counter[int] = Counter()
        times: Counter[int] = Counter()
        _add_up(counts, times, numbers, lengths)
        return self._charges(counts, times)

    def dropped_charges(self, life: Life) -> list[Charge]:
        """Return the sums for those stalls of a process that are in no episode any more."""
        return self._charges(*self._dropped.get(life.index, (Counter(), Counter())))

    def invalidations(self, life: Life) -> list[Invalidation]:
        """Return the changes to a process's memory that did not begin a stall."""
        return self._invalidations.get(life.index, [])

    def sites(self, machine: Machine, charges: list[Charge]) -> tuple[Site, ...]:
        """Return the places in the culprits' code that made these calls, the commonest first."""
        if machine not in self._symbols:
            self._symbols[machine] = Symbols(machine.header)
        calls = sorted(
            (c for c in charges if c.cause.cause in cause_words.CALLS), key=lambda c: -c.stalls
        )
        sites: dict[object, Site] = {}
        for charge in calls[:MAX_PLACES]:
            found = self._symbols[machine].culprit_site(charge.cause)
            if found is None:
                continue
            ip, location = found
            place = (location.file, location.line) if location.line else location
            earlier = sites[place].count if place in sites else 0
            sites[place] = site_at(ip, location, earlier + charge.stalls)
        return tuple(sorted(sites.values(), key=lambda site: -site.count)[:MAX_SITES])

    def process_fields(self, life: Life, facts: "Facts") -> Fields:
        if life.index not in self._matched:
            return {}
        episodes = facts.episodes(life)
        charges = self.charges(self._matched[life.index][1], episodes.ends - episodes.starts)
        groups = by_culprit([*charges, *self.dropped_charges(life)])
        totals = [self._total(life, group) for group in groups[:MAX_CULPRITS]]
        rest: dict[str, list[Charge]] = {}
        for group in groups[MAX_CULPRITS:]:
            rest.setdefault(group[0].cause.cause, []).extend(group)
        totals += (_sum(cause, None, None, group) for cause, group in rest.items())
        return {"causes": tuple(sorted(totals, key=lambda total: -total.stalled_ns))}

    def notes(self, facts: "Facts") -> Iterator[Finding]:
        if self._is_full:
            yield wording.limit_note("There were too many causes to keep, so some are left out")
        for symbols in self._symbols.values():
            for text in symbols.notes:
                yield wording.note(
                    "symbols", wording.sentence(text), "A culprit's line is missing."
                )

    def _total(self, life: Life, group: list[Charge]) -> CauseTotal:
        cause = group[0].cause
        name = cause.culprit_name or (life.name if cause.culprit_pid == life.pid else None)
        total = _sum(cause.cause, cause.culprit_pid, name, group)
        return attrs.evolve(total, sites=self.sites(life.machine, group))

    def _charges(self, counts: Counter[int], times: Counter[int]) -> list[Charge]:
        return [
            Charge(self.causes[number], counts[number], ns) for number, ns in times.most_common()
        ]

    def _victims(self) -> set[int]:
        victims = {key for key in self._timelines if isinstance(key, int)}
        if len(victims) < len(self._timelines):
            lives = self.state.processes.lives
            stalled = self.state.stalls.totals
            victims.update(index for index in stalled if lives[index].machine in self._timelines)
        return victims

    def _match(self, life: Life, starts: Ints, ends: Ints) -> Ints:
        """Return the number of each stall's cause."""
        numbers = np.full(len(starts), NO_CAUSE, np.int64)
        for key in life.machine, life.index:  # one that names the victim has the last word
            timeline = self._timelines.get(key)
            if timeline is not None:
                rows = timeline.match(starts, ends, *self._unmeasured[life.index])
                found = rows != NO_CAUSE
                numbers[found] = np.array(timeline.numbers, np.int64)[rows[found]]
        return numbers

    def _charge_dropped(self) -> None:
        """Add up the stalls that are no longer kept one by one, and forget their causes."""
        kept = self.state.stalls.all_episodes()
        self._unmeasured = Index(self.state.stalls.unmeasured()[:2])
        dropped = Index.sorting(joined(self._to_charge, 3))
        self._to_charge = []
        for life_index in dropped:
            starts, ends = dropped[life_index]
            others = Episodes(*kept[life_index])
            life = self.state.processes.lives[life_index]
            # Those that are kept count too, since each may have used up a cause.
            both = np.concatenate([starts, others.starts]), np.concatenate([ends, others.ends])
            numbers = self._match(life, *both)[: len(starts)]
            sums = self._dropped.setdefault(life_index, (Counter(), Counter()))
            _add_up(*sums, numbers, ends - starts)
            if life_index in self._timelines:
                self._length -= self._timelines[life_index].forget(ends, others.ends)

    def _note_dropped(self, rows: Rows) -> None:
        self._to_charge.append(rows[:3])

    def _add_causes(self, chunk: Chunk) -> None:
        table = chunk.table
        if self._length + table.length > MAX_RECORDS:
            self._is_full = True
            return
        self._length += table.length
        keys = zip(*map(table.values, _DISTINGUISHING), strict=True)
        times = ints(table, "time_ns", -1).tolist()
        for key, time_ns, owner in zip(keys, times, chunk.owners.tolist(), strict=True):
            if time_ns < 0:
                continue
            victim = chunk.machine if owner == NO_OWNER else owner
            if victim not in self._timelines:
                self._timelines[victim] = _Timeline()
            self._timelines[victim].times.append(time_ns)
            self._timelines[victim].numbers.append(self._number(key, time_ns))

    def _number(self, key: tuple[object, ...], time_ns: int) -> int:
        number = self._numbers.get(key)
        if number is not None:
            return number
        fields: dict[str, object] = dict(zip(_DISTINGUISHING, key, strict=True))
        if len(self.causes) >= MAX_DISTINCT:
            self._is_full = True
            has_room = len(self.causes) < 2 * MAX_DISTINCT
            kept = ("cause", "culprit_pid", "culprit_name") if has_room else ("cause",)
            fields = {name: fields[name] for name in kept}
            key = tuple(fields.values())
        if key not in self._numbers:
            self._numbers[key] = len(self.causes)
            self.causes.append(StallCause(time_ns=time_ns, pid=None, **fields))  # type: ignore[arg-type]
        return self._numbers[key]

    def _add_invalidations(self, chunk: Chunk) -> None:
        if self._invalidation_count >= MAX_INVALIDATIONS:
            self._is_full = True
            return
        self._invalidation_count += chunk.table.length
        for owner, record in zip(chunk.owners.tolist(), chunk.table.records(), strict=True):
            self._invalidations.setdefault(owner, []).append(record)


def by_culprit(charges: list[Charge]) -> list[list[Charge]]:
    """Group charges by cause and culprit. The costliest group and member come first."""
    groups: dict[object, list[Charge]] = {}
    for charge in sorted(charges, key=lambda charge: -charge.stalled_ns):
        cause = charge.cause
        groups.setdefault((cause.cause, cause.culprit_pid or cause.culprit_name), []).append(charge)
    return sorted(groups.values(), key=lambda group: -sum(each.stalled_ns for each in group))


def _sum(cause: str, pid: int | None, name: str | None, charges: list[Charge]) -> CauseTotal:
    return CauseTotal(
        cause=cause,
        culprit_pid=pid,
        culprit_name=name,
        stalls=sum(charge.stalls for charge in charges),
        stalled_ns=sum(charge.stalled_ns for charge in charges),
    )


def _add_up(counts: Counter[int], times: Counter[int], numbers: Ints, lengths: Ints) -> None:
    for number, length_ns in zip(numbers.tolist(), lengths.tolist(), strict=True):
        if number != NO_CAUSE:
            counts[number] += 1
            times[number] += length_ns
