"""One row a record, under the columns of all the kinds that were asked for.

A cell never holds a control character, and a spreadsheet never takes one for a formula.
"""

import json
import re
from collections.abc import Iterable

from tracer.export import cells
from tracer.export.cells import Cells, Text
from tracer.records import arrays
from tracer.records.base import Record
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.schema import fields
from tracer.records.table import Table
from tracer.text import printable

# Where a formula could start: at the cell's beginning or, for a spreadsheet that splits lines at
# semicolons, after one. Some also read the full-width forms of these signs.
_FORMULA = re.compile(r'(^|;)(?=[ "]*[-=+@\uff1d\uff0b\uff0d\uff20])')
_dump = json.JSONEncoder(separators=(",", ":"), default=bytes.hex).encode


def cell(text: str) -> str:
    """Return text from outside as one cell, quoted where it has to be."""
    text = _FORMULA.sub(r"\1'", printable(text))
    if "," in text or '"' in text or ";" in text:
        return '"' + text.replace('"', '""') + '"'
    return text


class Encoder:
    """Write `title`, then each batch's `encode`. The columns are the fields of `kinds`."""

    def __init__(self, kinds: Iterable[type[Record]]) -> None:
        names = dict.fromkeys(name for kind in kinds for name in fields(kind))
        self._names = [name for name in names if name != "time_ns"]
        titles = ["kind", "time_ns", "unix_ns", "host", *self._names, "simulated"]
        self.title = ",".join(map(cell, titles)).encode() + b"\n"

    def encode(self, batch: Batch) -> Iterable[Text]:
        """Return a row for each record, in UTF-8."""
        return cells.spell_batch(batch, lambda table: self._row(table, batch.header))

    def _row(self, table: Table, header: Header) -> list[Cells]:
        row: list[Cells] = [
            _spell(table.kind.kind) + b",",
            cells.column(table, "time_ns", _spell, none=b""),
            b",",
            cells.integers(arrays.wall_clock(table, header), none=b""),
            b"," + _spell(header.host or ""),
        ]
        described = fields(table.kind)
        commas = 0
        for name in self._names:
            commas += 1
            if name in described:
                row += [b"," * commas, cells.column(table, name, _spell, none=b"")]
                commas = 0
        return [*row, b"," * commas + b"," + _spell(header.simulated) + b"\n"]


def _spell(value: object) -> bytes:
    if isinstance(value, float):
        return repr(value).encode()
    if not isinstance(value, str):
        value = _dump(value)
    return cell(value).encode()
