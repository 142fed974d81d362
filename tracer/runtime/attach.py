"""A running process's code objects, read from the list that its runtime keeps for debuggers.

Nothing is injected and the process is not stopped. Its memory may change under us or hold anything,
so every walk is bounded and a list counts only when two readings agree.
"""

import contextlib
import os
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

from tracer.clock import now_ns
from tracer.errors import UnavailableError, from_os_error
from tracer.records import CodeObjectLoad, CodeObjectUnload, Record
from tracer.text import decode

MAX_OBJECTS = 16384
_MAX_URI = 16384
_SYMBOL = b"_amdgpu_r_debug"
_SHORT_TEXT = 256
_LISTING_ATTEMPTS = 20
_MAX_ADDRESS = 2**63
_ELF_MAGIC = 0x464C457F
_SEGMENT_BYTES, _TAG_BYTES, _SYMBOL_BYTES = 56, 16, 24
# Far more than a real library has, so that a damaged one cannot keep us reading.
_MAX_SEGMENTS, _MAX_TAGS, _MAX_BUCKET, _MAX_SYMBOLS = 64, 256, 64, 8192
_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_GNU_HASH = 4, 5, 6, 0x6FFFFEF5


class _Unreadable(Exception):
    """The memory is gone, or is not what it should be."""


class _Entry(NamedTuple):
    """One code object in the list. `node` is the address of the list's element."""

    node: int
    address: int
    uri: str


class _Memory:
    """Another process's memory. Every method raises _Unreadable rather than give nonsense."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def _read(self, address: int, size: int) -> bytes:
        try:
            return os.pread(self._fd, size, address)
        except (OSError, OverflowError):
            raise _Unreadable from None

    def unpack(self, layout: str, address: int) -> tuple[int, ...]:
        data = self._read(address, struct.calcsize(layout))
        if len(data) < struct.calcsize(layout):
            raise _Unreadable
        return struct.unpack(layout, data)

    def text(self, address: int) -> bytes:
        data = self._read(address, _SHORT_TEXT)
        if b"\0" not in data:
            data = self._read(address, _MAX_URI)
        return data.partition(b"\0")[0]

    def segments(self, base: int) -> Iterator[tuple[int, ...]]:
        """Yield the type, address and size of each segment of the ELF image at `base`."""
        magic, table, count = self.unpack("<I28xQ16xH", base)
        if magic != _ELF_MAGIC:
            raise _Unreadable
        for number in range(min(count, _MAX_SEGMENTS)):
            yield self.unpack("<I12xQ16xQ", base + table + _SEGMENT_BYTES * number)

    def find_symbol(self, base: int, name: bytes) -> int:
        """Return the address of a symbol that the library at `base` exports."""
        tags = {}
        for kind, address, size in self.segments(base):
            if kind != _PT_DYNAMIC:
                continue
            for number in range(min(size // _TAG_BYTES, _MAX_TAGS)):
                tag, value = self.unpack("<QQ", base + address + _TAG_BYTES * number)
                tags[tag] = value if value >= base else base + value  # glibc relocates them
        if _DT_SYMTAB not in tags or _DT_STRTAB not in tags:
            raise _Unreadable
        for index in self._candidates(tags, name):
            name_at, value = self.unpack("<I4xQ", tags[_DT_SYMTAB] + _SYMBOL_BYTES * index)
            if value and self.text(tags[_DT_STRTAB] + name_at) == name:
                return base + value
        raise _Unreadable

    def _candidates(self, tags: dict[int, int], name: bytes) -> Iterator[int]:
        """Yield the numbers of the symbols that may have this name, by the ELF hash table."""
        if _DT_GNU_HASH in tags:
            digest = 5381
            for byte in name:
                digest = (digest * 33 + byte) & 0xFFFFFFFF
            buckets, _, filter_words = self.unpack("<III", tags[_DT_GNU_HASH])
            bucket = tags[_DT_GNU_HASH] + 16 + 8 * filter_words + 4 * (digest % (buckets or 1))
            (first,) = self.unpack("<I", bucket)
            yield from range(first, first + _MAX_BUCKET)  # a bucket's symbols are adjacent, and few
        elif _DT_HASH in tags:
            yield from range(min(self.unpack("<II", tags[_DT_HASH])[1], _MAX_SYMBOLS))

    def entries(self, debug: int) -> list[_Entry]:
        """Walk the list whose head is at `debug`. It has the layout of glibc's r_debug."""
        found: list[_Entry] = []
        node, changing = self.unpack("<8xQ8xI", debug)
        while node and not changing and len(found) < MAX_OBJECTS:
            address, uri, following = self.unpack("<QQ8xQ", node)
            if address >= _MAX_ADDRESS:
                raise _Unreadable
            found.append(_Entry(node, address, decode(self.text(uri)) if uri else ""))
            node = following
        if node or changing:
            raise _Unreadable
        return found

    def image_size(self, base: int) -> int | None:
        with contextlib.suppress(_Unreadable):
            ends = [at + size for kind, at, size in self.segments(base) if kind == _PT_LOAD]
            return max(ends) if ends and max(ends) < _MAX_ADDRESS else None
        return None


