"""How a report's tables say whose each row is."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from tracer.analysis.report.results import ProcessReport, Report
from tracer.views.report import background
from tracer.views.report.table import Amounts, Column, Section, tabulate

T = TypeVar("T")
_CONTAINER_ID_LENGTH = 12  # as docker shows it


class Owned(NamedTuple, Generic[T]):
    """An item of a table, and the process that it belongs to."""

    process: ProcessReport
    item: T


class Subjects:
    """A report, and what its tables need to tell its processes apart."""

    def __init__(self, report: Report, *, fold_healthy: bool) -> None:
        self.report = report
        self.fold_healthy = fold_healthy
        self.amounts = Amounts(report.lower_bounds)
        self.clock = background.Clock(report)
        self._has_several_hosts = background.has_several_hosts(report)

    def pid(self, host: str | None, pid: int) -> str:
        """Return a pid, with its host if there are several."""
        if self._has_several_hosts and host:
            return f"{host}:{pid}"
        return str(pid)

    def name_columns(self, title: str) -> list[Column[ProcessReport]]:
        """Return the columns that name a process. What all of them share is left to the scope."""
        columns: list[Column[ProcessReport]] = [Column(title, self._name, is_number=False)]
        processes = self.report.processes
        if any(process.rank is not None for process in processes):
            columns.append(Column("Rank", _rank))
        if len({process.job for process in processes}) > 1:
            columns.append(Column("Job", lambda p: p.job or "", is_number=False, dispensable=1))
        if len({process.container for process in processes}) > 1:
            columns.append(Column("Container", _container, is_number=False, dispensable=4))
        return columns

    def collect(
        self, of: Callable[[ProcessReport], Sequence[T]], by: Callable[[T], float | tuple[int, ...]]
    ) -> list[Owned[T]]:
        """Gather some items of every process, the largest `by` first."""
        found = [Owned(process, item) for process in self.report.processes for item in of(process)]
        return sorted(found, key=lambda owned: by(owned.item), reverse=True)

    def tabulate(
        self,
        items: Sequence[Owned[T]],
        columns: Sequence[Column[Owned[T]]],
        limit: int,
        remark: Callable[[Owned[T]], Sequence[str | None]],
    ) -> Section:
        """Make a table that, where there are several processes, says whose each row is."""
        owners: list[Column[Owned[T]]] = []
        if len(self.report.processes) > 1:
            owners.append(Column("Pid", lambda row: self.pid(row.process.host, row.process.pid)))
            if any(row.process.rank is not None for row in items[:limit]):
                owners.append(Column("Rank", lambda row: _rank(row.process)))
        return tabulate(items, [columns[0], *owners, *columns[1:]], limit, remark)

    def _name(self, process: ProcessReport) -> str:
        return f"{self.pid(process.host, process.pid)} {process.name or ''}".strip()


def _rank(process: ProcessReport) -> str:
    return "" if process.rank is None else str(process.rank)


def _container(process: ProcessReport) -> str:
    return (process.container or "")[:_CONTAINER_ID_LENGTH]
