"""The job's processes that have loaded the shim: letting them in, and draining their buffers.

A process connects as it starts the ROCm runtime, and sends its parcels at once: a trace buffer, the
driver's descriptors for each GPU, and a description of itself. Until the last has come it is
*greeting*. One with a buffer is then *traced*: every 10 ms we take what is complete. When it exits
or execs, or the trace stops, one last pass also takes what was only begun.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator, Sequence

import trio

from tracer.clock import now_ns
from tracer.errors import remedy
from tracer.records import HostSettings, Lost
from tracer.records.batch import Batch
from tracer.runtime import link
from tracer.runtime.buffer import Buffer, Reader
from tracer.runtime.decoder import Decoder
from tracer.trace.feed import Feed
from tracer.trace.peers import DriverEvents
from tracer.trace.target import wait_for_exit

MAX_PROCESSES = 1024  # at once, with those that have yet to introduce themselves
DRAIN_SECONDS = 0.01
GREETING_SECONDS = 30
SINK_PATIENCE_SECONDS = 2
_OTHER_PARCELS = 3  # than those with descriptors: the buffer, the description and the last
_MAX_ERRNO = 4096

_Fds = list[tuple[int, int, int]]  # a GPU, a mask and a descriptor


class _Process:
    """One process, until it exits or execs."""

    def __init__(self, connection: link.Link) -> None:
        self.link, self.pid = connection, connection.pid
        self.deadline = trio.current_time() + GREETING_SECONDS
        self.parcels = 0
        self.description = link.Description(name=None, variables={}, runtime_version=None)
        self.events: _Fds = []
        self.buffer: Buffer | None = None
        self.watching = trio.CancelScope()
        self.has_ended = False
        self.last_pass: Iterator[Batch] | None = None  # made once, by whoever comes to it

    def close(self) -> None:
        self.watching.cancel()
        self.link.close()
        while self.events:
            os.close(self.events.pop()[2])
        if self.buffer:
            self.buffer.close()


class ShimProcesses:
    """Serves the processes that come to `door`.

    With no `reader` it takes only event descriptors, and with no `kfd` only buffers.

    `learn` sees each batch before it is sent, and `on_end` each pid whose records are over.
    """

    def __init__(
        self,
        feed: Feed,
        door: link.Door,
        *,
        reader: Reader | None,
        kfd: DriverEvents | None,
        counters: Sequence[str],
        learn: Callable[[Batch], None],
        on_end: Callable[[int], None],
    ) -> None:
        assert feed.pid is not None
        self.arrivals = 0
        self.sudden_ends = 0  # traced processes that ended without reaching exit()
        self._runtime_version: str | None = None
        self._feed, self._door, self._reader, self._kfd = feed, door, reader, kfd
        self._counters, self._learn, self._on_end = counters, learn, on_end
        self._job = link.Job(feed.pid)
        self._idle = trio.CancelScope()
        self._greeting: list[_Process] = []
        self._traced: dict[_Process, Decoder] = {}
        self._with_events = {feed.pid}  # the Kfd source has the target's own

    async def serve(self) -> None:
        """Run until cancelled, and then take in and drain whatever is left."""
        try:
            async with trio.open_nursery() as nursery:
                try:
                    await self._tend(nursery)
                finally:
                    # A short job can come and go between two looks.
                    self._welcome(nursery)
        finally:
            try:
                await self._drain_all()
            finally:
                for process in (*self._greeting, *self._traced):
                    process.close()

    def finish(self, pid: int) -> None:
        """Flush an exited process's records, so that they come before its ProcessExit."""
        for process in [process for process in self._traced if process.pid == pid]:
            process.has_ended = True
            for batch in self._last_batches(process):
                self._feed.send_nowait(batch)

    async def _tend(self, nursery: trio.Nursery) -> None:
        while True:
            if self._welcome(nursery) or self._greeting or self._traced:
                await trio.sleep(DRAIN_SECONDS)
            else:
                with self._idle:
                    await trio.lowlevel.wait_readable(self._door)
                self._idle = trio.CancelScope()
            for process in list(self._traced):
                take = self._last_batches if process.has_ended else self._batches
                for batch in take(process):
                    self._feed.send_nowait(batch)
                    await trio.lowlevel.checkpoint()

    async def _drain_all(self) -> None:
        for process in self._traced:
            assert process.buffer
            process.buffer.stop()
        # A whole buffer can be more than a sink's channel holds, and waiting now does no harm.
        deadline = trio.current_time() + SINK_PATIENCE_SECONDS
        for process in list(self._traced):
            for batch in self._last_batches(process):
                with trio.CancelScope(deadline=deadline, shield=True) as waiting:
                    await self._feed.send(batch)
                if waiting.cancelled_caught:
                    self._feed.send_nowait(batch)

    def _batches(self, process: _Process, *, last: bool = False) -> Iterator[Batch]:
        decoder = self._traced.get(process)
        if process.buffer is None or decoder is None:
            return
        for taken in process.buffer.take(last=last):
            batch = decoder.decode(taken)
            if batch:
                self._learn(batch)
                yield batch

    def _last_batches(self, process: _Process) -> Iterator[Batch]:
        if process.last_pass is None:
            process.last_pass = self._batches(process, last=True)
        # Not `yield from`, which would close the pass if our caller were cancelled.
        while batch := next(process.last_pass, None):
            yield batch
        if self._traced.pop(process, None):
            if process.has_ended and process.buffer and not process.buffer.has_exited:
                self.sudden_ends += 1
            process.close()
            if process.has_ended:
                self._on_end(process.pid)

    def _tell(self, text: str) -> None:
        self._feed.notice("runtime", text)

    def _miss(self, what: str, cause: str) -> None:
        self._feed.send_nowait([Lost(time_ns=now_ns(), where="runtime")])
        self._tell(f"{what} of a process of the job are missing: {cause}")

    def _welcome(self, nursery: trio.Nursery) -> bool:
        """Accept and greet. Returns whether to look again soon."""
        for process in list(self._greeting):
            self._greet(process, nursery)
        for _ in range(MAX_PROCESSES):
            try:
                connection = self._door.accept()
            except OSError as error:  # it waits its turn, and records into its buffer meanwhile
                self._tell(f"cannot take in another process of the job yet: {remedy(error)}")
                return True
            if connection is None:
                return False
            if not self._job.may_include(connection.pid):
                connection.close()
                self._tell("refused a process that is not part of the job")
            elif len(self._greeting) + len(self._traced) >= MAX_PROCESSES:
                connection.close()
                self._miss("the records", f"over {MAX_PROCESSES:,} use the GPU at once")
            else:
                process = _Process(connection)
                self._greeting.append(process)
                self._greet(process, nursery)
        return True

    def _receive_parcels(self, process: _Process) -> bool:
        """Unpack the parcels that have come. Return whether no more are to be expected."""
        most = _OTHER_PARCELS + (len(self._kfd.gpu_ids) if self._kfd else 0)
        try:
            while process.parcels < most:
                parcel = process.link.receive()
                if parcel is None:
                    return trio.current_time() >= process.deadline
                process.parcels += 1
                self._unpack(process, parcel)
                if parcel.kind == link.NO_MORE:
                    break
        except EOFError:
            pass
        except ValueError:
            self._tell("refused a process that is not part of the job")
        return True

    def _announce(self, process: _Process) -> None:
        """Record who a process is, and which ROCm it uses."""
        name, variables, version = process.description
        if self._feed.peers.host:
            self._feed.peers.host.announce(process.pid, name, variables)
        if version and version != self._runtime_version:
            self._runtime_version = version
            settings = HostSettings(time_ns=now_ns(), settings={"version.runtime": version})
            self._feed.send_nowait([settings])

    def _greet(self, process: _Process, nursery: trio.Nursery) -> None:
        if not self._receive_parcels(process):
            return
        self._greeting.remove(process)
        if process.parcels:
            self.arrivals += 1
            self._announce(process)
        host = self._feed.peers.host
        # An exec keeps the pid, and so the descriptors that we hold for it.
        if process.events and process.pid not in self._with_events:
            if host and self._kfd and self._kfd.wants(process.pid):
                host.mark_covered(process.pid)
            self._with_events.add(process.pid)
            nursery.start_soon(self._serve_events, process.events, process.pid, nursery)
            process.events = []
        while process.events:
            os.close(process.events.pop()[2])
        if process.buffer:
            for earlier in self._traced:
                if earlier.pid == process.pid:  # it has exec'd
                    earlier.has_ended = True
            self._traced[process] = Decoder(process.pid, self._counters, self._tell)
            nursery.start_soon(self._watch, process)
        else:
            process.close()

    def _unpack(self, process: _Process, parcel: link.Parcel) -> None:
        with contextlib.ExitStack() as unwanted:
            for fd in parcel.fds:
                unwanted.callback(os.close, fd)
            if parcel.kind == link.DESCRIPTION:
                process.description = link.Description.parse(parcel.text)
            elif parcel.kind == link.BUFFER:
                self._take_buffer(process, parcel)
            elif parcel.kind == link.EVENTS and self._take_events(process, parcel):
                unwanted.pop_all()

    def _take_buffer(self, process: _Process, parcel: link.Parcel) -> None:
        if self._reader is None or process.buffer:
            return
        try:
            _raise_unless(len(parcel.fds) == 1, parcel)
            process.buffer = Buffer(parcel.fds[0], self._reader)
        except (OSError, ValueError) as error:
            self._miss("the calls, copies and kernels", f"its buffer: {_cause(error)}")

    def _take_events(self, process: _Process, parcel: link.Parcel) -> bool:
        """Keep a parcel's descriptors if they are wanted, and return whether they were."""
        if self._kfd is None or process.pid in self._with_events:
            return False
        masks = self._kfd.masks
        missing_gpus = set(self._kfd.gpu_ids) - {gpu_id for gpu_id, _, _ in process.events}
        try:
            _raise_unless(parcel.gpu_id in missing_gpus and len(parcel.fds) == len(masks), parcel)
        except (OSError, ValueError) as error:
            # EINVAL is the driver's word for a GPU that this process may not use, and so does not.
            if parcel.error != errno.EINVAL:
                self._miss("the driver's events", _cause(error))
            return False
        for mask, fd in zip(masks, parcel.fds, strict=True):
            process.events.append((parcel.gpu_id, mask, fd))
        return True

    async def _serve_events(self, fds: _Fds, pid: int, nursery: trio.Nursery) -> None:
        assert self._kfd
        try:
            await self._kfd.serve_fds(fds, pid)
        except OSError as error:
            self._miss("the driver's events", _cause(error))
        finally:
            # What it handed over after an exec may still be waiting, and holds the same events.
            self._welcome(nursery)
            self._idle.cancel()  # that may have let in others, who now need tending
            self._with_events.discard(pid)

    async def _watch(self, process: _Process) -> None:
        with process.watching:
            await wait_for_exit(process.pid)
            process.has_ended = True


def _raise_unless(is_right: bool, parcel: link.Parcel) -> None:
    if 0 < parcel.error < _MAX_ERRNO:
        raise OSError(parcel.error, os.strerror(parcel.error))
    if not is_right:
        raise ValueError("it is not what was asked for")


def _cause(error: Exception) -> str:
    if isinstance(error, OSError):
        return remedy(error)
    return f"{error}; do not change the KFD_TRACER_SHIM_ variables"
