"""A `Header` as the fields of a `header` body, and back."""

import typing
from collections.abc import Mapping
from typing import Any

import attrs

from tracer.errors import InputError
from tracer.recording.tables import Malformed, expect, free_form
from tracer.records.header import Gpu, Header

FORMAT = (1, 1)  # a reader refuses only a greater first number
_NESTED = ("command", "gpus", "settings")
_MAX_NS = 2**63 - 1


def pack(header: Header) -> dict[str, Any]:
    plain = attrs.asdict(header, recurse=False)
    return {"version": FORMAT, **plain, "gpus": [attrs.asdict(gpu) for gpu in header.gpus]}


def check_version(body: Mapping[str, Any], name: str) -> None:
    """Raise InputError if the file called `name` is in a format that we cannot read."""
    version = expect(body.get("version"), tuple)
    major = expect(version[0] if version else None, int)
    if major > FORMAT[0]:
        raise InputError(
            f"{name} is in format {major}, and this kfd-tracer reads up to {FORMAT[0]}",
            remedy="upgrade kfd-tracer",
        )


def _scalars(cls: Any, body: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for field in attrs.fields(cls):
        if field.name in body and field.name not in _NESTED:
            types = typing.get_args(field.type) or [field.type]
            values[field.name] = expect(body[field.name], *types)
    return values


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
    if not all(0 <= (ns or 0) <= _MAX_NS for ns in (header.start_ns, header.start_unix_ns)):
        raise Malformed
    return header


def starting_at(header: Header, since_ns: int, *, joined_late: bool = True) -> Header:
    """Return the header of that part of a trace which begins at `since_ns`.

    `joined_late` says that we do not hold what came before, and did not just choose to leave it.
    """
    settings = {**header.settings, "narrowed": True, "joined_late": True}
    if not joined_late:
        del settings["joined_late"]
    start_ns = max(since_ns, header.start_ns or 0)
    unix_ns = header.unix_ns(start_ns)
    return attrs.evolve(
        header,
        start_ns=start_ns,
        start_unix_ns=None if unix_ns is None else min(unix_ns, _MAX_NS),
        settings=settings,
    )
