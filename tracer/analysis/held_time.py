"""The time that we hold of one machine. Any other time was not traced, so no share counts it."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

from tracer.analysis.processes import Life


class HeldTime:
    """The union of some traces' stretches. `starts` and `ends` are disjoint and in order."""

    def __init__(self, stretches: Iterable[tuple[int, int]]) -> None:
        self.starts: list[int] = []
        self.ends: list[int] = []
        for start_ns, end_ns in sorted(stretches):
            if self.ends and start_ns <= self.ends[-1]:
                self.ends[-1] = max(end_ns, self.ends[-1])
            else:
                self.starts.append(start_ns)
                self.ends.append(max(start_ns, end_ns))
        lengths = (end - start for start, end in zip(self.starts, self.ends, strict=True))
        self._before_each = [0, *accumulate(lengths)]

    @property
    def total_ns(self) -> int:
        return self._before_each[-1]

    def between(self, first_ns: int, last_ns: int) -> int:
        """Return how much we hold of the time between two moments."""
        return max(self._before(last_ns) - self._before(first_ns), 0)

    def observed_ns(self, life: Life) -> int:
        """Return for how long a process was both alive and traced."""
        return self.between(*life.lifetime())

    def _before(self, time_ns: int) -> int:
        last = bisect_right(self.starts, time_ns) - 1
        if last < 0:
            return 0
        return self._before_each[last] + min(time_ns, self.ends[last]) - self.starts[last]
