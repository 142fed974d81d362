"""Which pids belong to a job: its first process, that one's threads, and all that they start."""

import contextlib
import os
import socket
import struct
from typing import NamedTuple

from tracer.files import forks
from tracer.host import procfs

MAX_KNOWN = 1 << 17
_MAX_GENERATIONS = 4096

# The kernel's process connector: linux/netlink.h, connector.h and cn_proc.h.
_NETLINK_CONNECTOR = 11
_SO_RCVBUFFORCE = 33
_SOCKET_BUFFER_BYTES = 8 << 20
_NLMSG_DONE = 3
_CN_IDX_PROC = _CN_VAL_PROC = _PROC_CN_MCAST_LISTEN = 1
_PROC_EVENT_NONE, _PROC_EVENT_FORK = 0, 1
_LISTEN = (
    struct.pack("=IHHII", 40, _NLMSG_DONE, 0, 0, 0)
    + struct.pack("=IIIIHH", _CN_IDX_PROC, _CN_VAL_PROC, 0, 0, 4, 0)
    + struct.pack("=I", _PROC_CN_MCAST_LISTEN)
)
_REPORT = struct.Struct("=36xI12xiiii")
_MAX_REPORT_BYTES = 256


class _Report(NamedTuple):
    """A message from the connector. An acknowledgement has its errno in `parent_tid`."""

    what: int
    parent_tid: int
    parent_pid: int
    child_tid: int
    child_pid: int


class _Owners(NamedTuple):
    process: int
    parent: int


def _owners(task: int) -> _Owners | None:
    """Return a thread's process and that one's parent, or None if it is gone or hidden."""
    status = procfs.read_value(f"/proc/{task}/status") or b""
    facts = {}
    for line in status.split(b"\n", 10)[:10]:
        name, _, value = line.partition(b":")
        facts[name] = value
    try:
        return _Owners(process=int(facts[b"Tgid"]), parent=int(facts[b"PPid"]))
    except (KeyError, ValueError):
        return None


def is_descendant(pid: int, ancestor: int) -> bool | None:
    """Whether this process or thread is `ancestor` or below it. None if it is gone or hidden."""
    if pid == ancestor:
        return True
    owners = _owners(pid)
    if owners is None:
        return None
    for _ in range(_MAX_GENERATIONS):
        if owners is None:
            return False
        if ancestor in owners:
            return True
        owners = _owners(owners.parent)
    return True


def _tasks_below(root: int) -> list[int]:
    """List the threads of a process, and of those below it now."""
    tasks: list[int] = []
    processes = [root]
    while processes and len(tasks) < MAX_KNOWN // 2:
        process = processes.pop()
        for task in procfs.listing(f"/proc/{process}/task"):
            tasks.append(int(task))
            children = procfs.read(f"/proc/{process}/task/{task}/children") or b""
            processes += map(int, children.split())
    return tasks


def is_orphan_of(pid: int, root: int) -> bool:
    """Whether a live process was started under `root`, and has outlived its own parent.

    /proc then no longer leads from it to `root`. It shows by being younger and in the same process
    group, while its new parent is not.
    """
    try:
        first, stat = procfs.read_stat(root), procfs.read_stat(pid)
        if first is None or stat is None or not stat.is_alive or stat.group != first.group:
            return False
        # A start is in whole clock ticks, so the pid breaks a tie.
        is_younger = (stat.start_ns, pid) > (first.start_ns, root)
        is_adopted = stat.parent not in (first.parent, 0) and os.getpgid(stat.parent) != first.group
    except OSError:  # it or its parent has just exited
        return False
    return is_younger and is_adopted


def orphans() -> set[int]:
    """Find the live processes that were started under us and have outlived their parent.

    If an older process shares our group without being our ancestor, as another job of the same
    script does, an orphan may as well be that one's. Then none is returned.
    """
    members = []
    for pid in procfs.pids():
        with contextlib.suppress(OSError):  # it has just exited
            if pid != os.getpid() and os.getpgid(pid) == os.getpgrp():
                members.append(pid)
    found = {pid for pid in members if is_orphan_of(pid, os.getpid())}
    if found and any(_is_older_stranger(pid) for pid in members):
        return set()
    return found


