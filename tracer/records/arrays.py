"""A table's columns as numpy arrays. No other module turns a column's bytes into an array.

`raw` and the functions near it look at a column in place, for the analysis and the exports.
`to_numpy` and `to_arrow` copy all the records of one kind, for users. After the kind's own fields
they add `unix_ns`, `host`, `trace_id` and `simulated`, which say where each record is from, so
that the rows of many traces can stand in one table.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.records.base import Record
from tracer.records.batch import Batch
from tracer.records.counts import Counts
from tracer.records.header import NO_HEADER, Header
from tracer.records.schema import BY_NAME, CODES, Field, enum_name, fields, find_kind
from tracer.records.table import Column, Table, Texts

Array = NDArray[Any]
Mask = NDArray[np.bool_]

# Small batches are joined up to this many records, since each conversion has a fixed cost.
_JOIN_RECORDS = 65_536
_JOIN_TABLES = 1024


class Numbers(NamedTuple):
    """A column of numbers. Where `missing` is true the field is None, and the value is no use."""

    values: Array
    missing: Mask


class Labels(NamedTuple):
    """A column of texts: row `n` is `names[codes[n]]`, or None where `missing` is true."""

    codes: Array
    names: list[str]
    missing: Mask


def raw(table: Table, name: str) -> Array:
    """Return a field's numbers, or the codes of a text, without a copy. The array is read-only.

    None is still the field's `null`. A field that holds tuples or dicts has no array.
    """
    return _in_place(fields(table.kind)[name], table.columns[name])


def missing(table: Table, name: str) -> Mask:
    """Return which records have None in a field."""
    return numbers(fields(table.kind)[name], table.columns[name]).missing


def equals(table: Table, name: str, text: str) -> Mask:
    """Return which records have `text` in a text or enumeration, such as "open" in `outcome`."""
    codes, names, is_missing = labels(fields(table.kind)[name], table.columns[name])
    matches = np.array([candidate == text for candidate in names])
    found: Mask = matches[codes] & ~is_missing
    return found


def places(batch: Batch, kind: type[Record]) -> Array:
    """Return the position in the batch of each record of one kind."""
    return np.flatnonzero(np.frombuffer(batch.order, np.uint8) == CODES[kind])


def take_rows(table: Table, rows: Array) -> Table:
    """Return a table of the records at these positions, in this order."""
    columns: dict[str, Column] = {}
    for name, column in table.given.items():
        if isinstance(column, list | Counts):
            values = table.values(name)
            columns[name] = [values[row] for row in rows.tolist()]
        elif isinstance(column, Texts):
            columns[name] = Texts(raw(table, name)[rows].tobytes(), column.names)
        else:
            columns[name] = raw(table, name)[rows].tobytes()
    return Table(table.kind, len(rows), columns)


def take(batch: Batch, masks: Mapping[type[Record], Mask]) -> Batch:
    """Keep the records that each kind's mask marks. A kind that has no mask is left out.

    This is `Batch.where` at numpy's speed.
    """
    batch = batch.only([kind for kind, mask in masks.items() if mask.any()])
    partly_kept = [kind for kind in batch.tables if not masks[kind].all()]
    if not partly_kept:
        return batch
    tables = dict(batch.tables)
    keep = np.ones(len(batch), np.bool_)
    for kind in partly_kept:
        keep[places(batch, kind)] = masks[kind]
        tables[kind] = take_rows(tables[kind], np.flatnonzero(masks[kind]))
    order = np.frombuffer(batch.order, np.uint8)[keep]
    return batch.with_tables(tables.values(), order.tobytes())


def numbers(field: Field, column: Column) -> Numbers:
    """Return a packed column's numbers or codes, without a copy, and which of them are None."""
    values = _in_place(field, column)
    if field.dtype == "f8":
        return Numbers(values, np.isnan(values))
    return Numbers(values, values == field.null)


