"""Tracepoints: finding them in tracefs, and decoding their fields by their format files."""

import fnmatch
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from tracer.errors import UnavailableError
from tracer.perf import pmus
from tracer.perf.events import TRACEPOINT, Event, unknown
from tracer.perf.refusals import Reason, RefusedError
from tracer.text import decode

_FIELD = re.compile(
    r"field:([^;\n]{1,200});\s*offset:(\d{1,5});\s*size:(\d{1,5});(?:\s*signed:([01]);)?", re.ASCII
)
_DECLARATION = re.compile(r"(.*?)(\w+)(?:\[([^\]]*)\])?", re.ASCII)
# The format gives no element size for an array whose length is not a plain number.
_WIDTHS = {
    r"\*|long|[us]64|int64_t|size_t|addr_t": 8,
    r"short|[us]16|int16_t": 2,
    r"\bint\b|[us]32|int32_t|pid_t": 4,
}


def events_folder() -> Path:
    """Return tracefs's folder of events, or raise UnavailableError."""
    denied = None
    for mount in "kernel/tracing", "kernel/debug/tracing":
        folder = pmus.SYSFS / mount / "events"
        try:
            os.listdir(folder)
        except PermissionError:
            denied = denied or folder
        except (FileNotFoundError, NotADirectoryError):
            continue
        else:
            return folder
    if denied:
        reason = Reason(f"{denied} is closed to this user", "run as root")
    else:
        remedy = "as root, run mount -t tracefs nodev /sys/kernel/tracing"
        reason = Reason("tracefs is not mounted", remedy)
    raise RefusedError("cannot look up tracepoints", reason)


def names(subsystems: str = "*") -> list[str]:
    """Return each tracepoint of the subsystems that match, as "subsystem:name"."""
    folder = events_folder()
    return [
        f"{subsystem}:{name}"
        for subsystem in fnmatch.filter(pmus.list_folder(folder), subsystems)
        for name in pmus.list_folder(folder / subsystem)
        if os.path.exists(folder / subsystem / name / "id")
    ]


def _read(tracepoint: str, file: str) -> str:
    path = events_folder().joinpath(*tracepoint.split(":"), file)
    if not os.access(path, os.R_OK):
        raise RefusedError(
            f"cannot use {tracepoint}", Reason(f"{path} is closed to us", "run as root")
        )
    return pmus.read_text(path) or ""


def event(name: str) -> Event:
    """Return the tracepoint "subsystem:name". Raises UnavailableError if it cannot be had."""
    number = _read(name, "id")
    if not number.isdecimal():
        raise UnavailableError(f"{name} has no id", remedy="choose another tracepoint")
    return Event(name, TRACEPOINT, int(number), pmu="tracepoint", tracepoint=name)


def find(pattern: str) -> list[Event]:
    """Return the tracepoints that "subsystem:name" stands for. Both parts may have wildcards."""
    subsystem = pattern.partition(":")[0]
    near = names(subsystem)
    found = fnmatch.filter(near, pattern)
    if found:
        return list(map(event, found))
    if subsystem == "amdgpu" and not near:
        raise unknown("tracepoint", pattern, (), "the amdgpu driver is not loaded")
    raise unknown("tracepoint", pattern, near or names())


class _Field(NamedTuple):
    name: str
    offset: int
    size: int
    signed: bool
    is_text: bool
    # The size of an array's elements, or None for a single number.
    width: int | None
    # "__data_loc" or "__rel_loc": the field holds only the place and length of its data.
    pointer: str | None


def _parse_field(declaration: str, offset: int, size: int, signed: bool) -> _Field | None:
    found = _DECLARATION.fullmatch(declaration.strip())
    if not found:
        return None
    type_name, name, length = found.groups()
    pointer = next((kind for kind in ("__data_loc", "__rel_loc") if kind in type_name), None)
    is_array = pointer is not None or length is not None
    is_text = is_array and bool(re.search(r"(?<!signed )\bchar\b(?! *\*)", type_name))
    width = None
    if length and length.isdecimal() and 0 < int(length) <= size:
        width = size // int(length)
    elif is_array:
        width = next((n for pattern, n in _WIDTHS.items() if re.search(pattern, type_name)), 1)
    if (width or size) not in (1, 2, 4, 8):  # a structure: give its bytes
        width, signed = 1, False
    return _Field(name, offset, size, signed, is_text, width, pointer)


class Format:
    """A tracepoint's own fields, from the text of its format file."""

    def __init__(self, text: str) -> None:
        found = (
            _parse_field(declaration, int(offset), int(size), signed == "1")
            for declaration, offset, size, signed in _FIELD.findall(text)
        )
        self._fields = [f for f in found if f and not f.name.startswith("common_")]

    @classmethod
    def of(cls, tracepoint: str) -> "Format":
        return cls(_read(tracepoint, "format"))

    def decode(self, raw: bytes) -> dict[str, Any]:
        """Return each field as a number, text or tuple, or None if `raw` is too short for it."""
        return {field.name: _value(field, raw) for field in self._fields}


def _value(field: _Field, raw: bytes) -> int | str | tuple[int, ...] | None:
    start, end = field.offset, field.offset + field.size
    if field.pointer and end <= len(raw):
        # The high half of the field is the data's length, and the low half its place.
        length, place = divmod(int.from_bytes(raw[start:end], sys.byteorder), 1 << 16)
        start = place + (end if field.pointer == "__rel_loc" else 0)
        end = start + length
    if end > len(raw):
        return None
    data = raw[start:end] if field.size else raw[start:]
    if field.is_text:
        return decode(data.partition(b"\0")[0])
    width = field.width
    if not width:
        return int.from_bytes(data, sys.byteorder, signed=field.signed)
    return tuple(
        int.from_bytes(data[at : at + width], sys.byteorder, signed=field.signed)
        for at in range(0, len(data) - width + 1, width)
    )
