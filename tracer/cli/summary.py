"""The short report that ends `record`, and what `report` and `diff` share with it."""

import contextlib
import os
import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from tracer.cli.messages import say
from tracer.errors import InputError, TracerError
from tracer.text import format_size, printable
from tracer.views.style import Line, screen_size, write_lines

if TYPE_CHECKING:
    from tracer.analysis.report.assembly import Assembly
    from tracer.analysis.report.figures import Condition
    from tracer.analysis.report.results import Report
    from tracer.analysis.totals.state import Observer, State
    from tracer.cli.inputs import Inputs

CONDITION_HOLDS = 3  # the exit status


def _parse(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> list[Any]:
    if not texts:
        return []
    from tracer.analysis.report.figures import parse_condition

    try:
        return [parse_condition(text) for text in texts]
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


OPTIONS = [
    click.option(
        "--fail-if",
        "conditions",
        metavar="CONDITION",
        multiple=True,
        callback=_parse,
        help="Exit with 3 if this holds: 'stalled>100ms', 'stalled>5%', 'faults>1000', "
        "'migrated>2GiB', 'findings>0' and so on. May be repeated.",
    )
]


def summarise(path: str | None, *, quiet: bool, conditions: Sequence["Condition"]) -> int:
    """Print the short form on stderr, and return the exit status that the conditions give."""
    if quiet and not conditions:
        return 0
    try:
        if path is None or path == "-" or not os.path.isfile(path):
            if not conditions:
                return 0
            raise InputError("--fail-if reads the recording back: write it to a file, with -o")
        report = _read(path)
    except TracerError as error:
        if conditions:
            raise
        say(f"{path} is written, but has no summary: {error}")
        return 0
    if not quiet:
        from tracer.views.report import screen

        lines = screen.short(report, width=screen_size(sys.stderr)[0])
        name = shlex.quote(f"./{path}" if path.startswith("-") else path)
        size = format_size(os.path.getsize(path))
        lines.append(Line(printable(f"Wrote {size}. For more: kfd-tracer report {name}")))
        with contextlib.suppress(OSError):  # a closed terminal is no reason to fail
            write_lines(lines, sys.stderr)
    return judge(report, conditions)


def print_report(path: str) -> None:
    """The report, as `kfd-tracer report` prints it."""
    show_report(_read(path), full=False)


def use_one_thread() -> None:
    """Call before importing numpy, whose BLAS starts a thread on every core. We use no BLAS."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def analyse(
    inputs: "Inputs", observer: "Observer | None" = None
) -> tuple["Report", "State", "Assembly"]:
    from tracer.analysis.report.assembly import Assembly
    from tracer.analysis.totals.state import State

    state = State(observer)
    for batch in inputs:
        state.add(batch)
    assembly = Assembly(state)
    return assembly.report(complete=inputs.complete), state, assembly


def judge(report: "Report", conditions: Sequence["Condition"]) -> int:
    """Say which conditions hold, and which cannot be trusted not to."""
    from tracer.analysis.report.figures import FIGURES

    status = 0
    for condition in conditions:
        figure = FIGURES[condition.name]
        value, label = figure.read(report), f"--fail-if {shlex.quote(condition.text)}"
        if value is None:
            say(f"{label} was not checked: nothing measured {condition.name}")
        elif condition.holds(value):
            say(f"{label} holds: {condition.name} is {figure.format(value)}")
            status = CONDITION_HOLDS
        elif report.lower_bounds and condition.above and condition.name not in ("lost", "duration"):
            say(f"{label} does not hold, but {figure.format(value)} is only a lower bound")
    return status


def show_report(report: "Report", *, full: bool) -> None:
    from tracer.views.report import screen

    width, height = screen_size(sys.stdout)
    write_lines(
        screen.full(report, width=width)
        if full
        else screen.fitted(report, width=width, height=height),
        sys.stdout,
    )


def discard_stdout() -> None:
    """Its reader has gone, and the interpreter would complain when it flushes."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)


def _read(path: str) -> "Report":
    from tracer.cli.inputs import open_inputs

    use_one_thread()
    with open_inputs({}, [path]) as inputs:
        return analyse(inputs)[0]
