"""Our tables as Arrow's. Importing this needs the `parquet` extra."""

import json
from collections.abc import Iterable
from typing import IO, Any

import attrs
import numpy as np

from tracer.errors import InputError, missing_extra
from tracer.records.arrays import labels, numbers, wall_clock
from tracer.records.header import End, Header
from tracer.records.schema import KINDS, Field, fields
from tracer.records.table import Column, Table

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    raise missing_extra("Parquet or Arrow output", "parquet") from None

# Microseconds, because Spark refuses a finer timestamp. `unix_ns` has every digit.
_TIME = pa.timestamp("us", "UTC")
# A field of any other type is JSON text.
_NESTED = {
    tuple[str, ...]: pa.list_(pa.string()),
    tuple[int, ...]: pa.list_(pa.uint64()),
    dict[str, str]: pa.map_(pa.string(), pa.string()),
    dict[str, int]: pa.map_(pa.string(), pa.uint64()),
    tuple[float, ...]: pa.list_(pa.float64()),
    tuple[bool, ...]: pa.list_(pa.bool_()),
    dict[str, float]: pa.map_(pa.string(), pa.float64()),
    dict[str, bool]: pa.map_(pa.string(), pa.bool_()),
}
# Our own lists hold addresses and counts. A user's may hold negative numbers.
_NESTED_OF_USERS = _NESTED | {
    tuple[int, ...]: pa.list_(pa.int64()),
    dict[str, int]: pa.map_(pa.string(), pa.int64()),
}
_MISFIT = (pa.ArrowException, OverflowError, TypeError, ValueError)

TRACE_SCHEMA = pa.schema(
    {
        "time_ns": pa.int64(),
        "end_ns": pa.int64(),
        "complete": pa.bool_(),
        "target": pa.string(),
        "command": pa.list_(pa.string()),
        "kernel": pa.string(),
        "boot_id": pa.string(),
        "gpus": pa.string(),
        "unix_ns": pa.int64(),
        "time": _TIME,
        "trace_id": pa.string(),
        "simulated": pa.bool_(),
    }
)


def convert(table: Table, header: Header, *, host: bool) -> Any:
    """Return one table as Arrow's, with the columns that say where its records are from.

    Text is left as codes and names, so a long kernel name is held once.
    """
    nested = _NESTED if table.kind in KINDS else _NESTED_OF_USERS
    columns = {}
    for name, field in fields(table.kind).items():
        try:
            columns[name] = _array(field, table.columns[name], nested)
        except _MISFIT:
            raise InputError(
                f"the field {name} of a {table.kind.kind} record does not fit its column",
                remedy="export to jsonl to see it, or choose other kinds with --kind",
            ) from None
    unix_ns, missing = wall_clock(table, header)
    columns["unix_ns"] = pa.array(unix_ns, mask=missing)
    columns["time"] = pa.array(unix_ns // 1000, _TIME, mask=missing)
    if host:
        columns["host"] = _repeated(header.host, table.length)
    columns["trace_id"] = _repeated(header.trace_id, table.length)
    columns["simulated"] = pa.array(np.full(table.length, header.simulated))
    return pa.table(columns)


def concatenate(tables: Iterable[tuple[Table, Header]]) -> Any:
    """Join at least one table into one with plain strings, which every Arrow function takes."""
    whole = pa.concat_tables(convert(table, header, host=True) for table, header in tables)
    plain = [
        field.with_type(pa.large_string()) if pa.types.is_dictionary(field.type) else field
        for field in whole.schema
    ]
    columns = [_plain(column) for column in whole.columns]
    return pa.Table.from_arrays(columns, schema=pa.schema(plain))


def describe(header: Header, end: End) -> Any:
    """Return the one row that says what a trace was of, and how it ended."""
    unix_ns = _fitting(header.start_unix_ns)
    row = {
        "time_ns": _fitting(header.start_ns),
        "end_ns": _fitting(end.time_ns),
        "complete": end.complete,
        "target": header.target,
        "command": header.command,
        "kernel": header.kernel,
        "boot_id": header.boot_id,
        "gpus": json.dumps([attrs.asdict(gpu) for gpu in header.gpus]),
        "unix_ns": unix_ns,
        "time": None if unix_ns is None else unix_ns // 1000,
        "trace_id": header.trace_id,
        "simulated": header.simulated,
    }
    return pa.Table.from_pylist([row], TRACE_SCHEMA)


def parquet_writer(stream: IO[bytes], schema: Any) -> Any:
    """Return a `pyarrow.parquet.ParquetWriter` for tables that `convert` or `describe` gave."""
    # Times rise steadily, and never repeat enough for a dictionary to pay.
    rising = ["time_ns", "unix_ns", "time"]
    return pq.ParquetWriter(
        stream,
        schema,
        compression="zstd",
        use_dictionary=[name for name in schema.names if name not in rising],
        column_encoding=dict.fromkeys(rising, "DELTA_BINARY_PACKED"),
        store_schema=False,  # or Arrow's readers would make categories of our coded text
    )


def _fitting(number: int | None) -> int | None:
    """Return a number if a signed 64-bit column can hold it."""
    return number if number is not None and abs(number) < 2**63 else None


def _plain(column: Any) -> Any:
    if not pa.types.is_dictionary(column.type):
        return column
    parts = [part.dictionary.cast(pa.large_string()).take(part.indices) for part in column.chunks]
    return pa.chunked_array(parts, pa.large_string())


def _array(field: Field, column: Column, nested: dict[Any, Any]) -> Any:
    if isinstance(column, list):
        if field.type in nested:
            return pa.array(column, nested[field.type])
        texts = [
            None if value is None else json.dumps(value, default=bytes.hex) for value in column
        ]
        return pa.array(texts, pa.string())
    if field.form in ("text", "enum"):
        codes, names, missing = labels(field, column)
        return pa.DictionaryArray.from_arrays(
            pa.array(codes, mask=missing), pa.array(names, pa.string())
        )
    values, missing = numbers(field, column)
    return pa.array(values.astype(np.bool_) if field.form == "flag" else values, mask=missing)


def _repeated(text: str | None, length: int) -> Any:
    codes = pa.array(np.zeros(length, np.int32), mask=np.full(length, text is None))
    return pa.DictionaryArray.from_arrays(codes, pa.array([text or ""]))
