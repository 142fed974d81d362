"""The thread that reads each process's environment and mappings.

Both wait for the process's address-space lock, which is held for seconds in just the situations
that we are there to explain. So nothing else is done here, and nothing waits for this.
"""

import math
import threading
import time

from tracer.clock import now_ns
from tracer.host.pace import Budget
from tracer.host.sender import Sender
from tracer.host.watched import MAX_MAPPINGS, WatchedProcess
from tracer.text import MILLISECOND_NS, SECOND_NS

MAX_ALL_MAPPINGS = 500_000  # what is remembered of each takes about 70 bytes
# A process is still loading libraries and allocating for about this long.
YOUTH_NS = 10 * SECOND_NS
# While events keep coming, a process whose mappings stay the same is read this often, in seconds.
STORM_GAP = 2.0
# An event after this much silence has the mappings read at once.
QUIET_NS = 250 * MILLISECOND_NS
LAST_READINGS_SECONDS = 0.2
_LONGEST_WAIT = 3600


class Inspector:
    """Of its methods, only `run` is for its own thread. `reading` is the pid that it is at."""

    def __init__(self, sender: Sender) -> None:
        self.reading: int | None = None
        self._sender = sender
        self._watched: list[WatchedProcess] = []
        self._budget = Budget(share=0.01, burst=0.5)
        self._wake = threading.Event()
        self._is_stopping = False

    def update(self, watched: list[WatchedProcess]) -> None:
        """Set the processes to inspect."""
        if watched != self._watched:
            self._watched = watched
            self._wake.set()

    def had_event(self, watched: WatchedProcess) -> None:
        """Read its mappings soon: an event may name an address that was mapped a moment ago."""
        now, gap_before = now_ns(), watched.pace.gap
        if now - watched.event_ns > QUIET_NS:
            watched.pace.hurry()
        else:
            watched.pace.hurry(STORM_GAP)
        watched.event_ns = now
        watched.records_mappings = watched.mappings_are_due = True
        if watched.pace.gap < gap_before or not watched.inspections:
            self._wake.set()

    def stop(self) -> None:
        """Have `run` take its last readings and return."""
        self._is_stopping = True
        self._wake.set()

    def run(self) -> None:
        """Read until `stop` is called."""
        while not self._is_stopping:
            self._wake.clear()
            wait = self._step()
            if wait > 0 and not self._is_stopping:
                self._wake.wait(min(wait, _LONGEST_WAIT))
        until = time.monotonic() + LAST_READINGS_SECONDS
        for watched in sorted(self._watched, key=lambda watched: watched.inspections):
            if watched.mappings_are_due and time.monotonic() < until:
                self._describe(watched)
                self._read_mappings(watched)

    def _step(self) -> float:
        """Do one thing, or return how many seconds there is nothing to do."""
        visible = [watched for watched in self._watched if watched.identity]
        if not visible:
            return math.inf
        # Names come first and at any price: the process may be about to exit.
        unnamed = [watched for watched in visible if not watched.inspections]
        if unnamed:
            for watched in unnamed:
                self._describe(watched)
            return 0
        watched = min(visible, key=lambda watched: watched.pace.due)
        now, cpu = time.monotonic(), time.thread_time()
        wait = max(watched.pace.due, self._budget.due) - now
        if wait > 0:
            return wait
        found = self._describe(watched)
        if watched.mappings_are_due:
            found |= self._read_mappings(watched)
        watched.pace.looked(now, found=found)
        assert watched.identity
        if now_ns() - watched.identity.start_ns < YOUTH_NS:
            watched.mappings_are_due = True
        elif not watched.mappings_are_due and now_ns() - watched.event_ns > YOUTH_NS:
            watched.pace.relax()
        self._budget.spend(now, time.thread_time() - cpu)
        return 0

    def _describe(self, watched: WatchedProcess) -> bool:
        """Read who it is. Return whether that was news."""
        watched.inspections += 1
        if watched.is_over:
            return False
        self.reading = watched.pid
        description = watched.inspect()
        self.reading = None
        return description is not None and self._sender.describe(watched, description)

    def _read_mappings(self, watched: WatchedProcess) -> bool:
        """Read its mappings. Return whether any was new."""
        watched.mappings_are_due = False
        if watched.is_over:
            return False
        room = MAX_ALL_MAPPINGS - sum(len(other.mapping_hashes) for other in self._watched)
        found = False
        self.reading = watched.pid
        for piece in watched.new_mappings(max(room, 0)):
            self._sender.send_about(watched, piece)
            found = True
        self.reading = None
        if watched.mappings_cut:
            self._sender.notice(
                "mappings",
                f"not all mappings of process {watched.pid} are recorded: the limits are "
                f"{MAX_MAPPINGS:,} for one process and {MAX_ALL_MAPPINGS:,} for all",
            )
        return found
