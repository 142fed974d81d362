"""A report as one HTML page, which fetches nothing and can be read without its one script."""

from tracer.analysis.charts.fold import ChartFold
from tracer.analysis.report.assembly import Assembly
from tracer.analysis.report.results import Report
from tracer.analysis.totals.state import State
from tracer.views.report.page import document


def render(report: Report, state: State, assembly: Assembly, charts: ChartFold) -> str:
    """Return the page of a report."""
    return document.render(report, charts.finish(report, state, assembly))
