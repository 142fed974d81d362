"""The one clock of every record: CLOCK_BOOTTIME, which the driver stamps its events with."""

import time


def now_ns() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)
