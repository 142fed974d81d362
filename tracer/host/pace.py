"""How often to look at something: soon while things happen, seldom while nothing does."""

import math


class Pace:
    """The gap doubles from `least` to `most` seconds after each look that found nothing new."""

    __slots__ = ("_last", "_least", "_most", "gap")

    def __init__(self, least: float, most: float) -> None:
        self._least = min(least, most)
        self._most = most
        self._last = -math.inf
        self.gap = self._least

    @property
    def due(self) -> float:
        """When the next look is due, on the clock that `looked` is given."""
        return self._last + self.gap

    @property
    def is_idle(self) -> bool:
        """Whether the gap has grown to its most."""
        return self.gap >= self._most

    def looked(self, now: float, *, found: bool = False) -> None:
        """Note a look, and whether it found anything new."""
        self._last = now
        self.gap = self._least if found else min(2 * self.gap, self._most)

    def hurry(self, gap: float = 0.0) -> None:
        """Cut the gap to `gap`, or to the least."""
        self.gap = min(self.gap, max(gap, self._least))

    def relax(self) -> None:
        """Set the gap to its most."""
        self.gap = self._most


class Budget:
    """Keeps work to a `share` of one core.

    It starts with `burst` seconds of CPU time in hand, so that a short job is seen in full, and
    saves up to as much again while idle.
    """

    __slots__ = ("_burst", "_share", "due")

    def __init__(self, share: float, burst: float) -> None:
        self._share = share
        self._burst = burst
        self.due = -math.inf  # when there is something to spend again

    def spend(self, now: float, cpu_seconds: float) -> None:
        """Note work that was done, and put `due` off by the time that it takes to earn that."""
        with_full_savings = now - self._burst / self._share
        self.due = max(self.due, with_full_savings) + cpu_seconds / self._share
