"""The name by which the command line knows the fold behind the page's charts."""

from tracer.analysis.charts.fold import ChartFold as Spool

__all__ = ["Spool"]
