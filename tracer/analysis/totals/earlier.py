"""Stalls that began before the trace. They make no span, but a put-off restore proves one."""

import attrs
import numpy as np

from tracer.analysis.findings.stall_rules import LEAST_NS, SECOND, STUCK_ADVICE
from tracer.analysis.report.results import Finding, ProcessReport
from tracer.analysis.totals.tables import Ints, ints
from tracer.records.table import Table
from tracer.text import format_duration


@attrs.define
class Retrying:
    """A process whose first restore line was a retry, and when its queues ran again."""

    since_ns: int
    restored_ns: int | None = None


class EarlierStalls:
    def __init__(self) -> None:
        self.retrying: dict[int, Retrying] = {}
        self._restored: set[int] = set()

    def add(self, restores: Table, lives: Ints) -> None:
        times, put_off = ints(restores, "time_ns"), ints(restores, "rescheduled") != 0
        # Only each process's first line of either sort matters.
        rows = np.sort(np.unique(2 * lives + put_off, return_index=True)[1])
        firsts = zip(lives[rows].tolist(), times[rows].tolist(), put_off[rows], strict=True)
        for life, time_ns, is_retry in firsts:
            if life in self._restored:
                continue
            if is_retry:
                self.retrying.setdefault(life, Retrying(time_ns))
            else:
                self._restored.add(life)
                if life in self.retrying:
                    self.retrying[life].restored_ns = time_ns


def diagnose(retrying: Retrying, process: ProcessReport, who: str, last_ns: int) -> Finding | None:
    """`last_ns` is when the process exited or the trace ended."""
    restored_ns = retrying.restored_ns
    length = (last_ns if restored_ns is None else restored_ns) - retrying.since_ns
    if length < LEAST_NS:
        return None
    is_stuck = restored_ns is None and not process.exited and length >= SECOND
    ending = "and still was at the end, after" if is_stuck else "and stayed so for at least"
    return Finding(
        id="stuck-restore" if is_stuck else "unexplained-stalls",
        title=f"{who} was already stopped when tracing began, {ending} {format_duration(length)}",
        evidence="The driver put off a restore whose eviction was not seen. That stall's start "
        "and trigger are unknown, and it is not in the totals.",
        advice=STUCK_ADVICE if is_stuck else "Trace for longer, to see the next one begin.",
        processes=({"host": process.host, "pid": process.pid},),
        cost_ns=length,
    )
