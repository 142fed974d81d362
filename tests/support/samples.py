"""A constructed record of every kind: with every field set, and without the optional ones."""

import typing

from tracer.records.schema import KINDS, fields


def _value(field, seed):
    if field.form == "enum":
        return field.names[seed % len(field.names)]
    if field.form == "text":
        return f"{field.name} \u00b5{seed}"
    if field.form == "flag":
        return True
    if field.form == "number":
        return seed + 0.5 if field.dtype == "f8" else seed + (2**63 if field.dtype == "u8" else 0)
    first, second = typing.get_args(field.type)
    if typing.get_origin(field.type) is tuple:
        return first(seed), first(2)
    return {"key": str(seed) if second is str else seed}


def every_kind(kinds=KINDS):
    for number, kind in enumerate(kinds):
        values = {
            name: _value(f, 100 * number + n) for n, (name, f) in enumerate(fields(kind).items())
        }
        yield kind(**values)
        yield kind(**values | {name: None for name, f in fields(kind).items() if f.optional})
