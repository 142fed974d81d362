"""Whom a trace is about: this process, another, all, or a command that we launch."""

import contextlib
import errno
import marshal
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Literal, NamedTuple

import trio

from tracer.errors import CommandError, UnavailableError
from tracer.host import launcher, procfs

# How long a command has between SIGTERM and SIGKILL when its trace is cancelled.
TERMINATE_TIMEOUT = 5.0


class Target:
    """`pid` is None for all processes.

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
        pidfd = os.pidfd_open(pid)
    except (OSError, AttributeError):  # gone already; before Linux 5.3; seccomp; out of fds
        while procfs.is_running(pid):
            await trio.sleep(0.05)
        return
    try:
        await trio.lowlevel.wait_readable(pidfd)
    finally:
        os.close(pidfd)


def _cannot_run(program: str, number: int) -> CommandError:
    if number == errno.ENOENT:
        return CommandError(f"cannot run {program}: not found; check its spelling and PATH", 127)
    return CommandError(
        f"cannot run {program}: {os.strerror(number)}; check that it is an executable file"
    )


def _inheritable_fds() -> list[int]:
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor is gone
            if fd > 2 and os.get_inheritable(fd):
                found.append(fd)
    return found


class _Reply(NamedTuple):
    errno: int | None  # None if the launcher is gone
    answer: bytes = b""
    fds: Sequence[int] = ()


class Command(Target):
    """A command, and the `launcher` process that will become it."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        program = command[0]
        # Found out now, so that a typing error leaves no recording behind.
        path = environment.get("PATH", os.defpath)
        if not shutil.which(program, path=path):
            is_path = "/" in program
            exists = os.path.exists(program) if is_path else shutil.which(program, os.F_OK, path)
            raise _cannot_run(program, errno.EACCES if exists else errno.ENOENT)
        self._released = False
        ignores = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
        may_change = threading.current_thread() is threading.main_thread()
        self._ignored = [signal.SIGCHLD] if ignores and may_change else []
        if self._ignored:  # the kernel would reap the command, and its status with it
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(ours)
            # A fresh interpreter and not a fork: forking a GPU process evicts its queues.
            self._process = subprocess.Popen(
                [sys.executable, "-ISB", launcher.__file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno(), *_inheritable_fds()],
            )
            on_error.pop_all()
        self._socket = trio.socket.from_stdlib_socket(ours)
        super().__init__("command", self._process.pid)
        self.command = tuple(command)
        self.environment = dict(environment)

    async def _ask(self, *request: Any) -> _Reply:
        body = marshal.dumps(request)
        message = memoryview(len(body).to_bytes(4, "little") + body)
        try:
            while message:
                message = message[await self._socket.send(message) :]
            reply, extras, flags, _ = await self._socket.recvmsg(
                12, socket.CMSG_SPACE(4 * launcher.MAX_FDS), socket.MSG_CMSG_CLOEXEC
            )
        except ConnectionError:
            return _Reply(None)
        fds = [fd for _, _, data in extras for fd in memoryview(data).cast("i")]
        if flags & socket.MSG_CTRUNC:
            for fd in fds:
                os.close(fd)
            return _Reply(errno.EMFILE)
        return _Reply(int.from_bytes(reply[:4], "little") if reply else None, reply[4:], fds)

    async def ioctl(self, path: str, request: int, argument: int = 0, *, fds: int = 0) -> _Reply:
        """Have the command's own process make an ioctl on `path`: once, or to get so many `fds`."""
        reply = await self._ask("ioctl", path, request, argument, fds)
        if reply.errno != 0:
            number = reply.errno or errno.ESRCH
            raise OSError(number, os.strerror(number))
        return reply

    async def release(self) -> None:
        if (await self._ask("ping")).errno is None:
            raise CommandError(f"cannot run {self.command[0]}: it was ended before it started")
        arguments = [os.fsencode(word) for word in self.command]
        environment = {os.fsencode(k): os.fsencode(v) for k, v in self.environment.items()}
        self._released = True
        # A successful exec closes the socket, and so gives no answer.
        reply = await self._ask("exec", arguments, environment, list(map(int, self._ignored)))
        self._socket.close()
        if reply.errno is not None:
            raise _cannot_run(self.command[0], reply.errno)

    async def wait(self) -> None:
        if self._process.poll() is None:
            await wait_for_exit(self._process.pid)
        status = self._process.wait()
        if status < 0:
            self.exit_signal, status = -status, 128 - status
        self.exit_status = status

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    async def aclose(self) -> None:
        """Leave no child behind: end it if it still runs, and reap it."""
        self._socket.close()
        with trio.CancelScope(shield=True):
            if self._released:
                self._process.terminate()
                with trio.move_on_after(TERMINATE_TIMEOUT):
                    await self.wait()
            self._process.kill()
            await self.wait()
        for number in self._ignored:
            signal.signal(number, signal.SIG_IGN)


@contextlib.asynccontextmanager
async def open_target(
    command: Sequence[str | os.PathLike[str]] | None,
    pid: int | None,
    all_processes: bool,
    env: Mapping[str, str] | None,
) -> AsyncIterator[Target]:
    if (command is not None) + (pid is not None) + all_processes > 1:
        raise ValueError("give only one of command, pid and all_processes")
    if command is not None:
        if isinstance(command, str | bytes) or not command:
            raise TypeError("command must be a list of words, such as ['./app', '--fast']")
        words = [os.fspath(word) for word in command]
        env = os.environ if env is None else env
        if "\0" in "".join([*words, *env, *env.values()]) or any(not n or "=" in n for n in env):
            raise ValueError("a command cannot hold a NUL, nor a variable's name an equals sign")
        try:
            launched = Command(words, env)
        except OSError as error:
            raise CommandError(
                f"cannot run {words[0]}: {error.strerror}; check the limits in ulimit -a"
            ) from error
        async with contextlib.aclosing(launched):
            yield launched
    elif all_processes:
        yield Target("all", None)
    elif pid is None or pid == os.getpid():
        yield Target("self", os.getpid())
    elif procfs.is_running(pid):
        yield Target("pid", pid)
    else:
        raise UnavailableError(f"there is no process {pid}: find the job's pid with ps or pgrep")
