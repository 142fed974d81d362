"""`kfd-tracer report`: explain recordings and logs."""

import contextlib
import itertools
import json
import sys
from typing import ClassVar, Literal

import attrs
import click

from tracer import analysis, files
from tracer.cli import declare, summary, values
from tracer.cli.declare import option
from tracer.cli.inputs import FileArguments, Inputs, NarrowingOptions, WindowOptions, open_files
from tracer.cli.messages import say
from tracer.cli.options.guard import GuardOptions
from tracer.views.style import Line, write_lines

# JSON is printed in large pieces, because with PYTHONUNBUFFERED every write is a system call.
_TOKENS_IN_A_WRITE = 10_000


@attrs.frozen(kw_only=True)
class DisplayOptions:
    HEADING: ClassVar[str] = "What to show"

    full: bool = option(
        "--full", is_flag=True, help="Show every row, not only what fits the screen."
    )
    by: Literal["job", "host", "cause", "day"] | None = option(
        "--by",
        type=click.Choice(["job", "host", "cause", "day"]),
        help="Add up the time lost and the incidents for each of these, worst first.",
    )
    share: bool = option(
        "--share",
        is_flag=True,
        help="Print Markdown for a public bug report, without host names, user names, home "
        "folders or the command's arguments.",
    )
    as_json: bool = option("--json", is_flag=True, help="Print everything as one JSON object.")
    html: str | None = option(
        "--html",
        metavar="OUT",
        type=values.PATH,
        help="Also write a page with a timeline that you can zoom. It is one file, and works "
        "offline.",
    )
    force: bool = option("--force", is_flag=True, help="Write the page over an existing file.")

    def check(self) -> None:
        wants_stdout = {"--share": self.share, "--json": self.as_json, "--html -": self.html == "-"}
        rivals = [name for name, wanted in wants_stdout.items() if wanted]
        if len(rivals) > 1:
            remedy = "name a file" if self.html == "-" else "give only one"
            raise click.UsageError(
                f"{rivals[0]} and {rivals[1]} both need standard output: {remedy}"
            )


@declare.command("report")
def command(
    arguments: FileArguments,
    display: DisplayOptions,
    window: WindowOptions,
    narrowing: NarrowingOptions,
    guard: GuardOptions,
) -> int:
    """Say what slowed, hung or crashed a job, and what to try.

    FILE is a recording, a kernel log, a job's stderr, a PyTorch profiler trace, a folder, or - for
    standard input. Several are merged.

    \b
      kfd-tracer report trace.msgpack
      journalctl -k -b -1 | kfd-tracer report -
      kfd-tracer report recordings/ --since -7d --by job
    """
    display.check()
    summary.use_one_thread()
    with open_files(arguments.files, window, narrowing, for_analysis=True) as inputs:
        if display.html is None:
            report = analysis.analyse(inputs, by=display.by)
        else:
            report = _analyse_and_draw(inputs, display.html, display)
        with summary.reader_may_leave():
            _print(report, display, inputs.files)
        status = summary.judge(report, guard.conditions)
    return status


def _analyse_and_draw(inputs: Inputs, path: str, display: DisplayOptions) -> "analysis.Report":
    from tracer.views.report import page

    inputs.check_output(path, force=display.force)
    # The page is opened first, so that a wrong path does not cost the whole reading.
    with contextlib.closing(files.Output(path, force=display.force)) as output:
        report = analysis.analyse(inputs, by=display.by, charts=True)
        output.write(page.render(report).encode())
    if path != "-":
        say(f"wrote {path}")
    return report


def _print(report: "analysis.Report", display: DisplayOptions, paths: list[str]) -> None:
    if display.as_json:
        tokens = json.JSONEncoder(indent=2).iterencode(report.to_dict())
        while piece := "".join(itertools.islice(tokens, _TOKENS_IN_A_WRITE)):
            print(piece, end="")
        print(flush=True)
    elif display.share:
        from tracer.views.report import share

        write_lines(map(Line, share.render(report, paths).splitlines()), sys.stdout)
    elif display.html != "-":
        summary.print_report(report, full=display.full)
