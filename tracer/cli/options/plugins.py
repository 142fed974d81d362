"""`--sink NAME`: sinks that other packages offer."""

from typing import ClassVar

import attrs
import click

from tracer.cli.declare import option
from tracer.cli.plan import Plan


def _complete(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    from tracer.sinks.plugins import installed

    return sorted(name for name in installed().names if name.startswith(start))


@attrs.frozen(kw_only=True)
class PluginOptions:
    HEADING: ClassVar[str] = "Other options"

    plugin_sinks: tuple[str, ...] = option(
        "--sink",
        metavar="NAME[=ARGUMENT]",
        multiple=True,
        shell_complete=_complete,
        help="Send the records to a sink from another package. May be repeated.",
    )

    def configure(self, plan: Plan) -> None:
        for text in self.plugin_sinks:
            from tracer.sinks.plugins import PluginSink

            name, equals, argument = text.partition("=")
            try:
                plan.sinks.append(PluginSink(name, argument if equals else None))
            except ValueError as error:
                raise click.UsageError(str(error)) from None
