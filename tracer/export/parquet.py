"""A folder of Parquet files, `host=HOST/kind=KIND/part-N.parquet`, written in bounded memory.

Query engines want large row groups, but a recording of a whole fleet interleaves more hosts and
kinds than memory can gather groups for. Writing them early would make thousands of tiny files. So
when memory is full, a group that is large enough is written, and a smaller one is spilled to a file
that has no name, from which it is read back once it has grown or its trace has ended.
"""

import contextlib
import hashlib
import os
import pickle
import tempfile
import urllib.parse
from collections.abc import Collection, Iterable
from typing import IO, Any, NamedTuple

import attrs

from tracer.records import arrow
from tracer.records.base import Record
from tracer.records.batch import Batch
from tracer.records.header import NO_HEADER, Header
from tracer.records.table import Table

# What an export puts in its folder, as a glob.
FILES = "host=*/kind=*/part-*.parquet"

ROW_GROUP_RECORDS = 65_536
MAX_HELD_BYTES = 24 * 2**20
MAX_OPEN_FILES = 32
# An open file keeps what its footer will say of each row group.
MAX_ROW_GROUPS = 256

_TRACES = "trace"  # the kind of the table that has a row for each trace
# What Python spends beside the values: on a table, and on each tuple or dict in it.
_TABLE_BYTES = 2048
_OBJECT_BYTES = 200
_MAX_NAME = 200
_KEPT_BYTES = 60  # of a longer name. Each takes at most three characters.


def partition(host: str | None) -> str:
    """Return a host's folder. The name is percent-encoded, which the query engines undo."""
    raw = (host or "unknown").encode()
    name = urllib.parse.quote(raw, safe="")
    if name.upper() in ("NULL", "__HIVE_DEFAULT_PARTITION__"):  # these would be read as None
        name = f"%{raw[0]:02X}{name[1:]}"
    if len(name) > _MAX_NAME:
        # Such a name is a log's path, which is told from others by its end.
        kept = urllib.parse.quote(raw[-_KEPT_BYTES:].decode(errors="ignore"), safe="")
        name = f"{hashlib.sha256(raw).hexdigest()[:16]}~{kept}"
    return f"host={name}"


def write(batches: Iterable[Batch], path: str, kinds: Collection[type[Record]]) -> None:
    """Fill the empty folder `path`.

    Each of `kinds` that has no records gets a file without rows, so that a query about it gives
    no rows instead of failing to find a file.
    """
    with contextlib.closing(_Folder(path)) as folder, tempfile.TemporaryFile(dir=path) as spill:
        groups = _RowGroups(folder, spill)
        for batch in batches:
            for table in batch.tables.values():
                groups.add(table, batch.header)
            if batch.end:
                groups.end(batch.header)
                folder.write(batch.header.host, _TRACES, arrow.describe(batch.header, batch.end))
        groups.end_all()
        for kind in kinds:
            if kind.kind not in folder.kinds:
                empty = arrow.convert(Table(kind, 0, {}), NO_HEADER, host=False)
                folder.write(folder.first_host, kind.kind, empty)
        if _TRACES not in folder.kinds:
            folder.write(folder.first_host, _TRACES, arrow.TRACE_SCHEMA.empty_table())


@attrs.define
class _File:
    stream: Any
    writer: Any
    schema: Any
    row_groups: int = 0

    def close(self) -> None:
        with self.stream:
            self.writer.close()


