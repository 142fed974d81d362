"""A table of records, drawn as slices and instants.

Most of a table's records differ only in their times and a few numbers, such as an address. So the
records are sorted into *styles*: those that agree in every other field. A style's row, name and
arguments are worked out once. The rest is spelled a column at a time, by `wire`.
"""

from typing import Any, NamedTuple

import numpy as np

from tracer import records
from tracer.analysis.processes import Life
from tracer.export.perfetto import code_names, shapes, wire
from tracer.export.perfetto.canvas import LATEST_NS, Canvas
from tracer.export.perfetto.packets import BEGIN, INSTANT
from tracer.export.perfetto.tracks import Row, place_id
from tracer.records import arrays
from tracer.records.arrays import Array, Numbers
from tracer.records.schema import fields
from tracer.records.table import Table

MAX_RECORDS = 8192  # that are drawn at once

# Integers that differ from one record to the next, and that no name or row depends on.
_OWN_NUMBERS = ("address", "size_bytes", "ip", "correlation_id", "dispatch_id")
_OWN_TIMES = ("dispatch_ns", "complete_ns")
_WITH_FLOWS = (records.ApiCall, records.Kernel, records.Copy)
_NO_PROCESS = -1


class _Style(NamedTuple):
    """`is_open` says that the slice never ends. `flow_salt` is what its flow ids are mixed with."""

    row: Row
    template: bytes
    is_open: bool
    flow_salt: int


def draw(canvas: Canvas, table: Table) -> None:
    """Draw each record as a slice if it has a duration, and otherwise as an instant."""
    for start in range(0, table.length, MAX_RECORDS):
        _draw_piece(canvas, table.slice(start, min(start + MAX_RECORDS, table.length)))
        canvas.checkpoint()


def _draw_piece(canvas: Canvas, table: Table) -> None:
    durations = _integers(table, "duration_ns")
    has_end = ~durations.missing
    starts = canvas.times(_integers(table, "time_ns"))
    lengths = np.where(has_end, durations.values, 0).astype(np.int64)
    ends = starts + lengths.clip(0, LATEST_NS - starts)

    own = [name for name in (*_OWN_NUMBERS, *_OWN_TIMES) if _is_integer(table, name)]
    styles, style_numbers = _styles(canvas, table, own, has_end)

    is_open = np.array([style.is_open for style in styles])[style_numbers]
    busy_until = ends.astype(np.uint64)
    busy_until[is_open] = LATEST_NS + 1
    rows = np.fromiter((style.row for style in styles), object)[style_numbers]
    lanes = np.array(list(map(Row.lane, rows, starts.tolist(), busy_until.tolist())))

    parts = [wire.Fields.of([style.template for style in styles]).take(style_numbers)]
    for name in own:
        numbers = _integers(table, name)
        if not numbers.missing.all():
            parts.append(wire.argument(name, canvas.packets.argument_id(name), numbers))
    if table.kind is records.Sample:
        parts.append(wire.Fields.of(code_names.of_samples(canvas, table)))
    if table.kind in _WITH_FLOWS:
        ids, missing = _integers(table, "correlation_id")
        salts = np.array([style.flow_salt for style in styles], np.uint64)[style_numbers]
        parts.append(wire.flows(ids ^ salts, ~missing & (ids != 0)))
    packets = wire.events(tracks=lanes, starts=starts, ends=ends, has_end=has_end, fields=parts)
    canvas.packets.append(packets)


def _is_integer(table: Table, name: str) -> bool:
    """A user's own kind may have one of our fields' names, with another type."""
    field = fields(table.kind).get(name)
    return field is not None and field.form == "number" and field.dtype != "f8"


def _integers(table: Table, name: str) -> Numbers:
    """Return a field's integers, which are all missing if the kind has no such field."""
    if _is_integer(table, name):
        return arrays.numbers(fields(table.kind)[name], table.columns[name])
    return Numbers(np.zeros(table.length, np.int64), np.ones(table.length, np.bool_))


