"""Perfetto's packets, written as they come. Importing this needs the `perfetto` extra.

A trace is a repeated field, so serialised pieces joined end to end are one trace. Events need no
order, since Perfetto sorts them.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any

from tracer.errors import missing_extra
from tracer.text import printable

try:
    from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as protos
except ImportError:
    raise missing_extra("Perfetto output", "perfetto") from None

BEGIN = protos.TrackEvent.TYPE_SLICE_BEGIN
INSTANT = protos.TrackEvent.TYPE_INSTANT
_END = protos.TrackEvent.TYPE_SLICE_END
_COUNTER = protos.TrackEvent.TYPE_COUNTER

MAX_NAME = 4096
MAX_INTERNED = 8192
_FLUSH_PACKETS = 4096
_SEQUENCE = 1
_ADDRESSES = frozenset({"address", "ip"})

Arguments = Iterable[tuple[str, Any]]


class Packets:
    """Events are made from a `template`, which holds what many of them have in common."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._trace = protos.Trace()
        self._event_names: dict[str, int] = {}
        self._argument_names: dict[str, int] = {}
        self._restart()

    def _add(self) -> Any:
        return self._trace.packet.add(trusted_packet_sequence_id=_SEQUENCE)

    def _restart(self) -> None:
        self._event_names.clear()
        self._argument_names.clear()
        self._add().sequence_flags = protos.TracePacket.SEQ_INCREMENTAL_STATE_CLEARED

    def checkpoint(self) -> None:
        """Let go of what has piled up. Templates made before are void."""
        if len(self._event_names) > MAX_INTERNED:
            self._restart()
        if len(self._trace.packet) >= _FLUSH_PACKETS:
            self.flush()

    def flush(self) -> None:
        self._write(self._trace.SerializeToString())
        self._trace = protos.Trace()

    def track(
        self,
        uuid: int,
        parent: int | None,
        name: str,
        *,
        rank: int = 0,
        unit: str | None = None,
    ) -> None:
        """Describe a track. One with a `unit`, even an empty one, is a counter."""
        track = self._add().track_descriptor
        track.uuid, track.name, track.sibling_order_rank = uuid, printable(name[:MAX_NAME]), rank
        track.child_ordering = protos.TrackDescriptor.EXPLICIT
        if parent is not None:
            track.parent_uuid = parent
        if unit is not None:
            track.counter.SetInParent()
            if unit:
                track.counter.unit_name = printable(unit[:MAX_NAME])

    def _intern(self, known: dict[str, int], table: str, name: str) -> int:
        if name not in known:
            known[name] = len(known) + 1
            getattr(self._add().interned_data, table).add(iid=known[name], name=printable(name))
        return known[name]

    def template(self, type: int, category: str, name: str, arguments: Arguments) -> bytes:
        packet = protos.TracePacket(
            trusted_packet_sequence_id=_SEQUENCE,
            sequence_flags=protos.TracePacket.SEQ_NEEDS_INCREMENTAL_STATE,
        )
        event = packet.track_event
        event.type = type
        event.categories.append(category)
        event.name_iid = self._intern(self._event_names, "event_names", name[:MAX_NAME])
        for key, value in arguments:
            if value is not None:
                self.annotate(event, key, value)
        return packet.SerializeToString()  # type: ignore[no-any-return]

    def annotate(self, event: Any, name: str, value: Any) -> None:
        note = event.debug_annotations.add()
        note.name_iid = self._argument_names.get(name) or self._intern(
            self._argument_names, "debug_annotation_names", name
        )
        if isinstance(value, bool):
            note.bool_value = value
        elif isinstance(value, float):
            note.double_value = value
        elif not isinstance(value, int):
            text = value if isinstance(value, str) else json.dumps(value, default=bytes.hex)
            note.string_value = printable(text)
        elif name in _ADDRESSES:
            note.pointer_value = value
        elif value < 0:
            note.int_value = value
        else:
            note.uint_value = value

    def event(self, template: bytes, track: int, time_ns: int) -> Any:
        """Begin a slice or mark an instant. What is returned takes more arguments and flows."""
        packet = self._trace.packet.add()
        packet.MergeFromString(template)
        packet.timestamp = time_ns
        event = packet.track_event
        event.track_uuid = track
        return event

    def end(self, track: int, time_ns: int) -> None:
        packet = self._trace.packet.add()
        packet.MergeFromString(_END_TEMPLATE)
        packet.timestamp = time_ns
        packet.track_event.track_uuid = track

    def count(self, track: int, time_ns: int, value: float) -> None:
        packet = self._add()
        packet.timestamp = time_ns
        event = packet.track_event
        event.type, event.track_uuid = _COUNTER, track
        if isinstance(value, int) and abs(value) < 2**63:
            event.counter_value = value
        else:
            event.double_counter_value = value


_END_TEMPLATE = protos.TracePacket(
    trusted_packet_sequence_id=_SEQUENCE, track_event=protos.TrackEvent(type=_END)
).SerializeToString()
