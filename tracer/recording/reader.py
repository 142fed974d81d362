"""Reading recordings and text logs back, with their spans. Nothing here imports trio."""

import itertools
import os
import re
import stat
import sys
from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from tracer.errors import InputError, remedy
from tracer.kfd.pairing import Pairers
from tracer.recording.parser import Parser
from tracer.recording.traces import Traces
from tracer.records import Record
from tracer.records.batch import Batch
from tracer.records.header import NO_HEADER, Header
from tracer.records.kfd import SPANS
from tracer.records.schema import fields

if TYPE_CHECKING:
    import pyarrow
    from numpy.typing import NDArray

R = TypeVar("R", bound=Record)
StrPath = str | os.PathLike[str]

READ_BYTES = 256 << 10
_COMPRESSED = r"(\.\d+)?(\.(zst|gz|xz|bz2))*"
_RECORDING = re.compile(rf".*\.msgpack{_COMPRESSED}", re.DOTALL)
_ROTATED = re.compile(r"(.*\.(?:log|txt|raw))\.([0-9]{1,4})(?:\.(?:zst|gz|xz|bz2))?", re.DOTALL)
_LOG = re.compile(rf".*\.(log|txt|raw){_COMPRESSED}", re.DOTALL)


def cannot_read(path: str, error: OSError) -> InputError:
    if path == "-" and sys.__stdin__ is None:
        return InputError("standard input is closed: name a file instead of -")
    return InputError(f"cannot read {display_name(path)}: {remedy(error)}")


def display_name(path: str) -> str:
    return "standard input" if path == "-" else path


def _in_folder(folder: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise cannot_read(error.filename, error)

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [os.path.join(parent, name) for name in names if not name.startswith(".")]
    # A job's own logs often lie beside its recordings.
    for pattern in _RECORDING, _LOG:
        if chosen := sorted(filter(os.path.isfile, filter(pattern.fullmatch, found))):
            # A recorder that is killed at once leaves an empty file, which is no reason to stop.
            return [path for path in chosen if os.path.getsize(path)] or chosen
    raise InputError(f"{folder} holds no recording (*.msgpack) or log (*.log): name the files")


def find_files(paths: Iterable[StrPath]) -> list[str]:
    """The paths, with each folder replaced by its recordings or, if it has none, its logs.

    The files of a rotated log come together, oldest first.
    """
    names = [os.fspath(path) for path in paths]
    logs: dict[str, list[str]] = {}
    for file in (file for n in names for file in (_in_folder(n) if os.path.isdir(n) else [n])):
        logs.setdefault(_rotation(file)[0], []).append(file)
    return [file for log in logs.values() for file in sorted(log, key=lambda f: -_rotation(f)[1])]


def _rotation(path: str) -> tuple[str, int]:
    """A log's name, and how many rotations ago this file had it. Other files are their own."""
    found = _ROTATED.fullmatch(path)
    return (found[1], int(found[2])) if found else (path, 0)


def continues(older: str, newer: str) -> bool:
    """Whether these are parts of one rotated log, such as kfd.log.2.gz and kfd.log.1."""
    return _rotation(older)[0] == _rotation(newer)[0] and _rotation(older) > _rotation(newer)


class Recording:
    """What `read` gives. Each iteration reads from the start, holding one frame at a time.

    `complete` and `problems` tell of what has been read so far.
    """

    def __init__(self, paths: Iterable[StrPath], page_size: int) -> None:
        self.complete = True
        self.problems: list[str] = []
        self.bytes_read = 0
        self._paths = find_files(paths)
        self._page_size = page_size
        sizes = list(map(self._size, self._paths))
        self.rereadable = None not in sizes
        self.total_bytes = sum(filter(None, sizes)) if self.rereadable else None
        self._readers: list[Generator[Batch, None, None]] = []
        self._header: Header | None = None
        self._ahead: tuple[Batch, Iterator[Batch]] | None = None
        self._was_read = False

    @staticmethod
    def _size(path: str) -> int | None:
        try:
            status = os.stat(0 if path == "-" else path)
        except OSError as error:
            raise cannot_read(path, error) from None
        return status.st_size if stat.S_ISREG(status.st_mode) and path != "-" else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._ahead = None
        while self._readers:
            self._readers.pop().close()

    @property
    def header(self) -> Header:
        """That of the first trace. Each batch has its own."""
        if self._header is None:
            batches = self._events()
            if (first := next(batches, None)) is not None:
                self._ahead = first, batches
        return self._header or NO_HEADER

    def __iter__(self) -> Iterator[Record]:
        return self.records()

    @overload
    def records(self) -> Iterator[Record]: ...
    @overload
    def records(self, *kinds: type[R]) -> Iterator[R]: ...
    def records(self, *kinds: type[Record]) -> Iterator[Any]:
        """The records of these types, or of all. A span follows the record that ends it."""
        for kind in kinds:
            fields(kind)
        batches = self.batches(spans=not kinds or any(kind in SPANS for kind in kinds))
        return (record for batch in batches for record in batch.records(*kinds))

    def batches(self, *, spans: bool = True) -> Iterator[Batch]:
        pairers = Pairers()
        for batch in self._events():
            yield from pairers.feed(batch) if spans else [batch]

    def to_numpy(self, kind: type[Record] | str) -> "dict[str, NDArray[Any]]":
        """One kind's fields as arrays. Those that may be None are masked."""
        from tracer.records.arrays import to_numpy

        return to_numpy(self.batches(), kind)

    def to_arrow(self, kind: type[Record] | str) -> "pyarrow.Table":
        """One kind as an Arrow table. This needs the `parquet` extra."""
        from tracer.records.arrays import to_arrow

        return to_arrow(self.batches(), kind)

    def _events(self) -> Iterator[Batch]:
        if self._ahead:
            (first, batches), self._ahead = self._ahead, None
            yield first
        else:
            if self._was_read and not self.rereadable:
                raise InputError("a pipe can be read only once: save it to a file first")
            self._was_read = True
            self._readers.append(batches := self._read_all())
        for batch in batches:
            self._header = self._header or batch.header
            yield batch

    def _read_all(self) -> Generator[Batch, None, None]:
        self.complete, self.problems, self.bytes_read = True, [], 0
        traces, older = Traces(), None
        for path, following in itertools.pairwise([*self._paths, ""]):
            name = display_name(path)
            parser = Parser(name, page_size=self._page_size, traces=traces, after=older)
            older = parser if continues(path, following) else None
            try:
                with open(0 if path == "-" else path, "rb", 0, closefd=path != "-") as file:
                    while data := file.read(READ_BYTES):
                        self.bytes_read += len(data)
                        yield from parser.feed(data)
            except OSError as error:
                raise cannot_read(path, error) from None
            last = list(parser.finish(continued=older is not None))
            self.complete &= parser.complete
            self.problems += parser.problems
            yield from last
        yield from traces.close(continued_too=True)


def read(path: StrPath, *more: StrPath, page_size: int = 4096) -> Recording:
    """Open recordings, text logs of driver lines, or folders of them, to be read in turn.

    `page_size` is that of the machine that a text log comes from.
    """
    return Recording([path, *more], page_size)
