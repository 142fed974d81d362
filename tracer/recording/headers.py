"""A `Header` as the fields of a `header` body, and back."""

import typing
from collections.abc import Mapping
from typing import Any

import attrs

from tracer.recording.tables import Malformed, expect, free_form
from tracer.records.header import Gpu, Header

FORMAT = (1, 0)  # a reader refuses only a greater first number
_NESTED = ("command", "gpus", "settings")


def pack(header: Header) -> dict[str, Any]:
    plain = attrs.asdict(header, recurse=False)
    return {"version": FORMAT, **plain, "gpus": [attrs.asdict(gpu) for gpu in header.gpus]}


def _scalars(cls: Any, body: Mapping[str, Any]) -> dict[str, Any]:
    return {
        field.name: expect(body[field.name], *(typing.get_args(field.type) or [field.type]))
        for field in attrs.fields(cls)
        if field.name in body and field.name not in _NESTED
    }


def _gpu(body: Any) -> Gpu:
    expect(expect(body, dict).get("gpu_id"), int)
    return Gpu(**_scalars(Gpu, body))


def unpack(body: Mapping[str, Any]) -> Header:
    command = expect(body.get("command"), tuple, None)
    header = Header(
        **_scalars(Header, body),
        command=command and tuple(expect(word, str) for word in command),
        gpus=tuple(map(_gpu, expect(body.get("gpus", ()), tuple))),
        settings=free_form(expect(body.get("settings", {}), dict)),
    )
    if not all(0 <= (ns or 0) < 2**63 for ns in (header.start_ns, header.start_unix_ns)):
        raise Malformed
    return header
