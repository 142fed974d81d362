"""The rules of `tracer.analysis.stall_counting` for a stream, without numpy.

`StallReader` turns a batch's `Stall` records into the spans that count, one for each GPU.
`StallHistory` joins the spans of one process, or of one GPU, and adds them up.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Hashable, Iterable, Iterator
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import attrs

from tracer import records
from tracer.analysis import stall_counting
from tracer.analysis.processes import NO_TIME, Life, Machine, Processes
from tracer.analysis.stall_counting import SAME_STALL_NS, EarlierStalls
from tracer.records.batch import Batch
from tracer.records.header import Header, trace_key

MAX_TRACES = 16384  # that have begun and not ended
MAX_OPEN_SPANS = 65536  # of one trace, which is all that pairing keeps
_LAST_ROWS = 64  # a table is nearly in time order, so its latest record is among these

_start = attrgetter("start_ns")
_end = attrgetter("end_ns")


@attrs.frozen(kw_only=True)
class Span:
    """A time in which queues were stopped. If its end was lost, `end_ns` is its start."""

    header: Header
    start_ns: int
    end_ns: int
    outcome: str
    triggers: frozenset[str]
    retries: int
    gpu_ids: frozenset[int]

    @property
    def duration_ns(self) -> int | None:
        return None if self.outcome == "orphaned" else self.end_ns - self.start_ns


def _joined(spans: list[Span]) -> Span:
    """Return one span for several reports of the same stall."""
    if len(spans) == 1:
        return spans[0]
    first = min(spans, key=_start)
    end_ns = max(map(_end, spans))
    # One trace may have ended during a stall that another saw to its end.
    outcomes = {span.outcome for span in spans if span.outcome != "open" or span.end_ns == end_ns}
    return Span(
        header=first.header,
        start_ns=first.start_ns,
        end_ns=end_ns,
        outcome=next(
            name for name in ("open", "exited", "complete", "orphaned") if name in outcomes
        ),
        triggers=frozenset().union(*(span.triggers for span in spans)),
        retries=max(span.retries for span in spans),
        gpu_ids=frozenset().union(*(span.gpu_ids for span in spans)),
    )


class Union(NamedTuple):
    """What an interval would make of the stalls that it meets."""

    met: slice
    start_ns: int
    more_stalls: int
    more_ns: int


class StallHistory:
    """The stalls of one process or GPU. `stalls` and `stalled_ns` are of those with a length.

    At least the latest `remembered` are kept, so that another report of the same time counts once.
    With None, all are kept until they are taken.
    """

    __slots__ = ("_lost", "_lost_before", "_measured", "_remembered", "stalled_ns", "stalls")

    def __init__(self, remembered: int | None) -> None:
        self.stalls = 0
        self.stalled_ns = 0
        self._remembered = remembered
        self._measured: list[Span] = []  # disjoint and in order
        self._lost: list[Span] = []  # in order
        self._lost_before = 0  # those that are no longer remembered

    def __len__(self) -> int:
        return len(self._measured) + len(self._lost)

    @property
    def unmeasured(self) -> int:
        """How many stalls count although their end was lost."""
        if not self._lost:
            return self._lost_before
        return self._lost_before + len(_clusters(self._lost))

    def union(self, start_ns: int, end_ns: int) -> Union:
        """Return what adding a stall with these times would do. This changes nothing."""
        spans = self._measured
        # Stalls that only touch are apart, but two with the same start are one even with no length.
        first = min(
            bisect_right(spans, start_ns, key=_end), bisect_left(spans, start_ns, key=_start)
        )
        stop = max(
            bisect_left(spans, end_ns, key=_start), bisect_right(spans, start_ns, key=_start)
        )
        met = spans[first:stop]
        if met:
            start_ns, end_ns = min(start_ns, met[0].start_ns), max(end_ns, met[-1].end_ns)
        known_ns = sum(span.end_ns - span.start_ns for span in met)
        return Union(slice(first, stop), start_ns, 1 - len(met), end_ns - start_ns - known_ns)

    def previous_end(self, start_ns: int) -> int | None:
        """Return when the last stall with a length that was over by a time ended."""
        count = bisect_right(self._measured, start_ns, key=_end)
        return self._measured[count - 1].end_ns if count else None

    def add(self, span: Span) -> None:
        """Add one GPU's report of a stall."""
        if span.duration_ns is None:
            self._add_lost(span)
            return
        union = self.union(span.start_ns, span.end_ns)
        self.stalls += union.more_stalls
        self.stalled_ns += union.more_ns
        whole = _joined([span, *self._measured[union.met]])
        self._measured[union.met] = [whole]
        if self._lost:
            first = bisect_left(self._lost, whole.start_ns - SAME_STALL_NS, key=_start)
            del self._lost[first : bisect_right(self._lost, whole.end_ns, key=_start)]
        if self._remembered is not None and len(self._measured) > 2 * self._remembered:
            del self._measured[: self._remembered]

    def take(self, until_ns: int | None = None) -> list[Span]:
        """Return and forget, in order, the stalls that were over by a time, or else all."""
        measured, clusters = len(self._measured), _clusters(self._lost)
        if until_ns is not None:
            measured = bisect_right(self._measured, until_ns, key=_end)
            clusters = [cluster for cluster in clusters if cluster[-1].start_ns <= until_ns]
        taken = self._measured[:measured] + [_joined(cluster) for cluster in clusters]
        del self._measured[:measured]
        del self._lost[: sum(map(len, clusters))]
        self._lost_before += len(clusters)
        return sorted(taken, key=_start)

    def _add_lost(self, span: Span) -> None:
        nearest = bisect_right(self._measured, span.start_ns + SAME_STALL_NS, key=_start) - 1
        if nearest >= 0 and self._measured[nearest].end_ns >= span.start_ns:
            return
        insort(self._lost, span, key=_start)
        if self._remembered is not None and len(self._lost) > 2 * self._remembered:
            oldest = self._lost.pop(0)
            if self._lost[0].start_ns - oldest.start_ns > SAME_STALL_NS:
                self._lost_before += 1


