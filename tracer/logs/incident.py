"""One incident: what is known of it, whose fault it likely is, and a sentence that says it."""

from collections.abc import Callable, Collection, Hashable

import attrs

from tracer.logs.faults import SHADER, Fault
from tracer.text import MINUTE_NS, SECOND_NS, plural

MAX_LINES = 20
MAX_WITNESSES = 256

# For each kind of incident, the longest silence within one burst.
BURST_GAP_NS = {
    "vm-fault": 10 * SECOND_NS,
    "gpu-reset": 0,  # each reset is an incident of its own
    "ring-timeout": 90 * SECOND_NS,
    "scheduler-hang": MINUTE_NS,
    "smu-hang": 10 * MINUTE_NS,
    "svm-limit": MINUTE_NS,
    "runlist-oversubscribed": 10 * MINUTE_NS,
    "slow-restore": 60 * MINUTE_NS,  # the kernel reports these ever more rarely
    "queue-buffer-freed": 10 * SECOND_NS,
    "hardware-error": 10 * MINUTE_NS,
    "throttled": 150 * SECOND_NS,  # the driver reports at most about one a minute
    "oom-kill": 0,
    "hung-task": 10 * MINUTE_NS,  # the kernel repeats itself every two minutes
    "driver-crash": 10 * MINUTE_NS,
    "queue-error": 10 * SECOND_NS,
}
IDS = tuple(BURST_GAP_NS)
# These end or hang a job. The others slow it down.
FATAL = tuple(i for i in IDS if i not in ("runlist-oversubscribed", "slow-restore", "throttled"))
# The hardware errors from which the GPU carries on unharmed.
HARMLESS_ERRORS = ("correctable", "deferred", "link correctable")

# Two traces that saw the same occurrence give it times that are at most this far apart.
_SAME_MOMENT_NS = SECOND_NS
_UNKNOWN_GPU = "the GPU"


@attrs.frozen
class Witness:
    """Who told us. `channel` is "event", "kernel", "file" (a saved kernel log) or "runtime"."""

    channel: str
    trace: Hashable
    gpu_id: int | None = None


@attrs.define
class Testimony:
    """What one witness has said of an incident."""

    first_ns: int
    last_ns: int
    count: int = 0
    is_over: bool = False  # it saw the GPU recover, so its next report is of a new incident


