"""The one reading of faults, hangs and resets, for the report and for every live view.

`Incidents` takes the batches of one boot of one host. The kernel log's lines go to an
`Interpreter` for each trace, and the driver's events are turned into drafts here. Both end in one
`IncidentList`, where whatever was reported twice becomes one incident.

Two things cannot be decided when they are first seen. A queue's buffer is also freed at an ordinary
exit, so that incident is taken back if its process then exits. A message with no time, from a
job's stderr, is folded into its twin in a recording whenever that turns up.
"""

from collections import deque
from collections.abc import Hashable

from tracer import records
from tracer.logs.incident import FATAL, IDS, Incident, Witness
from tracer.logs.incident_list import MAX_INCIDENTS, IncidentList, is_alike, is_same_gpu
from tracer.logs.interpreter import Interpreter, Unexplained, finish_reset
from tracer.logs.versions import BootFacts
from tracer.records.batch import Batch
from tracer.records.header import Header, trace_key
from tracer.records.table import Table
from tracer.text import SECOND_NS

__all__ = ["FATAL", "IDS", "KINDS", "Incident", "Incidents"]

_Event = records.VmFault | records.ResetStart | records.ResetEnd | records.Throttle
KINDS: tuple[type[records.Record], ...] = (
    records.KernelLog,
    records.VmFault,
    records.ResetStart,
    records.ResetEnd,
    records.Throttle,
)

SETTLE_NS = 2 * SECOND_NS  # the kernel log is read about once a second
EXIT_NS = 5 * SECOND_NS  # from the freeing of a queue's buffer to the exit that explains it
MAX_INTERPRETERS = 1024
MAX_THREADS = 4096
MAX_REASONS = 64
_MAX_UNTIMED = 64
_RECENT_TABLES = 32


