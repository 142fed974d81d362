"""The analysis, as the library offers it."""

import sys
from collections.abc import Iterable
from typing import Literal, Protocol, runtime_checkable

from tracer.analysis.charts.fold import ChartFold
from tracer.analysis.report.assembly import Assembly
from tracer.analysis.report.groups import GROUPINGS
from tracer.analysis.report.results import Report
from tracer.analysis.totals.state import State
from tracer.records.batch import Batch

Grouping = Literal["job", "host", "cause", "day"]


@runtime_checkable
class HasBatches(Protocol):
    """What `tracer.read` returns."""

    def batches(self) -> Iterable[Batch]: ...


class Analysis:
    """A report in the making. Give it paired batches, and ask for a `report` at any time.

    The batches may be of any traces and hosts. With `by`, the report has `groups`: the totals of
    each "job", "host", "cause" or "day". With `charts`, it has what its page draws, for which a
    temporary file holds each fault, migration and kernel. That is the default in Jupyter only.

    Memory is bounded. `add` and `report` raise InputError past the limits in docs/report.md.
    """

    def __init__(self, *, by: Grouping | None = None, charts: bool | None = None) -> None:
        if by is not None and by not in GROUPINGS:
            raise ValueError(f"a report cannot be grouped by {by!r}: use {', '.join(GROUPINGS)}")
        self._state = State(by=by)
        if charts is None:
            charts = "ipykernel" in sys.modules
        if charts:
            self._state.add_fold(ChartFold(self._state))

    def add(self, batch: Batch) -> None:
        """Take the next batch of a trace."""
        self._state.add(batch)

    def report(self, *, complete: bool = True) -> Report:
        """Return the report so far. It knows a stall once that or its trace has ended.

        Pass `complete=False` if an input was damaged or left out in a way that its batches do not
        show.
        """
        return Assembly(self._state).report(complete=complete)


def analyse(
    batches: Iterable[Batch] | HasBatches, *, by: Grouping | None = None, charts: bool | None = None
) -> Report:
    """Return the report on a recording from `tracer.read`, or on any paired batches.

    With `by`, the report has the totals of each "job", "host", "cause" or "day" as its `groups`.
    With `charts`, it has what its page draws, which is the default in Jupyter only.

    If an input was cut off or damaged, the report is on what could be read, and is not `complete`.
    Raises InputError if the inputs cannot be read, or are past the limits in docs/report.md.
    """
    analysis = Analysis(by=by, charts=charts)
    for batch in batches.batches() if isinstance(batches, HasBatches) else batches:
        analysis.add(batch)
    # A recording knows this only once it has been read.
    return analysis.report(complete=getattr(batches, "complete", True))
