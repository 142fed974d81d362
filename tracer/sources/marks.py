"""The source of `tracer.mark`'s records. Every trace of a process or a command has it.

It listens for the job's processes, takes a ring from each, and reads the rings on a timer. The
timer only runs while there is a ring, so a job that makes no marks costs no wake-ups.
"""

import contextlib
import errno
import os
import socket
import sys

import trio

from tracer.files import forks
from tracer.marks import address, ring
from tracer.marks.pairing import MarkPairer, lost_marks
from tracer.trace.feed import Feed

MAX_PROCESSES = 1024
_BACKLOG = 4096
_READ_INTERVAL_S = 0.05
_RETRY_INTERVAL_S = 0.5


async def read_marks(
    feed: Feed, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    """Send the marks of the traced process and its descendants, until cancelled."""
    rings = _Rings(feed)
    with contextlib.ExitStack() as stack:
        if feed.target.kind == "self":
            stack.callback(_tell_own_process)
        try:
            listeners = _listen(feed, stack)
        except OSError as error:
            feed.notice(
                "marks",
                f"steps that the job names with tracer.mark are not recorded: {error.strerror}; "
                "stop other traces of this process, or allow Unix sockets",
            )
            return
        stack.callback(rings.finish, listeners)
        stack.enter_context(feed.peers.before_exit(rings.flush_exited))
        if feed.target.kind == "self":
            _tell_own_process()
        async with trio.open_nursery() as nursery:
            for listener in listeners:
                nursery.start_soon(rings.accept_forever, listener, nursery)
            task_status.started()


def _tell_own_process() -> None:
    # A process that has never made a mark will look for us at its first.
    if "tracer.marks.job" in sys.modules:
        from tracer.marks.job import look_again

        look_again()


def _listen(feed: Feed, stack: contextlib.ExitStack) -> list[socket.socket]:
    assert feed.pid is not None
    listeners = [stack.enter_context(_listen_on_one_of(address.of_process(feed.pid)))]
    if feed.target.kind == "command":
        # Only orphans need this one, so it may be missing where many ranks share a group.
        with contextlib.suppress(OSError):
            names = address.of_group(os.getpgid(feed.pid))
            listeners.append(stack.enter_context(_listen_on_one_of(names)))
    return listeners


def _listen_on_one_of(names: list[str]) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(forks.private(address.new_socket()))
        for name in names:
            with contextlib.suppress(OSError):
                listener.bind(name)
                listener.listen(_BACKLOG)
                on_failure.pop_all()
                return listener
        raise OSError(errno.EADDRINUSE, f"{len(names)} other traces take them already")


class _Connection:
    """One process of the job. `pairer` is None until its ring has arrived."""

    def __init__(self, connection: socket.socket, pid: int) -> None:
        self.socket = forks.private(connection)
        self.pid = pid
        self.pairer: MarkPairer | None = None
        self.has_hung_up = False

    def receive(self) -> None:
        """Take the ring if it has arrived, and notice if the process has exited."""
        while not self.has_hung_up:
            try:
                message, fds, _, _ = socket.recv_fds(self.socket, 16, 1)
            except BlockingIOError:
                return
            except OSError:
                message, fds = b"", []
            # A process sends one ring and nothing else, so anything more also ends the connection.
            self.has_hung_up = not message or not fds or self.pairer is not None
            for fd in fds:
                try:
                    if not self.has_hung_up:
                        self.pairer = MarkPairer(self.pid, ring.Reader(fd))
                except (OSError, ValueError):
                    self.has_hung_up = True
                finally:
                    os.close(fd)


class _Rings:
    """The processes that have connected, and the reading of their rings."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._connections: set[_Connection] = set()
        self._is_reading = False

    async def accept_forever(self, listener: socket.socket, nursery: trio.Nursery) -> None:
        while True:
            await trio.lowlevel.wait_readable(listener)
            if not self._accept(listener):
                await trio.sleep(_RETRY_INTERVAL_S)
            if self._connections and not self._is_reading:
                self._is_reading = True
                nursery.start_soon(self._read_until_all_have_gone)

    def flush_exited(self, pid: int) -> None:
        """Send an exited process's last marks, so that they come before its `ProcessExit`."""
        for connection in list(self._connections):
            if connection.pid == pid:
                self._close(connection, exited=True)

    def finish(self, listeners: list[socket.socket]) -> None:
        """Send all that is left, also of processes that have only just connected."""
        for listener in listeners:
            if not self._accept(listener):
                self._feed.send_nowait([lost_marks(None)])
        for connection in list(self._connections):
            self._close(connection, exited=False)

    def _accept(self, listener: socket.socket) -> bool:
        """Let in the processes that wait. Return False if we are out of descriptors."""
        for _ in range(_BACKLOG):
            try:
                connection, _ = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                break
            except OSError:
                return False
            connection.setblocking(False)
            pid = address.peer_of(connection).pid
            if not self._is_of_the_job(pid):
                connection.close()
            elif len(self._connections) >= MAX_PROCESSES:
                connection.close()
                self._feed.send_nowait([lost_marks(None)])
            else:
                self._connections.add(_Connection(connection, pid))
                self._feed.peers.describe_processes([pid])
        return True

    def _is_of_the_job(self, pid: int) -> bool:
        # Most traces never get a mark, and start sooner without this import.
        from tracer.runtime.link import Job

        assert self._feed.pid is not None
        return Job(self._feed.pid).may_include(pid)

    async def _read_until_all_have_gone(self) -> None:
        while self._connections:
            is_behind = False
            for connection in list(self._connections):
                is_behind |= self._read(connection)
            await trio.sleep(0 if is_behind else _READ_INTERVAL_S)
        self._is_reading = False

    def _read(self, connection: _Connection) -> bool:
        """Send some of one process's marks, and return whether more are waiting."""
        connection.receive()
        if connection.pairer is not None:
            self._feed.send_nowait(connection.pairer.read())
            if connection.pairer.is_behind:
                return True
        if connection.has_hung_up:
            self._close(connection, exited=True)
        return False

    def _close(self, connection: _Connection, *, exited: bool) -> None:
        connection.receive()
        self._connections.remove(connection)
        connection.socket.close()
        if connection.pairer is None:
            self._feed.send_nowait([lost_marks(None)])
        else:
            exited = exited or connection.has_hung_up
            self._feed.send_nowait(connection.pairer.finish(exited=exited))
