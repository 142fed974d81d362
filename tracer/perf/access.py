"""Finds out, by trying, how much perf_event lets this process see."""

import os

from tracer.errors import UnavailableError
from tracer.perf.counter_set import CounterSet


def check_access() -> dict[str, str | None]:
    """For each reach, None if it is allowed, or else why not."""
    reaches = {
        "user": CounterSet("cpu-clock:u", pid=os.getpid()),
        "kernel": CounterSet("cpu-clock:k", pid=os.getpid()),
        "machine": CounterSet("cpu-clock", all_processes=True),
    }
    access: dict[str, str | None] = dict.fromkeys(reaches)
    for reach, counters in reaches.items():
        try:
            with counters:
                pass
        except UnavailableError as error:
            access[reach] = str(error).partition(": ")[2]
    return access
