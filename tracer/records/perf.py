"""Counters and samples from perf_event."""

from typing import Any

import attrs

from tracer.records.base import I32, U32, U64, Record


@attrs.frozen(kw_only=True)
class Counter(Record):
    """One raw reading. `value` and both times are running totals, `delta` is since the last."""

    kind = "counter"
    name: str
    value: U64 | None
    delta: int | None = None
    enabled_ns: int | None = None
    running_ns: int | None = None
    scale: float | None = None
    unit: str | None = None


@attrs.frozen(kw_only=True)
class Sample(Record):
    """One sampled event. `fields` are a tracepoint's."""

    kind = "sample"
    event: str
    pid: I32
    tid: I32
    cpu: U32 | None = None
    ip: U64 | None = None
    address: U64 | None = None
    callchain: tuple[int, ...] | None = None
    fields: dict[str, Any] | None = None


@attrs.frozen(kw_only=True)
class TaskName(Record):
    """A thread's name from this time on."""

    kind = "task_name"
    pid: I32
    tid: I32
    name: str


KINDS: tuple[type[Record], ...] = (Counter, Sample, TaskName)
