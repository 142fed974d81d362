"""`tracer.mark`, which runs inside the job. It never waits for a tracer, and never raises.

A process looks for tracers at its first mark, and again whenever a mark comes `_LOOK_INTERVAL_S`
later. It gives each new one a ring. A forked child drops its parent's rings and looks for itself.
"""

import contextlib
import itertools
import numbers
import os
import socket
from collections.abc import Iterable
from contextlib import AbstractContextManager
from threading import RLock, get_native_id
from time import monotonic
from typing import Any

import msgpack

from tracer.clock import now_ns
from tracer.files import forks
from tracer.host import procfs
from tracer.marks import address, ring

_LOOK_INTERVAL_S = 2.0
_MAX_ANCESTORS = 64
_ROOT = 0


def mark(name: str, /, **values: object) -> AbstractContextManager[None]:
    """Name a stretch of the job's time, such as a training step or a request.

        with tracer.mark("step", number=7):
            train_step()

    A report then says which marks were slow, and how long the GPU's queues were stopped in each.
    It works in any process or thread of a job that is being traced, and does next to nothing in
    one that is not. It never waits for the tracer and never raises: a mark that cannot be sent is
    counted as lost. An exception or a cancellation in the block ends the mark and passes on.

    `values` may be numbers, text, None, and lists and dicts of those, up to 4 KiB with the name.
    Of any other library's object, only the type's name is kept, because reading a tensor would
    wait for the GPU.
    """
    if monotonic() >= _process.next_look:
        _process.look()
    if _process.tracers:
        return _Span((name, values))
    return _UNTRACED


def look_again() -> None:
    """Have this process notice at once that a trace of it has begun or ended."""
    _process.forget_departed()
    _process.next_look = 0.0


