"""-o: the recording that `record` and `tail` write."""

import os
from typing import Any

import click

from tracer.cli.options.always_on import expand_name
from tracer.cli.plan import Plan
from tracer.errors import OutputError

OPTIONS: list[Any] = [
    click.option(
        "-o",
        "--output",
        metavar="FILE",
        type=click.Path(allow_dash=True, readable=False),
        help="The recording to write; .zst compresses it. %h, %r and %p stand for the host, the "
        "rank and our pid.",
    ),
    click.option("--force", is_flag=True, help="Overwrite the file if it exists."),
]


def add_recording(plan: Plan, options: dict[str, Any], pattern: str) -> None:
    from tracer.recording.merge import identity
    from tracer.recording.reader import find_files
    from tracer.sinks.file import File

    path = expand_name(pattern)
    if path == "-":
        if plan.command or os.isatty(1):
            raise click.UsageError("-o - needs standard output to itself, and not a terminal")
    elif (source := options["source"]) and (existing := identity(path)):
        inputs = [] if "://" in source else find_files([source])
        if existing in map(identity, inputs):
            raise OutputError(f"{path} is also the input: choose another name")
    plan.sinks.insert(0, File(path, force=options["force"]))
    plan.recording = path
