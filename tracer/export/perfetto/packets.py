"""Perfetto's packets, written as they come. Importing this needs the `perfetto` extra.

A trace is a repeated field, so serialised pieces joined end to end are one trace. Events need no
order, since Perfetto sorts them. Names are interned: a packet gives each a number, which later
events use in its place.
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

__all__ = ["ADDRESSES", "BEGIN", "END", "INSTANT", "SEQUENCE", "Arguments", "Packets", "protos"]

BEGIN = protos.TrackEvent.TYPE_SLICE_BEGIN
END = protos.TrackEvent.TYPE_SLICE_END
INSTANT = protos.TrackEvent.TYPE_INSTANT
_COUNTER = protos.TrackEvent.TYPE_COUNTER

MAX_NAME = 4096
MAX_INTERNED = 8192
SEQUENCE = 1  # all our packets share one table of interned names
ADDRESSES = frozenset({"address", "ip"})  # arguments that are shown in hex
_FLUSH_PACKETS = 4096

Arguments = Iterable[tuple[str, Any]]


class Packets:
    """Writes tracks, counters and single events. `wire` spells events by the thousand."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._trace = protos.Trace()
        self._event_names: dict[str, int] = {}
        self._argument_names: dict[str, int] = {}
        self._forget_names()

    def checkpoint(self) -> None:
        """Let go of what has piled up. Templates and name numbers from before are then void."""
        if len(self._event_names) > MAX_INTERNED:
            self._forget_names()
        if len(self._trace.packet) >= _FLUSH_PACKETS:
            self.flush()

    def flush(self) -> None:
        """Write the packets that are waiting."""
        self._write(self._trace.SerializeToString())
        self._trace = protos.Trace()

    def append(self, packets: bytes) -> None:
        """Write packets that are already serialised, after the tracks and names that they use."""
        self.flush()
        self._write(packets)

    def track(
        self, uuid: int, parent: int | None, name: str, *, order: int = 0, unit: str | None = None
    ) -> None:
        """Describe a track. One with a `unit`, even an empty one, is a counter."""
        track = self._add().track_descriptor
        track.uuid = uuid
        track.name = printable(name[:MAX_NAME])
        track.sibling_order_rank = order
        track.child_ordering = protos.TrackDescriptor.EXPLICIT
        if parent is not None:
            track.parent_uuid = parent
        if unit is not None:
            track.counter.SetInParent()
            if unit:
                track.counter.unit_name = printable(unit[:MAX_NAME])

    def template(self, type: int, category: str, name: str, arguments: Arguments) -> bytes:
        """Serialise what many events have in common: a TrackEvent that has no track yet."""
        name_id = self._intern(self._event_names, "event_names", name[:MAX_NAME])
        event = protos.TrackEvent(type=type, categories=[category], name_iid=name_id)
        return self._with_arguments(event, arguments)

    def arguments(self, arguments: Arguments) -> bytes:
        """Serialise more arguments, to follow a template. Those that are None are left out."""
        return self._with_arguments(protos.TrackEvent(), arguments)

    def argument_id(self, name: str) -> int:
        """Return the number that stands for an argument's name."""
        return self._intern(self._argument_names, "debug_annotation_names", name)

    def event(self, template: bytes, track: int, time_ns: int, end_ns: int | None = None) -> None:
        """Write one instant or, with a template that begins a slice and `end_ns`, one slice."""
        packet = self._add()
        packet.sequence_flags = protos.TracePacket.SEQ_NEEDS_INCREMENTAL_STATE
        packet.timestamp = time_ns
        packet.track_event.MergeFromString(template)
        packet.track_event.track_uuid = track
        if end_ns is not None:
            packet = self._add()
            packet.timestamp = end_ns
            packet.track_event.type = END
            packet.track_event.track_uuid = track

    def count(self, track: int, time_ns: int, value: float) -> None:
        """Give a counter its value from this time on."""
        packet = self._add()
        packet.timestamp = time_ns
        event = packet.track_event
        event.type = _COUNTER
        event.track_uuid = track
        if isinstance(value, int) and abs(value) < 2**63:
            event.counter_value = value
        else:
            event.double_counter_value = value

    def _add(self) -> Any:
        return self._trace.packet.add(trusted_packet_sequence_id=SEQUENCE)

    def _forget_names(self) -> None:
        self._event_names.clear()
        self._argument_names.clear()
        self._add().sequence_flags = protos.TracePacket.SEQ_INCREMENTAL_STATE_CLEARED

    def _intern(self, known: dict[str, int], table: str, name: str) -> int:
        if name not in known:
            known[name] = len(known) + 1
            getattr(self._add().interned_data, table).add(iid=known[name], name=printable(name))
        return known[name]

    def _with_arguments(self, event: Any, arguments: Arguments) -> bytes:
        for name, value in arguments:
            if value is None:
                continue
            note = event.debug_annotations.add(name_iid=self.argument_id(name))
            if isinstance(value, bool):
                note.bool_value = value
            elif isinstance(value, float):
                note.double_value = value
            elif isinstance(value, str):
                note.string_value = printable(value)
            elif not isinstance(value, int):
                note.string_value = json.dumps(value, default=bytes.hex)
            elif value < 0:
                note.int_value = value
            elif name in ADDRESSES:
                note.pointer_value = value
            else:
                note.uint_value = value
        serialised: bytes = event.SerializeToString()
        return serialised
