"""Running totals for each process and GPU, for a display or a metric. It imports no numpy."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs

from tracer import records
from tracer.analysis.processes import LIFECYCLE, NO_TIME, Life, Machine, Processes, machine_key
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.table import Table

MAX_GPUS = 1024  # of one host
# Finished stalls are remembered so that another GPU's report of the same time counts once.
_REMEMBERED = 128
_MAX_NESTING = 1024
_INCIDENTS = records.ResetStart, records.VmFault, records.Throttle


@attrs.frozen(kw_only=True)
class Totals:
    """Since the trace began. `stalls` and `stalled_ns` include a stall that is still going on.

    If the queues are stopped now, `stopped_ns` is for how long, and `triggers` is why.
    """

    stalls: int
    stalled_ns: int
    stopped_since_ns: int | None
    stopped_ns: int | None
    triggers: tuple[str, ...]
    faults: int
    migrations: int
    bytes_to_gpu: int
    bytes_to_host: int


@attrs.frozen(kw_only=True)
class LiveProcess:
    """`key` is the same in every snapshot, and differs between the holders of a reused pid."""

    key: int
    header: Header
    now_ns: int | None
    pid: int
    name: str | None
    description: records.Process | None
    exit_ns: int | None
    totals: Totals
    gpus: dict[int, Totals]
    counters: dict[int, records.ProcessCounters]


@attrs.frozen(kw_only=True)
class LiveGpu:
    """It counts as stalled while any process's queues on it are stopped."""

    header: Header
    now_ns: int | None
    gpu_id: int
    totals: Totals
    resets: int
    vm_faults: int
    throttles: int


@attrs.frozen(kw_only=True)
class Snapshot:
    """`losses` counts the reports of loss: after one, the totals are lower bounds."""

    processes: list[LiveProcess]
    gpus: list[LiveGpu]
    losses: int
    forgotten_processes: int


class _Tally:
    __slots__ = (
        "ends",
        "faults",
        "migrations",
        "remembered",
        "stalled_ns",
        "stalls",
        "starts",
        "to",
    )

    def __init__(self, remembered: int = _REMEMBERED) -> None:
        self.remembered = remembered
        self.stalls = self.stalled_ns = self.faults = self.migrations = 0
        self.to = [0, 0]  # bytes to the host, and to a GPU
        self.starts: list[int] = []
        self.ends: list[int] = []

    def _union(self, start: int, end: int) -> tuple[slice, int, int, int]:
        """The stalls that a new one overlaps, the one that they all make, and the time added."""
        first = min(bisect_right(self.ends, start), bisect_left(self.starts, start))
        met = slice(first, max(bisect_left(self.starts, end), bisect_right(self.starts, start)))
        starts, ends = self.starts[met], self.ends[met]
        start, end = min([start, *starts]), max([end, *ends])
        return met, start, end, end - start - sum(ends) + sum(starts)

    def stall(self, start: int, end: int) -> None:
        met, start, end, added = self._union(start, end)
        self.stalls += 1 - (met.stop - met.start)
        self.stalled_ns += added
        self.starts[met], self.ends[met] = [start], [end]
        if len(self.starts) > 2 * self.remembered:
            del self.starts[: self.remembered], self.ends[: self.remembered]

    def totals(self, evictions: Sequence[records.QueueEvict], now_ns: int | None) -> Totals:
        stalls, stalled_ns = self.stalls, self.stalled_ns
        since = stopped_ns = None
        if evictions:
            start = min(eviction.time_ns for eviction in evictions)
            now_ns = max(start, now_ns or start)
            met, since, _, added = self._union(start, now_ns)
            stalls, stalled_ns = stalls + 1 - (met.stop - met.start), stalled_ns + added
            stopped_ns = now_ns - since
        return Totals(
            stalls=stalls,
            stalled_ns=stalled_ns,
            stopped_since_ns=since,
            stopped_ns=stopped_ns,
            triggers=tuple(dict.fromkeys(eviction.trigger for eviction in evictions)),
            faults=self.faults,
            migrations=self.migrations,
            bytes_to_gpu=self.to[1],
            bytes_to_host=self.to[0],
        )


class _Process:
    def __init__(self) -> None:
        self.tally = _Tally()
        self.gpus: dict[int, _Tally] = {}
        self.counters: dict[int, records.ProcessCounters] = {}
        # The evictions that no stall has accounted for yet. Nesting is the pairer's business.
        self.evictions: dict[int, list[records.QueueEvict]] = {}
        self.heard = 0


