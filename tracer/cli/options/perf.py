"""-e and --sample: perf's counters and samples beside the driver's events."""

from typing import Any

import click

from tracer.cli.plan import Plan
from tracer.cli.values import DURATION

OPTIONS: list[Any] = [
    click.option(
        "-e",
        "--counter",
        "counters",
        metavar="COUNTER",
        multiple=True,
        help="Count an event, named as in perf: page-faults, cycles:u, amd_iommu/mem_trans_total/. "
        "Without this, record counts task-clock, page-faults and context-switches.",
    ),
    click.option(
        "--counter-interval",
        type=DURATION,
        help="How often to read the counters.  [default: 1s; 10s for --all without -e]",
    ),
    click.option("--no-counters", is_flag=True, help="Leave out the default counters."),
    click.option(
        "--sample",
        "samples",
        metavar="EVENT[/PERIOD]",
        multiple=True,
        help="Record where and when an event happens: page-faults/1, cpu-clock/99Hz, "
        "amdgpu:amdgpu_bo_move.",
    ),
    click.option("--callchain", is_flag=True, help="Add the call chain to each sample."),
]


def configure(plan: Plan, options: dict[str, Any]) -> None:
    counters, samples = options.get("counters"), options.get("samples")
    if options.get("callchain") and not samples:
        raise click.UsageError("--callchain needs --sample, as in --sample page-faults/1")
    if counters and options.get("no_counters"):
        raise click.UsageError("give only one of -e and --no-counters")
    if plan.target == "from":
        if counters or samples:
            raise click.UsageError("-e and --sample watch this machine, so --from cannot have them")
        return
    from tracer import sources

    context = click.get_current_context(silent=True)
    by_default = context and context.info_name == "record" and not options.get("no_counters")
    try:
        if counters or by_default:
            if (interval_ns := options.get("counter_interval")) is None:
                # Such a trace may run for months, and each reading costs a write.
                interval_ns = 10**10 if plan.target == "all" and not counters else 10**9
            plan.sources.append(sources.Counters(counters or None, interval=interval_ns / 1e9))
        if samples:
            plan.sources.append(sources.Samples(samples, callchain=bool(options.get("callchain"))))
    except ValueError as error:
        raise click.UsageError(str(error)) from error
