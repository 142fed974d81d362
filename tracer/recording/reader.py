"""`tracer.read`: recordings and logs as records. Nothing here imports trio."""

from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from tracer.recording.inputs import Inputs
from tracer.recording.paths import StrPath
from tracer.recording.selection import Selection, Time
from tracer.records import Generic, Record
from tracer.records.batch import Batch
from tracer.records.header import NO_HEADER, Header
from tracer.records.kfd import SPANS
from tracer.records.schema import fields

if TYPE_CHECKING:
    import pyarrow
    from numpy.typing import NDArray


R = TypeVar("R", bound=Record)
B = TypeVar("B", bound=Record)
C = TypeVar("C", bound=Record)


class Recording:
    """What `tracer.read` gives. Iterate for its records, or call `batches` for them in bulk.

    Each iteration reads from the start, holding one frame at a time. A pipe can be read only once.
    Leaving the `with` block, or `close`, closes whatever an unfinished iteration has open.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._iterations: list[Generator[Batch, None, None]] = []
        self._header: Header | None = None
        self._ahead: tuple[Batch, Iterator[Batch]] | None = None  # of a pipe, read for its header

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close any open file. Files can still be read again afterwards."""
        self._ahead = None
        while self._iterations:
            self._iterations.pop().close()

    @property
    def complete(self) -> bool:
        """Whether all that has been read so far was whole, with nothing cut off or damaged."""
        return self._inputs.complete

    @property
    def problems(self) -> list[str]:
        """A line for each thing that was wrong with what has been read so far."""
        return self._inputs.problems

    @property
    def header(self) -> Header:
        """The header of the first trace. Each batch has its own."""
        if self._header is None:
            batches = self._start(spans=True)
            first = next(batches, None)
            if first is None:
                return NO_HEADER
            self._header = first.header
            if self._inputs.rereadable:
                batches.close()
            else:
                self._ahead = first, batches
        return self._header

    def __iter__(self) -> Iterator[Record]:
        return self.records()

    @overload
    def records(self) -> Iterator[Record]: ...
    @overload
    def records(self, a: type[R], b: type[B], /) -> Iterator[R | B]: ...
    @overload
    def records(self, a: type[R], b: type[B], c: type[C], /) -> Iterator[R | B | C]: ...
    @overload
    def records(self, *kinds: type[R]) -> Iterator[R]: ...
    def records(self, *kinds: type[Record]) -> Iterator[Any]:
        """Iterate over the records of these types, or of all. A span follows its last event."""
        for kind in kinds:
            if kind is not Generic:
                fields(kind)  # which refuses what is no record
        batches = self.batches(spans=not kinds or any(kind in SPANS for kind in kinds))
        return (record for batch in batches for record in batch.records(*kinds))

    def batches(self, *, spans: bool = True) -> Iterator[Batch]:
        """Iterate over the batches. Without `spans`, they have only the events that were stored."""
        if self._ahead:
            (first, rest), self._ahead = self._ahead, None
            yield first if spans else first.without(SPANS)
            for batch in rest:
                yield batch if spans else batch.without(SPANS)
            return
        for batch in self._start(spans=spans):
            self._header = self._header or batch.header
            yield batch

    def to_numpy(self, kind: type[Record] | str) -> "dict[str, NDArray[Any]]":
        """Return one kind's fields as arrays. Those that may be None are masked."""
        from tracer.records.arrays import to_numpy

        return to_numpy(self.batches(), kind)

    def to_arrow(self, kind: type[Record] | str) -> "pyarrow.Table":
        """Return one kind as an Arrow table. This needs the `parquet` extra."""
        from tracer.records.arrays import to_arrow

        return to_arrow(self.batches(), kind)

    def _start(self, *, spans: bool) -> Generator[Batch, None, None]:
        self._iterations.append(self._inputs.batches(spans=spans))
        return self._iterations[-1]


def read(
    path: StrPath,
    *more: StrPath,
    page_size: int = 4096,
    since: Time | None = None,
    until: Time | None = None,
    around: Time | None = None,
    margin: str | float | None = None,
    pids: Iterable[int | str] = (),
    jobs: Iterable[int | str] = (),
    hosts: Iterable[str] = (),
    in_time_order: bool = False,
) -> Recording:
    """Open recordings, logs, PyTorch traces, folders of them, or "-" for standard input.

    They are told apart by content, and anything that two of them hold counts once. One file follows
    another, unless `in_time_order` merges them by the wall clock. `page_size` is that of the
    machine that a log of driver lines comes from.

    The other arguments narrow the inputs, as the options of `kfd-tracer report` do. A time is a
    text such as "04:30" or "-5m", a datetime, or seconds: after the start, or if negative before
    the end. `around` is a time, "stall", "reset", or another incident's id, with `margin` seconds
    on either side. A pid may be a text with a host, as in "node7:4242".

    Raises InputError for a file that cannot be read, at once or while iterating, and ValueError
    for an argument that makes no sense.
    """
    selection = Selection.of(
        since=since, until=until, around=around, margin=margin, pids=pids, jobs=jobs, hosts=hosts
    )
    inputs = Inputs([path, *more], selection, page_size=page_size, in_time_order=in_time_order)
    return Recording(inputs)
