"""The kinds of record, and how each field of a kind is held as a column.

`KINDS` and `BY_NAME` are our own kinds. Any other subclass of `Record` is checked and given a code
when it is first used, so `fields` and `CODES` serve it too.
"""

import keyword
import math
import re
import threading
import types
import typing
from typing import Any, Literal, NamedTuple

import attrs

from tracer.records import causes, host, kfd, marks, perf, runtime, stream
from tracer.records.base import Generic, Record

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

MAX_KINDS = 255  # in one process, since a code is one byte
MAX_FIELDS = 256
MAX_DEPTH = 16  # of lists and maps in a free-form value


class Dtype(NamedTuple):
    """A numpy-style type of number."""

    code: str  # the `array` module's
    width: int
    null: Any  # the value that stands for None


DTYPES = {
    "u1": Dtype("B", 1, 2**8 - 1),
    "i2": Dtype("h", 2, -(2**15)),
    "i4": Dtype("i", 4, -(2**31)),
    "u4": Dtype("I", 4, 2**32 - 1),
    "i8": Dtype("q", 8, -(2**63)),
    "u8": Dtype("Q", 8, 2**64 - 1),
    "f8": Dtype("d", 8, math.nan),
}
NO_TIME: int = DTYPES["i8"].null

Form = Literal["number", "flag", "enum", "text", "object"]
_SCALARS: dict[Any, tuple[Form, str]] = {
    int: ("number", "i8"),
    float: ("number", "f8"),
    bool: ("flag", "u1"),
    str: ("text", "u4"),
}
# The types that are kept as lists of values, by the names that a recording gives them.
OBJECT_TYPES: dict[str, Any] = {
    "tuple[int]": tuple[int, ...],
    "tuple[float]": tuple[float, ...],
    "tuple[bool]": tuple[bool, ...],
    "tuple[str]": tuple[str, ...],
    "dict[int]": dict[str, int],
    "dict[float]": dict[str, float],
    "dict[bool]": dict[str, bool],
    "dict[str]": dict[str, str],
    "dict": dict[str, Any],
}

# Names end up in paths, column titles and Python code, and may come from a file.
_KIND_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")
_FIELD_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
# The exports add columns with these names.
_RESERVED = frozenset({"kind", "host", "time", "unix_ns", "trace_id", "simulated", "self"})
_EXPORTED_TABLES = frozenset({"trace", "process_stall", "incident"})
# Filters and views read these in every kind that has them.
_INTEGERS = frozenset(
    {"time_ns", "duration_ns", "pid", "tid", "gpu_id", "src_gpu_id", "dst_gpu_id"}
)


def _is_literal(annotation: Any) -> bool:
    return typing.get_origin(annotation) is Literal and all(
        isinstance(name, str) for name in typing.get_args(annotation)
    )


def _without_none(annotation: Any) -> tuple[Any, bool]:
    """Split `X | None` into X, and whether None was allowed."""
    if typing.get_origin(annotation) not in (typing.Union, types.UnionType):
        return annotation, False
    others = [each for each in typing.get_args(annotation) if each is not type(None)]
    if len(others) != 1:
        return annotation, False
    return others[0], True


def _plain_type(annotation: Any) -> Any:
    """Return the type of an annotation's values, with texts in place of a `Literal`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is dict:
        return dict[str, Any]
    if _is_literal(annotation):
        return str
    if origin in (tuple, dict):
        return types.GenericAlias(origin, tuple(map(_plain_type, arguments)))
    return annotation


class Field:
    """How one field is stored. For an object, the numeric attributes mean nothing."""

    def __init__(self, name: str, annotation: Any) -> None:
        self.name = name
        annotation, self.optional = _without_none(annotation)
        detail = None
        if typing.get_origin(annotation) is typing.Annotated:
            annotation, detail, *_ = typing.get_args(annotation)
        if _is_literal(annotation):
            detail = typing.get_args(annotation)
        self.type: Any = _plain_type(annotation)
        if self.type not in _SCALARS and self.type not in OBJECT_TYPES.values():
            raise TypeError(
                f"a record's field cannot be {annotation}, as {name} is: use int, float, bool, "
                "str, a Literal of texts, tuple[X, ...] or dict[str, X]"
            )
        self.names: tuple[str, ...] = ()
        self.form, self.dtype = _SCALARS.get(self.type, ("object", "u1"))
        if self.type is str and isinstance(detail, tuple):
            self.form, self.dtype, self.names = "enum", "i2", detail
        elif self.type is int and isinstance(detail, str) and detail in DTYPES:
            self.dtype = detail
        self.code, self.width, self.null = DTYPES[self.dtype]
        self.container = typing.get_origin(self.type)  # tuple or dict, for an object
        self.item_types = _item_types(self.container, typing.get_args(self.type))


_FIELDS: dict[type[Record], dict[str, Field]] = {}


def fields(kind: type[Record]) -> dict[str, Field]:
    """Return a kind's fields by name, `time_ns` first. Raises TypeError if it cannot be stored."""
    if kind not in _FIELDS:
        if kind in KINDS:
            found = {field.name: Field(field.name, field.type) for field in attrs.fields(kind)}
        else:
            found = _fields_of_users(kind)
        _FIELDS[kind] = {"time_ns": found["time_ns"]} | found
    return _FIELDS[kind]


