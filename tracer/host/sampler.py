"""The thread that reads whatever answers at once: vmstat, the log, and the driver's counters.

It also owns the process table. Other threads leave it the pids that they saw, and requests, and
wake it. Each step then takes in new processes, records exits, and makes a reading if one is due.
"""

import collections
import enum
import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping

from tracer.clock import now_ns
from tracer.host.inspector import Inspector
from tracer.host.kernel_log import LogReader
from tracer.host.memory import Memory
from tracer.host.pace import Budget, Pace
from tracer.host.process_table import MAX_PROCESSES, ProcessTable
from tracer.host.sender import Sender
from tracer.host.settings import read_settings
from tracer.host.wall_clock import WallClock
from tracer.host.watched import WatchedProcess
from tracer.records import HostSettings, Record
from tracer.text import MILLISECOND_NS, SECOND_NS, format_duration

# Seconds between readings while the driver reports events, and while it does not.
BUSY_GAP = 0.1
IDLE_GAP = 1.0
SETTINGS_GAP = 60.0
# Where a worker's events might not reach us, the list of GPU processes is read this often.
WORKER_SEARCH_GAP = 0.1
# With many processes, counters that stay the same are read less often, not at a higher cost.
IDLE_SWEEP_SHARE = 0.0005
MAX_SWEEP_GAP = 20.0
# Waking the sinks costs more than a reading, so readings wait this many seconds to be sent: while
# events come, and while none do.
BUSY_HOLD = 0.5
IDLE_HOLD = 5.0
# The last events of a process get this long to arrive before its exit does.
EXIT_DELAY_NS = 100 * MILLISECOND_NS
# A process whose address space is locked for this long is described without its environment.
PATIENCE_NS = 500 * MILLISECOND_NS
LAST_SWEEP_NS = 500 * MILLISECOND_NS
# A worker opens /dev/kfd as its runtime starts, and hands us its descriptors when that is done.
HANDOVER_NS = 2 * SECOND_NS
MAX_WAITING = 4 * MAX_PROCESSES  # pids seen, and requests


class Workers(enum.Enum):
    """How the events of the job's workers get to us."""

    NOT_IN_QUESTION = enum.auto()  # they all do, or no process's do
    BY_HANDOVER = enum.auto()  # each must hand over descriptors of its own
    NOT_AT_ALL = enum.auto()


