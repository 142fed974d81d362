"""Which tables a report has, in the order of their importance."""

from tracer.analysis.report.results import Report
from tracer.views.report import activity_tables, stall_tables
from tracer.views.report.subjects import Subjects
from tracer.views.report.table import Section

# Each takes the subjects and the most rows that it may have.
_TABLES = (
    stall_tables.groups,
    stall_tables.processes,
    stall_tables.causes,
    stall_tables.marks,
    stall_tables.longest_stalls,
    activity_tables.ranges,
    activity_tables.kernels,
    activity_tables.migrations,
    activity_tables.fault_latency,
    activity_tables.copies,
    activity_tables.api_calls,
    stall_tables.driver_counters,
)


def sections(report: Report, limit: int, *, fold_healthy: bool = True) -> list[Section]:
    """Return the tables that have anything in them, each with about `limit` rows at most.

    With `fold_healthy`, the processes to which nothing happened share one line.
    """
    subjects = Subjects(report, fold_healthy=fold_healthy)
    made = (make(subjects, limit) for make in _TABLES)
    return [section for section in made if section.rows or section.footer]