def _clusters(lost: list[Span]) -> list[list[Span]]:
    """Group the stalls with no end that are close enough to be one."""
    clusters = [[span] for span in lost[:1]]
    for previous, span in pairwise(lost):
        if span.start_ns - previous.start_ns > SAME_STALL_NS:
            clusters.append([])
        clusters[-1].append(span)
    return clusters


def latest_time(batch: Batch) -> int | None:
    """Return about the latest time that a batch is known to reach, without reading all of it."""
    times = [max(table.numbers("time_ns")[-_LAST_ROWS:]) for table in batch.tables.values()]
    times += batch.header.start_ns, batch.end and batch.end.time_ns
    return max((time_ns for time_ns in times if time_ns not in (None, NO_TIME)), default=None)


class Counted(NamedTuple):
    """One GPU's report of a stall of a process."""

    life: Life
    gpu_id: int
    span: Span


class StallReader:
    """Finds the stalls that count in paired batches, which `processes` has been given first."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._ends_ns: dict[Hashable, int] = {}  # how far each running trace has got
        self._earlier: dict[Machine, EarlierStalls] = {}
        self._open: dict[Hashable, list[records.Stall]] = {}  # until their trace's end has come

    def read(self, batch: Batch) -> list[Counted]:
        """Return the stalls that ended in a batch, or that its trace's end cut off."""
        key, machine = trace_key(batch.header), self._processes.machine(batch.header)
        end_ns = max(self._ends_ns.pop(key, 0), latest_time(batch) or 0)
        if batch.end is None:
            self._ends_ns[key] = end_ns
        elif batch.end.time_ns is not None:
            end_ns = batch.end.time_ns
        if machine not in self._earlier:
            self._earlier[machine] = EarlierStalls()
        stalls = self._earlier[machine].add(batch)
        for table in self._ends_ns, self._earlier, self._open:
            if len(table) > MAX_TRACES:
                del table[next(iter(table))]  # type: ignore[arg-type]
        if records.Stall in batch.tables:
            stalls += batch.tables[records.Stall].records()
        # Whoever splits a trace's last batch parts the open stalls from its end.
        if batch.end:
            stalls += self._open.pop(key, ())
        elif any(stall.outcome == "open" for stall in stalls):
            self._open.setdefault(key, []).extend(s for s in stalls if s.outcome == "open")
            del self._open[key][MAX_OPEN_SPANS:]
            stalls = [stall for stall in stalls if stall.outcome != "open"]
        return list(self._counted(stalls, batch.header, end_ns))

    def begun_earlier(self) -> Iterator[tuple[Machine, stall_counting.Retrying]]:
        """Yield the stalls that had begun before their trace, and are still going on."""
        for machine, earlier in self._earlier.items():
            for retrying in earlier.going_on.values():
                yield machine, retrying

    def _counted(
        self, stalls: Iterable[records.Stall], header: Header, trace_end_ns: int
    ) -> Iterator[Counted]:
        for stall in stalls:
            life = self._processes.of(header, stall.pid, stall.time_ns)
            ending = stall_counting.ending(stall, life, header, trace_end_ns)
            if ending.is_exit:
                continue
            span = Span(
                header=header,
                start_ns=stall.time_ns,
                end_ns=ending.end_ns,
                outcome=ending.outcome,
                triggers=frozenset(stall.triggers),
                retries=stall.retries,
                gpu_ids=frozenset([stall.gpu_id]),
            )
            yield Counted(life, stall.gpu_id, span)
