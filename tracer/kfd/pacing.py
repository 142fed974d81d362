"""How long the reader may sleep between two reads of the driver's queues.

Waking up costs far more than decoding a line, so under a steady flow the reader sleeps while the
queues fill part of the way. The driver drops what does not fit, so the rules lean towards reading:

- After silence there is no pause. One begins only when a whole window has shown a steady flow.
- The pause is the time in which the fastest queue fills to its target, at the highest rate seen
  lately. That memory fades over seconds, so a job that storms at every step is never paused long.
- One read that finds a queue nearly full shows a burst, and ends all pauses for a while.

What remains is a storm that starts in the middle of a pause, which loses up to `LONGEST_PAUSE` of
its events, once. As always, that loss is marked in the trace.
"""

from collections import defaultdict
from typing import NamedTuple

from tracer.kfd.stream import LARGE_QUEUE, SMALL_QUEUE, Capacity

# All in seconds. An event loop sleeps in whole milliseconds.
TICK = 0.001
LONGEST_PAUSE = 0.02
WINDOW = 0.04
PEAK_HALF_LIFE = 5.0
NO_PAUSE_AFTER_BURST = 5.0


class _Fill(NamedTuple):
    """Shares of a queue: what a pause aims at, and what counts as a burst."""

    target: float
    burst: float


# The small queue holds only five page faults, so chance alone varies its level much more.
_FILLS = {SMALL_QUEUE: _Fill(target=0.2, burst=0.5), LARGE_QUEUE: _Fill(target=0.42, burst=0.8)}


class ReadPacer:
    """Turns the sizes of reads into `pause`, the seconds to sleep before the next round of them.

    `limit` is the longest pause that the sinks allow.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.pause = 0.0
        self.limit = LONGEST_PAUSE
        self._capacity = capacity
        self._peak_rate = 0.0  # bytes a second into one queue
        self._no_pause_until = 0.0
        self._previous_round = 0.0
        self._longest_read = 0  # in this round
        self._window_start = 0.0
        self._window_rounds = 0
        self._window_bytes: defaultdict[int, int] = defaultdict(int)

    def count_read(self, fd: int, size_bytes: int) -> None:
        """Note one read of one queue."""
        self._window_bytes[fd] += size_bytes
        if size_bytes > self._longest_read:
            self._longest_read = size_bytes

    def end_round(self, now: float) -> None:
        """Note that every queue that held anything has been read, and set `pause`."""
        if not self._longest_read:
            self.pause = 0.0  # the flow has stopped
            return
        if self._is_burst(now):
            self.pause = 0.0
            self._no_pause_until = now + NO_PAUSE_AFTER_BURST
        self._previous_round = now
        self._longest_read = 0
        self._window_rounds += 1
        if now - self._window_start >= WINDOW:
            self._end_window(now)

    def _is_burst(self, now: float) -> bool:
        size_bytes = self._capacity.size_bytes
        if self._longest_read < size_bytes * _FILLS[size_bytes].burst:
            return False
        # If the machine woke us late, a steady flow is enough to explain a full queue.
        expected_bytes = self._peak_rate * (now - self._previous_round)
        return not self.pause or expected_bytes < size_bytes * _FILLS[size_bytes].burst * 0.75

    def _end_window(self, now: float) -> None:
        elapsed = now - self._window_start
        rate = max(self._window_bytes.values()) / elapsed
        self._peak_rate = max(rate, self._peak_rate * 0.5 ** (elapsed / PEAK_HALF_LIFE))
        size_bytes = self._capacity.size_bytes
        seconds_to_target = size_bytes * _FILLS[size_bytes].target / self._peak_rate
        pause = int(min(seconds_to_target, self.limit, LONGEST_PAUSE) / TICK) * TICK
        # Where events come further apart than the pause, sleeping only adds a wake-up to each.
        saves_wakeups = self.pause > 0 or elapsed / self._window_rounds < pause + TICK
        if saves_wakeups and now >= self._no_pause_until:
            self.pause = pause
        self._window_start = now
        self._window_rounds = 0
        self._window_bytes.clear()
