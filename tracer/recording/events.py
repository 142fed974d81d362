"""Files in, unpaired batches out: reading them in turn, and noting what was wrong with them."""

import contextlib
import errno
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import BinaryIO

import attrs

from tracer import files
from tracer.errors import InputError
from tracer.recording import bodies, headers, summary
from tracer.recording.compression import MAGICS, Inflater
from tracer.recording.flattening import Flattener
from tracer.recording.frames import MAGIC, MAX_BODY, Scanner
from tracer.recording.parser import Parser
from tracer.recording.paths import cannot_read, continues, display_name
from tracer.recording.summary import Part
from tracer.recording.tables import Malformed
from tracer.recording.traces import Traces
from tracer.records.batch import Batch
from tracer.records.header import Header

READ_BYTES = 256 << 10
_PEEK_BYTES = 16 << 10
_MAX_CACHED_BYTES = 32 << 20
_PART_BYTES = 2048  # about what a summary's part takes in memory, besides its records
_GONE = (errno.ENOENT, errno.ESTALE)

# Says whether a reader needs all of a trace's records between two of its times.
Needs = Callable[[Header, int, int], bool]


def needs_nothing(header: Header, min_ns: int, max_ns: int) -> bool:
    """The `Needs` of a reader for whom summaries are enough."""
    return False


@attrs.define
class Tally:
    """How one pass over the files has gone so far."""

    complete: bool = True
    problems: list[str] = attrs.Factory(list)
    bytes_read: int = 0
    has_records: bool = False
    copies: int = 0
    first_failure: InputError | None = None  # of a file that we then did without

    def leave_out(self, failure: InputError) -> None:
        """Do without a file that could not be read."""
        self.complete = False
        self.first_failure = self.first_failure or failure
        self.problems.append(f"{failure.cause}: it was left out, and the other files were read")

    def add(self, other: "Tally") -> None:
        """Take in how some of the files went."""
        self.complete &= other.complete
        self.problems += other.problems
        self.has_records |= other.has_records
        self.copies += other.copies
        self.first_failure = self.first_failure or other.first_failure


class FileReader:
    """Reads files, any number of times. A file that is `dispensable` may be missing or unreadable.

    That is so for those of a folder: a flight recorder removes files while we read, and a power
    cut can leave its newest one full of zeros. With `flatten`, tables may hold `Counts`.
    """

    def __init__(
        self, page_size: int, dispensable: Collection[str] = (), *, flatten: bool = False
    ) -> None:
        self._decode_large = Flattener().decode if flatten else bodies.decode
        self._page_size = page_size
        self._dispensable = dispensable
        self._summaries: dict[str, tuple[list[Part], int]] = {}  # with each file's size
        self._cached_bytes = 0

    def read(
        self,
        paths: Sequence[str],
        tally: Tally,
        needs: Needs | None = None,
        beside: Sequence[Header] = (),
    ) -> Iterator[Batch]:
        """Yield the files' batches. With `needs`, a summary stands in for a file where it can."""
        traces = Traces()
        older = None
        for path, following in itertools.pairwise([*paths, ""]):
            parts = self._parts_to_pass_over(path, traces, tally, needs) if needs else None
            if parts:
                for part in parts:
                    yield from traces.pass_over(part)
                continue
            parser = Parser(
                display_name(path),
                page_size=self._page_size,
                traces=traces,
                after=older,
                beside=beside,
                decode_large=self._decode_large,
            )
            older = parser if continues(path, following) else None
            yield from self._read_file(path, parser, tally, continued=older is not None)
        yield from traces.close(continued_too=True)
        tally.copies += traces.copies

    def _read_file(
        self, path: str, parser: Parser, tally: Tally, *, continued: bool
    ) -> Iterator[Batch]:
        size_bytes = 0
        try:
            with _open(path) as file:
                # Asked first, since the writer may finish between our last read and the question.
                running = files.is_being_written(file.fileno())
                while data := file.read(READ_BYTES):
                    size_bytes += len(data)
                    tally.bytes_read += len(data)
                    yield from parser.feed(data)
            # Whoever takes the last batch may ask at once how the file was.
            last = parser.finish(continued=continued, running=running)
            held = next(last, None)
            for batch in last:
                assert held is not None
                yield held
                held = batch
        except OSError as error:
            if error.errno not in _GONE or path not in self._dispensable:
                raise cannot_read(path, error) from None
            tally.leave_out(InputError(f"{path} was removed while we were reading"))
            yield from parser.finish(stopped=True)
            return
        except InputError as failure:
            if parser.has_records or path not in self._dispensable:
                raise
            if size_bytes:
                tally.leave_out(failure)
            else:  # a recorder that is killed at once leaves an empty file, and has lost nothing
                tally.first_failure = tally.first_failure or failure
            return
        tally.has_records |= parser.has_records or running
        tally.complete &= parser.complete
        tally.problems += parser.problems
        if held is not None:
            yield held

    def _parts_to_pass_over(
        self, path: str, traces: Traces, tally: Tally, needs: Needs
    ) -> list[Part] | None:
        parts, size_bytes = self._summary(path)
        for part in parts:
            header = traces.header_of(part)
            if header is None or (part.end and not part.end.complete):
                return None
            if part.min_ns is None or part.max_ns is None:
                continue
            if needs(header, part.min_ns, part.max_ns):
                return None
        if parts:
            tally.bytes_read += size_bytes
            tally.has_records = True
        return parts

    def _summary(self, path: str) -> tuple[list[Part], int]:
        if path in self._summaries:
            return self._summaries[path]
        if path == "-" or not os.path.isfile(path):
            return [], 0
        try:
            with _open(path) as file:
                parts = summary.read(file.fileno()) or []
                size_bytes = os.fstat(file.fileno()).st_size
        except OSError:  # which reading it in full will report
            return [], 0
        if parts and self._cached_bytes < _MAX_CACHED_BYTES:
            self._cached_bytes += sum(_PART_BYTES + part.digest.size_bytes() for part in parts)
            self._summaries[path] = parts, size_bytes
        return parts, size_bytes


def _open(path: str) -> BinaryIO:
    if path == "-":
        files.standard_stream("stdin")
        return open(0, "rb", 0, closefd=False)
    return open(path, "rb", 0)


def first_header(path: str) -> Header | None:
    """Return the header that a recording begins with, or None for a text, a pipe, or damage."""
    if path == "-" or not os.path.isfile(path):
        return None
    with contextlib.suppress(OSError, InputError, Malformed), _open(path) as file:
        for body in map(bodies.decode, itertools.islice(_first_bodies(file), 2)):
            if body.get("type") == "header":
                header = headers.unpack(body)
                since_ns = body.get("since_ns")
                if type(since_ns) is int and header.start_ns is not None:
                    return headers.starting_at(header, since_ns)
                return header
    return None


def _first_bodies(file: BinaryIO) -> Iterator[bytes]:
    data = file.read(_PEEK_BYTES)
    magic = next((magic for magic in MAGICS if data.startswith(magic)), None)
    inflater = Inflater("", magic) if magic else None
    scanner = Scanner("")
    is_first = True
    while data and file.tell() <= 2 * MAX_BODY:
        for plain in inflater.feed(data) if inflater else [data]:
            if plain is None or (is_first and plain and not plain.startswith(MAGIC)):
                return
            is_first &= not plain
            for body in scanner.feed(plain):
                if body is None:
                    return
                yield body
        data = file.read(_PEEK_BYTES)
