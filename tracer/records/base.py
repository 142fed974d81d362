"""What every record has, and how a field's annotation says the way that it is stored.

A plain `int` is a signed 64-bit column, `float` a double, `bool` a byte, and `str` a column of
codes into a table of texts. `Annotated` narrows a number. A `Literal` of texts is an enumeration,
which is stored by position, so new names go at its end. Tuples and dicts are kept as they are.
"""

import re
import typing
from typing import Annotated, ClassVar, Literal

import attrs

I32 = Annotated[int, "i4"]
U32 = Annotated[int, "u4"]
U64 = Annotated[int, "u8"]

Outcome = Literal["complete", "open", "exited", "orphaned"]
OUTCOMES: tuple[Outcome, ...] = typing.get_args(Outcome)

_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


@attrs.frozen(kw_only=True)
class Record:
    """Something that happened. `time_ns` is CLOCK_BOOTTIME on the host where it did.

    A subclass of yours is a record like any of ours. It reaches subscribers, sinks, files and
    exports, and reads back as itself wherever it has been imported, or else as a `Generic`:

        @attrs.frozen(kw_only=True)
        class QueueDepth(Record):
            pid: int
            depth: int

    `kind` is its name in files and on the command line: by default "queue_depth", from the class's
    name. A field is an int, float, bool, str, `Literal` of texts, `tuple[X, ...]` or
    `dict[str, X]`, and may also allow None.
    """

    kind: ClassVar[str]
    time_ns: int | None

    def __init_subclass__(cls) -> None:
        if "kind" not in vars(cls):
            cls.kind = _WORD_BOUNDARY.sub("_", cls.__name__.lstrip("_")).lower()


@attrs.frozen(kw_only=True)
class Generic(Record):
    """A record of somebody's own kind, read where its class has not been imported.

    It has the `kind` and the fields that it was written with. Each such kind gets a subclass of
    this, so ask `isinstance(record, Generic)`, or ask a recording for `records(Generic)`.
    """
