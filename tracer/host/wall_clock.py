"""Noticing that the wall clock was set. NTP's slewing moves both clocks alike, so is not seen."""

import time

from tracer.clock import now_ns

TOLERANCE_NS = 100_000_000


def _offset() -> tuple[int, int]:
    """Return the least and the most that the wall clock may be ahead of ours.

    With bounds, being descheduled between two readings is not taken for a jump.
    """
    before, wall, after = now_ns(), time.time_ns(), now_ns()
    return wall - after, wall - before


class WallClock:
    """Compares the wall clock with the one that records use."""

    def __init__(self) -> None:
        self._low, self._high = _offset()

    def jump_ns(self) -> int:
        """Return how far it has been set forwards since the last call, or 0."""
        low, high = _offset()
        jumped = low - self._high > TOLERANCE_NS or self._low - high > TOLERANCE_NS
        jump_ns = low - self._low if jumped else 0
        self._low, self._high = low, high
        return jump_ns