class Sampler:
    """Making one takes the first readings. Of its methods, only `run` is for its own thread."""

    def __init__(self, sender: Sender, target: int | None, interval: float | None) -> None:
        self.table = ProcessTable(target)
        self.inspector = Inspector(sender)
        self.memory = Memory()
        # Set these two before `run`. The second says whether every event so far must be the
        # target's, whatever pid it carries.
        self.workers = Workers.NOT_IN_QUESTION
        self.sees_target_only: Callable[[], bool] = lambda: False
        self._sender = sender
        self._is_thrifty = interval is None
        self._pace = Pace(BUSY_GAP, interval or IDLE_GAP)
        self._budget = Budget(share=0.01, burst=0.2)
        self._clock = WallClock()
        self._settings: dict[str, str] | None = None
        self._settings_due = self._sweep_due = self._held_due = self._sent_at = -math.inf
        self._held: list[Record] = []
        self._seen: set[int] = set()
        self._expected: set[int] = set()  # numbers that can wait for the next reading
        self._requests: collections.deque[Callable[[], None]] = collections.deque()
        self._wake = threading.Event()
        self._is_stopping = False
        self.log = LogReader()

    def saw(self, pids: Iterable[int]) -> None:
        """Note that events have come from these processes or threads."""
        if len(self._seen) < MAX_WAITING:
            self._seen.update(pids)
        if not self._wake.is_set() and not self._seen <= self._expected:
            self._wake.set()

    def describe(self, pids: Iterable[int], *, mappings: bool) -> None:
        """Have these processes described, though they may use no GPU."""
        for pid in pids:
            known = self.table.living.get(pid)
            if known is None or (mappings and not known.records_mappings):
                self._ask(functools.partial(self.table.add_bystander, pid, mappings=mappings))

    def announce(self, pid: int, name: str | None, variables: Mapping[str, str] | None) -> None:
        """Note that a process of the job uses a GPU, with what it says about itself."""
        self._ask(functools.partial(self._add_worker, pid, name, variables))

    def mark_covered(self, pid: int) -> None:
        """Note that we hold this worker's own descriptors."""
        self._ask(functools.partial(self._mark_covered, pid))

    def renumber(self, pid: int, driver_pid: int) -> None:
        """Note which pid the driver's events carry for a process of our container."""
        self._ask(functools.partial(self._renumber, pid, driver_pid))

    def stop(self) -> None:
        """Have `run` take its last readings and return."""
        self._is_stopping = True
        self._wake.set()

    def run(self) -> None:
        """Read until `stop` is called."""
        try:
            self.inspector.update(list(self.table.living.values()))
            while not self._is_stopping:
                self._wake.clear()
                self._step()
                wait = min(self._due() - time.monotonic(), self._search_gap())
                if not self._is_stopping:
                    self._wake.wait(wait)
            self._step(last=True)
        finally:
            self.inspector.stop()
            self.log.close()

    def _ask(self, request: Callable[[], None]) -> None:
        if len(self._requests) < MAX_WAITING:
            self._requests.append(request)
            self._wake.set()

    def _serve_requests(self) -> None:
        while self._requests:
            self._requests.popleft()()

    def _add_worker(self, pid: int, name: str | None, variables: Mapping[str, str] | None) -> None:
        watched = self.table.add_worker(pid)
        if watched and (name or variables is not None):
            watched.own_name = name
            watched.own_variables = variables or {}
            self._refresh(watched)

    def _mark_covered(self, pid: int) -> None:
        watched = self.table.add_worker(pid)
        if watched:
            watched.covered = True
            self._refresh(watched)

    def _renumber(self, pid: int, driver_pid: int) -> None:
        watched = self.table.renumber(pid, driver_pid)
        if watched:
            self._refresh(watched)

    def _refresh(self, watched: WatchedProcess) -> None:
        # If it has not been described yet, its first description will have the news.
        if watched.description:
            self._sender.refresh(watched)

    def _due(self) -> float:
        if self._is_thrifty:
            return max(self._pace.due, self._budget.due)
        return self._pace.due

    def _search_gap(self) -> float:
        """Return the most seconds between two looks at the driver's list of processes.

        This holds even when the CPU budget is spent. Otherwise a worker that causes no event could
        start and exit between two looks, and leave no record.
        """
        if not self.table.has_counters:
            return math.inf
        return IDLE_GAP if self.workers is Workers.NOT_IN_QUESTION else WORKER_SEARCH_GAP

    def _step(self, *, last: bool = False) -> None:
        now, cpu = time.monotonic(), time.thread_time()
        # Popped one by one, because the trace's thread may add to it meanwhile.
        seen = {self._seen.pop() for _ in range(len(self._seen))}
        checks_workers = self.workers is not Workers.NOT_IN_QUESTION
        if self.table.discover(search_container=checks_workers) or seen:
            self._pace.hurry()
            self._sweep_due = now
            self._held_due = min(self._held_due, self._sent_at + BUSY_HOLD)
        self._serve_requests()
        news = self._resolve(seen)
        self._record_exits(last=False)  # before anything is said of a pid's next holder
        self.inspector.update(list(self.table.living.values()))
        if last or now >= self._due():
            news += self._read(now, last=last)
            self._pace.looked(now, found=bool(seen))
            self._expected = seen
        else:
            self._expected |= seen
        self._record_exits(last=last)
        if checks_workers:
            for watched in list(self.table.living.values()):
                self._check_coverage(watched, is_final=last)
        self._name_the_rest(last=last)
        if news or last or (self._held and now >= self._held_due):
            self._sender.send([*self._held, *news])
            self._held = []
            self._sent_at = now
            self._held_due = now + IDLE_HOLD if self._is_thrifty else now
        self._budget.spend(now, time.thread_time() - cpu)

    def _resolve(self, seen: set[int]) -> list[Record]:
        news: list[Record] = []
        for number in sorted(seen - {0}):  # the driver writes 0 for a task that has exited
            if not self.table.sees_host_pids:
                self.table.alias_target(number, self.sees_target_only)
            watched, shown = self.table.resolve(number)
            news += shown
            if watched:
                self.inspector.had_event(watched)
            watched = watched or self.table.target
            if watched and watched.description and watched.description.pid != watched.pid:
                self._sender.refresh(watched)
        return news

    def _read(self, now: float, *, last: bool) -> list[Record]:
        self._held += self.memory.sample(last=last)
        news = self.log.read()
        if last or now >= self._settings_due:
            self._settings_due = now + SETTINGS_GAP
            # What cannot be read for a moment has not changed.
            settings = (self._settings or {}) | read_settings()
            if settings != self._settings:
                self._settings = settings
                news.append(HostSettings(time_ns=now_ns(), settings=settings))
        if last or now >= self._sweep_due:
            news += self._sweep(now, last=last)
        self._check_clock()
        return news

    def _sweep(self, now: float, *, last: bool) -> list[Record]:
        cpu = time.thread_time()
        until_ns = now_ns() + LAST_SWEEP_NS if last else None
        readings = self.table.sweep(everything=last, until_ns=until_ns)
        # In a job whose events may not all reach us, the counters can be all that we have.
        is_needed = self.table.target is not None
        if self._is_thrifty and self._pace.is_idle and not readings and not is_needed:
            gap = (time.thread_time() - cpu) / IDLE_SWEEP_SHARE
            self._sweep_due = now + min(gap, MAX_SWEEP_GAP)
        return readings

    def _check_clock(self) -> None:
        jump_ns = self._clock.jump_ns()
        if jump_ns:
            self._sender.notice(
                "clock",
                f"the wall clock was set {'forwards' if jump_ns > 0 else 'back'} by "
                f"{format_duration(abs(jump_ns))}: durations are not affected, and dates in this "
                "trace go on by the clock as it was at the start",
                once=False,
            )

    def _check_coverage(self, watched: WatchedProcess, *, is_final: bool) -> None:
        """Say so if a GPU process of the job has not handed over its descriptors by now."""
        if watched.covered or not watched.uses_gpu or self.workers is Workers.NOT_IN_QUESTION:
            return
        if self.workers is Workers.BY_HANDOVER:
            is_overdue = watched.covered is None and now_ns() - watched.found_ns > HANDOVER_NS
            if not (is_overdue or is_final):
                return
            # Its descriptors may be waiting for the trace's thread to take them.
            self._sender.wait_for_trace()
            self._serve_requests()
        if watched.covered is None:
            watched.covered = False
            self._refresh(watched)
        if is_final and not watched.covered and self.workers is Workers.BY_HANDOVER:
            self._sender.notice(
                "uncovered",
                f"process {watched.pid} of the job used the GPU without loading our library, so "
                "only the driver's counters speak for it: keep HSA_TOOLS_LIB and the KFD_TRACER_ "
                "variables in its environment, or trace as root on the host",
            )

    def _record_exits(self, *, last: bool) -> None:
        now = now_ns()
        for watched in list(self.table.exited):
            assert watched.gone_ns is not None
            is_reused = watched.pid in self.table.living
            if not last and not is_reused and now - watched.gone_ns < EXIT_DELAY_NS:
                self._pace.hurry()
                continue
            self._check_coverage(watched, is_final=True)
            self.table.exited.remove(watched)
            self._sender.refresh(watched)
            exits = watched.exits()
            if watched is self.table.target:
                # The trace itself records its target's exit, with the status.
                exits = [each for each in exits if each.pid != watched.local_pid]
            self._sender.send_about(watched, exits, last=True)

    def _name_the_rest(self, *, last: bool) -> None:
        """Describe from /proc/PID/stat alone those that the inspector has not got to."""
        now = now_ns()
        for watched in self.table.living.values():
            if watched.description:
                continue
            if last or not watched.identity or now - watched.found_ns > PATIENCE_NS:
                self._sender.refresh(watched)
        if self.table.is_full:
            self._sender.notice(
                "processes",
                f"over {MAX_PROCESSES:,} GPU processes run at once, so some have no name and no "
                "counters in this trace: narrow it with --pid",
            )
