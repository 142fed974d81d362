"""From what was copied out of one process's trace buffer to records. It trusts none of it."""

import contextlib
import struct
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracer.clock import now_ns
from tracer.records import (
    ApiCall,
    CodeObjectLoad,
    CodeObjectUnload,
    Copy,
    DispatchCounters,
    Kernel,
    KernelSymbol,
    Lost,
    Record,
)
from tracer.records.batch import Batch
from tracer.records.schema import fields
from tracer.records.table import Column, Table, Texts
from tracer.runtime.buffer import ENTRY_BYTES, LOST_TYPES, Taken
from tracer.text import decode

MAX_TEXT = 16384
MAX_NAME_BYTES = 64 << 20  # of one process, counting _NAME_OVERHEAD for each
MAX_NOTICES = 16
_NAME_OVERHEAD = 200
_MAX_CALLS = 1024
_NO_U32, _NO_U64, _MAX_NS, _MAX_LOST = 2**32 - 1, 2**64 - 1, 2**61, 2**48
_MESSAGE = struct.Struct("=IHH")

# Where each column is in an entry.
_SHARED = {"time_ns": 0, "duration_ns": 8, "correlation_id": 16, "tid": 24, "outcome": 34}
_LAYOUTS: dict[type[Record], dict[str, int]] = {
    ApiCall: _SHARED,
    Copy: _SHARED | {"src_gpu_id": 36, "size_bytes": 40, "dst_gpu_id": 48},
    Kernel: _SHARED
    | {"gpu_id": 36, "dispatch_id": 40, "dispatch_ns": 48, "complete_ns": 56, "queue_id": 64},
}
_NAME_AT, _GRID_AT, _WORKGROUP_AT = 28, 72, 84
_LOST_KINDS = (
    *((kind.kind,) for kind in (ApiCall, Copy, Kernel, DispatchCounters)),
    (CodeObjectLoad.kind, CodeObjectUnload.kind),
)
_ALL_KINDS = (*(kind for kinds in _LOST_KINDS for kind in kinds), KernelSymbol.kind)


