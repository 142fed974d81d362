"""The list of folds and the list of rules. A new one costs a file of its own, and a line here."""

from tracer.analysis.findings import (
    earlier_stall,
    incident_rules,
    job_death,
    paging_rules,
    slow_marks,
    stall_rules,
)
from tracer.analysis.findings.facts import Rule, each_process
from tracer.analysis.totals import incident_fold
from tracer.analysis.totals.allocations import Allocations
from tracer.analysis.totals.causes import StallCauses
from tracer.analysis.totals.counters import PerfCounters
from tracer.analysis.totals.days import Days
from tracer.analysis.totals.driver_counters import DriverCounters
from tracer.analysis.totals.fold import Fold
from tracer.analysis.totals.host_context import HostContext
from tracer.analysis.totals.long_stalls import LongStalls
from tracer.analysis.totals.losses import Losses
from tracer.analysis.totals.marks import Marks
from tracer.analysis.totals.paging import Paging
from tracer.analysis.totals.stall_clues import StallClues
from tracer.analysis.totals.stalls import Stalls
from tracer.analysis.totals.work import Work

# A fold may use those above it.
FOLDS: tuple[type[Fold], ...] = (
    Losses,
    HostContext,
    Stalls,
    Days,
    StallCauses,
    StallClues,
    Paging,
    DriverCounters,
    PerfCounters,
    Allocations,
    Work,
    LongStalls,
    Marks,
    incident_fold.HostIncidents,
)

# `verdict.ranked` puts the findings in order, and keeps this one among equals.
RULES: tuple[Rule, ...] = (
    job_death.find,
    each_process(earlier_stall.diagnose),
    each_process(stall_rules.diagnose),
    incident_rules.find,
    each_process(paging_rules.diagnose),
    slow_marks.find,
)
