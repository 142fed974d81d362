"""The packets of thousands of events, spelled a column at a time.

Building each packet through protobuf's Python classes takes several times as long as all the rest
of an export. Two properties of the wire format let numpy do it instead. A message is its fields
end to end, in any order. And a varint may have more bytes than its value needs, so a column of
numbers can be given one width. The fields' numbers still come from Perfetto's own definitions.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tracer.export.perfetto.packets import ADDRESSES, END, SEQUENCE, protos
from tracer.records.arrays import Array, Mask, Numbers

# The wire types, which are the low three bits of a field's tag.
_VARINT, _FIXED_64, _LENGTH_FIRST = 0, 1, 2
_VARINT_BITS = 7
_MORE_FOLLOWS = 0x80

# Plain bytes that every row has, or a matrix with one row of bytes for each event.
_Piece = bytes | Array


class Fields(NamedTuple):
    """For each event, some serialised fields of its TrackEvent and how long they are."""

    data: Array  # of bytes objects
    lengths: Array

    @classmethod
    def of(cls, data: Sequence[bytes]) -> "Fields":
        return cls(np.fromiter(data, object, len(data)), np.array([len(each) for each in data]))

    def take(self, rows: Array) -> "Fields":
        return Fields(self.data[rows], self.lengths[rows])


def argument(name: str, name_id: int, numbers: Numbers) -> Fields:
    """Give each event an integer argument, unless it is missing."""
    values = np.where(numbers.missing, 0, numbers.values)
    if values.dtype.kind == "i":
        holder = "int_value"
    elif name in ADDRESSES:
        holder = "pointer_value"
    else:
        holder = "uint_value"
    note = protos.DebugAnnotation
    named = _tag(note, "name_iid") + _varint(name_id)
    body: list[_Piece] = [named, _tag(note, holder), _varints(values)]
    start = _tag(protos.TrackEvent, "debug_annotations", _LENGTH_FIRST) + _varint(_width(body))
    return _fields([start, *body], ~numbers.missing)


def flows(ids: Array, present: Mask) -> Fields:
    """Join events that have the same id by arrows."""
    little_endian = ids.astype("<u8").view(np.uint8).reshape(len(ids), -1)
    return _fields([_tag(protos.TrackEvent, "flow_ids", _FIXED_64), little_endian], present)


def events(
    *, tracks: Array, starts: Array, ends: Array, has_end: Mask, fields: Sequence[Fields]
) -> bytes:
    """Return each event's packet, followed by the packet that ends it if it `has_end`."""
    on_track: list[_Piece] = [_tag(protos.TrackEvent, "track_uuid"), _varints(tracks)]
    everyone = np.ones(len(tracks), np.bool_)
    needs_names = protos.TracePacket(
        sequence_flags=protos.TracePacket.SEQ_NEEDS_INCREMENTAL_STATE
    ).SerializeToString()
    following = sum((each.lengths for each in fields), np.zeros(len(tracks), np.int64))
    first = _fields(_packet(needs_names, starts, on_track, following), everyone)

    ending: list[_Piece] = [_tag(protos.TrackEvent, "type") + _varint(END), *on_track]
    last = _fields(_packet(b"", ends, ending, np.zeros_like(following)), has_end)

    columns = [first.data, *(each.data for each in fields), last.data]
    return b"".join(np.stack(columns, axis=1).ravel().tolist())


def _packet(flags: bytes, times: Array, event: list[_Piece], following: Array) -> list[_Piece]:
    """The start of a packet whose TrackEvent is `event` and then `following` more bytes."""
    packet = protos.TracePacket
    body = [
        flags + _tag(packet, "trusted_packet_sequence_id") + _varint(SEQUENCE),
        _tag(packet, "timestamp"),
        _varints(times),
        _tag(packet, "track_event", _LENGTH_FIRST),
        _varints(following + _width(event)),
        *event,
    ]
    return [_tag(protos.Trace, "packet", _LENGTH_FIRST), _varints(following + _width(body)), *body]


def _fields(pieces: Sequence[_Piece], present: Mask) -> Fields:
    width = _width(pieces)
    matrix = np.empty((len(present), width), np.uint8)
    left = 0
    for piece in pieces:
        right = left + _width([piece])
        matrix[:, left:right] = list(piece) if isinstance(piece, bytes) else piece
        left = right
    data = matrix.view(f"V{width}").ravel().astype(object)
    data[~present] = b""
    return Fields(data, present * width)


def _width(pieces: Sequence[_Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.shape[1] for piece in pieces)


def _tag(message: Any, field: str, wire_type: int = _VARINT) -> bytes:
    return _varint(message.DESCRIPTOR.fields_by_name[field].number << 3 | wire_type)


def _varint(value: int) -> bytes:
    if value < _MORE_FOLLOWS:
        return bytes([value])
    return bytes([value % _MORE_FOLLOWS | _MORE_FOLLOWS]) + _varint(value >> _VARINT_BITS)


def _varints(values: Array) -> Array:
    """Spell numbers as varints of one width. A negative one is its two's complement."""
    unsigned = values.astype(np.uint64)
    width = len(_varint(int(unsigned.max())))
    matrix = np.empty((len(values), width), np.uint8)
    for place in range(width):
        matrix[:, place] = unsigned >> np.uint64(_VARINT_BITS * place)  # keeps the low byte
    matrix[:, :-1] |= _MORE_FOLLOWS
    return matrix
