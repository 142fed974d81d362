"""Counters and samples from perf_event."""

from typing import Annotated, Any

import attrs

from tracer.records.base import I32, U32, U64, Record


@attrs.frozen(kw_only=True)
class Counter(Record):
    """One raw reading. `value` and both times are running totals, `delta` is since the last.

    `value` or `delta` is None if the counter was never on the hardware in that time.
    """

    kind = "counter"
    name: str
    value: U64 | None
    delta: int | None = None
    enabled_ns: int | None = None
    running_ns: int | None = None
    scale: float | None = None
    unit: str | None = None

    @property
    def multiplexed(self) -> bool:
        """Whether it had to take turns with other counters, and so missed some events."""
        return (self.running_ns or 0) < (self.enabled_ns or 0)

    @property
    def estimate(self) -> float | None:
        """The total in `unit`, made up for the time that the counter did not run."""
        if self.value is None:
            return None
        total = self.value * (1.0 if self.scale is None else self.scale)
        if not self.enabled_ns or self.running_ns is None or not self.multiplexed:
            return total
        return total * self.enabled_ns / self.running_ns if self.running_ns else None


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
    """A thread's name from this time on, and its `cause`.

    After a "fork" the thread is new, and `parent_pid` is the process that started it. A new
    process begins with its parent's mappings, and after an "exec" it has none of them.
    """

    kind = "task_name"
    pid: I32
    tid: I32
    name: str
    cause: Annotated[str, ("existing", "fork", "exec", "rename")] | None = None
    parent_pid: I32 | None = None


KINDS: tuple[type[Record], ...] = (Counter, Sample, TaskName)