def labels(field: Field, column: Column) -> Labels:
    """Return a text or an enumeration as codes into a list of names, which is never empty."""
    codes, is_missing = numbers(field, column)
    if isinstance(column, Texts):
        names = list(column.names)
    elif codes.size and codes.min() >= 0 and codes.max() < len(field.names):
        names = list(field.names)
    else:
        # A newer driver may send a number that we have no name for.
        found, codes = np.unique(codes, return_inverse=True)
        names = [enum_name(field.names, number) for number in found.tolist()]
    return Labels(np.where(is_missing, 0, codes).astype(np.int32), names or [""], is_missing)


def wall_clock(table: Table, header: Header) -> Numbers:
    """Return each record's `unix_ns`, and which of them are unknown."""
    times, is_missing = numbers(fields(table.kind)["time_ns"], table.columns["time_ns"])
    offset = header.unix_ns(0)
    if offset is None or abs(offset) >= 2**63:
        return Numbers(np.zeros_like(times), np.ones_like(is_missing))
    moved = times + offset
    overflowed = (moved < times) != (offset < 0)  # 64 bits of nanoseconds end in the year 2262
    return Numbers(moved, is_missing | overflowed)


def to_numpy(batches: Iterable[Batch], kind: type[Record] | str) -> dict[str, Array]:
    """Return an array for each field of a kind. A number that can be None is in a masked array."""
    parts = [_arrays(table, header) for table, header in _tables(batches, kind)]
    columns = {}
    for name in list(parts[0]):
        arrays = [part.pop(name) for part in parts]
        is_masked = any(isinstance(array, np.ma.MaskedArray) for array in arrays)
        join: Any = np.ma.concatenate if is_masked else np.concatenate
        columns[name] = join(arrays)
    return columns


def to_arrow(batches: Iterable[Batch], kind: type[Record] | str) -> Any:
    """Return a `pyarrow.Table` of one kind, with the columns of the Parquet export."""
    from tracer.records import arrow  # which needs an extra

    return arrow.concatenate(_tables(batches, kind))


def _in_place(field: Field, column: Column) -> Array:
    if isinstance(column, list):
        raise TypeError(f"{field.name} holds tuples or dicts, and not numbers")
    if isinstance(column, Texts):
        return np.frombuffer(column.codes, field.dtype)
    return np.frombuffer(column, field.dtype)


def _tables(batches: Iterable[Batch], kind: type[Record] | str) -> Iterator[tuple[Table, Header]]:
    """Yield the kind's records in order, in at least one table."""
    if isinstance(kind, str):
        kind, batches = _kind_named(kind, iter(batches))
    fields(kind)  # refuses a type that is not a record
    held: list[Table] = []
    header, count = NO_HEADER, 0
    for batch in batches:
        if kind not in batch.tables:
            continue
        is_full = count >= _JOIN_RECORDS or len(held) >= _JOIN_TABLES
        if held and (is_full or batch.header is not header):
            yield Table.join(held), header
            held, count = [], 0
        held.append(batch.tables[kind])
        header = batch.header
        count += batch.count(kind)
    if held:
        yield Table.join(held), header
    else:
        yield Table(kind, 0, {}), header


def _kind_named(name: str, batches: Iterator[Batch]) -> tuple[type[Record], Iterator[Batch]]:
    """Return the kind of this name, and the batches from its first record on."""
    known = find_kind(name)
    if known:
        return known, batches
    # A user's kind whose class is not imported exists only once a batch of it has been read.
    for batch in batches:
        for kind in batch.tables:
            if kind.kind == name:
                return kind, chain([batch], batches)
    raise ValueError(f"{name!r} is not a kind of record: use one of {', '.join(BY_NAME)}")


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
        codes, names, is_missing = labels(field, column)
        texts: Array = np.array(names, object)[codes]
        texts[is_missing] = None
        return texts
    values, is_missing = numbers(field, column)
    if field.form == "flag":
        values = values.astype(np.bool_)
    if field.optional or is_missing.any():
        return np.ma.MaskedArray(values, is_missing)
    return values
