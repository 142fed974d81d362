"""Opening events on every thread or CPU that they need, and switching them: all or nothing."""

import contextlib
import errno
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracer.errors import UnavailableError, from_os_error
from tracer.perf import events, pmus, refusals, syscall
from tracer.perf.events import Event, Group
from tracer.perf.syscall import Mode

ATTACH_TRIES = 4
ANY = -1  # perf_event_open's word for every task, every CPU, or no group
MISSED_THREADS = (
    "the process was starting threads while perf attached to it, so some may be missed: "
    "launch it under the tracer to be sure"
)


class Scope(NamedTuple):
    """Whom to watch: a process, or with a `pid` of None the whole machine.

    `held` says that the process is a command that waits to exec, and is watched from then on.
    """

    pid: int | None
    held: bool = False


class Opened:
    """One event's descriptors, and the CPU of each, which is -1 for any.

    An event that `leads` its group is the one that is switched on and off.
    """

    def __init__(self, event: Event, *, leads: bool, waits_for_exec: bool) -> None:
        self.event = event
        self.leads = leads
        self.waits_for_exec = waits_for_exec
        self.fds: list[int] = []
        self.cpus: list[int] = []


def _threads(pid: int) -> set[int]:
    try:
        return set(map(int, os.listdir(f"/proc/{pid}/task")))
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return {pid}  # opening it will say what is wrong


def _has_user_part(event: Event) -> bool:
    """Whether an event means anything in user mode alone. Others would count 0, with no error."""
    is_generic = event.type in (events.SOFTWARE, events.HARDWARE, events.CACHE, events.RAW)
    return (is_generic or event.pmu.startswith(("cpu", "arm"))) and not (
        event.machine_wide or event.is_software(*events.SCHEDULING)
    )


class Descriptors:
    """Events, opened and disabled. `mode` says how each is used. The owner calls `close`.

    `user_only` names those that may see only user mode, though their names did not ask for that.
    `missed_threads` says that threads were starting too fast to be sure of having all of them.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        scope: Scope,
        mode: Callable[[Event], Mode],
        *,
        sampling: bool = False,
    ) -> None:
        self.opened: list[Opened] = []
        self.user_only: list[str] = []
        self.missed_threads = False
        self._scope, self._mode, self._sampling = scope, mode, sampling
        try:
            self._attach(groups)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise self._refusal(groups[0][0], error) from error
            raise

    def _refusal(self, event: Event, error: OSError) -> UnavailableError:
        pid = None if event.machine_wide else self._scope.pid
        reason = refusals.cause(error, event, pid, sampling=self._sampling)
        return refusals.refusal(event, reason, sampling=self._sampling)

    def _attach(self, groups: Sequence[Group]) -> None:
        # A thread that starts meanwhile may or may not have inherited an event. Opening it too
        # could count it twice, so we start again.
        pid = self._scope.pid
        for _ in range(ATTACH_TRIES):
            self.close()
            if pid is None:
                threads = {ANY}
            elif self._scope.held:
                threads = {pid}
            else:
                threads = _threads(pid)
            for group in groups:
                self._open_group(group, sorted(threads))
            if pid is None or self._scope.held or _threads(pid) <= threads:
                return
        self.missed_threads = True

    def _open_group(self, group: Group, threads: list[int]) -> None:
        leader = group[0]
        if leader.machine_wide:
            threads = [ANY]
        cpus: Sequence[int] = [ANY]
        if self._sampling or threads == [ANY]:  # an inherited event can be mapped only on one CPU
            cpus = leader.cpus or pmus.online_cpus()
        held = self._scope.held and not leader.machine_wide
        members = [
            Opened(event, leads=place == 0, waits_for_exec=held)
            for place, event in enumerate(group)
        ]
        self.opened += members
        for thread in threads:
            for cpu in cpus:
                self._open_at(members, thread, cpu)
        for member in members:
            if not member.fds:
                raise self._refusal(member.event, ProcessLookupError(errno.ESRCH, "gone"))

    def _open_at(self, members: list[Opened], thread: int, cpu: int) -> None:
        leader_fd = ANY
        for member in members:
            try:
                member.fds.append(self._open_one(member, thread, cpu, leader_fd))
            except ProcessLookupError:  # the thread has exited
                return
            except OSError as error:
                narrowed = member.event.name in self.user_only
                failure, event = error, member.event
                if narrowed and error.errno == errno.EINVAL and not refusals.exceeded_rate(event):
                    # Its PMU cannot tell the modes apart.
                    failure = PermissionError(errno.EACCES, "refused")
                    event = event._replace(flags=event.flags & ~syscall.USER_ONLY)
                # Finding out the cause takes descriptors too.
                self.close()
                raise self._refusal(event, failure) from error
            member.cpus.append(cpu)
            leader_fd = members[0].fds[-1]

    def _open_one(self, member: Opened, thread: int, cpu: int, leader_fd: int) -> int:
        mode = self._mode(member.event)
        flags = mode.flags
        if thread != ANY:
            flags |= syscall.INHERIT
        if member.leads:  # the others run whenever it does
            flags |= syscall.DISABLED
            if member.waits_for_exec:
                flags |= syscall.ENABLE_ON_EXEC
        event, mode = member.event, mode._replace(flags=flags)
        try:
            return syscall.open_event(syscall.pack(event, mode), thread, cpu, leader_fd)
        except PermissionError:
            if event.has_levels or thread == ANY or member.fds or not _has_user_part(event):
                raise
        # Kernel mode is not allowed, so try again without it.
        member.event = event._replace(flags=event.flags | syscall.USER_ONLY, has_levels=True)
        self.user_only.append(event.name)
        return syscall.open_event(syscall.pack(member.event, mode), thread, cpu, leader_fd)

    def enable(self, only: Sequence[Opened] | None = None) -> None:
        """Start what does not wait for an exec. If one fails, none is left running."""
        for opened in only or self.opened:
            if not opened.leads or opened.waits_for_exec:
                continue
            try:
                for fd in opened.fds:
                    syscall.control(fd, syscall.ENABLE)
            except OSError as error:
                with contextlib.suppress(UnavailableError):
                    self.disable()
                what = f"cannot start {opened.event.name}"
                raise from_os_error(UnavailableError, what, error) from error

    def disable(self) -> None:
        """Stop every event. A failure is raised only when all have been tried."""
        failures = []
        leaders = (opened for opened in self.opened if opened.leads)
        for opened in leaders:
            for fd in opened.fds:
                try:
                    syscall.control(fd, syscall.DISABLE)
                except OSError as error:
                    what = f"cannot stop {opened.event.name}"
                    failures.append(from_os_error(UnavailableError, what, error))
        if failures:
            raise failures[0]

    def close(self) -> None:
        """Close every descriptor. Closing again does nothing, since the numbers may be reused."""
        closing, self.opened, self.user_only = self.opened, [], []
        for opened in reversed(closing):
            while opened.fds:
                syscall.close(opened.fds.pop())
