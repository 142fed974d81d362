"""A folder of Parquet files, `host=HOST/kind=KIND/part-N.parquet`, written in bounded memory."""

import contextlib
import hashlib
import os
import pickle
import tempfile
import urllib.parse
from collections.abc import Collection, Iterable
from typing import IO, Any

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
# What Python spends on a table, and on a tuple or dict in it, beside the values.
_TABLE_BYTES, _OBJECT_BYTES = 2048, 200
_MAX_NAME = 200


def partition(host: str | None) -> str:
    """A host's folder. The name is percent-encoded, which the query engines undo."""
    raw = (host or "unknown").encode()
    name = urllib.parse.quote(raw, safe="")
    if name.upper() in ("NULL", "__HIVE_DEFAULT_PARTITION__"):  # these would be read as None
        name = f"%{raw[0]:02X}{name[1:]}"
    if len(name) > _MAX_NAME:
        # A log's path is told apart by its end. Each byte takes at most three characters.
        kept = urllib.parse.quote(raw[-60:].decode(errors="ignore"), safe="")
        name = f"{hashlib.sha256(raw).hexdigest()[:16]}~{kept}"
    return f"host={name}"


@attrs.define
class _Group:
    spilled: list[int] = attrs.Factory(list)  # offsets
    tables: list[Table] = attrs.Factory(list)
    held_bytes: int = 0  # of `tables`
    records: int = 0
    size_bytes: int = 0


@attrs.define
class _File:
    stream: Any
    writer: Any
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
        self._files: dict[tuple[str, str], _File] = {}
        self._parts = 0

    def write(self, host: str | None, kind: str, table: Any) -> None:
        self.kinds.add(kind)
        self.first_host = self.first_host or host
        key = partition(host), f"kind={kind}"
        file = self._files.pop(key) if key in self._files else self._open(key, table.schema)
        self._files[key] = file
        file.writer.write_table(table)
        file.row_groups += 1
        if file.row_groups >= MAX_ROW_GROUPS:
            self._files.pop(key).close()

    def _open(self, key: tuple[str, str], schema: Any) -> _File:
        import pyarrow.parquet as pq

        if len(self._files) >= MAX_OPEN_FILES:
            self._files.pop(next(iter(self._files))).close()
        os.makedirs(folder := os.path.join(self._path, *key), exist_ok=True)
        # Opened here, since pyarrow would take a path for a URL, and needs it to be UTF-8.
        stream = open(os.path.join(folder, f"part-{self._parts}.parquet"), "xb")  # noqa: SIM115
        self._parts += 1
        # Times rise steadily, and never repeat enough for a dictionary to pay.
        rising = [name for name in ("time_ns", "unix_ns") if name in schema.names]
        writer = pq.ParquetWriter(
            stream,
            schema,
            compression="zstd",
            use_dictionary=[name for name in schema.names if name not in (*rising, "time")],
            column_encoding=dict.fromkeys([*rising, "time"], "DELTA_BINARY_PACKED"),
            store_schema=False,  # or Arrow's readers would make categories of our coded text
        )
        return _File(stream, writer)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            while self._files:
                stack.callback(self._files.popitem()[1].close)


class _Groups:
    """Gathers each trace's records of each kind into row groups.

    A recording of a whole fleet interleaves more of them than memory holds. Writing those early
    would make thousands of tiny files, so they wait in `spill`, a file that has no name.
    """

    def __init__(self, folder: _Folder, spill: IO[bytes]) -> None:
        self._folder, self._spill = folder, spill
        self._groups: dict[Header, dict[type[Record], _Group]] = {}
        self._held: dict[tuple[Header, type[Record]], _Group] = {}  # those with tables in memory
        self._held_bytes = 0

    def add(self, table: Table, header: Header) -> None:
        group = self._groups.setdefault(header, {}).setdefault(table.kind, _Group())
        objects = sum(isinstance(column, list) for column in table.columns.values())
        size_bytes = table.size_bytes() + objects * table.length * _OBJECT_BYTES
        group.tables.append(table)
        group.records += table.length
        group.size_bytes += size_bytes
        group.held_bytes += size_bytes + _TABLE_BYTES
        self._held[header, table.kind] = group
        self._held_bytes += size_bytes + _TABLE_BYTES
        if group.records >= ROW_GROUP_RECORDS or group.size_bytes >= MAX_HELD_BYTES // 2:
            self._write(header, table.kind)
        if self._held_bytes > MAX_HELD_BYTES:
            self._make_room()

    def _make_room(self) -> None:
        largest_last = sorted(self._held, key=lambda key: self._held[key].held_bytes)
        while self._held_bytes > MAX_HELD_BYTES // 2:
            group = self._held[key := largest_last.pop()]
            if group.size_bytes >= MAX_HELD_BYTES // 8:
                self._write(*key)
            else:
                group.spilled.append(self._spill.seek(0, os.SEEK_END))
                pickle.dump(Table.join(self._take(*key)), self._spill)

    def _take(self, header: Header, kind: type[Record]) -> list[Table]:
        if (group := self._held.pop((header, kind), None)) is None:
            return []
        self._held_bytes -= group.held_bytes
        tables, group.tables, group.held_bytes = group.tables, [], 0
        return tables

    def _write(self, header: Header, kind: type[Record]) -> None:
        tables = []
        for offset in self._groups[header].pop(kind).spilled:
            self._spill.seek(offset)
            tables.append(pickle.load(self._spill))
        table = Table.join(tables + self._take(header, kind))
        self._folder.write(header.host, kind.kind, arrow.convert(table, header, host=False))

    def end(self, header: Header) -> None:
        for kind in list(self._groups.get(header, ())):
            self._write(header, kind)
        self._groups.pop(header, None)

    def end_all(self) -> None:
        for header in list(self._groups):
            self.end(header)


def write(batches: Iterable[Batch], path: str, kinds: Collection[type[Record]]) -> None:
    """Fill the empty folder `path`.

    Each of `kinds` that has no records gets a file without rows, so that a query about it gives
    no rows instead of failing to find a file.
    """
    with contextlib.closing(_Folder(path)) as folder, tempfile.TemporaryFile(dir=path) as spill:
        groups = _Groups(folder, spill)
        for batch in batches:
            for table in batch.tables.values():
                groups.add(table, batch.header)
            if batch.end:
                groups.end(batch.header)
                folder.write(batch.header.host, "trace", arrow.describe(batch.header, batch.end))
        groups.end_all()
        for kind in kinds:
            if kind.kind not in folder.kinds:
                empty = arrow.convert(Table(kind, 0, {}), NO_HEADER, host=False)
                folder.write(folder.first_host, kind.kind, empty)
        if "trace" not in folder.kinds:
            folder.write(folder.first_host, "trace", arrow.TRACE_SCHEMA.empty_table())
