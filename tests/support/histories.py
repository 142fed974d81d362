"""Constructed histories whose truth is known, written as the recordings that a cluster would leave.

Time runs in slots of one second, and whatever happens in a slot is over by its end. So the truth is
added up as the history is made, by no rule of the product's.

Each host has a flight recorder, whose oldest files may have been deleted and whose others may be
cut anywhere. Some processes were also recorded by themselves, for a part of their life.
"""

import os
import random
from collections import Counter
from itertools import pairwise
from pathlib import Path

import attrs

from tracer import Batch, End, Gpu, Header
from tracer import records as r
from tracer.recording.context import Context
from tracer.recording.encoder import Encoder

US, MS, S = 10**3, 10**6, 10**9
# KFD_TRACER_HISTORIES=200 tries many more.
SEEDS = range(int(os.environ.get("KFD_TRACER_HISTORIES", "10")))
SLOTS = 40
BOOT_NS = 1000 * S  # when slot 0 begins
UNIX_NS = 1_800_000_000 * S
PAGE = 4096
CAUSES = ("compaction", "madvise", "reclaim")
KINDS = [kind.kind for kind in r.kfd.KINDS if kind not in r.kfd.SPANS]


def at(slot, offset_ns=0):
    return BOOT_NS + slot * S + offset_ns


@attrs.frozen
class TrueStall:
    """`duration_ns` is None where no recording holds its end."""

    time_ns: int
    duration_ns: int | None
    retries: int
    cause: str | None
    outcome: str


@attrs.define
class TrueProcess:
    """It lives from the start of slot `born` to the end of slot `last`. Totals are of held time."""

    host: str
    pid: int
    name: str
    job: str
    rank: int
    born: int
    last: int
    exits: bool
    own_slots: range = range(0)  # in which it was also recorded by itself
    observed_ns: int = 0
    stalls: list[TrueStall] = attrs.Factory(list)
    faults: int = 0
    bytes_to_gpu: int = 0
    bytes_to_host: int = 0

    @property
    def stalled_ns(self):
        return sum(stall.duration_ns or 0 for stall in self.stalls)

    @property
    def by_cause(self):
        """The time of each proven cause."""
        times = Counter()
        for stall in self.stalls:
            if stall.cause and stall.duration_ns:
                times[stall.cause] += stall.duration_ns
        return dict(times)

    def description(self, time_ns):
        return r.Process(
            time_ns=time_ns,
            pid=self.pid,
            name=self.name,
            job=self.job,
            rank=self.rank,
            start_ns=at(self.born),
        )


@attrs.define
class TrueHost:
    """We hold its slots from `first_held` on."""

    name: str
    gpus: tuple[Gpu, ...]
    first_held: int
    processes: list[TrueProcess] = attrs.Factory(list)
    resets: Counter = attrs.Factory(Counter)  # by GPU
    vm_faults: int = 0
    compactions: int = 0
    has_loss: bool = False


@attrs.define
class History:
    hosts: list[TrueHost]
    paths_by_trace: list[list[Path]]

    @property
    def paths(self):
        return [path for paths in self.paths_by_trace for path in paths]

    @property
    def processes(self):
        """Those that lived in the time that we hold. Each has a name of its own."""
        return [p for host in self.hosts for p in host.processes if p.last >= host.first_held]


@attrs.frozen
class _Event:
    """A record, and who has it: the node's recorder unless it was lost there, and its process's."""

    record: r.Record
    process: TrueProcess | None = None
    in_node: bool = True
    in_job: bool = True


def make(seed, folder):
    """Write one history into a folder."""
    rng = random.Random(seed)
    hosts, lanes = [], []
    for number in range(rng.randint(1, 3)):
        host = _host(rng, f"node{number}")
        events = [event for slot in range(SLOTS) for event in _Slot(rng, host, slot).events]
        events.sort(key=lambda event: event.record.time_ns)
        hosts.append(host)
        lanes.append(_write_node(rng, host, events, folder))
        lanes += [[_write_job(rng, host, p, events, folder)] for p in host.processes if p.own_slots]
    rng.shuffle(lanes)
    return History(hosts, lanes)


DIFFICULTIES = {"complete", "open", "exited", "orphaned", "hosts", "gpus", "rotation", "overlap"}
DIFFICULTIES |= {"pid reuse", "reset", "vm fault"}


def difficulties(made):
    """Which of `DIFFICULTIES` some histories have between them."""
    hosts = [host for history in made for host in history.hosts]
    processes = [process for history in made for process in history.processes]
    found = {
        "hosts": any(len(history.hosts) > 1 for history in made),
        "gpus": any(len(host.gpus) > 1 for host in hosts),
        "rotation": any(host.first_held for host in hosts),
        "overlap": any(process.own_slots and process.stalls for process in processes),
        "pid reuse": any(len({p.pid for p in h.processes}) < len(h.processes) for h in hosts),
        "reset": any(host.resets.total() for host in hosts),
        "vm fault": any(host.vm_faults for host in hosts),
    }
    outcomes = {stall.outcome for process in processes for stall in process.stalls}
    return outcomes | {name for name, is_there in found.items() if is_there}


