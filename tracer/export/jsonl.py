"""One JSON object a record. The output is ASCII, so no name in it can drive a terminal.

This module needs no numpy, so `tail --json` can use it while it records. `jsonl_bulk` gives the
same text several times faster for large batches.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.schema import CODES, NO_TIME, Field, fields
from tracer.records.table import Table

_encode = json.JSONEncoder(separators=(",", ":"), default=bytes.hex, allow_nan=False).encode


def dump(value: Any) -> str:
    """Return a field's value as JSON. Bytes are in hex, and an infinity or a NaN is null."""
    try:
        return _encode(value)
    except ValueError:
        return _encode(_finite(value))


def encode(batch: Batch, *, merged: bool) -> str:
    """Return a line for each record. With `merged`, each also has `host` and `unix_ns`."""
    lines = {
        CODES[kind]: iter(_lines(table, batch.header, merged))
        for kind, table in batch.tables.items()
    }
    return "".join([next(lines[code]) for code in batch.order])


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _integers(values: list[Any]) -> Iterable[Any]:
    if None not in values:
        return values
    return ["null" if value is None else value for value in values]


def _column(field: Field, values: list[Any]) -> Iterable[Any]:
    """Return each value as something that `%s` turns into its JSON."""
    if field.form == "object" or field.dtype == "f8":
        return map(dump, values)
    if field.form == "number":
        return _integers(values)
    spelled = {value: dump(value) for value in set(values)}
    return map(spelled.__getitem__, values)


def _literal(text: str | None) -> str:
    return dump(text).replace("%", "%%")


def _unix_times(table: Table, header: Header) -> list[int | None]:
    """As in the other formats, a time that does not fit in 64 bits is unknown."""
    offset_ns = header.unix_ns(0)
    if offset_ns is None or abs(offset_ns) >= 2**63:
        return [None] * table.length
    return [
        ns + offset_ns if ns != NO_TIME and -(2**63) <= ns + offset_ns < 2**63 else None
        for ns in table.numbers("time_ns")
    ]


def _lines(table: Table, header: Header, merged: bool) -> Iterable[str]:
    described = fields(table.kind)
    columns = [_column(field, table.values(name)) for name, field in described.items()]
    members = [f'"kind":{_literal(table.kind.kind)}']
    members += [f"{_literal(name)}:%s" for name in described]
    if merged:
        members += [f'"host":{_literal(header.host)}', '"unix_ns":%s']
        columns.append(_integers(_unix_times(table, header)))
    if header.simulated:
        members.append('"simulated":true')
    template = "{" + ",".join(members) + "}\n"
    return map(template.__mod__, zip(*columns, strict=True))
