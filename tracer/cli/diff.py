"""kfd-tracer diff"""

import json
import sys
from typing import Any

import click

from tracer.cli import inputs, summary
from tracer.cli.plan import with_options
from tracer.views.style import screen_size, write_lines


@click.command("diff")
@click.argument("before", type=inputs.FILE)
@click.argument("after", type=inputs.FILE)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as one JSON object.")
@with_options(summary, inputs.NARROWING)
def command(before: str, after: str, **options: Any) -> int:
    """Compare the main figures of two recordings: did the fix work?

    Each is a recording, a text log or a folder of them. The narrowing options apply to both, and
    --fail-if to AFTER.
    """
    if before == after == "-":
        raise click.UsageError("only one of BEFORE and AFTER can be standard input")
    summary.use_one_thread()
    from tracer.views.report import comparison

    reports = []
    for path in before, after:
        with inputs.open_inputs(options, [path]) as opened:
            reports.append(summary.analyse(opened)[0])
    old, new = reports
    try:
        if options["as_json"]:
            print(json.dumps(comparison.to_dict(old, new), indent=2), flush=True)
        else:
            width = screen_size(sys.stdout)[0]
            write_lines(comparison.lines(old, new, width=width), sys.stdout)
    except BrokenPipeError:
        summary.discard_stdout()
    return summary.judge(new, options["conditions"])
