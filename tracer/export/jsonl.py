"""One JSON object a record. The output is ASCII, so no name in it can drive a terminal."""

import json
import math
from collections.abc import Iterable
from typing import Any

from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.schema import CODES, Field, fields
from tracer.records.table import Table


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


_encode = json.JSONEncoder(separators=(",", ":"), default=bytes.hex, allow_nan=False).encode


def _dump(value: Any) -> str:
    try:
        return _encode(value)
    except ValueError:
        return _encode(_finite(value))


def _integers(values: list[Any]) -> Iterable[Any]:
    return ["null" if value is None else value for value in values] if None in values else values


def _column(field: Field, values: list[Any]) -> Iterable[Any]:
    if field.form == "object" or field.dtype == "f8":
        return map(_dump, values)
    if field.form == "number":
        return _integers(values)
    return map({value: _dump(value) for value in set(values)}.__getitem__, values)


def _lines(table: Table, header: Header, merged: bool) -> Iterable[str]:
    described = fields(table.kind)
    columns = [_column(field, table.values(name)) for name, field in described.items()]
    parts = [f'"kind":"{table.kind.kind}"', *(f'"{name}":%s' for name in described)]
    if merged:
        parts += [f'"host":{_dump(header.host)}'.replace("%", "%%"), '"unix_ns":%s']
        columns.append(_integers(list(map(header.unix_ns, table.values("time_ns")))))
    if header.simulated:
        parts.append('"simulated":true')
    return map(f"{{{','.join(parts)}}}\n".__mod__, zip(*columns, strict=True))


def encode(batch: Batch, *, merged: bool) -> str:
    """With `merged`, each object also has `host` and `unix_ns`."""
    rows = {CODES[k]: iter(_lines(t, batch.header, merged)) for k, t in batch.tables.items()}
    return "".join(map(next, map(rows.__getitem__, batch.order)))
