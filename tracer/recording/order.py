"""Several streams of batches as one, in the order of the wall clock.

Each stream keeps its own order. A record counts as late as the latest one before it, so a span
stays behind the event that ends it. A trace with no wall clock comes first.

The merge goes in rounds. Each stream has one batch at hand, and the horizon is the earliest time at
which one of those runs out. Everything up to the horizon can be given out, since nothing that is
still unread can come before it. A stream is opened only when the horizon reaches its start, so a
folder of many short recordings needs few open files.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tracer.records import arrays
from tracer.records.batch import Batch

_MAX_NS = 2**62 - 1  # so that a time and a clock's offset add up within 64 bits


class Stream(NamedTuple):
    """Batches that are not read until they are asked for, and a time at or before the first."""

    start_unix_ns: int
    batches: Iterator[Batch]


class _Cursor:
    """What is left of one stream's batch at hand, with a rising time for each record."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches = batches
        self._clock_ns = 0
        self.batch = Batch()
        self.times = np.zeros(0, np.int64)

    def advance(self) -> bool:
        """Take the next batch if this one is used up. Returns False at the stream's end."""
        if not len(self.times):
            batch = next(self._batches, None)
            if batch is None:
                return False
            self.batch = batch
            self.times = np.maximum.accumulate(_unix_times(batch).clip(self._clock_ns))
            self._clock_ns = int(self.times[-1])
        return True

    def take(self, places: list[int]) -> Iterator[Batch]:
        """Return the parts of the batch that end at these positions, and keep the rest."""
        if places[-1] == len(self.times):
            parts = list(self.batch.split(places[:-1]))
        else:
            *parts, self.batch = self.batch.split(places)
        self.times = self.times[places[-1] :]
        return iter(parts)


def _unix_times(batch: Batch) -> arrays.Array:
    """Return each record's wall-clock time. An empty batch has one, for its header or its end."""
    header = batch.header
    offset_ns = header.unix_ns(0)
    times = np.zeros(len(batch) or 1, np.int64)
    if offset_ns is None:
        return times
    for kind, table in batch.tables.items():
        times[arrays.places(batch, kind)] = arrays.raw(table, "time_ns")
    if not batch:
        times[0] = (batch.end.time_ns if batch.end else header.start_ns) or 0
    moved: arrays.Array = times.clip(0, _MAX_NS) + min(max(offset_ns, -_MAX_NS), _MAX_NS)
    return moved


def in_time_order(streams: Iterable[Stream]) -> Iterator[Batch]:
    """Merge the streams, splitting their batches where another's records come between."""
    unopened = sorted(streams, key=lambda stream: stream.start_unix_ns)[::-1]
    cursors: list[_Cursor] = []
    while True:
        cursors = [cursor for cursor in cursors if cursor.advance()]
        horizon_ns = min((int(cursor.times[-1]) for cursor in cursors), default=None)
        if unopened and (horizon_ns is None or unopened[-1].start_unix_ns <= horizon_ns):
            cursors.append(_Cursor(unopened.pop().batches))
        elif horizon_ns is None:
            return
        else:
            yield from _up_to(horizon_ns, cursors)


def _up_to(horizon_ns: int, cursors: list[_Cursor]) -> Iterator[Batch]:
    due = [cursor.times[: np.searchsorted(cursor.times, horizon_ns, "right")] for cursor in cursors]
    sources = np.repeat(np.arange(len(cursors)), list(map(len, due)))
    sources = sources[np.concatenate(due).argsort(kind="stable")]
    # A turn is a run of records from one stream.
    turn_ends = np.append(np.flatnonzero(np.diff(sources)) + 1, len(sources))
    turn_sources, turn_lengths = sources[turn_ends - 1], np.diff(turn_ends, prepend=0)
    parts = {
        number: cursors[number].take(turn_lengths[turn_sources == number].cumsum().tolist())
        for number in set(turn_sources.tolist())
    }
    for number in turn_sources.tolist():
        yield next(parts[number])
