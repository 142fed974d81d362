"""Batches of many hosts, held for a moment to be given out in the order of the wall clock.

Each batch waits in a heap for at most HOLD_SECONDS. When its wait is over, it leaves together with
every batch that has an earlier time. So a host whose clock is wrong delays nobody.
"""

import heapq
from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.schema import CODES, NO_TIME

HOLD_SECONDS = 0.5  # a publisher gathers for 0.2
MAX_RECORDS = 100_000
MAX_BATCHES = 2048
# A batch of up to so many is ordered record by record, and a larger one by its first.
FEW = 32


class _Key(NamedTuple):
    """A batch's place in the order. `number` keeps those of one time as they came."""

    unix_ns: int
    number: int


class _Arrival(NamedTuple):
    due: float
    key: _Key


def _first_unix_ns(batch: Batch) -> int:
    """Return a batch's wall-clock time, or 0 if it has none."""
    if batch:
        first = next(t for kind, t in batch.tables.items() if CODES[kind] == batch.order[0])
        time_ns = first.numbers("time_ns")[0]
    elif batch.end:
        time_ns = batch.end.time_ns
    else:
        time_ns = None
    if time_ns == NO_TIME:
        return 0
    return batch.header.unix_ns(time_ns) or 0


class WallOrder:
    """Sorts what arrives within a moment. One trace's records always keep their order."""

    def __init__(self) -> None:
        self._held: list[tuple[_Key, Batch]] = []
        self._arrivals: deque[_Arrival] = deque()
        self._latest_ns: dict[Header, int] = {}
        self._numbers = count()
        self._records = 0

    @property
    def due(self) -> float:
        """When `take` will next have something."""
        return self._arrivals[0].due if self._held else float("inf")

    def put(self, batch: Batch, now: float, *, finely: bool = True) -> None:
        """Hold a batch. With `finely`, the records of a small one are sorted one by one."""
        pieces = batch.pieces(1) if finely and len(batch) <= FEW else [batch]
        for piece in pieces:
            # Never earlier than its trace's previous batch, which it must not overtake.
            unix_ns = max(_first_unix_ns(piece), self._latest_ns.pop(piece.header, 0))
            if not piece.end:
                self._latest_ns[piece.header] = unix_ns
            key = _Key(unix_ns, next(self._numbers))
            heapq.heappush(self._held, (key, piece))
            self._arrivals.append(_Arrival(now + HOLD_SECONDS, key))
            self._records += len(piece)

    def take(self, now: float) -> Iterator[Batch]:
        """Yield what has been held long enough or has no room, and all that comes before it."""
        while self._arrivals and (self._arrivals[0].due <= now or self._is_full()):
            while self._held and self._held[0][0] <= self._arrivals[0].key:
                _, batch = heapq.heappop(self._held)
                self._records -= len(batch)
                yield batch
            self._arrivals.popleft()

    def _is_full(self) -> bool:
        return self._records > MAX_RECORDS or len(self._arrivals) > MAX_BATCHES
