"""The rule that says which `StallCause` explains a stall. Every view charges stalls by it.

The driver stops a process's queues one GPU after another, so one cause stands for a stall on
each GPU, and each of those begins a moment after it. A stall is explained by the latest cause
that names its process, lies at most `MAX_LEAD_NS` before its start, and came after the previous
stall had ended. The last condition keeps a stall whose cause was lost from taking its
neighbour's. It also means that a second eviction in mid-stall explains nothing: the whole stall
is charged to what began it. A cause that names no process is used only where no other fits.

`find_cause` is the rule for sorted lists. `CauseMatcher` applies it to a stream, in which a long
stall comes after its cause and a short one may come before it.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from tracer.records.causes import StallCause

# The evicting task can be preempted, or wait for one GPU, before the next line is stamped.
MAX_LEAD_NS = 2_000_000_000
# A probe's clock is converted to the driver's, which can leave it this much ahead.
CLOCK_SLACK_NS = 20_000
# A stall whose end was lost is taken to be this long, so that it has used up its own cause.
SHORTEST_NS = 2 * CLOCK_SLACK_NS + 1
# In a live trace, a cause that has not come this long after its stall is not coming.
MAX_DELAY_NS = 5_000_000_000
MAX_KEPT = 200_000  # causes, and as many stalls that wait for one
_MAX_GPUS = 128

Item = TypeVar("Item")


def window(start_ns: int, previous_end_ns: int | None) -> tuple[int, int]:
    """Return the earliest and the latest time of a cause that can explain a stall."""
    earliest_ns = start_ns - MAX_LEAD_NS
    if previous_end_ns is not None and previous_end_ns <= start_ns:
        earliest_ns = max(earliest_ns, previous_end_ns - CLOCK_SLACK_NS)
    return earliest_ns, start_ns + CLOCK_SLACK_NS


def find_cause(times_ns: Sequence[int], start_ns: int, previous_end_ns: int | None) -> int | None:
    """Return the index, among the sorted times of one victim's causes, of a stall's cause."""
    earliest_ns, latest_ns = window(start_ns, previous_end_ns)
    index = bisect_right(times_ns, latest_ns) - 1
    if index >= 0 and times_ns[index] >= earliest_ns:
        return index
    return None


class _Waiting(NamedTuple, Generic[Item]):
    latest_ns: int
    earliest_ns: int
    item: Item


def _latest(waiting: _Waiting[Item]) -> int:
    return waiting.latest_ns


class CauseMatcher(Generic[Item]):
    """Matches the stalls and causes of one host, whichever of the two comes first.

    Give it the causes of a batch before the stalls, and each process's stalls in time order.
    `Item` is whatever the caller wants back when a stall's cause comes late. Memory is bounded:
    past `MAX_KEPT`, the oldest causes and waiting stalls are forgotten.
    """

    def __init__(self) -> None:
        self._times: dict[int | None, list[int]] = {}
        self._causes: dict[int | None, list[StallCause]] = {}
        self._waiting: dict[int, list[_Waiting[Item]]] = {}
        self._previous_ends: dict[tuple[int, int | None], int] = {}
        self._cause_count = 0
        self._waiting_count = 0

    def add_cause(self, cause: StallCause) -> list[Item]:
        """Keep a cause, and return the items of the stalls that were waiting for it."""
        if cause.time_ns is None:
            return []
        times = self._times.setdefault(cause.pid, [])
        index = bisect_right(times, cause.time_ns)
        times.insert(index, cause.time_ns)
        self._causes.setdefault(cause.pid, []).insert(index, cause)
        self._cause_count += 1
        if self._cause_count > MAX_KEPT:
            self._forget_old_causes()
        victims = list(self._waiting) if cause.pid is None else [cause.pid]
        return [item for pid in victims for item in self._release(pid, cause.time_ns)]

    def add_stall(
        self,
        pid: int,
        start_ns: int,
        duration_ns: int | None,
        *,
        gpu_id: int | None = None,
        item: Item | None = None,
    ) -> StallCause | None:
        """Return the cause of a stall that has ended, or None if it has not come.

        In that case `item`, if given, is kept, and comes back from `add_cause` or `give_up`.
        Give `gpu_id` for a `Stall` record, and leave it out for a process's merged stall.
        """
        cause = self.peek(pid, start_ns, gpu_id=gpu_id)
        previous_end_ns = self._previous_ends.pop((pid, gpu_id), None)
        self._previous_ends[pid, gpu_id] = start_ns + (
            SHORTEST_NS if duration_ns is None else duration_ns
        )
        if len(self._previous_ends) > MAX_KEPT:
            self._previous_ends = dict(islice(self._previous_ends.items(), MAX_KEPT // 2, None))
        if cause is None and item is not None:
            earliest_ns, latest_ns = window(start_ns, previous_end_ns)
            waiting = _Waiting(latest_ns, earliest_ns, item)
            insort(self._waiting.setdefault(pid, []), waiting, key=_latest)
            self._waiting_count += 1
            if self._waiting_count > MAX_KEPT:
                self._forget_old_stalls()
        return cause

    def peek(self, pid: int, start_ns: int, *, gpu_id: int | None = None) -> StallCause | None:
        """Return the cause of a stall that is still going on. This changes nothing."""
        previous_end_ns = self._previous_ends.get((pid, gpu_id))
        for victim in pid, None:
            index = find_cause(self._times.get(victim, ()), start_ns, previous_end_ns)
            if index is not None:
                return self._causes[victim][index]
        return None

    def give_up(self, now_ns: int | None = None) -> list[Item]:
        """Return the items that have waited `MAX_DELAY_NS` by `now_ns`, or all without a time."""
        items: list[Item] = []
        for pid, stalls in list(self._waiting.items()):
            count = len(stalls)
            if now_ns is not None:
                count = bisect_right(stalls, now_ns - MAX_DELAY_NS, key=_latest)
            items += (stall.item for stall in stalls[:count])
            del stalls[:count]
            if not stalls:
                del self._waiting[pid]
        self._waiting_count -= len(items)
        return items

    def _release(self, pid: int, time_ns: int) -> list[Item]:
        stalls = self._waiting.get(pid)
        if not stalls:
            return []
        first = bisect_left(stalls, time_ns, key=_latest)
        last = first + _MAX_GPUS  # it can explain only the next stall on each GPU
        near = stalls[first:last]
        stalls[first:last] = [stall for stall in near if stall.earliest_ns > time_ns]
        items = [stall.item for stall in near if stall.earliest_ns <= time_ns]
        self._waiting_count -= len(items)
        if not stalls:
            del self._waiting[pid]
        return items

    def _forget_old_causes(self) -> None:
        """Drop the older half of each victim's causes, or whole victims if each has only one."""
        for victim, times in self._times.items():
            count = len(times) // 2
            del times[:count], self._causes[victim][:count]
            self._cause_count -= count
        for victim in list(self._times):
            if self._cause_count <= MAX_KEPT * 3 // 4:
                break
            self._cause_count -= len(self._times.pop(victim))
            del self._causes[victim]

    def _forget_old_stalls(self) -> None:
        times = sorted(stall.latest_ns for stalls in self._waiting.values() for stall in stalls)
        self.give_up(times[len(times) // 2] + MAX_DELAY_NS)
