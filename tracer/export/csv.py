"""One row a record, under the columns of all the kinds that were asked for.

A cell never holds a control character, and a spreadsheet never takes one for a formula.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tracer.records.arrays import labels, numbers, wall_clock
from tracer.records.base import Record
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.schema import CODES, Field, fields
from tracer.records.table import Column, Table
from tracer.text import printable

# Where a formula could start: at the cell's beginning or, for a spreadsheet that splits lines at
# semicolons, after one. Some also read the full-width forms of these signs.
_FORMULA = re.compile(r'(^|;)(?=[ "]*[-=+@\uff1d\uff0b\uff0d\uff20])')
_dump = json.JSONEncoder(separators=(",", ":"), default=bytes.hex).encode


def cell(text: str) -> str:
    text = _FORMULA.sub(r"\1'", printable(text))
    if "," in text or '"' in text or ";" in text:
        return '"' + text.replace('"', '""') + '"'
    return text


class Encoder:
    """Write `title`, then each batch's `encode`. The batches hold only these kinds."""

    def __init__(self, kinds: Iterable[type[Record]]) -> None:
        own = dict.fromkeys(name for kind in kinds for name in fields(kind))
        self._names = [name for name in own if name != "time_ns"]
        names = ["kind", "time_ns", "unix_ns", "host", *self._names, "simulated"]
        self.title = ",".join(names) + "\n"

    def encode(self, batch: Batch) -> str:
        rows = {CODES[k]: self._rows(table, batch.header) for k, table in batch.tables.items()}
        return "".join(map(next, map(rows.__getitem__, batch.order)))

    def _rows(self, table: Table, header: Header) -> Iterator[str]:
        own = fields(table.kind)
        host = cell(header.host or "").replace("%", "%%")
        slots = ["%s" if name in own else "" for name in self._names]
        simulated = "true" if header.simulated else "false"
        template = ",".join([table.kind.kind, "%s", "%s", host, *slots, simulated]) + "\n"
        columns = [
            _cells(own["time_ns"], table.columns["time_ns"]),
            _blanked(*wall_clock(table, header)),
            *(_cells(own[name], table.columns[name]) for name in self._names if name in own),
        ]
        return map(template.__mod__, zip(*columns, strict=True))


def _cells(field: Field, column: Column) -> Sequence[Any]:
    if isinstance(column, list):
        return list(map(_json_cell, column))
    if field.form == "number":
        return _blanked(*numbers(field, column))
    if field.form == "flag":
        values, missing = numbers(field, column)
        codes, names = values.clip(0, 1), ["false", "true"]
    else:
        codes, names, missing = labels(field, column)
    cells = {code: cell(names[code]) for code in set(codes.tolist())} | {"": ""}
    return list(map(cells.__getitem__, _blanked(codes, missing)))


def _json_cell(value: object) -> str:
    return "" if value is None else cell(_dump(value))


def _blanked(values: Any, missing: Any) -> Sequence[Any]:
    if missing.any():
        values = values.astype(object)
        values[missing] = ""
    return values.tolist()  # type: ignore[no-any-return]
