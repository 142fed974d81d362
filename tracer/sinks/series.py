"""Batches folded into Prometheus series.

The counting is `analysis.live`'s, so the metrics agree with `top` and the report. This module gives
each rise its labels, and starts at 0 every series for which silence means that nothing happened.
That matters because Prometheus's rate() cannot see the first value of a new series.

It reads no clock: `now_ns` is given, on this machine's CLOCK_BOOTTIME.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tracer import records
from tracer.analysis.live import Count, Live, LiveHost
from tracer.analysis.processes import Life
from tracer.kfd.pairing import Pairers
from tracer.logs import incidents
from tracer.records.batch import Batch
from tracer.records.causes import CAUSES
from tracer.records.coverage import Coverage
from tracer.records.header import Header
from tracer.sinks import families
from tracer.sinks.families import Family
from tracer.sinks.series_table import UNKNOWN, Group, Host, Key, SeriesTable, Values, label
from tracer.text import SECOND_NS

MAX_PROCESSES = 16_384
MAX_TRACES = 16_384
MAX_WAITING = 4096  # processes
# Events come before their process is described, and wait this long to learn their job.
PATIENCE_NS = SECOND_NS

UNPROVEN = "unproven"  # the cause of a stall of which the kernel's probes said nothing

# Faults and migrations are only counted, so that a storm costs no pairing.
_NOT_PAIRED = (records.FaultStart, records.FaultEnd, records.MigrateStart, records.MigrateEnd)
_DIRECTIONS = ("to_gpu", "to_host")
# The incidents that have an event of the driver's. The others are only in the kernel log.
_INCIDENT_EVENTS = {
    "gpu-reset": records.ResetStart,
    "vm-fault": records.VmFault,
    "throttled": records.Throttle,
}


class _Figure(NamedTuple):
    """Where one of `Count`'s figures goes. `labels` follow the first, and `unit` divides it."""

    family: Family
    labels: tuple[str, ...] = ()
    unit: int = 1


_FIGURES = {
    "stalls": _Figure(families.STALLS),
    "stalled_ns": _Figure(families.STALL_SECONDS, unit=SECOND_NS),
    "process_stalled_ns": _Figure(families.CAUSE_SECONDS, unit=SECOND_NS),
    "faults": _Figure(families.FAULTS),
    "bytes_to_gpu": _Figure(families.MIGRATED, ("to_gpu",)),
    "bytes_to_host": _Figure(families.MIGRATED, ("to_host",)),
    "resets": _Figure(families.RESETS),
    "vm_faults": _Figure(families.VM_FAULTS),
    "throttles": _Figure(families.THROTTLES),
    "incidents": _Figure(families.INCIDENTS),
}


class _Waiting(NamedTuple):
    """The counts of a process that has not been described yet."""

    header: Header
    since_ns: int
    values: Values


def _job(process: Life) -> str:
    return label(process.job or process.container or process.name or UNKNOWN)


