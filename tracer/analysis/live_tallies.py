"""What `Live` keeps for each process, GPU and host."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from tracer import records
from tracer.analysis.cause_matching import CauseMatcher
from tracer.analysis.held_time import HeldTime
from tracer.analysis.processes import NO_TIME, Life
from tracer.analysis.report.results import DriverTotals
from tracer.analysis.snapshots import CauseShare, Count, Totals
from tracer.analysis.stall_counting import known_triggers
from tracer.analysis.stall_history import Span, StallHistory, latest_time
from tracer.logs.incidents import Incidents
from tracer.records.batch import Batch
from tracer.records.coverage import DEVICE_FIGURES, PROCESS_FIGURES, Coverage
from tracer.records.header import Header
from tracer.text import MILLISECOND_NS

MAX_GPUS = 1024  # of one host
MAX_TRACES = 4096  # of one host: as many that run, and as many that have ended
MAX_NESTING = 1024  # evictions of one process on one GPU that have not ended
# Finished stalls are remembered so that another GPU's or trace's report of them counts once.
REMEMBERED = 128
INCIDENT_IDS = {"resets": "gpu-reset", "vm_faults": "vm-fault", "throttles": "throttled"}
_DEFAULT_PAGE_SIZE = 4096

OnCount = Callable[[Count], None]


class Reported:
    """Turns totals, which may fall when two stalls prove to be one, into rises, which never do."""

    __slots__ = ("_most", "_on_count")

    def __init__(self, on_count: OnCount | None) -> None:
        self._on_count = on_count
        self._most: dict[Hashable, int] = {}

    def raise_to(self, total: Count) -> None:
        """Tell `on_count` by how much a total is above the most that it has been."""
        if self._on_count is None:
            return
        key = total.gpu_id, total.figure, total.label, total.pci_address
        rise = total.amount - self._most.get(key, 0)
        if rise > 0:
            self._most[key] = total.amount
            self._on_count(total._replace(amount=rise))


class Eviction(NamedTuple):
    """A stop of some queues that no stall has accounted for yet.

    `until_ns` is when its trace ended, after which nobody knows whether it went on.
    """

    time_ns: int
    trigger: str
    trace: Hashable
    until_ns: int | None = None


class Tally:
    """The totals of a process, of a GPU, or of a process on one GPU."""

    __slots__ = ("figures", "history")

    def __init__(self, remembered: int = REMEMBERED) -> None:
        self.history = StallHistory(remembered)
        self.figures: Counter[str] = Counter()

    @property
    def ended(self) -> CauseShare:
        """The stalls that have ended, with or without a length."""
        return CauseShare(self.history.stalls + self.history.unmeasured, self.history.stalled_ns)

    def totals(self, evictions: Sequence[Eviction], now_ns: int | None) -> Totals:
        """Return the totals, with the stall that `evictions` show to be going on."""
        stalls, stalled_ns = self.ended
        since_ns = stopped_ns = None
        if evictions:
            start_ns = min(eviction.time_ns for eviction in evictions)
            now_ns = max(start_ns, now_ns or start_ns)
            union = self.history.union(start_ns, now_ns)
            stalls += union.more_stalls
            stalled_ns += union.more_ns
            since_ns, stopped_ns = union.start_ns, now_ns - union.start_ns
        triggers = dict.fromkeys(eviction.trigger for eviction in evictions)
        return Totals(
            stalls=stalls,
            stalled_ns=stalled_ns,
            unmeasured_stalls=self.history.unmeasured,
            stopped_since_ns=since_ns,
            stopped_ns=stopped_ns,
            triggers=tuple(name for name in triggers if name in known_triggers(triggers)),
            faults=self.figures["faults"],
            migrations=self.figures["migrations"],
            bytes_to_gpu=self.figures["bytes_to_gpu"],
            bytes_to_host=self.figures["bytes_to_host"],
        )


class ProcessTally:
    """All that is kept for one process. `header` is that of a trace that covers it, if any does."""

    def __init__(self, header: Header, on_count: OnCount | None) -> None:
        self.header = header
        self.tally = Tally()
        self.gpus: dict[int, Tally] = {}
        self.has_events = False
        self.last_batch = 0  # the number of the last batch that named it
        self.counters: dict[int, records.ProcessCounters] = {}
        self.causes: dict[str | None, CauseShare] = {}
        self.latest_cause: records.StallCause | None = None
        self.reported = Reported(on_count)
        self.evictions: dict[int, list[Eviction]] = {}  # by GPU
        self._accounted_ns: dict[int, int] = {}  # by GPU: the end of its latest stall
        self._first_counters: dict[int, records.ProcessCounters | None] = {}  # None: from zero

    def is_shown(self, life: Life) -> bool:
        """Return whether a snapshot lists the process. The report lists the same ones."""
        return self.has_events or life.is_shown or bool(self.counters and not life.is_alias)

    def evict(self, event: records.QueueEvict, trace: Hashable) -> None:
        """Note that the queues on one GPU were stopped."""
        if event.time_ns < self._accounted_ns.get(event.gpu_id, NO_TIME):
            return  # another trace has shown the whole stall already
        evictions = self.evictions.setdefault(event.gpu_id, [])
        if len(evictions) < MAX_NESTING:
            evictions.append(Eviction(event.time_ns, event.trigger, trace))

    def restore(self, stall: records.Stall) -> None:
        """Forget the evictions that a stall accounts for. Nesting is the pairer's business."""
        evictions = self.evictions.pop(stall.gpu_id, [])
        if stall.duration_ns is None:
            return  # its end was lost, so it is not known to go on
        end_ns = stall.time_ns + max(stall.duration_ns, 0)
        self._accounted_ns[stall.gpu_id] = max(end_ns, self._accounted_ns.get(stall.gpu_id, end_ns))
        later = [eviction for eviction in evictions if eviction.time_ns > end_ns]
        if later:
            self.evictions[stall.gpu_id] = later

    def end_trace(self, gpu_id: int, trace: Hashable) -> None:
        """Forget the evictions that a trace which has ended left open."""
        others = [found for found in self.evictions.pop(gpu_id, []) if found.trace != trace]
        if others:
            self.evictions[gpu_id] = others

    def stay_stopped(self, gpu_id: int, span: Span) -> None:
        """Show a stall that its trace's end cut off as going on, until time moves past that end."""
        evictions = self.evictions.setdefault(gpu_id, [])
        evictions += (
            Eviction(span.start_ns, name, None, span.end_ns) for name in sorted(span.triggers)
        )
        del evictions[:-MAX_NESTING]

    def read_counters(self, reading: records.ProcessCounters, *, from_zero: bool) -> None:
        """Take a reading. It counts `from_zero` if we have watched the process since it began."""
        self._first_counters.setdefault(reading.gpu_id, reading)
        if from_zero:
            self._first_counters[reading.gpu_id] = None
        latest = self.counters.get(reading.gpu_id)
        if latest is None or (reading.time_ns or 0) >= (latest.time_ns or 0):
            self.counters[reading.gpu_id] = reading

    def driver_by_gpu(self) -> dict[int, DriverTotals]:
        """Return how far the driver's counters have risen on each GPU."""
        page_size = self.header.page_size or _DEFAULT_PAGE_SIZE
        found = {}
        for gpu_id, last in self.counters.items():
            first = self._first_counters[gpu_id]
            found[gpu_id] = DriverTotals(
                stalled_ns=_rise(first, last, "evicted_ms", MILLISECOND_NS),
                faults=_rise(first, last, "faults", 1),
                bytes_to_gpu=_rise(first, last, "pages_in", page_size),
                bytes_to_host=_rise(first, last, "pages_out", page_size),
                agrees=None,
            )
        return found


