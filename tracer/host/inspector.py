"""The thread that reads each process's environment and mappings.

Both wait for the process's address-space lock, which is held for seconds in just the situations
that we are there to explain. So nothing else is done here, and nothing waits for this.
"""

import math
import threading
import time

from tracer.clock import now_ns
from tracer.host.outlet import Outlet
from tracer.host.pace import Budget
from tracer.host.watched import MAX_MAPPINGS, Watched

MAX_ALL_MAPPINGS = 500_000  # what is remembered of each takes about 70 bytes
# A process is still loading libraries and allocating for about this long.
YOUTH_NS = 10 * 10**9
# While events keep coming, a process whose mappings stay the same is read this often.
STORM_GAP = 2.0
QUIET_NS = 250_000_000


class Inspector:
    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._watched: list[Watched] = []
        self._budget = Budget(0.01, 0.5)
        self._wake = threading.Event()
        self._stopping = False
        self.is_at: int | None = None

    def update(self, watched: list[Watched]) -> None:
        if watched != self._watched:
            self._watched = watched
            self._wake.set()

    def had_event(self, watched: Watched) -> None:
        """An event may name an address that was mapped a moment ago."""
        now, before = now_ns(), watched.pace.gap
        watched.pace.hurry(0.0 if now - watched.event_ns > QUIET_NS else STORM_GAP)
        watched.event_ns, watched.wants_mappings = now, True
        watched.records_mappings = True
        if watched.pace.gap < before or not watched.inspections:
            self._wake.set()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def run(self) -> None:
        while not self._stopping:
            self._wake.clear()
            wait = self._step()
            if wait > 0 and not self._stopping:
                self._wake.wait(min(wait, 3600))
        until = time.monotonic() + 0.2
        for watched in sorted(self._watched, key=lambda watched: watched.inspections):
            if watched.wants_mappings and time.monotonic() < until:
                self._describe(watched)
                self._read_mappings(watched)

    def _step(self) -> float:
        """Do one thing, or return how long there is nothing to do."""
        everyone = [watched for watched in self._watched if watched.identity]
        # Names come first and at any price: the process may be about to exit.
        if unnamed := [watched for watched in everyone if not watched.inspections]:
            for watched in unnamed:
                self._describe(watched)
            return 0
        if not everyone:
            return math.inf
        watched = min(everyone, key=lambda watched: watched.pace.due)
        now, cpu = time.monotonic(), time.thread_time()
        if (wait := max(watched.pace.due, self._budget.due) - now) > 0:
            return wait
        found = self._describe(watched)
        if watched.wants_mappings:
            found |= self._read_mappings(watched)
        watched.pace.looked(now, found=found)
        assert watched.identity
        if now_ns() - watched.identity.start_ns < YOUTH_NS:
            watched.wants_mappings = True
        elif not watched.wants_mappings and now_ns() - watched.event_ns > YOUTH_NS:
            watched.pace.relax()
        self._budget.spend(now, time.thread_time() - cpu)
        return 0

    def _describe(self, watched: Watched) -> bool:
        watched.inspections += 1
        self.is_at = watched.pid
        description = None if watched.is_over else watched.describe()
        self.is_at = None
        return description is not None and self._outlet.announce(watched, description)

    def _read_mappings(self, watched: Watched) -> bool:
        watched.wants_mappings, found = False, False
        room = MAX_ALL_MAPPINGS - sum(len(other.mappings) for other in self._watched)
        self.is_at = watched.pid
        for piece in () if watched.is_over else watched.new_mappings(max(room, 0)):
            self._outlet.send_about(watched, piece)
            found = True
        self.is_at = None
        if watched.mappings_cut:
            self._outlet.notice(
                "mappings",
                f"not all mappings of process {watched.pid} are recorded: the limits are "
                f"{MAX_MAPPINGS:,} for one process and {MAX_ALL_MAPPINGS:,} for all",
            )
        return found
