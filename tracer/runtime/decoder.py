"""From what was copied out of one process's trace buffer to records. It trusts none of it.

Calls, copies and kernels are entries of one size, so each column is cut out of them with a stride,
and no record is built. Everything else is a message in the log, which messages.py reads.
"""

import struct
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracer.clock import now_ns
from tracer.records import ApiCall, CodeObjectUnload, Copy, Kernel, Lost, Record
from tracer.records.batch import Batch
from tracer.records.schema import fields
from tracer.records.table import Column, Table, Texts
from tracer.runtime.buffer import (
    ENTRY_BYTES,
    ENTRY_TYPES,
    LOST_TYPES,
    Taken,
    code_names,
    cut_column,
)
from tracer.runtime.messages import LOST_KINDS, NO_U32, Messages
from tracer.text import SECOND_NS

MAX_NOTICES = 16
MAX_NOTICE_LENGTH = 500
_MAX_CALL_NAMES = 1024
_MAX_CALL_NUMBER = 4096  # the shim uses none higher
_MAX_LOST = 2**48
_OPEN = 1  # the outcome of an entry that was only begun
# A launch can fail, so a few without a kernel prove nothing about a job whose others we saw.
_MANY_LAUNCHES = 16
_KERNEL_PATIENCE_NS = 2 * SECOND_NS
_NO_KERNELS = (
    "the job launched kernels that kfd-tracer could not see, so unless those launches failed, its "
    "kernels are not measured: run it without other profilers, leave "
    "ROCPROFILER_QUEUE_INTERPOSITION unset, or look for a newer kfd-tracer"
)

# Where each column is in an entry, in bytes. The kinds are in the order of the entries' types.
_SHARED = {"time_ns": 0, "duration_ns": 8, "correlation_id": 16, "tid": 24, "outcome": 34}
_LAYOUTS: dict[type[Record], dict[str, int]] = {
    ApiCall: _SHARED,
    Copy: _SHARED | {"src_gpu_id": 36, "size_bytes": 40, "dst_gpu_id": 48},
    Kernel: _SHARED
    | {"gpu_id": 36, "dispatch_id": 40, "dispatch_ns": 48, "complete_ns": 56, "queue_id": 64},
}
_NAME_AT, _GRID_AT, _WORKGROUP_AT = 28, 72, 84


def _cut(entries: bytes, offset: int, code: str = "I") -> list[int]:
    """Return the number at this offset in each entry. `code` is its type, as for `array`."""
    return array(code, cut_column(entries, offset, array(code).itemsize)).tolist()


def _triples(entries: bytes, offset: int) -> list[tuple[int, ...]]:
    """Return each entry's three dimensions. Equal ones share a tuple, to save memory."""
    triples = list(zip(*(_cut(entries, offset + 4 * axis) for axis in range(3)), strict=True))
    same = {triple: triple for triple in triples}
    return list(map(same.__getitem__, triples))


class _Coding(NamedTuple):
    """Turns the shim's numbers for names into their places in a text column."""

    codes: dict[int, int]
    names: list[str]

    @classmethod
    def of(cls, named: dict[int, str | None]) -> "_Coding":
        places: dict[str, int] = {}
        codes = {}
        for number, name in sorted(named.items()):
            codes[number] = NO_U32 if name is None else places.setdefault(name, len(places))
        return cls(codes, list(places))

    def apply(self, numbers: list[int]) -> Texts:
        return Texts(array("I", map(self.codes.__getitem__, numbers)).tobytes(), self.names)

    def as_table(self) -> bytes:
        """Return the codes of HIP's calls, packed, each at its number."""
        table = array("I", [NO_U32]) * _MAX_CALL_NUMBER
        for number, code in self.codes.items():
            if number < _MAX_CALL_NUMBER:
                table[number] = code
        return table.tobytes()


