"""The job's processes that have loaded the shim: letting them in, and draining their buffers."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator, Sequence

import trio

from tracer.clock import now_ns
from tracer.errors import remedy
from tracer.records import Lost
from tracer.records.batch import Batch
from tracer.runtime import link
from tracer.runtime.buffer import Buffer, Reader
from tracer.runtime.decoder import Decoder
from tracer.sources.polling import Poller
from tracer.trace.feed import Feed
from tracer.trace.target import wait_for_exit

MAX_PROCESSES = 1024  # at once, with those that have yet to introduce themselves
DRAIN_SECONDS = 0.01
GREETING_SECONDS = 30
SINK_PATIENCE_SECONDS = 2

_Fds = list[tuple[int, int, int]]  # a GPU, a mask and a descriptor


class _Rank:
    """One process, until it exits or execs."""

    def __init__(self, connection: link.Link) -> None:
        self.link, self.pid = connection, connection.pid
        self.deadline = trio.current_time() + GREETING_SECONDS
        self.parcels = 0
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


class Ranks:
    """With no `reader` it takes only event descriptors, and with no `kfd` only buffers.

    `learn` sees each batch before it is sent, and `on_end` each pid whose records are over.
    """

    def __init__(
        self,
        feed: Feed,
        door: link.Door,
        *,
        reader: Reader | None,
        kfd: Poller | None,
        counters: Sequence[str],
        learn: Callable[[Batch], None],
        on_end: Callable[[int], None],
    ) -> None:
        assert feed.pid is not None
        self.arrivals = 0
        self._feed, self._door, self._reader, self._kfd = feed, door, reader, kfd
        self._counters, self._learn, self._on_end = counters, learn, on_end
        self._job = link.Job(feed.pid)
        self._idle = trio.CancelScope()
        self._greeting: list[_Rank] = []
        self._traced: dict[_Rank, Decoder] = {}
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
                for rank in (*self._greeting, *self._traced):
                    rank.close()

    def finish(self, pid: int) -> None:
        """Send all that is left of a process that has exited, for one who is about to say so."""
        for rank in [rank for rank in self._traced if rank.pid == pid]:
            rank.has_ended = True
            for batch in self._last_batches(rank):
                self._feed.send_nowait(batch)

    async def _tend(self, nursery: trio.Nursery) -> None:
        while True:
            if self._welcome(nursery) or self._greeting or self._traced:
                await trio.sleep(DRAIN_SECONDS)
            else:
                with self._idle:
                    await trio.lowlevel.wait_readable(self._door)
                self._idle = trio.CancelScope()
            for rank in list(self._traced):
                for batch in self._last_batches(rank) if rank.has_ended else self._batches(rank):
                    self._feed.send_nowait(batch)
                    await trio.lowlevel.checkpoint()

    async def _drain_all(self) -> None:
        for rank in self._traced:
            assert rank.buffer
            rank.buffer.stop()
        # A whole buffer can be more than a sink's channel holds, and waiting now does no harm.
        deadline = trio.current_time() + SINK_PATIENCE_SECONDS
        for rank in list(self._traced):
            for batch in self._last_batches(rank):
                with trio.CancelScope(deadline=deadline, shield=True) as waiting:
                    await self._feed.send(batch)
                if waiting.cancelled_caught:
                    self._feed.send_nowait(batch)

    def _batches(self, rank: _Rank, *, last: bool = False) -> Iterator[Batch]:
        if rank.buffer and (decoder := self._traced.get(rank)):
            for taken in rank.buffer.take(last=last):
                if batch := decoder.decode(taken):
                    self._learn(batch)
                    yield batch

    def _last_batches(self, rank: _Rank) -> Iterator[Batch]:
        if rank.last_pass is None:
            rank.last_pass = self._batches(rank, last=True)
        # Not `yield from`, which would close the pass if our caller were cancelled.
        while batch := next(rank.last_pass, None):
            yield batch
        if self._traced.pop(rank, None):
            rank.close()
            if rank.has_ended:
                self._on_end(rank.pid)

    def _tell(self, text: str) -> None:
        self._feed.notice("runtime", text)

    def _miss(self, what: str, cause: str) -> None:
        self._feed.send_nowait([Lost(time_ns=now_ns(), where="runtime")])
        self._tell(f"{what} of a process of the job are missing: {cause}")

    def _welcome(self, nursery: trio.Nursery) -> bool:
        """Accept and greet. Returns whether to look again soon."""
        for rank in list(self._greeting):
            self._greet(rank, nursery)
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
                self._greeting.append(rank := _Rank(connection))
                self._greet(rank, nursery)
        return True

    def _greet(self, rank: _Rank, nursery: trio.Nursery) -> None:
        most = 2 + (len(self._kfd.gpu_ids) if self._kfd else 0)
        try:
            while rank.parcels < most:
                if not (parcel := rank.link.receive()):
                    if trio.current_time() < rank.deadline:
                        return
                    break
                rank.parcels += 1
                self._unpack(rank, parcel)
                if parcel.kind == link.NO_MORE:
                    break
        except EOFError:
            pass
        except ValueError:
            self._tell("refused a process that is not part of the job")
        self._greeting.remove(rank)
        self.arrivals += bool(rank.parcels)
        if rank.events and rank.pid not in self._with_events:  # an exec keeps the pid and its fds
            self._with_events.add(rank.pid)
            nursery.start_soon(self._serve_events, rank.events, rank.pid, nursery)
            rank.events = []
        while rank.events:
            os.close(rank.events.pop()[2])
        if rank.buffer:
            for earlier in self._traced:
                earlier.has_ended |= earlier.pid == rank.pid
            self._traced[rank] = Decoder(rank.pid, self._counters, self._tell)
            nursery.start_soon(self._watch, rank)
        else:
            rank.close()

    def _unpack(self, rank: _Rank, parcel: link.Parcel) -> None:
        with contextlib.ExitStack() as unwanted:
            for fd in parcel.fds:
                unwanted.callback(os.close, fd)
            if parcel.kind == link.BUFFER and self._reader and not rank.buffer:
                try:
                    _raise_unless(len(parcel.fds) == 1, parcel)
                    rank.buffer = Buffer(parcel.fds[0], self._reader)
                except (OSError, ValueError) as error:
                    self._miss("the calls, copies and kernels", f"its buffer: {_cause(error)}")
            elif parcel.kind == link.EVENTS and self._kfd and rank.pid not in self._with_events:
                masks, is_new = self._kfd.masks, all(g != parcel.gpu_id for g, *_ in rank.events)
                try:
                    is_asked = is_new and parcel.gpu_id in self._kfd.gpu_ids
                    _raise_unless(is_asked and len(parcel.fds) == len(masks), parcel)
                except (OSError, ValueError) as error:
                    # The driver's word for a GPU that this process may not use, and so does not.
                    if parcel.error != errno.EINVAL:
                        self._miss("the driver's events", _cause(error))
                    return
                pairs = zip(masks, parcel.fds, strict=True)
                rank.events += ((parcel.gpu_id, mask, fd) for mask, fd in pairs)
                unwanted.pop_all()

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

    async def _watch(self, rank: _Rank) -> None:
        with rank.watching:
            await wait_for_exit(rank.pid)
            rank.has_ended = True


def _raise_unless(is_right: bool, parcel: link.Parcel) -> None:
    if 0 < parcel.error < 4096:
        raise OSError(parcel.error, os.strerror(parcel.error))
    if not is_right:
        raise ValueError("it is not what was asked for")


def _cause(error: Exception) -> str:
    if isinstance(error, OSError):
        return remedy(error)
    return f"{error}; do not change the KFD_TRACER_SHIM_ variables"
