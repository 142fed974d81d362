"""What `top` knows: the live totals as rows, each with its history. No text and no terminal.

The totals, who a pid is and what was measured all come from `Live`. The board adds only time: it
reads the totals for every frame, and keeps those readings for rates and sparklines. A file goes by
much faster than frames do, so its totals are also read as it passes, ever less often.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable

import attrs

from tracer import records
from tracer.analysis.live import Live, LiveGpu, LiveHost, LiveProcess, Snapshot, Totals
from tracer.analysis.processes import NO_TIME
from tracer.analysis.report.results import DriverTotals
from tracer.analysis.stall_history import latest_time
from tracer.clock import now_ns
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.overlap import boot_key
from tracer.views.sites import Sites
from tracer.views.top.clocks import HostClock
from tracer.views.top.history import Figures, History

# A file is a history, in which processes that have exited matter as much as the others.
MAX_LIVE_PROCESSES, MAX_REPLAYED_PROCESSES = 1024, 16384
MAX_HOSTS = 4096
MAX_NOTICES = 20
# A file's totals are read each time that a host's records have grown by one part in this many.
_PARTS = 48
# What a reading costs beside folding a record, for a row that has changed and one that has not.
_RECORDS_PER_ROW, _IDLE_ROWS_PER_RECORD = 4, 32


@attrs.define(kw_only=True)
class Row:
    """A process or a GPU. `known` names those of "stalls", "faults", "migrations" that it has."""

    subject: LiveProcess | LiveGpu
    history: History
    now_ns: int
    born_ns: int | None = None
    observed_ns: int = 0  # for how long it both existed and was traced
    figures: Figures = attrs.field(factory=Figures)
    known: frozenset[str] = frozenset()
    from_counters: bool = False
    vram_bytes: int | None = None


class Board:
    """The rows of `top`. `is_local` says that the batches are this machine's, and of now."""

    def __init__(self, *, is_local: bool, clock: Callable[[], int] = now_ns) -> None:
        self.processes: list[Row] = []
        self.gpus: list[Row] = []
        self.hosts: list[LiveHost] = []
        self.headers: dict[Hashable, Header] = {}
        self.notices: dict[str, None] = {}
        self.activity: records.HostActivity | None = None
        self.sites = Sites()
        self.losses = 0
        self.forgotten = 0
        self.elapsed_ns = 0
        self.newest_ns = 0
        self._is_local, self._own_clock = is_local, clock
        self._live = Live(max_processes=MAX_LIVE_PROCESSES if is_local else MAX_REPLAYED_PROCESSES)
        self._clocks: dict[Hashable, HostClock] = {}
        self._rows: dict[Hashable, Row] = {}
        self._records = Counter[Hashable]()  # of each host
        self._unread = self._rows_last_read = 0

    def add(self, batch: Batch) -> None:
        """Fold a batch into the totals."""
        if self._is_local:
            self._add(batch)
            return
        key = boot_key(batch.header)
        self._records[key] += len(batch)
        step = self._records[key] // _PARTS + 1
        if step > 1:
            cost = (
                _RECORDS_PER_ROW * self._rows_last_read + len(self._rows) // _IDLE_ROWS_PER_RECORD
            )
            step = max(step, cost)
        for piece in batch.pieces(step):
            self._add(piece)
            self._unread += len(piece)
            if self._unread >= step:
                self._read_changes()

    def read(self) -> None:
        """Bring all the rows up to the present."""
        snapshot = self._live.snapshot(now=self._now)
        self.processes, self.gpus = self._update(snapshot)
        self._rows = {_key(row.subject): row for row in self.processes + self.gpus}
        self.hosts, self.losses = snapshot.hosts, snapshot.losses
        self.forgotten = snapshot.forgotten_processes
        for host in snapshot.hosts:
            clock = self._clocks.get(boot_key(host.header))
            if clock and host.now_ns is not None:
                clock.read_at(host.now_ns)
                self.newest_ns = host.now_ns
        for row in self._rows.values():
            clock = self._clocks.get(boot_key(row.subject.header))
            # A trace that is read later may have begun before the row's history does.
            row.observed_ns = clock.held_ns(row.born_ns or 0, row.history.end_ns) if clock else 0
        held_ns: Counter[Hashable] = Counter()  # by host, over all its boots
        for key, clock in self._clocks.items():
            held_ns[self.headers[key].host or key] += clock.held_ns(clock.start_ns, clock.read_ns)
        self.elapsed_ns = max(held_ns.values(), default=0)

    def _read_changes(self) -> None:
        """Add a reading to the histories that have changed, as of their hosts' latest records."""
        processes, gpus = self._update(self._live.snapshot(changed_only=True))
        self._rows_last_read = len(processes)
        for row in processes + gpus:
            clock = self._clocks.get(boot_key(row.subject.header))
            if clock:
                clock.read_ns = row.now_ns
        if len(self._rows) > 2 * MAX_REPLAYED_PROCESSES + len(self.gpus):
            self.read()  # which drops the rows of processes that have been forgotten

    def _add(self, batch: Batch) -> None:
        self._live.add(batch)
        key = boot_key(batch.header)
        if key not in self.headers and len(self.headers) >= MAX_HOSTS:
            oldest = next(iter(self.headers))
            for table in self.headers, self._clocks, self._records:
                table.pop(oldest, None)
        self.headers[key] = batch.header
        self._follow_time(key, batch)
        for notice in batch.records(records.Notice):
            self.notices[notice.text] = None
            if len(self.notices) > MAX_NOTICES:
                del self.notices[next(iter(self.notices))]
        readings = batch.tables.get(records.HostActivity)
        if readings:
            (self.activity,) = readings.slice(readings.length - 1, readings.length).records()

    def _follow_time(self, key: Hashable, batch: Batch) -> None:
        latest_ns = latest_time(batch)
        if latest_ns is None:
            return
        start_ns = batch.header.start_ns
        if start_ns is None:  # a text log does not say
            firsts = (table.numbers("time_ns")[0] for table in batch.tables.values())
            start_ns = min([latest_ns, *(time_ns for time_ns in firsts if time_ns != NO_TIME)])
        if key not in self._clocks:
            self._clocks[key] = HostClock(start_ns)
        clock = self._clocks[key]
        clock.hear(batch, start_ns)
        offset_ns = 0 if self._is_local else latest_ns - self._own_clock()
        if clock.offset_ns is None or offset_ns > clock.offset_ns:
            clock.offset_ns = offset_ns

    def _now(self, header: Header) -> int | None:
        clock = self._clocks.get(boot_key(header))
        if clock is None or clock.offset_ns is None:
            return None
        return self._own_clock() + clock.offset_ns

    def _update(self, snapshot: Snapshot) -> tuple[list[Row], list[Row]]:
        """Give the rows of a snapshot's processes and GPUs its figures, and return those rows."""
        self._unread = 0
        users: dict[Hashable, list[LiveProcess]] = {}
        for process in snapshot.processes:
            for gpu_id in process.driver_by_gpu:
                users.setdefault((boot_key(process.header), gpu_id), []).append(process)
        return (
            [self._process_row(process) for process in snapshot.processes],
            [self._gpu_row(gpu, users.get(_key(gpu), [])) for gpu in snapshot.gpus],
        )

    def _row(self, subject: LiveProcess | LiveGpu, born_ns: int | None = None) -> Row:
        """Return the subject's row, with its history level up to its host's previous reading."""
        now = subject.now_ns or 0
        clock = self._clocks.get(boot_key(subject.header)) or HostClock(now)
        row = self._rows.get(_key(subject))
        if row is None:
            history = History(min(max(clock.start_ns, born_ns or clock.start_ns), now))
            row = self._rows[_key(subject)] = Row(subject=subject, history=history, now_ns=now)
        if row.history.end_ns < clock.read_ns < now:
            row.history.add(clock.read_ns, row.figures)
        row.subject, row.now_ns, row.born_ns = subject, now, born_ns
        return row

    def _process_row(self, process: LiveProcess) -> Row:
        life = process.life
        row = self._row(process, max(life.start_ns or 0, life.since_ns))
        is_alive = process.exit_ns is None
        row.vram_bytes = _vram(process.counters.values()) if is_alive else None
        row.figures, row.known = _of_events(process.totals), process.measured
        row.from_counters = not process.measured and process.driver is not None
        if row.from_counters and process.driver:
            row.figures, row.known = _of_counters([process.driver])
        row.history.add(min(row.now_ns, process.exit_ns or row.now_ns), row.figures)
        return row

    def _gpu_row(self, gpu: LiveGpu, users: list[LiveProcess]) -> Row:
        row = self._row(gpu)
        row.vram_bytes = _vram(user.counters[gpu.gpu_id] for user in users if user.exit_ns is None)
        row.figures = _of_events(gpu.totals)
        row.known = gpu.measured & {"stalls", "faults", "migrations"}
        row.from_counters = not row.known and bool(users)
        if row.from_counters:
            figures, known = _of_counters([user.driver_by_gpu[gpu.gpu_id] for user in users])
            # The counters do not say whether two processes' stalls overlap.
            row.figures, row.known = figures._replace(stalled_ns=0), known - {"stalls"}
        row.history.add(row.now_ns, row.figures)
        return row


