"""Gathers decoded lines until someone takes them as a batch."""

from collections.abc import Callable

from tracer.kfd import native
from tracer.kfd.lines import TIMED_CODES, TIMED_COLUMNS, TimedLines
from tracer.records import Record
from tracer.records.batch import Batch
from tracer.records.schema import CODES
from tracer.records.table import Table

_MAX_PAGE_SIZE = 1 << 30
_TIME_BYTES = 8  # every kind's first column is its time

_ReadReady = Callable[[int, int, int, set[int]], list[tuple[int, int, bytes]]]


class Decoder:
    """`feed` takes the timed lines, in C where that is built. The rest are given to `add`.

    With the C part there is also `read_ready(epoll_fd, most_fds, short_bytes, held_back_fds)`. It
    reads each ready descriptor once. It decodes a read of up to `short_bytes` at once, unless the
    descriptor is among `held_back_fds`, whose bytes the caller must see. For each read it returns
    the descriptor, the size or else -errno, and the bytes that it did not decode.
    """

    def __init__(self, page_size: int, *, prefixed: bool = False) -> None:
        if not 0 < page_size <= _MAX_PAGE_SIZE:
            raise ValueError(f"{page_size} is not a page size")
        make: Callable[..., TimedLines] = native.MODULE.TimedLines if native.MODULE else TimedLines
        self._timed = make(page_size, prefixed, TIMED_CODES)
        self._others: dict[type[Record], list[Record]] = {}
        self.feed = self._timed.feed
        self.count = self._timed.count
        self.latest_ns = self._timed.latest_ns
        self.read_ready: _ReadReady | None = None
        if native.MODULE:
            self.read_ready = self._timed.read_ready  # type: ignore[attr-defined]

    def add(self, record: Record) -> None:
        """Gather a record that was decoded elsewhere, after all that came so far."""
        self._others.setdefault(type(record), []).append(record)
        self._timed.mark(CODES[type(record)])

    def take(self) -> Batch:
        """Return all that has been gathered, and start afresh."""
        order, packed = self._timed.take()
        tables = [
            Table(kind, len(columns[0]) // _TIME_BYTES, dict(zip(names, columns, strict=True)))
            for (kind, names), columns in zip(TIMED_COLUMNS.items(), packed, strict=True)
            if columns
        ]
        tables += [Table.of(kind, group) for kind, group in self._others.items()]
        self._others.clear()
        return Batch.from_tables(tables, order)
