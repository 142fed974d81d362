"""The records of one kind as numpy columns or an Arrow table.

After the kind's own fields come `unix_ns`, `host`, `trace_id` and `simulated`, which say where
each record is from, so that the rows of many traces can stand in one table.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.records.base import Record
from tracer.records.batch import Batch
from tracer.records.header import NO_HEADER, Header
from tracer.records.schema import BY_NAME, Field, enum_name, fields
from tracer.records.table import Column, Table, Texts

Array = NDArray[Any]

# Small batches are joined up to this many records, since each conversion has a fixed cost.
_JOIN_RECORDS = 65_536
_JOIN_TABLES = 1024


def to_numpy(batches: Iterable[Batch], kind: type[Record] | str) -> dict[str, Array]:
    """An array for each field. A number that can be None is in a masked array."""
    parts = [_arrays(table, header) for table, header in _tables(batches, kind)]
    columns = {}
    for name in list(parts[0]):
        arrays = [part.pop(name) for part in parts]
        masked = any(isinstance(array, np.ma.MaskedArray) for array in arrays)
        columns[name] = (np.ma if masked else np).concatenate(arrays)
    return columns


def to_arrow(batches: Iterable[Batch], kind: type[Record] | str) -> Any:
    """A `pyarrow.Table` with the columns of the Parquet export."""
    from tracer.records import arrow

    return arrow.concatenate(_tables(batches, kind))


def numbers(field: Field, column: Column) -> tuple[Array, NDArray[np.bool_]]:
    """A packed column's numbers or codes, without a copy, and which of them are None."""
    assert not isinstance(column, list)
    values = np.frombuffer(column.codes if isinstance(column, Texts) else column, field.dtype)
    return values, np.isnan(values) if field.dtype == "f8" else values == field.null


def labels(field: Field, column: Column) -> tuple[Array, list[str], NDArray[np.bool_]]:
    """A text or enumeration as codes, the names that they index, and which of them are None."""
    codes, missing = numbers(field, column)
    if isinstance(column, Texts):
        names = list(column.names)
    elif codes.size and codes.min() >= 0 and codes.max() < len(field.names):
        names = list(field.names)
    else:
        found, codes = np.unique(codes, return_inverse=True)
        names = [enum_name(field.names, number) for number in found.tolist()]
    return np.where(missing, 0, codes).astype(np.int32), names or [""], missing


def wall_clock(table: Table, header: Header) -> tuple[Array, NDArray[np.bool_]]:
    """Each record's `unix_ns`, and which of them are unknown."""
    times, missing = numbers(fields(table.kind)["time_ns"], table.columns["time_ns"])
    offset = header.unix_ns(0)
    if offset is None or abs(offset) >= 2**63:
        return np.zeros_like(times), np.ones_like(missing)
    moved = times + offset
    return moved, missing | ((moved < times) != (offset < 0))  # 64 bits end in the year 2262


def _tables(batches: Iterable[Batch], kind: type[Record] | str) -> Iterator[tuple[Table, Header]]:
    """The kind's records in order, in at least one table."""
    if isinstance(kind, str):
        if kind not in BY_NAME:
            raise ValueError(f"{kind!r} is not a kind of record: use one of {', '.join(BY_NAME)}")
        kind = BY_NAME[kind]
    fields(kind)
    held: list[Table] = []
    header, count = NO_HEADER, 0
    for batch in batches:
        if table := batch.tables.get(kind):
            full = count >= _JOIN_RECORDS or len(held) >= _JOIN_TABLES
            if held and (full or batch.header is not header):
                yield Table.join(held), header
                held, count = [], 0
            held.append(table)
            header, count = batch.header, count + table.length
    yield Table.join(held) if held else Table(kind, 0, {}), header


def _arrays(table: Table, header: Header) -> dict[str, Array]:
    arrays = {name: _array(f, table.columns[name]) for name, f in fields(table.kind).items()}
    return arrays | {
        "unix_ns": np.ma.MaskedArray(*wall_clock(table, header)),
        "host": np.array([header.host], object).repeat(table.length),
        "trace_id": np.array([header.trace_id], object).repeat(table.length),
        "simulated": np.full(table.length, header.simulated),
    }


def _array(field: Field, column: Column) -> Array:
    if isinstance(column, list):
        return np.fromiter(column, object, len(column))
    if field.form in ("text", "enum"):
        codes, names, missing = labels(field, column)
        texts: Array = np.array(names, object)[codes]
        texts[missing] = None
        return texts
    values, missing = numbers(field, column)
    if field.form == "flag":
        values = values.astype(np.bool_)
    return np.ma.MaskedArray(values, missing) if field.optional or missing.any() else values
