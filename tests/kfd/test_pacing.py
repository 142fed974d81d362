"""The pacing of reads, against a model of one of the driver's queues in virtual time."""

import itertools
import math
import os
import select
import time
from typing import NamedTuple

import pytest

from tracer.kfd.pacing import ALERT_GAP, LONGEST_PAUSE, ReadPacer, Ticker
from tracer.kfd.stream import Capacity

LINE_BYTES = 60
VERSIONS = {1024: (1, 17), 8192: (1, 23)}


class Outcome(NamedTuple):
    wakeups: int
    lost: int
    longest_pause: float


def flow(rate, start, seconds):
    """The times of lines that come at a steady rate."""
    return [start + n / rate for n in range(int(rate * seconds))]


def read(times, queue_bytes=8192, limit=LONGEST_PAUSE, held_up=0):
    """A reader that wakes at once, or else when its pause is over.

    Now and then, while it pauses, the machine stops it after a read for `held_up` seconds.
    """
    pacer = ReadPacer(Capacity(VERSIONS[queue_bytes]))
    pacer.limit = limit
    times = [*sorted(times), math.inf]
    began = now = longest = 0.0
    taken = wakeups = lost = 0
    while times[taken] < math.inf:
        began = now = max(now, began + pacer.pause if pacer.pause else times[taken])
        waiting = next(n for n in itertools.count() if times[taken + n] > now)
        taken += waiting
        kept = min(waiting, queue_bytes // LINE_BYTES)
        lost += waiting - kept
        wakeups += 1
        if kept:
            pacer.count_read(3, kept * LINE_BYTES)
        if pacer.pause and wakeups % 100 == 0:
            now += held_up
        pacer.end_round(began, now)
        longest = max(longest, pacer.pause)
    return Outcome(wakeups, lost, longest)


@pytest.mark.parametrize(
    ("queue_bytes", "rate", "most_wakeups"),
    [(8192, 500, 120), (8192, 5_000, 900), (8192, 20_000, 2_800), (1024, 500, 350)],
)
def test_a_steady_flow_is_read_in_bulk_and_whole(queue_bytes, rate, most_wakeups):
    outcome = read(flow(rate, 100, 2), queue_bytes)
    assert outcome.lost == 0
    assert outcome.wakeups <= most_wakeups < 2 * rate / 2.5


def test_a_flow_that_fills_the_queue_at_once_is_never_paused():
    assert read(flow(40_000, 100, 0.5), 1024) == (20_000, 0, 0)


def test_events_after_silence_or_far_apart_are_read_at_once():
    assert read(flow(10, 100, 20)) == (200, 0, 0)
    assert read(flow(30_000, 100, 0.05) + flow(30_000, 101, 0.05)).longest_pause == 0


def test_the_pause_is_what_the_sinks_allow():
    assert read(flow(1_000, 100, 1), limit=0.005).longest_pause == 0.005


@pytest.mark.parametrize("held_up", [0.0025, 0.003, 0.02])
def test_being_held_up_after_a_read_is_not_taken_for_a_storm(held_up):
    """Pauses would then end for longer each time, and on a busy machine soon for good."""
    times = flow(50_000, 100, 2)
    assert read(times, held_up=held_up).wakeups < 1.05 * read(times).wakeups


def test_a_job_that_faults_in_bursts_is_paced_for_its_bursts():
    bursts = [at for step in range(100) for at in flow(40_000, 100 + step * 0.03, 0.005)]
    assert read(bursts).lost == 0


def test_a_storm_in_a_pause_costs_one_pause_and_is_remembered():
    trickle = flow(200, 100, 60)
    storms = [at for second in range(101, 160, 2) for at in flow(30_000, second, 0.1)]
    assert 0 < read(trickle + storms).lost <= 30_000 * LONGEST_PAUSE


@pytest.mark.parametrize(
    ("read_bytes", "gap", "is_alert"),
    [(1000, 0.001, True), (1000, 0.01, False), (300, 0.001, False)],
)
def test_only_close_bursts_that_fill_the_queue_keep_the_reader_alert(read_bytes, gap, is_alert):
    pacer = ReadPacer(Capacity(VERSIONS[1024]))
    for burst in range(20):
        now = 100 + burst * gap
        pacer.count_read(3, read_bytes)
        pacer.end_round(now, now)
        assert (pacer.alert_until > now) == (is_alert and burst > 0)
        assert pacer.alert_until <= now + ALERT_GAP


def test_naps_end_with_an_event_or_else_at_the_deadline():
    ticker, fd = Ticker(), os.eventfd(0)
    deadline = time.monotonic() + 0.005
    assert not ticker.nap_until_readable(fd, deadline)
    assert time.monotonic() >= deadline
    os.eventfd_write(fd, 1)
    assert ticker.nap_until_readable(fd, time.monotonic() + 60)
    ticker.close()
    os.close(fd)


def test_the_ticker_ticks_until_it_is_stopped():
    ticker = Ticker()
    ticker.set_period(0.001)
    for _ in range(3):
        assert select.select([ticker.fd], [], [], 60)[0]
        ticker.clear()
    ticker.set_period(0)
    assert not select.select([ticker.fd], [], [], 0.01)[0]
    ticker.close()
