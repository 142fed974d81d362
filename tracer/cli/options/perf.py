"""The counters and samples that perf_event adds beside the driver's events."""

from typing import ClassVar

import attrs
import click

from tracer import sources
from tracer.cli import values
from tracer.cli.declare import option
from tracer.cli.plan import Plan
from tracer.text import SECOND_NS

_INTERVAL_NS = SECOND_NS
# A trace of every process may run for months, and each reading costs a write.
_IDLE_INTERVAL_NS = 10 * SECOND_NS


@attrs.frozen(kw_only=True)
class PerfOptions:
    HEADING: ClassVar[str] = "CPU counters and samples"

    counters: tuple[str, ...] = option(
        "-e",
        "--counter",
        metavar="COUNTER",
        multiple=True,
        help="Count an event, named as in perf: page-faults, cycles:u, amd_iommu/mem_trans_total/. "
        "Without this, record counts task-clock, page-faults and context-switches.",
    )
    counter_interval_ns: int | None = option(
        "--counter-interval",
        type=values.DURATION,
        help="How often to read the counters.  [default: 1s; 10s for --all without -e]",
    )
    no_counters: bool = option(
        "--no-counters", is_flag=True, help="Leave out the default counters."
    )
    samples: tuple[str, ...] = option(
        "--sample",
        metavar="EVENT[/PERIOD]",
        multiple=True,
        help="Record where and when an event happens: page-faults/1, cpu-clock/99Hz, "
        "amdgpu:amdgpu_bo_move.",
    )
    callchain: bool = option("--callchain", is_flag=True, help="Add the call chain to each sample.")

    def configure(self, plan: Plan) -> None:
        if self.callchain and not self.samples:
            raise click.UsageError("--callchain needs --sample, as in --sample page-faults/1")
        if self.counters and self.no_counters:
            raise click.UsageError("give only one of -e and --no-counters")
        if plan.target == "from":
            if self.counters or self.samples:
                raise click.UsageError(
                    "-e and --sample watch this machine, so --from cannot have them"
                )
            return
        try:
            if self.counters or (plan.counts_by_default and not self.no_counters):
                interval = self._interval_ns(plan) / SECOND_NS
                plan.sources.append(sources.Counters(self.counters or None, interval=interval))
            if self.samples:
                plan.sources.append(sources.Samples(self.samples, callchain=self.callchain))
        except ValueError as error:
            raise click.UsageError(str(error)) from error

    def _interval_ns(self, plan: Plan) -> int:
        if self.counter_interval_ns is not None:
            return self.counter_interval_ns
        if plan.target == "all" and not self.counters:
            return _IDLE_INTERVAL_NS
        return _INTERVAL_NS
