"""Each host's time as `top` sees it: what time it is there now, and which times we hold."""

from collections.abc import Hashable

from tracer.analysis.stall_history import latest_time
from tracer.records.batch import Batch
from tracer.records.header import trace_key

MAX_TRACES = 1024  # of one host; past that, the oldest two are taken for one


class HostClock:
    """One boot of one host.

    Adding `offset_ns` to our own clock gives the latest that it can be there. `read_ns` is the time
    of the latest reading of its totals.
    """

    def __init__(self, start_ns: int) -> None:
        self.start_ns = self.read_ns = start_ns
        self.offset_ns: int | None = None
        self._traces: dict[Hashable, list[int]] = {}  # the first and last time of each
        self._running: set[Hashable] = set()
        self._held: list[list[int]] = []

    def hear(self, batch: Batch, start_ns: int) -> None:
        """Note that a trace, which began at `start_ns`, has reached the end of this batch."""
        key = trace_key(batch.header)
        self.start_ns = min(self.start_ns, start_ns)
        if key not in self._traces and len(self._traces) >= MAX_TRACES:
            self._join_oldest()
        times = self._traces.setdefault(key, [start_ns, start_ns])
        times[1] = max(times[1], latest_time(batch) or start_ns)
        if batch.end:
            self._running.discard(key)
        else:
            self._running.add(key)

    def read_at(self, now_ns: int) -> None:
        """Note a reading of the totals, and work out which times we hold by then."""
        self.read_ns = now_ns
        self._held = []
        for key, (start_ns, end_ns) in sorted(self._traces.items(), key=lambda item: item[1]):
            if key in self._running:
                end_ns = max(end_ns, now_ns)
            if self._held and start_ns <= self._held[-1][1]:
                self._held[-1][1] = max(self._held[-1][1], end_ns)
            else:
                self._held.append([start_ns, end_ns])

    def held_ns(self, first_ns: int, last_ns: int) -> int:
        """Return how much of the time between two moments was traced, as of the latest reading."""
        return sum(max(min(end, last_ns) - max(start, first_ns), 0) for start, end in self._held)

    def _join_oldest(self) -> None:
        oldest, second, *_ = sorted(self._traces, key=self._traces.__getitem__)
        start_ns, end_ns = self._traces.pop(oldest)
        self._running.discard(oldest)
        self._traces[second] = [start_ns, max(end_ns, self._traces[second][1])]
