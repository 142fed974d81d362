"""A report as one HTML page, which fetches nothing and can be read without its one script."""

from typing import Any

from tracer.analysis.report.results import Report
from tracer.views.report.page import document
from tracer.views.report.page.document import embedded

__all__ = ["embedded", "render"]


def render(report: Report, state: Any = None, assembly: Any = None, spool: Any = None) -> str:
    """Return the page of a report."""
    if spool is None:
        return document.render(report, getattr(report, "charts", None))
    from tracer.analysis.charts.fold import Bands, _Builder  # type: ignore[attr-defined]

    return document.render(report, _Builder(assembly.facts, spool, Bands()).charts())
