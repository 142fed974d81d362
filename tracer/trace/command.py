"""A command that a trace launches.

It begins as `host/launcher.py` in a fresh interpreter, and not as a fork: forking a GPU process
evicts its queues. The launcher serves our requests over a socket until `release` has it exec.
"""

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
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import trio

from tracer.errors import CommandError
from tracer.files import forks
from tracer.host import launcher
from tracer.host.users import User
from tracer.trace.target import Target, wait_for_exit

# How long a command has between SIGTERM and SIGKILL when its trace is cancelled.
TERMINATE_TIMEOUT = 5.0
# Exit statuses, as a shell has them.
_NOT_FOUND = 127
_SIGNAL_BASE = 128


class Reply(NamedTuple):
    """The launcher's reply. `errno` is 0 for success, and None if the launcher is gone."""

    errno: int | None
    answer: bytes = b""
    fds: Sequence[int] = ()


class Command(Target):
    """A command, and the launcher process that will become it, as `user` if one is given."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], user: User | None = None
    ) -> None:
        # Found out now, so that a typing error leaves no recording behind.
        _check_program(command[0], environment.get("PATH", os.defpath))
        self._user = user
        self._is_released = False
        self._ignored_signals = _stop_ignoring_children()
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(ours)
            self._process = subprocess.Popen(
                [sys.executable, "-ISB", launcher.__file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno(), *_inheritable_fds()],
            )
            on_error.pop_all()
        self._socket = trio.socket.from_stdlib_socket(forks.private(ours))
        super().__init__("command", self._process.pid)
        self.command = tuple(command)
        self.environment = user.environment(environment) if user else dict(environment)

    async def ioctl(self, path: str, request: int, argument: int = 0, *, fds: int = 0) -> Reply:
        """Have the command's own process make an ioctl on `path`: once, or to get so many `fds`."""
        reply = await self._ask("ioctl", path, request, argument, fds)
        if reply.errno != 0:
            number = reply.errno or errno.ESRCH
            raise OSError(number, os.strerror(number))
        return reply

    async def release(self) -> None:
        program = self.command[0]
        if self._user:
            user = self._user
            reply = await self._ask("become", user.uid, user.gid, list(user.groups))
            if reply.errno:
                raise CommandError(
                    f"cannot run {program} as {user.name}: {os.strerror(reply.errno)}",
                    remedy="in a container, that user and their groups must be mapped, and "
                    "CAP_SETUID and CAP_SETGID kept",
                )
        if (await self._ask("ping")).errno is None:
            raise CommandError(f"cannot run {program}: it was ended before it started")
        arguments = [os.fsencode(word) for word in self.command]
        environment = {os.fsencode(k): os.fsencode(v) for k, v in self.environment.items()}
        self._is_released = True
        # A successful exec closes the socket, and so gives no answer.
        reply = await self._ask("exec", arguments, environment, self._ignored_signals)
        self._socket.close()
        if reply.errno is not None:
            raise _cannot_run(program, reply.errno)

    async def wait(self) -> None:
        if self._process.poll() is None:
            await wait_for_exit(self._process.pid)
        status = self._process.wait()
        if status < 0:
            self.exit_signal = -status
            status = _SIGNAL_BASE + self.exit_signal
        self.exit_status = status

    def send_signal(self, number: int) -> None:
        """Send it a signal, unless it has exited."""
        self._process.send_signal(number)

    async def aclose(self) -> None:
        """Leave no child behind: end it if it still runs, and reap it."""
        self._socket.close()
        with trio.CancelScope(shield=True):
            if self._is_released:
                self._process.terminate()
                with trio.move_on_after(TERMINATE_TIMEOUT):
                    await self.wait()
            self._process.kill()
            await self.wait()
        for number in self._ignored_signals:
            signal.signal(number, signal.SIG_IGN)

    async def _ask(self, *request: Any) -> Reply:
        body = marshal.dumps(request)
        message = memoryview(len(body).to_bytes(launcher.NUMBER_BYTES, "little") + body)
        try:
            while message:
                message = message[await self._socket.send(message) :]
            reply, extras, flags, _ = await self._socket.recvmsg(
                launcher.NUMBER_BYTES + launcher.ANSWER_BYTES,
                socket.CMSG_SPACE(launcher.NUMBER_BYTES * launcher.MAX_FDS),
                socket.MSG_CMSG_CLOEXEC,
            )
        except ConnectionError:
            return Reply(None)
        fds = [fd for _, _, data in extras for fd in memoryview(data).cast("i")]
        if flags & socket.MSG_CTRUNC:  # we had no room for all of its descriptors
            for fd in fds:
                os.close(fd)
            return Reply(errno.EMFILE)
        if not reply:
            return Reply(None)
        number, answer = reply[: launcher.NUMBER_BYTES], reply[launcher.NUMBER_BYTES :]
        return Reply(int.from_bytes(number, "little"), answer, fds)


def _check_program(program: str, path: str) -> None:
    if shutil.which(program, path=path):
        return
    if "/" in program:
        exists = os.path.exists(program)
    else:
        exists = shutil.which(program, os.F_OK, path) is not None
    raise _cannot_run(program, errno.EACCES if exists else errno.ENOENT)


def _cannot_run(program: str, number: int) -> CommandError:
    if number == errno.ENOENT:
        cause = f"cannot run {program}: not found"
        return CommandError(cause, _NOT_FOUND, remedy="check its spelling and PATH")
    cause = f"cannot run {program}: {os.strerror(number)}"
    return CommandError(cause, remedy="check that it is an executable file")


def _stop_ignoring_children() -> list[int]:
    """With SIGCHLD ignored, the kernel would reap the command, and its status with it.

    Return the signals that were ignored and now are not. The command must still inherit that.
    """
    is_ignored = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
    if not is_ignored or threading.current_thread() is not threading.main_thread():
        return []
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    return [int(signal.SIGCHLD)]


def _inheritable_fds() -> list[int]:
    """List the descriptors, beyond the standard three, that the command would get without us."""
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor is gone
            if fd > 2 and os.get_inheritable(fd):
                found.append(fd)
    return found
