"""What the page's charts show, as plain data of bounded size.

Every time is on the clock of the chart's own host, as `time_ns` is in records.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from tracer.records.causes import StallCause
from tracer.text import DAY_NS, HOUR_NS, MINUTE_NS, SECOND_NS

if TYPE_CHECKING:
    from tracer.analysis.report.results import HostReport, HotRange, ProcessReport

# What one cell of an `AddressMap` shows.
NOTHING, ON_HOST, ON_GPU, MOVED_TO_HOST, MOVED_TO_GPU, BOTH_WAYS, FAULTED = range(7)

# The lengths of time that people count in, up to the longest that a clock can hold.
ROUND_LENGTHS_NS = (
    *(times * 10**power for power in range(9) for times in (1, 2, 5)),
    *(times * unit for unit in (SECOND_NS, MINUTE_NS) for times in (1, 2, 5, 10, 30)),
    *(times * HOUR_NS for times in (1, 2, 3, 6, 12)),
    *(times * 10**power * DAY_NS for power in range(6) for times in (1, 2, 5)),
)


def round_step(length_ns: int, most: int) -> int:
    """Return the shortest round length that cuts `length_ns` into at most `most` steps."""
    fitting = (step for step in ROUND_LENGTHS_NS if step * most >= length_ns)
    return next(fitting, ROUND_LENGTHS_NS[-1])


class Stretch(NamedTuple):
    """A stretch of time."""

    start_ns: int
    end_ns: int


class StallBar(NamedTuple):
    """One stall of a process. `cause` is None unless the kernel named it."""

    start_ns: int
    end_ns: int
    triggers: tuple[str, ...]
    retries: int
    cause: StallCause | None


class MarkBand(NamedTuple):
    """One step, request or range of a process, and how long it was stopped meanwhile."""

    start_ns: int
    end_ns: int
    values: dict[str, Any]
    stalled_ns: int


@attrs.frozen(kw_only=True)
class Series:
    """How much of something happened in each step of `step_ns`, beginning at `start_ns`."""

    name: str
    start_ns: int
    step_ns: int
    values: list[float]


@attrs.frozen(kw_only=True)
class MarkRow:
    """A process's marks of one name. Of too many, `bands` has the longest."""

    name: str
    count: int
    bands: list[MarkBand]


@attrs.frozen(kw_only=True)
class ProcessChart:
    """One process's stalls and marks.

    Of too many stalls, `stalls` has the longest, and `time_stalled` has the time in all of them.
    """

    process: "ProcessReport"
    stalls: list[StallBar]
    time_stalled: Series | None
    marks: list[MarkRow]


@attrs.frozen(kw_only=True)
class HostChart:
    """One host's timeline. `traced` are the stretches that recordings cover, in order."""

    host: "HostReport"
    traced: list[Stretch]
    processes: list[ProcessChart]
    processes_left_out: int
    series: list[Series]


@attrs.frozen(kw_only=True)
class AddressMap:
    """Where some addresses were over time: `cells` has a row for each, in equal steps of time."""

    when: Stretch
    addresses: list[int]
    cells: list[bytes]


@attrs.frozen(kw_only=True)
class AddressChart:
    """One process's memory. If nothing migrated, `overview` shows its page faults.

    `close_up` shows the first round trips of `close_up_range`, if they are too fast to be seen in
    the overview.
    """

    process: "ProcessReport"
    host: "HostReport"
    ranges: "list[HotRange]"
    shows_faults: bool
    overview: AddressMap
    close_up: AddressMap | None = None
    close_up_range: "HotRange | None" = None


@attrs.frozen(kw_only=True)
class Charts:
    """The charts of the hosts and processes that matter most, and how many others there are."""

    hosts: list[HostChart]
    hosts_left_out: int
    addresses: list[AddressChart]
    addresses_left_out: int