def _cut(entries: bytes, offset: int, code: Any = "I") -> "memoryview[int]":
    numbers = memoryview(entries).cast(code)
    return numbers[offset // numbers.itemsize :: ENTRY_BYTES // numbers.itemsize]


def _triples(entries: bytes, offset: int) -> list[tuple[int, ...]]:
    triples = list(zip(*(_cut(entries, offset + 4 * axis) for axis in range(3)), strict=True))
    same = {triple: triple for triple in triples}
    return list(map(same.__getitem__, triples))


def _below(limit: int, number: int) -> int | None:
    return number if number < limit else None


def _must_be_below(limit: int, number: int) -> int:
    if number >= limit:
        raise ValueError("out of range")
    return number


class _Coding(NamedTuple):
    """From the shim's numbers for names to their places in a text column."""

    codes: dict[int, int]
    names: list[str]

    def apply(self, numbers: "memoryview[int]") -> Texts:
        codes = list(map(self.codes.__getitem__, numbers.tolist()))
        return Texts(array("I", codes).tobytes(), self.names)


class Decoder:
    """`counters` are the profile's names, in its order. `notice` gets what to tell the user."""

    def __init__(self, pid: int, counters: Sequence[str], notice: Callable[[str], None]) -> None:
        self._pid = pid
        self._counters = counters
        self._notice = notice
        self._told: set[str] = set()
        self._lost = [0] * LOST_TYPES
        self._names: dict[int, str] = {}
        self._name_bytes = 0
        self._call_coding = _Coding({}, [])
        self._names_in: dict[int, list[int]] = {}  # by code object
        self._unloaded_names: deque[int] = deque()
        # By type: how many words come before the text, and who takes them.
        self._handlers: dict[int, tuple[int, Callable[..., Record | None]]] = {
            1: (0, self._tell),
            2: (1, self._call_name),
            3: (5, self._load),
            4: (2, self._unload),
            5: (6, self._symbol),
            6: (10 + len(counters), self._dispatch_counters),
        }

    def decode(self, taken: Taken) -> Batch:
        records = self._read_log(taken.log) + self._losses(taken)
        if taken.forked:
            self._tell(
                "a forked child used the ROCm runtime that its parent had started, and is not "
                "traced: start workers with exec or spawn, or fork before using the GPU"
            )
        tables = [
            self._table(kind, entries)
            for kind, entries in zip(_LAYOUTS, taken.entries, strict=True)
            if entries
        ]
        # An unload must not come before the kernels that ran from that code.
        unloads = [i for i, record in enumerate(records) if type(record) is CodeObjectUnload]
        split = unloads[-1] if unloads else len(records)
        parts = Batch(records[:split]), Batch.from_tables(tables), Batch(records[split:])
        return Batch.join([part for part in parts if part] or parts[:1])

    def _table(self, kind: type[Record], entries: bytes) -> Table:
        length = len(entries) // ENTRY_BYTES
        columns: dict[str, Column] = {
            name: _cut(entries, offset, fields(kind)[name].code).tobytes()
            for name, offset in _LAYOUTS[kind].items()
        }
        columns["pid"] = struct.pack("i", self._pid) * length
        if kind is not Copy:
            columns["name"] = self._texts(_cut(entries, _NAME_AT), kind is Kernel)
        if kind is Kernel:
            columns["grid"] = _triples(entries, _GRID_AT)
            columns["workgroup"] = _triples(entries, _WORKGROUP_AT)
        return Table(kind, length, columns)

    def _texts(self, numbers: "memoryview[int]", is_kernel: bool) -> Texts:
        # There are few calls, and batches with one list of names are joined without decoding.
        if not is_kernel:
            with contextlib.suppress(KeyError):
                return self._call_coding.apply(numbers)
        present = set(numbers)
        if not is_kernel and len(self._call_coding.codes) < _MAX_CALLS:
            present.update(self._call_coding.codes)
        names: dict[str, int] = {}
        codes = {}
        for number in sorted(present):
            name = self._names.get(number, None if is_kernel else f"unknown_{number}")
            codes[number] = _NO_U32 if name is None else names.setdefault(name, len(names))
        coding = _Coding(codes, list(names))
        if not is_kernel:
            self._call_coding = coding
        return coding.apply(numbers)

    def _losses(self, taken: Taken) -> list[Record]:
        found: list[Record] = []
        for kinds, before, total in zip(_LOST_KINDS, self._lost, taken.lost, strict=True):
            if total != before:
                count = total - before if 0 < total - before < _MAX_LOST else None
                found.append(Lost(time_ns=now_ns(), where="runtime", count=count, kinds=kinds))
        self._lost = taken.lost
        if found:
            self._tell(
                "the job's trace buffer was full, so some of its calls, copies or kernels are "
                "missing: raise --runtime-buffer"
            )
        if taken.unreadable:  # half written when the job was killed, or overwritten
            kinds = tuple(kind.kind for kind in _LAYOUTS)
            found.append(
                Lost(time_ns=now_ns(), where="runtime", count=taken.unreadable, kinds=kinds)
            )
        return found

    def _read_log(self, log: bytes | None) -> list[Record]:
        records: list[Record] = []
        at = 0
        try:
            if log is None:
                raise ValueError("no log")
            while at < len(log):
                size, kind, count = _MESSAGE.unpack_from(log, at)
                expected, handle = self._handlers[kind]
                text_at = at + _MESSAGE.size + 8 * count
                if count != expected or not text_at <= at + size <= min(
                    len(log), text_at + MAX_TEXT
                ):
                    raise ValueError("not a message")
                words = struct.unpack_from(f"={count}Q", log, at + _MESSAGE.size)
                if record := handle(*words, decode(log[text_at : at + size])):
                    records.append(record)
                at += size
        except (ValueError, KeyError, struct.error):
            records.append(Lost(time_ns=now_ns(), where="runtime", kinds=_ALL_KINDS))
            self._tell(
                "the job has overwritten its trace buffer, so records are missing or wrong: look "
                "for a stray write in the job"
            )
        return records

    def _tell(self, text: str) -> None:
        if len(self._told) < MAX_NOTICES and text[:500] not in self._told:
            self._told.add(text[:500])
            self._notice(text[:500])

    def _remember(self, number: int, name: str) -> bool:
        if number in self._names:
            return False
        while (needed := self._name_bytes + len(name) + _NAME_OVERHEAD) > MAX_NAME_BYTES:
            if not self._unloaded_names:
                self._tell("the job's kernels have over 64 MiB of names, so the rest have none")
                return False
            self._name_bytes -= (
                len(self._names.pop(self._unloaded_names.popleft())) + _NAME_OVERHEAD
            )
        self._names[number], self._name_bytes = name, needed
        return True

    def _call_name(self, number: int, name: str) -> None:
        self._remember(number, name)
        self._call_coding.codes.pop(number, None)

    def _load(self, time: int, number: int, gpu: int, address: int, size: int, uri: str) -> Record:
        return CodeObjectLoad(
            time_ns=_must_be_below(_MAX_NS, time),
            pid=self._pid,
            code_object_id=_must_be_below(_NO_U64, number),
            gpu_id=_below(_NO_U32, gpu),
            address=_must_be_below(_NO_U64, address),
            size_bytes=_below(_NO_U64, size),
            uri=uri or None,
        )

    def _unload(self, time: int, number: int, _: str) -> Record:
        self._unloaded_names.extend(self._names_in.pop(number, ()))
        return CodeObjectUnload(
            time_ns=_must_be_below(_MAX_NS, time),
            pid=self._pid,
            code_object_id=_must_be_below(_NO_U64, number),
        )

    def _symbol(
        self, time: int, owner: int, number: int, descriptor: int, at: int, size: int, name: str
    ) -> Record:
        if self._remember(number, name):
            self._names_in.setdefault(owner, []).append(number)
        return KernelSymbol(
            time_ns=_must_be_below(_MAX_NS, time),
            pid=self._pid,
            code_object_id=_must_be_below(_NO_U64, owner),
            name=name,
            descriptor_address=_must_be_below(_NO_U64, descriptor),
            address=_below(_NO_U64, at),
            size_bytes=_below(_NO_U64, size),
        )

    def _dispatch_counters(self, *words: Any) -> Record:
        time, duration, queued, seen, number, call, queue, gpu, tid, name, *values, _ = words
        return DispatchCounters(
            time_ns=_must_be_below(_MAX_NS, time),
            duration_ns=_below(_MAX_NS, duration),
            dispatch_ns=_below(_MAX_NS, queued),
            complete_ns=_below(_MAX_NS, seen),
            pid=self._pid,
            tid=_below(2**31, tid),
            dispatch_id=_must_be_below(_NO_U64, number),
            correlation_id=_below(_NO_U64, call),
            queue_id=_below(_NO_U64, queue),
            gpu_id=_below(_NO_U32, gpu),
            name=self._names.get(name),
            counters={
                counter: _must_be_below(2**63, value)
                for counter, value in zip(self._counters, values, strict=True)
            },
        )