class Incidents:
    """The incidents of one boot of one host. Give it every batch of every trace of that boot.

    `boot` has the versions that the log's boot lines gave, and `unexplained` the driver's
    complaints that match no pattern. `driver_lines` counts the log's lines, known or not.
    """

    def __init__(self) -> None:
        self.boot = BootFacts()
        self.unexplained = Unexplained()
        self.driver_lines = 0
        self._list = IncidentList()
        self._interpreters: dict[Witness, Interpreter] = {}
        self._pids: dict[int, int] = {}  # of the threads that are not their process's first
        self._evictions: deque[Table] = deque(maxlen=_RECENT_TABLES)
        self._exits: deque[Table] = deque(maxlen=_RECENT_TABLES)
        self._doubtful: dict[Incident, None] = {}  # freed buffers that an exit may yet explain
        self._untimed: dict[Incident, None] = {}
        self._unsettled: dict[Incident, None] = {}
        self._numbers_seen = 0

    @property
    def forgotten(self) -> int:
        """How many old incidents `all` no longer has. They are still counted."""
        return self._list.forgotten

    def add(self, batch: Batch) -> list[Incident]:
        """Take in a batch. Returns the incidents that are new or have changed."""
        tables = batch.tables
        if records.TaskName in tables:
            self._learn_threads(tables[records.TaskName])
        if records.QueueEvict in tables:
            self._evictions.append(tables[records.QueueEvict])
        if records.ProcessExit in tables:
            self._exits.append(tables[records.ProcessExit])
        if any(kind in tables for kind in KINDS):
            self._read(batch)
        if self._doubtful:
            self._resolve_doubts(batch)
        changed = list(self._list.changed)
        self._list.changed.clear()
        return changed

    def all(self) -> list[Incident]:
        """Return the incidents in time order. Those with no time come last, in the log's order."""
        return sorted(
            self._list, key=lambda each: (each.time_ns is None, each.time_ns, each.number)
        )

    def count(self, id_: str, gpu_id: int | None = None) -> int:
        """Return how often something occurred, on the host or on one GPU or partition."""
        if gpu_id is not None:
            return self._list.by_gpu[id_, gpu_id]
        return sum(count for (kind, _), count in self.counts().items() if kind == id_)

    def counts(self) -> dict[tuple[str, str | None], int]:
        """Return how often each kind occurred at each PCI address. Live, none ever falls."""
        counts = self._list.by_address.copy()
        for incident in self._doubtful:
            counts[incident.id, incident.pci_address] -= incident.count
        return dict(+counts)

    def take_settled(self, now_ns: int | None = None) -> list[Incident]:
        """Return each incident once, when its lines have had time to arrive. With no time, all."""
        settled = []
        for incident in list(self._unsettled):
            wait_ns = EXIT_NS if incident in self._doubtful else SETTLE_NS
            if now_ns is None or incident.time_ns is None or now_ns >= incident.time_ns + wait_ns:
                del self._unsettled[incident]
                self._doubtful.pop(incident, None)
                settled.append(incident)
        return sorted(settled, key=lambda incident: (incident.time_ns or 0, incident.number))

    def _read(self, batch: Batch) -> None:
        header, trace = batch.header, trace_key(batch.header)
        used: dict[str | None, Interpreter] = {}
        for record in batch.only(KINDS):
            if isinstance(record, records.KernelLog):
                if record.source not in used:
                    used[record.source] = self._interpreter(header, trace, record.source)
                used[record.source].add(record)
                self.driver_lines += "amdgpu" in record.text
            elif isinstance(record, _Event):
                self._add_event(record, header, trace)
        for interpreter in used.values():
            interpreter.flush()
        for incident in self._list.changed:
            if incident.number >= self._numbers_seen:
                self._welcome(incident)
        self._numbers_seen = max([self._numbers_seen, *(i.number + 1 for i in self._list.changed)])
        for incident in list(self._untimed):
            self._fold_into_twin(incident)

    def _interpreter(self, header: Header, trace: Hashable, source: str | None) -> Interpreter:
        witness = Witness(source or ("file" if header.target == "log" else "kernel"), trace)
        if witness not in self._interpreters:
            if len(self._interpreters) >= MAX_INTERPRETERS:
                del self._interpreters[next(iter(self._interpreters))]
            self._interpreters[witness] = Interpreter(
                self._list, witness, self.boot, self.unexplained
            )
        interpreter = self._interpreters[witness]
        interpreter.gpus = header.gpus
        return interpreter

    def _add_event(self, event: _Event, header: Header, trace: Hashable) -> None:
        incidents, witness = self._list, Witness("event", trace, event.gpu_id)
        draft = Incident(id="gpu-reset", time_ns=event.time_ns)
        if event.gpu_id is not None:
            draft.gpu_ids = (event.gpu_id,)
            addresses = (gpu.pci_address for gpu in header.gpus if gpu.gpu_id == event.gpu_id)
            draft.pci_address = next(addresses, None)
        if isinstance(event, records.VmFault):
            draft.id, draft.name = "vm-fault", event.name or None
            if event.tid:
                draft.tid, draft.pid = event.tid, self._pids.get(event.tid, event.tid)
            incidents.record(draft, witness, incidents.find(draft, witness), 1)
        elif isinstance(event, records.Throttle):
            draft.id = "throttled"
            incident = incidents.record(draft, witness, incidents.find(draft, witness), 1)
            if len(incident.reasons) < MAX_REASONS:
                incident.reasons.update(dict.fromkeys(event.reasons[:MAX_REASONS]))
        elif isinstance(event, records.ResetStart):
            draft.sequence = event.sequence
            reset = incidents.record(draft, witness, incidents.find_reset_start(draft, witness))
            reset.cause = event.cause or reset.cause  # the event says more than the log
            reset.recovered = bool(reset.recovered)
            reset.facts["begun"] = "yes"
        else:
            draft.sequence = event.sequence
            reset = incidents.record(draft, witness, incidents.find_reset_under_way(draft, witness))
            finish_reset(incidents, reset, witness)

    def _welcome(self, incident: Incident) -> None:
        """Put a new incident on the lists of those that wait for something."""
        _append(self._unsettled, incident, MAX_INCIDENTS)
        if incident.time_ns is None:
            _append(self._untimed, incident, _MAX_UNTIMED)
        elif incident.id == "queue-buffer-freed":
            incident.pid = self._evicted_at(incident.time_ns)
            _append(self._doubtful, incident, _MAX_UNTIMED)

    def _learn_threads(self, names: Table) -> None:
        for pid, tid in zip(names.numbers("pid"), names.numbers("tid"), strict=True):
            self._pids.pop(tid, None)
            if pid != tid:
                if len(self._pids) >= MAX_THREADS:
                    del self._pids[next(iter(self._pids))]
                self._pids[tid] = pid
        for fault in self._list.near("vm-fault", None):
            if fault.tid is not None and fault.pid == fault.tid:
                fault.pid = self._pids.get(fault.tid, fault.pid)

    def _evicted_at(self, time_ns: int) -> int | None:
        """Return the process whose queues were stopped at that moment, if there is just one."""
        pids = {
            eviction.pid
            for table in self._evictions
            for eviction in table.slice(max(table.length - 64, 0), table.length).records()
            if eviction.trigger == "svm" and abs(eviction.time_ns - time_ns) <= SECOND_NS // 10
        }
        return pids.pop() if len(pids) == 1 else None

    def _resolve_doubts(self, batch: Batch) -> None:
        exits = [found for table in self._exits for found in table.records()]
        readings = batch.tables.get(records.HostActivity)
        now_ns = max(readings.numbers("time_ns")) if readings else 0
        for incident in list(self._doubtful):
            time_ns = incident.time_ns or 0
            if any(
                incident.pid in (None, found.pid) and abs((found.time_ns or 0) - time_ns) <= EXIT_NS
                for found in exits
            ):
                self._take_back(incident)
            elif now_ns > time_ns + EXIT_NS:
                del self._doubtful[incident]

    def _fold_into_twin(self, untimed: Incident) -> None:
        is_from_stderr = all(witness.channel == "runtime" for witness in untimed.witnesses)
        for twin in self._list.near(untimed.id, None):
            if untimed.time_ns is not None or (twin.time_ns is None and not is_from_stderr):
                continue
            if untimed.id == "gpu-reset":
                is_twin = is_same_gpu(twin, untimed)
            else:
                is_twin = is_alike(twin, untimed) and twin.address in (None, untimed.address)
            if is_twin and not twin.witnesses.keys() & untimed.witnesses.keys():
                twin.witnesses.update(untimed.witnesses)
                twin.faults += untimed.faults
                twin.facts = untimed.facts | twin.facts
                for text in untimed.lines:
                    twin.keep_line(text)
                self._take_back(untimed)
                return

    def _take_back(self, incident: Incident) -> None:
        if incident in self._list:
            self._list.remove(incident)
        for waiting in self._doubtful, self._untimed, self._unsettled:
            waiting.pop(incident, None)


def _append(waiting: dict[Incident, None], incident: Incident, limit: int) -> None:
    if len(waiting) >= limit:
        del waiting[next(iter(waiting))]
    waiting[incident] = None
