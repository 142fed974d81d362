"""One row for each stall of a process, as the report counts them. It imports no numpy.

A `Stall` record is one GPU's report, so adding those up gives a job on eight GPUs eight times its
time. These rows add up to the report's totals.
"""

import attrs

from tracer import records
from tracer.analysis import stall_counting
from tracer.analysis.cause_matching import CauseMatcher
from tracer.analysis.processes import Life, Machine, Processes
from tracer.analysis.stall_history import Span, StallHistory, StallReader, latest_time
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.overlap import Overlaps
from tracer.text import MINUTE_NS

MAX_HELD = 100_000  # stalls
MAX_PROCESSES = 200_000
_KINDS = (records.QueueEvict, records.QueueRestore, records.Stall, records.StallCause)


@attrs.frozen(kw_only=True)
class ProcessStall:
    """A time in which a process's queues were stopped on at least one GPU.

    `life` says who the process is. `duration_ns` is None if the end was lost, and for an "open"
    stall reaches to the end of the trace. `cause` is None unless the kernel's probes recorded it.
    """

    header: Header
    life: Life
    time_ns: int
    duration_ns: int | None
    outcome: str
    triggers: tuple[str, ...]
    retries: int
    gpu_ids: tuple[int, ...]
    cause: records.StallCause | None


class ProcessStalls:
    """Give it paired batches of any traces, and then call `finish`. Each stall is returned once.

    Another trace may yet say more about a stall, so they are held back while there is room.
    """

    def __init__(self) -> None:
        self._overlaps = Overlaps()
        self._processes = Processes(max_processes=MAX_PROCESSES)
        self._reader = StallReader(self._processes)
        self._histories: dict[Life, StallHistory] = {}
        self._matchers: dict[Machine, CauseMatcher[None]] = {}
        self._latest_ns: dict[Machine, int] = {}
        self._held = 0

    def add(self, batch: Batch) -> list[ProcessStall]:
        """Take a batch, and return the old stalls for which there is no more room."""
        machine = self._processes.add(batch)
        self._latest_ns[machine] = max(self._latest_ns.get(machine, 0), latest_time(batch) or 0)
        batch = self._overlaps.filter(batch, kinds=_KINDS)
        for cause in batch.records(records.StallCause):
            self._matcher(machine).add_cause(cause)
        for life, _, span in self._reader.read(batch):
            if life not in self._histories:
                self._histories[life] = StallHistory(None)
            history = self._histories[life]
            self._held -= len(history)
            history.add(span)
            self._held += len(history)
        if self._held <= MAX_HELD:
            return []
        settled = self._take(keep_ns=MINUTE_NS)
        if self._held > MAX_HELD // 2:
            settled += self._take(keep_ns=stall_counting.SAME_STALL_NS)
        if self._held > MAX_HELD // 2:
            settled += self.finish()
        return settled

    def finish(self) -> list[ProcessStall]:
        """Return all the stalls that are still held."""
        return self._take(keep_ns=None)

    def _take(self, *, keep_ns: int | None) -> list[ProcessStall]:
        """Return the stalls that ended more than `keep_ns` before their machine's latest record."""
        rows = []
        for life, history in list(self._histories.items()):
            until_ns = None if keep_ns is None else self._latest_ns[life.machine] - keep_ns
            rows += [self._row(life, span) for span in history.take(until_ns)]
            if not history:
                del self._histories[life]
        self._held = sum(map(len, self._histories.values()))
        return sorted(rows, key=lambda row: (row.life.machine.index, row.time_ns, row.life.pid))

    def _row(self, life: Life, span: Span) -> ProcessStall:
        matcher = self._matcher(life.machine)
        return ProcessStall(
            header=span.header,
            life=life,
            time_ns=span.start_ns,
            duration_ns=span.duration_ns,
            outcome=span.outcome,
            triggers=stall_counting.known_triggers(span.triggers),
            retries=span.retries,
            gpu_ids=tuple(sorted(span.gpu_ids)),
            cause=matcher.add_stall(life.pid, span.start_ns, span.duration_ns),
        )

    def _matcher(self, machine: Machine) -> CauseMatcher[None]:
        if machine not in self._matchers:
            self._matchers[machine] = CauseMatcher()
        return self._matchers[machine]
