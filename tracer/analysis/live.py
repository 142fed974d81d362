"""Running totals for each process, GPU and host, for a display or a metric. It imports no numpy.

They agree with the report, because they follow the same rules: `Processes` for who a pid is,
`Overlaps` for traces that ran at once, `Coverage` for what was measured, `stall_counting` for what
is a stall, and `Incidents` for faults and resets.

Unlike the report they know of a stall while it lasts. An eviction is kept from when it comes until
a `Stall` accounts for it, and a snapshot counts the time since then as stalled.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tracer import records
from tracer.analysis import cause_matching, stall_counting
from tracer.analysis.live_rows import live_gpu, live_host, live_process
from tracer.analysis.live_tallies import (
    Charge,
    Eviction,
    HostTally,
    ProcessTally,
    Tally,
    covers,
    measured_on,
)
from tracer.analysis.processes import Life, Machine, Processes
from tracer.analysis.snapshots import (
    CauseShare,
    Count,
    LiveGpu,
    LiveHost,
    LiveProcess,
    OpenStall,
    Snapshot,
    Totals,
)
from tracer.analysis.stall_history import Counted, StallReader
from tracer.records.batch import Batch
from tracer.records.header import Header, trace_key
from tracer.records.overlap import Overlaps
from tracer.records.table import Table

__all__ = ["Count", "Live", "LiveGpu", "LiveHost", "LiveProcess", "Snapshot", "Totals"]

_REMEMBERED_ON_ONE_GPU = 16  # stalls of a process, which only another trace can report again
# `Incidents` sees to it by itself that what concerns a whole GPU counts once.
_COUNTED_ONCE = (
    records.FaultStart,
    records.MigrateStart,
    records.QueueEvict,
    records.QueueRestore,
    records.Stall,
    records.StallCause,
)

_Stopped = dict[int, list[Eviction]]  # by GPU


class Live:
    """Running totals. Give it paired batches as they come, and take a `snapshot` at any time.

    Past `max_processes`, those that exited and then those longest silent are forgotten; the GPUs'
    totals keep their share. The same number bounds the hosts.

    `on_count` is called with a `Count` for each rise of a total, from any of the methods.
    `processes` says who each pid is.
    """

    def __init__(
        self, *, max_processes: int = 4096, on_count: Callable[[Count], None] | None = None
    ) -> None:
        if max_processes < 1:
            raise ValueError("max_processes must be at least 1")
        self.processes = Processes()
        self._limit = max_processes
        self._on_count = on_count
        self._overlaps = Overlaps()
        self._stalls = StallReader(self.processes)
        self._hosts: dict[Machine, HostTally] = {}  # the one last heard from is last
        self._tallies: dict[Life, ProcessTally] = {}
        self._batches = 0
        self._snapshot_batch = 0
        self._losses = 0
        self._forgotten = 0

    def add(self, batch: Batch) -> None:
        """Take a paired batch of any trace."""
        self._batches += 1
        self._losses += batch.count(records.Lost) + batch.count(records.Dropped)
        machine = self.processes.add(batch)
        host = self._hear_from(machine, batch)
        for record in batch.records(records.Process, records.ProcessExit):
            life = self.processes.holder(machine, record.pid, record.time_ns)  # type: ignore[attr-defined]
            self._process(life, batch.header)
        fresh = self._overlaps.filter(batch, kinds=_COUNTED_ONCE)
        self._add_paging(machine, fresh)
        self._add_causes(machine, fresh)
        self._follow_evictions(machine, batch)
        for counted in self._stalls.read(fresh):
            self._add_stall(counted)
        for reading in batch.records(records.ProcessCounters):
            life = self.processes.holder(machine, reading.pid, reading.time_ns)
            process = self._process(life, batch.header)
            if self._on_gpu(life, process, reading.gpu_id):
                process.read_counters(reading, from_zero=life.began_in(batch.header))
        host.has_incidents |= bool(host.incidents.add(batch))
        if host.has_incidents and self._on_count:
            host.report_incidents(machine.header)
        self._stop_waiting(host, host.latest_ns if host.running else None)
        self._make_room()

    def snapshot(
        self,
        *,
        now: Callable[[Header], int | None] | None = None,
        changed_only: bool = False,
    ) -> Snapshot:
        """Return the totals so far.

        `now(header)` is the time on that trace's clock. By default it is its latest record's.

        With `changed_only`, it leaves out the processes and hosts of which nothing has come since
        the last snapshot, unless they are stopped. That is much cheaper.
        """
        nows = self._advance(now)
        stopped = self._stopped(nows)
        on_gpus: dict[tuple[Machine, int], list[Eviction]] = {}
        for life, gpus in stopped.items():
            for gpu_id, evictions in gpus.items():
                on_gpus.setdefault((life.machine, gpu_id), []).extend(evictions)
        since = self._snapshot_batch if changed_only else 0
        self._snapshot_batch = self._batches
        lives = set(stopped)
        lives.update(life for life, found in self._tallies.items() if found.last_batch > since)
        machines = {life.machine for life in stopped}
        machines.update(machine for machine in nows if self._hosts[machine].last_batch > since)
        hosts = [(m, self._hosts[m], now_ns) for m, now_ns in nows.items() if m in machines]
        return Snapshot(
            processes=[
                live_process(
                    life,
                    self._tallies[life],
                    self._hosts[life.machine],
                    stopped.get(life, {}),
                    nows[life.machine],
                )
                for life in sorted(lives, key=lambda life: life.index)
                if self._tallies[life].is_shown(life)
            ],
            gpus=[
                live_gpu(machine, host, gpu_id, on_gpus.get((machine, gpu_id), []), now_ns)
                for machine, host, now_ns in hosts
                for gpu_id in host.gpus
            ],
            hosts=[live_host(machine, host, now_ns) for machine, host, now_ns in hosts],
            losses=self._losses,
            forgotten_processes=self._forgotten,
        )

    def open_stalls(
        self, *, now: Callable[[Header], int | None] | None = None
    ) -> Iterator[OpenStall]:
        """Yield each GPU on which a process is stopped now. This is cheaper than a snapshot."""
        for life, gpus in self._stopped(self._advance(now)).items():
            for gpu_id, evictions in gpus.items():
                since_ns = min(eviction.time_ns for eviction in evictions)
                yield OpenStall(self._tallies[life].header, life, gpu_id, since_ns)

    def hosts(self) -> list[LiveHost]:
        """Return each host's incidents, as a snapshot would. This is cheaper than one."""
        return [live_host(machine, host, host.latest_ns) for machine, host in self._hosts.items()]

    # Taking batches in

    def _hear_from(self, machine: Machine, batch: Batch) -> HostTally:
        host = self._hosts.pop(machine) if machine in self._hosts else HostTally(self._on_count)
        host.last_batch = self._batches
        self._hosts[machine] = host
        header, trace = batch.header, trace_key(batch.header)
        if trace not in host.running:
            for gpu in header.gpus:
                if host.gpu(gpu.gpu_id):
                    known = host.measured.get(gpu.gpu_id, frozenset())
                    host.measured[gpu.gpu_id] = known | measured_on(gpu.gpu_id, header)
        host.extend(trace, batch)
        return host

    def _process(self, life: Life, header: Header) -> ProcessTally:
        process = self._tallies.get(life)
        if process is None:
            process = self._tallies[life] = ProcessTally(header, self._on_count)
        elif header is not process.header and (
            covers(header, life) or not covers(process.header, life)
        ):
            process.header = header
        process.last_batch = self._batches
        return process

    def _on_gpu(self, life: Life, process: ProcessTally, gpu_id: int) -> list[Tally]:
        """Return the process's share of a GPU and the GPU's tally, unless there are too many."""
        gpu = self._hosts[life.machine].gpu(gpu_id)
        if gpu is None:
            return []
        if gpu_id not in process.gpus:
            process.gpus[gpu_id] = Tally(_REMEMBERED_ON_ONE_GPU)
        return [process.gpus[gpu_id], gpu]

    def _add_paging(self, machine: Machine, batch: Batch) -> None:
        header = batch.header
        faults = batch.tables.get(records.FaultStart)
        if faults:
            for life, (gpu_id,), count in self._grouped(machine, faults, "gpu_id"):
                self._add_figure(header, life, gpu_id, "faults", count)
        unmaps = batch.tables.get(records.Unmap)
        if unmaps:  # these have no total here, but show that the process uses a GPU
            for life, _, _ in self._grouped(machine, unmaps):
                self._process(life, header).has_events = True
        moves = batch.tables.get(records.MigrateStart)
        if moves:
            columns = "src_gpu_id", "dst_gpu_id", "size_bytes"
            for life, (source, target, size), count in self._grouped(machine, moves, *columns):
                direction = "bytes_to_gpu" if target else "bytes_to_host"
                self._add_figure(header, life, target or source, "migrations", count)
                self._add_figure(header, life, target or source, direction, size * count)

    def _grouped(
        self, machine: Machine, table: Table, *names: str
    ) -> Iterator[tuple[Life, Sequence[Any], int]]:
        """Yield how often each process has each combination of values."""
        pids, times = table.numbers("pid"), table.numbers("time_ns")
        columns = [table.numbers(name) for name in names]
        counts = Counter(zip(pids, *columns, strict=True))
        first_ns, last_ns = min(times), max(times)
        holders = {
            pid: self.processes.sole_holder(machine, pid, first_ns, last_ns) for pid, *_ in counts
        }
        for (pid, *values), count in counts.items():
            life = holders[pid]
            if life is not None:
                yield life, values, count
        if None in holders.values():  # a pid changed hands, so each record's time decides
            for pid, time_ns, *values in zip(pids, times, *columns, strict=True):
                if holders[pid] is None:
                    yield self.processes.holder(machine, pid, time_ns), values, 1

    def _add_figure(self, header: Header, life: Life, gpu_id: int, name: str, amount: int) -> None:
        process = self._process(life, header)
        process.has_events = True
        for tally in process.tally, *self._on_gpu(life, process, gpu_id):
            tally.figures[name] += amount
        if self._on_count and amount:
            self._on_count(Count(header, life, gpu_id, name, amount))

    def _follow_evictions(self, machine: Machine, batch: Batch) -> None:
        header, trace = batch.header, trace_key(batch.header)
        for record in batch.records(records.QueueEvict, records.Stall):
            life = self.processes.holder(machine, record.pid, record.time_ns)
            process = self._process(life, header)
            process.has_events = True
            if not self._on_gpu(life, process, record.gpu_id):
                continue
            if isinstance(record, records.QueueEvict):
                process.evict(record, trace)
            elif isinstance(record, records.Stall) and record.outcome == "open":
                process.end_trace(record.gpu_id, trace)
            elif isinstance(record, records.Stall):
                process.restore(record)

    def _add_stall(self, counted: Counted) -> None:
        life, gpu_id, span = counted
        process = self._process(life, span.header)
        process.has_events = True
        before = process.tally.ended
        previous_end_ns = process.tally.history.previous_end(span.start_ns)
        on_gpu = self._on_gpu(life, process, gpu_id)
        for tally in process.tally, *on_gpu:
            tally.history.add(span)
        if on_gpu:
            if span.outcome == "open":
                process.stay_stopped(gpu_id, span)
            for figure, value in on_gpu[0].ended._asdict().items():
                process.reported.raise_to(Count(span.header, life, gpu_id, figure, value))
        after = process.tally.ended
        rise = CauseShare(after.stalls - before.stalls, after.stalled_ns - before.stalled_ns)
        charge = Charge(life, process, rise)
        cause = self._hosts[life.machine].matcher.add_stall(
            life.pid, span.start_ns, span.duration_ns, gpu_id=gpu_id, item=charge
        )
        if cause is not None:
            # A second trace may report a stall out of order, when its neighbour's cause is used up.
            earliest_ns, _ = cause_matching.window(span.start_ns, previous_end_ns)
            self._charge(charge, cause.cause if (cause.time_ns or 0) >= earliest_ns else None)

    def _add_causes(self, machine: Machine, batch: Batch) -> None:
        for cause in batch.records(records.StallCause):
            for charge in self._hosts[machine].matcher.add_cause(cause):
                self._charge(charge, cause.cause)
            if cause.pid is not None and cause.cause != "exit":
                life = self.processes.holder(machine, cause.pid, cause.time_ns)
                self._process(life, batch.header).latest_cause = cause

    def _stop_waiting(self, host: HostTally, now_ns: int | None) -> None:
        for charge in host.matcher.give_up(now_ns):
            self._charge(charge, None)

    def _charge(self, charge: Charge, cause: str | None) -> None:
        life, process, rise = charge
        old = process.causes.get(cause, CauseShare())
        new = CauseShare(old.stalls + rise.stalls, old.stalled_ns + rise.stalled_ns)
        process.causes[cause] = new
        for figure, value in new._asdict().items():
            total = Count(process.header, life, None, f"process_{figure}", value, cause)
            process.reported.raise_to(total)

    def _make_room(self) -> None:
        leavers: list[Life] = []
        excess = len(self.processes.lives) - self._limit
        if len(self._hosts) > self._limit:
            machine = next(iter(self._hosts))
            self._stop_waiting(self._hosts.pop(machine), None)
            leavers = self.processes.forget_machine(machine)
        elif excess > 0:
            # An eighth more goes, so that the table is not sorted for every batch.
            by_worth = sorted(self.processes.lives.values(), key=self._worth)
            leavers = by_worth[: excess + self._limit // 8]
            for life in leavers:
                self.processes.forget(life)
        for life in leavers:
            if self._tallies.pop(life, None) is not None:
                self._forgotten += 1

    def _worth(self, life: Life) -> tuple[bool, bool, int]:
        process = self._tallies.get(life)
        if process is None:
            return life.exit_ns is None, False, 0
        return life.exit_ns is None, bool(process.evictions), process.last_batch

    # Making a snapshot

    def _advance(self, now: Callable[[Header], int | None] | None) -> dict[Machine, int | None]:
        """Return each machine's time, and stop waiting for the causes that are overdue by then."""
        nows = {machine: self._now(machine, now) for machine in self.processes.machines.values()}
        for machine, now_ns in nows.items():
            if now_ns is not None:
                self._stop_waiting(self._hosts[machine], now_ns)
        return nows

    def _now(self, machine: Machine, now: Callable[[Header], int | None] | None) -> int | None:
        host = self._hosts[machine]
        times = [host.latest_ns]
        if now and host.running:
            times.append(now(machine.header))
        return max((time_ns for time_ns in times if time_ns is not None), default=None)

    def _stopped(self, nows: dict[Machine, int | None]) -> dict[Life, _Stopped]:
        """Return the evictions of the processes whose queues are stopped now."""
        stopped: dict[Life, _Stopped] = {}
        for life, process in self._tallies.items():
            now_ns = nows[life.machine] or 0
            for gpu_id, evictions in process.evictions.items():
                current = [e for e in evictions if e.until_ns is None or e.until_ns >= now_ns]
                if current and life.exit_ns is None:
                    stopped.setdefault(life, {})[gpu_id] = current
        for machine, retrying in self._stalls.begun_earlier():
            if machine in self._hosts:
                life = self.processes.holder(machine, retrying.pid, retrying.first_ns)
                process = self._tallies.get(life) or self._process(life, machine.header)
                process.has_events = True
                self._on_gpu(life, process, retrying.gpu_id)
                eviction = Eviction(retrying.first_ns, stall_counting.BEFORE_TRACE, None)
                stopped.setdefault(life, {}).setdefault(retrying.gpu_id, []).append(eviction)
        return stopped
