"""`kfd-tracer doctor`: say what can be seen on this machine."""

import json
import shutil
from typing import ClassVar

import attrs
import click

from tracer.cli import declare
from tracer.doctor import layout
from tracer.doctor.checks import examine
from tracer.version import VERSION

_WIDEST = 100


@attrs.frozen(kw_only=True)
class DoctorOptions:
    HEADING: ClassVar[str] = "What to print"

    as_json: bool = declare.option("--json", is_flag=True, help="Print one JSON object.")


@declare.command("doctor")
def command(options: DoctorOptions) -> None:
    """Say what can and cannot be seen here, and how to see more. It changes nothing."""
    examination = examine()
    if options.as_json:
        click.echo(json.dumps({"version": VERSION, **attrs.asdict(examination)}, indent=2))
    else:
        width = min(shutil.get_terminal_size().columns, _WIDEST)
        click.echo("\n".join(layout.lines(examination, width)))
