"""A PyTorch profiler trace as one of our traces: marks, HIP calls, kernels and copies.

Nothing can be given out until the whole file has been read. The time that its timestamps count
from may be its last value, and a kernel's process, thread and size are only in the event of the
call that launched it, which may lie a gigabyte away. So the events wait in a temporary SQLite
database, which has no name and a small cache. At the end it joins them and sorts them by time.
"""

import contextlib
import re
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from tracer.errors import InputError
from tracer.logs.torch_json import Damaged, Event, EventParser, recognises
from tracer.records import ApiCall, Copy, Kernel, Mark, Process, Record
from tracer.records.batch import Batch
from tracer.records.header import End, Header
from tracer.text import plural

__all__ = ["TorchTrace", "recognises"]

BATCH_RECORDS = 4096
MAX_NAME_LENGTH = 4096
MAX_PROCESSES = 4096

_MARK, _CALL, _KERNEL, _COPY = range(4)
# By the event's category in lower case. Old versions have the shorter names.
_CATEGORIES = {
    "user_annotation": _MARK,
    **dict.fromkeys(["cuda_runtime", "cuda_driver", "runtime"], _CALL),
    **dict.fromkeys(["kernel", "gpu_memset", "memset"], _KERNEL),
    **dict.fromkeys(["gpu_memcpy", "memcpy"], _COPY),
}
# Operators are not kept, but they show which process this is, and when it was profiled.
_OPERATORS = ("cpu_op", "operator", "python_function")
_STEP = re.compile(r"(ProfilerStep)#([0-9]{1,18})")
_DIRECTION = re.compile(r"\b([HDAP])to([HDAP])\b")
# These take their grid in work-items. Every other launch counts workgroups.
_LAUNCHES_IN_WORK_ITEMS = ("hipExtModuleLaunchKernel", "hipHccModuleLaunchKernel")

_NS_PER_US = 1000
_MAX_NS = 2**62 - 1  # so that a time and a duration can be added in 64 bits
_MAX_ID = 2**31 - 1
# A file with no base time counts from 1970 if its times are later than this, in September 2001.
_EARLIEST_UNIX_NS = 10**18


class _Row(NamedTuple):
    """An event as it waits in the database. `grid` and `block` are numbers joined by spaces."""

    category: int
    time_ns: int
    duration_ns: int
    name: str
    pid: int | None
    tid: int
    correlation: int | None
    stream: int | None
    size_bytes: int | None
    grid: str | None
    block: str | None


_WIDTH = len(_Row._fields)
# Each event, and beside a kernel or copy the call that started it.
_JOINED = f"""
    select event.*, call.* from events event
    left join events call on event.category >= {_KERNEL} and call.rowid = (
        select rowid from events where category = {_CALL} and correlation = event.correlation)
    order by event.time_ns, event.duration_ns desc
"""


