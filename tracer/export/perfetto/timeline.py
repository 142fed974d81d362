"""Batches, drawn as slices, instants, flows and counters."""

from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import count, repeat
from typing import Any

import attrs

from tracer import records
from tracer.export.perfetto.packets import BEGIN, INSTANT, Packets
from tracer.export.perfetto.shapes import HIDDEN, OWN_FIELDS, shape
from tracer.export.perfetto.tracks import MAX_TRACKS, Names, Places, Row, Tree
from tracer.records.batch import Batch
from tracer.records.header import End, Header
from tracer.records.table import Table

MAX_NOTICES = 20
_PIECE_RECORDS = 2048
_LATEST = 2**63 - 1
_FLOWS = (records.ApiCall, records.Kernel, records.Copy)


def write(
    batches: Iterable[Batch],
    output: Callable[[bytes], object],
    *,
    wall_clock: bool,
    kinds: Collection[type[records.Record]] = (),
    names: Names | None = None,
) -> None:
    """Draw `kinds`, or all that is worth drawing, at each record's `unix_ns` or `time_ns`."""
    packets = Packets(output)
    tree, numbers, names = Tree(packets), count(), names or Names()
    traces: dict[Header, _Trace] = {}
    for batch in batches:
        header = batch.header
        if header not in traces:
            offset = header.unix_ns(0) if wall_clock else None
            places = Places(tree, header, names, next(numbers))
            traces[header] = _Trace(packets, tree, header, places, offset or 0)
        trace = traces[header]
        names.learn(batch)
        trace.keep_notices(batch)
        for kind, table in batch.tables.items():
            if kind in kinds if kinds else kind not in HIDDEN:
                for start in range(0, table.length, _PIECE_RECORDS):
                    trace.draw(table.slice(start, min(start + _PIECE_RECORDS, table.length)))
                    packets.checkpoint()
                    tree.checkpoint()
        if batch.end:
            traces.pop(header).finish(batch.end)
        packets.checkpoint()
    packets.flush()


