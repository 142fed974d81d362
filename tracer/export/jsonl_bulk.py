"""JSON lines at numpy's speed. A property test holds its text equal to that of `jsonl`."""

from collections.abc import Iterable

from tracer.export import cells, jsonl
from tracer.export.cells import Cells, Text
from tracer.records import arrays
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.schema import fields
from tracer.records.table import Table

# With fewer records of each kind than this, numpy's cost for each call outweighs its speed.
FEW_RECORDS = 100

_NULL = b"null"


def encode(batch: Batch, *, merged: bool) -> Iterable[Text]:
    """Return a line for each record. With `merged`, each also has `host` and `unix_ns`."""
    if len(batch) <= FEW_RECORDS * len(batch.tables):
        return [jsonl.encode(batch, merged=merged).encode()]
    return spell(batch, merged=merged)


def spell(batch: Batch, *, merged: bool) -> Iterable[Text]:
    """Do as `encode`, with numpy however small the batch is."""
    return cells.spell_batch(batch, lambda table: _line(table, batch.header, merged))


def _dump(value: object) -> bytes:
    return jsonl.dump(value).encode()


def _line(table: Table, header: Header, merged: bool) -> list[Cells]:
    parts: list[Cells] = [b'{"kind":' + _dump(table.kind.kind)]
    for name in fields(table.kind):
        parts += [b"," + _dump(name) + b":", cells.column(table, name, _dump, none=_NULL)]
    if merged:
        parts.append(b',"host":' + _dump(header.host) + b',"unix_ns":')
        parts.append(cells.integers(arrays.wall_clock(table, header), none=_NULL))
    if header.simulated:
        parts.append(b',"simulated":true')
    return [*parts, b"}\n"]