def _rise(
    first: records.ProcessCounters | None, last: records.ProcessCounters, name: str, unit: int
) -> int | None:
    before, after = (0 if first is None else getattr(first, name)), getattr(last, name)
    if before is None or after is None:
        return None
    return int(max(after - before, 0) * unit)


class Charge(NamedTuple):
    """What one GPU's report added to a process's stalls, while it waits for its cause."""

    life: Life
    process: ProcessTally
    rise: CauseShare


class HostTally:
    """All that is kept for one boot of one host.

    `running` has its traces that have not ended, each with its first and latest time, if any.
    """

    def __init__(self, on_count: OnCount | None) -> None:
        self.gpus: dict[int, Tally] = {}
        self.measured: dict[int, frozenset[str]] = {}  # by GPU
        self.incidents = Incidents()
        self.has_incidents = False
        self.matcher: CauseMatcher[Charge] = CauseMatcher()
        self.running: dict[Hashable, tuple[int, int] | None] = {}
        self.latest_ns: int | None = None
        self.last_batch = 0
        self._reported = Reported(on_count)
        self._ended: list[tuple[int, int]] = []
        self._held: tuple[Hashable, HeldTime] | None = None  # with what it was made for

    def extend(self, trace: Hashable, batch: Batch) -> None:
        """Make a running trace reach over a batch, and end it if the batch does."""
        latest_ns, stretch = latest_time(batch), self.running.get(trace)
        if latest_ns is not None:
            self.latest_ns = latest_ns if self.latest_ns is None else max(self.latest_ns, latest_ns)
            start_ns, end_ns = stretch or (_earliest_time(batch, latest_ns), latest_ns)
            stretch = start_ns, max(end_ns, latest_ns)
        if batch.end is None:
            if trace in self.running or len(self.running) < MAX_TRACES:
                self.running[trace] = stretch
            return
        self.running.pop(trace, None)
        if stretch is not None:
            self._ended.append(stretch)
        if len(self._ended) > MAX_TRACES:
            joined = HeldTime(self._ended)
            self._ended = list(zip(joined.starts, joined.ends, strict=True))[-MAX_TRACES // 2 :]

    def held(self, now_ns: int | None) -> HeldTime:
        """Return the time traced. Where `now_ns` is past all records, running traces reach it."""
        if self._held is None or self._held[0] != (self.last_batch, now_ns):
            running = [stretch for stretch in self.running.values() if stretch is not None]
            if now_ns is not None and now_ns != self.latest_ns:
                running = [(start_ns, now_ns) for start_ns, _ in running]
            self._held = (self.last_batch, now_ns), HeldTime(self._ended + running)
        return self._held[1]

    def gpu(self, gpu_id: int) -> Tally | None:
        """Return a GPU's tally, or None if there are too many."""
        if gpu_id not in self.gpus and len(self.gpus) < MAX_GPUS:
            self.gpus[gpu_id] = Tally()
        return self.gpus.get(gpu_id)

    def report_incidents(self, header: Header) -> None:
        """Tell `on_count` of the incidents that it has not heard of."""
        incidents, raise_to = self.incidents, self._reported.raise_to
        for (id_, address), value in incidents.counts().items():
            raise_to(Count(header, None, None, "incidents", value, id_, address))
        for figure, id_ in INCIDENT_IDS.items():
            on_no_gpu = incidents.count(id_)
            if not on_no_gpu:
                continue
            for gpu_id in self.gpus:
                value = incidents.count(id_, gpu_id)
                raise_to(Count(header, None, gpu_id, figure, value))
                on_no_gpu -= value
            raise_to(Count(header, None, None, figure, on_no_gpu))


def _earliest_time(batch: Batch, latest_ns: int) -> int:
    """Return when a trace began, from its first batch that has a time."""
    if batch.header.start_ns is not None:
        return batch.header.start_ns
    times = (time_ns for table in batch.tables.values() for time_ns in table.numbers("time_ns"))
    return min((time_ns for time_ns in times if time_ns != NO_TIME), default=latest_ns)


def covers(header: Header, life: Life) -> bool:
    """Return whether a trace was given a process's events."""
    return Coverage.of(header).covers(life.pid, life.description)


def measured_on(gpu_id: int, header: Header) -> frozenset[str]:
    """Return the names of the figures that a trace measures on one GPU."""
    coverage = Coverage.of(header)
    figures = PROCESS_FIGURES | DEVICE_FIGURES
    return frozenset(name for name, kind in figures.items() if coverage.measures(kind, gpu_id))
