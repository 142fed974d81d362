"""The one account of what had to be given up, kept until it can be sent on as `Lost` records.

For whoever reads on, records received + records counted as lost = records sent. So counts are
only ever added to counts, and "possibly some" stays apart from them.
"""

from typing import NamedTuple

import attrs

from tracer.records.batch import Batch
from tracer.records.header import End, Header
from tracer.records.stream import Lost

MAX_TRACES = 16384
MAX_LOSSES = 256  # different ones, of one trace
MAX_COUNT = 2**62


class _Sort(NamedTuple):
    """What two losses must share to be merged."""

    where: str
    gpu_id: int | None
    is_counted: bool

    @classmethod
    def of(cls, lost: Lost) -> "_Sort":
        return cls(lost.where, lost.gpu_id, lost.count is not None)


def merge(earlier: Lost, later: Lost) -> Lost:
    """Return one record that stands for both, at the time and place of the earlier.

    It has a count only if both have one.
    """
    count = None
    if earlier.count is not None and later.count is not None:
        count = min(earlier.count + later.count, MAX_COUNT)
    kinds = None
    if earlier.kinds and later.kinds:
        kinds = tuple(sorted({*earlier.kinds, *later.kinds}))
    gpu_id = earlier.gpu_id if earlier.gpu_id == later.gpu_id else None
    return attrs.evolve(earlier, count=count, kinds=kinds, gpu_id=gpu_id)


class Ledger:
    """What was given up at one place, such as "sink" or "file". It is true while it holds any.

    `given_up` counts every record that was ever added, apart from `Lost` records. Those are kept,
    merged with their like, and so is the end of a trace.
    """

    def __init__(self, where: str) -> None:
        self.given_up = 0
        self._where = where
        self._losses: dict[Header, dict[_Sort, Lost]] = {}
        self._ends: dict[Header, End] = {}

    def __bool__(self) -> bool:
        return bool(self._losses)

    def add(self, batch: Batch) -> None:
        """Account for a batch that will not be delivered."""
        for lost in batch.records(Lost):
            self.note(batch.header, lost)
        others = batch.without([Lost])
        if others:
            self.given_up += len(others)
            first = next(iter(next(others.pieces(1))))
            kinds = tuple(sorted(kind.kind for kind in others.tables))
            lost = Lost(time_ns=first.time_ns, where=self._where, count=len(others), kinds=kinds)
            self.note(batch.header, lost)
        if batch.end and self._has_room_for(batch.header):
            self._losses.setdefault(batch.header, {})
            self._ends[batch.header] = batch.end

    def note(self, header: Header, lost: Lost) -> None:
        """Keep a `Lost` record of a trace, merged with any like it."""
        if not self._has_room_for(header):
            # Under another trace's name, the loss is at least still counted.
            header = next(reversed(self._losses))
        losses = self._losses.setdefault(header, {})
        if _Sort.of(lost) not in losses and len(losses) >= MAX_LOSSES:
            lost = attrs.evolve(lost, where=self._where, gpu_id=None)
        sort = _Sort.of(lost)
        losses[sort] = merge(losses[sort], lost) if sort in losses else lost

    def take(self) -> list[Batch]:
        """Return a batch for each trace that stands in for all that was added, and start again."""
        traces, self._losses = self._losses, {}
        return [
            Batch(losses.values(), header=header, end=self._ends.pop(header, None))
            for header, losses in traces.items()
        ]

    def _has_room_for(self, header: Header) -> bool:
        return header in self._losses or len(self._losses) < MAX_TRACES
