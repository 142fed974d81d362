"""The list of record kinds, and each one's fields as columns."""

import math
import types
import typing
from typing import Any, Literal

import attrs

from tracer.records import causes, host, kfd, marks, perf, runtime, stream
from tracer.records.base import Record

KINDS = (
    *kfd.KINDS,
    *stream.KINDS,
    *perf.KINDS,
    *host.KINDS,
    *runtime.KINDS,
    *causes.KINDS,
    *marks.KINDS,
)
BY_NAME = {kind.kind: kind for kind in KINDS}
# A kind's byte in `Batch.order`. It never leaves the process, so the list may change.
CODES = {kind: code for code, kind in enumerate(KINDS)}

MAX_DEPTH = 16  # of lists and maps in a free-form value

# For each numpy-style type: the `array` module's code, the width, and the value that means None.
DTYPES: dict[str, tuple[str, int, Any]] = {
    "u1": ("B", 1, 2**8 - 1),
    "i2": ("h", 2, -(2**15)),
    "i4": ("i", 4, -(2**31)),
    "u4": ("I", 4, 2**32 - 1),
    "i8": ("q", 8, -(2**63)),
    "u8": ("Q", 8, 2**64 - 1),
    "f8": ("d", 8, math.nan),
}

Form = Literal["number", "flag", "enum", "text", "object"]
_PLAIN: dict[Any, tuple[Form, str]] = {
    int: ("number", "i8"),
    float: ("number", "f8"),
    bool: ("flag", "u1"),
    str: ("text", "u4"),
}


class Field:
    """How one field is stored. For an object, the numeric attributes mean nothing."""

    __slots__ = ("code", "dtype", "form", "name", "names", "null", "optional", "type", "width")

    def __init__(self, name: str, annotation: Any) -> None:
        self.name = name
        self.optional = typing.get_origin(annotation) in (typing.Union, types.UnionType)
        if self.optional:
            annotation = typing.get_args(annotation)[0]
        detail = None
        if typing.get_origin(annotation) is typing.Annotated:
            annotation, detail = typing.get_args(annotation)
        self.type: Any = annotation
        self.names: tuple[str, ...] = ()
        self.form, self.dtype = _PLAIN.get(annotation, ("object", "u1"))
        if isinstance(detail, tuple):
            self.form, self.dtype, self.names = "enum", "i2", detail
        elif detail:
            self.dtype = detail
        self.code, self.width, self.null = DTYPES[self.dtype]


_FIELDS: dict[type[Record], dict[str, Field]] = {}


def fields(kind: type[Record]) -> dict[str, Field]:
    """A kind's fields by name, `time_ns` first."""
    if kind not in _FIELDS:
        if kind not in CODES:
            raise TypeError(f"{kind!r} is not one of the record types in tracer.records")
        found = {field.name: Field(field.name, field.type) for field in attrs.fields(kind)}
        _FIELDS[kind] = {"time_ns": found["time_ns"]} | found
    return _FIELDS[kind]


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether a recording can hold this free-form value."""
    if depth > MAX_DEPTH:
        return False
    if isinstance(value, dict):
        return all(isinstance(k, str) and is_plain(v, depth + 1) for k, v in value.items())
    if isinstance(value, list | tuple):
        return all(is_plain(item, depth + 1) for item in value)
    if isinstance(value, int):
        return -(2**63) <= value < 2**64
    return value is None or isinstance(value, str | float | bytes)


def holds(field: Field, value: Any) -> bool:
    """Whether a value is of an object field's type, which is a tuple or a dict."""
    first, second = typing.get_args(field.type)
    if typing.get_origin(field.type) is tuple:
        return isinstance(value, tuple | list) and all(type(item) is first for item in value)
    if not isinstance(value, dict) or not is_plain(value):
        return False
    return second is Any or all(type(item) is second for item in value.values())


def enum_name(names: tuple[str, ...], number: int) -> str:
    return names[number] if 0 <= number < len(names) else f"unknown_{number}"


def enum_number(names: tuple[str, ...], name: str) -> int:
    if name in names:
        return names.index(name)
    number = name.removeprefix("unknown_")
    if number == name or not number.removeprefix("-").isdecimal():
        raise ValueError(f"{name!r} is not one of {', '.join(names)} or unknown_N")
    return int(number)
