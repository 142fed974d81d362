"""Rewriting a closed file of many small frames as a few large ones, behind a summary.

The same records come out in the same order and at the same positions, so either version of a file
fits between its neighbours. A file with anything wrong or unusual about it is left as it is.

The work is done in short steps, because it shares a thread with the recorder's writes.
"""

import os
from collections.abc import Generator, Iterator

import attrs

from tracer.errors import InputError
from tracer.recording import bodies, compression, frames, headers, summary, tables, times
from tracer.recording.bodies import Body
from tracer.recording.digest import Digest
from tracer.recording.encoder import FRAME_BYTES
from tracer.recording.tables import Malformed, expect
from tracer.records.header import End, Header

# The result is held in memory. A file that cannot get under this has large frames already.
MAX_PACKED_BYTES = 16 << 20
_STEP_BYTES = 64 << 10
_SAMPLE_BYTES = 2 << 20  # after which we can tell how small a file will get
_JOINED_BYTES = 2 * FRAME_BYTES
_LEVEL = 3


@attrs.define
class _Part:
    """One trace's part of the file, as far as it has been read."""

    position: int
    header: Header | None
    count: int = 0
    first_ns: int | None = None
    latest_ns: int | None = None
    end: End | None = None
    has_ended: bool = False
    digest: Digest = attrs.Factory(Digest)
    waiting: list[Body] = attrs.Factory(list)  # the bodies of its next large frame
    waiting_records: int = 0


class _Packer:
    """Bodies in, frames out. Raises Malformed at anything that a recorder does not write."""

    def __init__(self) -> None:
        self.frames: list[bytes] = []
        self.size_bytes = 0
        self._parts: dict[str, _Part] = {}
        self._waiting_bytes = 0

    def add(self, packed: bytes) -> None:
        body = bodies.decode(packed)
        type_ = body.get("type")
        if type_ == "summary":  # one that no longer fits
            return
        name, position = expect(body.get("trace"), str), expect(body.get("position"), int)
        if type_ == "header":
            self._begin(name, position, body)
            return
        part = self._parts.get(name)
        if part is None or part.has_ended:
            raise Malformed
        if position != part.position + part.count + part.waiting_records:
            raise Malformed
        if type_ == "records" and not body.get("repeated"):
            self._hold(part, body, len(packed))
            return
        self._flush(part)
        self._write(body)
        if type_ == "end":
            part.has_ended = True
            if not body.get("continued"):
                time_ns = expect(body.get("time_ns"), int, None)
                part.end = End(time_ns=time_ns, complete=bool(body.get("complete", True)))
        elif type_ != "records" or part.header is not None:
            raise Malformed  # a trace that begins with repeated context cannot be passed over

    def _begin(self, name: str, position: int, body: Body) -> None:
        if name in self._parts:
            raise Malformed
        headers.check_version(body, "")
        header = headers.unpack(body)
        begins_here = position == 0 and "since_ns" not in body
        self._parts[name] = _Part(position, header if begins_here else None)
        self._write(body if self.frames else body | {"after_summary": True})

    def _hold(self, part: _Part, body: Body, size_bytes: int) -> None:
        count = len(expect(body.get("order"), bytes))
        if self._waiting_bytes + size_bytes > _JOINED_BYTES:
            self._flush_all()
        if part.waiting_records + count > tables.MAX_RECORDS:
            self._flush(part)
        part.waiting.append(body)
        part.waiting_records += count
        self._waiting_bytes += size_bytes

    def _flush_all(self) -> None:
        for part in self._parts.values():
            self._flush(part)
        self._waiting_bytes = 0

    def _flush(self, part: _Part) -> None:
        run, part.waiting, part.waiting_records = part.waiting, [], 0
        if not run:
            return
        body = bodies.join(run)
        batch = tables.unpack(body)
        if len(batch) != len(body["order"]):
            raise Malformed  # it has kinds of a later release, which may belong in the digest
        if not part.count:
            part.first_ns = times.first_ns(batch)
        part.count += len(batch)
        part.latest_ns = times.latest_ns(batch, part.latest_ns)
        part.digest.add(batch)
        if part.digest.is_too_large:
            raise Malformed
        bodies.shuffle_columns(body)
        self._write(body)

    def _write(self, body: Body) -> None:
        packed = bodies.encode(body)
        if len(packed) > frames.MAX_BODY:
            raise Malformed
        self.frames.append(compression.compress(frames.wrap(packed), _LEVEL))
        self.size_bytes += len(self.frames[-1])

    def finish(self) -> bytes | None:
        """Return the whole file, or None if a trace in it was cut short."""
        if not self._parts or not all(part.has_ended for part in self._parts.values()):
            return None
        parts = [
            summary.Part(
                trace=name,
                position=part.position,
                count=part.count,
                first_ns=part.first_ns,
                latest_ns=part.latest_ns,
                min_ns=part.digest.min_ns,
                max_ns=part.digest.max_ns,
                header=part.header,
                digest=part.digest.finish(),
                end=part.end,
            )
            for name, part in self._parts.items()
        ]
        rest = b"".join(self.frames)
        first = summary.encode(parts, rest)
        return None if first is None else first + rest


def pack(fd: int) -> Generator[None, None, bytes | None]:
    """Return the packed form of an open file, or None to leave it as it is. Yields between steps.

    Raises OSError if the file cannot be read.
    """
    if summary.read(fd) is not None:
        return None
    file_bytes = os.fstat(fd).st_size
    packer = _Packer()
    inflater, scanner = compression.Inflater("", compression.ZSTD), frames.Scanner("")
    offset = 0
    try:
        while data := os.pread(fd, _STEP_BYTES, offset):
            offset += len(data)
            for plain in _undamaged(inflater.feed(data)):
                for body in _undamaged(scanner.feed(plain)):
                    packer.add(body)
                yield
            expected_bytes = packer.size_bytes * file_bytes // offset
            if offset >= _SAMPLE_BYTES and expected_bytes > MAX_PACKED_BYTES:
                return None
        if [*inflater.finish(), *scanner.finish()] or inflater.is_cut or scanner.is_cut:
            return None
        return packer.finish()
    except (Malformed, InputError, TypeError, ValueError, AttributeError):
        return None


def _undamaged(parts: Iterator[bytes | None]) -> Iterator[bytes]:
    for part in parts:
        if part is None:
            raise Malformed
        yield part