class TorchTrace:
    """Reads one file. Call `feed` with its bytes, and take all the batches from `finish`.

    `name` is the file's, for messages. Afterwards `complete` says whether it was whole, and
    `problems` has a line for each thing that was wrong. Both methods may raise InputError.
    """

    def __init__(self, name: str) -> None:
        self.complete = True
        self.problems: list[str] = []
        self._name = name
        self._parser = EventParser()
        self._first_ns = _MAX_NS
        self._last_ns = 0
        self._pids: dict[int, None] = {}  # those that ran on the CPU, in order
        self._process_names: dict[int, str] = {}
        self._unreadable = 0
        with self._using_database():
            self._database = sqlite3.connect("", check_same_thread=False)
            self._close = weakref.finalize(self, self._database.close)
            self._database.execute("pragma journal_mode = off")
            self._database.execute(f"create table events ({', '.join(_Row._fields)})")

    def feed(self, data: bytes) -> None:
        """Take the next bytes of the file, after any decompression."""
        self._store(self._parser.feed(data))

    def finish(self) -> Iterator[Batch]:
        """Yield the trace: its header, its records in the order of their times, and its end."""
        try:
            self._store(self._parser.finish())
            header = self._header()
            self._note_problems(header)
            yield Batch(header=header)
            yield Batch(self._processes(), header=header)
            yield from self._batches(header)
            yield Batch(header=header, end=End(time_ns=self._last_ns, complete=self.complete))
        finally:
            self._close()

    @contextlib.contextmanager
    def _using_database(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise InputError(
                f"cannot sort the events of {self._name} in a temporary file ({error})",
                remedy="set TMPDIR to a folder that has room for them",
            ) from None

    def _store(self, events: Iterable[Event]) -> None:
        if not self.complete:
            return
        rows = []
        try:
            for event in events:
                row = self._row(event)
                if row is not None:
                    rows.append(row)
        except Damaged:
            self.complete = False
        with self._using_database():
            self._database.executemany(f"insert into events values (?{',?' * (_WIDTH - 1)})", rows)

    def _row(self, event: Event) -> _Row | None:
        """Learn what an event says of the whole trace, and return it if it becomes a record."""
        name = _text(event.get("name"))
        pid = _integer(event.get("pid"), _MAX_ID)
        if event.get("ph") == "M" and name == "process_name":
            if pid is not None and len(self._process_names) < MAX_PROCESSES:
                self._process_names[pid] = _text(event.get("label"))
            return None
        label = _text(event.get("cat")).lower()
        category = _CATEGORIES.get(label)
        if event.get("ph") != "X" or (category is None and label not in _OPERATORS):
            return None
        if category is None and _STEP.fullmatch(name):  # where old versions put their steps
            category = _MARK
        is_on_cpu = category not in (_KERNEL, _COPY)  # on a GPU, `pid` is the device's number
        time_ns, duration_ns = _nanoseconds(event.get("ts")), _nanoseconds(event.get("dur"))
        if time_ns is None or duration_ns is None or (is_on_cpu and pid is None):
            self._unreadable += 1
            return None
        self._first_ns = min(self._first_ns, time_ns)
        self._last_ns = max(self._last_ns, time_ns + duration_ns)
        if is_on_cpu and pid is not None and len(self._pids) < MAX_PROCESSES:
            self._pids[pid] = None
        if category is None:
            return None
        return _Row(
            category=category,
            time_ns=time_ns,
            duration_ns=duration_ns,
            name=name,
            pid=pid,
            tid=_integer(event.get("tid"), _MAX_ID) or 0,
            correlation=_integer(event.get("correlation")),
            stream=_integer(event.get("stream")),
            size_bytes=_integer(event.get("bytes", event.get("size"))),
            grid=_dimensions(event.get("grid")),
            block=_dimensions(event.get("block")),
        )

    def _header(self) -> Header:
        if not self._pids and not self.complete:
            raise InputError(
                f"{self._name} starts like a PyTorch trace, but is damaged before its first event",
                remedy="export it from the profiler again",
            )
        if not self._pids:
            raise InputError(
                f"{self._name} is JSON, but holds no event of PyTorch's profiler",
                remedy="give a file from torch.profiler's export_chrome_trace",
            )
        facts = self._parser.facts
        base_ns = _integer(facts.get("baseTimeNanoseconds"), _MAX_NS)
        if base_ns is None and self._first_ns >= _EARLIEST_UNIX_NS:
            base_ns = 0
        return Header(
            target="torch",
            host=_text(facts.get("host_name")) or None,
            pid=next(iter(self._pids)),
            start_ns=self._first_ns,
            start_unix_ns=None if base_ns is None else base_ns + self._first_ns,
            settings={"file": self._name, "end_ns": self._last_ns, "rank": self._rank()},
        )

    def _note_problems(self, header: Header) -> None:
        if not self.complete:
            self.problems.append(
                f"{self._name} is cut off or damaged, so only the events before that are used: "
                "export it from the profiler again"
            )
        if self._unreadable:
            self.complete = False
            self.problems.append(
                f"{self._name} has {plural(self._unreadable, 'event')} with no valid time or "
                "process, which cannot be used: export it from the profiler again"
            )
        if header.start_unix_ns is None:
            self.problems.append(
                f"{self._name} does not say when it was made (baseTimeNanoseconds), so it cannot "
                "be lined up with a recording: give the whole file, as the profiler wrote it"
            )

    def _rank(self) -> int | None:
        if len(self._pids) > 1:  # a file that was merged from several has only one of their ranks
            return None
        return _integer(self._parser.facts.get("distributedInfo.rank"), _MAX_ID)

    def _processes(self) -> list[Process]:
        names, rank = self._process_names, self._rank()
        return [
            Process(time_ns=self._first_ns, pid=pid, name=names.get(pid) or None, rank=rank)
            for pid in self._pids
        ]

    def _batches(self, header: Header) -> Iterator[Batch]:
        main_pid = next(iter(self._pids))
        with self._using_database():
            self._database.execute(
                f"create index calls on events (correlation) where category = {_CALL}"
            )
            cursor = self._database.execute(_JOINED)
            while joined := cursor.fetchmany(BATCH_RECORDS):
                yield Batch([_record(both, main_pid) for both in joined], header=header)


def _record(joined: tuple[Any, ...], main_pid: int) -> Record:
    event = _Row._make(joined[:_WIDTH])
    call = None if joined[_WIDTH] is None else _Row._make(joined[_WIDTH:])
    span: dict[str, Any] = {
        "time_ns": event.time_ns,
        "duration_ns": event.duration_ns,
        "outcome": "complete",
    }
    if event.category in (_MARK, _CALL):
        span |= {"pid": event.pid, "tid": event.tid}
    elif call:
        span |= {"pid": call.pid, "tid": call.tid}
    else:
        span |= {"pid": main_pid, "tid": 0}

    if event.category == _MARK:
        # Steps share one name, so that each can be compared with the usual step.
        step = _STEP.fullmatch(event.name)
        if step:
            return Mark(name=step[1], values={"number": int(step[2])}, **span)
        return Mark(name=event.name, **span)
    span["correlation_id"] = event.correlation
    if event.category == _CALL:
        return ApiCall(name=event.name, **span)
    if event.category == _COPY:
        return _copy(event, call, span)
    return _kernel(event, call, span)


def _kernel(event: _Row, call: _Row | None, span: dict[str, Any]) -> Kernel:
    launch = call if call and call.grid else event
    grid = tuple(map(int, (launch.grid or "").split()))
    workgroup = tuple(map(int, (launch.block or "").split()))
    if launch.name not in _LAUNCHES_IN_WORK_ITEMS:
        grid = tuple(groups * size for groups, size in zip(grid, workgroup, strict=False))
    return Kernel(
        name=event.name or None,
        gpu_id=None,  # PyTorch numbers the devices that it may use, and the driver has other ids
        queue_id=event.stream or event.tid,
        dispatch_id=event.correlation or 0,
        dispatch_ns=min(call.time_ns, event.time_ns) if call else event.time_ns,
        grid=grid,
        workgroup=workgroup,
        **span,
    )


def _copy(event: _Row, call: _Row | None, span: dict[str, Any]) -> Copy:
    size_bytes = event.size_bytes
    if size_bytes is None and call:
        size_bytes = call.size_bytes
    direction = _DIRECTION.search(event.name)  # as in "Memcpy HtoD", where H is the host
    source, destination = direction.groups() if direction else (None, None)
    return Copy(
        size_bytes=size_bytes,
        src_gpu_id=0 if source == "H" else None,
        dst_gpu_id=0 if destination == "H" else None,
        **span,
    )


def _text(value: object) -> str:
    return value[:MAX_NAME_LENGTH] if isinstance(value, str) else ""


def _integer(value: object, limit: int = _MAX_NS) -> int | None:
    """A number from 0 to `limit`, which some versions write as text. None for anything else."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,19}", value):
        value = int(value)
    if isinstance(value, int | Decimal) and 0 <= value <= limit:
        return int(value)
    return None


def _nanoseconds(microseconds: object) -> int | None:
    if isinstance(microseconds, str) and re.fullmatch(r"[0-9]{1,19}(\.[0-9]{0,19})?", microseconds):
        microseconds = Decimal(microseconds)
    if isinstance(microseconds, int | Decimal) and 0 <= microseconds <= _MAX_NS // _NS_PER_US:
        return round(microseconds * _NS_PER_US)
    return None


def _dimensions(values: list[object] | None) -> str | None:
    numbers = [_integer(value, _MAX_ID) for value in values or ()]
    if not numbers or None in numbers:
        return None
    return " ".join(map(str, numbers))
