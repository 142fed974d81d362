"""The log that the ROCm runtime writes under `HSA_SVM_PROFILE`, as the driver's events.

The runtime rewords each event, and loses some of it. It names no process, so the events get pid 0.
It names a GPU by its index, so GPU n gets the id n + 1, since 0 is system memory.

It also writes a retry just as it writes a restore. Of several in a row, only the last can have
restarted the queues: one for each eviction that is open. So those are held back until the next
eviction on that GPU, or the end, shows that no more follow.
"""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TypeVar

import attrs

from tracer import records
from tracer.logs.boots import recordings_of
from tracer.logs.lines import line_at, lines_with, visible
from tracer.records import Record
from tracer.records.batch import Batch
from tracer.records.header import End, Header
from tracer.records.kfd import (
    EVICT_TRIGGERS,
    MIGRATE_TRIGGERS,
    UNMAP_TRIGGERS,
    Access,
    EvictTrigger,
    Resolution,
)
from tracer.text import decode, plural

KEYWORD = b"HMM"
FORMAT = "svm-profile"
BATCH = 8192

_SIZE_LIMIT = 1 << 32  # the runtime keeps a range's size in 32 bits
_MAX_NESTING = 64
_MAX_ADDRESS = 2**64 - 1

_GPU = r"GPU(\d{1,3})\(\w{1,18}\)"
_AGENT = rf"(?:CPU|{_GPU})"
_RANGE = r"\[(0x[0-9a-f]{1,16}|0|\(nil\)), (0x[0-9a-f]{1,16})\]"
_EVENT = re.compile(r"HMM event: (\d{1,18}) (\w+) (.*)")
_MOVE = re.compile(rf"(\w+) {_AGENT}->{_AGENT} {_RANGE}")
_FAULT = re.compile(rf"(\w+) {_GPU} (\d{{1,20}})")
_QUEUE = re.compile(rf"(?:(\w+) )?{_GPU}")
_UNMAP = re.compile(rf"(\w+) {_GPU} {_RANGE}")

_Trigger = TypeVar("_Trigger", bound=str)

_ACCESSES: dict[str, Access] = {"Read": "read", "Write": "write"}
_RESOLUTIONS: dict[str, Resolution] = {"Migration": "migrated", "Map": "updated"}
_KINDS = (
    *("migrate_start", "migrate_end", "fault_start", "fault_end"),
    *("queue_evict", "queue_restore", "unmap"),
)
_LIMITS = (
    "an HSA_SVM_PROFILE log names no process, so it shows as pid 0, and its GPU0 as GPU 1. It "
    "does not say what the driver dropped, and sizes wrap at 4 GiB: kfd-tracer record has all that"
)


@attrs.define
class _Queues:
    """The open evictions of one GPU, and the restores that may be the ones that end them."""

    depth: int = 0
    restores: deque[records.QueueRestore] = attrs.field(factory=deque)


