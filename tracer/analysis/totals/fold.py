"""The interface of a fold: something that takes records as they pass, and keeps only totals.

To add one, subclass `Fold` and name it in `tracer.analysis.registry`. Every method is optional.

An analysis calls a fold in two phases. While reading, tables wait until there are enough of them,
and then go to the handlers in a *round*: one `Chunk` for each kind, all from one trace, in the
order of `tracer.records.schema.KINDS`. So a round's stalls come before its kernels, whatever their
times. A fold that needs records in their own order takes whole batches with `add_batch`.

For a report it calls `prepare`, then asks for the fields of each range, host and process, and last
for those of the report. Reading may go on afterwards, and another report be asked for.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tracer.analysis.processes import Life, Machine
from tracer.analysis.totals.spans import Faults, Moves
from tracer.analysis.totals.tables import Ints
from tracer.analysis.totals.traces import HeldTrace
from tracer.records import Record
from tracer.records.batch import Batch
from tracer.records.table import Table

if TYPE_CHECKING:
    from tracer.analysis.findings.facts import Facts
    from tracer.analysis.report.results import Finding, HotRange
    from tracer.analysis.totals.state import State

NO_OWNER = -1

Fields = Mapping[str, Any]


class Chunk:
    """Records of one kind from one trace.

    `owners` has the `Life.index` of each record's process, or `NO_OWNER` where it has no pid.
    """

    def __init__(self, table: Table, owners: Ints, trace: HeldTrace) -> None:
        self.table = table
        self.owners = owners
        self.trace = trace
        self.machine = trace.machine

    @functools.cached_property
    def faults(self) -> Faults:
        """The columns of a chunk of `PageFault`."""
        return Faults.of(self.table, self.owners)

    @functools.cached_property
    def moves(self) -> Moves:
        """The columns of a chunk of `Migration`."""
        return Moves.of(self.table, self.owners)


Handlers = Mapping[type[Record], Callable[[Chunk], None]]


class Fold:
    """The base of the folds. `state` has the processes, and the folds listed before this one."""

    def __init__(self, state: "State") -> None:
        self.state = state

    def handlers(self) -> Handlers:
        """Return the function that takes each kind of record. It is asked for once."""
        return {}

    def add_batch(self, batch: Batch, trace: HeldTrace) -> None:
        """Take a batch as it arrives, before `state.processes` knows of it. This must be cheap."""

    def after_chunks(self, trace: HeldTrace) -> None:
        """Finish a round."""

    def prepare(self, facts: "Facts") -> None:
        """Work out what the methods below share. The folds listed before this one have."""

    def listed(self) -> Iterable[int]:
        """Return the indexes of the processes that the report must list for this fold's sake."""
        return ()

    def range_fields(self, life: Life, hot: "HotRange", facts: "Facts") -> Fields:
        """Return fields to change in one of a process's hot ranges."""
        return {}

    def host_fields(self, machine: Machine, facts: "Facts") -> Fields:
        """Return this fold's fields of a `HostReport`."""
        return {}

    def process_fields(self, life: Life, facts: "Facts") -> Fields:
        """Return this fold's fields of a `ProcessReport`."""
        return {}

    def report_fields(self, facts: "Facts") -> Fields:
        """Return this fold's fields of the `Report`."""
        return {}

    def notes(self, facts: "Facts") -> Iterable["Finding"]:
        """Return what the reader should know about what could not be seen or kept."""
        return ()

    def quiet_summary(self, facts: "Facts") -> str | None:
        """Return the summary of a report with no finding, if this fold has a better one."""
        return None
