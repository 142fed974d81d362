"""The types of option values that have units, or that are lists."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

from tracer.cli.declare import option
from tracer.text import parse_duration, parse_size

if TYPE_CHECKING:
    from tracer.records import Record

DEFAULT_PAGE_SIZE = 4096
_LARGEST_PID = 2**31 - 1

# People ask for a family of events by these names too.
_KIND_FAMILIES = {
    "faults": ["page_fault"],
    "migrations": ["migration"],
    "evictions": ["stall"],
    "resets": ["reset_start", "reset_end"],
}


class Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A value that `parse` reads from text. Its ValueError becomes the usage error."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):  # a default, which needs no parsing
            return value
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _parse_page_size(text: str) -> int:
    size = parse_size(text)
    if size.bit_count() != 1 or not 2**10 <= size <= 2**30:
        raise ValueError(f"{text!r} is not a page size: give a power of two, such as 4096 or 64K")
    return size


def _parse_pid(text: str) -> int:
    try:
        pid = int(text)
    except ValueError:
        pid = 0
    if not 1 <= pid <= _LARGEST_PID:
        raise ValueError(f"{text!r} is not a process id: give one number, as ps or pgrep shows it")
    return pid


PID = Parsed("pid", _parse_pid)
DURATION = Parsed("duration", parse_duration)  # nanoseconds
SIZE = Parsed("size", parse_size)  # bytes
# A path is not checked here, so that a bad one gets our message with its remedy and not click's.
PATH = click.Path(allow_dash=True, readable=False)


def page_size_option() -> Any:
    """Declare --page-size, which goes with every way of reading a text log."""
    return option(
        "--page-size",
        type=Parsed("size", _parse_page_size),
        default=DEFAULT_PAGE_SIZE,
        help="The page size of the machine that a log of driver lines comes from.  [default: 4096]",
    )


def split_commas(texts: Iterable[str]) -> list[str]:
    """Return the words of an option that may be repeated, and may each time be a comma list."""
    return [word.strip() for text in texts for word in text.split(",")]


def parse_kinds(texts: Iterable[str], flag: str) -> "list[type[Record]]":
    """Return the record types that the option `flag` names. "all" stands for every one."""
    import difflib

    from tracer.records.schema import BY_NAME

    kinds = []
    for word in split_commas(texts):
        name = word.lower().replace("-", "_")
        if name == "all":
            return list(BY_NAME.values())
        if name not in BY_NAME and name not in _KIND_FAMILIES:
            near = difflib.get_close_matches(name, BY_NAME, cutoff=0.5) or BY_NAME
            raise click.UsageError(f"{flag}: there is no kind {word!r}; try {', '.join(near)}")
        kinds += [BY_NAME[member] for member in _KIND_FAMILIES.get(name, [name])]
    return kinds


def complete_kind(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    """Offer a shell the kinds of record whose names begin with `start`."""
    from tracer.records.schema import BY_NAME

    return [name for name in BY_NAME if name.startswith(start)]


def given(**keywords: object) -> dict[str, Any]:
    """Drop the keywords whose option was not given, so that the library's defaults apply."""
    return {name: value for name, value in keywords.items() if value is not None}
