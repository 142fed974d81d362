"""Reading the files of several flight recorders on several cores.

Each worker is a forked process that decompresses, checks, pairs and narrows some recorders' files,
and sends the batches down a pipe. We take one batch from each worker in turn, and go on to their
next recorders together. So recorders begin in the same order on any number of cores, and a worker
that gets ahead waits on its pipe. Only our own kinds of record are sent, which is all that the
analysis reads.

Forking is for a command's own process only: a library's caller may have threads, or a GPU.
"""

import contextlib
import fcntl
import math
import multiprocessing
import operator
import os
import pickle
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from tracer.errors import InputError
from tracer.recording.events import Tally
from tracer.records import HostActivity
from tracer.records.batch import Batch
from tracer.records.counts import Counts
from tracer.records.header import End, Header
from tracer.records.schema import KINDS, fields
from tracer.records.table import Table, is_uniform

_MAX_SHARED_NAMES = 256
_PIPE_BYTES = 1 << 20  # about a batch, so that a worker can go on to its next

Read = Callable[[list[str], Tally], Iterable[Batch]]
_Stream = Iterator[Batch | None]  # with None after each lane


class _Records(NamedTuple):
    """A batch on its way. A header goes once, since a trace's batches must share one object."""

    trace: int
    header: Header | None
    tables: list[Table]
    order: bytes
    end: End | None
    bytes_read: int


class _Done(NamedTuple):
    tally: Tally
    learnt: Any


class _Repeated:
    """A column that has one value throughout, as many do. It is unpickled as the whole column."""

    def __init__(self, value: bytes, length: int) -> None:
        self._value, self._length = value, length

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.mul, (self._value, self._length)


def _for_sending(table: Table, names: list[str]) -> Table:
    """Return a table that is cheaper to pickle, and good for nothing else until it is unpickled.

    Dicts would cost as much to send as to read, so those that the reader has left, as it does in
    small frames, are flattened here. `names` keeps their keys from one table to the next.
    """
    columns: dict[str, Any] = dict(table.given)
    for name, column in table.given.items():
        if isinstance(column, bytes) and is_uniform(column, fields(table.kind)[name].width):
            columns[name] = _Repeated(column[: len(column) // table.length], table.length)
    if table.kind is HostActivity and not isinstance(columns["vmstat"], Counts):
        counts = columns["vmstat"] = Counts.of(table.values("vmstat"), names)
        names[:] = counts.names[:_MAX_SHARED_NAMES]
    return Table(table.kind, table.length, columns)


def _open_pipe() -> tuple[BinaryIO, BinaryIO]:
    """Return a new pipe's ends, for reading and for writing."""
    read_fd, write_fd = os.pipe()
    with contextlib.suppress(OSError):  # a user may have only so many large pipes
        fcntl.fcntl(read_fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return open(read_fd, "rb"), open(write_fd, "wb")


def _send(pipe: BinaryIO, message: object) -> None:
    """Pickle straight into the pipe. multiprocessing's own would copy every column four times."""
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _send_all(pipe: BinaryIO, lanes: Sequence[list[str]], read: Read, tally: Tally) -> None:
    numbers: dict[Header, int] = {}
    names: list[str] = []
    for lane in lanes:
        for batch in read(lane, tally):
            batch = batch.only(KINDS)
            header = None if batch.header in numbers else batch.header
            number = numbers.setdefault(batch.header, len(numbers))
            tables = [_for_sending(table, names) for table in batch.tables.values()]
            _send(pipe, _Records(number, header, tables, batch.order, batch.end, tally.bytes_read))
        _send(pipe, None)


def _work(
    pipe: BinaryIO,
    others: Sequence[BinaryIO],
    lanes: Sequence[list[str]],
    read: Read,
    learnt: Callable[[], Any],
) -> None:
    # If the parent dies, our next write must fail, so nobody else may hold the pipes' other ends.
    for other in others:
        other.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tally = Tally()
    with contextlib.suppress(BrokenPipeError):
        try:
            _send_all(pipe, lanes, read, tally)
        except (InputError, MemoryError) as error:
            _send(pipe, error)
        else:
            _send(pipe, _Done(tally, learnt()))


def _receive(pipe: BinaryIO, tally: Tally, learn: Callable[[Any], None]) -> _Stream:
    headers: dict[int, Header] = {}
    bytes_read = 0
    while True:
        try:
            message = pickle.load(pipe)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise InputError(
                "a process that was reading the inputs was killed",
                remedy="see dmesg for a lack of memory, or read on one core with taskset -c 0",
            ) from None
        if message is None:
            yield None
            continue
        if isinstance(message, Exception):
            raise message
        if isinstance(message, _Done):
            tally.add(message.tally)
            learn(message.learnt)
            return
        tally.bytes_read += message.bytes_read - bytes_read
        bytes_read = message.bytes_read
        header = headers.setdefault(message.trace, message.header)
        yield Batch.from_tables(message.tables, message.order, header=header, end=message.end)


def read_lanes(
    lanes: Sequence[list[str]],
    read: Read,
    tally: Tally,
    *,
    workers: int,
    learnt: Callable[[], Any],
    learn: Callable[[Any], None],
) -> Iterator[Batch]:
    """Yield what `read` gives for each lane. Each worker's `learnt()` is passed to our `learn`."""
    context = multiprocessing.get_context("fork")
    workers = min(workers, len(lanes))
    pipes: list[BinaryIO] = []
    processes = []
    streams: list[_Stream] = []
    try:
        for number in range(workers):
            share = lanes[number::workers]
            try:
                ours, theirs = _open_pipe()
                pipes.append(ours)
                arguments = theirs, pipes, share, read, learnt
                process = context.Process(target=_work, args=arguments, daemon=True)
                with theirs:
                    process.start()
            except OSError:  # at a limit on processes or descriptors, we do that share ourselves
                streams.append(_read_here(share, read, tally))
            else:
                processes.append(process)
                streams.append(_receive(ours, tally, learn))
        # One round more than there are lanes each, in which the workers say how it went.
        for _ in range(math.ceil(len(lanes) / workers) + 1):
            yield from _in_turns(streams)
    finally:
        for process in processes:
            process.kill()
            process.join()
        for pipe in pipes:
            pipe.close()


def _read_here(lanes: Sequence[list[str]], read: Read, tally: Tally) -> _Stream:
    for lane in lanes:
        yield from read(lane, tally)
        yield None


def _in_turns(streams: Sequence[_Stream]) -> Iterator[Batch]:
    """Yield the batches of one lane from each stream."""
    unfinished = list(streams)
    while unfinished:
        for stream in list(unfinished):
            batch = next(stream, None)
            if batch is None:
                unfinished.remove(stream)
            else:
                yield batch
