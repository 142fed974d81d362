"""How long the reader may sleep between two reads of the driver's queues.

Waking up costs far more than decoding a line, so under a steady flow the reader sleeps while the
queues fill part of the way. The driver drops what does not fit, so the rules lean towards reading:

- After silence there is no pause. One begins only when events have kept coming for a while.
- The pause is the time in which the fastest queue fills to its target, at the highest rate seen
  lately. Rates are measured over a few milliseconds, so a job that faults in bursts is paced for
  its bursts and not for its average.
- A read that finds a queue nearly full ends all pauses for a while. Each time that a pause was to
  blame, that while is four times as long.
- Where burst after burst nearly fills a queue, the reader stays alert between them. It then sleeps
  only in naps, because a core that has been idle for longer takes too long to wake.

What remains is a storm that starts in the middle of a pause. It can lose up to `LONGEST_PAUSE` of
its events, and as always that loss is marked in the trace.
"""

import ctypes
import math
import os
import select
import struct
import time
from collections import defaultdict
from typing import NamedTuple

from tracer.files import forks
from tracer.kfd.stream import LARGE_QUEUE, SMALL_QUEUE, Capacity
from tracer.text import SECOND_NS

# All in seconds.
SHORTEST_PAUSE = 0.0005
CHEAP_PAUSE = 0.005  # waking up more often than this costs more than all else
LONGEST_PAUSE = 0.045
RATE_WINDOW = 0.004
STEADY_AFTER = 0.1  # of events with no gap as long as this
PEAK_HALF_LIFE = 5.0
FIRST_HOLD_OFF = 0.25
LONGEST_HOLD_OFF = 600.0
ALERT_GAP = 0.002  # bursts that come closer together than this keep the reader alert
NAP = 0.0001
# Setting the timer takes a system call, so a pause grows only in steps of this ratio.
_GROWTH_STEP = 1.05
# By this ratio a read of a steady flow may be longer than its rate predicts.
_CHANCE = 1.25


class _Fill(NamedTuple):
    """Shares of a queue. A pause aims at `usual`, and goes up to `most` to last `CHEAP_PAUSE`."""

    usual: float
    most: float
    nearly_full: float


# What a pause leaves free is all that we have if the machine wakes us late. The small queue holds
# only five page faults, so chance alone varies its level much more.
_FILLS = {
    SMALL_QUEUE: _Fill(usual=0.25, most=0.25, nearly_full=0.6),
    LARGE_QUEUE: _Fill(usual=0.35, most=0.62, nearly_full=0.85),
}


class ReadPacer:
    """Turns the sizes of reads into `pause`, the seconds from one round of them to the next.

    A `pause` of 0 means reading as soon as there is anything. `limit` is the longest that the
    sinks allow. Until the time `alert_until`, the reader should wait in naps.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.pause = 0.0
        self.limit = LONGEST_PAUSE
        self.alert_until = 0.0
        self._capacity = capacity
        self._nearly_full_at = -math.inf
        self._peak_rate = 0.0  # bytes a second into one queue
        self._no_pause_until = 0.0
        self._hold_off = FIRST_HOLD_OFF
        self._previous_round = 0.0  # when it began
        self._longest_read = 0  # in this round
        self._window_start = 0.0
        self._window_rounds = 0
        self._window_bytes: defaultdict[int, int] = defaultdict(int)

    def count_read(self, fd: int, size_bytes: int) -> None:
        """Note one read of one queue."""
        self._window_bytes[fd] += size_bytes
        if size_bytes > self._longest_read:
            self._longest_read = size_bytes

    def end_round(self, began: float, now: float) -> None:
        """Note that every queue that held anything has been read since `began`, and set `pause`.

        The machine may hold us up before a round's reads or after them. So the time in which a
        queue filled is counted from the beginning of one round to the end of another, or else
        a delay would pass for a storm.
        """
        if not self._longest_read:
            self.pause = 0.0  # the flow has stopped
            return
        size_bytes = self._capacity.size_bytes
        gap = now - self._previous_round
        if gap > STEADY_AFTER and not self.pause:
            self._no_pause_until = max(self._no_pause_until, now + STEADY_AFTER)
        if self._longest_read > size_bytes * _FILLS[size_bytes].nearly_full:
            self._note_nearly_full(now, gap)
            if now - self._nearly_full_at < ALERT_GAP:
                self.alert_until = now + ALERT_GAP
            self._nearly_full_at = now
        self._previous_round = began
        self._longest_read = 0
        self._window_rounds += 1
        if now - self._window_start >= RATE_WINDOW:
            self._end_window(began, now)

    def _note_nearly_full(self, now: float, gap: float) -> None:
        may_follow_silence = not self.pause and gap > 2 * RATE_WINDOW
        if not may_follow_silence and self._longest_read < self._peak_rate * gap * _CHANCE:
            return  # the flow is as we thought, and the machine woke us late
        if self.pause:
            self._hold_off = min(4 * self._hold_off, LONGEST_HOLD_OFF)
            self._no_pause_until = now + self._hold_off
            self.pause = 0.0
        self._no_pause_until = max(self._no_pause_until, now + FIRST_HOLD_OFF)

    def _end_window(self, began: float, now: float) -> None:
        elapsed = now - self._window_start
        # With no pause, a longer window is a short flow and then silence, which must not dilute it.
        flow_seconds = elapsed
        if not self.pause and elapsed > 2 * RATE_WINDOW:
            flow_seconds = RATE_WINDOW
        rate = max(self._window_bytes.values()) / flow_seconds
        self._peak_rate = max(rate, self._peak_rate * 0.5 ** (elapsed / PEAK_HALF_LIFE))
        fill = _FILLS[self._capacity.size_bytes]
        seconds_to_fill = self._capacity.size_bytes / self._peak_rate
        pause = max(fill.usual * seconds_to_fill, min(fill.most * seconds_to_fill, CHEAP_PAUSE))
        pause = min(pause, self.limit, LONGEST_PAUSE)
        if pause < SHORTEST_PAUSE or now < self._no_pause_until:
            self.pause = 0.0
        elif self.pause:
            if not self.pause <= pause < self.pause * _GROWTH_STEP:
                self.pause = pause
        elif elapsed / self._window_rounds < pause:
            # Where events come further apart than the pause, it would only add wake-ups.
            self.pause = pause
        self._window_start = began
        self._window_rounds = 0
        self._window_bytes.clear()


class Ticker:
    """A descriptor that becomes readable at a steady pace. Making one can raise OSError.

    Waiting for it costs an event loop half of what its own sleep does, and is not rounded up to a
    millisecond.
    """

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        fd = self._libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.fd: int = forks.private(fd)
        self._period = 0.0

    def set_period(self, seconds: float) -> None:
        """Tick every so many seconds from now on, or with 0 never."""
        if seconds != self._period:
            self._period = seconds
            timespec = struct.pack("ll", *divmod(int(seconds * SECOND_NS), SECOND_NS))
            self._libc.timerfd_settime(self.fd, 0, timespec + timespec, None)

    def clear(self) -> None:
        """Take the ticks so far. Call it only when the descriptor is readable."""
        os.read(self.fd, 8)

    def nap_until_readable(self, fd: int, deadline: float) -> bool:
        """Block until `fd` is readable, waking after each `NAP`. Return False at the deadline."""
        self.set_period(NAP)
        either = select.poll()
        either.register(fd, select.POLLIN)
        either.register(self.fd, select.POLLIN)
        while time.monotonic() < deadline:
            if either.poll() != [(self.fd, select.POLLIN)]:
                return True
            self.clear()
        return False

    def close(self) -> None:
        forks.close(self.fd)
