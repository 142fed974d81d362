"""The job's steps, requests and ranges: how long each usually takes, and which were stopped.

A process's marks of one name are a series. Stalls are only known for certain at the end, so the
marks themselves are kept until then. Past a limit each series keeps its longest ones, among which
are those that a stall mattered to, and an even sample of all its durations for the median.
"""

import collections
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tracer import records
from tracer.analysis import wording
from tracer.analysis.processes import Life
from tracer.analysis.report.results import Finding, MarkReport
from tracer.analysis.totals.fold import Chunk, Fields, Fold, Handlers
from tracer.analysis.totals.tables import HUGE, covered
from tracer.analysis.totals.traces import HeldTrace, sane

if TYPE_CHECKING:
    from tracer.analysis.findings.facts import Facts
    from tracer.analysis.totals.state import State

MAX_MARKS = 100_000
MAX_SERIES = 20_000
REPORTED_MARKS = 20
_MAX_SAMPLE = 128
_FEWEST_FOR_A_MEDIAN = 3
_LEAST_TRACED_SHARE = 0.9  # of a mark, for us to say that nothing else stopped it
# ROCTX has no values, so people write the step's number into the name.
_NUMBER_AT_THE_END = re.compile(r"[ #:=_][0-9]{1,20}$")


def series_name(name: str) -> str:
    """Return the name that "step 1", "step 2" and so on have in common."""
    return _NUMBER_AT_THE_END.sub("", name)


class TimedMark(NamedTuple):
    """A mark as the report gives it, and what else the rules ask about it.

    `elapsed_ns` is its duration or, if it never ended, how long it had lasted when the trace did.
    Unless it `was_traced`, much of it lies outside the time that we hold.
    """

    report: MarkReport
    elapsed_ns: int
    has_ended: bool
    is_first: bool
    was_traced: bool

    @property
    def excess_ns(self) -> int:
        """How much longer than usual it took, or 0 if nothing is usual."""
        if self.report.usual_ns is None:
            return 0
        return max(self.elapsed_ns - self.report.usual_ns, 0)


class _Kept(NamedTuple):
    mark: records.Mark
    trace: HeldTrace

    @property
    def start_ns(self) -> int:
        return sane(self.mark.time_ns or 0)

    @property
    def elapsed_ns(self) -> int:
        if self.mark.duration_ns is None:
            return max(self.trace.end_ns - self.start_ns, 0)
        return sane(self.mark.duration_ns)

    def elapsed_in(self, life: Life) -> int:
        """Return `elapsed_ns`, which for a range that never ended stops at its process's exit."""
        if self.mark.duration_ns is None and life.exit_ns is not None:
            return min(self.elapsed_ns, max(life.exit_ns - self.start_ns, 0))
        return self.elapsed_ns


