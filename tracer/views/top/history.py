"""Running totals over time, from which come rates and sparklines. Its size is bounded."""

from bisect import bisect_left
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from tracer.text import SECOND_NS

# The latest readings are all kept. Of the whole trace there are at most as many, spread evenly.
KEPT = 96


class Figures(NamedTuple):
    """Totals, or their rise in a second."""

    stalled_ns: float = 0
    faults: float = 0
    bytes_to_gpu: float = 0
    bytes_to_host: float = 0

    @property
    def moved_bytes(self) -> float:
        return self.bytes_to_gpu + self.bytes_to_host

    def per_second(self, time_ns: float) -> "Figures":
        """Return these amounts as rates, if they took `time_ns`."""
        return Figures(*(amount * SECOND_NS / max(time_ns, 1) for amount in self))


class _Reading(NamedTuple):
    time_ns: int
    figures: Figures


_time = attrgetter("time_ns")


class History:
    """The readings of one row's totals, which are 0 at `start_ns`."""

    def __init__(self, start_ns: int) -> None:
        self.start_ns = self.end_ns = start_ns
        self._recent = [_Reading(start_ns, Figures())]
        self._whole = self._recent.copy()

    def add(self, time_ns: int, figures: Figures) -> None:
        """Take a reading. It replaces any that are later."""
        self.end_ns = max(time_ns, self.start_ns + 1)
        for readings in self._recent, self._whole:
            _append(readings, _Reading(self.end_ns, figures))
        del self._recent[:-KEPT]
        while len(self._whole) > KEPT:
            del self._whole[_most_crowded(self._whole)]

    def rates(self, start_ns: int, end_ns: int, steps: int = 1) -> list[Figures]:
        """Return each figure's rise a second, in equal steps of time."""
        readings = self._recent
        if start_ns < readings[0].time_ns:
            older = [reading for reading in self._whole if reading.time_ns < readings[0].time_ns]
            readings = older + readings
        step_ns = max(end_ns - start_ns, 1) / steps
        totals = (_interpolate(readings, start_ns + step * step_ns) for step in range(steps + 1))
        rises = (
            Figures(*(max(new - old, 0) for old, new in zip(before, after, strict=True)))
            for before, after in pairwise(totals)
        )
        return [rise.per_second(step_ns) for rise in rises]


def _most_crowded(readings: list[_Reading]) -> int:
    """Return the index of the reading whose neighbours are closest together."""
    times = list(map(_time, readings))
    gaps = [after - before for before, after in zip(times, times[2:], strict=False)]
    return gaps.index(min(gaps)) + 1


def _append(readings: list[_Reading], new: _Reading) -> None:
    while len(readings) > 1 and readings[-1].time_ns >= new.time_ns:
        readings.pop()
    # Of a time in which nothing happened, the two ends are enough.
    if len(readings) > 1 and readings[-2].figures == readings[-1].figures == new.figures:
        readings.pop()
    readings.append(new)
    _backdate(readings)


def _backdate(readings: list[_Reading]) -> None:
    """Spread a rise in the time stalled that is longer than the time since the last reading.

    The driver's counter takes in a stall only when it ends, so it must have begun that long ago.
    """
    previous, last = readings[-2:]
    stalled_ns = last.figures.stalled_ns
    began_ns = round(last.time_ns - (stalled_ns - previous.figures.stalled_ns))
    if began_ns >= previous.time_ns:
        return
    first = bisect_left(readings, began_ns, key=_time)
    if first > 0 and readings[first].time_ns != began_ns:
        readings.insert(first, _Reading(began_ns, _interpolate(readings, began_ns)))
    for index, (time_ns, figures) in enumerate(readings[first:], first):
        by_then_ns = max(figures.stalled_ns, stalled_ns - (last.time_ns - time_ns))
        readings[index] = _Reading(time_ns, figures._replace(stalled_ns=by_then_ns))


def _interpolate(readings: list[_Reading], time_ns: float) -> Figures:
    index = bisect_left(readings, time_ns, key=_time)
    if index == 0:
        return readings[0].figures
    if index == len(readings):
        return readings[-1].figures
    before, after = readings[index - 1], readings[index]
    part = (time_ns - before.time_ns) / (after.time_ns - before.time_ns)
    pairs = zip(before.figures, after.figures, strict=True)
    return Figures(*(old + (new - old) * part for old, new in pairs))