class _Trace:
    def __init__(
        self, packets: Packets, tree: Tree, header: Header, places: Places, offset_ns: int
    ) -> None:
        self._packets, self._tree, self._header = packets, tree, header
        self._places = places
        self._offset_ns = offset_ns
        self._notices: dict[str, None] = {}
        self._readings: dict[str, records.Counter] = {}  # the last of each
        self._sums: dict[str, int] = {}

    def _time(self, time_ns: int | None) -> int:
        """A record without a time is drawn at the start. Perfetto drops a negative one."""
        if time_ns is None:
            time_ns = self._header.start_ns or 0
        return min(max(time_ns + self._offset_ns, 0), _LATEST)

    def keep_notices(self, batch: Batch) -> None:
        for notice in batch.records(records.Notice):
            if len(self._notices) < MAX_NOTICES:
                self._notices[notice.text] = None

    def finish(self, end: End) -> None:
        header = self._header
        facts = {
            "trace_id": header.trace_id,
            "command": header.command,
            "kernel": header.kernel,
            "simulated": header.simulated,
            "notices": list(self._notices) or None,
        }
        name = "end of trace" if end.complete else "trace cut short"
        time_ns = self._time(end.time_ns)
        lane = self._tree.row(self._places.host(), "End of trace").lane(time_ns, time_ns)
        template = self._packets.template(INSTANT, "trace", name, facts.items())
        self._packets.event(template, lane, time_ns)

    def draw(self, table: Table) -> None:
        if counter := _COUNTERS.get(table.kind):
            for record in table.records():
                counter(self, record)
        else:
            self._draw_events(table)

    def _draw_events(self, table: Table) -> None:
        packets, nothing = self._packets, repeat(None)
        shared = [n for n in table.columns if n not in {"time_ns", "duration_ns", *OWN_FIELDS}]
        own = [name for name in table.columns if name in OWN_FIELDS]
        is_span = "outcome" in table.columns
        rows = zip(
            map(self._time, table.values("time_ns")),
            table.values("duration_ns") if is_span else nothing,
            zip(*map(table.values, shared), strict=True),
            zip(*map(table.values, own), strict=True) if own else repeat(()),
            table.values("correlation_id") if table.kind in _FLOWS else nothing,
            strict=False,
        )
        styles: dict[Hashable, tuple[Row, bytes, bool, int]] = {}
        for start, duration, common, particular, correlation in rows:
            key = common, duration is None
            try:
                style = styles.get(key)
            except TypeError:  # a dict, which is rare enough to be spelled each time
                style = key = None  # type: ignore[assignment]
            if style is None:
                values = dict(zip(shared, common, strict=True))
                style = styles[key] = self._style(table.kind, values, duration is not None)
            row, template, is_open, process = style
            if duration is None:
                lane = row.lane(start, _LATEST + 1 if is_open else start)
                event = packets.event(template, lane, start)
            else:
                end = min(start + max(duration, 0), _LATEST)
                event = packets.event(template, lane := row.lane(start, end), start)
                packets.end(lane, end)
            for name, value in zip(own, particular, strict=True):
                if value is not None:
                    packets.annotate(event, name, value)
            if correlation:
                # Each process counts its own, and Perfetto has one space for all.
                event.flow_ids.append(process ^ correlation)

    def _style(
        self, kind: type[records.Record], values: dict[str, Any], has_end: bool
    ) -> tuple[Row, bytes, bool, int]:
        """A record's row and template, whether it never ends, and the id of its process."""
        drawn = shape(kind)
        pid = None if kind is records.Dropped else values.get("pid")  # that is the reader's
        gpu_id = values.get("gpu_id") or values.get("dst_gpu_id") or values.get("src_gpu_id")
        group = self._places.group(pid, gpu_id if drawn.under_gpu else None)
        name, outcome = drawn.name(values), values.get("outcome")
        if outcome not in (None, "complete"):
            name += f" ({outcome})"
        is_open = outcome == "open" and not has_end
        template = self._packets.template(
            BEGIN if has_end or is_open else INSTANT, kind.kind, name, values.items()
        )
        return self._tree.row(group, drawn.row(values)), template, is_open, self._places.group(pid)

    def _count(
        self, group: int, name: str, time_ns: int | None, value: float | None, unit: str = ""
    ) -> None:
        if value is not None:
            track = self._tree.track(group, name, key=(self._places.number, name), unit=unit)
            self._packets.count(track, self._time(time_ns), value)

    def _counter(self, now: records.Counter) -> None:
        group, unit = self._tree.track(self._places.host(), "Counters"), now.unit or ""
        self._count(group, now.name, now.time_ns, now.estimate, unit)
        before = self._readings.get(now.name)
        if before or len(self._readings) < MAX_TRACKS:
            self._readings[now.name] = now
        if before and (rate := _rate(before, now)) is not None:
            # A value holds from its time on, so a rate goes at the start of its interval.
            self._count(group, f"{now.name} per second", before.time_ns, rate, unit and f"{unit}/s")

    def _process_counters(self, totals: records.ProcessCounters) -> None:
        group = self._places.group(totals.pid, totals.gpu_id)
        for name in "evicted_ms", "faults", "pages_in", "pages_out", "vram_bytes":
            self._count(group, name, totals.time_ns, getattr(totals, name))

    def _dispatch_counters(self, dispatch: records.DispatchCounters) -> None:
        group = self._tree.track(self._places.group(dispatch.pid), "Kernel counters")
        for name, value in (dispatch.counters or {}).items():
            self._count(group, name, dispatch.time_ns, value)

    def _host_activity(self, activity: records.HostActivity) -> None:
        group = self._tree.track(self._places.host(), "Host memory")
        rises = (activity.vmstat or {}) | {
            "pressure_some_ns": activity.pressure_some_ns,
            "pressure_full_ns": activity.pressure_full_ns,
        }
        for name, rise in rises.items():
            if rise is not None and (name in self._sums or len(self._sums) < MAX_TRACKS):
                self._sums[name] = self._sums.get(name, 0) + rise
                self._count(group, name, activity.time_ns, self._sums[name])


def _rate(before: records.Counter, now: records.Counter) -> float | None:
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
    return interval.estimate * 1e9 / (now.time_ns - before.time_ns)


_COUNTERS: dict[type[records.Record], Callable[[_Trace, Any], None]] = {
    records.Counter: _Trace._counter,
    records.ProcessCounters: _Trace._process_counters,
    records.DispatchCounters: _Trace._dispatch_counters,
    records.HostActivity: _Trace._host_activity,
}
