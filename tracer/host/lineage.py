"""Which pids belong to a job: the process, its threads, and all that they start."""

import contextlib
import os
import socket
import struct

from tracer.host import procfs

MAX_KNOWN = 1 << 17
_MAX_GENERATIONS = 4096
_NETLINK_CONNECTOR, _SO_RCVBUFFORCE = 11, 33
# A netlink header, a connector header for process events, and "listen".
_LISTEN = struct.pack("=IHHII IIIIHH I", 40, 3, 0, 0, 0, 1, 1, 0, 0, 4, 0, 1)
_EVENT = struct.Struct("=36xI12xiiii")  # what; for a fork, the parent's and child's tid and pid
_ACKNOWLEDGED, _FORK = 0, 1


def _parents(task: int) -> tuple[int, int] | None:
    """A thread's process and that one's parent."""
    try:
        with open(f"/proc/{task}/status", "rb") as status:
            facts = dict(line.partition(b":")[::2] for line in status.read(1024).split(b"\n"))
        return int(facts[b"Tgid"]), int(facts[b"PPid"])
    except (OSError, KeyError, ValueError):
        return None


def is_descendant(pid: int, ancestor: int) -> bool | None:
    """Whether this process or thread is `ancestor` or below it. None if it is gone or hidden."""
    if pid == ancestor:
        return True
    if (parents := _parents(pid)) is None:
        return None
    for _ in range(_MAX_GENERATIONS):
        if parents is None or ancestor in parents:
            break
        parents = _parents(parents[1])
    return parents is not None


def _tree(root: int) -> list[int]:
    """The threads of a process and of those below it now."""
    tasks, processes = list[int](), [root]
    while processes and len(tasks) < MAX_KNOWN // 2:
        process = processes.pop()
        with contextlib.suppress(OSError):
            for task in os.listdir(f"/proc/{process}/task"):
                tasks.append(int(task))
                with open(f"/proc/{process}/task/{task}/children", "rb") as children:
                    processes += map(int, children.read().split())
    return tasks


def orphans() -> set[int]:
    """Find the live processes of our group that started after us and outlived their parent."""
    found = set()
    for name in procfs.listing("/proc"):
        with contextlib.suppress(OSError):  # it has just exited
            if name.isdecimal() and _is_our_orphan(int(name)):
                found.add(int(name))
    return found


def _is_our_orphan(pid: int) -> bool:
    if pid == os.getpid() or os.getpgid(pid) != os.getpgrp():
        return False
    ours, theirs = procfs.read_stat(os.getpid()), procfs.read_stat(pid)
    if ours is None or theirs is None or not theirs.is_alive:
        return False
    # A start is in whole clock ticks, so the pid breaks a tie.
    is_younger = (theirs.start_ns, pid) > (ours.start_ns, os.getpid())
    is_adopted = theirs.parent not in (ours.parent, 0) and os.getpgid(theirs.parent) != ours.group
    return is_younger and is_adopted


def _listen() -> socket.socket | None:
    """The kernel's report of every fork, where it is built in and allowed."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as on_error:
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        forks = on_error.enter_context(socket.socket(socket.AF_NETLINK, kind, _NETLINK_CONNECTOR))
        with contextlib.suppress(PermissionError):
            forks.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 8 << 20)
        forks.bind((0, 1))
        forks.send(_LISTEN)
        while (event := _EVENT.unpack_from(forks.recv(256)))[0] != _ACKNOWLEDGED:
            pass
        if not event[1]:
            on_error.pop_all()
            return forks
    return None


class Family:
    """A process and, with `descendants`, all below it.

    /proc cannot tell of a child that has exited or that init has adopted, so with `follow`, forks
    are followed as they happen. Where they are not, a pid that is gone counts as one of ours.
    """

    def __init__(self, root: int, *, descendants: bool, follow: bool) -> None:
        self.forks = _listen() if follow else None
        self._root, self._descendants = root, descendants
        self._missed_none = self.forks is not None
        self._known = dict.fromkeys(_tree(root) if descendants else (), True)

    def close(self) -> None:
        if self.forks:
            self.forks.close()

    def follow(self, most: int) -> bool:
        """Take up to `most` reports. Returns whether more may wait."""
        for _ in range(most if self.forks else 0):
            assert self.forks
            try:
                what, _, parent, task, process = _EVENT.unpack_from(self.forks.recv(256))
            except BlockingIOError:
                return False
            except OSError:  # the socket overflowed
                self._missed_none = False
                continue
            if what == _FORK:
                self._note(task, self._verdict(parent if task == process else process))
        return self.forks is not None

    def includes(self, pid: int, *, is_thread: bool = False) -> bool:
        if pid == self._root:
            return True
        if not self._descendants:
            parents = _parents(pid) if is_thread else None
            return is_thread and (parents is None or parents[0] == self._root)
        if pid not in self._known:
            self.follow(MAX_KNOWN)
        return self._verdict(pid)

    def _verdict(self, pid: int) -> bool:
        if pid not in self._known:
            found = is_descendant(pid, self._root)
            self._note(pid, not self._missed_none if found is None else found)
        return self._known[pid]

    def _note(self, pid: int, is_ours: bool) -> None:
        if len(self._known) >= MAX_KNOWN:
            ours = [known for known, kept in self._known.items() if kept]
            self._known = dict.fromkeys(ours[-MAX_KNOWN // 2 :], True)
        self._known[pid] = is_ours

    def forget_strangers(self) -> None:
        """Without reports of forks, a stranger's pid may have become a child's."""
        if not self._missed_none:
            self._known = {pid: True for pid, is_ours in self._known.items() if is_ours}
