"""Folds over paired batches: `Analysis` for a report, and `Live` for running totals.

`Live` imports no numpy, so it may run beside a recording. See docs/report.md.
"""

from typing import TYPE_CHECKING

from tracer import lazy

if TYPE_CHECKING:
    from tracer.analysis.live import Live, Snapshot
    from tracer.analysis.report.analyser import Analysis, analyse
    from tracer.analysis.report.results import Report
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            "Analysis": "tracer.analysis.report.analyser",
            "analyse": "tracer.analysis.report.analyser",
            "Report": "tracer.analysis.report.results",
            "Live": "tracer.analysis.live",
            "Snapshot": "tracer.analysis.live",
        },
    )

__all__ = ["Analysis", "Live", "Report", "Snapshot", "analyse"]
