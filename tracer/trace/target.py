"""Whom a trace is about: this process, another, all, or a command that we launch."""

import contextlib
import os
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Literal

import trio

from tracer.files import forks
from tracer.host import procfs

# Where the kernel cannot tell us of an exit, we look this often, in seconds.
_EXIT_POLL = 0.05


class Target:
    """Whom a trace is about. `pid` is None for all processes.

    A launched command is held before its exec until every source has started. Until then they
    may open counters on its pid, change `environment`, and have it open descriptors.
    """

    def __init__(self, kind: Literal["self", "pid", "all", "command"], pid: int | None) -> None:
        self.kind = kind
        self.pid = pid
        self.command: tuple[str, ...] = ()
        self.environment: dict[str, str] = {}
        self.exit_status: int | None = None
        self.exit_signal: int | None = None

    @property
    def variables(self) -> MutableMapping[str, str]:
        """The environment that the job's processes inherit. It is empty where we have no say."""
        if self.kind == "self":
            return os.environ
        return self.environment

    @contextlib.contextmanager
    def changed_variables(self, changes: Mapping[str, str | None]) -> Iterator[None]:
        """Change the job's environment within the block. A value of None removes the variable.

        For a launched command, enter the block before `task_status.started()`. In a trace of the
        calling process this changes `os.environ`. For other targets it has no effect.
        """
        before = {name: self.variables.get(name) for name in changes}
        _apply(changes, self.variables)
        try:
            yield
        finally:
            _apply(before, self.variables)

    async def release(self) -> None:
        """Let a launched command exec."""

    async def wait(self) -> None:
        """Wait until the process has exited, which for "self" and "all" is never."""
        if self.kind != "pid":
            await trio.sleep_forever()
        assert self.pid is not None
        await wait_for_exit(self.pid)


def _apply(changes: Mapping[str, str | None], variables: MutableMapping[str, str]) -> None:
    for name, value in changes.items():
        if value is None:
            variables.pop(name, None)
        else:
            variables[name] = value


async def wait_for_exit(pid: int) -> None:
    """Wait for any process to exit. Where the kernel allows, a reused pid cannot fool this."""
    try:
        pidfd = forks.private(os.pidfd_open(pid))
    except (OSError, AttributeError):  # gone already; before Linux 5.3; seccomp; out of fds
        while procfs.is_running(pid):
            await trio.sleep(_EXIT_POLL)
        return
    try:
        await trio.lowlevel.wait_readable(pidfd)
    finally:
        forks.close(pidfd)
