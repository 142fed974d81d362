"""What every record has, and how a field's annotation says the way that it is stored.

A plain `int` is a signed 64-bit column, `float` a double, `bool` a byte, and `str` a column of
codes into a table of texts. `Annotated` narrows a number or fixes the names of an enumeration.
Anything else (tuples, dicts) is kept as a list of values.
"""

from typing import Annotated, ClassVar

import attrs

I32 = Annotated[int, "i4"]
U32 = Annotated[int, "u4"]
U64 = Annotated[int, "u8"]

OUTCOMES = ("complete", "open", "exited", "orphaned")
Outcome = Annotated[str, OUTCOMES]


@attrs.frozen(kw_only=True)
class Record:
    """Something that happened. `time_ns` is CLOCK_BOOTTIME on the host where it did."""

    kind: ClassVar[str]
    time_ns: int | None
