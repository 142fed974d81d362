"""What drawing one trace needs: its clock, its groups of tracks, and who its processes are."""

from collections.abc import Hashable, Iterable

import numpy as np

from tracer.analysis.processes import Life, Machine, Processes
from tracer.analysis.symbols.lookup import Symbols
from tracer.export.perfetto.packets import BEGIN, INSTANT, Arguments, Packets
from tracer.export.perfetto.tracks import Tree
from tracer.records import Mapping, TaskName
from tracer.records.arrays import Array, Numbers
from tracer.records.batch import Batch
from tracer.records.header import Header

MAX_PROCESSES = 100_000  # any more may be called by their pid alone
MAX_PROCESS_NAME = 64
MAX_SYMBOL_TABLES = 64  # one for each machine with samples
LATEST_NS = 2**63 - 1


class Names:
    """What the processes, and the code in them, are called.

    Perfetto keeps a track's first name, and a process is often described only after its first
    events. So whoever can read the batches twice gives all of them as `ahead`.
    """

    def __init__(self, ahead: Iterable[Batch] = ()) -> None:
        self.processes = Processes(max_processes=MAX_PROCESSES)
        self._symbols: dict[Machine, Symbols] = {}
        self._log_headers: dict[Hashable, Header] = {}
        self._knows_all = False
        for batch in ahead:
            self._learn(batch)
            self._knows_all = True

    def add(self, batch: Batch) -> None:
        """Learn from a batch that is about to be drawn, unless it was read ahead."""
        if not self._knows_all:
            self._learn(batch)

    def machine(self, header: Header) -> Machine:
        """Return the machine that a trace ran on, on either reading of it."""
        return self.processes.machine(self._lasting(header))

    def symbols(self, machine: Machine) -> Symbols | None:
        """Return what names a machine's code, or None if its traces have no mappings."""
        return self._symbols.get(machine)

    def _learn(self, batch: Batch) -> None:
        machine = self.processes.add(batch.with_origin(self._lasting(batch.header)))
        if batch.count(Mapping) or batch.count(TaskName):
            if machine not in self._symbols and len(self._symbols) >= MAX_SYMBOL_TABLES:
                del self._symbols[next(iter(self._symbols))]
            if machine not in self._symbols:
                self._symbols[machine] = Symbols()
            self._symbols[machine].feed(batch)

    def _lasting(self, header: Header) -> Header:
        """A log with no host is known only by its header, which each reading makes anew."""
        file = header.settings.get("file")
        if header.host is None and header.trace_id is None and isinstance(file, str):
            return self._log_headers.setdefault(file, header)
        return header


class Canvas:
    """One trace's part of the timeline. `number` tells it from the other traces.

    `offset_ns` is added to each of its times.
    """

    def __init__(
        self,
        packets: Packets,
        tree: Tree,
        names: Names,
        header: Header,
        *,
        number: int,
        offset_ns: int,
    ) -> None:
        self.packets = packets
        self.tree = tree
        self.names = names
        self.header = header
        self.number = number
        self._offset_ns = min(max(offset_ns, -LATEST_NS), LATEST_NS)
        self._gpu_names = {gpu.gpu_id: gpu.name for gpu in header.gpus}
        self._host = header.host or "Unknown host"
        if header.simulated:
            self._host += " (simulated)"

    def time(self, time_ns: int | None) -> int:
        """Return where a time is drawn. None is at the start. Perfetto drops a negative time."""
        if time_ns is None:
            time_ns = self.header.start_ns or 0
        return min(max(time_ns + self._offset_ns, 0), LATEST_NS)

    def times(self, times: Numbers) -> Array:
        """Return `time` of a whole column."""
        latest = min(LATEST_NS - self._offset_ns, LATEST_NS)
        moved = times.values.clip(-self._offset_ns, latest) + self._offset_ns
        return np.where(times.missing, self.time(None), moved)

    def process(self, pid: int, time_ns: int | None) -> Life:
        """Return the process that held a pid at a time."""
        return self.names.processes.holder(self.names.machine(self.header), pid, time_ns)

    def group(self, process: Life | None = None, gpu_id: int | None = None) -> int:
        """Return the group of a process, of a GPU, of that process on that GPU, or of the host."""
        parent = self.tree.track(None, self._host, key=self._host)
        if process is not None:
            parent = self.tree.track(parent, _title(process), key=process.index)
        if gpu_id:
            title = f"GPU {gpu_id}"
            if self._gpu_names.get(gpu_id):
                title += f" ({self._gpu_names[gpu_id]})"
            parent = self.tree.track(parent, title)
        return parent

    def draw_one(
        self,
        group: int,
        row: str,
        *,
        category: str,
        name: str,
        time_ns: int | None,
        end_ns: int | None = None,
        arguments: Arguments = (),
    ) -> None:
        """Draw one slice or, with no `end_ns`, one instant."""
        start = self.time(time_ns)
        end = None if end_ns is None else max(self.time(end_ns), start)
        lane = self.tree.row(group, row).lane(start, end or start)
        shape = INSTANT if end is None else BEGIN
        template = self.packets.template(shape, category, name, arguments)
        self.packets.event(template, lane, start, end)
        self.checkpoint()

    def checkpoint(self) -> None:
        """Bound the memory that drawing has taken. Rows and templates from before are void."""
        self.packets.checkpoint()
        self.tree.checkpoint()


def _title(process: Life) -> str:
    title = f"{(process.name or 'Process')[:MAX_PROCESS_NAME]} {process.pid}"
    if process.rank is not None:
        title += f" (rank {process.rank})"
    return title
