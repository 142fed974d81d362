"""A frame's body as a dict, and many small `records` bodies as one.

A flight recorder writes a few records every second. Checking and converting a column costs much
the same for one record as for thousands, so neighbouring bodies are joined first, while they are
still raw. Joining knows nothing about kinds, and so keeps those of later releases too.
"""

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

import msgpack

from tracer.recording import tables
from tracer.recording.tables import MAX_RECORDS, MAX_TABLES, Malformed
from tracer.records.schema import DTYPES

Body = dict[str, Any]

MAX_MAPS = 2 * MAX_RECORDS  # in one frame, where each may take one byte
_SMALL_BYTES = 64 << 10  # a larger body gains nothing from being joined
_RUN_BYTES = 1 << 20
_STEP_BYTES = 48 << 10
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


class Run:
    """Neighbouring bodies of one trace, which `joined` makes into one.

    A decoded body takes ten times the room of a packed one. So each few are joined as they come,
    while the processor's cache still holds them, which halves the cost of it all.
    """

    def __init__(self) -> None:
        self.packed: list[bytes] = []
        self.size_bytes = 0
        self._steps: list[Body] = []
        self._latest: list[Body] = []
        self._step_ends_at = _STEP_BYTES

    def add(self, packed: bytes, body: Body) -> None:
        """Take the next body, both as it was packed and decoded."""
        self.packed.append(packed)
        self._latest.append(body)
        self.size_bytes += len(packed)
        if self.size_bytes >= self._step_ends_at:
            try:
                self._steps.append(join(self._latest))
            except Malformed:  # `joined` will find that out again
                self._steps += self._latest
            self._latest = []
            self._step_ends_at = self.size_bytes + _STEP_BYTES

    def joined(self) -> Body:
        """Raises Malformed if the bodies do not fit together. Then take them `one_by_one`."""
        return join([*self._steps, *self._latest])

    def one_by_one(self) -> Iterator["Run"]:
        """Yield a run for each body."""
        for packed in self.packed:
            single = Run()
            single.add(packed, decode(packed))
            yield single


def runs(packed_bodies: Iterable[bytes | None]) -> Iterator[Run | None]:
    """Decode bodies, and group those that may be joined. None stands for damage, in and out."""
    run = Run()
    wanted = None  # the trace and position of a body that would carry on the run
    for packed in packed_bodies:
        try:
            body = None if packed is None else decode(packed)
        except Malformed:
            body = None
        count = None if packed is None or body is None else _count_if_joinable(body, len(packed))
        carries_on = body and count is not None and (body.get("trace"), body["position"]) == wanted
        if run.packed and (not carries_on or run.size_bytes >= _RUN_BYTES):
            yield run
            run = Run()
        if packed is None or body is None:
            yield None
            continue
        run.add(packed, body)
        if count is None:
            yield run
            run = Run()
        else:
            wanted = body.get("trace"), body["position"] + count
    if run.packed:
        yield run


def _count_if_joinable(body: Body, size_bytes: int) -> int | None:
    if size_bytes > _SMALL_BYTES or body.get("type") != "records" or body.get("repeated"):
        return None
    order = body.get("order")
    if type(order) is not bytes or type(body.get("position")) is not int:
        return None
    return len(order)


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