def _styles(
    canvas: Canvas, table: Table, own: list[str], has_end: Array
) -> tuple[list[_Style], Array]:
    """Return the table's styles, and the number of each record's."""
    apart = {"time_ns", *own}
    if _is_integer(table, "duration_ns"):
        apart.add("duration_ns")
    if table.kind is records.Sample:
        apart.update(code_names.SAMPLE_FIELDS)
    shared = [name for name in table.columns if name not in apart]
    processes, process_numbers = _processes(canvas, table)
    keys = [has_end, process_numbers, *(_comparable(table, name) for name in shared)]
    examples, style_numbers = _distinct(keys)

    sample = arrays.take_rows(table, examples)
    columns = {name: sample.values(name) for name in shared}
    styles = []
    for number, row in enumerate(examples.tolist()):
        values = {name: column[number] for name, column in columns.items()}
        process = processes.get(int(process_numbers[row]))
        styles.append(_style(canvas, table.kind, values, process, has_end=bool(has_end[row])))
    return styles, style_numbers


def _style(
    canvas: Canvas,
    kind: type[records.Record],
    values: dict[str, Any],
    process: Life | None,
    *,
    has_end: bool,
) -> _Style:
    shape = shapes.shape(kind)
    name, outcome = shape.name(values), values.get("outcome")
    if outcome in ("open", "exited", "orphaned"):
        name += f" ({outcome})"
    is_open = outcome == "open" and not has_end
    event_type = BEGIN if has_end or is_open else INSTANT
    arguments = [*values.items(), ("why", shapes.meaning(values))]
    template = canvas.packets.template(event_type, kind.kind, name, arguments)
    gpu_id = shapes.gpu_of(values) if shape.under_gpu else None
    row = canvas.tree.row(canvas.group(process, gpu_id), shape.row(values))
    # Each process counts its own calls, anew in each trace. Perfetto has one space of ids.
    flow_salt = place_id(canvas.number, process.index) if process and kind in _WITH_FLOWS else 0
    return _Style(row, template, is_open, flow_salt)


def _processes(canvas: Canvas, table: Table) -> tuple[dict[int, Life], Array]:
    """Return the table's processes by their numbers, and the number of each record's."""
    found: dict[int, Life] = {}
    numbers = np.full(table.length, _NO_PROCESS)
    if not shapes.shape(table.kind).under_process:
        return found, numbers
    pids, missing = _integers(table, "pid")
    times = arrays.raw(table, "time_ns")
    table_of_processes, machine = canvas.names.processes, canvas.names.machine(canvas.header)
    for pid in np.unique(pids[~missing]).tolist():
        rows = np.flatnonzero(pids == pid)
        first_ns, last_ns = int(times[rows].min()), int(times[rows].max())
        sole = table_of_processes.sole_holder(machine, pid, first_ns, last_ns)
        lives = [sole] if sole else [canvas.process(pid, ns) for ns in times[rows].tolist()]
        numbers[rows] = [life.index for life in lives]
        found.update((life.index, life) for life in lives)
    return found, numbers


def _comparable(table: Table, name: str) -> Array:
    """Return numbers that are equal wherever a field's values are."""
    column = table.columns[name]
    if not isinstance(column, list):
        return arrays.raw(table, name)
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(repr(value), len(numbers)) for value in column])


def _distinct(columns: list[Array]) -> tuple[Array, Array]:
    """Return one row for each distinct combination of values, and each row's place among those."""
    matrix = np.hstack([column.view(np.uint8).reshape(len(column), -1) for column in columns])
    keys = matrix.view(f"V{matrix.shape[1]}").ravel().tolist()
    examples = dict(zip(keys, range(len(keys)), strict=True))
    places = {key: place for place, key in enumerate(examples)}
    return np.array(list(examples.values())), np.array(list(map(places.__getitem__, keys)))
