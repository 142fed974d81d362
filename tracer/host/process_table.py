"""Which processes a trace watches, and which of them a number from the driver means.

A process enters the table in one of four ways: it is the target; its folder appears in the driver's
sysfs and it belongs to the job; an event names it or one of its threads; or another source asks for
it. It stays in `living` until a look at /proc finds it gone, or finds a younger process under its
pid. It then moves to `exited`, from where the sampler takes it and records its exit.

The driver's events carry a pid on the host or, on Linux 7.2 and later, in the process's own
container. Its sysfs folders always carry the host's. So a process may be found under one number and
be renumbered when an event shows another. A number that could be two processes is left undescribed:
a wrong name is worse than none.

Only the sampler's thread changes the table, and nothing here waits for a process.
"""

import os
from collections.abc import Callable

from tracer.clock import now_ns
from tracer.host import counters, lineage, processes, procfs, strays
from tracer.host.counters import DriverCounters
from tracer.host.privileges import in_first_namespace
from tracer.host.watched import WatchedProcess
from tracer.records import ProcessExit, Record, TaskName

MAX_PROCESSES = 4096


class ProcessTable:
    """The processes of one trace. `target` is the job's first pid, or None for all processes."""

    def __init__(self, target: int | None) -> None:
        self.living: dict[int, WatchedProcess] = {}  # by the pid that records carry
        self.exited: list[WatchedProcess] = []
        self.is_full = False
        self.has_used_gpu = False  # whether any of its processes is known to have
        self.strays: set[int] = set()  # GPU processes that may have detached from the job
        self.sees_host_pids = in_first_namespace("pid")
        self.has_counters = os.path.isdir(counters.KFD_PROC)
        self._target_pid = target
        self._by_local_pid: dict[int, WatchedProcess] = {}
        self._in_sysfs: set[int] = set()
        self._known_gone: dict[int, None] = {}  # numbers whose exit is recorded, oldest first
        self.target = None if target is None else self._add_local(target)

    def discover(self, *, search_container: bool = False) -> bool:
        """Take in the processes that have opened /dev/kfd. Return whether their list changed.

        Inside a container the list does not say which are ours. With `search_container`, a new
        entry then starts a search of the job's own processes.
        """
        listed = counters.gpu_processes()
        if listed is None or listed == self._in_sysfs:
            return False
        arrived, left = listed - self._in_sysfs, self._in_sysfs - listed
        self._in_sysfs = listed
        for pid in left:
            watched = self._by_sysfs_pid(pid)
            if watched:
                if watched.identity is None:  # its folder was our only sign of it
                    watched.gone_ns = now_ns()
                self._check_alive(watched)
        for pid in sorted(arrived):
            watched = self._add_from_sysfs(pid)
            if watched:
                self._attach_counters(watched, pid)
        if arrived and search_container and not self.sees_host_pids and self._target_pid:
            for pid in processes.gpu_descendants(self._target_pid):
                self.add_worker(pid)
        return True

    def resolve(self, number: int) -> tuple[WatchedProcess | None, list[Record]]:
        """Find the process that an event's pid or thread id means. Also return what that shows."""
        self.has_used_gpu = True
        self.strays.discard(number)
        watched = self.living.get(number)
        if watched and self._check_alive(watched):
            watched.uses_gpu = True
            return watched, []
        if number not in self._in_sysfs:
            candidates = self._in_containers(number)
            if len(candidates) == 1:
                return self._renumber(candidates[0], number), []
            if candidates:
                return None, []
        pid = processes.process_of(number)
        if pid is None:
            return None, self._vanished(number)
        if pid == os.getpid() and pid != self._target_pid:
            return None, []
        watched = self._by_local_pid.get(pid)
        if watched is None:
            # In a container, a host's pid may by chance be that of some process of ours too.
            if not self.sees_host_pids and not processes.has_gpu_open(pid):
                return None, []
            watched = self._add_local(pid)
        if watched is None:
            return None, self._vanished(number)
        if self.sees_host_pids and pid in self._in_sysfs:
            self._attach_counters(watched, pid)
        if pid == number:
            return watched, []
        name = procfs.read_text(f"/proc/{number}/comm") or ""
        return watched, [TaskName(time_ns=now_ns(), pid=watched.pid, tid=number, name=name)]

    def add_worker(self, pid: int) -> WatchedProcess | None:
        """Watch a process of our own /proc that is known to use a GPU, though it may be gone."""
        self.has_used_gpu = True
        self.strays.discard(pid)
        watched = self._find_local(pid) or self._add_local(pid) or self._find_exited(pid)
        if watched is None and pid not in self._known_gone and processes.is_absent(pid):
            watched = WatchedProcess(pid)
            watched.local_pid = pid
            watched.gone_ns = now_ns()
            self.exited.append(watched)
            self._note_gone(pid)
        if watched is None:
            return None
        watched.uses_gpu = watched.records_mappings = True
        if self.sees_host_pids and pid in self._in_sysfs:
            self._attach_counters(watched, pid)
        return watched

    def add_bystander(self, pid: int, *, mappings: bool) -> None:
        """Watch a process that another source has named, such as the culprit of a stall."""
        watched = self._find_local(pid)
        if watched is None:
            watched = self._add_local(pid)
            if watched is None:
                return
            watched.uses_gpu = watched.records_mappings = False
        if mappings and not watched.records_mappings:
            watched.records_mappings = watched.mappings_are_due = True
            watched.pace.hurry()

    def renumber(self, local_pid: int, number: int) -> WatchedProcess | None:
        """Note that the driver calls this process of our container by another number."""
        if number == local_pid or number in self.living:
            return None
        watched = self._find_local(local_pid)
        if watched:
            self._attach_counters(self._renumber(watched, number), number)
            return watched
        watched = self._find_exited(local_pid)
        if watched:
            watched.pid = number
        return watched

    def alias_target(self, number: int, is_sure: Callable[[], bool]) -> None:
        """In a container, take an event's pid for the target's, if it `is_sure` to be no other."""
        target = self.target
        if not target or self.living.get(target.pid) is not target:
            return
        if target.pid != target.local_pid:
            return  # it has its number already
        if number in self.living or processes.has_gpu_open(number):
            return  # this driver uses our numbers
        is_no_thread = number in self._in_sysfs or not self.has_counters or not target.check_alive()
        if is_no_thread and is_sure():
            self._attach_counters(self._renumber(target, number), number)

    def sweep(self, *, everything: bool = False, until_ns: int | None = None) -> list[Record]:
        """Note who has gone, and read the counters of the rest."""
        found: list[Record] = []
        for watched in list(self.living.values()):
            if until_ns and now_ns() > until_ns:
                break
            readings = []
            if watched.counters:
                readings = watched.counters.read(watched.pid, everything=everything)
            # Asked afterwards: the folder may by now belong to another holder of the pid.
            if self._check_alive(watched):
                found += readings
        return found

    def _find_local(self, pid: int) -> WatchedProcess | None:
        watched = self._by_local_pid.get(pid)
        return watched if watched and self._check_alive(watched) else None

    def _find_exited(self, pid: int) -> WatchedProcess | None:
        return next((each for each in reversed(self.exited) if each.local_pid == pid), None)

    def _by_sysfs_pid(self, pid: int) -> WatchedProcess | None:
        if self.sees_host_pids and pid in self._by_local_pid:
            return self._by_local_pid[pid]
        return self.living.get(pid)

    def _add_from_sysfs(self, pid: int) -> WatchedProcess | None:
        """Return the process whose folder this is, if the trace is about it."""
        watched = self._by_sysfs_pid(pid)
        if watched and self._check_alive(watched):
            # In a container, a process that has not been renumbered matches only by chance.
            if self.sees_host_pids or watched.pid != watched.local_pid:
                return watched
            return None
        if not self.sees_host_pids:
            return self._add(WatchedProcess(pid)) if self._target_pid is None else None
        if pid == os.getpid():
            return None
        if not self._is_in_job(pid):
            self._note_stranger(pid)
            return None
        if os.path.exists(f"/proc/{pid}"):
            return self._add_local(pid)
        # Either /proc is mounted with hidepid, or the folder is about to go.
        if pid in self._known_gone:
            return None
        return self._add(WatchedProcess(pid))

    def _note_stranger(self, pid: int) -> None:
        root = self._target_pid
        if root and len(self.strays) < MAX_PROCESSES and strays.may_be_detached_from(pid, root):
            self.strays.add(pid)

    def _is_in_job(self, pid: int) -> bool:
        root = self._target_pid
        return root is None or lineage.is_descendant(pid, root) or lineage.is_orphan_of(pid, root)

    def _attach_counters(self, watched: WatchedProcess, sysfs_pid: int) -> None:
        if watched.gone_ns is None and not watched.counters:
            self.has_used_gpu = True
            watched.sysfs_pid = sysfs_pid
            watched.counters = DriverCounters(f"{counters.KFD_PROC}/{sysfs_pid}")
            watched.uses_gpu = watched.records_mappings = True

    def _vanished(self, number: int) -> list[Record]:
        """A process can stall on its way out and be gone before we look. It is not stuck."""
        is_sure = self.sees_host_pids and self.has_counters
        if not is_sure or number in self._known_gone or not processes.is_absent(number):
            return []
        self._note_gone(number)
        return [ProcessExit(time_ns=now_ns(), pid=number)]

    def _renumber(self, watched: WatchedProcess, number: int) -> WatchedProcess:
        del self.living[watched.pid]
        watched.pid = number
        self.living[number] = watched
        # All that was said of it must be said again under the new number.
        watched.inspections = 0
        watched.mappings_are_due = True
        if watched.counters:
            watched.counters.forget()
        return watched

    def _check_alive(self, watched: WatchedProcess) -> bool:
        """Look whether a process of `living` still lives, and move it to `exited` if not."""
        if watched.check_alive():
            return True
        del self.living[watched.pid]
        if watched.local_pid is not None:
            del self._by_local_pid[watched.local_pid]
        if watched.sysfs_pid is not None:
            self._in_sysfs.discard(watched.sysfs_pid)  # so that the pid's next holder is found
        self.exited.append(watched)
        self._note_gone(watched.pid)
        return False

    def _note_gone(self, number: int) -> None:
        self._known_gone[number] = None
        if len(self._known_gone) > MAX_PROCESSES:
            del self._known_gone[next(iter(self._known_gone))]

    def _in_containers(self, number: int) -> list[WatchedProcess]:
        """List the GPU processes that have this pid inside their containers."""
        return [
            watched
            for watched in self._by_local_pid.values()
            if watched.sysfs_pid and watched.namespace_pid == number and watched.local_pid != number
        ]

    def _add_local(self, pid: int) -> WatchedProcess | None:
        try:
            identity = processes.identify(pid)
        except OSError:
            return None
        if not identity or (not identity.alive and pid in self._known_gone):
            return None
        watched = self._add(WatchedProcess(pid, identity))
        if watched and not identity.alive:
            self._check_alive(watched)
        return watched

    def _add(self, watched: WatchedProcess) -> WatchedProcess | None:
        if len(self.living) >= MAX_PROCESSES:
            self.is_full = True
            return None
        if watched.pid in self.living:  # a container's process has this number already
            return None
        self._known_gone.pop(watched.pid, None)
        self.living[watched.pid] = watched
        if watched.local_pid is not None:
            self._by_local_pid[watched.local_pid] = watched
        return watched
