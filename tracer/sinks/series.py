"""Batches folded into Prometheus series, whose number is bounded whatever comes in.

It reads no clock: `now_ns` is given, on this machine's CLOCK_BOOTTIME.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tracer import records
from tracer.kfd.pairing import Pairers
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.text import printable

MAX_SERIES = 100_000
MAX_HOSTS = 4096
MAX_GPUS = 128  # of one host
MAX_PLACES = 16
MAX_PROCESSES = 8192  # of one trace
MAX_LABEL = 64
# Events come before their process is described, and wait this long to learn their job.
PATIENCE_NS = 10**9
# How long a job's series outlive its last process, and a host's its last trace.
KEEP_NS = 600 * 10**9

OTHER, UNKNOWN = "other", "unknown"


class Family(NamedTuple):
    """`labels` follow `host`, and `job_id` where it is `per_job`. `needs` is a kind of event."""

    name: str
    help: str
    labels: tuple[str, ...] = ("gpu_id",)
    needs: str | None = None
    per_job: bool = False


STALLS = Family("kfd_stalls_total", "Stalls that have ended.", needs="queue_evict", per_job=True)
STALL_SECONDS = STALLS._replace(
    name="kfd_stall_seconds_total", help="Time in stalls that have ended, summed over processes."
)
STALL_AGE = STALLS._replace(
    name="kfd_open_stall_age_seconds", help="Age of the oldest stall that is still open, or 0."
)
FAULTS = Family("kfd_page_faults_total", "GPU page faults.", needs="fault_start", per_job=True)
MIGRATED = Family(
    "kfd_migrated_bytes_total",
    "Bytes that the driver set out to move.",
    ("gpu_id", "direction"),
    "migrate_start",
    per_job=True,
)
RESETS = Family("kfd_resets_total", "GPU resets that began.", needs="reset_start")
VM_FAULTS = Family("kfd_vm_faults_total", "Forbidden accesses by a GPU.", needs="vm_fault")
THROTTLES = Family("kfd_throttle_events_total", "Reports of throttling.", needs="throttle")
GAPS = Family("kfd_loss_gaps_total", "Places where records are or may be missing.", ("where",))
LOST = Family("kfd_lost_records_total", "Missing records, where they can be counted.", ("where",))
UP = Family("kfd_tracer_up", "1 while a trace of this host is running.", ())
INFO = Family("kfd_tracer_info", "What the trace can see.", ("version", "coverage"))

_EVENTS = (STALLS, STALL_SECONDS, STALL_AGE, FAULTS, MIGRATED, RESETS, VM_FAULTS, THROTTLES)
_INCIDENTS = {records.ResetStart: RESETS, records.VmFault: VM_FAULTS, records.Throttle: THROTTLES}
# Faults and migrations are only counted, so that a storm costs no pairing.
_FOR_STALLS = (
    *(records.QueueEvict, records.QueueRestore),
    *(records.Lost, records.Dropped, records.ProcessEnd, records.ProcessExit),
)

Key = tuple[Family, tuple[str, ...]]
Values = dict[Key, float]
Group = tuple[dict[str, str], Values]  # the labels that its series share


def _label(text: object) -> str:
    return printable(str(text)[:MAX_LABEL])[:MAX_LABEL]


def _coverage(header: Header) -> str:
    if "kfd" not in header.settings:
        return UNKNOWN
    kfd = header.settings["kfd"]
    return _label(kfd.get("coverage", UNKNOWN)) if isinstance(kfd, dict) else "none"


def _traced(header: Header) -> list[Family]:
    """The families for which silence means zero. Others get a series by their first event."""
    kfd = header.settings.get("kfd")
    kinds = kfd.get("kinds") if isinstance(kfd, dict) else None
    return [f for f in _EVENTS if isinstance(kinds, list | tuple) and f.needs in kinds]


class _Host:
    def __init__(self, labels: dict[str, str]) -> None:
        self.labels = labels
        self.gpus: set[int] = set()
        self.places = {"driver", "sink"}  # of loss
        self.values: dict[str | None, Values] = {None: {}}  # by job
        self.used_ns: dict[str | None, int] = {}

    def gpu(self, gpu_id: int | None) -> str:
        if gpu_id is None:
            return UNKNOWN
        if len(self.gpus) < MAX_GPUS:
            self.gpus.add(gpu_id)
        return str(gpu_id) if gpu_id in self.gpus else OTHER


class _Trace:
    def __init__(self, header: Header, host: _Host) -> None:
        self.header, self.host, self.traced = header, host, _traced(header)
        self.living: dict[int, str] = {}  # each pid's job
        self.exited: dict[int, str] = {}
        self.waiting: dict[int, tuple[int, Values]] = {}
        self.stopped: dict[tuple[int, int], int] = {}  # since when, by pid and GPU

    def job(self, pid: int) -> str:
        return self.living.get(pid) or self.exited.get(pid, UNKNOWN)


def _remember(jobs: dict[int, str], pid: int, job: str) -> None:
    jobs[pid] = job
    if len(jobs) > MAX_PROCESSES:
        del jobs[next(iter(jobs))]


class Series:
    """Past `max_jobs` on a host, or any other bound, counts go to the label value "other"."""

    def __init__(self, max_jobs: int) -> None:
        self._max_jobs = max_jobs
        self._hosts: dict[tuple[str, bool], _Host] = {}
        self._traces: dict[Header, _Trace] = {}
        self._pairers = Pairers()
        self._size = self._now_ns = 0

    def add(self, batch: Batch, now_ns: int) -> None:
        self._now_ns = now_ns
        trace = self._traces.get(batch.header) or self._begin(batch.header)
        for process in batch.records(records.Process):
            self._describe(trace, process)
        self._count_memory(trace, batch)
        self._count_stalls(trace, batch)
        self._count_incidents(trace.host, batch)
        for gone in batch.records(records.ProcessExit):
            if job := trace.living.pop(gone.pid, None):
                _remember(trace.exited, gone.pid, job)
        if batch.end:
            self._end(trace)

    def snapshot(self, now_ns: int, clock: Callable[[Header], int | None]) -> list[Group]:
        """A copy of every series. `clock(header)` is now on that trace's clock, if it is known."""
        self._now_ns = now_ns
        ages: dict[tuple[_Host, str | None], Values] = {}
        for trace in self._traces.values():
            self._settle(trace, now_ns - PATIENCE_NS)
            for job in {None, *trace.living.values()}:
                self._group(trace.host, job)
            for place, key, age in self._ages(trace, clock(trace.header)):
                values = ages.setdefault((trace.host, place), {})
                values[key] = max(values.get(key, 0), age)
        self._expire()
        return [
            (host.labels | ({"job_id": job} if job else {}), values | ages.get((host, job), {}))
            for host in self._hosts.values()
            for job, values in host.values.items()
        ]

    def _begin(self, header: Header) -> _Trace:
        if len(self._traces) >= 4 * MAX_HOSTS:
            self._end(next(iter(self._traces.values())))
        name = _label(header.host or UNKNOWN)
        if (name, header.simulated) not in self._hosts and len(self._hosts) >= MAX_HOSTS:
            name = OTHER
        labels = {"host": name} | ({"simulated": "true"} if header.simulated else {})
        host = self._hosts.setdefault((name, header.simulated), _Host(labels))
        trace = self._traces[header] = _Trace(header, host)
        self._zero(trace, None)
        if isinstance(header.settings.get("kfd"), dict):
            self._count(host, None, (GAPS, ("driver",)), 0)
        self._count(host, None, (GAPS, ("sink",)), 0)
        self._count(host, None, (LOST, ("sink",)), 0)
        self._forget(host.values[None], INFO)
        info = _label(header.tracer_version or UNKNOWN), _coverage(header)
        self._count(host, None, (INFO, info), 1)
        self._count(host, None, (UP, ()), 0)
        host.values[None][UP, ()] = 1
        return trace

    def _end(self, trace: _Trace) -> None:
        self._settle(trace, self._now_ns)
        del self._traces[trace.header]
        if not any(other.host is trace.host for other in self._traces.values()):
            self._group(trace.host, None)[1][UP, ()] = 0
            for values in trace.host.values.values():
                self._forget(values, STALL_AGE)

    def _describe(self, trace: _Trace, process: records.Process) -> None:
        job = _label(process.job or process.container or process.name or UNKNOWN)
        trace.exited.pop(process.pid, None)
        _remember(trace.living, process.pid, job)
        # A counter that is born above zero hides its first rise from Prometheus's rate().
        self._zero(trace, job)
        for key, amount in trace.waiting.pop(process.pid, (0, {}))[1].items():
            self._count(trace.host, job, key, amount)

    def _zero(self, trace: _Trace, job: str | None) -> None:
        gpus = {trace.host.gpu(gpu.gpu_id) for gpu in trace.header.gpus}
        for family in trace.traced:
            endings = [("to_gpu",), ("to_host",)] if family is MIGRATED else [()]
            for gpu in sorted(gpus) if family.per_job == (job is not None) else ():
                for ending in endings:
                    self._count(trace.host, job, (family, (gpu, *ending)), 0)

    def _count_memory(self, trace: _Trace, batch: Batch) -> None:
        if table := batch.tables.get(records.FaultStart):
            rows = zip(table.numbers("pid"), table.numbers("gpu_id"), strict=True)
            for (pid, gpu_id), count in Counter(rows).items():
                self._charge(trace, pid, (FAULTS, (trace.host.gpu(gpu_id),)), count)
        if table := batch.tables.get(records.MigrateStart):
            columns = map(table.numbers, ("pid", "src_gpu_id", "dst_gpu_id", "size_bytes"))
            for (pid, source, target, size), count in Counter(zip(*columns, strict=True)).items():
                labels = trace.host.gpu(target or source), "to_gpu" if target else "to_host"
                self._charge(trace, pid, (MIGRATED, labels), size * count)

    def _count_stalls(self, trace: _Trace, batch: Batch) -> None:
        for paired in self._pairers.feed(batch.only(_FOR_STALLS)):
            if paired.header is not trace.header:
                continue
            for record in paired.records(records.QueueEvict, records.Stall):
                place = record.pid, record.gpu_id
                if not isinstance(record, records.Stall):
                    trace.stopped.setdefault(place, record.time_ns or 0)
                elif trace.stopped.pop(place, None) is not None and record.duration_ns is not None:
                    gpu = (trace.host.gpu(record.gpu_id),)
                    self._charge(trace, record.pid, (STALLS, gpu), 1)
                    self._charge(trace, record.pid, (STALL_SECONDS, gpu), record.duration_ns / 1e9)

    def _count_incidents(self, host: _Host, batch: Batch) -> None:
        for kind, family in _INCIDENTS.items():
            for gpu_id in batch.tables[kind].values("gpu_id") if kind in batch.tables else ():
                self._count(host, None, (family, (host.gpu(gpu_id),)), 1)
        losses = [(lost.where, lost.count) for lost in batch.records(records.Lost)]
        losses += [("driver", dropped.count) for dropped in batch.records(records.Dropped)]
        for where, count in losses:
            if len(host.places) < MAX_PLACES:
                host.places.add(_label(where))
            labels = (_label(where) if _label(where) in host.places else OTHER,)
            self._count(host, None, (GAPS, labels), 1)
            if count is not None:
                self._count(host, None, (LOST, labels), max(count, 0))

    def _charge(self, trace: _Trace, pid: int, key: Key, amount: float) -> None:
        if pid in trace.living or (pid not in trace.waiting and len(trace.waiting) >= 1024):
            self._count(trace.host, trace.job(pid), key, amount)
        else:
            values = trace.waiting.setdefault(pid, (self._now_ns, {}))[1]
            values[key] = values.get(key, 0) + amount

    def _settle(self, trace: _Trace, until_ns: int) -> None:
        for pid in [pid for pid, (since_ns, _) in trace.waiting.items() if since_ns <= until_ns]:
            for key, amount in trace.waiting.pop(pid)[1].items():
                self._count(trace.host, trace.job(pid), key, amount)

    def _ages(self, trace: _Trace, time_ns: int | None) -> Iterator[tuple[str | None, Key, float]]:
        for (pid, gpu_id), since_ns in trace.stopped.items() if time_ns is not None else ():
            key: Key = STALL_AGE, (trace.host.gpu(gpu_id),)
            job, key = self._count(trace.host, trace.job(pid), key, 0)
            yield job, key, max((time_ns or 0) - since_ns, 0) / 1e9

    def _group(self, host: _Host, job: str | None) -> tuple[str | None, Values]:
        if job not in host.values:
            named = len(host.values.keys() - {None, OTHER})
            job = job if named < self._max_jobs and self._size < MAX_SERIES else OTHER
        host.used_ns[job] = self._now_ns
        return job, host.values.setdefault(job, {})

    def _count(
        self, host: _Host, job: str | None, key: Key, amount: float
    ) -> tuple[str | None, Key]:
        """Add to a series, and return the one that it was."""
        job, values = self._group(host, job)
        family, labels = key
        if key not in values and self._size >= MAX_SERIES and family.needs:
            key = family, (OTHER, *labels[1:])
        self._size += key not in values
        values[key] = values.get(key, 0) + amount
        return job, key

    def _forget(self, values: Values, family: Family) -> None:
        for key in [key for key in values if key[0] is family]:
            del values[key]
            self._size -= 1

    def _expire(self) -> None:
        for name, host in list(self._hosts.items()):
            for job, used_ns in list(host.used_ns.items()):
                if self._now_ns - used_ns > KEEP_NS:
                    self._size -= len(host.values.pop(job))
                    del host.used_ns[job]
            if None not in host.values:
                self._size -= sum(map(len, self._hosts.pop(name).values.values()))
