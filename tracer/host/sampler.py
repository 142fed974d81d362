"""The thread that reads whatever answers at once: vmstat, the log, and the driver's counters."""

import math
import threading
import time
from collections.abc import Callable, Iterable

from tracer.clock import now_ns
from tracer.host.inspector import Inspector
from tracer.host.kernel_log import LogReader
from tracer.host.memory import Memory
from tracer.host.outlet import Outlet
from tracer.host.pace import Budget, Pace
from tracer.host.process_table import MAX_PROCESSES, Roster
from tracer.host.settings import read_settings
from tracer.host.wall_clock import WallClock
from tracer.records import HostSettings, Record
from tracer.text import format_duration

# Seconds between readings while the driver reports events, and while it does not.
BUSY_GAP, IDLE_GAP = 0.1, 1.0
SETTINGS_GAP = 60.0
# With many processes, counters that stay the same are read less often, not at a higher cost.
IDLE_SWEEP_SHARE, MAX_SWEEP_GAP = 0.0005, 20.0
# Waking the sinks costs more than a reading, so with no events the host's activity waits.
HOLD = 5.0
# The last events of a process get this long to arrive before its exit does.
EXIT_DELAY_NS = 100_000_000
# A process whose address space is locked for this long is described without its environment.
PATIENCE_NS = 500_000_000


class Sampler:
    """Making one takes the first readings. Other threads may call only `saw` and `stop`."""

    def __init__(self, outlet: Outlet, target: int | None, interval: float | None) -> None:
        self.roster = Roster(target)
        self.inspector = Inspector(outlet)
        self.memory = Memory()
        # Says whether every event so far must be the target's, whatever pid it carries.
        self.sees_target_only: Callable[[], bool] = lambda: False
        self._outlet = outlet
        self._is_thrifty = interval is None
        self._pace = Pace(BUSY_GAP, interval or IDLE_GAP)
        self._budget = Budget(0.01, 0.2)
        self._clock = WallClock()
        self._settings: dict[str, str] | None = None
        self._settings_due = self._sweep_due = self._held_due = -math.inf
        self._held: list[Record] = []
        self._seen: set[int] = set()
        self._to_describe: set[tuple[int, bool]] = set()  # a pid, and whether with its mappings
        self._expected: set[int] = set()  # numbers that can wait for the next reading
        self._wake = threading.Event()
        self._stopping = False
        self.log = LogReader()

    def saw(self, pids: Iterable[int]) -> None:
        if len(self._seen) < 4 * MAX_PROCESSES:
            self._seen.update(pids)
        if not self._wake.is_set() and not self._seen <= self._expected:
            self._wake.set()

    def describe(self, pids: Iterable[int], *, mappings: bool) -> None:
        for pid in pids:
            known = self.roster.living.get(pid)
            if known and (known.records_mappings or not mappings):
                continue
            if len(self._to_describe) < MAX_PROCESSES:
                self._to_describe.add((pid, mappings))
                self._wake.set()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def run(self) -> None:
        try:
            self.inspector.update(list(self.roster.living.values()))
            while not self._stopping:
                self._wake.clear()
                self._step()
                if not self._stopping:
                    self._wake.wait(self._due() - time.monotonic())
            self._step(last=True)
        finally:
            self.inspector.stop()
            self.log.close()

    def _due(self) -> float:
        return max(self._pace.due, self._budget.due if self._is_thrifty else -math.inf)

    def _step(self, *, last: bool = False) -> None:
        now, cpu = time.monotonic(), time.thread_time()
        seen = {self._seen.pop() for _ in range(len(self._seen))}
        if self.roster.discover() or seen:
            self._pace.hurry()
            self._sweep_due = self._held_due = now
        news = self._resolve(seen)
        while self._to_describe:
            pid, mappings = self._to_describe.pop()
            self.roster.add_bystander(pid, mappings=mappings)
        self._record_exits(last=False)  # before anything is said of a pid's next holder
        self.inspector.update(list(self.roster.living.values()))
        if last or now >= self._due():
            news += self._read(now, last)
            self._pace.looked(now, found=bool(seen))
            self._expected = seen
        else:
            self._expected |= seen
        self._record_exits(last=last)
        self._name_the_rest(last=last)
        if news or last or (self._held and now >= self._held_due):
            self._outlet.send([*self._held, *news])
            self._held, self._held_due = [], now + HOLD * self._is_thrifty
        self._budget.spend(now, time.thread_time() - cpu)

    def _resolve(self, seen: set[int]) -> list[Record]:
        news: list[Record] = []
        for number in sorted(seen - {0}):
            if not self.roster.sees_host_pids:
                self.roster.alias_target(number, self.sees_target_only)
            watched, shown = self.roster.resolve(number)
            news += shown
            if watched:
                self.inspector.had_event(watched)
            watched = watched or self.roster.target
            if watched and watched.description and watched.description.pid != watched.pid:
                self._outlet.announce(watched, watched.description)
        return news

    def _read(self, now: float, last: bool) -> list[Record]:
        self._held += self.memory.sample(last=last)
        news = self.log.read()
        if last or now >= self._settings_due:
            settings, self._settings_due = read_settings(), now + SETTINGS_GAP
            # What cannot be read for a moment has not changed.
            if (settings := (self._settings or {}) | settings) != self._settings:
                self._settings = settings
                news.append(HostSettings(time_ns=now_ns(), settings=settings))
        if last or now >= self._sweep_due:
            cpu = time.thread_time()
            until_ns = now_ns() + 500_000_000 if last else None
            news += (counters := self.roster.sweep(everything=last, until_ns=until_ns))
            if self._is_thrifty and self._pace.is_idle and not counters:
                gap = (time.thread_time() - cpu) / IDLE_SWEEP_SHARE
                self._sweep_due = now + min(gap, MAX_SWEEP_GAP)
        if jump_ns := self._clock.jump_ns():
            self._outlet.notice(
                "clock",
                f"the wall clock was set {'forwards' if jump_ns > 0 else 'back'} by "
                f"{format_duration(abs(jump_ns))}: durations are not affected, and dates in this "
                "trace go on by the clock as it was at the start",
                once=False,
            )
        return news

    def _record_exits(self, *, last: bool) -> None:
        roster, now = self.roster, now_ns()
        leavers, roster.leavers = roster.leavers, []
        for watched in leavers:
            assert watched.gone_ns is not None
            is_reused = watched.pid in roster.living
            if not last and not is_reused and now - watched.gone_ns < EXIT_DELAY_NS:
                roster.leavers.append(watched)
                self._pace.hurry()
                continue
            self._outlet.announce(watched, watched.outline(), if_first=True)
            # The trace itself records its target's exit, with the status.
            own = watched.local if watched is roster.target else None
            self._outlet.send_about(
                watched, [e for e in watched.exits() if e.pid != own], last=True
            )

    def _name_the_rest(self, *, last: bool) -> None:
        roster, now = self.roster, now_ns()
        for watched in roster.living.values():
            if watched.description:
                continue
            if last or not watched.identity or now - watched.found_ns > PATIENCE_NS:
                self._outlet.announce(watched, watched.outline(), if_first=True)
        if roster.is_full:
            self._outlet.notice(
                "processes",
                f"over {MAX_PROCESSES:,} GPU processes run at once, so some have no name and no "
                "counters in this trace: narrow it with --pid",
            )
