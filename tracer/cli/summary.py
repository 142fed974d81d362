"""How commands analyse their inputs, print a report, and turn `--fail-if` into an exit status.

The analysis needs numpy, which `record` must not import while it records. So this module imports
the analysis only inside the functions that run afterwards.
"""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tracer import analysis, files
from tracer.cli.messages import say
from tracer.errors import TracerError
from tracer.text import format_size, printable
from tracer.views.style import Line, screen_size, write_lines

if TYPE_CHECKING:
    from tracer.analysis.report.figures import Condition


def use_one_thread() -> None:
    """Call this before importing numpy, whose BLAS starts a thread on every core for nothing."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def summarise(path: str, *, quiet: bool, conditions: Sequence["Condition"]) -> int:
    """Print the short report that ends `record`, and return the status of its conditions."""
    if quiet and not conditions:
        return 0
    try:
        report = read_report(path)
    except TracerError as error:
        if conditions:
            raise
        say(f"{path} is written, but has no summary: {error}")
        return 0
    if not quiet:
        # A closed terminal is no reason to fail.
        with contextlib.suppress(OSError):
            _print_short(report, path)
    return judge(report, conditions)


def _print_short(report: "analysis.Report", path: str) -> None:
    from tracer.views.report import screen

    width, _ = screen_size(sys.stderr)
    size = format_size(os.path.getsize(path))
    if path.startswith("-"):  # It would be taken for an option.
        path = f"./{path}"
    closing = printable(f"Wrote {size}. For more: kfd-tracer report {shlex.quote(path)}")
    write_lines([*screen.short(report, width=width), Line(closing)], sys.stderr)


def read_report(path: str) -> "analysis.Report":
    """Return the report on the whole of one recording."""
    use_one_thread()
    from tracer.cli.inputs import open_files

    with open_files([path]) as inputs:
        return analysis.analyse(inputs)


def print_report(report: "analysis.Report", *, full: bool = False) -> None:
    """Print a report on standard output: all of it, or as much as fits the screen."""
    from tracer.views.report import screen

    width, height = screen_size(sys.stdout)
    if full:
        write_lines(screen.full(report, width=width), sys.stdout)
    else:
        write_lines(screen.fitted(report, width=width, height=height), sys.stdout)


def judge(report: "analysis.Report", conditions: Sequence["Condition"]) -> int:
    """Say which conditions failed or could not be checked, and return the exit status."""
    from tracer.analysis.report.conditions import exit_status

    checks = analysis.check(report, *conditions)
    for check in checks:
        if check.outcome != "passed" or check.caveat:
            say(check.message)
    return exit_status(checks)


@contextlib.contextmanager
def reader_may_leave() -> Iterator[None]:
    """Carry on if standard output's reader leaves, so that `| head` hides no failed condition."""
    try:
        yield
    except BrokenPipeError:
        files.discard_stdout()
