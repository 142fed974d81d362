"""What each kind of record says in a line of `tail`, after its time, GPU, process and duration."""

from collections.abc import Callable

import attrs

from tracer import records as r
from tracer.text import format_duration, format_size, plural

_LOSS = {
    "driver": "the driver's queue was full",
    "pump": "the pump's buffer was full",
    "sink": "skipped, as they came faster than they could be taken",
    "terminal": "skipped, as they came faster than they could be printed",
    "file": "a file is damaged or missing",
    "read_error": "the driver's descriptor failed",
}
_OUTCOMES = {
    "open": "not ended when the trace did",
    "exited": "until the process exited",
    "orphaned": "its end was not seen",
}
_SHOWN_ELSEWHERE = {"time_ns", "pid", "gpu_id", "duration_ns", "outcome"}


def _join(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _range(address: int, size_bytes: int | None) -> str:
    return f"{format_size(size_bytes)} at {address:#x}"


def _lost(lost: r.Lost) -> str:
    count = "possibly some records" if lost.count is None else plural(lost.count, "record")
    kinds = f" ({', '.join(lost.kinds)})" if lost.kinds else ""
    return f"{count}{kinds}: {_LOSS.get(lost.where, lost.where)}"


def _counter(counter: r.Counter) -> str:
    if (total := counter.estimate) is None:
        return f"{counter.name} unknown"
    amount = (
        format_duration(total) if counter.unit == "ns" else f"{total:,.0f} {counter.unit or ''}"
    )
    return _join(f"{counter.name} {amount}".strip(), counter.multiplexed and "estimated")


def _fields(record: r.Record) -> str:
    values = attrs.asdict(record, recurse=False).items()
    shown = ((k, v) for k, v in values if k not in _SHOWN_ELSEWHERE and v is not None)
    return " ".join(f"{k}={v:#x}" if k in ("address", "ip") else f"{k}={v}" for k, v in shown)


def _own(record: r.Record, place: Callable[[int | None], str]) -> str:
    match record:
        case r.PageFault():
            return _join(f"{record.access} at {record.address:#x}", record.resolution)
        case r.Migration() | r.MigrateStart() | r.MigrateEnd():
            route = f"{place(record.src_gpu_id)} -> {place(record.dst_gpu_id)}"
            error = getattr(record, "error", None)
            where = _range(record.address, record.size_bytes)
            return _join(where, route, record.trigger, error and f"error {error}")
        case r.FaultStart():
            return f"{record.access} at {record.address:#x}"
        case r.FaultEnd():
            return f"{record.resolution} at {record.address:#x}"
        case r.Unmap():
            return _join(_range(record.address, record.size_bytes), record.trigger)
        case r.QueueEvict():
            return f"queues stopped: {record.trigger}"
        case r.QueueRestore():
            return "restore put off, to be tried again" if record.rescheduled else "queues restored"
        case r.Stall():
            retries = record.retries and plural(record.retries, "retry", "retries")
            return _join("+".join(record.triggers), retries)
        case r.VmFault():
            return "forbidden memory access"
        case r.ProcessStart() | r.ProcessEnd():
            return ""
        case r.Throttle():
            return _join("+".join(record.reasons), f"{record.count:,} so far")
        case r.ResetStart() | r.ResetEnd():
            return _join(f"reset {record.sequence}", record.cause)
        case r.Dropped():
            return f"the driver dropped {plural(record.count, 'event')}"
        case r.Lost():
            return _lost(record)
        case r.Unknown() | r.Notice() | r.KernelLog():
            return record.text
        case r.Counter():
            return _counter(record)
        case r.ApiCall() | r.Kernel():
            return record.name or "?"
        case r.Copy():
            route = f"{place(record.src_gpu_id)} -> {place(record.dst_gpu_id)}"
            return _join(format_size(record.size_bytes), route)
        case r.ProcessExit():
            return "" if record.exit_status is None else f"status {record.exit_status}"
    return _fields(record)


def details(record: r.Record, place: Callable[[int | None], str]) -> str:
    """`place` names a GPU or system memory. The text may hold anything that a name does."""
    return _join(_own(record, place), _OUTCOMES.get(getattr(record, "outcome", "")))
