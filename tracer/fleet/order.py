"""Batches of many hosts, held for a moment to be given out in the order of the wall clock."""

import heapq
from collections import deque
from collections.abc import Iterator
from itertools import count

from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.schema import DTYPES, KINDS

HOLD_SECONDS = 0.5  # a publisher gathers for 0.2
MAX_RECORDS = 100_000
MAX_BATCHES = 2048
# A batch of up to so many is ordered record by record, and a larger one by its first.
FEW = 32

_NO_TIME = DTYPES["i8"][2]


def _first_unix_ns(batch: Batch) -> int:
    if not batch:
        return batch.header.unix_ns(batch.end.time_ns if batch.end else None) or 0
    time_ns = batch.tables[KINDS[batch.order[0]]].numbers("time_ns")[0]
    return batch.header.unix_ns(None if time_ns == _NO_TIME else time_ns) or 0


class WallOrder:
    """One trace's records always keep their order. A wrong clock delays nobody."""

    def __init__(self) -> None:
        self._held: list[tuple[int, int, Batch]] = []
        self._arrivals: deque[tuple[float, int, int]] = deque()  # when due, and its key
        self._latest: dict[Header, int] = {}
        self._numbers = count()
        self._records = 0

    @property
    def due(self) -> float:
        """When `take` will next have something."""
        return self._arrivals[0][0] if self._held else float("inf")

    def put(self, batch: Batch, now: float, *, finely: bool = True) -> None:
        for piece in batch.pieces(1) if finely and len(batch) <= FEW else [batch]:
            unix_ns = max(_first_unix_ns(piece), self._latest.pop(piece.header, 0))
            if not piece.end:
                self._latest[piece.header] = unix_ns
            number = next(self._numbers)
            heapq.heappush(self._held, (unix_ns, number, piece))
            self._arrivals.append((now + HOLD_SECONDS, unix_ns, number))
            self._records += len(piece)

    def take(self, now: float) -> Iterator[Batch]:
        """What has been held long enough or has no room, and all that comes before it."""
        while self._arrivals and (
            self._arrivals[0][0] <= now
            or self._records > MAX_RECORDS
            or len(self._arrivals) > MAX_BATCHES
        ):
            while self._held and self._held[0][:2] <= self._arrivals[0][1:]:
                batch = heapq.heappop(self._held)[2]
                self._records -= len(batch)
                yield batch
            self._arrivals.popleft()