class _Series:
    """One process's marks of one name."""

    def __init__(self) -> None:
        self.kept: list[_Kept] = []
        self.first_ns = HUGE
        self.was_thinned = False
        self._sample: list[int] = []
        self._completed = 0
        self._stride = 1

    def add(self, kept: _Kept) -> None:
        self.kept.append(kept)
        self.first_ns = min(self.first_ns, kept.start_ns)
        if kept.mark.outcome != "complete":
            return
        if self._completed % self._stride == 0:
            self._sample.append(kept.elapsed_ns)
            if len(self._sample) == 2 * _MAX_SAMPLE:
                self._sample = self._sample[::2]
                self._stride *= 2
        self._completed += 1

    def keep_longer_half(self) -> None:
        self.kept.sort(key=lambda kept: kept.elapsed_ns, reverse=True)
        del self.kept[max(len(self.kept) // 2, 1) :]
        self.was_thinned = True

    def usual_by_name(self) -> dict[str, int | None]:
        """Return the median duration for each full name.

        "step 1" and "step 2" come once each, and share the series' median. "layer 1" and
        "layer 2" come again and again, and each has its own.
        """
        durations = collections.defaultdict(list)
        for kept in self.kept:
            if kept.mark.outcome == "complete":
                durations[kept.mark.name].append(kept.elapsed_ns)
        names = {kept.mark.name for kept in self.kept}
        shared_ns = _median(self._sample)
        if self.was_thinned and len(names) == 1:
            return dict.fromkeys(names, shared_ns)
        return {name: _median(durations[name]) or shared_ns for name in names}


def _median(durations: list[int]) -> int | None:
    if len(durations) < _FEWEST_FOR_A_MEDIAN:
        return None
    return statistics.median_low(durations)


class Marks(Fold):
    """Fills `ProcessReport.marks`, and gives the rules every mark that was kept."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        self._series: dict[int, dict[str, _Series]] = {}  # by process, and then by name
        self._series_count = 0
        self._kept = 0
        self._some_were_dropped = False

    def handlers(self) -> Handlers:
        return {records.Mark: self._add}

    def _add(self, chunk: Chunk) -> None:
        for owner, mark in zip(chunk.owners.tolist(), chunk.table.records(), strict=True):
            # An instant has no length to compare, and nor has a mark whose end was lost.
            if mark.time_ns is None or mark.duration_ns == 0 or mark.outcome == "orphaned":
                continue
            series = self._find_series(owner, series_name(mark.name))
            if series is None:
                self._some_were_dropped = True
                continue
            series.add(_Kept(mark, chunk.trace))
            self._kept += 1
            if self._kept > MAX_MARKS:
                self._thin()

    def _find_series(self, owner: int, name: str) -> _Series | None:
        series = self._series.get(owner, {}).get(name)
        if series is None and self._series_count < MAX_SERIES:
            series = self._series.setdefault(owner, {})[name] = _Series()
            self._series_count += 1
        return series

    def _thin(self) -> None:
        """Halve the series that have more than their share, so that rare marks all stay."""
        fair_share = MAX_MARKS // 2 // self._series_count
        self._kept = 0
        for by_name in self._series.values():
            for series in by_name.values():
                if len(series.kept) > fair_share:
                    series.keep_longer_half()
                self._kept += len(series.kept)
        self._some_were_dropped = True

    def listed(self) -> Iterable[int]:
        return self._series

    def timed(self, life: Life, facts: "Facts") -> Iterator[TimedMark]:
        """Yield a process's marks, each with the time for which the process was stopped in it."""
        if life.index not in self._series:
            return
        stalls = facts.all_episodes(life)
        sees_stalls = facts.sees(life, records.Stall)
        held = facts.held[life.machine]
        for series in self._series[life.index].values():
            usual = series.usual_by_name()
            starts = np.array([kept.start_ns for kept in series.kept], np.int64)
            lengths = np.array([kept.elapsed_in(life) for kept in series.kept], np.int64)
            stalled = covered(stalls.starts, stalls.ends, starts + lengths)
            stalled -= covered(stalls.starts, stalls.ends, starts)
            rows = zip(series.kept, lengths.tolist(), stalled.tolist(), strict=True)
            for kept, elapsed_ns, stalled_ns in rows:
                mark = kept.mark
                traced_ns = held.between(kept.start_ns, kept.start_ns + elapsed_ns)
                was_traced = traced_ns >= _LEAST_TRACED_SHARE * elapsed_ns
                is_known = sees_stalls and (was_traced or stalled_ns > 0)
                report = MarkReport(
                    name=mark.name,
                    values=mark.values,
                    time_ns=kept.start_ns,
                    duration_ns=None if mark.duration_ns is None else kept.elapsed_ns,
                    stalled_ns=stalled_ns if is_known else None,
                    usual_ns=usual[mark.name],
                )
                yield TimedMark(
                    report,
                    elapsed_ns=elapsed_ns,
                    has_ended=mark.outcome == "complete",
                    is_first=kept.start_ns == series.first_ns,
                    was_traced=was_traced,
                )

    def process_fields(self, life: Life, facts: "Facts") -> Fields:
        def badness(mark: TimedMark) -> tuple[int, int, int]:
            return mark.report.stalled_ns or 0, mark.excess_ns, mark.elapsed_ns

        worst = sorted(self.timed(life, facts), key=badness, reverse=True)[:REPORTED_MARKS]
        return {"marks": tuple(mark.report for mark in worst)}

    def notes(self, facts: "Facts") -> Iterator[Finding]:
        if self._some_were_dropped:
            yield wording.note(
                "marks-thinned",
                "There were too many steps and ranges to check every one",
                f"A report keeps the longest {MAX_MARKS:,}, under at most {MAX_SERIES:,} names.",
                "Narrow the report with --pid, --since or --until to check the rest.",
            )
