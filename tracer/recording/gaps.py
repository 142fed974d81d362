"""The account of what a sink had to give up, kept until it can be written as `Lost` records."""

from collections.abc import Iterator

import attrs

from tracer.records import Lost, ResetEnd, ResetStart, VmFault
from tracer.records.batch import Batch
from tracer.records.header import End, Header

MAX_TRACES = 16384
MAX_LOSSES = 256  # of one trace

# The last to be given up, and the first to be written: the machine may not survive them.
URGENT = (ResetStart, ResetEnd, VmFault)

_Losses = dict[tuple[str, int | None, bool], Lost]


def in_pieces(batch: Batch, size_bytes: int) -> Iterator[Batch]:
    """Parts of about this size at most, each to be kept or given up whole."""
    parts = -(-batch.size_bytes() // size_bytes) or 1
    return batch.pieces(-(-len(batch) // parts) or 1)


class Gaps:
    """`given_up` counts every record that was ever added.

    A trace's end is kept, and so is a `Lost` record: it is merged with its like, so that the sum
    of the counts stays true and "possibly some" stays uncounted.
    """

    def __init__(self, where: str) -> None:
        self.given_up = 0
        self._where = where
        self._losses: dict[Header, _Losses] = {}
        self._ends: dict[Header, End] = {}

    def __bool__(self) -> bool:
        return bool(self._losses)

    def add(self, batch: Batch) -> None:
        rest = batch.without([Lost])
        self.given_up += len(rest)
        if batch.header not in self._losses and len(self._losses) >= MAX_TRACES:
            return
        losses = self._losses.setdefault(batch.header, {})
        for lost in batch.records(Lost):
            self._merge(losses, lost)
        if rest:
            time_ns = next(iter(next(rest.pieces(1)))).time_ns
            kinds = tuple(sorted(kind.kind for kind in rest.tables))
            lost = Lost(time_ns=time_ns, where=self._where, count=len(rest), kinds=kinds)
            self._merge(losses, lost)
        if batch.end:
            self._ends[batch.header] = batch.end

    def take(self) -> list[Batch]:
        """A batch for each trace, to stand in for all that was added."""
        traces, self._losses = self._losses, {}
        return [
            Batch(losses.values(), header=header, end=self._ends.pop(header, None))
            for header, losses in traces.items()
        ]

    def _merge(self, losses: _Losses, lost: Lost) -> None:
        key = lost.where, lost.gpu_id, lost.count is None
        if key not in losses and len(losses) >= MAX_LOSSES:
            lost = attrs.evolve(lost, where=self._where, gpu_id=None)
            key = self._where, None, lost.count is None
        if old := losses.get(key):
            count = None if lost.count is None else min(lost.count + (old.count or 0), 2**62)
            kinds = tuple(sorted({*old.kinds, *lost.kinds})) if old.kinds and lost.kinds else None
            lost = attrs.evolve(old, count=count, kinds=kinds)
        losses[key] = lost
