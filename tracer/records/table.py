"""Records of one kind, as columns.

A number, flag or enumeration is `bytes`: a packed array of its field's `dtype`, in which the
field's `null` stands for None if the field is optional. Text is `Texts`. Anything else is a list,
except that dicts of integers may be `Counts` on their way to the analysis.
"""

import math
import types
from array import array
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter
from typing import Any, NamedTuple

from tracer.records.base import Record
from tracer.records.counts import Counts
from tracer.records.schema import Field, enum_name, enum_number, fields, holds

# A slice of a text column shares the whole column's names only if they are this few and short.
_FEW_NAMES = 8
_FEW_NAME_BYTES = 256
_ITEM_BYTES = 10  # about what an item of a tuple or a dict takes in a file


class Texts(NamedTuple):
    """A text column: packed 32-bit `codes` into `names`."""

    codes: bytes
    names: Sequence[str]


Column = bytes | Texts | list[Any]


def view(field: Field, data: bytes) -> Sequence[Any]:
    """Return a packed column's numbers, without a copy."""
    return memoryview(data).cast(field.code)  # type: ignore[call-overload,no-any-return]


def is_uniform(data: bytes, width: int) -> bool:
    """Say whether packed numbers of this width are all the same. This is far quicker than a set."""
    return data.startswith(memoryview(data)[width:])


def pack(field: Field, values: Sequence[Any]) -> Column:
    """Make a column of Python values."""
    if not field.optional and None in values:
        raise TypeError(f"{field.name} cannot be None")
    if field.form == "object":
        return list(values)
    if field.form == "text":
        return _pack_texts(field, values)
    if field.form == "enum":
        values = [None if name is None else enum_number(field.names, name) for name in values]
    try:
        return array(field.code, [field.null if v is None else v for v in values]).tobytes()
    except OverflowError:
        raise ValueError(f"{field.name} is out of the range of its type, {field.dtype}") from None


def _pack_texts(field: Field, values: Sequence[str | None]) -> Texts:
    names = [name for name in dict.fromkeys(values) if name is not None]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{field.name} must be text")
    codes: dict[str | None, int] = {name: code for code, name in enumerate(names)}
    codes[None] = field.null
    return Texts(array(field.code, map(codes.__getitem__, values)).tobytes(), names)


def unpack(field: Field, column: Column | Counts) -> list[Any]:
    """Return a column's Python values."""
    if isinstance(column, Counts):
        return column.dicts()
    if isinstance(column, list):
        return column
    null = field.null
    if isinstance(column, Texts):
        return [None if code == null else column.names[code] for code in view(field, column.codes)]
    numbers = list(view(field, column))
    if field.dtype == "f8":
        if not field.optional:
            return numbers
        return [None if math.isnan(number) else number for number in numbers]
    if field.form == "number":
        if field.optional and null in numbers:
            return [None if number == null else number for number in numbers]
        return numbers
    meanings: dict[int, Any] = {}
    for number in set(numbers):
        meanings[number] = bool(number) if field.form == "flag" else enum_name(field.names, number)
    if field.optional:
        meanings[null] = None
    return list(map(meanings.__getitem__, numbers))


def _nulls(field: Field, length: int) -> Column:
    if field.form == "object":
        return [None] * length
    data = array(field.code, [field.null]).tobytes() * length
    return Texts(data, ()) if field.form == "text" else data


def _join(field: Field, parts: list[Any]) -> Any:
    if field.form not in ("object", "text"):
        return b"".join(parts)
    flat = next((part for part in parts if isinstance(part, Counts)), None)
    if flat is not None:
        return Counts.join(
            [p if isinstance(p, Counts) else Counts.of(p, flat.names) for p in parts]
        )
    if field.form == "object":
        return list(chain.from_iterable(parts))
    if all(part.names == parts[0].names for part in parts):
        return Texts(b"".join(part.codes for part in parts), parts[0].names)
    return pack(field, [name for part in parts for name in unpack(field, part)])


def _slice(field: Field, column: Column | Counts, start: int, stop: int) -> Any:
    if isinstance(column, Counts):
        return column.slice(start, stop)
    if isinstance(column, list):
        return column[start:stop]
    if isinstance(column, bytes):
        return column[start * field.width : stop * field.width]
    part = Texts(column.codes[start * field.width : stop * field.width], column.names)
    if len(part.names) <= _FEW_NAMES and sum(map(len, part.names)) <= _FEW_NAME_BYTES:
        return part
    return pack(field, unpack(field, part))  # without the names that the slice does not use


