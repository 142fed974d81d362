"""How often to look at something: soon while things happen, seldom while nothing does."""

import math


class Pace:
    """The gap doubles from `least` to `most` seconds after each look that found nothing new."""

    __slots__ = ("_last", "_least", "_most", "gap")

    def __init__(self, least: float, most: float) -> None:
        self._least, self._most = min(least, most), most
        self._last = -math.inf
        self.gap = self._least

    @property
    def due(self) -> float:
        return self._last + self.gap

    @property
    def is_idle(self) -> bool:
        return self.gap >= self._most

    def looked(self, now: float, *, found: bool = False) -> None:
        self._last = now
        self.gap = self._least if found else min(2 * self.gap, self._most)

    def hurry(self, gap: float = 0.0) -> None:
        """Cut the gap to `gap`, or to the least."""
        self.gap = min(self.gap, max(gap, self._least))

    def relax(self) -> None:
        self.gap = self._most


class Budget:
    """A `share` of one core, with `burst` seconds in hand, so that a short job is seen in full."""

    __slots__ = ("_burst", "_share", "due")

    def __init__(self, share: float, burst: float) -> None:
        self._share, self._burst = share, burst
        self.due = -math.inf  # when there is something to spend again

    def spend(self, now: float, cpu_seconds: float) -> None:
        self.due = max(self.due, now - self._burst / self._share) + cpu_seconds / self._share
