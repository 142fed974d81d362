"""Running totals over time, from which come rates and sparklines. Its size is bounded."""

from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

# The latest readings are all kept. Of the whole trace there are at most as many, spread evenly.
KEPT = 96


class Figures(NamedTuple):
    stalled_ns: float = 0
    faults: float = 0
    bytes_to_gpu: float = 0
    bytes_to_host: float = 0


class _Point(NamedTuple):
    time_ns: int
    figures: Figures


def _put(points: list[_Point], new: _Point) -> None:
    while len(points) > 1 and points[-1].time_ns >= new.time_ns:
        points.pop()
    if len(points) > 1 and points[-1].figures == points[-2].figures == new.figures:
        points.pop()
    points.append(new)
    if len(points) > 1:
        _backdate(points)


def _backdate(points: list[_Point]) -> None:
    """The driver's counter takes in a stall only when it ends. It must have begun that long ago."""
    *earlier, last = points
    stalled_ns = last.figures.stalled_ns
    start_ns = round(last.time_ns - (stalled_ns - earlier[-1].figures.stalled_ns))
    if start_ns >= earlier[-1].time_ns:
        return
    index = bisect_left(earlier, start_ns, key=lambda point: point.time_ns)
    if index and points[index].time_ns != start_ns:
        points.insert(index, _Point(start_ns, _at(points, start_ns)))
    for later, (time_ns, figures) in enumerate(points[index:], index):
        least = max(figures.stalled_ns, stalled_ns - (last.time_ns - time_ns))
        points[later] = _Point(time_ns, figures._replace(stalled_ns=least))


def _at(points: list[_Point], time_ns: float) -> Figures:
    index = bisect_left(points, time_ns, key=lambda point: point.time_ns)
    if index in (0, len(points)):
        return points[min(index, len(points) - 1)].figures
    before, after = points[index - 1 : index + 1]
    part = (time_ns - before.time_ns) / (after.time_ns - before.time_ns)
    pairs = zip(before.figures, after.figures, strict=True)
    return Figures(*(old + (new - old) * part for old, new in pairs))


class History:
    def __init__(self, start_ns: int) -> None:
        self.start_ns = self.end_ns = start_ns
        self._recent = [_Point(start_ns, Figures())]
        self._whole = self._recent.copy()

    def add(self, time_ns: int, figures: Figures) -> None:
        self.end_ns = max(time_ns, self.start_ns + 1)
        for points in self._recent, self._whole:
            _put(points, _Point(self.end_ns, figures))
        del self._recent[:-KEPT]
        while len(whole := self._whole) > KEPT:
            crowded = min(range(1, KEPT), key=lambda i: whole[i + 1].time_ns - whole[i - 1].time_ns)
            del whole[crowded]

    def rates(self, start_ns: int, end_ns: int, steps: int = 1) -> list[Figures]:
        """Each figure's rise a second, in equal steps of time."""
        points = self._recent if start_ns >= self._recent[0].time_ns else self._merged()
        step_ns = max(end_ns - start_ns, 1) / steps
        readings = (_at(points, start_ns + step * step_ns) for step in range(steps + 1))
        return [
            Figures(*(max(new - old, 0) * 1e9 / step_ns for old, new in zip(*pair, strict=True)))
            for pair in pairwise(readings)
        ]

    def _merged(self) -> list[_Point]:
        first_ns = self._recent[0].time_ns
        return [point for point in self._whole if point.time_ns < first_ns] + self._recent
