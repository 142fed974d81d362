"""The name by which the command line knows the spool behind the page's charts."""

from tracer.analysis.charts.spool import Spool

__all__ = ["Spool"]
