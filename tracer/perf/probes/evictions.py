"""Hits in, in time order; one `Eviction` for each stall out. No descriptors and no clock.

* The eviction probe fires once for each GPU. The hits of one thread, for one victim, are the
  same eviction until a GPU comes a second time.
* For host memory, the task that is running is the culprit. If invalidations are probed, that
  thread's last one is the memory that was hit.
* For the trigger "ttm" the running task is only a worker, which some task's wait on a fence set
  off. A waiter that is a program is the culprit. One that is a kernel thread is the GPU's
  scheduler, and the culprit is whoever last had a buffer moved out of the way.
"""

from collections import deque
from typing import NamedTuple

import attrs

from tracer.perf.probes import mechanisms
from tracer.perf.probes.hits import NOTIFIER_FIELDS, Hit, Point
from tracer.perf.probes.kernel_symbols import KernelSymbols
from tracer.records.kfd import EVICT_TRIGGERS

MAX_GAP_NS = 2_000_000_000  # between two hits that belong together
MAX_THREADS = 4096  # whose last hit is remembered
MAX_WAITS = 64
_KERNEL_ADDRESSES = 0xFF00_0000_0000_0000

# Where a tracepoint stands in for the eviction probe, the driver's frame tells the trigger.
_TRIGGER_FRAMES = {
    "amdgpu_hmm_invalidate_hsa": "userptr",
    "amdgpu_mn_invalidate_hsa": "userptr",
    "amdgpu_amdkfd_evict_userptr": "userptr",
    "svm_range_cpu_invalidate_pagetables": "svm",
    "evict_process_worker": "ttm",
}


@attrs.define(kw_only=True)
class Eviction:
    """Why a process's queues were stopped. `culprit` is the hit that caught the task at fault.

    `victim` is None where the probe could not tell. `follows_event` says that the probe fired
    after the driver had reported the eviction, and not just before.
    """

    time_ns: int
    victim: int | None
    trigger: str | None
    cause: str
    culprit: Hit
    follows_event: bool = False
    address: int | None = None
    size_bytes: int | None = None


@attrs.define(kw_only=True)
class Changes:
    """A run of invalidations of one victim's memory, from `start` up to `end`, by one task."""

    victim: int | None
    culprit_pid: int
    cause: str
    by_restore: bool
    first_ns: int
    last_ns: int
    start: int
    end: int
    count: int = 0


class _Group(NamedTuple):
    """The eviction that a thread last began, and the GPUs that it has reached."""

    time_ns: int
    victim_argument: int
    trigger_number: int
    gpus: set[int]


class _Invalidation(NamedTuple):
    time_ns: int
    victim: int | None
    start: int
    end: int
    changes: Changes


