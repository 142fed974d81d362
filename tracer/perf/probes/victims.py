"""Joins evictions from the probes to the driver's own events. No descriptors and no clock.

The probes see every process on the machine, and a trace may want only one job. The driver's
events say which victims the trace is about. They also name the victim where a probe could not:
it is the one whose event is nearest in time, on the side where that probe fires.
"""

from collections import deque
from collections.abc import Callable

import attrs

from tracer.perf.probes.evictions import MAX_GAP_NS, Eviction
from tracer.records import QueueEvict, QueueRestore
from tracer.records.batch import Batch

MAX_EVENTS = 4096
MAX_VICTIMS = 4096
MAX_WAITING = 1024
_CLOCK_SLACK_NS = 20_000


@attrs.define
class _Event:
    time_ns: int
    pid: int
    gpu_id: int
    trigger: str
    is_explained: bool = False


class Victims:
    """Holds evictions until their events have come. `wants(pid)` is the trace's choice.

    `has_dropped` is set when an eviction had to be given up for lack of room.
    """

    def __init__(self, wants: Callable[[int], bool]) -> None:
        self.has_dropped = False
        self._wants = wants
        self._events: deque[_Event] = deque(maxlen=MAX_EVENTS)
        self._is_wanted: dict[int, bool] = {}
        self._waiting: list[Eviction] = []

    @property
    def is_waiting(self) -> bool:
        """Whether some eviction's event has not come yet."""
        return bool(self._waiting)

    def see(self, batch: Batch) -> bool:
        """Take note of the driver's events, and say whether an eviction is among them."""
        for kind in QueueRestore, QueueEvict:
            if kind in batch.tables:
                if len(self._is_wanted) >= MAX_VICTIMS:
                    self._is_wanted.clear()
                # Ask now, since a process that has exited can no longer be placed in the job.
                pids = set(batch.tables[kind].numbers("pid"))
                self._is_wanted.update((pid, self._wants(pid)) for pid in pids)
        table = batch.tables.get(QueueEvict)
        if table is None:
            return False
        for event in table.slice(max(table.length - MAX_EVENTS, 0), table.length).records():
            self._events.append(_Event(event.time_ns, event.pid, event.gpu_id, event.trigger))
        return True

    def is_wanted(self, pid: int | None) -> bool:
        """Whether the trace has had a stall of this process. An unknown one may be any."""
        return pid is None or self._is_wanted.get(pid, False)

    def add(self, eviction: Eviction) -> None:
        """Hold an eviction for `take`."""
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append(eviction)
        else:
            self.has_dropped = True

    def take(self, now_ns: int) -> list[Eviction]:
        """Return the evictions of wanted victims. One whose event never comes is dropped."""
        waiting, self._waiting = self._waiting, []
        joined = []
        for eviction in waiting:
            if self._join(eviction):
                if self.is_wanted(eviction.victim):
                    joined.append(eviction)
            elif now_ns - eviction.time_ns < MAX_GAP_NS:
                self._waiting.append(eviction)
        return joined

    def _join(self, eviction: Eviction) -> bool:
        """Give an eviction its victim and its time, or say that its event has not come."""
        if eviction.victim is not None and eviction.trigger != "suspend":
            return eviction.victim in self._is_wanted
        events = [
            event
            for event in self._events
            if not event.is_explained
            and eviction.trigger in (None, event.trigger)
            and eviction.victim in (None, event.pid)
            and _is_near(eviction, event)
        ]
        if not events:
            return False
        events.sort(key=lambda event: abs(event.time_ns - eviction.time_ns))
        victim = events[0].pid
        nearest_on_gpu: dict[int, _Event] = {}
        for event in events:
            if event.pid == victim:
                nearest_on_gpu.setdefault(event.gpu_id, event).is_explained = True
        eviction.victim = victim
        eviction.time_ns = min(event.time_ns for event in nearest_on_gpu.values())
        return True


def _is_near(eviction: Eviction, event: _Event) -> bool:
    lead_ns = event.time_ns - eviction.time_ns
    if eviction.follows_event:
        lead_ns = -lead_ns
    elif eviction.trigger == "suspend":
        # The hit is read after the sleep, and converting its clock then adds all of the sleep.
        return lead_ns <= MAX_GAP_NS
    return -_CLOCK_SLACK_NS <= lead_ns <= MAX_GAP_NS
