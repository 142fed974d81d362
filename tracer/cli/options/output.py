"""The recording that `record`, `tail` and `demo` write, and the placeholders in its name."""

import os
import re
from typing import ClassVar

import attrs
import click

from tracer import sinks
from tracer.cli import values
from tracer.cli.declare import option
from tracer.cli.plan import Plan
from tracer.errors import OutputError
from tracer.files import identity
from tracer.fleet import is_broker_url
from tracer.host.processes import rank_in
from tracer.recording.folder import host_name
from tracer.recording.paths import find_files


@attrs.frozen(kw_only=True)
class OutputOptions:
    HEADING: ClassVar[str] = "The recording"

    output: str | None = option(
        "-o",
        "--output",
        metavar="FILE",
        type=values.PATH,
        help="Write the recording here, compressed if the name ends in .zst. %h, %r and %p stand "
        "for the host, the rank and the tracer's pid.",
    )
    force: bool = option("--force", is_flag=True, help="Overwrite the file if it exists.")
    group: str | None = option(
        "--group",
        metavar="NAME",
        help="Let this group read the recording, or all that --dir keeps. Otherwise only its "
        "owner can.",
    )

    def configure(self, plan: Plan) -> None:
        plan.group = self.group

    def add_recording(self, plan: Plan, pattern: str) -> None:
        """Add a sink that writes to the file of this name, or to standard output for "-"."""
        path = expand_name(pattern)
        if path == "-":
            if plan.command or os.isatty(1):
                raise click.UsageError("-o - needs standard output to itself, and not a terminal")
        elif _is_played_back(path, plan.played_from):
            raise OutputError(f"{path} is also the input", remedy="choose another name")
        plan.sinks.insert(0, sinks.File(path, force=self.force, owner=plan.user, group=self.group))
        plan.recording = path


def _is_played_back(path: str, source: str | None) -> bool:
    existing = identity(path)
    if not existing or not source or is_broker_url(source):
        return False
    return existing in map(identity, find_files([source]))


def expand_name(pattern: str) -> str:
    """Replace %h with the host, %r with the rank (0 outside a job) and %p with our pid."""

    def expand(placeholder: re.Match[str]) -> str:
        meanings = {"h": host_name(), "r": rank_in(os.environ) or 0, "p": os.getpid(), "%": "%"}
        if placeholder[1] not in meanings:
            raise click.UsageError(
                f"{placeholder[0]} in {pattern} stands for nothing: use %h for the host, %r for "
                "the rank, %p for the pid, or %% for a percent sign"
            )
        return str(meanings[placeholder[1]])

    return re.sub(r"%([A-Za-z%])", expand, pattern)
