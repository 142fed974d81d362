"""The counter lifecycle as an object: register, acquire, start, query, stop, release."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterable
from typing import Self

from tracer.errors import UnavailableError
from tracer.perf import counting, syscall
from tracer.perf.descriptors import Scope
from tracer.perf.names import parse
from tracer.records import Counter


def _release(held: counting.Counting, owner: int) -> None:
    try:
        # A forked child shares the events. Its copies of the descriptors would keep them running
        # after the owner's were closed, and it must not stop them for the owner.
        if held.running and os.getpid() == owner:
            with contextlib.suppress(UnavailableError):
                held.stop()
    finally:
        held.close()


class CounterSet:
    """Counters for the calling process, another `pid`, or `all_processes`. Threads may share one.

    `names` are events as perf spells them, such as "page-faults" or "{cycles,instructions}". A
    malformed one is a ValueError, and one that this machine lacks an UnavailableError.

    Making one checks the names and opens nothing. Entering `with` acquires the counters, and
    leaving it stops and releases them. Every step may be repeated without harm.

    With `exclusive`, the counters are pinned to the hardware, and `start` or `query` raises
    UnavailableError if others have taken it. Otherwise they take turns where it is short.
    """

    def __init__(
        self,
        names: str | Iterable[str],
        *,
        pid: int | None = None,
        all_processes: bool = False,
        exclusive: bool = False,
    ) -> None:
        if pid is not None and all_processes:
            raise ValueError("give only one of pid and all_processes")
        if pid is not None and not 0 < pid < 1 << 31:
            raise ValueError(f"{pid} is not a process id")
        pinned = syscall.PINNED if exclusive else 0
        self._groups = [
            (leader._replace(flags=leader.flags | pinned), *others)
            for leader, *others in parse(names)
        ]
        counting.check_limits(self._groups)
        self._pid, self._all_processes = pid, all_processes
        self._lock = threading.RLock()
        self._held: counting.Counting | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The keys of `query`, with lists, groups and wildcards spelled out."""
        return tuple(event.name for group in self._groups for event in group)

    @property
    def user_only(self) -> tuple[str, ...]:
        """The acquired counters that leave out kernel mode, because it is not allowed."""
        return tuple(self._held.descriptors.user_only) if self._held else ()

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *details: object) -> None:
        self.release()

    def acquire(self) -> None:
        """Open every counter, stopped and at zero, or raise UnavailableError and hold none."""
        with self._lock:
            if not self._held:
                scope = Scope(None if self._all_processes else self._pid or os.getpid())
                self._held = counting.Counting(self._groups, scope)
                self._release = weakref.finalize(self, _release, self._held, os.getpid())

    def _acquired(self) -> counting.Counting:
        if not self._held:
            raise ValueError("the counters are not acquired: use `with`, or call acquire() first")
        return self._held

    def start(self) -> None:
        """Start every counter, or raise UnavailableError and leave none running. Counts go on."""
        with self._lock:
            if not self._acquired().running:
                self._acquired().start()

    def query(self) -> dict[str, Counter]:
        """Return each counter's reading, running or stopped. `delta` is since the last query."""
        with self._lock:
            held = self._acquired()
            readings = held.read()
            if held.evicted:
                raise counting.taken(held.evicted[0])
            return {reading.name: reading for reading in readings}

    def stop(self) -> None:
        """Stop every counter. They can still be queried, or started again."""
        with self._lock:
            if self._held:
                self._held.stop()

    def release(self) -> None:
        """Stop the counters and give them back. The set may be acquired again."""
        with self._lock:
            if self._held:
                self._held = None
                self._release()
