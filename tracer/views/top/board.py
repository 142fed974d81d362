"""What `top` knows: the live totals as rows, each with its history. No text and no terminal."""

from collections.abc import Callable, Hashable, Iterable

import attrs

from tracer import records
from tracer.analysis.live import Live, LiveGpu, LiveProcess, Totals
from tracer.analysis.processes import NO_TIME, machine_key
from tracer.clock import now_ns
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.views.top.history import Figures, History

MAX_PROCESSES = 1024
MAX_NOTICES = 20
# Which events each figure needs.
_NEEDS = {"stalls": "queue_evict", "faults": "fault_start", "migrations": "migrate_start"}


@attrs.define(kw_only=True)
class Row:
    """A process or a GPU. `known` is what was measured: a subset of `_NEEDS`."""

    subject: LiveProcess | LiveGpu
    history: History
    now_ns: int
    figures: Figures = attrs.field(factory=Figures)
    known: frozenset[str] = frozenset()
    from_counters: bool = False
    vram_bytes: int | None = None
    # The driver's counters as first read, and what they have risen by on each GPU.
    first: dict[int, Figures] = attrs.field(factory=dict)
    risen: dict[int, Figures] = attrs.field(factory=dict)


@attrs.define
class _Clock:
    """One host's time. `offset_ns` takes our clock to the latest that it can be there."""

    start_ns: int
    read_ns: int
    offset_ns: int


def events_known(header: Header, pid: int | None = None) -> frozenset[str]:
    """Which figures this trace has events for: of that process, or of those that it is about."""
    if "kfd" not in header.settings or header.simulated:
        return frozenset(_NEEDS)
    driver = header.settings["kfd"]
    if not isinstance(driver, dict) or driver.get("coverage") == "device":
        return frozenset()
    runtime = header.settings.get("runtime")
    has_children = isinstance(runtime, dict) and runtime.get("children")
    if driver.get("coverage") == "process" and pid not in (None, header.pid) and not has_children:
        return frozenset()
    return _asked(header)


def _asked(header: Header) -> frozenset[str]:
    driver = header.settings.get("kfd")
    kinds = driver.get("kinds") if isinstance(driver, dict) else None
    is_listed = isinstance(kinds, list | tuple)
    return frozenset(
        name for name, kind in _NEEDS.items() if not is_listed or kind in (kinds or ())
    )


def _figures(totals: Totals) -> Figures:
    return Figures(totals.stalled_ns, totals.faults, totals.bytes_to_gpu, totals.bytes_to_host)


def _total(parts: Iterable[Figures]) -> Figures:
    """One stall shows on every GPU, so it counts once."""
    stalled, *others = zip(Figures(), *parts, strict=True)
    return Figures(max(stalled), *map(sum, others))


def _vram(readings: Iterable[records.ProcessCounters]) -> int | None:
    held = [reading.vram_bytes for reading in readings if reading.vram_bytes is not None]
    return sum(held) if held else None