class Series:
    """Give it unpaired batches, and take a `snapshot` at any time. A host keeps `max_jobs` jobs."""

    def __init__(self, max_jobs: int) -> None:
        self.table = SeriesTable(max_jobs)
        self._live = Live(max_processes=MAX_PROCESSES, on_count=self._count)
        self._pairers = Pairers()
        # Each running trace, and the processes that it has described and not seen exit.
        self._running: dict[Header, dict[Life, None]] = {}
        self._waiting: dict[Life, _Waiting] = {}

    def add(self, batch: Batch, now_ns: int) -> None:
        """Count a batch of any trace."""
        self.table.now_ns = now_ns
        header = batch.header
        if header not in self._running:
            self._begin(header)
        *abandoned, paired = self._pairers.feed(batch.without(_NOT_PAIRED))
        for each in *abandoned, Batch.join([batch.only(_NOT_PAIRED), paired]):
            self._live.add(each)
        for description in batch.records(records.Process):
            process = self._live.processes.of(header, description.pid, description.time_ns)
            self._describe(header, process)
        self._count_losses(self.table.host(header), batch)
        if batch.end:
            self._end(header)

    def snapshot(self, now_ns: int, clock: Callable[[Header], int | None]) -> list[Group]:
        """Return a copy of every series. `clock(header)` is now on that trace's clock, or None."""
        table = self.table
        table.now_ns = now_ns
        open_stalls = list(self._live.open_stalls(now=clock))
        overdue_ns = now_ns - PATIENCE_NS
        self._stop_waiting(
            p for p, waiting in self._waiting.items() if waiting.since_ns <= overdue_ns
        )
        for header in self._running:
            self._forget_exited(header)
            for job in {None, *map(_job, self._running[header])}:
                table.keep(table.host(header), job)
        running_hosts = {header.host for header in self._running}
        table.zero(families.STALL_AGE)
        for stall in open_stalls:
            time_ns = clock(stall.header)
            if stall.header.host in running_hosts and time_ns is not None:
                host = table.host(stall.header)
                key = Key(families.STALL_AGE, (host.gpu(stall.gpu_id),))
                table.raise_to(host, _job(stall.life), key, (time_ns - stall.since_ns) / SECOND_NS)
        for machine in self._live.hosts():
            if machine.header.host in running_hosts:
                self._date_incidents(machine)
        return table.groups()

    # Traces and processes

    def _begin(self, header: Header) -> None:
        if len(self._running) >= MAX_TRACES:
            self._end(next(iter(self._running)))
        self._running[header] = {}
        table, coverage = self.table, Coverage.of(header)
        host = table.host(header)
        zeros = [Key(families.GAPS, ("sink",)), Key(families.LOST, ("sink",))]
        if coverage.kinds is not None:
            zeros.append(Key(families.GAPS, ("driver",)))
        zeros += _measured_on_gpus(header, host, per_job=False)
        zeros += [Key(families.INCIDENTS, (name,)) for name in _measured_incidents(header)]
        for key in zeros:
            table.add(host, None, key, 0)
        table.remove(host, families.INFO)
        info = label(header.tracer_version or UNKNOWN), coverage.scope
        table.add(host, None, Key(families.INFO, info), 1)
        table.raise_to(host, None, Key(families.UP), 1)

    def _end(self, header: Header) -> None:
        self._stop_waiting(p for p, waiting in self._waiting.items() if waiting.header is header)
        del self._running[header]
        host = self.table.host(header)
        if not any(self.table.host(other) is host for other in self._running):
            self.table.remove(host, families.STALL_AGE)
            self.table.remove(host, families.UP)
            self.table.add(host, None, Key(families.UP), 0)

    def _describe(self, header: Header, process: Life) -> None:
        self._running[header][process] = None
        if len(self._running[header]) > 2 * MAX_PROCESSES:
            self._forget_exited(header)
        coverage, host = Coverage.of(header), self.table.host(header)
        if coverage.covers(process.pid, process.description):
            zeros = list(_measured_on_gpus(header, host, per_job=True))
            if coverage.kinds is not None and coverage.measures(records.QueueEvict):
                zeros += [Key(families.CAUSE_SECONDS, (name,)) for name in _causes(header)]
            for key in zeros:
                self.table.add(host, _job(process), key, 0)
        if process in self._waiting:
            self._stop_waiting([process])

    def _forget_exited(self, header: Header) -> None:
        known = self._live.processes.lives
        self._running[header] = {
            process: None
            for process in self._running[header]
            if process.exit_ns is None and process.index in known
        }

    # Counting

    def _count(self, count: Count) -> None:
        if count.figure not in _FIGURES:
            return
        family, more_labels, unit = _FIGURES[count.figure]
        host = self.table.host(count.header)
        if family.labels[0] == "gpu_id":
            key = Key(family, (host.gpu(count.gpu_id), *more_labels))
        elif count.label is None:
            key = Key(family, (UNPROVEN,))
        elif family is families.CAUSE_SECONDS and count.label not in CAUSES:
            key = Key(family, (UNKNOWN,))  # a newer recording's cause, which we know by number
        else:
            key = Key(family, (count.label,))
        process, amount = count.life, count.amount / unit
        if process is None:
            self.table.add(host, None, key, amount)
        elif self._should_wait(process):
            waiting = _Waiting(count.header, self.table.now_ns, {})
            values = self._waiting.setdefault(process, waiting).values
            values[key] = values.get(key, 0) + amount
        else:
            self.table.add(host, _job(process), key, amount)

    def _should_wait(self, process: Life) -> bool:
        has_room = process in self._waiting or len(self._waiting) < MAX_WAITING
        return process.description is None and has_room

    def _stop_waiting(self, processes: Iterable[Life]) -> None:
        for process in list(processes):
            waiting = self._waiting.pop(process)
            for key, amount in waiting.values.items():
                self.table.add(self.table.host(waiting.header), _job(process), key, amount)

    def _count_losses(self, host: Host, batch: Batch) -> None:
        losses = [(lost.where, lost.count) for lost in batch.records(records.Lost)]
        losses += [("driver", dropped.count) for dropped in batch.records(records.Dropped)]
        for where, count in losses:
            labels = (host.place(where),)
            self.table.add(host, None, Key(families.GAPS, labels), 1)
            if count is not None:
                self.table.add(host, None, Key(families.LOST, labels), max(count, 0))

    def _date_incidents(self, machine: LiveHost) -> None:
        host = self.table.host(machine.header)
        for incident in machine.incidents:
            unix_ns = machine.header.unix_ns(incident.end_ns)
            # An incident that may yet turn out to be an ordinary exit has not been counted.
            is_counted = host.values[None].get(Key(families.INCIDENTS, (incident.id,)))
            if unix_ns is not None and is_counted:
                fatal = "true" if incident.is_fatal else "false"
                labels = incident.id, label(incident.pci_address or UNKNOWN), fatal
                key = Key(families.LAST_INCIDENT, labels)
                self.table.raise_to(host, None, key, unix_ns / SECOND_NS)