def _fields_of_users(kind: type[Record]) -> dict[str, Field]:
    if not isinstance(kind, type) or not issubclass(kind, Record) or kind in (Record, Generic):
        raise TypeError(
            f"{kind!r} is not one of the record types in tracer.records, or a subclass of Record"
        )
    if not kind.__module__.startswith("tracer.records.derived"):
        check_kind_name(kind.kind)
    hints = typing.get_type_hints(kind, include_extras=True)
    names = [field.name for field in attrs.fields(kind)]
    for name, hint in hints.items():
        if name not in names and name != "kind" and typing.get_origin(hint) is not typing.ClassVar:
            raise TypeError(f"{kind.__name__} needs the decorator @attrs.frozen(kw_only=True)")
    if len(names) > MAX_FIELDS:
        raise TypeError(f"{kind.__name__} has more than {MAX_FIELDS} fields")
    found = {}
    for name in names:
        check_field_name(name)
        found[name] = Field(name, hints.get(name))
        if name in _INTEGERS and found[name].type is not int:
            raise TypeError(f"{name} must be an int, as in our own records")
    if found["time_ns"].dtype != "i8":
        raise TypeError("time_ns must be a plain int")
    return found


def check_kind_name(name: object) -> None:
    """Raise TypeError unless somebody's own kind of record may have this name."""
    if not isinstance(name, str) or not _KIND_NAME.fullmatch(name):
        raise TypeError(f"{name!r} cannot be a record's kind: use a short word like 'queue_depth'")
    if name in BY_NAME or name in _EXPORTED_TABLES:
        raise TypeError(f"the kind {name!r} is taken: give your class another, as `kind = 'mine'`")


def check_field_name(name: str) -> None:
    """Raise TypeError unless a record's field may have this name."""
    if not _FIELD_NAME.fullmatch(name) or keyword.iskeyword(name) or name in _RESERVED:
        raise TypeError(f"a record's field cannot be called {name!r}: choose another name")


class _Codes(dict[type[Record], int]):
    """Each kind's byte in `Batch.order`. It never leaves the process, so it may change."""

    _lock = threading.Lock()

    def __missing__(self, kind: type[Record]) -> int:
        fields(kind)
        with self._lock:
            if len(self) >= MAX_KINDS:
                raise TypeError(f"one program cannot use more than {MAX_KINDS} kinds of record")
            return self.setdefault(kind, len(self))


CODES = _Codes({kind: code for code, kind in enumerate(KINDS)})


def users_kinds(name: str) -> list[type[Record]]:
    """List the imported classes of users that have this `kind`, the latest first."""
    found = []
    waiting = Record.__subclasses__()
    while waiting:
        kind = waiting.pop()
        if kind is Generic:
            continue
        waiting += kind.__subclasses__()
        if kind.kind == name and not kind.__module__.startswith("tracer.records."):
            found.append(kind)
    return found


def find_kind(name: str) -> type[Record] | None:
    """Return our kind of this name, or else an imported one of a user's, or else None."""
    return BY_NAME.get(name) or next(iter(users_kinds(name)), None)


def is_plain(value: Any, depth: int = 0) -> bool:
    """Say whether a recording can hold this free-form value."""
    if depth > MAX_DEPTH:
        return False
    if isinstance(value, dict):
        return all(isinstance(k, str) and is_plain(v, depth + 1) for k, v in value.items())
    if isinstance(value, list | tuple):
        return all(is_plain(item, depth + 1) for item in value)
    if isinstance(value, int):
        return -(2**63) <= value < 2**64
    return value is None or isinstance(value, str | float | bytes)


def _item_types(container: Any, arguments: tuple[Any, ...]) -> frozenset[type] | None:
    """Return the types that a tuple's items or a dict's values may have, or None for any."""
    if container is None:
        return None
    item = arguments[0] if container is tuple else arguments[1]
    if item is Any:
        return None
    return frozenset({float, int} if item is float else {item})


def holds(field: Field, value: Any) -> bool:
    """Say whether a value is of an object field's type, which is a tuple or a dict."""
    if field.container is tuple:
        if not isinstance(value, tuple | list):
            return False
        items = value
    elif isinstance(value, dict) and is_plain(value):
        items = list(value.values())
    else:
        return False
    return field.item_types is None or field.item_types.issuperset(map(type, items))


def enum_name(names: tuple[str, ...], number: int) -> str:
    """Return the name of an enumeration's number. A newer driver's may have none of ours."""
    return names[number] if 0 <= number < len(names) else f"unknown_{number}"


def enum_number(names: tuple[str, ...], name: str) -> int:
    """Return the number that `enum_name` gives this name."""
    if name in names:
        return names.index(name)
    number = name.removeprefix("unknown_")
    if number == name or not number.removeprefix("-").isdecimal():
        raise ValueError(f"{name!r} is not one of {', '.join(names)} or unknown_N")
    return int(number)
