"""`kfd-tracer list`: name this machine's GPUs and counters."""

import json
from typing import ClassVar

import attrs
import click

from tracer.cli import declare
from tracer.doctor import inventory


@attrs.frozen(kw_only=True)
class ListOptions:
    HEADING: ClassVar[str] = "What to print"

    everything: bool = declare.option(
        "--all", is_flag=True, help="Name every counter and tracepoint."
    )
    as_json: bool = declare.option("--json", is_flag=True, help="Print one JSON object.")


@declare.command("list")
def command(options: ListOptions) -> None:
    """List this machine's GPUs and counters."""
    if options.as_json:
        click.echo(json.dumps(inventory.to_dict(), indent=2))
    else:
        click.echo(inventory.to_text(everything=options.everything))
