"""Typed options, each listed once.

A group of options is a frozen attrs class whose fields are made by `option` or `argument`. A
command is a function that takes one instance of each group that it wants:

    @attrs.frozen(kw_only=True)
    class DisplayOptions:
        HEADING: ClassVar[str] = "What to print"
        full: bool = option("--full", is_flag=True, help="Show every row.")

    @command("report")
    def report(display: DisplayOptions) -> int: ...

click does the parsing. `--help` shows each group under its heading, in the order of the
function's parameters, after the few options that the command names as the most used.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import click

_MAKE_PARAMETER = "make_parameter"  # the key in a field's metadata
_MOST_USED = "Most used"
_OTHERS = "Other options"


def option(*flags: str, **settings: Any) -> Any:
    """Declare a field that an option fills. The arguments are those of `click.Option`."""

    def make_parameter(name: str) -> click.Parameter:
        return click.Option([*flags, name], **settings)

    return attrs.field(default=_default(settings), metadata={_MAKE_PARAMETER: make_parameter})


def argument(**settings: Any) -> Any:
    """Declare a field that a positional argument fills, with the settings of `click.Argument`."""

    def make_parameter(name: str) -> click.Parameter:
        return click.Argument([name], **settings)

    return attrs.field(default=_default(settings), metadata={_MAKE_PARAMETER: make_parameter})


def _default(settings: dict[str, Any]) -> Any:
    """Return the value of a field that was not given, for a group that is built by hand."""
    if "default" in settings:
        return settings["default"]
    if settings.get("multiple") or settings.get("nargs") == -1:
        return ()
    if settings.get("is_flag"):
        return False
    return None


def command(
    name: str, *, most_used: Sequence[str] = (), launches: bool = False
) -> Callable[[Callable[..., int | None]], click.Command]:
    """Make a command of a function that returns its exit status, or None for 0.

    `most_used` are the flags that `--help` shows first. A command that `launches` another one
    leaves alone the options that follow that command's name.
    """

    def decorate(function: Callable[..., int | None]) -> click.Command:
        return _Command(name, function, most_used=most_used, launches=launches)

    return decorate


class _Command(click.Command):
    """A click command that hands its values to a function as typed groups."""

    def __init__(
        self,
        name: str,
        function: Callable[..., int | None],
        *,
        most_used: Sequence[str],
        launches: bool,
    ) -> None:
        self._function = function
        self._most_used = most_used
        self._groups = [each.annotation for each in inspect.signature(function).parameters.values()]
        self._headings: dict[str | None, str] = {}
        parameters = []
        for group in self._groups:
            for field in attrs.fields(group):
                if field.name in self._headings:
                    raise TypeError(f"two option groups of {name} have a field called {field.name}")
                self._headings[field.name] = getattr(group, "HEADING", "Options")
                parameters.append(field.metadata[_MAKE_PARAMETER](field.name))
        super().__init__(
            name,
            params=parameters,
            callback=self._call,
            help=function.__doc__,
            context_settings={"allow_interspersed_args": not launches},
        )

    def _call(self, **values: Any) -> int | None:
        groups = []
        for group in self._groups:
            groups.append(group(**{name: values[name] for name in attrs.fields_dict(group)}))
        return self._function(*groups)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in sorted(self.get_params(ctx), key=self._place):
            row = parameter.get_help_record(ctx)
            if row is not None and isinstance(parameter, click.Option):
                sections.setdefault(self._heading(parameter), []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=26)

    def _place(self, parameter: click.Parameter) -> int:
        """Sort the most used options first. The sort is stable, so the rest keep their order."""
        for place, flag in enumerate(self._most_used):
            if flag in parameter.opts:
                return place
        return len(self._most_used)

    def _heading(self, parameter: click.Parameter) -> str:
        if self._place(parameter) < len(self._most_used):
            return _MOST_USED
        if parameter.name in self._headings:
            return self._headings[parameter.name]
        # This is click's own --help.
        if "Options" in self._headings.values() or not self._headings:
            return "Options"
        return _OTHERS