class _Folder:
    """The open files, of which the least recently used is closed to make room."""

    def __init__(self, path: str) -> None:
        self.kinds: set[str] = set()
        self.first_host: str | None = None
        self._path = path
        self._files: dict[str, _File] = {}  # by their folders, the latest used last
        self._parts = 0

    def write(self, host: str | None, kind: str, table: Any) -> None:
        """Write an Arrow table as one row group."""
        self.kinds.add(kind)
        self.first_host = self.first_host or host
        folder = os.path.join(self._path, partition(host), f"kind={kind}")
        # A user's kind may have had other fields in an older recording.
        if folder in self._files and self._files[folder].schema != table.schema:
            self._files.pop(folder).close()
        file = self._files.pop(folder, None) or self._open(folder, table.schema)
        self._files[folder] = file
        file.writer.write_table(table)
        file.row_groups += 1
        if file.row_groups >= MAX_ROW_GROUPS:
            self._files.pop(folder).close()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for file in self._files.values():
                stack.callback(file.close)
            self._files.clear()

    def _open(self, folder: str, schema: Any) -> _File:
        if len(self._files) >= MAX_OPEN_FILES:
            self._files.pop(next(iter(self._files))).close()
        os.makedirs(folder, exist_ok=True)
        # Opened here, since pyarrow would take a path for a URL, and needs it to be UTF-8.
        stream = open(os.path.join(folder, f"part-{self._parts}.parquet"), "xb")  # noqa: SIM115
        self._parts += 1
        return _File(stream, arrow.parquet_writer(stream, schema), schema)


class _Key(NamedTuple):
    header: Header
    kind: type[Record]


@attrs.define
class _Group:
    """The records of the next row group: first those at `spill_offsets`, then `tables`."""

    spill_offsets: list[int] = attrs.Factory(list)
    tables: list[Table] = attrs.Factory(list)
    held_bytes: int = 0  # of `tables` alone
    records: int = 0
    size_bytes: int = 0


class _RowGroups:
    """Gathers each trace's records of each kind into row groups."""

    def __init__(self, folder: _Folder, spill: IO[bytes]) -> None:
        self._folder = folder
        self._spill = spill
        self._groups: dict[Header, dict[type[Record], _Group]] = {}
        self._held: dict[_Key, _Group] = {}  # those with tables in memory
        self._held_bytes = 0

    def add(self, table: Table, header: Header) -> None:
        key = _Key(header, table.kind)
        group = self._groups.setdefault(header, {}).setdefault(table.kind, _Group())
        objects = sum(isinstance(column, list) for column in table.columns.values())
        size_bytes = table.size_bytes() + objects * table.length * _OBJECT_BYTES
        group.tables.append(table)
        group.records += table.length
        group.size_bytes += size_bytes
        group.held_bytes += size_bytes + _TABLE_BYTES
        self._held[key] = group
        self._held_bytes += size_bytes + _TABLE_BYTES
        if group.records >= ROW_GROUP_RECORDS or group.size_bytes >= MAX_HELD_BYTES // 2:
            self._write(key)
        if self._held_bytes > MAX_HELD_BYTES:
            self._make_room()

    def end(self, header: Header) -> None:
        """Write all that waits of one trace."""
        for kind in list(self._groups.get(header, ())):
            self._write(_Key(header, kind))
        self._groups.pop(header, None)

    def end_all(self) -> None:
        for header in list(self._groups):
            self.end(header)

    def _make_room(self) -> None:
        largest_last = sorted(self._held, key=lambda key: self._held[key].held_bytes)
        while self._held_bytes > MAX_HELD_BYTES // 2:
            key = largest_last.pop()
            group = self._held[key]
            if group.size_bytes >= MAX_HELD_BYTES // 8:
                self._write(key)
            else:
                group.spill_offsets.append(self._spill.seek(0, os.SEEK_END))
                # Only the columns, since a kind that was made up on reading cannot be pickled.
                table = Table.join(self._take_held(key))
                pickle.dump((table.length, table.given), self._spill)

    def _take_held(self, key: _Key) -> list[Table]:
        if key not in self._held:
            return []
        group = self._held.pop(key)
        tables, group.tables = group.tables, []
        self._held_bytes -= group.held_bytes
        group.held_bytes = 0
        return tables

    def _write(self, key: _Key) -> None:
        header, kind = key
        tables = []
        for offset in self._groups[header].pop(kind).spill_offsets:
            self._spill.seek(offset)
            length, columns = pickle.load(self._spill)
            tables.append(Table(kind, length, columns))
        table = Table.join(tables + self._take_held(key))
        self._folder.write(header.host, kind.kind, arrow.convert(table, header, host=False))
