"""`kfd-tracer record`: write a recording, then summarise it."""

import os
from typing import ClassVar

import attrs
import click

from tracer.cli import declare, summary, tracing
from tracer.cli.options.always_on import AlwaysOnOptions
from tracer.cli.options.fleet import FleetOptions
from tracer.cli.options.guard import GuardOptions
from tracer.cli.options.output import OutputOptions
from tracer.cli.options.perf import PerfOptions
from tracer.cli.options.plugins import PluginOptions
from tracer.cli.options.runtime import RuntimeOptions
from tracer.cli.options.target import TargetOptions
from tracer.cli.plan import make_plan

DEFAULT_OUTPUT = "trace.msgpack"


@attrs.frozen(kw_only=True)
class SummaryOptions:
    HEADING: ClassVar[str] = "Other options"

    quiet: bool = declare.option("-q", "--quiet", is_flag=True, help="Print no summary.")


@declare.command(
    "record",
    launches=True,
    most_used=["--output", "--force", "--pid", "--duration", "--runtime", "--fail-if"],
)
def command(
    target: TargetOptions,
    output: OutputOptions,
    runtime: RuntimeOptions,
    perf: PerfOptions,
    always_on: AlwaysOnOptions,
    fleet: FleetOptions,
    guard: GuardOptions,
    plugins: PluginOptions,
    display: SummaryOptions,
) -> int:
    """Record what the GPU driver does to a job, and print a summary when it ends.

    The recording is trace.msgpack unless you name another. `kfd-tracer report` explains it.

    \b
      kfd-tracer record -- ./app
      sudo kfd-tracer record --pid 4242 --duration 1m
    """
    plan = make_plan(
        target, output, perf, runtime, always_on, fleet, plugins, counts_by_default=True
    )
    if output.output is not None:
        output.add_recording(plan, output.output)
    elif not plan.sinks:
        output.add_recording(plan, DEFAULT_OUTPUT)
    path = _readable_afterwards(plan.recording)
    if guard.conditions and path is None:
        raise click.UsageError("--fail-if reads the recording back, so it needs -o FILE")

    status = tracing.run(plan)
    if path is None or plan.failed or plan.trace is None:
        return status
    verdict = summary.summarise(path, quiet=display.quiet, conditions=guard.conditions)
    return status or verdict


def _readable_afterwards(path: str | None) -> str | None:
    """Return the recording's path, unless it is a pipe or a device that cannot be read back."""
    if path is None or path == "-":
        return None
    if os.path.exists(path) and not os.path.isfile(path):
        return None
    return path
