"""Reading all of one trace's descriptors into one decoder. No call here waits.

The *busy* queues are those that can storm (faults, migrations, unmaps, evictions), and the *rare*
ones are the rest. Each group is behind one epoll descriptor, so that one task can wait for it. With
`--realtime` a native pump reads the busy queues, and we empty the pump. `sources/polling.py`
decides when to read.
"""

import contextlib
import errno
import os
import select
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tracer.files import forks
from tracer.kfd import device
from tracer.kfd.decoder import Decoder
from tracer.kfd.pacing import ReadPacer
from tracer.kfd.pump import END_OF_INPUT, Pump
from tracer.kfd.stream import READ_SIZE, Capacity, Echoes, Stream

# A batch goes out at this size, however soon that is.
MAX_GATHERED_RECORDS = 32768


class Queue(NamedTuple):
    """One of the driver's descriptors, and the stream that interprets its reads."""

    fd: int
    stream: Stream


class QueueSet:
    """Queues behind one epoll descriptor, which is readable while any of them is."""

    def __init__(self) -> None:
        self.epoll = select.epoll()
        self.queues: dict[int, Queue] = {}
        forks.private(self.epoll.fileno())

    def add(self, queue: Queue) -> None:
        # A worker may hand over its descriptors while the trace stops. They get one last read.
        if not self.epoll.closed:
            self.epoll.register(queue.fd, select.EPOLLIN)
        self.queues[queue.fd] = queue

    def discard(self, queue: Queue) -> None:
        if self.queues.pop(queue.fd, None) and not self.epoll.closed:
            with contextlib.suppress(OSError):
                self.epoll.unregister(queue.fd)

    def ready(self) -> list[Queue]:
        if self.epoll.closed:
            return list(self.queues.values())
        return [self.queues[fd] for fd, _ in self.epoll.poll(0, len(self.queues) or 1)]

    def close(self) -> None:
        forks.forget(self.epoll.fileno())
        self.epoll.close()


class QueueReader:
    """Reads queues into `decoder`, and tells `pacer` the size of each read.

    A queue that fails is marked with a `Lost` record and read no more, and `on_failure` is given
    its GPU's id and the cause. Leaving `stack` closes the epoll descriptors.
    """

    def __init__(
        self,
        version: tuple[int, int],
        stack: contextlib.ExitStack,
        on_failure: Callable[[int, str], None],
    ) -> None:
        self._capacity = Capacity(version)
        self._echoes = Echoes()
        self._pumps: dict[Pump, list[Queue]] = {}
        self._held_back: set[int] = set()  # descriptors whose streams need their next read
        self._on_failure = on_failure
        self.decoder = Decoder(os.sysconf("SC_PAGE_SIZE"))
        self.pacer = ReadPacer(self._capacity)
        self.busy = stack.enter_context(contextlib.closing(QueueSet()))
        self.rare = stack.enter_context(contextlib.closing(QueueSet()))

    def queue(self, gpu_id: int, lane: device.Lane, fd: int) -> Queue:
        """Wrap a descriptor, for `add`."""
        return Queue(fd, Stream(gpu_id, lane, self.decoder, self._capacity, self._echoes))

    def add(self, queues: Sequence[Queue], *, realtime: bool) -> Pump | None:
        """Begin to read these. With `realtime`, return the pump that has the busy ones."""
        pumped = [queue for queue in queues if queue.stream.lane.busy and realtime]
        pump = None
        if pumped:
            pump = Pump([queue.fd for queue in pumped], self._capacity.size_bytes)
            self._pumps[pump] = pumped
        for queue in queues:
            if pump and queue.stream.lane.busy:
                continue
            self._note_needs(queue)
            try:
                self._set_of(queue).add(queue)
            except OSError as error:
                self._fail(queue, error.errno or errno.EIO)
        return pump

    def remove(self, queues: Sequence[Queue], pump: Pump | None) -> Iterator[None]:
        """Read for the last time what `add` was given. Yields whenever the decoder is full."""
        unread = [queue for queue in queues if queue.fd in self._set_of(queue).queues]
        if pump:
            with contextlib.closing(pump):
                pump.stop()
                while self.read_pump(pump):
                    yield
            unread += self._pumps.pop(pump)
        for queue in sorted(unread, key=lambda queue: not queue.stream.lane.busy):
            self._read(queue)
            self._set_of(queue).discard(queue)
        for queue in queues:
            queue.stream.finish()
            self._held_back.discard(queue.fd)

    def read_ready(self, queues: QueueSet) -> bool:
        """Read each queue that holds anything, once. Return whether there was one."""
        read_in_c = self.decoder.read_ready
        if read_in_c is None or queues.epoll.closed:
            ready = queues.ready()
            for queue in ready:
                self._read(queue)
            return bool(ready)
        # A round in Python would cost more than its decoding, so C takes all the usual reads.
        short_bytes = self._capacity.short_read_bytes
        most_fds = len(queues.queues) or 1
        reads = read_in_c(queues.epoll.fileno(), most_fds, short_bytes, self._held_back)
        for fd, size, rest in reads:
            if size < 0:
                self._fail(queues.queues[fd], -size)
            elif len(rest) == size:
                self._take_read(queues.queues[fd], rest)
            else:
                self.pacer.count_read(fd, size)
                if rest:
                    queues.queues[fd].stream.feed(rest)
                    self._note_needs(queues.queues[fd])
        return bool(reads)

    def read_everything(self, *, empty_pumps: bool = False) -> None:
        """Read the busy queues and then the rare ones, so that what led to an event precedes it.

        Without `empty_pumps`, what does not fit in one batch stays in the pumps.
        """
        for pump in self._pumps:
            while self.read_pump(pump) and empty_pumps:
                pass
        self.read_ready(self.busy)
        self.read_ready(self.rare)

    def read_pump(self, pump: Pump) -> bool:
        """Decode what the pump holds, up to a full batch. Return whether the batch is full."""
        queues = self._pumps[pump]
        while pieces := pump.take():
            for piece in pieces:
                queue = queues[piece.source]
                if piece.dropped:
                    queue.stream.lost("pump", piece.dropped)
                if piece.dropped_long_read:
                    queue.stream.lost("driver")
                if piece.is_one_read:
                    queue.stream.feed_read(piece.data)
                else:
                    queue.stream.feed(piece.data)
                if piece.error:
                    self._fail(queue, piece.error)
            if self.decoder.count() >= MAX_GATHERED_RECORDS:
                return True
        return False

    def _set_of(self, queue: Queue) -> QueueSet:
        return self.busy if queue.stream.lane.busy else self.rare

    def _read(self, queue: Queue) -> None:
        try:
            data = os.read(queue.fd, READ_SIZE)
        except BlockingIOError:
            return
        except OSError as error:
            self._fail(queue, error.errno or errno.EIO)
            return
        self._take_read(queue, data)

    def _take_read(self, queue: Queue, data: bytes) -> None:
        if not data:
            self._fail(queue, END_OF_INPUT)
            return
        self.pacer.count_read(queue.fd, len(data))
        queue.stream.feed_read(data)
        self._note_needs(queue)

    def _note_needs(self, queue: Queue) -> None:
        """Note whether the C part must leave this queue's next read to its stream."""
        if queue.stream.needs_next_read:
            self._held_back.add(queue.fd)
        else:
            self._held_back.discard(queue.fd)

    def _fail(self, queue: Queue, number: int) -> None:
        self._set_of(queue).discard(queue)
        queue.stream.lost("read_error")
        cause = "the descriptor was closed" if number == END_OF_INPUT else os.strerror(number)
        self._on_failure(queue.stream.gpu_id, cause)
