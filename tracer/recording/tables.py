"""A batch as the tables of a `records` body, and back. What is read is checked, never trusted."""

import sys
import typing
from array import array
from collections.abc import Mapping
from itertools import chain
from typing import Any

from tracer.records import custom
from tracer.records.base import Record
from tracer.records.batch import Batch
from tracer.records.counts import Counts
from tracer.records.schema import BY_NAME, CODES, MAX_DEPTH, Field, fields
from tracer.records.table import Column, Table, Texts, is_uniform, view

MAX_RECORDS = 1 << 17  # in one frame
MAX_TABLES = 256  # in one frame, since `order` names each by a byte
WORTH_SHUFFLING = 64  # numbers in a column


class Malformed(Exception):
    """A frame whose checksum holds, but that no writer of ours made."""


def expect(value: Any, *types: type | None) -> Any:
    """Return a value from a file if it has one of these types, where None stands for itself."""
    if type(value) not in types and not (value is None and None in types):
        raise Malformed
    return value


def free_form(value: Any, depth: int = 0) -> Any:
    """Return a value from a file as JSON would hold it, except that it may have bytes."""
    if depth > MAX_DEPTH:
        raise Malformed
    if type(value) is tuple:
        return [free_form(item, depth + 1) for item in value]
    if type(value) is dict:
        return {expect(key, str): free_form(item, depth + 1) for key, item in value.items()}
    return expect(value, None, bool, int, float, str, bytes)


def little_endian(code: str, data: bytes) -> bytes:
    """Turn packed numbers from this machine's byte order to a recording's, or back."""
    if sys.byteorder == "little":
        return data
    numbers = array(code, data)
    numbers.byteswap()
    return numbers.tobytes()


def shuffle(data: bytes, width: int) -> bytes:
    """Give each number's first byte, then each one's second: the high bytes become long runs."""
    if is_uniform(data, width):  # common, and much quicker so
        count = len(data) // width
        return b"".join([data[byte : byte + 1] * count for byte in range(width)])
    return b"".join([data[byte::width] for byte in range(width)])


def unshuffle(data: bytes, width: int) -> bytes:
    """Undo `shuffle`."""
    count = len(data) // width
    plain = bytearray(len(data))
    for byte in range(width):
        part = data[byte * count : (byte + 1) * count]
        if part != bytes(count):  # high bytes are mostly zero, as `plain` is
            plain[byte::width] = part
    return bytes(plain)


def _pack_column(field: Field, column: Column, shuffled: bool) -> dict[str, Any]:
    if isinstance(column, list):
        return {"type": "list", "values": column}
    data = little_endian(field.code, column.codes if isinstance(column, Texts) else column)
    packed: dict[str, Any] = {"type": f"<{field.dtype}", "data": data}
    if shuffled and field.width > 1 and len(data) >= WORTH_SHUFFLING * field.width:
        packed.update(data=shuffle(data, field.width), shuffled=True)
    if field.optional and field.dtype != "f8":
        packed["null"] = field.null
    if field.form == "flag":
        packed["names"] = False, True
    elif field.form != "number":
        packed["names"] = column.names if isinstance(column, Texts) else field.names
    return packed


def _pack_table(table: Table, shuffled: bool) -> dict[str, Any]:
    columns = {
        name: _pack_column(field, table.column(name), shuffled)
        for name, field in fields(table.kind).items()
        if name in table.given or field.form != "object"
    }
    packed = {"kind": table.kind.kind, "count": table.length, "columns": columns}
    if table.kind.kind not in BY_NAME:
        packed["fields"] = custom.describe(table.kind)
    return packed


def pack(batch: Batch, *, shuffled: bool) -> dict[str, Any]:
    """Return the `order` and `tables` of a body."""
    codes = bytes(CODES[kind] for kind in batch.tables)
    positions = bytes.maketrans(codes, bytes(range(len(codes))))
    tables = [_pack_table(table, shuffled) for table in batch.tables.values()]
    return {"order": batch.order.translate(positions), "tables": tables}


def _check_types(values: Any, allowed: typing.AbstractSet[type]) -> None:
    if not set(map(type, values)) <= allowed:
        raise Malformed


def _unpack_objects(field: Field, values: tuple[Any, ...]) -> list[Any]:
    present = [value for value in values if value is not None] if field.optional else values
    container, allowed = field.container, field.item_types
    _check_types(present, {container})
    if allowed is None:
        return [free_form(value) for value in values]
    if container is dict:
        _check_types(set(chain.from_iterable(present)), {str})
        _check_types(chain.from_iterable(map(dict.values, present)), allowed)
    else:
        _check_types(chain.from_iterable(present), allowed)
    return list(values)


def _unpack_column(field: Field, packed: Mapping[str, Any], count: int) -> Column | Counts:
    if field.form == "object":
        values = expect(packed.get("values"), tuple, Counts)
        if isinstance(values, Counts):  # checked as it was flattened
            return values
        if len(values) != count:
            raise Malformed
        return _unpack_objects(field, values)
    data: bytes = expect(packed.get("data"), bytes)
    if packed.get("type") != f"<{field.dtype}" or len(data) != count * field.width:
        raise Malformed
    if packed.get("shuffled"):
        data = unshuffle(data, field.width)
    data = little_endian(field.code, data)
    if field.form != "text":
        return data
    names = list(expect(packed.get("names"), tuple))
    _check_types(names, {str})
    codes = set(view(field, data))
    if field.optional:
        codes.discard(field.null)
    if max(codes, default=-1) >= len(names):
        raise Malformed
    return Texts(data, names)


def _find_kind(packed: Mapping[str, Any]) -> type[Record] | None:
    """Return a table's kind, or None for one that a later release has added."""
    name = expect(packed.get("kind"), str)
    if "fields" not in packed:
        return BY_NAME.get(name)
    if name in BY_NAME:  # a user's, whose name we have taken since
        name += ".custom"
    try:
        return custom.find(name, expect(packed["fields"], tuple))
    except (TypeError, ValueError):
        raise Malformed from None


def _unpack_table(kind: type[Record], packed: Mapping[str, Any], count: int) -> Table:
    columns: dict[str, Any] = {}
    for name, field in fields(kind).items():
        if name in packed:
            columns[name] = _unpack_column(field, expect(packed[name], dict), count)
        elif not field.optional:
            raise Malformed
    return Table(kind, count, columns)


def unpack(body: Mapping[str, Any]) -> Batch:
    """Return a body's records. Kinds and fields that a later release has added are skipped."""
    order = expect(body.get("order"), bytes)
    packed_tables = expect(body.get("tables"), tuple)
    if len(order) > MAX_RECORDS or len(packed_tables) > MAX_TABLES:
        raise Malformed
    tables = {}
    codes = bytearray(MAX_TABLES)  # for each position in this body, its kind's code
    skipped = bytearray()
    total = 0
    for position, packed in enumerate(packed_tables):
        count = order.count(position)
        total += count
        if expect(packed, dict).get("count") != count:
            raise Malformed
        kind = _find_kind(packed)
        if kind is None:
            skipped.append(position)
            continue
        if kind in tables:
            raise Malformed
        tables[kind] = _unpack_table(kind, expect(packed.get("columns"), dict), count)
        codes[position] = CODES[kind]
    if total != len(order):
        raise Malformed
    return Batch.from_tables(tables.values(), order.translate(codes, skipped))