@attrs.define(eq=False, kw_only=True)
class Incident:
    """A fault, a hang, a reset or the like. Later lines and events add to it.

    `number` is its identity. `time_ns` and `end_ns` are the first and the last sign of it, and
    `stamp` is its date as a text log wrote it. `count` is how often it occurred in this burst.
    `cause` is the kind of hang, reset or error. `pid` is None if it concerns no one process.
    """

    id: str
    number: int = -1
    time_ns: int | None = None
    end_ns: int | None = None
    stamp: str | None = None
    pci_address: str | None = None
    gpu_ids: tuple[int, ...] = ()
    node: int | None = None  # the runtime's number for the GPU
    pid: int | None = None
    tid: int | None = None
    name: str | None = None
    count: int = 0
    recovered: bool | None = None
    cause: str | None = None
    sequence: int | None = None  # the driver's number for a reset
    pasid: int | None = None  # the driver's number for the faulting process
    faults: list[Fault] = attrs.field(factory=list)  # the first few of a burst
    facts: dict[str, str] = attrs.field(factory=dict)  # the other groups of its patterns
    reasons: dict[str, None] = attrs.field(factory=dict)  # for throttling, in order
    lines: list[str] = attrs.field(factory=list)
    place_in_log: tuple[int, int] | None = None  # the time and the number of its first line
    witnesses: dict[Witness, Testimony] = attrs.field(factory=dict)

    def hear(self, witness: Witness, time_ns: int | None, occurrences: int) -> None:
        """Note that a witness saw a sign of this incident, which may be a new occurrence."""
        moment = time_ns or 0
        if witness not in self.witnesses and len(self.witnesses) < MAX_WITNESSES:
            self.witnesses[witness] = Testimony(moment, moment)
        testimony = self.witnesses.get(witness)
        if testimony:
            testimony.count += occurrences
            testimony.last_ns = max(testimony.last_ns, moment)
        if time_ns is not None:
            self.time_ns = time_ns if self.time_ns is None else min(self.time_ns, time_ns)
            self.end_ns = time_ns if self.end_ns is None else max(self.end_ns, time_ns)
        self.count = 1 if self.id == "gpu-reset" else max(self.count, self._fewest_occurrences(), 1)

    def _fewest_occurrences(self) -> int:
        """Count what the witnesses prove: those that watched at the same time saw the same."""
        totals: dict[str, int] = {}
        open_runs: dict[str, Testimony] = {}
        for witness, told in sorted(self.witnesses.items(), key=lambda item: item[1].first_ns):
            run = open_runs.get(witness.channel)
            if run is None or told.first_ns > run.last_ns + _SAME_MOMENT_NS:
                run = open_runs[witness.channel] = Testimony(told.first_ns, told.last_ns)
            rise = max(told.count - run.count, 0)
            totals[witness.channel] = totals.get(witness.channel, 0) + rise
            run.count += rise
            run.last_ns = max(run.last_ns, told.last_ns)
        return max(totals.values(), default=0)

    def concerns(self, pids: Collection[int] | None) -> bool:
        """Whether it is of one of these processes, or of everybody. None means every process."""
        return pids is None or self.pid is None or self.pid in pids or self.tid in pids

    def keep_line(self, text: str) -> None:
        """Keep one of the log's lines about it, if it is new and there is room."""
        if len(self.lines) < MAX_LINES and text not in self.lines:
            self.lines.append(text)

    @property
    def story_order(self) -> tuple[bool, int, int]:
        """Where it comes in the story. The log's order is surer than an event's own clock."""
        return self.time_ns is None, *(self.place_in_log or (self.time_ns or 0, self.number))

    @property
    def fault(self) -> Fault:
        """The details of the burst's first fault, or of the next where a paste has cut it."""
        return max(
            self.faults,
            key=lambda fault: (fault.client is not None, fault.address is not None),
            default=Fault(),
        )

    @property
    def address(self) -> int | None:
        """The start of the page that a fault was in."""
        return self.fault.address

    @property
    def access(self) -> str | None:
        """Whether a fault was a "read" or a "write"."""
        return self.fault.access

    @property
    def client(self) -> str | None:
        """The log's name for the part of the GPU that faulted, such as "TCP"."""
        return self.fault.client

    @property
    def is_fatal(self) -> bool:
        """Whether it ends or hangs a job, and does not merely slow it."""
        return self.id in FATAL and self.cause not in HARMLESS_ERRORS

    @property
    def suspect(self) -> str | None:
        """Whose fault it likely is: "job", "driver", "hardware", "host", or None if unknown."""
        if self.id == "vm-fault":
            return self.fault.suspect
        if self.id == "gpu-reset":
            known = (who for word, who in _RESET_SUSPECTS.items() if word in (self.cause or ""))
            return next(known, None)
        return _SUSPECTS.get(self.id)

    @property
    def gpu(self) -> str:
        """The GPU's best known name, such as "GPU 0000:0a:00.0"."""
        if self.pci_address:
            return f"GPU {self.pci_address}"
        if self.gpu_ids:
            return f"GPU {' and '.join(map(str, self.gpu_ids[:8]))}"
        return _UNKNOWN_GPU if self.node is None else f"GPU node {self.node}"

    @property
    def has_gpu(self) -> bool:
        """Whether anything says which GPU it was."""
        return self.gpu != _UNKNOWN_GPU

    @property
    def process(self) -> str | None:
        """The process, such as "python (4242)"."""
        if self.pid is None:
            return None
        return f"{self.name} ({self.pid})" if self.name else f"pid {self.pid}"

    @property
    def outcome(self) -> str:
        """How a reset ended, as the end of a sentence. It is empty where we could not be told."""
        if self.recovered:
            return ", and recovered"
        if "failed" in self.facts:
            return ", and did not recover"
        if "resuming" in self.facts:
            return ", and was starting again when last seen"
        return "" if self.recovered is None else ", and no recovery was seen"

    @property
    def description(self) -> str:
        """What happened, as a sentence without a time or a full stop. It holds outside text."""
        text = _DESCRIPTIONS[self.id](self)
        if self.count > 1 and self.id not in ("slow-restore", "ring-timeout"):
            text += f" ({self.count:,} times)"
        return text


_RESET_SUSPECTS = {"MES": "driver", "HWS": "driver", "RAS": "hardware", "ECC": "hardware"}
_SUSPECTS = {
    "scheduler-hang": "driver",
    "smu-hang": "driver",
    "driver-crash": "driver",
    "svm-limit": "host",
    "runlist-oversubscribed": "job",
    "hardware-error": "hardware",
    "throttled": "hardware",
    "oom-kill": "host",
    "queue-error": "job",
}
_HARDWARE_ERRORS = {
    "correctable": "corrected an error in its hardware",
    "deferred": "found damaged data that nothing has used yet",
    "uncorrectable": "had a hardware error that it could not correct",
    "bad pages": "has more bad memory pages than it is allowed",
    "overheated": "overheated",
    "lost": "stopped answering on the PCIe bus",
    "link correctable": "corrected an error on its PCIe link",
    "link": "had an error on its PCIe link that could not be corrected",
}


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