class Evictions:
    """Follows one trace's hits."""

    def __init__(self, symbols: KernelSymbols) -> None:
        self._symbols = symbols
        self._groups: dict[int, _Group] = {}
        self._invalidations: dict[int, _Invalidation] = {}
        self._changes: dict[tuple[int | None, int, bytes], Changes] = {}
        # For each wait that has not led to an eviction yet: its time, its cause and the culprit.
        self._waits: deque[tuple[int, str, Hit]] = deque(maxlen=MAX_WAITS)
        self._last_move: Hit | None = None

    def add(self, hit: Hit) -> Eviction | None:
        """Take the next hit, and return the eviction that it begins, if it begins one."""
        if hit.point is Point.EVICTION:
            return self._from_kprobe(hit)
        if hit.point is Point.TIMER:
            return self._from_timer(hit)
        if hit.point is Point.WAIT:
            self._add_wait(hit)
        elif hit.point is Point.MOVE:
            self._add_move(hit)
        else:
            self._add_invalidation(hit)
        return None

    def forget_invalidations(self) -> None:
        """Note that some were lost, so that a thread's last may not be the one that we saw."""
        self._invalidations.clear()

    def take_changes(self) -> list[Changes]:
        """Return the invalidations since the last call, but for those that began an eviction."""
        changes, self._changes = self._changes, {}
        return [each for each in changes.values() if each.count]

    def _from_kprobe(self, hit: Hit) -> Eviction | None:
        gpu, victim_argument, trigger_number = hit.arguments
        trigger_number &= 0xFFFFFFFF
        group = self._groups.get(hit.tid)
        if (
            group
            and (group.victim_argument, group.trigger_number) == (victim_argument, trigger_number)
            and gpu not in group.gpus
            and hit.time_ns - group.time_ns <= MAX_GAP_NS
        ):
            group.gpus.add(gpu)
            return None
        if len(self._groups) >= MAX_THREADS:
            self._groups.clear()
        self._groups[hit.tid] = _Group(hit.time_ns, victim_argument, trigger_number, {gpu})
        # Newer drivers pass a pointer to the victim's task, which the probe cannot follow.
        victim = None if victim_argument >= _KERNEL_ADDRESSES else victim_argument & 0x7FFFFFFF
        trigger = EVICT_TRIGGERS[trigger_number] if trigger_number < len(EVICT_TRIGGERS) else None
        return self._explain(hit, victim, trigger)

    def _from_timer(self, hit: Hit) -> Eviction | None:
        for frame in self._symbols.names(hit.chain):
            trigger = _TRIGGER_FRAMES.get(frame.partition(".")[0])
            if trigger:
                eviction = self._explain(hit, None, trigger)
                eviction.follows_event = True
                return eviction
        return None

    def _explain(self, hit: Hit, victim: int | None, trigger: str | None) -> Eviction:
        eviction = Eviction(
            time_ns=hit.time_ns, victim=victim, trigger=trigger, cause="unknown", culprit=hit
        )
        if trigger == "suspend":
            eviction.cause = "suspend"
        elif trigger == "ttm":
            while self._waits and hit.time_ns - self._waits[0][0] > MAX_GAP_NS:
                self._waits.popleft()
            if self._waits:
                _, eviction.cause, eviction.culprit = self._waits.pop()
        else:
            eviction.cause = mechanisms.classify(self._symbols.names(hit.chain))
            self._add_memory(eviction)
        return eviction

    def _add_memory(self, eviction: Eviction) -> None:
        last = self._invalidations.pop(eviction.culprit.tid, None)
        if last is None or eviction.time_ns - last.time_ns > MAX_GAP_NS:
            return
        if eviction.victim is None:
            eviction.victim = last.victim
        if last.victim in (None, eviction.victim):
            eviction.address, eviction.size_bytes = last.start, last.end - last.start
            last.changes.count -= 1

    def _add_wait(self, hit: Hit) -> None:
        cause = mechanisms.classify_waiter(self._symbols.names(hit.chain))
        culprit, move = hit, self._last_move
        if cause == "unknown" and move and hit.time_ns - move.time_ns <= MAX_GAP_NS:
            waits_for_move = hit.user is None or hit.tid == move.tid
            if waits_for_move:
                cause, culprit = "vram", move
        self._waits.append((hit.time_ns, cause, culprit))

    def _add_move(self, hit: Hit) -> None:
        if hit.arguments:
            makes_room = bool(hit.arguments[1] & 0xFF)  # amdgpu_bo_move's `evict`
        else:
            makes_room = any("evict" in frame for frame in self._symbols.names(hit.chain))
        if makes_room:
            self._last_move = hit

    def _add_invalidation(self, hit: Hit) -> None:
        if len(hit.fields) < NOTIFIER_FIELDS.size:
            return
        first, last, start, end, victim = NOTIFIER_FIELDS.unpack_from(hit.fields)
        # The change may be wider than the memory that the GPU has.
        start = max(start, first)
        end = max(min(end, last + 1), start)
        victim = victim or None
        key = victim, hit.pid, hit.chain
        if key not in self._changes:
            stack = self._symbols.names(hit.chain)
            self._changes[key] = Changes(
                victim=victim,
                culprit_pid=hit.pid,
                cause=mechanisms.classify(stack),
                by_restore=mechanisms.is_restore(stack),
                first_ns=hit.time_ns,
                last_ns=hit.time_ns,
                start=start,
                end=end,
            )
        changes = self._changes[key]
        changes.count += 1
        changes.last_ns = hit.time_ns
        changes.start, changes.end = min(changes.start, start), max(changes.end, end)
        if len(self._invalidations) >= MAX_THREADS:
            self._invalidations.clear()
        self._invalidations[hit.tid] = _Invalidation(hit.time_ns, victim, start, end, changes)
