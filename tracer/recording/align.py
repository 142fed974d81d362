"""Putting a PyTorch trace on the host and the clock of the recording that was made beside it.

Such a trace knows the wall-clock time, its pid as the job saw it, often its rank, and in newer
versions a host's name. In a container the pid and the name are not the host's. So its place is
found among the recordings that ran at the same wall-clock time, by these clues in turn:

1. The host's name, if any of those recordings has it.
2. A process that was alive then, and had that pid on the host or inside its container.
3. The rank, if several such processes remain.

Without any such process, a single remaining host is taken, unless the trace names another. A trace
that cannot be placed stays by itself, and a `Notice` says why.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

import attrs

from tracer.records import Notice, Process, ProcessExit, arrays
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.overlap import boot_key
from tracer.records.table import Table

MAX_CANDIDATES = 10_000

_TIMES = ("time_ns", "dispatch_ns")


class _Place(NamedTuple):
    """The recording that a trace belongs beside, and that recording's word on its process."""

    header: Header
    process: Process | None = None


def onto_recordings(
    batches: Iterable[Batch], recordings: Callable[[], Iterable[Batch]]
) -> Iterator[Batch]:
    """Yield `batches`, with each PyTorch trace among them moved onto its recording.

    `recordings` is called once for each such trace. It gives the headers and ends of the other
    inputs, with their `Process` and `ProcessExit` records.
    """
    move: _Move | None = None
    for batch in batches:
        header = batch.header
        if header.target != "torch" or header.start_unix_ns is None:
            yield batch
            continue
        if move is None or move.original is not header:
            search = _Search(header)
            for recorded in recordings():
                search.add(recorded)
            move = _Move(header, search.place())
            if search.failure:
                yield Batch(header=header)
                notice = Notice(time_ns=header.start_ns, topic="torch", text=search.failure)
                yield Batch([notice], header=header)
        yield move.apply(batch)


class _Search:
    """Looks through the recordings for the place of one trace."""

    def __init__(self, trace: Header) -> None:
        self.failure: str | None = None
        self._trace = trace
        self._first_unix_ns = trace.start_unix_ns or 0
        self._last_unix_ns = trace.unix_ns(trace.settings.get("end_ns")) or self._first_unix_ns
        self._has_recordings = False
        self._boots: dict[Hashable, Header] = {}  # those that were recorded at the same time
        self._processes: dict[tuple[Hashable, int], Process] = {}  # by boot and pid

    def add(self, batch: Batch) -> None:
        header = batch.header
        self._has_recordings = True
        if header.unix_ns(0) is None or (header.start_unix_ns or 0) > self._last_unix_ns:
            return
        boot = boot_key(header)
        for record in batch.records(Process, ProcessExit):
            is_earlier = (header.unix_ns(record.time_ns) or 0) < self._first_unix_ns
            if isinstance(record, ProcessExit) and is_earlier:
                self._processes.pop((boot, record.pid), None)
            elif isinstance(record, Process) and self._may_be_ours(record, header):
                self._processes[boot, record.pid] = record
        if batch.end and (header.unix_ns(batch.end.time_ns) or 0) >= self._first_unix_ns:
            self._boots.setdefault(boot, header)

    def _may_be_ours(self, process: Process, header: Header) -> bool:
        if len(self._processes) >= MAX_CANDIDATES:
            return False
        if (header.unix_ns(process.start_ns) or 0) > self._first_unix_ns:
            return False
        return self._trace.pid == (process.namespace_pid or process.pid)

    def place(self) -> _Place | None:
        """Return the trace's place, or None with the reason in `failure`."""
        if not self._has_recordings:
            return None
        if not self._boots:
            return self._fail(
                "was made at a time that no recording here covers",
                "record the job while it is profiled, and check that the clocks are set",
            )
        named = {key: h for key, h in self._boots.items() if _same_host(h.host, self._trace.host)}
        boots = named or self._boots
        places = [
            _Place(boots[boot], process)
            for (boot, _), process in self._processes.items()
            if boot in boots
        ]
        rank = self._trace.settings.get("rank")
        if rank is not None:
            places = [p for p in places if p.process and p.process.rank == rank] or places
        # One process in a container may be described under both of its pids. Its events carry
        # the one that it was described under last.
        places = list({_identity(place): place for place in places}.values())
        if len(places) == 1:
            return places[0]
        if not places and len(boots) == 1 and (named or self._trace.host is None):
            return _Place(next(iter(boots.values())))
        if places:
            return self._fail(
                f"is of pid {self._trace.pid}, which several recorded processes had",
                "give only the recording of its own job",
            )
        return self._fail(
            f"is of pid {self._trace.pid}, which no recording of that time has",
            "give only the recording from the host that it ran on",
        )

    def _fail(self, cause: str, remedy: str) -> _Place | None:
        name = self._trace.settings.get("file", "a PyTorch trace")
        self.failure = f"{name} {cause}, so its steps are not matched with stalls: {remedy}"
        return None


def _same_host(one: str | None, other: str | None) -> bool:
    """Compare two names without their domains."""
    if one is None or other is None:
        return False
    return one.partition(".")[0].lower() == other.partition(".")[0].lower()


def _identity(place: _Place) -> Hashable:
    process = place.process
    if process is None or process.start_ns is None:
        return place
    return boot_key(place.header), process.start_ns, process.cgroup


class _Move:
    """Rewrites one trace's batches for its place. With no place it leaves them alone."""

    def __init__(self, original: Header, place: _Place | None) -> None:
        self.original = original
        self._place = place
        self._header = original
        self._shift_ns = 0
        if place is None:
            return
        recording = place.header
        self._shift_ns = (original.unix_ns(0) or 0) - (recording.unix_ns(0) or 0)
        self._header = attrs.evolve(
            original,
            host=recording.host,
            boot_id=recording.boot_id,
            kernel=recording.kernel,
            gpus=recording.gpus,
            simulated=recording.simulated,
            pid=place.process.pid if place.process else original.pid,
            start_ns=(original.start_ns or 0) + self._shift_ns,
            settings={"file": original.settings.get("file")},
        )

    def apply(self, batch: Batch) -> Batch:
        if self._place is None:
            return batch
        end = batch.end
        if end and end.time_ns is not None:
            end = attrs.evolve(end, time_ns=end.time_ns + self._shift_ns)
        if batch.count(Process):
            described = [self._describe(process) for process in batch.records(Process)]
            return Batch(described, header=self._header, end=end)
        tables = map(self._move_table, batch.tables.values())
        return Batch.from_tables(tables, batch.order, header=self._header, end=end)

    def _describe(self, process: Process) -> Process:
        """The recording knows more about its process than the trace does, but for the rank."""
        recorded = self._place.process if self._place else None
        time_ns = self._header.start_ns
        if recorded is None or process.pid != self.original.pid:
            return attrs.evolve(process, time_ns=time_ns)
        rank = process.rank if recorded.rank is None else recorded.rank
        return attrs.evolve(recorded, time_ns=time_ns, rank=rank)

    def _move_table(self, table: Table) -> Table:
        columns = dict(table.columns)
        for name in columns.keys() & _TIMES:
            columns[name] = (arrays.raw(table, name) + self._shift_ns).tobytes()
        if "pid" in columns:
            pids = arrays.raw(table, "pid").copy()
            pids[pids == self.original.pid] = self._header.pid
            columns["pid"] = pids.tobytes()
        return Table(table.kind, table.length, columns)
