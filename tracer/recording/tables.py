"""A batch as the tables of a `records` body, and back. What is read is checked, never trusted."""

import sys
import typing
from array import array
from collections.abc import Mapping
from itertools import chain
from typing import Any

from tracer.records.batch import Batch
from tracer.records.schema import BY_NAME, CODES, DTYPES, MAX_DEPTH, Field, fields
from tracer.records.table import Column, Table, Texts, view

MAX_RECORDS = 1 << 17  # in one frame
_WORTH_SHUFFLING = 64


class Malformed(Exception):
    """A frame whose checksum holds, but that no writer of ours made."""


def expect(value: Any, *types: type | None) -> Any:
    if type(value) not in types and not (value is None and None in types):
        raise Malformed
    return value


def free_form(value: Any, depth: int = 0) -> Any:
    """A value that JSON could hold, or bytes."""
    if depth > MAX_DEPTH:
        raise Malformed
    if type(value) is tuple:
        return [free_form(item, depth + 1) for item in value]
    if type(value) is dict:
        return {expect(key, str): free_form(item, depth + 1) for key, item in value.items()}
    return expect(value, None, bool, int, float, str, bytes)


def _little_endian(field: Field, data: bytes) -> bytes:
    if sys.byteorder == "little":
        return data
    numbers = array(field.code, data)
    numbers.byteswap()
    return numbers.tobytes()


def _shuffled(data: bytes, width: int) -> bytes:
    """Each number's first byte, then each one's second: the high bytes become long runs."""
    first, count = data[:width], len(data) // width
    if data.endswith(first) and data == first * count:  # common, and much quicker so
        return b"".join([first[byte : byte + 1] * count for byte in range(width)])
    return b"".join([data[byte::width] for byte in range(width)])


def _pack_column(field: Field, column: Column, shuffle: bool) -> dict[str, Any]:
    if isinstance(column, list):
        return {"type": "list", "values": column}
    data = _little_endian(field, column.codes if isinstance(column, Texts) else column)
    packed: dict[str, Any] = {"type": f"<{field.dtype}", "data": data}
    if shuffle and field.width > 1 and len(data) >= _WORTH_SHUFFLING * field.width:
        packed.update(data=_shuffled(data, field.width), shuffled=True)
    if field.optional and field.dtype != "f8":
        packed["null"] = field.null
    if field.form == "flag":
        packed["names"] = False, True
    elif field.form != "number":
        packed["names"] = column.names if isinstance(column, Texts) else field.names
    return packed


def pack(batch: Batch, *, shuffle: bool) -> dict[str, Any]:
    positions = bytes.maketrans(
        bytes(CODES[kind] for kind in batch.tables), bytes(range(len(batch.tables)))
    )
    tables = [
        {
            "kind": kind.kind,
            "count": table.length,
            "columns": {
                name: _pack_column(field, table.column(name), shuffle)
                for name, field in fields(kind).items()
                if name in table.given or field.form != "object"
            },
        }
        for kind, table in batch.tables.items()
    ]
    return {"order": batch.order.translate(positions), "tables": tables}


def _objects(field: Field, values: tuple[Any, ...]) -> list[Any]:
    present = [value for value in values if value is not None] if field.optional else values
    container, (first, second) = typing.get_origin(field.type), typing.get_args(field.type)
    if not set(map(type, present)) <= {container}:
        raise Malformed
    if not set(map(type, chain.from_iterable(present))) <= {first}:  # items, or a map's keys
        raise Malformed
    if second is Any:
        return [free_form(value) for value in values]
    if container is dict and any(type(v) is not second for each in present for v in each.values()):
        raise Malformed
    return list(values)


def _unpack_column(field: Field, packed: Mapping[str, Any], count: int) -> Column:
    if field.form == "object":
        if len(values := expect(packed.get("values"), tuple)) != count:
            raise Malformed
        return _objects(field, values)
    data, width = expect(packed.get("data"), bytes), DTYPES[field.dtype][1]
    if packed.get("type") != f"<{field.dtype}" or len(data) != count * width:
        raise Malformed
    if packed.get("shuffled"):
        plain = bytearray(len(data))
        for byte in range(width):
            plain[byte::width] = data[byte * count : (byte + 1) * count]
        data = bytes(plain)
    data = _little_endian(field, data)
    if field.form != "text":
        return data
    names = [expect(name, str) for name in expect(packed.get("names"), tuple)]
    codes = set(view(field, data)) - ({field.null} if field.optional else set())
    if max(codes, default=-1) >= len(names):
        raise Malformed
    return Texts(data, names)


def unpack(body: Mapping[str, Any]) -> Batch:
    """The records of the kinds that we know. Other kinds and other fields are skipped."""
    order, described = expect(body.get("order"), bytes), expect(body.get("tables"), tuple)
    if len(order) > MAX_RECORDS or len(described) > 256:
        raise Malformed
    tables, codes, skipped, total = {}, bytearray(256), bytearray(), 0
    for position, table in enumerate(described):
        count = order.count(position)
        total += count
        if expect(table, dict).get("count") != count:
            raise Malformed
        if (kind := BY_NAME.get(expect(table.get("kind"), str))) is None:
            skipped.append(position)
            continue
        packed, columns = expect(table.get("columns"), dict), {}
        for name, field in fields(kind).items():
            if name in packed:
                columns[name] = _unpack_column(field, expect(packed[name], dict), count)
            elif not field.optional:
                raise Malformed
        if kind in tables:
            raise Malformed
        tables[kind], codes[position] = Table(kind, count, columns), CODES[kind]
    if total != len(order):
        raise Malformed
    return Batch.from_tables(tables.values(), order.translate(codes, skipped))
