"""Where each kind of record is drawn, and what it is called."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from tracer import records
from tracer.analysis import cause_words
from tracer.analysis.mark_words import spell_mark
from tracer.records import derived
from tracer.text import plural
from tracer.views.phrases import TRIGGERS

Values = Mapping[str, Any]


@attrs.frozen
class Shape:
    """The name of a record's row, and of its slice or instant.

    Both functions get the record's fields, apart from those that differ between like records, such
    as times, addresses and sizes. The row stands under the record's process and GPU, as far as it
    names them.
    """

    row: Callable[[Values], str]
    name: Callable[[Values], str]
    under_process: bool = True
    under_gpu: bool = True


# Drawn only if `--kind` names them: the starts and ends that a slice already shows, and records
# that describe something and mark no moment.
HIDDEN = frozenset(
    {
        *(records.MigrateStart, records.MigrateEnd, records.FaultStart, records.FaultEnd),
        *(records.Mapping, records.TaskName, records.HostSettings, records.Process),
        *(records.CodeObjectLoad, records.CodeObjectUnload, records.KernelSymbol, records.Notice),
    }
)


def _fixed(text: str) -> Callable[[Values], str]:
    return lambda values: text


def _listed(names: Any) -> str:
    return ", ".join(map(str, names or ())) or "unknown"


def _direction(values: Values) -> str:
    source, destination = values["src_gpu_id"], values["dst_gpu_id"]
    if destination == 0:
        return "to host"
    if source and destination:
        return "within GPU" if source == destination else "between GPUs"
    if destination or source == 0:  # PyTorch does not say which GPU
        return "to GPU"
    return "to unknown"


def _lost(values: Values) -> str:
    if values["count"] is None:
        return "possible loss"
    return f"lost {plural(values['count'], 'record')}"


def _lost_row(values: Values) -> str:
    return f"Lost on GPU {values['gpu_id']}" if values.get("gpu_id") else "Lost records"


def _thread(values: Values) -> str:
    return f"Thread {values['tid']}"


def _mark(values: Values) -> str:
    return spell_mark(values["name"] or "mark", values["values"] or {})


def _cause(values: Values) -> str:
    return cause_words.describe(records.StallCause(time_ns=None, **values))


def _invalidation(values: Values) -> str:
    task = cause_words.culprit(values["culprit_name"], values["culprit_pid"])
    return f"{cause_words.label(values['cause'])} by {task}"


_SHAPES: dict[type[records.Record], Shape] = {
    records.Stall: Shape(_fixed("Stalls"), lambda v: f"stall: {_listed(v['triggers'])}"),
    records.PageFault: Shape(_fixed("Page faults"), lambda v: f"fault: {v['access']}"),
    records.Migration: Shape(
        _fixed("Migrations"), lambda v: f"migrate {_direction(v)}: {v['trigger']}"
    ),
    records.Kernel: Shape(lambda v: f"Queue {v['queue_id']}", lambda v: v["name"] or "kernel"),
    records.Copy: Shape(_fixed("Copies"), lambda v: f"copy {_direction(v)}"),
    records.ApiCall: Shape(_thread, lambda v: v["name"] or "call"),
    records.Sample: Shape(lambda v: f"{_thread(v)} samples", lambda v: v["event"] or "sample"),
    records.QueueEvict: Shape(_fixed("Evictions"), lambda v: f"evict: {v['trigger']}"),
    records.QueueRestore: Shape(
        _fixed("Evictions"), lambda v: "restore put off" if v["rescheduled"] else "restore"
    ),
    records.Unmap: Shape(_fixed("Unmaps"), lambda v: f"unmap: {v['trigger']}"),
    records.VmFault: Shape(_fixed("VM faults"), lambda v: f"VM fault: {v['name']}"),
    records.Throttle: Shape(_fixed("Throttling"), lambda v: f"throttle: {_listed(v['reasons'])}"),
    records.ResetStart: Shape(_fixed("Resets"), lambda v: f"reset: {v['cause'] or 'unknown'}"),
    records.ResetEnd: Shape(_fixed("Resets"), _fixed("reset done")),
    records.ProcessStart: Shape(_fixed("Processes"), lambda v: f"attach: {v['name']}"),
    records.ProcessEnd: Shape(_fixed("Processes"), lambda v: f"teardown: {v['name']}"),
    records.Mark: Shape(lambda v: f"Marks of thread {v['tid']}", _mark),
    derived.ProcessStall: Shape(_fixed("Stopped"), lambda v: v["description"] or "stopped"),
    derived.Incident: Shape(_fixed("Incidents"), lambda v: v["description"], under_process=False),
    records.StallCause: Shape(_fixed("Causes of stalls"), _cause),
    records.Invalidation: Shape(_fixed("Changes to GPU-mapped memory"), _invalidation),
    records.Allocation: Shape(_fixed("Allocations"), lambda v: f"allocate: {v['memory']}"),
    records.Free: Shape(_fixed("Allocations"), _fixed("free")),
    records.ProcessExit: Shape(_fixed("Exit"), _fixed("exit")),
    records.KernelLog: Shape(_fixed("Kernel log"), lambda v: v["text"] or "line"),
    records.Unknown: Shape(_fixed("Undecoded lines"), lambda v: v["text"] or "line"),
    # Loss stands right under the host, where it shows while the groups are folded.
    records.Lost: Shape(_lost_row, _lost, under_gpu=False),
    records.Dropped: Shape(_lost_row, _lost, under_process=False),  # its pid is the reader's
}


def shape(kind: type[records.Record]) -> Shape:
    """Return how a kind is drawn. One that is not listed, such as a user's own, gets its name."""
    return _SHAPES.get(kind) or Shape(_fixed(kind.kind), _fixed(kind.kind))


def meaning(values: Values) -> str | None:
    """Return in plain words what the driver's name for a record's trigger means."""
    triggers = values.get("triggers") or [values.get("trigger")]
    if not isinstance(triggers, tuple | list):
        return None
    return "; ".join(TRIGGERS[name] for name in map(str, triggers) if name in TRIGGERS) or None


def gpu_of(values: Values) -> int | None:
    """Return the GPU that a record is drawn under. For a move, that is the one at either end."""
    for name in "gpu_id", "dst_gpu_id", "src_gpu_id":
        gpu_id = values.get(name)
        if isinstance(gpu_id, int) and gpu_id:
            return gpu_id
    return None
