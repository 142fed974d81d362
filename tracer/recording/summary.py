"""The index of a packed file: a `summary` frame at its start, which can be read in its place.

For each trace in the file, the summary has the range of its times and a *digest*: those few of its
records that matter to a reader who wants some other time (see digest.py). So a question about one
minute reads that minute's file, and only the summaries of the rest.

A summary is used only if it is sound and fits the bytes that follow it. Otherwise the file is read
in full, which gives the same answer.
"""

import os
import zlib
from typing import Any, NamedTuple

from tracer.errors import InputError
from tracer.recording import bodies, compression, frames, headers, tables
from tracer.recording.tables import Malformed, expect
from tracer.records.batch import Batch
from tracer.records.header import End, Header

_FIRST_READ_BYTES = 16 << 10
_CHECKED_BYTES = 1024  # after the summary, where a header names the trace and the position
_NUMBERS = ("position", "count")
_TIMES = ("first_ns", "latest_ns", "min_ns", "max_ns")


class Part(NamedTuple):
    """What one file holds of one trace."""

    trace: str
    position: int
    count: int  # type: ignore[assignment]
    first_ns: int | None  # as `times.first_ns` and `times.latest_ns` would give them
    latest_ns: int | None
    min_ns: int | None  # every record that is not in the digest lies between these two
    max_ns: int | None
    header: Header | None  # only where the trace begins
    digest: Batch
    end: End | None  # None if it goes on in another file


def encode(parts: list[Part], rest: bytes) -> bytes | None:
    """Return the summary of a file whose other frames are `rest`, or None if it is too large."""
    if any(len(part.digest) > tables.MAX_RECORDS for part in parts):
        return None
    body = bodies.encode(
        {
            "type": "summary",
            "rest_bytes": len(rest),
            "rest_crc32": zlib.crc32(rest[:_CHECKED_BYTES]),
            "parts": [_pack_part(part) for part in parts],
        }
    )
    if len(body) > frames.MAX_BODY:
        return None
    return compression.compress(frames.wrap(body))


def _pack_part(part: Part) -> dict[str, Any]:
    packed = {name: getattr(part, name) for name in ("trace", *_NUMBERS, *_TIMES)}
    if part.header is not None:
        packed["header"] = headers.pack(part.header)
    if part.digest:
        # As bytes, so that whoever reads the whole file does not pay for decoding it.
        packed["digest"] = bodies.encode(tables.pack(part.digest, shuffled=True))
    if part.end is not None:
        packed["end"] = {"time_ns": part.end.time_ns, "complete": part.end.complete}
    return packed


def read(fd: int) -> list[Part] | None:
    """Return the parts of an open file, or None if it has no summary that can be trusted."""
    try:
        body = _read_body(fd)
        if body is None:
            return None
        parts = [_unpack_part(expect(part, dict)) for part in expect(body.get("parts"), tuple)]
    except (Malformed, InputError):
        return None
    if len({part.trace for part in parts}) != len(parts):
        return None
    return parts or None


def _read_body(fd: int) -> bodies.Body | None:
    data = os.pread(fd, _FIRST_READ_BYTES, 0)
    if not data.startswith(compression.ZSTD):
        return None
    codec = compression.codec(compression.ZSTD)
    member = codec.start()
    room = frames.PREFIX_BYTES + frames.MAX_BODY + 1
    frame = b""
    offset = 0
    while data and not member.eof and len(frame) < room and offset < room:
        try:
            frame += member.decompress(data, room - len(frame))
        except codec.error:
            return None
        offset += len(data)
        data = b"" if member.eof else os.pread(fd, offset, offset)
    packed = frame[frames.PREFIX_BYTES :]
    if not member.eof or frames.wrap(packed) != frame:
        return None
    body = bodies.decode(packed)
    offset -= len(member.unused_data)
    if body.get("type") != "summary" or body.get("rest_bytes") != os.fstat(fd).st_size - offset:
        return None
    if body.get("rest_crc32") != zlib.crc32(os.pread(fd, _CHECKED_BYTES, offset)):
        return None
    return body


def _number(value: Any, *others: None) -> Any:
    if expect(value, int, *others) is not None and abs(value) >= 2**63:
        raise Malformed
    return value


def _unpack_part(packed: dict[str, Any]) -> Part:
    header = end = None
    digest = Batch()
    if "header" in packed:
        headers.check_version(expect(packed["header"], dict), "a summary")
        header = headers.unpack(packed["header"])
    if "digest" in packed:
        digest = tables.unpack(bodies.decode(expect(packed["digest"], bytes)))
    if "end" in packed:
        time_ns = _number(expect(packed["end"], dict).get("time_ns"), None)
        end = End(time_ns=time_ns, complete=bool(packed["end"].get("complete")))
    numbers = {name: _number(packed.get(name)) for name in _NUMBERS}
    if min(numbers.values()) < 0:
        raise Malformed
    times = {name: _number(packed.get(name), None) for name in _TIMES}
    trace = expect(packed.get("trace"), str)
    return Part(trace=trace, **numbers, **times, header=header, digest=digest, end=end)
