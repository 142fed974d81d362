"""Users' own kinds of record: describing one in a recording, and finding its class again.

A description is a tuple with an entry for each field: its name, its type, whether it may be None,
and an enumeration's names. It is compared whole, so a class whose fields have changed since the
recording was made does not get records that would not fit it.
"""

import contextlib
from typing import Annotated, Any

import attrs

from tracer.errors import InputError
from tracer.records import schema
from tracer.records.base import Generic, Record
from tracer.records.schema import DTYPES, OBJECT_TYPES, Field

MAX_GENERIC_KINDS = 128  # in one process, so that files cannot use up all of the codes

Description = tuple[tuple[str, str, bool, tuple[str, ...]], ...]

_TYPES: dict[str, Any] = {
    **{dtype: Annotated[int, dtype] for dtype in DTYPES},
    "f8": float,
    "flag": bool,
    "text": str,
    **OBJECT_TYPES,
}
_generic: dict[tuple[str, Description], type[Record]] = {}


def _type_name(field: Field) -> str:
    if field.form == "number":
        return field.dtype
    if field.form == "object":
        return next(name for name, type_ in OBJECT_TYPES.items() if type_ == field.type)
    return field.form


def describe(kind: type[Record]) -> Description:
    """Describe a kind's fields, for a reader who does not have its class."""
    return tuple(
        (field.name, _type_name(field), field.optional, field.names)
        for field in schema.fields(kind).values()
    )


def find(name: str, description: Description) -> type[Record]:
    """Return the imported class that was described, or else a subclass of `Generic` like it.

    The arguments may come from a file. Raises TypeError or ValueError if they make no sense.
    """
    for kind in schema.users_kinds(name):
        with contextlib.suppress(TypeError, NameError):  # that class is at fault, not the file
            if describe(kind) == description:
                return kind
    if (name, description) not in _generic:
        if len(_generic) >= MAX_GENERIC_KINDS:
            raise InputError(
                f"the inputs have more than {MAX_GENERIC_KINDS} kinds of record of their own",
                remedy="read fewer files at once",
            )
        _generic[name, description] = _make_generic(name, description)
    return _generic[name, description]


def _make_generic(name: str, description: Description) -> type[Record]:
    schema.check_kind_name(name)
    if len(description) > schema.MAX_FIELDS:
        raise ValueError("too many fields")
    annotations = {}
    for field_name, type_name, is_optional, names in description:
        schema.check_field_name(field_name)
        annotation = _annotation(type_name, names)
        annotations[field_name] = annotation | None if is_optional else annotation
    title = "".join(
        word.capitalize() for word in name.replace(".", "_").replace("-", "_").split("_")
    )
    body = {"kind": name, "__annotations__": annotations, "__module__": __name__}
    kind: type[Record] = attrs.frozen(kw_only=True)(type(title, (Generic,), body))
    if describe(kind) != description:
        raise ValueError("the description contradicts itself")
    return kind


def _annotation(type_name: str, names: tuple[str, ...]) -> Any:
    if type_name == "enum" and all(isinstance(name, str) for name in names):
        return Annotated[str, names]
    if type_name not in _TYPES:
        raise ValueError(f"unknown type {type_name!r}")
    return _TYPES[type_name]
