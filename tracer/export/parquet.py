"""A folder of Parquet files, `host=HOST/kind=KIND/part-N.parquet`, written in bounded memory."""

import contextlib
import hashlib
import os
import urllib.parse
from collections.abc import Collection, Iterable
from typing import Any

import attrs

from tracer.export import arrow
from tracer.records.base import Record
from tracer.records.batch import Batch
from tracer.records.header import NO_HEADER, Header
from tracer.records.table import Table

# What an export puts in its folder, as a glob.
FILES = "host=*/kind=*/part-*.parquet"

ROW_GROUP_RECORDS = 131_072
MAX_HELD_BYTES = 24 * 2**20
MAX_OPEN_FILES = 32
# An open file keeps what its footer will say of each row group.
MAX_ROW_GROUPS = 128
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
class _Held:
    tables: list[Table] = attrs.Factory(list)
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
    """Gathers each trace's records of each kind into row groups."""

    def __init__(self, folder: _Folder) -> None:
        self._folder = folder
        self._held: dict[Header, dict[type[Record], _Held]] = {}
        self._held_bytes = 0

    def add(self, table: Table, header: Header) -> None:
        held = self._held.setdefault(header, {}).setdefault(table.kind, _Held())
        objects = sum(isinstance(column, list) for column in table.columns.values())
        size_bytes = table.size_bytes() + _TABLE_BYTES + objects * table.length * _OBJECT_BYTES
        held.tables.append(table)
        held.records += table.length
        held.size_bytes += size_bytes
        self._held_bytes += size_bytes
        if held.records >= ROW_GROUP_RECORDS:
            self._write(header, table.kind)
        if self._held_bytes > MAX_HELD_BYTES:
            self.shrink(MAX_HELD_BYTES // 2)

    def shrink(self, size_bytes: int) -> None:
        """Write the largest groups, until no more than this is held."""
        keys = [(header, kind) for header, kinds in self._held.items() for kind in kinds]
        keys.sort(key=lambda key: self._held[key[0]][key[1]].size_bytes)
        while self._held_bytes > size_bytes:
            self._write(*keys.pop())

    def end(self, header: Header) -> None:
        for kind in list(self._held.get(header, ())):
            self._write(header, kind)

    def _write(self, header: Header, kind: type[Record]) -> None:
        held = self._held[header].pop(kind)
        if not self._held[header]:
            del self._held[header]
        self._held_bytes -= held.size_bytes
        table = arrow.convert(Table.join(held.tables), header, host=False)
        self._folder.write(header.host, kind.kind, table)


def write(batches: Iterable[Batch], path: str, kinds: Collection[type[Record]]) -> None:
    """Fill the empty folder `path`.

    Each of `kinds` that has no records gets a file without rows, so that a query about it gives
    no rows instead of failing to find a file.
    """
    with contextlib.closing(_Folder(path)) as folder:
        groups = _Groups(folder)
        for batch in batches:
            for table in batch.tables.values():
                groups.add(table, batch.header)
            if batch.end:
                groups.end(batch.header)
                folder.write(batch.header.host, "trace", arrow.describe(batch.header, batch.end))
        groups.shrink(0)
        for kind in kinds:
            if kind.kind not in folder.kinds:
                empty = arrow.convert(Table(kind, 0, {}), NO_HEADER, host=False)
                folder.write(folder.first_host, kind.kind, empty)
        if "trace" not in folder.kinds:
            folder.write(folder.first_host, "trace", arrow.TRACE_SCHEMA.empty_table())
