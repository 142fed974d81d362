"""kfd-tracer record"""

import os
from typing import Any

import click

from tracer.cli import summary
from tracer.cli.options import always_on, fleet, output, perf, plugins, runtime, target
from tracer.cli.plan import with_options

DEFAULT_OUTPUT = "trace.msgpack"
_GROUPS = perf, runtime, always_on, fleet, plugins


@click.command("record", context_settings=target.CONTEXT)
@with_options(output, target, *_GROUPS, summary)
@click.option("-q", "--quiet", is_flag=True, help="Print no summary.")
def command(**options: Any) -> int:
    """Write a recording (by default trace.msgpack), then summarise it on stderr.

    \b
      kfd-tracer record -- ./app
      sudo kfd-tracer record --pid 4242 --duration 1m
    """
    from tracer.cli import tracing

    plan = tracing.make_plan(options, *_GROUPS)
    if options["output"] is not None or not plan.sinks:
        name = DEFAULT_OUTPUT if options["output"] is None else options["output"]
        output.add_recording(plan, options, name)
    path, conditions = plan.recording, options["conditions"]
    is_stream = path is None or path == "-" or (os.path.exists(path) and not os.path.isfile(path))
    if conditions and is_stream:
        raise click.UsageError("--fail-if reads the recording back, so it needs -o FILE")
    status = tracing.run(plan)
    if is_stream or plan.failed or plan.trace is None:
        return status
    verdict = summary.summarise(path, quiet=options["quiet"], conditions=conditions)
    return status or verdict
