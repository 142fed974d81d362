"""Which processes a trace watches, and which of them a number from the driver means.

The driver's events carry a pid on the host or, on Linux 7.2 and later, in the process's own
container. Its sysfs folders always carry the host's. A number that could be two processes is left
undescribed: a wrong name is worse than none.
"""

import os
from collections.abc import Callable

from tracer.clock import now_ns
from tracer.host import counters, processes, procfs
from tracer.host.counters import DriverCounters
from tracer.host.lineage import is_descendant
from tracer.host.privileges import in_first_namespace
from tracer.host.watched import Watched
from tracer.records import ProcessExit, Record, TaskName

MAX_PROCESSES = 4096


class Roster:
    """Only one thread at a time may call its methods. None of them waits for a process."""

    def __init__(self, target: int | None) -> None:
        self.living: dict[int, Watched] = {}  # by the pid that records carry
        self.leavers: list[Watched] = []  # gone, and not yet taken by the caller
        self.is_full = False
        self.sees_host_pids = in_first_namespace("pid")
        self.has_counters = os.path.isdir(counters.KFD_PROC)
        self._target_pid = target
        self._by_local: dict[int, Watched] = {}
        self._listed: set[int] = set()
        self._settled: dict[int, None] = {}  # numbers whose exit has been recorded, oldest first
        self.target = None if target is None else self._add_local(target)

    def discover(self) -> bool:
        """Take in the processes that have opened /dev/kfd. Returns whether the list changed."""
        listed = counters.gpu_processes()
        if listed is None or listed == self._listed:
            return False
        fresh, left, self._listed = listed - self._listed, self._listed - listed, listed
        for pid in left:
            if watched := self._by_sysfs(pid):
                if watched.local is None:
                    watched.gone_ns = now_ns()
                self._lives(watched)
        for pid in sorted(fresh):
            self._attach(self._discovered(pid), pid)
        return True

    def _by_sysfs(self, pid: int) -> Watched | None:
        return (self._by_local.get(pid) if self.sees_host_pids else None) or self.living.get(pid)

    def _discovered(self, pid: int) -> Watched | None:
        if (watched := self._by_sysfs(pid)) and self._lives(watched):
            is_known = self.sees_host_pids or watched.pid != watched.local
            return watched if is_known else None
        if not self.sees_host_pids:
            return self._add(Watched(pid)) if self._target_pid is None else None
        if pid == os.getpid():
            return None
        if self._target_pid is not None and not is_descendant(pid, self._target_pid):
            return None
        if os.path.exists(f"/proc/{pid}"):
            return self._add_local(pid)
        # Either /proc is mounted with hidepid, or the folder is about to go.
        return None if pid in self._settled else self._add(Watched(pid))

    def _attach(self, watched: Watched | None, sysfs: int) -> None:
        if watched and watched.gone_ns is None and not watched.counters:
            watched.sysfs, watched.records_mappings = sysfs, True
            watched.counters = DriverCounters(f"{counters.KFD_PROC}/{sysfs}")

    def resolve(self, number: int) -> tuple[Watched | None, list[Record]]:
        """The process that an event's pid or thread id means, and what that shows."""
        if (watched := self.living.get(number)) and self._lives(watched):
            return watched, []
        if number not in self._listed and (inside := self._in_containers(number)):
            return (self._renumber(inside[0], number) if len(inside) == 1 else None), []
        pid = processes.process_of(number)
        if pid is None:
            return None, self._vanished(number)
        if pid == os.getpid() != self._target_pid:
            return None, []
        if not (watched := self._by_local.get(pid)):
            # In a container, a host's pid may by chance be that of some process of ours too.
            if not self.sees_host_pids and not processes.has_open(pid, "/dev/kfd"):
                return None, []
            if not (watched := self._add_local(pid)):
                return None, self._vanished(number)
        if self.sees_host_pids and pid in self._listed:
            self._attach(watched, pid)
        if pid == number:
            return watched, []
        name = procfs.read_text(f"/proc/{number}/comm") or ""
        return watched, [TaskName(time_ns=now_ns(), pid=watched.pid, tid=number, name=name)]

    def add_bystander(self, pid: int, *, mappings: bool) -> None:
        """Watch a process that another source has named, such as the culprit of a stall."""
        watched = self._by_local.get(pid)
        if watched is None or not self._lives(watched):
            watched = self._add_local(pid)
            if watched is None:
                return
            watched.records_mappings = False
        watched.records_mappings |= mappings

    def _vanished(self, number: int) -> list[Record]:
        """A process can stall on its way out and be gone before we look. It is not stuck."""
        is_sure = self.sees_host_pids and self.has_counters
        if not is_sure or number in self._settled or not processes.is_absent(number):
            return []
        self._settle(number)
        return [ProcessExit(time_ns=now_ns(), pid=number)]

    def alias_target(self, number: int, is_sure: Callable[[], bool]) -> None:
        """In a container, learn the target's pid on the host from an event, if it is its own."""
        target = self.target
        if not target or self.living.get(target.pid) is not target or target.pid != target.local:
            return
        if number == target.pid or processes.has_open(number, "/dev/kfd"):
            return  # this driver uses our numbers
        is_no_thread = number in self._listed or not self.has_counters or not target.check()
        if is_no_thread and is_sure():
            self._attach(self._renumber(target, number), number)

    def _renumber(self, watched: Watched, number: int) -> Watched:
        del self.living[watched.pid]
        watched.pid, self.living[number] = number, watched
        watched.inspections, watched.wants_mappings = 0, True
        if watched.counters:
            watched.counters.forget()
        return watched

    def sweep(self, *, everything: bool = False, until_ns: int | None = None) -> list[Record]:
        """Note who has gone, and read the counters of the rest."""
        found: list[Record] = []
        for watched in list(self.living.values()):
            if until_ns and now_ns() > until_ns:
                break
            source = watched.counters
            read = source.read(watched.pid, everything=everything) if source else []
            # Asked afterwards: the folder may by now belong to another holder of the pid.
            if self._lives(watched):
                found += read
        return found

    def _lives(self, watched: Watched) -> bool:
        if watched.check():
            return True
        del self.living[watched.pid]
        if watched.local is not None:
            del self._by_local[watched.local]
        if watched.sysfs is not None:
            self._listed.discard(watched.sysfs)  # so that another holder of the pid is found
        self.leavers.append(watched)
        self._settle(watched.pid)
        return False

    def _settle(self, number: int) -> None:
        self._settled[number] = None
        if len(self._settled) > MAX_PROCESSES:
            del self._settled[next(iter(self._settled))]

    def _in_containers(self, number: int) -> list[Watched]:
        return [
            watched
            for watched in self._by_local.values()
            if watched.inner_pid == number != watched.local and watched.sysfs
        ]

    def _add_local(self, pid: int) -> Watched | None:
        try:
            identity = processes.identify(pid)
        except OSError:
            return None
        if not identity or (not identity.alive and pid in self._settled):
            return None
        watched = self._add(Watched(pid, identity))
        if watched and not identity.alive:
            self._lives(watched)
        return watched

    def _add(self, watched: Watched) -> Watched | None:
        if len(self.living) >= MAX_PROCESSES:
            self.is_full = True
            return None
        if watched.pid in self.living:  # a container's process has this number already
            return None
        self._settled.pop(watched.pid, None)
        self.living[watched.pid] = watched
        if watched.local is not None:
            self._by_local[watched.local] = watched
        return watched
