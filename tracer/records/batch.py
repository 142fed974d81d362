"""The unit that travels through channels and files: records in arrival order, held as columns.

A batch has one table for each kind, and `order`: a byte for each record that names its kind. So
the n-th time that a kind's code comes in `order`, it stands for the n-th row of that kind's table.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import compress, repeat
from typing import Any, ClassVar, TypeVar, overload

from tracer.records.base import Generic, Record
from tracer.records.header import NO_HEADER, End, Header
from tracer.records.schema import CODES
from tracer.records.table import Table

R = TypeVar("R", bound=Record)


class Batch:
    """Records from one trace. Iterating builds them; until then they are only columns.

    `header` says where they come from. `end` is set on a trace's last batch. A batch may be
    empty, and is shared between sinks, so nobody changes one.

    Those two, `len`, iteration, `records` and `count` are public. The rest works on the columns,
    and is for our own modules.
    """

    __slots__ = ("end", "header", "order", "tables")
    is_paired: ClassVar[bool] = False

    def __init__(
        self, records: Iterable[Record] = (), *, header: Header = NO_HEADER, end: End | None = None
    ) -> None:
        groups: dict[type[Record], list[Record]] = {}
        kinds = []
        for record in records:
            groups.setdefault(type(record), []).append(record)
            kinds.append(type(record))
        self.tables = {kind: Table.of(kind, group) for kind, group in groups.items()}
        self.order = bytes(map(CODES.__getitem__, kinds))
        self.header = header
        self.end = end

    @classmethod
    def from_tables(
        cls,
        tables: Iterable[Table],
        order: bytes | None = None,
        *,
        header: Header = NO_HEADER,
        end: End | None = None,
    ) -> "Batch":
        """Make a batch of one table for each kind. Without `order`, one follows the other."""
        batch = cls.__new__(cls)
        batch.tables = {table.kind: table for table in tables if table.length}
        if order is None:
            order = b"".join(bytes([CODES[k]]) * t.length for k, t in batch.tables.items())
        batch.order = order
        batch.header = header
        batch.end = end
        return batch

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> "Batch":
        """Make one batch of several of the same trace."""
        if len(batches) == 1:
            return batches[0]
        parts: dict[type[Record], list[Table]] = {}
        for batch in batches:
            for kind, table in batch.tables.items():
                parts.setdefault(kind, []).append(table)
        order = b"".join(batch.order for batch in batches)
        return batches[-1].with_tables(map(Table.join, parts.values()), order)

    def with_tables(self, tables: Iterable[Table], order: bytes | None = None) -> "Batch":
        """Return other records under the same header and end."""
        return self.from_tables(tables, order, header=self.header, end=self.end)

    def with_origin(self, header: Header, end: End | None = None) -> "Batch":
        """Return the same records under another header and end."""
        return self.from_tables(self.tables.values(), self.order, header=header, end=end)

    def __len__(self) -> int:
        return len(self.order)

    def __iter__(self) -> Iterator[Record]:
        rows = {CODES[kind]: iter(table.records()) for kind, table in self.tables.items()}
        return _in_order(self.order, rows)

    def __repr__(self) -> str:
        counts = ", ".join(f"{table.length} {kind.kind}" for kind, table in self.tables.items())
        return f"<Batch of {counts or 'nothing'}>"

    @overload
    def records(self) -> Iterator[Record]: ...
    @overload
    def records(self, *kinds: type[R]) -> Iterator[R]: ...
    def records(self, *kinds: type[Record]) -> Iterator[Any]:
        """Iterate over the records of these types, or over all of them, in order."""
        if Generic in kinds:
            kinds += tuple(kind for kind in self.tables if issubclass(kind, Generic))
        return iter(self.only(kinds) if kinds else self)

    def count(self, kind: type[Record]) -> int:
        """Return how many records of this type there are, without building them."""
        return self.tables[kind].length if kind in self.tables else 0

    def only(self, kinds: Collection[type[Record]]) -> "Batch":
        """Keep the records of these kinds."""
        unwanted = bytes(CODES[kind] for kind in self.tables if kind not in kinds)
        if not unwanted:
            return self
        tables = [table for kind, table in self.tables.items() if kind in kinds]
        return self.with_tables(tables, self.order.translate(None, unwanted) if tables else b"")

    def without(self, kinds: Collection[type[Record]]) -> "Batch":
        """Leave out the records of these kinds."""
        return self.only([kind for kind in self.tables if kind not in kinds])

    def where(self, choose: Callable[[Table], bytes | bool]) -> "Batch":
        """Keep what `choose` says of each table: all (True), none (False), or a mask's rows."""
        choices = {kind: choose(table) for kind, table in self.tables.items()}
        batch = self.without([kind for kind, choice in choices.items() if choice is False])
        masks = {k: mask for k, mask in choices.items() if isinstance(mask, bytes) and 0 in mask}
        if not masks:
            return batch
        is_kept = {CODES[kind]: iter(masks.get(kind) or repeat(1)) for kind in batch.tables}
        order = bytes(compress(batch.order, _in_order(batch.order, is_kept)))
        tables = (t.where(masks[k]) if k in masks else t for k, t in batch.tables.items())
        return batch.with_tables(tables, order)

    def pieces(self, length: int) -> Iterator["Batch"]:
        """Split the batch into parts of at most `length` records."""
        return self.split(range(length, len(self), length))

    def pieces_within(self, size_bytes: int) -> Iterator["Batch"]:
        """Split the batch into parts that hold about this much at most."""
        parts = max(math.ceil(self.size_bytes() / size_bytes), 1)
        return self.pieces(max(math.ceil(len(self) / parts), 1))

    def split(self, places: Sequence[int]) -> Iterator["Batch"]:
        """Split the batch before each of these rising positions. Only the last part keeps `end`."""
        if not places:
            yield self
            return
        taken = dict.fromkeys(self.tables, 0)
        for start, stop in zip([0, *places], [*places, None], strict=True):
            order = self.order[start:stop]
            tables = []
            for kind, table in self.tables.items():
                count = order.count(CODES[kind])
                if count:
                    tables.append(table.slice(taken[kind], taken[kind] + count))
                    taken[kind] += count
            end = self.end if stop is None else None
            yield self.from_tables(tables, order, header=self.header, end=end)

    def size_bytes(self) -> int:
        """Return about how much the columns hold."""
        return len(self.order) + sum(table.size_bytes() for table in self.tables.values())


class PairedBatch(Batch):
    """A batch whose spans are final, because records were cut or left out after pairing."""

    __slots__ = ()
    is_paired = True

    @classmethod
    def of(cls, batch: Batch) -> Batch:
        """Return the same records, header and end."""
        return cls.from_tables(
            batch.tables.values(), batch.order, header=batch.header, end=batch.end
        )


def _in_order(order: bytes, rows: dict[int, Iterator[Any]]) -> Iterator[Any]:
    """For each code in `order`, give the next item of that code's iterator."""
    return map(next, map(rows.__getitem__, order))