class _Host:
    def __init__(self) -> None:
        self.gpus: dict[int, _Tally] = {}
        self.incidents: Counter[tuple[int, type[records.Record]]] = Counter()
        self.latest_ns: int | None = None
        self.ended = False

    def gpu(self, gpu_id: int) -> _Tally | None:
        if gpu_id not in self.gpus and len(self.gpus) < MAX_GPUS:
            self.gpus[gpu_id] = _Tally()
        return self.gpus.get(gpu_id)


class Live:
    """Give it paired batches as they come, and take a `snapshot` whenever you like.

    Past `max_processes`, those that exited and then those longest silent are forgotten; the GPUs'
    totals keep their share. The same number bounds the hosts.
    """

    def __init__(self, *, max_processes: int = 4096) -> None:
        if max_processes < 1:
            raise ValueError("max_processes must be at least 1")
        self._limit = max_processes
        self._census = Processes()
        self._hosts: dict[Machine, _Host] = {}
        self._processes: dict[Life, _Process] = {}
        self._batches = self._losses = self._forgotten = 0

    def add(self, batch: Batch) -> None:
        machine, tables = self._census.machine(batch.header), batch.tables
        host = self._hosts[machine] = self._hosts.pop(machine, _Host())  # the latest is last
        self._batches += 1
        for gpu in () if host.gpus else batch.header.gpus:
            host.gpu(gpu.gpu_id)
        times = [max(table.numbers("time_ns")[-64:]) for table in tables.values()]
        times += batch.header.start_ns, host.latest_ns, batch.end and batch.end.time_ns
        host.latest_ns = max((t for t in times if t not in (None, NO_TIME)), default=None)
        host.ended = batch.end is not None
        self._losses += batch.count(records.Lost) + batch.count(records.Dropped)
        self._census.learn(machine, batch.records(*LIFECYCLE))
        if table := tables.get(records.FaultStart):
            for life, (gpu_id,), count in self._grouped(machine, table, "gpu_id"):
                for tally in self._tallies(life, gpu_id):
                    tally.faults += count
        if table := tables.get(records.MigrateStart):
            columns = "src_gpu_id", "dst_gpu_id", "size_bytes"
            for life, (source, target, size), count in self._grouped(machine, table, *columns):
                for tally in self._tallies(life, target or source):
                    tally.migrations += count
                    tally.to[bool(target)] += size * count
        for eviction in batch.records(records.QueueEvict):
            life = self._census.holder(machine, eviction.pid, eviction.time_ns)
            if len(self._tallies(life, eviction.gpu_id)) > 1:
                self._processes[life].evictions.setdefault(eviction.gpu_id, []).append(eviction)
        self._add_stalls(machine, batch.records(records.Stall), batch)
        for reading in batch.records(records.ProcessCounters):
            life = self._census.holder(machine, reading.pid, reading.time_ns)
            if len(self._tallies(life, reading.gpu_id)) > 1:
                self._processes[life].counters[reading.gpu_id] = reading
        for kind in _INCIDENTS:
            for gpu_id in tables[kind].values("gpu_id") if kind in tables else ():
                if gpu_id is not None and host.gpu(gpu_id):
                    host.incidents[gpu_id, kind] += 1
        self._trim()

    def snapshot(self, *, now: Callable[[Header], int | None] | None = None) -> Snapshot:
        """`now(header)` is the time on that trace's clock. By default it is its latest record's."""
        nows: dict[Machine, int | None] = {}
        for machine, host in self._hosts.items():
            times = host.latest_ns, now(machine.header) if now and not host.ended else None
            nows[machine] = max((time for time in times if time is not None), default=None)
        stopped: dict[tuple[Machine, int], list[records.QueueEvict]] = {}
        processes = []
        for life in self._census.lives.values():
            process, now_ns = self._processes.get(life), nows[life.machine]
            if process is None and life.description is None:
                continue
            process = process or _Process()
            evictions = process.evictions if life.exit_ns is None else {}
            for gpu_id, found in evictions.items():
                stopped.setdefault((life.machine, gpu_id), []).extend(found)
            gpus = process.gpus.items()
            processes.append(
                LiveProcess(
                    key=life.index,
                    header=life.machine.header,
                    now_ns=now_ns,
                    pid=life.pid,
                    name=life.name,
                    description=life.description,
                    exit_ns=life.exit_ns,
                    totals=process.tally.totals([e for f in evictions.values() for e in f], now_ns),
                    gpus={id_: tally.totals(evictions.get(id_, ()), now_ns) for id_, tally in gpus},
                    counters=dict(process.counters),
                )
            )
        return Snapshot(
            processes=processes,
            gpus=[
                LiveGpu(
                    header=machine.header,
                    now_ns=nows[machine],
                    gpu_id=gpu_id,
                    totals=tally.totals(stopped.get((machine, gpu_id), ()), nows[machine]),
                    resets=self._hosts[machine].incidents[gpu_id, records.ResetStart],
                    vm_faults=self._hosts[machine].incidents[gpu_id, records.VmFault],
                    throttles=self._hosts[machine].incidents[gpu_id, records.Throttle],
                )
                for machine in self._census.machines.values()
                for gpu_id, tally in self._hosts[machine].gpus.items()
            ],
            losses=self._losses,
            forgotten_processes=self._forgotten,
        )

    def _add_stalls(self, machine: Machine, stalls: Iterable[records.Stall], batch: Batch) -> None:
        # For each process and GPU, the time up to which stalls account for its evictions.
        accounted: dict[tuple[Life, int], float] = {}
        for stall in stalls:
            life = self._census.holder(machine, stall.pid, stall.time_ns)
            tallies, key = self._tallies(life, stall.gpu_id), (life, stall.gpu_id)
            if stall.duration_ns is not None:
                end = stall.time_ns + max(stall.duration_ns, 0)
                accounted[key] = max(end, accounted.get(key, end))
                for tally in tallies:
                    tally.stall(stall.time_ns, end)
            elif stall.outcome != "open":  # its end was lost, so it is not known to go on
                accounted[key] = float("inf")
        for eviction in batch.records(records.QueueEvict):
            life = self._census.holder(machine, eviction.pid, eviction.time_ns)
            accounted.setdefault((life, eviction.gpu_id), NO_TIME)
        for (life, gpu_id), until in accounted.items():
            evictions = self._processes[life].evictions
            if left := [e for e in evictions.pop(gpu_id, ()) if e.time_ns > until]:
                evictions[gpu_id] = left[:_MAX_NESTING]

    def _grouped(
        self, machine: Machine, table: Table, *names: str
    ) -> Iterator[tuple[Life, Sequence[Any], int]]:
        """How often each process has each combination of values."""
        pids, columns = table.numbers("pid"), [table.numbers(name) for name in names]
        counts = Counter(zip(pids, *columns, strict=True))
        times = table.numbers("time_ns")
        first, last = min(times), max(times)
        sole = {pid: self._census.sole_holder(machine, pid, first, last) for pid, *_ in counts}
        for (pid, *values), count in counts.items():
            if life := sole[pid]:
                yield life, values, count
        if None in sole.values():
            for pid, time_ns, *values in zip(pids, times, *columns, strict=True):
                if sole[pid] is None:
                    yield self._census.holder(machine, pid, time_ns), values, 1

    def _tallies(self, life: Life, gpu_id: int) -> tuple[_Tally, ...]:
        """The process's and, unless there are too many GPUs, its share of the GPU and the GPU's."""
        if (process := self._processes.get(life)) is None:
            process = self._processes[life] = _Process()
        process.heard = self._batches
        if (gpu := self._hosts[life.machine].gpu(gpu_id)) is None:
            return (process.tally,)
        if gpu_id not in process.gpus:
            process.gpus[gpu_id] = _Tally(1)  # its stalls on one GPU never overlap
        return process.tally, process.gpus[gpu_id], gpu

    def _trim(self) -> None:
        def worth(life: Life) -> tuple[bool, bool, int]:
            process = self._processes.get(life) or _Process()
            return life.exit_ns is None, bool(process.evictions), process.heard

        leavers: list[Life] = []
        if len(self._hosts) > self._limit:
            machine = next(iter(self._hosts))
            del self._hosts[machine], self._census.machines[machine_key(machine.header)]
            leavers = [life for lives in machine.lives.values() for life in lives]
        elif (excess := len(self._census.lives) - self._limit) > 0:
            leavers = sorted(self._census.lives.values(), key=worth)[: excess + self._limit // 8]
        for life in leavers:
            self._census.forget(life)
            self._forgotten += self._processes.pop(life, None) is not None
