"""The kinds of record that are drawn as graphs over time."""

from collections.abc import Callable
from typing import Any

import attrs

from tracer import records
from tracer.export.perfetto.canvas import Canvas
from tracer.export.perfetto.tracks import MAX_TRACKS
from tracer.records.table import Table
from tracer.text import SECOND_NS

_DRIVER_COUNTERS = ("evicted_ms", "faults", "pages_in", "pages_out", "vram_bytes")
_PIECE_RECORDS = 2048


class Counters:
    """Draws one trace's counters."""

    def __init__(self, canvas: Canvas) -> None:
        self._canvas = canvas
        self._last_readings: dict[str, records.Counter] = {}
        self._sums: dict[str, int] = {}
        self._drawers: dict[type[records.Record], Callable[[Any], None]] = {
            records.Counter: self._draw_reading,
            records.ProcessCounters: self._draw_driver_totals,
            records.DispatchCounters: self._draw_dispatch,
            records.HostActivity: self._draw_host_activity,
        }

    def draws(self, kind: type[records.Record]) -> bool:
        """Return whether a kind is drawn as counters."""
        return kind in self._drawers

    def draw(self, table: Table) -> None:
        """Draw a table of such a kind."""
        draw_record = self._drawers[table.kind]
        for start in range(0, table.length, _PIECE_RECORDS):
            for record in table.slice(start, min(start + _PIECE_RECORDS, table.length)).records():
                draw_record(record)
                self._canvas.checkpoint()

    def _count(
        self, group: int, name: str, time_ns: int | None, value: float | None, unit: str = ""
    ) -> None:
        if value is not None:
            canvas = self._canvas
            track = canvas.tree.track(group, name, key=(canvas.number, name), unit=unit)
            canvas.packets.count(track, canvas.time(time_ns), value)

    def _draw_reading(self, now: records.Counter) -> None:
        group = self._canvas.tree.track(self._canvas.group(), "Counters")
        self._count(group, now.name, now.time_ns, now.estimate, now.unit or "")
        before = self._last_readings.get(now.name)
        if before or len(self._last_readings) < MAX_TRACKS:
            self._last_readings[now.name] = now
        if before:
            # A value holds from its time on, so a rate goes at the start of its interval.
            unit = f"{now.unit}/s" if now.unit else ""
            self._count(group, f"{now.name} per second", before.time_ns, _rate(before, now), unit)

    def _draw_driver_totals(self, totals: records.ProcessCounters) -> None:
        group = self._canvas.group(self._canvas.process(totals.pid, totals.time_ns), totals.gpu_id)
        for name in _DRIVER_COUNTERS:
            self._count(group, name, totals.time_ns, getattr(totals, name))

    def _draw_dispatch(self, dispatch: records.DispatchCounters) -> None:
        process = self._canvas.group(self._canvas.process(dispatch.pid, dispatch.time_ns))
        group = self._canvas.tree.track(process, "Kernel counters")
        for name, value in (dispatch.counters or {}).items():
            self._count(group, name, dispatch.time_ns, value)

    def _draw_host_activity(self, activity: records.HostActivity) -> None:
        """Each record has only the rises in its interval, so they are added up here."""
        group = self._canvas.tree.track(self._canvas.group(), "Host memory")
        rises = (activity.vmstat or {}) | {
            "pressure_some_ns": activity.pressure_some_ns,
            "pressure_full_ns": activity.pressure_full_ns,
        }
        for name, rise in rises.items():
            has_room = name in self._sums or len(self._sums) < MAX_TRACKS
            if rise is not None and has_room:
                self._sums[name] = self._sums.get(name, 0) + rise
                self._count(group, name, activity.time_ns, self._sums[name])


def _rate(before: records.Counter, now: records.Counter) -> float | None:
    """Return the rise a second between two readings, made up for time off the hardware."""
    if now.delta is None or now.time_ns is None or before.time_ns is None:
        return None
    interval = attrs.evolve(
        now,
        value=now.delta,
        enabled_ns=(now.enabled_ns or 0) - (before.enabled_ns or 0),
        running_ns=(now.running_ns or 0) - (before.running_ns or 0),
    )
    if interval.estimate is None or now.time_ns <= before.time_ns:
        return None
    return interval.estimate * SECOND_NS / (now.time_ns - before.time_ns)
