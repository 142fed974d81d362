"""kfd-tracer report"""

import contextlib
import itertools
import json
from typing import TYPE_CHECKING, Any

import click

from tracer.cli import inputs, summary
from tracer.cli.messages import say
from tracer.cli.plan import with_options

if TYPE_CHECKING:
    from tracer.analysis.report.results import Report


@click.command("report")
@click.option("--full", is_flag=True, help="Show every row, not only what fits the screen.")
@click.option("--json", "as_json", is_flag=True, help="Print everything as one JSON object.")
@click.option(
    "--html",
    metavar="OUT",
    type=click.Path(readable=False),
    help="Also write a self-contained page, with a timeline and a picture of addresses by time.",
)
@click.option("--force", is_flag=True, help="Write the page over an existing file.")
@with_options(summary, inputs)
def command(**options: Any) -> int:
    """Say what stalled or slowed a job, and why.

    FILE is a recording, a text log of driver lines, a folder of them, or - for standard input.
    Several are merged.
    """
    html = options["html"]
    if html == "-" and options["as_json"]:
        raise click.UsageError("--json and --html - both need standard output: name a file")
    summary.use_one_thread()
    with inputs.open_inputs(options) as opened:
        if html is None:
            report = summary.analyse(opened)[0]
        else:
            report = _analyse_and_draw(opened, html, force=options["force"])
        try:
            if options["as_json"]:
                # In large pieces: with PYTHONUNBUFFERED, every write is a system call.
                tokens = json.JSONEncoder(indent=2).iterencode(report.to_dict())
                while piece := "".join(itertools.islice(tokens, 10_000)):
                    print(piece, end="")
                print(flush=True)
            elif html != "-":
                summary.show_report(report, full=options["full"])
        except BrokenPipeError:  # as in `| head`, which must not hide a condition that holds
            summary.discard_stdout()
        status = summary.judge(report, options["conditions"])
    return status


def _analyse_and_draw(opened: inputs.Inputs, path: str, *, force: bool) -> "Report":
    from tracer.recording.output import Output
    from tracer.views.report import page
    from tracer.views.report.spool import Spool

    opened.check_output(path, force=force)
    # Opened first, so that a wrong path does not cost the whole reading.
    with (
        contextlib.closing(Output(path, force=force)) as output,
        contextlib.closing(Spool()) as spool,
    ):
        report, state, assembly = summary.analyse(opened, spool)
        output.write(page.render(report, state, assembly, spool).encode())
    if path != "-":
        say(f"wrote {path}")
    return report