class Watcher:
    """Turns successive readings of one process into loads and unloads."""

    def __init__(self, pid: int) -> None:
        self.has_runtime = False
        self.is_readable = True  # false while readings fail, as one does in the middle of a load
        self._pid = pid
        self._debug: int | None = None
        self._ids: dict[_Entry, int] = {}
        self._last_id = 0

    def poll(self) -> list[Record]:
        """Return what has changed. Raise UnavailableError if we may not look, or it is gone."""
        try:
            # Opened anew each time, because a descriptor does not follow an exec.
            with open(f"/proc/{self._pid}/mem", "rb", buffering=0) as file:
                return self._changes(_Memory(file.fileno()))
        except _Unreadable:
            self._debug, self.is_readable = None, False
            return []
        except (FileNotFoundError, ProcessLookupError):
            raise UnavailableError(
                f"there is no process {self._pid}", remedy="find the job's pid with ps or pgrep"
            ) from None
        except OSError as error:
            what = f"cannot list process {self._pid}'s GPU code"
            if isinstance(error, PermissionError):
                step = "that needs the right to debug it, so use sudo, or launch the job"
                raise UnavailableError(what, remedy=step) from None
            raise from_os_error(UnavailableError, what, error) from None

    def _find_list(self, memory: _Memory) -> int | None:
        with open(f"/proc/{self._pid}/maps", "rb") as maps:
            for line in maps:
                if b"libhsa-runtime64" not in line.rpartition(b"/")[2]:
                    continue
                file_offset = int(line.split()[2], 16)
                if file_offset == 0:
                    return memory.find_symbol(int(line.partition(b"-")[0], 16), _SYMBOL)
        return None

    def _changes(self, memory: _Memory) -> list[Record]:
        self._debug = self._debug or self._find_list(memory)
        self.has_runtime = self._debug is not None
        entries = dict.fromkeys(memory.entries(self._debug) if self._debug else ())
        changed = entries.keys() != self._ids.keys()
        if changed and self._debug and list(entries) != memory.entries(self._debug):
            raise _Unreadable
        self.is_readable = True
        time_ns, pid = now_ns(), self._pid
        records: list[Record] = [
            CodeObjectUnload(time_ns=time_ns, pid=pid, code_object_id=self._ids.pop(entry))
            for entry in list(self._ids)
            if entry not in entries
        ]
        for entry in entries:
            if entry not in self._ids:
                self._last_id += 1
                self._ids[entry] = self._last_id
                records.append(
                    CodeObjectLoad(
                        time_ns=time_ns,
                        pid=pid,
                        code_object_id=self._last_id,
                        gpu_id=None,
                        address=entry.address,
                        size_bytes=memory.image_size(entry.address),
                        uri=entry.uri or None,
                    )
                )
        return records


def unreadable(pid: int) -> UnavailableError:
    """Return the error for a process whose list never makes sense."""
    return UnavailableError(
        f"cannot make sense of process {pid}'s list of GPU code, or it has over {MAX_OBJECTS:,} "
        "objects",
        remedy="launch the job with --runtime instead",
    )


def list_code_objects(pid: int) -> list[CodeObjectLoad]:
    """Return the GPU code that the running process `pid` has loaded now.

    It raises UnavailableError if there is no such process, or we have no right to debug it.
    Each record's `time_ns` is the time of asking, and its `gpu_id` is None.
    """
    watcher = Watcher(pid)
    for _ in range(_LISTING_ATTEMPTS):
        records = watcher.poll()
        if watcher.is_readable:
            return [record for record in records if isinstance(record, CodeObjectLoad)]
        time.sleep(0.01)
    raise unreadable(pid)
