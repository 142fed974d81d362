"""The analysis, as the library offers it."""

from collections.abc import Iterable

from tracer.analysis.report.assembly import Assembly
from tracer.analysis.report.results import Report
from tracer.analysis.totals.state import State
from tracer.records.batch import Batch


class Analysis:
    """Give it paired batches, from any traces and hosts, and ask for a `report` at any time.

    Memory is bounded. `add` and `report` raise InputError past the limits in docs/report.md.
    """

    def __init__(self) -> None:
        self._state = State()

    def add(self, batch: Batch) -> None:
        self._state.add(batch)

    def report(self) -> Report:
        """Of everything so far. A stall is known once it, or its trace, has ended."""
        return Assembly(self._state).report(complete=True)


def analyse(batches: Iterable[Batch]) -> Report:
    """The report on some paired batches, such as a recording's `batches()`."""
    analysis = Analysis()
    for batch in batches:
        analysis.add(batch)
    return analysis.report()