def _host(rng, name):
    gpus = tuple(
        Gpu(
            gpu_id=1000 + n, node=n + 1, architecture="gfx90a", pci_address=f"0000:{n + 1:02x}:00.0"
        )
        for n in range(rng.randint(1, 3))
    )
    host = TrueHost(name, gpus, first_held=rng.choice([0, 0, 7, 15]))
    for pid in range(100, 100 + rng.randint(1, 3)):
        born = rng.choice([0, 0, 3])
        while born < SLOTS - 2:  # the pid is used again and again
            last = min(born + rng.choice([5, 11, SLOTS]), SLOTS - 1)
            process = TrueProcess(
                host=name,
                pid=pid,
                name=f"{name}-{len(host.processes)}",
                job=str(rng.randint(9001, 9003)),
                rank=len(host.processes),
                born=born,
                last=last,
                exits=last < SLOTS - 1,
            )
            first = max(born, host.first_held)
            if first <= last:
                process.observed_ns = (last + 1 - first) * S - 100 * MS * process.exits
                if rng.random() < 0.4:
                    start = rng.randint(first, last)
                    process.own_slots = range(start, rng.randint(start, last) + 1)
            host.processes.append(process)
            born = last + rng.randint(2, 4)
    return host


class _Slot:
    """One second on one host: paging, then stalls with any loss in their midst, then exits."""

    def __init__(self, rng, host, slot):
        self.events = []
        self._rng, self._host, self._slot = rng, host, slot
        self._is_held = slot >= host.first_held
        self._gpu_ids = [gpu.gpu_id for gpu in host.gpus]
        # The node's recorder loses what these GPUs say in the middle of the slot.
        self._lossy = []
        if slot < SLOTS - 1:
            self._lossy = rng.choice([[]] * 10 + [self._gpu_ids[-1:], self._gpu_ids])
        for gpu_id in self._lossy:
            lost = r.Lost(time_ns=at(slot, 350 * MS), where="driver", gpu_id=gpu_id)
            self.events.append(_Event(lost, in_job=False))
            host.has_loss |= self._is_held
        for process in host.processes:
            if process.born <= slot <= process.last:
                self._live(process)
        self._incidents()
        compactions = rng.choice([0, 0, 10])
        host.compactions += compactions * self._is_held
        vmstat = {"compact_stall": compactions} if compactions else {}
        reading = r.HostActivity(time_ns=at(slot + 1), interval_ns=S, vmstat=vmstat)
        self.events.append(_Event(reading))

    def _add(self, process, kind, offset_ns, *, in_node=True, **fields):
        record = kind(time_ns=at(self._slot, offset_ns), pid=process.pid, **fields)
        self.events.append(_Event(record, process, in_node))

    def _live(self, process):
        rng, slot = self._rng, self._slot
        if slot == process.born:
            # The host looks a process up only after its first events.
            self.events.append(_Event(process.description(at(slot, 90 * MS)), process))
        for number in range(rng.choice([0, 0, 1, 3])):
            self._page(process, 10 * MS * (number + 1))
        if slot == process.last and process.exits:
            self._leave(process)
        elif slot == SLOTS - 1 and rng.random() < 0.5:
            self._stall(process, S - 200 * MS, "open")
        elif rng.random() < 0.4:
            self._stall(process, rng.randint(250, 600) * MS, "complete")

    def _page(self, process, offset_ns):
        rng = self._rng
        gpu_id, size = rng.choice(self._gpu_ids), rng.randint(1, 512) * PAGE
        address = 0x7F00_0000_0000 + rng.randrange(2**20) * 2**21
        place = {"gpu_id": gpu_id, "address": address}
        self._add(process, r.FaultStart, offset_ns, access="read", **place)
        self._add(process, r.FaultEnd, offset_ns + 4 * MS, resolution="migrated", **place)
        is_inward = rng.random() < 0.6
        move = {"address": address, "size_bytes": size, "trigger": "prefetch"}
        move |= {"src_gpu_id": 0 if is_inward else gpu_id, "dst_gpu_id": gpu_id * is_inward}
        self._add(process, r.MigrateStart, offset_ns + MS, **move)
        self._add(process, r.MigrateEnd, offset_ns + 3 * MS, error=0, **move)
        if self._is_held:
            process.faults += 1
            process.bytes_to_gpu += size * is_inward
            process.bytes_to_host += size * (not is_inward)

    def _stall(self, process, length_ns, outcome):
        """Stop it on every GPU, 200 ms into the slot."""
        rng, start_ns = self._rng, 200 * MS
        retries = rng.randint(outcome == "exited", 3)
        is_nested = outcome == "complete" and rng.random() < 0.3
        cause = rng.choice([None, *CAUSES])
        if cause:
            culprit = {"culprit_pid": 41, "culprit_tid": 41, "culprit_name": "other"}
            self._add(process, r.StallCause, start_ns - 50 * US, cause=cause, **culprit)
        for number, gpu_id in enumerate(self._gpu_ids):
            here = {"gpu_id": gpu_id}
            self._add(process, r.QueueEvict, start_ns + number * US, trigger="userptr", **here)
            for retry in range(retries):
                self._add(
                    process, r.QueueRestore, start_ns + (retry + 1) * MS, rescheduled=True, **here
                )
            if is_nested:
                self._add(process, r.QueueEvict, start_ns + 50 * MS, trigger="svm", **here)
                self._add(process, r.QueueRestore, start_ns + 100 * MS, **here)
            if outcome == "complete":
                is_kept = gpu_id not in self._lossy
                self._add(process, r.QueueRestore, start_ns + length_ns, in_node=is_kept, **here)
        if self._lossy == self._gpu_ids and self._slot not in process.own_slots:
            length_ns, outcome = None, "orphaned"
        if self._is_held:
            stall = TrueStall(at(self._slot, start_ns), length_ns, retries, cause, outcome)
            process.stalls.append(stall)

    def _leave(self, process):
        """It is killed during a stall, or its queues are stopped as it exits, which is no stall."""
        if self._rng.random() < 0.3:
            self._stall(process, 700 * MS, "exited")
        else:
            for gpu_id in self._gpu_ids:
                self._add(process, r.QueueEvict, 600 * MS, gpu_id=gpu_id, trigger="userptr")
        self._add(process, r.ProcessExit, 900 * MS)

    def _incidents(self):
        rng, host, slot = self._rng, self._host, self._slot
        gpu_id = rng.choice(self._gpu_ids)
        # Each is far enough from the last not to be taken for a part of it.
        if slot in (2, 37) and rng.random() < 0.5:
            reset = {"gpu_id": gpu_id, "sequence": slot}
            if rng.random() < 0.7:  # otherwise only its end was seen
                self.events.append(_Event(r.ResetStart(time_ns=at(slot, 820 * MS), **reset)))
            self.events.append(_Event(r.ResetEnd(time_ns=at(slot, 860 * MS), **reset)))
            host.resets[gpu_id] += self._is_held
        alive = [p for p in host.processes if p.born <= slot < p.last]
        if slot == 20 and alive and rng.random() < 0.5:
            process = rng.choice(alive)
            task = {"tid": process.pid, "name": process.name}
            self.events.append(_Event(r.VmFault(time_ns=at(slot, 150 * MS), gpu_id=gpu_id, **task)))
            host.vm_faults += 1


