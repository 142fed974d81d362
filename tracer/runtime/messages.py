"""From the messages in one process's log to records. It trusts none of them.

A message has a type, some 64-bit words, and then text: see shim/ring.h. Most give one record.
Those that name a HIP function or a kernel also fill `names`, where entries find them by number.
"""

import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracer.clock import now_ns
from tracer.records import (
    Allocation,
    ApiCall,
    CodeObjectLoad,
    CodeObjectUnload,
    Copy,
    DispatchCounters,
    Free,
    Kernel,
    KernelSymbol,
    Lost,
    Mapping,
    Mark,
    Record,
)
from tracer.records.base import Outcome
from tracer.records.runtime import MEMORY_KINDS
from tracer.text import decode

MAX_TEXT = 16384
MAX_FRAMES = 16
MAX_NAME_BYTES = 64 << 20  # of one process, counting _NAME_OVERHEAD for each
MAX_OPEN_RANGES = 16384
NO_U32, NO_U64 = 2**32 - 1, 2**64 - 1
# The kinds that are missing, for each of the shim's types of loss.
LOST_KINDS = (
    (ApiCall.kind,),
    (Copy.kind,),
    (Kernel.kind,),
    (DispatchCounters.kind,),
    (CodeObjectLoad.kind, CodeObjectUnload.kind),
    (Mark.kind,),
    (Allocation.kind, Free.kind),
)
_ALL_KINDS = (*(kind for kinds in LOST_KINDS for kind in kinds), KernelSymbol.kind)
_NAME_OVERHEAD = 200
_MAX_NS, _MAX_TID, _MAX_VALUE = 2**61, 2**31, 2**63
_INSTANT = 0  # the id of a range that has no end
_START = struct.Struct("=IHH")  # a message's size in bytes, its type and its number of words

_Words = tuple[int, ...]


class _Type(NamedTuple):
    """How to read one type of message."""

    read: Callable[[_Words, str], Record | None]
    words: int
    has_stack: bool = False  # then up to MAX_FRAMES more words follow


class _OpenRange(NamedTuple):
    time_ns: int
    tid: int
    name: str


def _below(limit: int, number: int) -> int | None:
    return number if number < limit else None


def _must_be_below(limit: int, number: int) -> int:
    if number >= limit:
        raise ValueError("out of range")
    return number


