"""perf counters, read on a timer and once more at the end."""

import contextlib
import math
from collections.abc import Iterable

import trio

from tracer.errors import UnavailableError
from tracer.perf import counting, events, refusals
from tracer.perf.descriptors import MISSED_THREADS, Scope
from tracer.perf.names import parse
from tracer.trace.feed import Feed

DEFAULTS = ("task-clock", "page-faults", "context-switches")
MIN_INTERVAL = 0.001


class Counters:
    """Counts events, named as perf names them, and sends `Counter` records every `interval` s.

    It follows the target's threads, and the threads and children that they start. An event that
    cannot be had is an UnavailableError before a command starts. With no names it counts
    task-clock, page-faults and context-switches, and one that is refused is only a notice.
    When cancelled, it sends one last reading and closes the counters.
    """

    def __init__(self, names: str | Iterable[str] | None = None, *, interval: float = 1.0) -> None:
        if not MIN_INTERVAL <= interval <= math.inf:
            raise ValueError(f"the interval must be at least {MIN_INTERVAL} s, not {interval}")
        self._required = names is not None
        self._groups = parse(DEFAULTS if names is None else names)
        counting.check_limits(self._groups)
        self._interval = interval

    async def __call__(
        self, feed: Feed, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        with contextlib.ExitStack() as stack:
            sets = self._start(feed, stack)
            task_status.started()
            if not sets:
                return
            try:
                due = trio.current_time()
                while True:
                    due = max(due + self._interval, trio.current_time() + self._interval / 2)
                    await trio.sleep_until(due)
                    _send(feed, sets)
            except trio.Cancelled:
                _send(feed, sets)
                raise

    def _start(self, feed: Feed, stack: contextlib.ExitStack) -> list[counting.Counting]:
        scope = Scope(feed.pid, held=feed.target.kind == "command")
        sets = []
        refused: dict[str, refusals.Reason] = {}
        # The defaults are opened one by one, so that one that is refused leaves the others.
        together = [self._groups] if self._required else [[group] for group in self._groups]
        for groups in together:
            try:
                opened = stack.enter_context(contextlib.closing(counting.Counting(groups, scope)))
                opened.start()
                sets.append(opened)
            except UnavailableError as error:
                if self._required:
                    raise
                refused[groups[0][0].name] = refusals.reason_of(error)
        # The clocks count the time in both modes, whichever they are asked for.
        narrowed = [n for s in sets for n in s.descriptors.user_only if n not in events.CLOCKS]
        _explain(feed, refused, narrowed)
        if any(opened.descriptors.missed_threads for opened in sets):
            feed.notice("perf", MISSED_THREADS)
        described = {
            each.event.name: {
                "machine_wide": each.event.machine_wide or scope.pid is None,
                "user_only": each.event.name in narrowed,
            }
            for opened in sets
            for each in opened.descriptors.opened
        }
        feed.describe(counters=feed.header.settings.get("counters", {}) | described)
        return sets


def _explain(feed: Feed, refused: dict[str, refusals.Reason], narrowed: list[str]) -> None:
    """Give one notice for all that is refused or narrowed, which nearly always shares a cause."""
    limits = [f"not counting {', '.join(refused)}"] if refused else []
    if narrowed:
        limits.append(f"counting {', '.join(narrowed)} in user mode only")
    if limits:
        reason = next(iter(refused.values()), None) or refusals.how_to_allow(1)
        feed.notice("perf", f"{', and '.join(limits)}: {reason}")


def _send(feed: Feed, sets: list[counting.Counting]) -> None:
    readings = [reading for opened in sets for reading in opened.read()]
    feed.send_nowait(readings)
    for opened in sets:
        for event in opened.evicted:
            feed.notice("perf", str(counting.taken(event)))
    if any(reading.multiplexed for reading in readings):
        feed.notice(
            "perf_multiplexing",
            "the hardware has too few free counters, so ours take turns and their totals are "
            "estimates: name fewer, or pin one with :D",
        )