def _header(host, name, first_slot, **fields):
    return Header(
        trace_id=name,
        host=host.name,
        boot_id=f"boot-of-{host.name}",
        page_size=PAGE,
        start_ns=at(first_slot),
        start_unix_ns=UNIX_NS + first_slot * S,
        gpus=host.gpus,
        **fields,
    )


def _frames(rng, records, header):
    """Yield the records as batches of any size."""
    while records:
        size = rng.choice([1, 5, 40, 400])
        yield Batch(records[:size], header=header)
        records = records[size:]


def _write_node(rng, host, events, folder):
    """Write a flight recorder's files, and return those that it has not deleted."""
    settings = {"kfd": {"coverage": "all", "kinds": KINDS}}
    header = _header(host, f"all-{host.name}", 0, target="all", settings=settings)
    records = [event.record for event in events if event.in_node]
    deleted = sum(record.time_ns <= at(host.first_held) for record in records)
    cuts = {0, deleted, len(records), *(rng.randint(deleted, len(records)) for _ in range(2))}
    encoder, context, paths = Encoder(), Context(), []
    for start, stop in pairwise(sorted(cuts)):
        frames = encoder.encode(context.batch(header, 2**20), repeated=True)
        for batch in _frames(rng, records[start:stop], header):
            frames += encoder.encode(batch)
            context.learn(batch)
        if stop == len(records):
            frames += encoder.encode(Batch(header=header, end=End(time_ns=at(SLOTS))))
        frames += encoder.continued()
        if start >= deleted:
            paths.append(folder / f"{host.name}-{len(paths)}.msgpack")
            paths[-1].write_bytes(b"".join(frames))
    return paths


def _write_job(rng, host, process, events, folder):
    """Write one process's own recording. It has that process's events, and those of whole GPUs."""
    slots = process.own_slots
    settings = {"kfd": {"coverage": "process", "kinds": KINDS, "finds_workers": True}}
    fields = {"target": "self", "pid": process.pid, "settings": settings}
    header = _header(host, f"own-{process.name}", slots.start, **fields)
    records = [process.description(at(slots.start))]
    for event in events:
        record = event.record
        is_ours = event.in_job and (event.process is None or event.process is process)
        if is_ours and at(slots.start) < record.time_ns <= at(slots.stop):
            if isinstance(record, r.ResetStart | r.ResetEnd | r.VmFault):
                # These are stamped by whoever reads them.
                record = attrs.evolve(record, time_ns=record.time_ns + rng.randint(1, 900) * US)
            records.append(record)
    batches = [
        *_frames(rng, records, header),
        Batch(header=header, end=End(time_ns=at(slots.stop))),
    ]
    encoder, path = Encoder(), folder / f"{process.name}.job.msgpack"
    path.write_bytes(b"".join(frame for batch in batches for frame in encoder.encode(batch)))
    return path
