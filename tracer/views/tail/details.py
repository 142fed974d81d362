"""What each kind of record says in a line of `tail`, after its time, GPU, process and duration."""

import contextlib
import signal
from collections.abc import Callable
from typing import Any

import attrs

from tracer import records as r
from tracer.analysis import cause_words
from tracer.analysis.mark_words import spell_mark
from tracer.text import format_duration, format_size, plural
from tracer.views import phrases

# Gives the name of a GPU, or of the host's memory, from a gpu_id.
Namer = Callable[[int | None], str]

_LOSSES = {
    "driver": "the driver's queue was full",
    "pump": "the buffer of --realtime was full",
    "sink": "skipped, as they came faster than they could be taken",
    "terminal": "skipped, as they came faster than they could be printed",
    "file": "a file is damaged or missing",
    "read_error": "reading from the driver failed",
    "kernel_log": "the kernel's log was overwritten before it was read",
    "marks": "the job could not send its marks",
    "runtime": "the buffer inside the job was full",
    "too_large": "too large to be stored",
}
_OUTCOMES = {
    "open": "not ended when the trace did",
    "exited": "until the process exited",
    "orphaned": "its end was not seen",
}
_IN_OTHER_COLUMNS = ("time_ns", "pid", "gpu_id", "duration_ns")
_ADDRESSES = ("address", "ip")


def details(record: r.Record, namer: Namer) -> str:
    """Return the end of a record's line. It may hold anything that a name does."""
    describe = _DESCRIBERS.get(type(record), _fields)
    text, outcome = describe(record, namer), _outcome(record)
    return _join(text, outcome) if outcome else text


def _join(*parts: object) -> str:
    return ", ".join(map(str, filter(None, parts)))


def _outcome(record: r.Record) -> str | None:
    outcome = getattr(record, "outcome", None)
    return _OUTCOMES.get(outcome) if isinstance(outcome, str) else None


def _range(address: int, size_bytes: int | None) -> str:
    return f"{format_size(size_bytes)} at {address:#x}"


def _route(record: r.Migration | r.MigrateStart | r.MigrateEnd | r.Copy, namer: Namer) -> str:
    return f"{namer(record.src_gpu_id)} -> {namer(record.dst_gpu_id)}"


def _migration(record: r.Migration | r.MigrateStart | r.MigrateEnd, namer: Namer) -> str:
    error = getattr(record, "error", None)
    where = _range(record.address, record.size_bytes)
    return _join(where, _route(record, namer), record.trigger, error and f"error {error}")


def _restore(restore: r.QueueRestore, _: Namer) -> str:
    return "restore put off, to be tried again" if restore.rescheduled else "queues restored"


def _stall(stall: r.Stall, _: Namer) -> str:
    retries = plural(stall.retries, "retry", "retries") if stall.retries else None
    return _join("+".join(stall.triggers), retries)


def _stall_cause(cause: r.StallCause, _: Namer) -> str:
    text = f"stopped by {cause_words.describe(cause)}"
    if cause.address is not None:
        text += f", hitting {_range(cause.address, cause.size_bytes)}"
    if cause.mapping:
        text += f" in {cause.mapping}"
    if cause.cause == "unknown" and cause.kernel_stack:
        text += f": {' < '.join(cause.kernel_stack[:8])}"
    return text


def _invalidation(change: r.Invalidation, _: Namer) -> str:
    who = cause_words.culprit(change.culprit_name, change.culprit_pid)
    if change.by_restore:
        who = "the driver, restoring"
    text = f"{plural(change.count, 'change')} by {cause_words.label(change.cause)} in {who}"
    if change.address is not None:
        text += f", hitting {_range(change.address, change.size_bytes)}"
    return text


def _lost(lost: r.Lost, _: Namer) -> str:
    count = "possibly some records" if lost.count is None else plural(lost.count, "record")
    kinds = f" ({', '.join(lost.kinds)})" if lost.kinds else ""
    return f"{count}{kinds}: {_LOSSES.get(lost.where, lost.where)}"


def _counter(counter: r.Counter, _: Namer) -> str:
    total = counter.estimate
    if total is None:
        return f"{counter.name} unknown"
    if counter.unit == "ns":
        amount = format_duration(total)
    else:
        amount = f"{total:,.0f} {counter.unit or ''}"
    return _join(f"{counter.name} {amount}".strip(), counter.multiplexed and "estimated")


def _exit(ending: r.ProcessExit, _: Namer) -> str:
    if ending.signal is not None:
        name = f"signal {ending.signal}"
        with contextlib.suppress(ValueError):
            name = signal.Signals(ending.signal).name
        return f"killed by {name}"
    return "" if ending.exit_status is None else f"status {ending.exit_status}"


def _allocation(allocation: r.Allocation, _: Namer) -> str:
    return f"{phrases.memory(allocation.size_bytes, allocation.memory)} at {allocation.address:#x}"


def _fields(record: r.Record, _: Namer) -> str:
    """Spell out a record that has no sentence of its own, such as one of a user's kind."""
    parts = []
    for name, value in attrs.asdict(record, recurse=False).items():
        is_number = isinstance(value, int)
        if value is None or (name in _IN_OTHER_COLUMNS and is_number):
            continue
        if name == "outcome" and (value == "complete" or _outcome(record)):
            continue
        parts.append(
            f"{name}={value:#x}" if name in _ADDRESSES and is_number else f"{name}={value}"
        )
    return " ".join(parts)


_DESCRIBERS: dict[type[r.Record], Callable[[Any, Namer], str]] = {
    r.PageFault: lambda fault, _: _join(f"{fault.access} at {fault.address:#x}", fault.resolution),
    r.FaultStart: lambda fault, _: f"{fault.access} at {fault.address:#x}",
    r.FaultEnd: lambda fault, _: f"{fault.resolution} at {fault.address:#x}",
    **dict.fromkeys([r.Migration, r.MigrateStart, r.MigrateEnd], _migration),
    r.Unmap: lambda unmap, _: _join(_range(unmap.address, unmap.size_bytes), unmap.trigger),
    r.QueueEvict: lambda evict, _: f"queues stopped: {evict.trigger}",
    r.QueueRestore: _restore,
    r.Stall: _stall,
    r.StallCause: _stall_cause,
    r.Invalidation: _invalidation,
    r.VmFault: lambda *_: "forbidden memory access",
    r.ProcessStart: lambda *_: "began to use the GPU",
    r.ProcessEnd: lambda *_: "stopped using the GPU",
    r.ProcessExit: _exit,
    r.Throttle: lambda event, _: _join("+".join(event.reasons), f"{event.count:,} so far"),
    r.ResetStart: lambda reset, _: _join(f"reset {reset.sequence}", reset.cause),
    r.ResetEnd: lambda reset, _: _join(f"reset {reset.sequence}", reset.cause),
    r.Dropped: lambda dropped, _: f"the driver dropped {plural(dropped.count, 'event')}",
    r.Lost: _lost,
    **dict.fromkeys([r.Unknown, r.Notice], lambda record, _: record.text),
    r.KernelLog: lambda line, _: phrases.harmless(line.text),
    r.Counter: _counter,
    **dict.fromkeys([r.ApiCall, r.Kernel], lambda call, _: call.name or "?"),
    r.Copy: lambda copy, namer: _join(format_size(copy.size_bytes), _route(copy, namer)),
    r.Mark: lambda mark, _: spell_mark(mark.name, mark.values),
    r.Allocation: _allocation,
    r.Free: lambda free, _: f"the memory at {free.address:#x}",
}