class SvmProfile:
    """Takes blocks of whole lines. `recognised` says that one of them was the runtime's."""

    def __init__(self, name: str, beside: Sequence[Header]) -> None:
        self.recognised = False
        self.header = Header(
            target="log", settings={"file": name, "format": FORMAT, "kfd": {"kinds": list(_KINDS)}}
        )
        self._beside = beside
        self._pid = 0
        self._gpu_ids: list[int] = []  # by the runtime's index, where a recording tells
        self._records: list[Record] = []
        self._queues: dict[int, _Queues] = {}
        self._latest_ns = 0
        self._has_begun = False
        self._undecoded = 0

    @property
    def is_full(self) -> bool:
        """Whether enough records have gathered to be worth a batch."""
        return len(self._records) >= BATCH

    @property
    def is_waiting(self) -> bool:
        """Whether a restore is held back."""
        return any(queues.restores for queues in self._queues.values())

    def feed(self, block: bytes) -> None:
        """Take the next lines."""
        for start in lines_with(block, [KEYWORD]):
            text = decode(visible(line_at(block, start)[0][:1024])).strip()
            event = _EVENT.search(text)
            if not event:  # such as the runtime's own complaint that it could not read
                if self.recognised:
                    self._keep_undecoded(self._latest_ns, text)
                continue
            time_ns = int(event[1])
            if not self.recognised:
                self._begin(time_ns)
            self._latest_ns = max(self._latest_ns, time_ns)
            try:
                self._add(time_ns, event[2], event[3])
            except (ValueError, KeyError):
                self._keep_undecoded(time_ns, text)

    def _keep_undecoded(self, time_ns: int, text: str) -> None:
        self._undecoded += 1
        self._records.append(records.Unknown(time_ns=time_ns, text=text))

    def _begin(self, time_ns: int) -> None:
        """Join a recording of one process that was running then. Both count from boot."""
        self.recognised = True
        found = recordings_of(None, self._beside)
        if len(found) == 1 and found[0].pid and (found[0].start_ns or 0) <= time_ns:
            recording = found[0]
            self._pid, self._gpu_ids = recording.pid or 0, [gpu.gpu_id for gpu in recording.gpus]
            self.header = attrs.evolve(
                self.header,
                host=recording.host,
                boot_id=recording.boot_id,
                gpus=recording.gpus,
                start_ns=time_ns,
                start_unix_ns=recording.unix_ns(time_ns),
            )
            text = (
                "an HSA_SVM_PROFILE log names no process, so it was taken to be that of pid "
                f"{self._pid}, with every GPU visible to it"
            )
        else:
            text = _LIMITS
        self._records.append(records.Notice(time_ns=time_ns, topic="log", text=text))

    def _gpu_id(self, index: str | None) -> int:
        if index is None:
            return 0
        return self._gpu_ids[int(index)] if int(index) < len(self._gpu_ids) else int(index) + 1

    def _add(self, time_ns: int, name: str, detail: str) -> None:
        """Decode one event. Raises ValueError or KeyError for what is not in a known form."""
        if name in ("MIGRATE_START", "MIGRATE_END"):
            trigger, source, target, first, last = _groups(_MOVE, detail)
            address, size_bytes = _extent(first, last)
            move = records.MigrateStart if name == "MIGRATE_START" else records.MigrateEnd
            self._records.append(
                move(
                    time_ns=time_ns,
                    pid=self._pid,
                    address=address,
                    size_bytes=size_bytes,
                    src_gpu_id=self._gpu_id(source),
                    dst_gpu_id=self._gpu_id(target),
                    trigger=_trigger(trigger, MIGRATE_TRIGGERS),
                )
            )
        elif name in ("PAGE_FAULT_START", "PAGE_FAULT_END"):
            self._records.append(self._fault(time_ns, name, detail))
        elif name == "UNMAP_FROM_GPU":
            trigger, gpu, first, last = _groups(_UNMAP, detail)
            address, size_bytes = _extent(first, last)
            self._records.append(
                records.Unmap(
                    time_ns=time_ns,
                    pid=self._pid,
                    gpu_id=self._gpu_id(gpu),
                    address=address,
                    size_bytes=size_bytes,
                    trigger=_trigger(trigger, UNMAP_TRIGGERS),
                )
            )
        elif name == "QUEUE_EVICTION":
            trigger, gpu = _groups(_QUEUE, detail)
            self._evict(time_ns, self._gpu_id(gpu), _trigger(trigger or "", EVICT_TRIGGERS))
        elif name == "QUEUE_RESTORE":
            self._restore(time_ns, self._gpu_id(_groups(_QUEUE, detail)[1]))
        else:
            raise ValueError(name)

    def _fault(self, time_ns: int, name: str, detail: str) -> Record:
        how, gpu, address = _groups(_FAULT, detail)
        if int(address) > _MAX_ADDRESS:
            raise ValueError(address)
        who = {"time_ns": time_ns, "pid": self._pid, "gpu_id": self._gpu_id(gpu)}
        if name == "PAGE_FAULT_START":
            return records.FaultStart(address=int(address), access=_ACCESSES[how], **who)
        return records.FaultEnd(address=int(address), resolution=_RESOLUTIONS[how], **who)

    def _evict(self, time_ns: int, gpu_id: int, trigger: EvictTrigger) -> None:
        queues = self._queues.setdefault(gpu_id, _Queues())
        self._release(queues)
        queues.depth = min(queues.depth + 1, _MAX_NESTING)
        self._records.append(
            records.QueueEvict(time_ns=time_ns, pid=self._pid, gpu_id=gpu_id, trigger=trigger)
        )

    def _restore(self, time_ns: int, gpu_id: int) -> None:
        queues = self._queues.setdefault(gpu_id, _Queues())
        queues.restores.append(records.QueueRestore(time_ns=time_ns, pid=self._pid, gpu_id=gpu_id))
        if len(queues.restores) > max(queues.depth, 1):
            self._records.append(attrs.evolve(queues.restores.popleft(), rescheduled=True))

    def _release(self, queues: _Queues) -> None:
        queues.depth = max(queues.depth - len(queues.restores), 0)
        self._records += queues.restores
        queues.restores.clear()

    def settle(self) -> None:
        """Take the restores that are held back to be real."""
        for queues in self._queues.values():
            self._release(queues)

    def gap(self) -> None:
        """Note that lines are missing here."""
        self.settle()
        self._records.append(records.Lost(time_ns=self._latest_ns, where="file"))

    def take(self) -> Iterator[Batch]:
        """Yield the records that are ready."""
        if not self._records:
            return
        if not self._has_begun:
            self._has_begun = True
            yield Batch(header=self.header)
        ready, self._records = self._records, []
        yield Batch(ready, header=self.header)

    def finish(self, *, complete: bool) -> Iterator[Batch]:
        """Yield the rest, and the end of the trace."""
        self.settle()
        yield from self.take()
        yield Batch(header=self.header, end=End(time_ns=self._latest_ns, complete=complete))

    def take_warning(self, name: str) -> str | None:
        """Return a line about the events of this file that could not be decoded."""
        count, self._undecoded = self._undecoded, 0
        if not count:
            return None
        return f"{name}: kept {plural(count, 'event')} that we cannot decode as 'unknown'"


def _groups(pattern: re.Pattern[str], detail: str) -> tuple[str, ...]:
    found = pattern.fullmatch(detail)
    if not found:
        raise ValueError(detail)
    return found.groups()


def _trigger(word: str, triggers: tuple[_Trigger, ...]) -> _Trigger:
    for trigger in triggers:
        if trigger == word.lower():
            return trigger
    raise ValueError(word)


def _extent(first: str, last: str) -> tuple[int, int]:
    """Return the address and size of a range that is given by its first and its last byte."""
    address = 0 if first == "(nil)" else int(first, 16)
    return address, (int(last, 16) - address) % _SIZE_LIMIT + 1