def _measured_on_gpus(header: Header, host: Host, *, per_job: bool) -> Iterator[Key]:
    """Yield the series of each GPU that this trace would count. A text log does not say which."""
    coverage = Coverage.of(header)
    if coverage.kinds is None:
        return
    for family in families.FAMILIES:
        if family.needs is None or family.labels[0] != "gpu_id" or family.per_job != per_job:
            continue
        for gpu in header.gpus:
            if not coverage.measures(family.needs, gpu.gpu_id):
                continue
            if family is families.MIGRATED:
                yield from (Key(family, (host.gpu(gpu.gpu_id), way)) for way in _DIRECTIONS)
            else:
                yield Key(family, (host.gpu(gpu.gpu_id),))


def _measured_incidents(header: Header) -> Iterator[str]:
    coverage = Coverage.of(header)
    reads_log = _setting(header, "context", "kernel_log")
    for name in incidents.IDS:
        if name in _INCIDENT_EVENTS:
            has_event = coverage.kinds is not None and coverage.measures(_INCIDENT_EVENTS[name])
            # A GPU that sends no event for a fault still logs it. One that cannot tell of its
            # throttling logs nothing either.
            if has_event or (reads_log and name != "throttled"):
                yield name
        elif reads_log and name != "queue-error":  # which only a job's stderr tells of
            yield name


def _causes(header: Header) -> list[str]:
    """Return the causes that this trace can give a stall."""
    if not _setting(header, "causes", "method"):
        return [UNPROVEN]
    return [UNPROVEN, *(cause for cause in CAUSES if cause != "exit")]  # an exit is no stall


def _setting(header: Header, source: str, name: str) -> object:
    settings = header.settings.get(source)
    return settings.get(name) if isinstance(settings, dict) else None
