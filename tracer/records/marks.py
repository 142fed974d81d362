"""The job's own names for stretches of its time."""

from typing import Any

import attrs

from tracer.records.base import I32, Outcome, Record


@attrs.frozen(kw_only=True)
class Mark(Record):
    """A step, a request or a ROCTX range that began at `time_ns`. An instant has a duration of 0.

    `values` are what the job said about it, such as `{"number": 7}`.
    """

    kind = "mark"
    pid: I32
    tid: I32
    name: str
    duration_ns: int | None
    outcome: Outcome
    values: dict[str, Any] = attrs.field(factory=dict)


KINDS: tuple[type[Record], ...] = (Mark,)
