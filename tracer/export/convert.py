"""One export: from the inputs' batches to a file or folder in another tool's format.

The modules of the formats are imported only when they are used, since two of them need an extra.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tracer import files
from tracer.export import csv, jsonl_bulk
from tracer.export.derived import with_derived_rows
from tracer.recording.inputs import Inputs
from tracer.recording.texts import with_hosts
from tracer.records import Record, derived
from tracer.records.batch import Batch
from tracer.records.roles import LOSS
from tracer.records.schema import KINDS
from tracer.text import plural

# The formats work on whole columns, so a file's batches are joined up to about this size.
JOINED_RECORDS = 50_000
JOINED_BYTES = 4 << 20
JOINED_BATCHES = 1024

ALL = "all"
_DERIVED = {kind.kind for kind in derived.KINDS}
_OURS = {kind.kind: kind for kind in (*KINDS, *derived.KINDS)}

Write = Callable[[Any], object]
Kinds = list[type[Record]]


class UnknownKindError(ValueError):
    """A kind was asked for that is neither ours nor in the inputs."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the inputs have no kind of record called {name!r}")
        self.name = name


class Export:
    """One export of `inputs`. Call `write` once.

    `kinds` are the names of the kinds of record to keep. Without any, each format has its own
    choice; ALL leaves nothing out. A name that is not ours is looked for in the inputs, which may
    raise UnknownKindError. Afterwards, `remarks` has what the user should know.
    """

    def __init__(self, inputs: Inputs, kinds: Sequence[str] = ()) -> None:
        self._inputs = inputs
        self._names = list(dict.fromkeys(kinds))
        self._warnings: list[str] = []
        self._records = 0
        self._hidden_losses = 0
        self._simulated: set[bool] = set()
        self._has_wall_clock: set[bool] = set()
        if ALL in self._names:
            self._names = [kind.kind for kind in (*_OURS.values(), *self._users_kinds)]
        self._unseen = [name for name in self._names if name not in _OURS]
        for name in self._unseen:
            if inputs.rereadable and not self._users_kinds_named(name):
                raise UnknownKindError(name)

    def write(self, format: str, path: str | None, *, force: bool = False) -> None:
        """Write "jsonl", "csv" or "perfetto" to a file or, with None, stdout; or "parquet".

        Nothing is replaced without `force`, and never an input. A failure leaves what was there,
        and is an OutputError, but for BrokenPipeError when stdout's reader has gone.
        """
        streams = {"jsonl": self._jsonl, "csv": self._csv, "perfetto": self._perfetto}
        try:
            if path is None:
                files.standard_stream("stdout", remedy="add -o FILE")
                self._inputs.check_output("-", force=True)
                with open(1, "wb", closefd=False) as stdout:
                    streams[format](stdout.write)
            elif format == "parquet":
                self._parquet(path, force=force)
            else:
                self._inputs.check_output(path, force=force)
                with files.replacing(path, force=force) as file:
                    streams[format](file.write)
        except OSError as error:
            if path is None and isinstance(error, BrokenPipeError):
                raise
            raise files.cannot_write(path or "stdout", error) from None

    def remarks(self, path: str | None) -> Iterator[str]:
        """Yield the lines to tell the user. `path` is the output, or None for stdout."""
        yield from self._warnings
        if self._hidden_losses:
            places = plural(self._hidden_losses, "place")
            yield f"records may be missing in {places}: add --kind lost,dropped to see where"
        if not self._records:
            which = "records of those kinds" if self._names else "records"
            yield f"there are no {which} to export: kfd-tracer report says what was traced"
            return
        exported = f"exported {plural(self._records, 'record')}"
        if self._simulated == {True}:
            yield f"{exported} (simulated) to {path or 'stdout'}"
        elif True in self._simulated:
            yield f"{exported} (some simulated) to {path or 'stdout'}"
        elif path:
            yield f"{exported} to {path}"

    def _jsonl(self, write: Write) -> None:
        """Write one JSON object a record."""
        inputs = self._inputs
        merged = inputs.merged
        for batch in self._chosen(self._read(inputs)):
            if not inputs.rereadable:  # whether a pipe holds several traces shows as it is read
                merged = inputs.merged
            for text in jsonl_bulk.encode(batch, merged=merged):
                write(text)

    def _csv(self, write: Write) -> None:
        """Write a row of titles, and then one row a record."""
        kinds = self._columns_kinds()
        encoder = csv.Encoder(kinds)
        # The title waits for the first batch, so that an unreadable input writes nothing.
        title = encoder.title
        without_columns: set[str] = set()
        for batch in self._chosen(self._read(self._inputs)):
            write(title)
            title = b""
            without_columns.update(kind.kind for kind in batch.tables if kind not in kinds)
            for text in encoder.encode(batch):
                write(text)
        write(title)
        if without_columns:
            self._warnings.append(
                f"the fields of {', '.join(sorted(without_columns))} have no columns, because a "
                "pipe cannot be searched for them first: save it to a file, or use --format jsonl"
            )

    def _perfetto(self, write: Write) -> None:
        """Write a timeline."""
        from tracer.export.perfetto import canvas, timeline

        inputs = self._inputs
        timeline.write(
            self._read(inputs, derive=True),
            write,
            names=canvas.Names(inputs.preview()),
            wall_clock=not inputs.rereadable or inputs.merged,
            kinds=self._names,
        )
        if len(self._has_wall_clock) > 1:
            self._warnings.append(
                "a text log has no wall-clock time, so it is drawn in 1970: export it by itself"
            )

    def _parquet(self, path: str, *, force: bool) -> None:
        """Fill the folder `path`. With `force`, an earlier export there is replaced."""
        from tracer.export import parquet

        for old in files.files_in(path, parquet.FILES):
            self._inputs.check_output(old, force=True)
        expected = [kind for kind in _OURS.values() if self._keeps(kind)]
        batches = self._read(with_hosts(self._inputs), derive=True)
        with files.filling_folder(path, parquet.FILES, force=force) as folder:
            parquet.write(self._chosen(batches), folder, expected)

    @functools.cached_property
    def _users_kinds(self) -> Kinds:
        """The kinds in the inputs that are not ours. A pipe cannot be searched for them."""
        found = {kind: None for batch in self._inputs.preview() for kind in batch.tables}
        return [kind for kind in found if kind not in KINDS]

    def _users_kinds_named(self, name: str) -> Kinds:
        return [kind for kind in self._users_kinds if kind.kind == name]

    def _columns_kinds(self) -> Kinds:
        """The kinds whose fields are the columns of a CSV file, in the order asked for."""
        if not self._names:
            return [*KINDS, *self._users_kinds]
        kinds = []
        for name in self._names:
            kinds += [_OURS[name]] if name in _OURS else self._users_kinds_named(name)
        return kinds

    def _keeps(self, kind: type[Record]) -> bool:
        return not self._names or kind.kind in self._names

    def _chosen(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            yield batch.only([kind for kind in batch.tables if self._keeps(kind)])

    def _read(self, batches: Iterable[Batch], *, derive: bool = False) -> Iterator[Batch]:
        """Yield the batches and count them. With `derive`, derived rows are among the defaults."""
        if self._inputs.rereadable:  # whoever writes a pipe may be waiting to see its records
            batches = _joined(batches)
        if _DERIVED.intersection(self._names) or (derive and not self._names):
            batches = with_derived_rows(batches, self._warnings.append)
        for batch in batches:
            self._count(batch)
            yield batch
        if self._unseen and not self._inputs.rereadable:
            raise UnknownKindError(self._unseen[0])

    def _count(self, batch: Batch) -> None:
        self._simulated.add(batch.header.simulated)
        self._has_wall_clock.add(batch.header.unix_ns(0) is not None)
        for kind, table in batch.tables.items():
            if kind in derived.KINDS and not self._names:
                continue
            if self._keeps(kind):
                self._records += table.length
            elif kind in LOSS:
                self._hidden_losses += table.length
            if kind.kind in self._unseen:
                self._unseen.remove(kind.kind)


def _joined(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Join each run of one trace's small batches."""
    held: list[Batch] = []
    count = size_bytes = 0
    for batch in batches:
        if held and batch.header is not held[0].header:
            yield Batch.join(held)
            held, count, size_bytes = [], 0, 0
        held.append(batch)
        count += len(batch)
        size_bytes += batch.size_bytes()
        is_full = count >= JOINED_RECORDS or size_bytes >= JOINED_BYTES
        if batch.end or is_full or len(held) >= JOINED_BATCHES:
            yield Batch.join(held)
            held, count, size_bytes = [], 0, 0
    if held:
        yield Batch.join(held)