def _vm_fault(incident: Incident) -> str:
    fault, process = incident.fault, incident.process
    actor = fault.unit or process
    if fault.unit and process:
        actor = f"{fault.unit} {'of' if fault.unit == SHADER else 'working for'} {process}"
    if actor is None:
        actor = _capital(incident.gpu)
    elif incident.has_gpu:
        actor = f"On {incident.gpu}, {actor}"
    elif fault.unit:
        actor = _capital(actor)
    if fault.gpu_is_gone:
        return f"{actor} faulted, with the GPU no longer answering on the PCIe bus"
    if fault.address is None and fault.problem is None:
        return f"{actor} made a forbidden memory access"
    verb = {"read": "read from", "write": "wrote to"}.get(fault.access or "", "faulted on")
    if fault.address is None:
        return f"{actor} {verb} an address that {fault.problem}"
    which = f", which {fault.problem}" if fault.problem else ""
    return f"{actor} {verb} {fault.address:#x}{which}"


def _gpu_reset(incident: Incident) -> str:
    gpu = _capital(incident.gpu)
    if incident.cause == "GPU Hang" and incident.outcome:
        return f"{gpu} hung, and was reset{incident.outcome}"
    if incident.cause == "GPU Hang":  # all that the runtime is told
        return f"{gpu} hung, and the driver reset it"
    cause = f" ({incident.cause})" if incident.cause else ""
    return f"{gpu} was reset{cause}{incident.outcome}"


def _ring_timeout(incident: Incident) -> str:
    work = f"Work of {incident.process}" if incident.process else "Work"
    if "other_processes" in incident.facts:
        work += " and others"
    text = f"{work} timed out on ring {incident.cause} of {incident.gpu}"
    if incident.count > 1:
        text += f" ({incident.count:,} times)"
    endings = {"worked": ", and a reset worked", "failed": ", and resetting the ring failed"}
    return text + endings.get(incident.facts.get("ring_reset", ""), "")


def _scheduler_hang(incident: Incident) -> str:
    scheduler = f"scheduler ({incident.cause})" if incident.cause else "scheduler"
    return f"The {scheduler} of {incident.gpu} stopped answering the driver"


def _svm_limit(_: Incident) -> str:
    return "Mapping host memory for a GPU failed, at the limit on resident host memory"


def _runlist(incident: Incident) -> str:
    reason = incident.cause or "too many queues or processes"
    return f"Processes have to take turns on {incident.gpu}: {reason}"


def _slow_restore(incident: Incident) -> str:
    total = plural(int(incident.facts.get("total", 1)), "time")
    return f"The driver took over 10 ms to restart a process's GPU work, {total} since boot"


def _queue_buffer_freed(incident: Incident) -> str:
    who = incident.process or "A process"
    return f"{who} unmapped a buffer that its GPU queue needs, so the driver stopped its queues"


def _hardware_error(incident: Incident) -> str:
    block = f" (in the {incident.facts['block']} block)" if "block" in incident.facts else ""
    return f"{_capital(incident.gpu)} {_HARDWARE_ERRORS[incident.cause or 'uncorrectable']}{block}"


def _oom_kill(incident: Incident) -> str:
    whose = "its cgroup" if incident.cause else "the host"
    return f"The kernel killed {incident.process}, because {whose} ran out of memory"


def _hung_task(incident: Incident) -> str:
    return f"{incident.process} was stuck in the GPU driver for over {incident.facts['seconds']} s"


def _driver_crash(incident: Incident) -> str:
    where = f", while running {incident.process}" if incident.process else ""
    if incident.cause == "lockup":
        how_long = f" for {incident.facts['seconds']} s" if "seconds" in incident.facts else ""
        return f"A CPU was stuck in the GPU driver{how_long}{where}"
    return f"The kernel crashed in the GPU driver (an oops){where}"


_DESCRIPTIONS: dict[str, Callable[[Incident], str]] = {
    "vm-fault": _vm_fault,
    "gpu-reset": _gpu_reset,
    "ring-timeout": _ring_timeout,
    "scheduler-hang": _scheduler_hang,
    "smu-hang": lambda each: f"The power firmware (SMU) of {each.gpu} stopped answering",
    "svm-limit": _svm_limit,
    "runlist-oversubscribed": _runlist,
    "slow-restore": _slow_restore,
    "queue-buffer-freed": _queue_buffer_freed,
    "hardware-error": _hardware_error,
    "throttled": lambda each: f"{_capital(each.gpu)} slowed down to stay within its limits",
    "oom-kill": _oom_kill,
    "hung-task": _hung_task,
    "driver-crash": _driver_crash,
    "queue-error": lambda each: f"The runtime aborted a GPU queue with {each.cause}",
}
