"""Option values with units."""

from collections.abc import Callable
from typing import Any

import click

from tracer.text import parse_duration, parse_size


class _Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    def __init__(self, name: str, parse: Callable[[str], int]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return value if isinstance(value, int) else self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _parse_page_size(text: str) -> int:
    size = parse_size(text)
    if size.bit_count() != 1 or not 1024 <= size <= 1 << 30:
        raise ValueError(f"{text!r} is not a page size: give a power of two, such as 4096 or 64K")
    return size


DURATION = _Parsed("duration", parse_duration)  # nanoseconds
SIZE = _Parsed("size", parse_size)  # bytes
PAGE_SIZE_OPTION = click.option(
    "--page-size",
    type=_Parsed("size", _parse_page_size),
    default=4096,
    help="The page size of the machine that a text log comes from.  [default: 4096]",
)
