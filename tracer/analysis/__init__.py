"""Totals and findings from paired batches. docs/report.md has what each figure means.

`analyse` and `Analysis` make a `Report`, and `check` holds one to conditions such as
"stalled>100ms". `Live` keeps running totals, and imports no numpy, so it may run beside a
recording.
"""

from typing import TYPE_CHECKING

from tracer import lazy

if TYPE_CHECKING:
    from tracer.analysis.live import Live
    from tracer.analysis.report.analyser import Analysis, analyse
    from tracer.analysis.report.conditions import Check, check
    from tracer.analysis.report.results import Report
    from tracer.analysis.snapshots import Snapshot
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            "Analysis": "tracer.analysis.report.analyser",
            "analyse": "tracer.analysis.report.analyser",
            "Check": "tracer.analysis.report.conditions",
            "check": "tracer.analysis.report.conditions",
            "Report": "tracer.analysis.report.results",
            "Live": "tracer.analysis.live",
            "Snapshot": "tracer.analysis.snapshots",
        },
    )

__all__ = ["Analysis", "Check", "Live", "Report", "Snapshot", "analyse", "check"]
