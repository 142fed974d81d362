"""What a reader who starts in mid-trace needs to hear again: who and where things are."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from itertools import count
from typing import Any, NamedTuple

from tracer import records
from tracer.records import Record, roles
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.schema import fields

MAX_BYTES = 2 << 20  # of the processes, and as much of their details, as columns would hold them

# Of one process's records of one kind, the last with each key stands.
_KEYS: dict[type[Record], Callable[[Any], Hashable]] = {
    records.Process: lambda record: None,
    records.HostSettings: lambda record: frozenset(record.settings or ()),
    records.Notice: lambda record: record.text,
    records.TaskName: lambda record: record.tid,
    records.Mapping: lambda record: record.address,
    records.CodeObjectLoad: lambda record: record.code_object_id,
    records.KernelSymbol: lambda record: record.descriptor_address,
    records.Allocation: lambda record: record.address,
}
KINDS = tuple(_KEYS)
# Where room is short, these go first.
_DETAILS = frozenset(KINDS) - {records.Process, records.HostSettings, records.Notice}
_RECORD_BYTES = 64  # about what one takes, besides its texts


class _Key(NamedTuple):
    pid: int | None
    kind: type[Record]
    detail: Hashable


class _Entry(NamedTuple):
    arrival: int
    size_bytes: int
    record: Record


def _key(record: Record) -> _Key:
    return _Key(getattr(record, "pid", None), type(record), _KEYS[type(record)](record))


def _size(record: Record) -> int:
    size = _RECORD_BYTES
    for name in fields(type(record)):
        value = getattr(record, name)
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, dict):
            size += len(str(value))
        elif isinstance(value, tuple):
            size += 8 * len(value)
    return size


class _Bounded:
    """Entries within `MAX_BYTES`, of which the oldest make way."""

    def __init__(self) -> None:
        self.entries: OrderedDict[_Key, _Entry] = OrderedDict()
        self._by_pid: dict[int | None, set[_Key]] = {}
        self._size_bytes = 0

    def put(self, key: _Key, entry: _Entry) -> None:
        self.remove(key)
        self.entries[key] = entry
        self._by_pid.setdefault(key.pid, set()).add(key)
        self._size_bytes += entry.size_bytes
        while self._size_bytes > MAX_BYTES:
            self.remove(next(iter(self.entries)))

    def remove(self, key: _Key) -> None:
        entry = self.entries.pop(key, None)
        if entry is not None:
            self._size_bytes -= entry.size_bytes
            self._by_pid[key.pid].remove(key)
            if not self._by_pid[key.pid]:
                del self._by_pid[key.pid]

    def remove_process(self, pid: int) -> None:
        for key in list(self._by_pid.get(pid, ())):
            self.remove(key)


class Context:
    """The descriptive records of one trace that still hold."""

    def __init__(self) -> None:
        self._main, self._details = _Bounded(), _Bounded()
        self._arrivals = count()

    def learn(self, batch: Batch) -> None:
        """Take in a batch's context, and forget what it ends."""
        for record in batch.records(*roles.CONTEXT, records.ProcessExit):
            if isinstance(record, records.CodeObjectUnload):
                self._details.remove(
                    _Key(record.pid, records.CodeObjectLoad, record.code_object_id)
                )
            elif isinstance(record, records.Free):
                self._details.remove(_Key(record.pid, records.Allocation, record.address))
            elif isinstance(record, records.ProcessExit):
                self._forget(record.pid)
            else:
                if isinstance(record, records.Process) and self._is_reused(record):
                    self._forget(record.pid)
                entry = _Entry(next(self._arrivals), _size(record), record)
                self._home(record).put(_key(record), entry)

    def knows(self, record: Record) -> bool:
        """Say whether this very record is held."""
        if type(record) not in _KEYS:
            return False
        entry = self._home(record).entries.get(_key(record))
        return entry is not None and entry.record == record

    def batch(self, header: Header, max_bytes: int) -> Batch:
        """Return as much as fits, preferring processes to their details and new to old."""
        chosen = []
        for held in self._main, self._details:
            for entry in reversed(held.entries.values()):
                if entry.size_bytes <= max_bytes:
                    max_bytes -= entry.size_bytes
                    chosen.append(entry)
        return Batch([entry.record for entry in sorted(chosen)], header=header)

    def _home(self, record: Record) -> _Bounded:
        return self._details if type(record) in _DETAILS else self._main

    def _is_reused(self, process: records.Process) -> bool:
        entry = self._main.entries.get(_key(process))
        before = getattr(entry.record, "start_ns", None) if entry else None
        return None not in (before, process.start_ns) and before != process.start_ns

    def _forget(self, pid: int) -> None:
        self._main.remove_process(pid)
        self._details.remove_process(pid)