def _key(subject: LiveProcess | LiveGpu) -> Hashable:
    if isinstance(subject, LiveProcess):
        return subject.key
    return boot_key(subject.header), subject.gpu_id


def _of_events(totals: Totals) -> Figures:
    return Figures(totals.stalled_ns, totals.faults, totals.bytes_to_gpu, totals.bytes_to_host)


def _of_counters(rises: list[DriverTotals]) -> tuple[Figures, frozenset[str]]:
    """Return the sum of some rises of the driver's counters, and which figures they have."""
    figures = Figures(
        stalled_ns=sum(rise.stalled_ns or 0 for rise in rises),
        faults=sum(rise.faults or 0 for rise in rises),
        bytes_to_gpu=sum(rise.bytes_to_gpu or 0 for rise in rises),
        bytes_to_host=sum(rise.bytes_to_host or 0 for rise in rises),
    )
    known: set[str] = set()
    for rise in rises:
        values = {"stalls": rise.stalled_ns, "faults": rise.faults, "migrations": rise.bytes_to_gpu}
        known.update(name for name, value in values.items() if value is not None)
    return figures, frozenset(known)


def _vram(readings: Iterable[records.ProcessCounters]) -> int | None:
    held = [reading.vram_bytes for reading in readings if reading.vram_bytes is not None]
    return sum(held) if held else None