def _is_older_stranger(pid: int) -> bool:
    try:
        ours, theirs = procfs.read_stat(os.getpid()), procfs.read_stat(pid)
    except OSError:
        return False
    if ours is None or theirs is None or theirs.start_ns >= ours.start_ns:
        return False
    return not is_descendant(os.getpid(), pid)


def _receive(reports: socket.socket) -> _Report:
    return _Report._make(_REPORT.unpack_from(reports.recv(_MAX_REPORT_BYTES)))


def _listen() -> socket.socket | None:
    """Ask the kernel to report every fork. Return None where that is not built in or allowed."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as on_error:
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        reports = on_error.enter_context(socket.socket(socket.AF_NETLINK, kind, _NETLINK_CONNECTOR))
        with contextlib.suppress(PermissionError):
            reports.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _SOCKET_BUFFER_BYTES)
        reports.bind((0, _CN_IDX_PROC))
        reports.send(_LISTEN)
        answer = _receive(reports)
        while answer.what != _PROC_EVENT_NONE:
            answer = _receive(reports)
        if answer.parent_tid == 0:
            on_error.pop_all()
            return forks.private(reports)
    return None


class ProcessTree:
    """A process and, with `descendants`, all below it.

    /proc cannot tell of a child that has exited or that init has adopted, so with `follow`, forks
    are followed as they happen. Where they are not, a pid that is gone counts as one of ours.
    """

    def __init__(self, root: int, *, descendants: bool, follow: bool) -> None:
        self.fork_reports = _listen() if follow else None
        self._root = root
        self._descendants = descendants
        self._saw_every_fork = self.fork_reports is not None
        self._is_ours: dict[int, bool] = {}
        if descendants:
            self._is_ours = dict.fromkeys(_tasks_below(root), True)

    def close(self) -> None:
        if self.fork_reports:
            self.fork_reports.close()
            self.fork_reports = None

    def follow(self, most: int) -> bool:
        """Take up to `most` reports of forks. Return whether more may wait."""
        if self.fork_reports is None:
            return False
        for _ in range(most):
            try:
                report = _receive(self.fork_reports)
            except BlockingIOError:
                return False
            except OSError:  # the socket overflowed
                self._saw_every_fork = False
                continue
            if report.what == _PROC_EVENT_FORK:
                is_thread = report.child_tid != report.child_pid
                creator = report.child_pid if is_thread else report.parent_pid
                self._note(report.child_tid, self._verdict(creator))
        return True

    def includes(self, pid: int, *, is_thread: bool = False) -> bool:
        """Whether this process, or with `is_thread` this thread, belongs to the tree."""
        if pid == self._root:
            return True
        if self._descendants:
            if pid not in self._is_ours:
                self.follow(MAX_KNOWN)
            return self._verdict(pid)
        if not is_thread:
            return False
        owners = _owners(pid)
        return owners is None or owners.process == self._root

    def forget_strangers(self) -> None:
        """Without reports of every fork, a stranger's pid may have become a child's."""
        if not self._saw_every_fork:
            self._is_ours = {pid: True for pid, is_ours in self._is_ours.items() if is_ours}

    def _verdict(self, pid: int) -> bool:
        if pid not in self._is_ours:
            is_ours = is_descendant(pid, self._root)
            if is_ours is None:
                is_ours = not self._saw_every_fork
            self._note(pid, is_ours)
        return self._is_ours[pid]

    def _note(self, pid: int, is_ours: bool) -> None:
        if len(self._is_ours) >= MAX_KNOWN:
            ours = [known for known, kept in self._is_ours.items() if kept]
            self._is_ours = dict.fromkeys(ours[-MAX_KNOWN // 2 :], True)
        self._is_ours[pid] = is_ours
