"""A report as one HTML page, which fetches nothing and can be read without its one script."""

from tracer.views.report.page.document import embedded, render

__all__ = ["embedded", "render"]