class Messages:
    """Reads one process's log.

    `counters` are the profile's names, in its order. `tell` gets what to tell the user.
    """

    def __init__(self, pid: int, counters: Sequence[str], tell: Callable[[str], None]) -> None:
        self.names: dict[int, str] = {}
        self.call_names_learned = 0  # rises whenever a HIP function is named
        self._pid = pid
        self._counters = counters
        self._tell = tell
        self._name_bytes = 0
        self._names_in: dict[int, list[int]] = {}  # by code object
        self._unloaded_names: deque[int] = deque()
        self._open_ranges: dict[int, _OpenRange] = {}  # by id, oldest first
        self._types = {
            1: _Type(self._notice, 0),
            2: _Type(self._call_name, 1),
            3: _Type(self._load, 5),
            4: _Type(self._unload, 2),
            5: _Type(self._symbol, 6),
            6: _Type(self._dispatch_counters, 10 + len(counters)),
            7: _Type(self._unseen, 2),
            8: _Type(self._range_begin, 3),
            9: _Type(self._range_end, 2),
            10: _Type(self._allocation, 6, has_stack=True),
            11: _Type(self._free, 3, has_stack=True),
            12: _Type(self._mapping, 4),
        }

    def read(self, log: bytes | None) -> list[Record]:
        """Return the log's records. From the first senseless message on, the rest is one loss."""
        records: list[Record] = []
        try:
            if log is None:
                raise ValueError("no log")
            self._read_into(records, log)
        except (ValueError, LookupError, struct.error):
            records.append(Lost(time_ns=now_ns(), where="runtime", kinds=_ALL_KINDS))
            self._tell(
                "the job has overwritten its trace buffer, so records are missing or wrong: look "
                "for a stray write in the job"
            )
        return records

    def take_open_ranges(self) -> list[Record]:
        """Return the ranges that have not ended, once no more messages will come."""
        marks = [self._mark(begun, None, "open") for begun in self._open_ranges.values()]
        self._open_ranges.clear()
        return marks

    def _read_into(self, records: list[Record], log: bytes) -> None:
        at = 0
        while at < len(log):
            size, number, count = _START.unpack_from(log, at)
            expected = self._types[number]
            most = expected.words + MAX_FRAMES if expected.has_stack else expected.words
            text_at, end = at + _START.size + 8 * count, at + size
            if not expected.words <= count <= most:
                raise ValueError("the wrong number of words")
            if not text_at <= end <= min(len(log), text_at + MAX_TEXT):
                raise ValueError("the wrong size")
            words = struct.unpack_from(f"={count}Q", log, at + _START.size)
            record = expected.read(words, decode(log[text_at:end]))
            if record is not None:
                records.append(record)
            at = end

    def _remember(self, number: int, name: str) -> bool:
        """Keep a name if it is new and there is room, forgetting those of unloaded code first."""
        if number in self.names:
            return False
        size = len(name) + _NAME_OVERHEAD
        while self._name_bytes + size > MAX_NAME_BYTES:
            if not self._unloaded_names:
                self._tell("the job's kernels have over 64 MiB of names, so the rest have none")
                return False
            forgotten = self.names.pop(self._unloaded_names.popleft())
            self._name_bytes -= len(forgotten) + _NAME_OVERHEAD
        self.names[number] = name
        self._name_bytes += size
        return True

    def _notice(self, _: _Words, text: str) -> None:
        self._tell(text)

    def _unseen(self, words: _Words, _: str) -> Record:
        time_ns, lost_type = words
        kinds: tuple[str, ...] = LOST_KINDS[lost_type]
        if kinds == (ApiCall.kind,):  # allocations come from calls
            kinds += (Allocation.kind, Free.kind)
        return Lost(time_ns=_must_be_below(_MAX_NS, time_ns), where="runtime", kinds=kinds)

    def _call_name(self, words: _Words, name: str) -> None:
        self._remember(words[0], name)
        self.call_names_learned += 1

    def _load(self, words: _Words, uri: str) -> Record:
        time_ns, code_object_id, gpu_id, address, size_bytes = words
        return CodeObjectLoad(
            time_ns=_must_be_below(_MAX_NS, time_ns),
            pid=self._pid,
            code_object_id=_must_be_below(NO_U64, code_object_id),
            gpu_id=_below(NO_U32, gpu_id),
            address=_must_be_below(NO_U64, address),
            size_bytes=_below(NO_U64, size_bytes),
            uri=uri or None,
        )

    def _unload(self, words: _Words, _: str) -> Record:
        time_ns, code_object_id = words
        self._unloaded_names.extend(self._names_in.pop(code_object_id, ()))
        return CodeObjectUnload(
            time_ns=_must_be_below(_MAX_NS, time_ns),
            pid=self._pid,
            code_object_id=_must_be_below(NO_U64, code_object_id),
        )

    def _symbol(self, words: _Words, name: str) -> Record:
        time_ns, code_object_id, name_number, descriptor_address, address, size_bytes = words
        if self._remember(name_number, name):
            self._names_in.setdefault(code_object_id, []).append(name_number)
        return KernelSymbol(
            time_ns=_must_be_below(_MAX_NS, time_ns),
            pid=self._pid,
            code_object_id=_must_be_below(NO_U64, code_object_id),
            name=name,
            descriptor_address=_must_be_below(NO_U64, descriptor_address),
            address=_below(NO_U64, address),
            size_bytes=_below(NO_U64, size_bytes),
        )

    def _dispatch_counters(self, words: _Words, _: str) -> Record:
        time_ns, duration_ns, dispatch_ns, complete_ns = words[:4]
        dispatch_id, correlation_id, queue_id, gpu_id, tid, name_number, *values = words[4:]
        return DispatchCounters(
            time_ns=_must_be_below(_MAX_NS, time_ns),
            duration_ns=_below(_MAX_NS, duration_ns),
            dispatch_ns=_below(_MAX_NS, dispatch_ns),
            complete_ns=_below(_MAX_NS, complete_ns),
            pid=self._pid,
            tid=_below(_MAX_TID, tid),
            dispatch_id=_must_be_below(NO_U64, dispatch_id),
            correlation_id=_below(NO_U64, correlation_id),
            queue_id=_below(NO_U64, queue_id),
            gpu_id=_below(NO_U32, gpu_id),
            name=self.names.get(name_number),
            counters={
                counter: _must_be_below(_MAX_VALUE, value)
                for counter, value in zip(self._counters, values, strict=True)
            },
        )

    def _mark(self, begun: _OpenRange, duration_ns: int | None, outcome: Outcome) -> Record:
        return Mark(
            time_ns=begun.time_ns,
            pid=self._pid,
            tid=begun.tid,
            name=begun.name,
            duration_ns=duration_ns,
            outcome=outcome,
        )

    def _range_begin(self, words: _Words, name: str) -> Record | None:
        time_ns, tid, range_id = words
        begun = _OpenRange(_must_be_below(_MAX_NS, time_ns), _must_be_below(_MAX_TID, tid), name)
        if range_id == _INSTANT:
            return self._mark(begun, 0, "complete")
        self._open_ranges[range_id] = begun
        if len(self._open_ranges) <= MAX_OPEN_RANGES:
            return None
        oldest = self._open_ranges.pop(next(iter(self._open_ranges)))
        return self._mark(oldest, None, "orphaned")

    def _range_end(self, words: _Words, _: str) -> Record | None:
        time_ns, range_id = words
        begun = self._open_ranges.pop(range_id, None)
        if begun is None:  # it began before the runtime did, or its loss was counted
            return None
        return self._mark(
            begun, max(_must_be_below(_MAX_NS, time_ns) - begun.time_ns, 0), "complete"
        )

    def _allocation(self, words: _Words, _: str) -> Record:
        time_ns, tid, address, size_bytes, memory, gpu_id = words[:6]
        return Allocation(
            time_ns=_must_be_below(_MAX_NS, time_ns),
            pid=self._pid,
            tid=_must_be_below(_MAX_TID, tid),
            address=_must_be_below(NO_U64, address),
            size_bytes=_must_be_below(NO_U64, size_bytes),
            memory=MEMORY_KINDS[memory],
            gpu_id=_below(NO_U32, gpu_id),
            stack=_stack(words[6:]),
        )

    def _free(self, words: _Words, _: str) -> Record:
        time_ns, tid, address = words[:3]
        return Free(
            time_ns=_must_be_below(_MAX_NS, time_ns),
            pid=self._pid,
            tid=_must_be_below(_MAX_TID, tid),
            address=_must_be_below(NO_U64, address),
            stack=_stack(words[3:]),
        )

    def _mapping(self, words: _Words, text: str) -> Record:
        time_ns, address, size_bytes, offset_bytes = words
        build_id, _, path = text.partition(" ")
        return Mapping(
            time_ns=_must_be_below(_MAX_NS, time_ns),
            pid=self._pid,
            address=_must_be_below(NO_U64, address),
            size_bytes=_must_be_below(NO_U64, size_bytes),
            offset_bytes=_below(NO_U64, offset_bytes),
            permissions="r-xp",
            path=path or None,
            build_id=build_id or None,
        )


def _stack(frames: _Words) -> _Words:
    _must_be_below(_MAX_VALUE, max(frames, default=0))
    return frames