class Board:
    """`is_local` says that the batches are this machine's, now; `joined_late`, that they begin
    in the middle of their traces."""

    def __init__(
        self, *, is_local: bool, joined_late: bool = False, clock: Callable[[], int] = now_ns
    ) -> None:
        self.processes: list[Row] = []
        self.gpus: list[Row] = []
        self.headers: dict[Hashable, Header] = {}
        self.notices: dict[str, None] = {}
        self.activity: records.HostActivity | None = None
        self.losses = self.forgotten = self.elapsed_ns = self.newest_ns = 0
        self._is_local, self._joined_late, self._clock = is_local, joined_late, clock
        self._live = Live(max_processes=MAX_PROCESSES)
        self._clocks: dict[Hashable, _Clock] = {}
        self._rows: dict[Hashable, Row] = {}
        self._records = self._unread = 0

    def add(self, batch: Batch) -> None:
        if self._is_local or self._joined_late:
            self._add(batch)
            return
        # A file goes by faster than frames do, so its history is read off as it passes.
        self._records += len(batch)
        step = self._records // 128 + 1
        for piece in batch.pieces(step):
            self._add(piece)
            self._unread += len(piece)
            if self._unread >= step:
                self.read(ticking=False)

    def _add(self, batch: Batch) -> None:
        self._live.add(batch)
        header, key = batch.header, machine_key(batch.header)
        if key not in self.headers and len(self.headers) >= MAX_PROCESSES:
            self._clocks.pop(oldest := next(iter(self.headers)), None)
            del self.headers[oldest]
        self.headers[key] = header
        columns = [table.numbers("time_ns") for table in batch.tables.values()]
        times = [time for column in columns for time in (column[0], column[-1]) if time != NO_TIME]
        if header.start_ns is not None and not self._joined_late:
            times.append(header.start_ns)
        if times:
            offset_ns = 0 if self._is_local else max(times) - self._clock()
            start_ns = max(times) if self._joined_late else min(times)
            clock = self._clocks.setdefault(key, _Clock(start_ns, start_ns, offset_ns))
            clock.offset_ns = max(clock.offset_ns, offset_ns)
            if self._joined_late and clock.read_ns == clock.start_ns:  # old records are repeated
                clock.start_ns = clock.read_ns = max(clock.start_ns, start_ns)
        for notice in batch.records(records.Notice):
            self.notices[notice.text] = None
            if len(self.notices) > MAX_NOTICES:
                del self.notices[next(iter(self.notices))]
        for activity in batch.records(records.HostActivity):
            self.activity = activity

    def _now(self, header: Header) -> int | None:
        clock = self._clocks.get(machine_key(header))
        return self._clock() + clock.offset_ns if clock else None

    def read(self, *, ticking: bool = True) -> None:
        """Bring the rows up to the present or, if not `ticking`, to the latest record."""
        snapshot = self._live.snapshot(now=self._now if ticking else None)
        self._unread, self.losses = 0, snapshot.losses
        self.forgotten = snapshot.forgotten_processes
        old, self._rows = self._rows, {}
        self.processes = [self._process(old, process) for process in _distinct(snapshot.processes)]
        users: dict[Hashable, list[Row]] = {}
        for row in self.processes:
            for gpu_id in row.risen:
                users.setdefault((machine_key(row.subject.header), gpu_id), []).append(row)
        self.gpus = [self._gpu(old, gpu, users) for gpu in snapshot.gpus]
        for row in self._rows.values():
            if clock := self._clocks.get(machine_key(row.subject.header)):
                clock.read_ns = row.now_ns
        for clock in self._clocks.values():
            if self._is_local and not self._rows:
                clock.read_ns = self._clock()
            self.newest_ns = clock.read_ns
        self.elapsed_ns = max((c.read_ns - c.start_ns for c in self._clocks.values()), default=0)

    def _row(
        self,
        old: dict[Hashable, Row],
        key: Hashable,
        subject: LiveProcess | LiveGpu,
        born_ns: int | None = None,
    ) -> Row:
        now = subject.now_ns or 0
        if (row := old.get(key)) is None:
            clock = self._clocks.get(machine_key(subject.header)) or _Clock(now, now, 0)
            history = History(min(max(clock.start_ns, born_ns or clock.start_ns), now))
            if history.start_ns < clock.read_ns < now:
                history.add(clock.read_ns, Figures())
            row = Row(subject=subject, history=history, now_ns=now)
        row.subject, row.now_ns, self._rows[key] = subject, now, row
        return row

    def _process(self, old: dict[Hashable, Row], process: LiveProcess) -> Row:
        born_ns = process.description.start_ns if process.description else None
        row = self._row(old, process.key, process, born_ns)
        is_new = born_ns is not None and born_ns == row.history.start_ns
        page_size = process.header.page_size or 4096
        for gpu_id, reading in process.counters.items():
            counted = Figures(
                (reading.evicted_ms or 0) * 10**6,
                reading.faults or 0,
                (reading.pages_in or 0) * page_size,
                (reading.pages_out or 0) * page_size,
            )
            first = row.first.setdefault(gpu_id, Figures() if is_new else counted)
            row.risen[gpu_id] = Figures(
                *(max(a - b, 0) for a, b in zip(counted, first, strict=True))
            )
        row.vram_bytes = _vram(process.counters.values()) if process.exit_ns is None else None
        row.figures = _figures(process.totals)
        has_events = any(row.figures) or process.totals.stalls
        row.known = (
            _asked(process.header) if has_events else events_known(process.header, process.pid)
        )
        row.from_counters = not row.known and bool(process.counters)
        if row.from_counters:
            row.figures, row.known = _total(row.risen.values()), _counted(process.counters.values())
        row.history.add(min(row.now_ns, process.exit_ns or row.now_ns), row.figures)
        return row

    def _gpu(self, old: dict[Hashable, Row], gpu: LiveGpu, users: dict[Hashable, list[Row]]) -> Row:
        key = machine_key(gpu.header), gpu.gpu_id
        row, its = self._row(old, key, gpu), users.get(key, [])
        subjects = [user.subject for user in its if isinstance(user.subject, LiveProcess)]
        row.vram_bytes = _vram(p.counters[gpu.gpu_id] for p in subjects if p.exit_ns is None)
        row.figures, row.known = _figures(gpu.totals), events_known(gpu.header)
        row.from_counters = not row.known and bool(its)
        if row.from_counters:  # the counters do not say whether two processes' stalls overlap
            row.figures = _total(user.risen[gpu.gpu_id] for user in its)._replace(stalled_ns=0)
            row.known = _counted(p.counters[gpu.gpu_id] for p in subjects) - {"stalls"}
        row.history.add(row.now_ns, row.figures)
        return row


def _counted(readings: Iterable[records.ProcessCounters]) -> frozenset[str]:
    return frozenset(
        name
        for reading in readings
        for name, value in zip(
            _NEEDS, (reading.evicted_ms, reading.faults, reading.pages_in), strict=True
        )
        if value is not None
    )


def _distinct(processes: list[LiveProcess]) -> Iterable[LiveProcess]:
    """A container's process is known by the host's pid until its events carry its own."""
    found: dict[Hashable, LiveProcess] = {}
    for process in processes:
        who, key = process.description, process.key
        if who and who.start_ns is not None and who.namespace_pid is not None:
            same = machine_key(process.header), who.start_ns, who.namespace_pid, who.cgroup
            rival = found.get(same)
            if rival is None or process.pid == who.namespace_pid:
                found[same] = process
            if rival is None or who.namespace_pid in (process.pid, rival.pid):
                continue
        found[key] = process
    return found.values()