class _Tracer:
    """This process's connection to one tracer, and the ring that it writes for it."""

    def __init__(self, name: str, connection: socket.socket) -> None:
        self.name = name
        self.is_open = True
        self._connection = connection
        self._socket_file = forks.file_behind(connection.fileno())
        # Without a ring, the tracer sees the connection close and reports that marks may be lost.
        fd = ring.create()
        try:
            self.writer = ring.Writer(fd)
            socket.send_fds(connection, [b"ring"], [fd], socket.MSG_NOSIGNAL)
        finally:
            os.close(fd)

    def has_departed(self) -> bool:
        """Whether the tracer has hung up. It never sends anything else."""
        if self._was_closed_by_job():
            return True
        try:
            self._connection.recv(1, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except OSError:
            return True
        return True

    def close(self) -> None:
        self.is_open = False
        if self._was_closed_by_job():
            # Our numbers may be those of the job's own files by now.
            self._connection.detach()
            forks.never_clean_up(self.writer)
            return
        with contextlib.suppress(OSError):
            self._connection.close()
        self.writer.close()

    def _was_closed_by_job(self) -> bool:
        """Whether the job has closed descriptors that it did not open, as a daemon does."""
        try:
            return forks.file_behind(self._connection.fileno()) != self._socket_file
        except OSError:
            return True


class _Process:
    """The tracers that this process writes to."""

    def __init__(self) -> None:
        self.tracers: tuple[_Tracer, ...] = ()
        self.next_look = 0.0
        self.numbers = itertools.count()
        self.packer = msgpack.Packer(default=_simplify, unicode_errors="backslashreplace")
        # It is held for microseconds, and only by this process's own threads. It is re-entrant,
        # because a signal handler or a finaliser may make a mark while its thread holds it.
        self.lock = RLock()
        # Such a nested mark finds this set, and must then leave the rings alone.
        self.is_busy = False
        self._names_by_ancestry: list[str] | None = None

    def look(self) -> None:
        """Connect to every tracer of this process that it does not know yet."""
        with self.lock:
            if self.is_busy or monotonic() < self.next_look:
                return
            self.forget_departed()
            self.is_busy = True
            try:
                with contextlib.suppress(Exception):
                    self._connect_to_any(self._ancestors_names())
                    if not self.tracers:
                        self._connect_to_any(address.of_group(os.getpgrp()))
            finally:
                self.is_busy = False
                self.next_look = monotonic() + _LOOK_INTERVAL_S

    def forget_departed(self) -> None:
        with self.lock:
            departed = [tracer for tracer in self.tracers if tracer.has_departed()]
            self.tracers = tuple(tracer for tracer in self.tracers if tracer not in departed)
            for tracer in departed:
                tracer.close()

    def _ancestors_names(self) -> list[str]:
        if self._names_by_ancestry is None:
            pids = [os.getpid(), os.getppid()]
            while pids[-1] > 1 and len(pids) < _MAX_ANCESTORS:
                try:
                    stat = procfs.read_stat(pids[-1])
                except PermissionError:  # /proc is mounted with hidepid
                    break
                if stat is None:
                    break
                pids.append(stat.parent)
            self._names_by_ancestry = [name for pid in pids for name in address.of_process(pid)]
        return self._names_by_ancestry

    def _connect_to_any(self, names: list[str]) -> None:
        known = {tracer.name for tracer in self.tracers}
        # A socket whose connection was refused can try again, which saves most of the cost.
        connection = address.new_socket()
        try:
            for name in names:
                if name not in known and connection.connect_ex(name) == 0:
                    connected, connection = connection, address.new_socket()
                    self._greet(name, connected)
        finally:
            connection.close()

    def _greet(self, name: str, connection: socket.socket) -> None:
        # Anybody can listen under any name, and other users have no claim to the job's values.
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            if address.peer_of(connection).uid in (_ROOT, os.geteuid()):
                self.tracers = (*self.tracers, _Tracer(name, connection))
                on_failure.pop_all()


class _Untraced:
    """Every mark in a process that has no tracer.

    Its methods are built-in functions that do nothing, because two calls of Python functions would
    double what such a mark costs. `"".format` accepts any arguments and returns a false value, so
    an exception in the block passes on.
    """

    __enter__: Any = staticmethod(type(None))
    __exit__: Any = staticmethod("".format)


class _Span:
    """One mark, in a process that has a tracer."""

    __slots__ = ("_begun_for", "_name_and_values", "_number")

    def __init__(self, name_and_values: tuple[str, dict[str, object]]) -> None:
        self._name_and_values = name_and_values

    def __enter__(self) -> None:
        self._begun_for: list[_Tracer] = []
        process = _process
        with process.lock:
            if process.is_busy:
                _count_loss(process.tracers, ring.LOST_MARKS)
                return
            process.is_busy = True
            try:
                details = process.packer.pack(self._name_and_values)
                self._number = next(process.numbers)
                tid = get_native_id()
                time_ns = now_ns()
                for tracer in process.tracers:
                    if tracer.writer.begin(time_ns, self._number, tid, details):
                        self._begun_for.append(tracer)
            except Exception:  # The values cannot be packed.
                process.packer.reset()
                _count_loss(process.tracers, ring.LOST_MARKS)
            finally:
                process.is_busy = False

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        time_ns = now_ns()
        process = _process
        with process.lock:
            if process.is_busy:
                _count_loss(self._begun_for, ring.LOST_ENDS)
                return
            process.is_busy = True
            try:
                for tracer in self._begun_for:
                    # It may have gone since, or belong to the parent that forked us in the block.
                    if tracer.is_open:
                        tracer.writer.end(time_ns, self._number)
            finally:
                process.is_busy = False


def _count_loss(tracers: Iterable[_Tracer], counter: int) -> None:
    for tracer in tracers:
        if tracer.is_open:
            tracer.writer.counters[counter] += 1


def _simplify(value: Any) -> object:
    """Return something that msgpack can hold in place of a value that it cannot."""
    if isinstance(value, numbers.Integral) and int(value).bit_length() < 64:
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    library = type(value).__module__.partition(".")[0]
    if library in ("uuid", "pathlib", "datetime", "decimal"):
        return str(value)
    return f"<{type(value).__name__}>"


def _start_afresh_in_child() -> None:
    global _process
    inherited, _process = _process, _Process()
    for tracer in inherited.tracers:
        tracer.close()


_UNTRACED: AbstractContextManager[None] = _Untraced()
_process = _Process()
os.register_at_fork(after_in_child=_start_afresh_in_child)
