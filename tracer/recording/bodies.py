"""A frame's body as a dict, and many small `records` bodies as one.

Joining knows nothing about kinds, and so keeps those of later releases too.
"""

import itertools
from array import array
from collections.abc import Sequence
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

import msgpack

from tracer.recording import tables
from tracer.recording.tables import MAX_RECORDS, MAX_TABLES, Malformed
from tracer.records.schema import DTYPES

Body = dict[str, Any]

MAX_MAPS = 2 * MAX_RECORDS  # in one frame, where each may take one byte
_TEXT_TYPE = "<u4"
_CODE = DTYPES["u4"]  # of a text
_NO_TABLE = MAX_TABLES - 1


def encode(body: Body) -> bytes:
    packed: bytes = msgpack.packb(body, unicode_errors="backslashreplace")
    return packed


def decode(packed: bytes) -> Body:
    """Raises Malformed for what is not msgpack. A value that is not a map gives an empty one."""
    try:
        try:
            value = _unpack(packed)
        except UnicodeDecodeError:  # which is rare, and allowing for it is slower
            value = _unpack(packed, "backslashreplace")
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException):
        raise Malformed from None
    return value if type(value) is dict else {}


def _unpack(packed: bytes, errors: str | None = None) -> Any:
    hook = _map_counter() if len(packed) > MAX_MAPS else None
    return msgpack.unpackb(packed, use_list=False, unicode_errors=errors, object_hook=hook)


def _map_counter() -> Any:
    maps = itertools.count()

    def count(value: Body) -> Body:
        if next(maps) > MAX_MAPS:
            raise Malformed
        return value

    return count


def join(run: Sequence[Body]) -> Body:
    """Make one body of several. Raises Malformed if they do not fit together."""
    if len(run) == 1:
        return run[0]
    try:
        return _join(run)
    except (KeyError, TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError):
        raise Malformed from None


def _join(run: Sequence[Body]) -> Body:
    kinds: dict[str, list[Body]] = {}
    translations: dict[tuple[str, ...], bytes] = {}
    orders = []
    for body in run:
        names = []
        for table in body["tables"]:
            names.append(table["kind"])
            kinds.setdefault(table["kind"], []).append(table)
        layout = tuple(names)
        if layout not in translations:
            positions = bytes(map(list(kinds).index, layout))
            translations[layout] = positions.ljust(MAX_TABLES, bytes([_NO_TABLE]))
        orders.append(body["order"].translate(translations[layout]))
    order = b"".join(orders)
    if len(order) > MAX_RECORDS:
        raise Malformed
    return run[0] | {"order": order, "tables": tuple(map(_join_tables, kinds.values()))}


def _all_same(parts: Sequence[Body], key: str) -> bool:
    values = list(map(dict.get, parts, repeat(key)))
    return values.count(values[0]) == len(values)


def _join_tables(parts: list[Body]) -> Body:
    all_columns = list(map(itemgetter("columns"), parts))
    if not _all_same(parts, "fields") or len(set(map(len, all_columns))) > 1:
        raise Malformed
    columns = {
        name: _join_columns(list(map(itemgetter(name), all_columns))) for name in all_columns[0]
    }
    return parts[0] | {"count": sum(map(itemgetter("count"), parts)), "columns": columns}


def _join_columns(parts: list[Body]) -> Body:
    """One writer gave them all one type. If not, the length of the result will show it."""
    first = parts[0]
    if first["type"] == "list":
        return first | {"values": tuple(chain.from_iterable(map(itemgetter("values"), parts)))}
    if "shuffled" in first or len(set(map(len, parts))) > 1:
        parts = list(map(_unshuffled, parts))
        first = parts[0]
    if first["type"] == _TEXT_TYPE and "names" in first and not _all_same(parts, "names"):
        return _join_texts(parts)
    return first | {"data": b"".join(map(itemgetter("data"), parts))}


def _width(column: Body) -> int:
    return DTYPES[column["type"][1:]].width


def _unshuffled(column: Body) -> Body:
    if not column.get("shuffled"):
        return column
    return column | {"data": tables.unshuffle(column["data"], _width(column)), "shuffled": False}


def _join_texts(parts: list[Body]) -> Body:
    names: dict[str, int] = {}
    codes = array(_CODE.code)
    for part in parts:
        own = part["names"]
        for code in array(_CODE.code, tables.little_endian(_CODE.code, part["data"])):
            codes.append(code if code == _CODE.null else names.setdefault(own[code], len(names)))
    data = tables.little_endian(_CODE.code, codes.tobytes())
    return parts[0] | {"data": data, "names": tuple(names)}


def shuffle_columns(body: Body) -> None:
    """Shuffle the long columns of a body that `tables.unpack` has accepted, to compress well."""
    for table in body["tables"]:
        for column in table.get("columns", {}).values():
            dtype = DTYPES.get(str(column.get("type"))[1:])
            data = column.get("data")
            if dtype is None or not isinstance(data, bytes) or column.get("shuffled"):
                continue
            if dtype.width > 1 and len(data) >= tables.WORTH_SHUFFLING * dtype.width:
                column.update(data=tables.shuffle(data, dtype.width), shuffled=True)
