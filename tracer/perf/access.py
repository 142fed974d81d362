"""Finds out, by trying, how much perf_event lets this process see."""

import os

from tracer.errors import UnavailableError
from tracer.perf.counter_set import CounterSet
from tracer.perf.refusals import Reason, reason_of


def refusals() -> dict[str, Reason | None]:
    """Return why each of "user", "kernel" and "machine" cannot be counted, or None if it can.

    The first two are our own processes, in user mode and in kernel mode.
    """
    trials = {
        "user": CounterSet("cpu-clock:u", pid=os.getpid()),
        "kernel": CounterSet("cpu-clock:k", pid=os.getpid()),
        "machine": CounterSet("cpu-clock", all_processes=True),
    }
    reasons: dict[str, Reason | None] = dict.fromkeys(trials)
    for reach, counters in trials.items():
        try:
            counters.acquire()
            counters.release()
        except UnavailableError as error:
            reasons[reach] = reason_of(error)
    return reasons


def check_access() -> dict[str, str | None]:
    """Return `refusals` with each reason as one line of text."""
    return {reach: reason and str(reason) for reach, reason in refusals().items()}