class Decoder:
    """Decodes what is taken from one process's buffer, in the order in which it was taken.

    `counters` are the profile's names, in its order. `notice` gets what to tell the user.
    """

    def __init__(self, pid: int, counters: Sequence[str], notice: Callable[[str], None]) -> None:
        self._pid = pid
        self._notice = notice
        self._told: set[str] = set()
        self._messages = Messages(pid, counters, self._tell)
        self._lost = [0] * LOST_TYPES
        self._call_coding = _Coding({}, [])
        self._call_table = b""
        self._call_names_coded = 0
        self._has_kernels = False
        self._has_unfinished_kernels = False
        self._launching_since_ns: int | None = None
        self._reported_blind = False

    def decode(self, taken: Taken) -> Batch:
        """Return the records in `taken`, with a `Lost` for whatever is missing."""
        records = self._messages.read(taken.log) + self._losses(taken)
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
        if self._is_blind_to_kernels(taken):
            self._reported_blind = True
            self._tell(_NO_KERNELS)
            records.append(Lost(time_ns=now_ns(), where="runtime", kinds=(Kernel.kind,)))
        if taken.is_last:
            records += self._messages.take_open_ranges()
        # An unload must not come before the kernels that ran from that code.
        unloads = [i for i, record in enumerate(records) if type(record) is CodeObjectUnload]
        split = unloads[-1] if unloads else len(records)
        parts = Batch(records[:split]), Batch.from_tables(tables), Batch(records[split:])
        return Batch.join([part for part in parts if part] or parts[:1])

    def _is_blind_to_kernels(self, taken: Taken) -> bool:
        """Tell whether the job launches kernels that never reach the shim, whatever the cause."""
        if self._reported_blind or not taken.launches:
            self._launching_since_ns = None
            return False
        if self._launching_since_ns is None:
            self._launching_since_ns = now_ns()
        if self._has_unfinished_kernels:  # the later ones are waiting behind those
            return False
        if self._has_kernels:
            return taken.is_last and taken.launches >= _MANY_LAUNCHES
        if taken.is_last:
            return True
        # A first launch can take long, while HIP loads its code.
        waited_ns = now_ns() - self._launching_since_ns
        return taken.launches >= _MANY_LAUNCHES and waited_ns > _KERNEL_PATIENCE_NS

    def _table(self, kind: type[Record], entries: bytes) -> Table:
        length = len(entries) // ENTRY_BYTES
        columns: dict[str, Column] = {
            name: cut_column(entries, offset, fields(kind)[name].width)
            for name, offset in _LAYOUTS[kind].items()
        }
        columns["pid"] = struct.pack("i", self._pid) * length
        if kind is ApiCall:
            columns["name"] = self._call_names(entries)
        if kind is Kernel:
            columns["name"] = self._kernel_names(_cut(entries, _NAME_AT))
            columns["grid"] = _triples(entries, _GRID_AT)
            columns["workgroup"] = _triples(entries, _WORKGROUP_AT)
            self._has_kernels = True
            if _OPEN in _cut(entries, _SHARED["outcome"], "h"):
                self._has_unfinished_kernels = True
        return Table(kind, length, columns)

    def _kernel_names(self, numbers: list[int]) -> Texts:
        named = {number: self._messages.names.get(number) for number in set(numbers)}
        return _Coding.of(named).apply(numbers)

    def _call_names(self, entries: bytes) -> Texts:
        """Keep to one coding if we can: batches with the same names are joined without decoding."""
        if self._call_names_coded == self._messages.call_names_learned:
            codes = code_names(entries, self._call_table)
            if codes is not None:
                return Texts(codes, self._call_coding.names)
        numbers = _cut(entries, _NAME_AT)
        present = set(numbers)
        if len(self._call_coding.codes) < _MAX_CALL_NAMES:
            present.update(self._call_coding.codes)
        names = self._messages.names
        self._call_coding = _Coding.of({n: names.get(n, f"unknown_{n}") for n in present})
        self._call_table = self._call_coding.as_table()
        self._call_names_coded = self._messages.call_names_learned
        return self._call_coding.apply(numbers)

    def _losses(self, taken: Taken) -> list[Record]:
        found: list[Record] = []
        for kinds, before, total in zip(LOST_KINDS, self._lost, taken.lost, strict=True):
            if total != before:
                count = total - before if 0 < total - before < _MAX_LOST else None
                found.append(Lost(time_ns=now_ns(), where="runtime", count=count, kinds=kinds))
        if taken.lost[:ENTRY_TYPES] != self._lost[:ENTRY_TYPES]:
            self._tell(
                "the job's trace buffer was full, so some of its calls, copies or kernels are "
                "missing: raise --runtime-buffer"
            )
        if taken.lost[ENTRY_TYPES:] != self._lost[ENTRY_TYPES:]:
            self._tell(
                "the job made ranges, allocations or other notes faster than kfd-tracer could "
                "take them, so some are missing: leave it a free CPU core, or use fewer ranges"
            )
        self._lost = taken.lost
        if taken.unreadable:  # half written when the job was killed, or overwritten
            kinds = tuple(kind.kind for kind in _LAYOUTS)
            found.append(
                Lost(time_ns=now_ns(), where="runtime", count=taken.unreadable, kinds=kinds)
            )
        return found

    def _tell(self, text: str) -> None:
        text = text[:MAX_NOTICE_LENGTH]
        if len(self._told) < MAX_NOTICES and text not in self._told:
            self._told.add(text)
            self._notice(text)