def _where(field: Field, column: Column, mask: bytes) -> Column:
    if isinstance(column, bytes):
        return array(field.code, compress(view(field, column), mask)).tobytes()
    return pack(field, list(compress(unpack(field, column), mask)))


def _size(column: Column | Counts) -> int:
    if isinstance(column, bytes):
        return len(column)
    if isinstance(column, Counts):
        return column.size_bytes()
    if isinstance(column, Texts):
        return len(column.codes) + sum(map(len, column.names))
    return len(column) + _ITEM_BYTES * sum(map(len, filter(None, column)))


def _setter(kind: type[Record], name: str) -> Callable[[Any, Any], None]:
    """Return a function that sets one field of a record, frozen as that is."""
    slot = getattr(kind, name, None)
    if isinstance(slot, types.MemberDescriptorType):
        return slot.__set__
    return lambda record, value: object.__setattr__(record, name, value)


class Table:
    """`length` records of one kind. It is never changed.

    Columns that are not `given` are all None, and cost nothing until `columns` is read.
    """

    __slots__ = ("_columns", "_size_bytes", "given", "kind", "length")

    def __init__(self, kind: type[Record], length: int, columns: Mapping[str, Column]) -> None:
        self.kind = kind
        self.length = length
        self.given = {name: columns[name] for name in fields(kind) if name in columns}
        self._columns = self.given if len(self.given) == len(fields(kind)) else None
        self._size_bytes: int | None = None

    @property
    def columns(self) -> dict[str, Column]:
        """A column for each field of the kind."""
        if self._columns is None:
            self._columns = {name: self.column(name) for name in fields(self.kind)}
        return self._columns

    def column(self, name: str) -> Column:
        """Return one field's column, without making the others."""
        given = self.given.get(name)
        return _nulls(fields(self.kind)[name], self.length) if given is None else given

    @classmethod
    def of(cls, kind: type[Record], records: Sequence[Record]) -> "Table":
        """Make a table of records. Raises TypeError or ValueError for a value that does not fit."""
        columns = {}
        for name, field in fields(kind).items():
            values = list(map(attrgetter(name), records))
            columns[name] = pack(field, values)
            if field.form == "object" and not all(v is None or holds(field, v) for v in values):
                raise TypeError(f"{name} must be a {field.type}")
        return cls(kind, len(records), columns)

    @classmethod
    def join(cls, tables: Sequence["Table"]) -> "Table":
        """Make one table of several of the same kind."""
        if len(tables) == 1:
            return tables[0]
        kind = tables[0].kind
        columns = {}
        for name, field in fields(kind).items():
            parts = [table.given.get(name) for table in tables]
            if None not in parts:
                columns[name] = _join(field, parts)
            elif parts.count(None) < len(parts):
                columns[name] = _join(field, [table.column(name) for table in tables])
        return cls(kind, sum(table.length for table in tables), columns)

    def values(self, name: str) -> list[Any]:
        """Return one field of every record, as Python values."""
        return unpack(fields(self.kind)[name], self.columns[name])

    def numbers(self, name: str) -> Sequence[Any]:
        """Return one packed column without a copy. None is still the field's `null`."""
        column = self.columns[name]
        assert isinstance(column, bytes)
        return view(fields(self.kind)[name], column)

    def records(self) -> list[Any]:
        """Build the records."""
        # Filling the slots column by column is four times as fast as a frozen class's __init__.
        made = list(map(object.__new__, repeat(self.kind, self.length)))
        for name in self.columns:
            calls = map(_setter(self.kind, name), made, self.values(name))
            deque(calls, maxlen=0)  # runs them all, with no loop in Python
        return made

    def where(self, mask: bytes) -> "Table":
        """Keep the records whose byte in `mask` is not zero."""
        kind_fields = fields(self.kind)
        columns = {name: _where(kind_fields[name], c, mask) for name, c in self.given.items()}
        return Table(self.kind, self.length - mask.count(0), columns)

    def slice(self, start: int, stop: int) -> "Table":
        """Keep the records from `start` up to, but not including, `stop`."""
        kind_fields = fields(self.kind)
        columns = {n: _slice(kind_fields[n], c, start, stop) for n, c in self.given.items()}
        return Table(self.kind, stop - start, columns)

    def size_bytes(self) -> int:
        """Return about how much the columns hold. It is kept, since a writer asks often."""
        if self._size_bytes is None:
            self._size_bytes = sum(map(_size, self.given.values()))
            if self._columns is not self.given:
                absent = (f for name, f in fields(self.kind).items() if name not in self.given)
                self._size_bytes += self.length * sum(field.width for field in absent)
        return self._size_bytes
