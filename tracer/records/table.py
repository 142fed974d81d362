"""Records of one kind, as columns.

A number, flag or enumeration is `bytes`: a packed array of its field's `dtype`, in which the
field's `null` stands for None if the field is optional.
Text is `Texts`. Anything else is a list.
"""

from array import array
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter
from typing import Any, NamedTuple

from tracer.records.base import Record
from tracer.records.schema import Field, enum_name, enum_number, fields, holds


class Texts(NamedTuple):
    """A text column: packed 32-bit `codes` into `names`."""

    codes: bytes
    names: Sequence[str]


Column = bytes | Texts | list[Any]


def view(field: Field, data: bytes) -> Sequence[Any]:
    """A packed column's numbers, without a copy."""
    return memoryview(data).cast(field.code)  # type: ignore[call-overload,no-any-return]


def pack(field: Field, values: Sequence[Any]) -> Column:
    """A column from Python values."""
    if not field.optional and None in values:
        raise TypeError(f"{field.name} cannot be None")
    if field.form == "object":
        return list(values)
    if field.form == "text":
        names = [name for name in dict.fromkeys(values) if name is not None]
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"{field.name} must be text")
        codes = {name: code for code, name in enumerate(names)} | {None: field.null}
        return Texts(array("I", map(codes.__getitem__, values)).tobytes(), names)
    if field.form == "enum":
        values = [None if name is None else enum_number(field.names, name) for name in values]
    try:
        return array(field.code, [field.null if v is None else v for v in values]).tobytes()
    except OverflowError:
        raise ValueError(f"{field.name} is out of the range of its type, {field.dtype}") from None


def unpack(field: Field, column: Column) -> list[Any]:
    """A column's Python values."""
    if isinstance(column, list):
        return column
    null = field.null
    if isinstance(column, Texts):
        return [None if code == null else column.names[code] for code in view(field, column.codes)]
    numbers = list(view(field, column))
    if field.dtype == "f8":
        return [number if number == number else None for number in numbers]
    if field.form == "number":
        has_nulls = field.optional and null in numbers
        return [None if n == null else n for n in numbers] if has_nulls else numbers
    meanings: dict[int, Any] = {
        n: bool(n) if field.form == "flag" else enum_name(field.names, n) for n in set(numbers)
    }
    if field.optional:
        meanings[null] = None
    return list(map(meanings.__getitem__, numbers))


def _nulls(field: Field, length: int) -> Column:
    if field.form == "object":
        return [None] * length
    data = array(field.code, [field.null]).tobytes() * length
    return Texts(data, ()) if field.form == "text" else data


def _join(field: Field, parts: list[Any]) -> Column:
    if field.form == "object":
        return list(chain.from_iterable(parts))
    if field.form != "text":
        return b"".join(parts)
    if all(part.names == parts[0].names for part in parts):
        return Texts(b"".join(part.codes for part in parts), parts[0].names)
    return pack(field, [name for part in parts for name in unpack(field, part)])


class Table:
    """`length` records of one kind. Never changed.

    Columns that are not `given` are all None, and cost nothing until `columns` is read.
    """

    __slots__ = ("_columns", "given", "kind", "length")

    def __init__(self, kind: type[Record], length: int, columns: Mapping[str, Column]) -> None:
        self.kind = kind
        self.length = length
        self.given = {name: columns[name] for name in fields(kind) if name in columns}
        self._columns = self.given if len(self.given) == len(fields(kind)) else None

    @property
    def columns(self) -> dict[str, Column]:
        if self._columns is None:
            self._columns = {name: self.column(name) for name in fields(self.kind)}
        return self._columns

    def column(self, name: str) -> Column:
        given = self.given.get(name)
        return _nulls(fields(self.kind)[name], self.length) if given is None else given

    @classmethod
    def of(cls, kind: type[Record], records: Sequence[Record]) -> "Table":
        columns = {
            name: pack(field, list(map(attrgetter(name), records)))
            for name, field in fields(kind).items()
        }
        for name, column in columns.items():
            field = fields(kind)[name]
            if isinstance(column, list) and not all(v is None or holds(field, v) for v in column):
                raise TypeError(f"{name} must be a {field.type}")
        return cls(kind, len(records), columns)

    @classmethod
    def join(cls, tables: Sequence["Table"]) -> "Table":
        if len(tables) == 1:
            return tables[0]
        kind = tables[0].kind
        columns = {
            name: _join(field, [table.column(name) for table in tables])
            for name, field in fields(kind).items()
            if any(name in table.given for table in tables)
        }
        return cls(kind, sum(table.length for table in tables), columns)

    def values(self, name: str) -> list[Any]:
        """One field of every record, as Python values."""
        return unpack(fields(self.kind)[name], self.columns[name])

    def numbers(self, name: str) -> Sequence[Any]:
        """One packed column without a copy. None is still the field's `null`."""
        column = self.columns[name]
        assert isinstance(column, bytes)
        return view(fields(self.kind)[name], column)

    def records(self) -> list[Any]:
        # Filling the slots column by column is four times as fast as a frozen class's __init__.
        made = list(map(object.__new__, repeat(self.kind, self.length)))
        for name in self.columns:
            deque(map(getattr(self.kind, name).__set__, made, self.values(name)), maxlen=0)
        return made

    def where(self, mask: bytes) -> "Table":
        """The records whose byte in `mask` is not zero."""

        def keep(field: Field, column: Column) -> Column:
            if isinstance(column, bytes):
                return array(field.code, compress(view(field, column), mask)).tobytes()
            return pack(field, list(compress(unpack(field, column), mask)))

        columns = {name: keep(f, self.columns[name]) for name, f in fields(self.kind).items()}
        return Table(self.kind, self.length - mask.count(0), columns)

    def slice(self, start: int, stop: int) -> "Table":
        def cut(field: Field, column: Column) -> Column:
            if isinstance(column, bytes):
                return column[start * field.width : stop * field.width]
            if isinstance(column, Texts):
                part = Texts(column.codes[start * 4 : stop * 4], column.names)
                is_small = sum(map(len, part.names[:9])) <= 256 and len(part.names) <= 8
                return part if is_small else pack(field, unpack(field, part))
            return column[start:stop]

        columns = {name: cut(fields(self.kind)[name], c) for name, c in self.given.items()}
        return Table(self.kind, stop - start, columns)

    def size_bytes(self) -> int:
        """About how much the columns hold."""
        absent = (f.width for name, f in fields(self.kind).items() if name not in self.given)
        return sum(map(_size, self.given.values())) + self.length * sum(absent)


def _size(column: Column) -> int:
    if isinstance(column, Texts):
        return len(column.codes) + sum(map(len, column.names))
    if isinstance(column, bytes):
        return len(column)
    items: Iterable[Any] = filter(None, column)
    return len(column) + 10 * sum(map(len, items))
