"""What a reader who starts in mid-trace needs to hear again: who and where things are."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from itertools import count
from typing import Any, NamedTuple

from tracer import records
from tracer.records import Record
from tracer.records.batch import Batch
from tracer.records.header import Header

MAX_BYTES = 2 << 20  # of each of the two ranks below, as columns would hold them

# Of one process's records of one kind, the last with each key stands.
_KEYS: dict[type[Record], Callable[[Any], Hashable]] = {
    records.Process: lambda record: None,
    records.HostSettings: lambda record: frozenset(record.settings or ()),
    records.Notice: lambda record: record.text,
    records.TaskName: lambda record: record.tid,
    records.Mapping: lambda record: record.address,
    records.CodeObjectLoad: lambda record: record.code_object_id,
    records.KernelSymbol: lambda record: record.descriptor_address,
}
KINDS = tuple(_KEYS)
# Where room is short, these go first.
_DETAILS = (records.TaskName, records.Mapping, records.CodeObjectLoad, records.KernelSymbol)

_Key = tuple[int | None, type[Record], Hashable]


class _Entry(NamedTuple):
    arrival: int
    size_bytes: int
    record: Record


def _key(record: Record) -> _Key:
    return getattr(record, "pid", None), type(record), _KEYS[type(record)](record)


def _size(record: Record) -> int:
    size = 64
    for name in record.__slots__:  # type: ignore[attr-defined]
        value = getattr(record, name, None)
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, dict):
            size += len(str(value))
    return size


class _Shelf:
    """Entries within `MAX_BYTES`, of which the oldest make way."""

    def __init__(self) -> None:
        self.entries: OrderedDict[_Key, _Entry] = OrderedDict()
        self._by_pid: dict[int | None, set[_Key]] = {}
        self._size_bytes = 0

    def put(self, key: _Key, entry: _Entry) -> None:
        self.remove(key)
        self.entries[key] = entry
        self._by_pid.setdefault(key[0], set()).add(key)
        self._size_bytes += entry.size_bytes
        while self._size_bytes > MAX_BYTES:
            self.remove(next(iter(self.entries)))

    def remove(self, key: _Key) -> None:
        if entry := self.entries.pop(key, None):
            self._size_bytes -= entry.size_bytes
            self._by_pid[key[0]].remove(key)
            if not self._by_pid[key[0]]:
                del self._by_pid[key[0]]

    def remove_process(self, pid: int) -> None:
        for key in list(self._by_pid.get(pid, ())):
            self.remove(key)


class Context:
    """The descriptive records of one trace that still hold."""

    def __init__(self) -> None:
        self._main, self._details = _Shelf(), _Shelf()
        self._arrivals = count()

    def learn(self, batch: Batch) -> None:
        for record in batch.records(*KINDS, records.ProcessExit, records.CodeObjectUnload):
            if isinstance(record, records.CodeObjectUnload):
                self._details.remove((record.pid, records.CodeObjectLoad, record.code_object_id))
            elif isinstance(record, records.ProcessExit):
                self._forget(record.pid)
            else:
                if isinstance(record, records.Process) and self._is_reused(record):
                    self._forget(record.pid)
                entry = _Entry(next(self._arrivals), _size(record), record)
                self._shelf(record).put(_key(record), entry)

    def knows(self, record: Record) -> bool:
        entry = self._shelf(record).entries.get(_key(record)) if type(record) in _KEYS else None
        return entry is not None and entry.record == record

    def batch(self, header: Header, max_bytes: int) -> Batch:
        """As much as fits, preferring processes to their details and new to old, in its order."""
        chosen = []
        for shelf in self._main, self._details:
            for entry in reversed(shelf.entries.values()):
                if entry.size_bytes <= max_bytes:
                    max_bytes -= entry.size_bytes
                    chosen.append(entry)
        return Batch([entry.record for entry in sorted(chosen)], header=header)

    def _shelf(self, record: Record) -> _Shelf:
        return self._details if isinstance(record, _DETAILS) else self._main

    def _is_reused(self, process: records.Process) -> bool:
        entry = self._main.entries.get(_key(process))
        before = getattr(entry.record, "start_ns", None) if entry else None
        return None not in (before, process.start_ns) and before != process.start_ns

    def _forget(self, pid: int) -> None:
        self._main.remove_process(pid)
        self._details.remove_process(pid)
