"""Records about the trace itself: what it lost, could not read, or cannot see."""

import attrs

from tracer.records.base import U32, Record


@attrs.frozen(kw_only=True)
class Lost(Record):
    """Records are missing here. A `count` of None means "possibly some".

    `gpu_id` and `kinds` say which ones; None means any.
    """

    kind = "lost"
    where: str
    count: int | None = None
    gpu_id: U32 | None = None
    kinds: tuple[str, ...] | None = None


@attrs.frozen(kw_only=True)
class Unknown(Record):
    """A line that we could not decode."""

    kind = "unknown"
    text: str


@attrs.frozen(kw_only=True)
class Notice(Record):
    """What cannot be seen or was turned off, with its remedy. `topic` is a stable short name."""

    kind = "notice"
    topic: str
    text: str


KINDS: tuple[type[Record], ...] = (Lost, Unknown, Notice)
