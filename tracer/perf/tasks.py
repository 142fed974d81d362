"""The names and mappings that perf's rings do not report.

Those that existed before sampling began come from /proc. A new thread has its parent's name.
"""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import islice

from tracer.clock import now_ns
from tracer.host import processes, procfs
from tracer.perf.decoder import Fork
from tracer.records import Record, TaskName
from tracer.text import decode

MAX_NAMES = 100_000
MAX_EXISTING = 200_000


def _name(pid: int, tid: int) -> str | None:
    raw = procfs.read_value(f"/proc/{pid}/task/{tid}/comm")
    return None if raw is None else decode(raw.removesuffix(b"\n"))


def _describe(pid: int) -> Iterator[Record]:
    time_ns = now_ns()
    for tid in map(int, procfs.listing(f"/proc/{pid}/task")):
        name = _name(pid, tid)
        if name is not None:
            yield TaskName(time_ns=time_ns, pid=pid, tid=tid, name=name, cause="existing")
    with contextlib.suppress(OSError):  # it has exited, or is another user's
        for line in processes.mapping_lines(pid):
            yield processes.parse_mapping(line, pid, time_ns)


def existing(pid: int | None) -> list[Record]:
    """Return at most MAX_EXISTING names and mappings of one process, or with None of all.

    This blocks for as long as a process's address space is locked.
    """
    pids = [pid] if pid else [int(name) for name in procfs.listing("/proc") if name.isdecimal()]
    return list(islice((record for each in pids for record in _describe(each)), MAX_EXISTING))


class Names:
    """The latest name of each thread. The oldest are forgotten, and then read from /proc."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    def follow(self, changes: Iterable[Record | Fork]) -> Iterator[Record]:
        """Yield the records in time order, with each fork as a `TaskName`."""
        for change in sorted(changes, key=lambda change: change.time_ns or 0):
            record = self._named(change) if isinstance(change, Fork) else change
            if isinstance(record, TaskName):
                self._names.pop(record.tid, None)
                self._names[record.tid] = record.name
                if len(self._names) > MAX_NAMES:
                    self._names = dict(islice(self._names.items(), MAX_NAMES // 2, None))
            yield record

    def _named(self, fork: Fork) -> TaskName:
        name = self._names.get(fork.parent_tid) or _name(fork.pid, fork.tid) or ""
        return TaskName(
            time_ns=fork.time_ns,
            pid=fork.pid,
            tid=fork.tid,
            name=name,
            cause="fork",
            parent_pid=fork.parent_pid,
        )
