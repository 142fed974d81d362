"""`kfd-tracer diff`: compare two runs."""

import json
import sys
from typing import ClassVar

import attrs
import click

from tracer import analysis
from tracer.cli import declare, summary, values
from tracer.cli.inputs import NarrowingOptions, WindowOptions, open_files
from tracer.cli.options.guard import GuardOptions
from tracer.errors import InputError
from tracer.views.style import screen_size, write_lines


@attrs.frozen(kw_only=True)
class DiffOptions:
    HEADING: ClassVar[str] = "What to show"

    before: str = declare.argument(type=values.PATH)
    after: str = declare.argument(type=values.PATH)
    as_json: bool = declare.option(
        "--json", is_flag=True, help="Print the figures as one JSON object."
    )


@declare.command("diff")
def command(
    diff: DiffOptions, window: WindowOptions, narrowing: NarrowingOptions, guard: GuardOptions
) -> int:
    """Compare the findings and main figures of two runs: did the fix work?

    Each is a recording, a log or a folder of them. The options that choose a part of the input
    apply to both, and --fail-if to AFTER.
    """
    summary.use_one_thread()
    from tracer.views.report import comparison

    if diff.before == diff.after == "-":
        raise click.UsageError("only one of BEFORE and AFTER can be standard input")
    reports = []
    for path in diff.before, diff.after:
        try:
            with open_files([path], window, narrowing, for_analysis=True) as inputs:
                reports.append(analysis.analyse(inputs))
        except InputError as error:
            if path in error.cause:
                raise
            raise InputError(f"in {path}, {error.cause}", remedy=error.remedy) from None
    before, after = reports
    with summary.reader_may_leave():
        if diff.as_json:
            print(json.dumps(comparison.to_dict(before, after), indent=2), flush=True)
        else:
            width, _ = screen_size(sys.stdout)
            write_lines(comparison.lines(before, after, width=width), sys.stdout)
    return summary.judge(after, guard.conditions)
