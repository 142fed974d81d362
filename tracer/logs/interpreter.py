"""One log's lines in, incidents out.

A failure takes many lines, and only the first says what it is. So for each GPU the interpreter
remembers the fault whose lines are still coming, and which incident a line that names a process
is about. GPUs are told apart by PCI address, since their lines interleave.

A fault's first line is held back for the next, which names its process and so decides its burst.
The kernel's own reports, which come with a stack, are left to `stacks.py`.

A GPU that is being reset answers nothing, so the hangs and faults that it reports meanwhile are
after-effects, and no incidents.
"""

import re
from collections.abc import Sequence
from typing import TypeVar

import attrs

from tracer.logs import patterns, stacks
from tracer.logs.faults import Fault
from tracer.logs.incident import Incident, Witness
from tracer.logs.incident_list import CLOCK_SLACK_NS, IncidentList, is_same_gpu, is_within
from tracer.logs.patterns import Message, Role
from tracer.logs.versions import BootFacts
from tracer.records import KernelLog
from tracer.records.header import Gpu
from tracer.text import MINUTE_NS, SECOND_NS

_T = TypeVar("_T")

MAX_GPUS = 256
MAX_UNEXPLAINED = 10
_FAULTS_KEPT = 2

# How long after a failure the driver's clean-up can still be its after-effect.
AFTERMATH_NS = MINUTE_NS
# The lines of one fault come within microseconds, but `dmesg -H` knows only the minute.
_LONGEST_FAULT_NS = MINUTE_NS + SECOND_NS

_HANGS = ("scheduler-hang", "smu-hang", "ring-timeout")
_FAILURES = ("vm-fault", "gpu-reset", *_HANGS)
# The driver's `enum AMDGPU_RESET_SRCS`, in the words of its reset event.
_RESET_SOURCES = {
    "1": "job hang",
    "2": "RAS error",
    "3": "MES hang",
    "4": "HWS hang",
    "5": "user trigger",
    "6": "user queue hang",
}
_FACTS = ("block", "buffer", "hot", "resuming", "seconds", "total", "vram_lost")
_ALARMING = re.compile(
    r"(?i)\b(?:error|fail(?:ed|ure)?|fault|fatal|timeout|timed out|illegal)\b|_FAULT"
    r"|^WARNING: |skipped device|device wedged|timer expired|buffer overflow"
)
_DISPLAY = re.compile(
    r"(?i)dm_|dmub|dmcub|\bdcn?\d*_|crtc|flip_done|REG_WAIT|edid|hdcp|displ|\bdp_"
)


@attrs.define
class _OpenFault:
    """A fault whose lines may still come. `incident` is None while its first line is held back."""

    draft: Incident
    details: Fault
    lines: list[str]
    incident: Incident | None = None
    is_proven: bool = True  # False while all that we have is a line that names a process


@attrs.define
class Unexplained:
    """The driver's lines that sound like trouble and match no pattern: a count, and the first.

    `has_kernel_crash` says that the kernel had an oops or a lockup, in the driver or elsewhere.
    """

    count: int = 0
    has_kernel_crash: bool = False
    lines: list[str] = attrs.field(factory=list)


class Interpreter:
    """Reads the lines of one witness, in the order in which they were written."""

    def __init__(
        self, incidents: IncidentList, witness: Witness, boot: BootFacts, unexplained: Unexplained
    ) -> None:
        self.gpus: Sequence[Gpu] = ()
        self._incidents, self._witness = incidents, witness
        self._boot, self._unexplained = boot, unexplained
        self._faults: dict[str | None, _OpenFault] = {}
        self._latest: dict[str | None, Incident] = {}  # by GPU; the most recent is last
        self._addresses: set[str] = set()  # of the GPUs that the driver has spoken of
        self._stacks = stacks.StackReader(incidents, witness)
        self._recorded = 0

    def add(self, line: KernelLog) -> None:
        """Take in the next line."""
        is_runtime = line.source == "runtime"
        message = patterns.match_runtime(line.text) if is_runtime else patterns.match(line.text)
        address = message.pci_address if message else patterns.pci_address(line.text)
        if address and len(self._addresses) < MAX_GPUS:
            self._addresses.add(address)
        if message is None:
            self._note_unmatched(line)
        elif message.pattern.role is Role.VERSION:
            self._boot.add(message.fields)
        elif message.pattern.id in stacks.IDS:
            self._add_stack_line(message, line)
        elif message.pattern.role is Role.PROCESS:
            self._name_process(message, line)
        elif message.pattern.id == "vm-fault":
            self._add_fault_line(message, line)
        else:
            self.flush()
            self._faults.pop(address, None)
            self._add_other(message, line)

    def flush(self) -> None:
        """Stop waiting for the line that names a fault's process."""
        for fault in self._faults.values():
            self._record_fault(fault)

    def _draft(self, message: Message, line: KernelLog) -> Incident:
        fields = message.fields
        draft = Incident(
            id=message.pattern.id or "vm-fault",
            time_ns=line.time_ns,
            stamp=line.stamp,
            pci_address=message.pci_address or fields.get("device"),
            cause=fields.get("cause") or fields.get("ring") or message.pattern.cause,
        )
        _take_process(draft, fields)
        if "source" in fields:
            draft.cause = _RESET_SOURCES.get(fields["source"])
        if "pasid" in fields:
            draft.pasid = int(fields["pasid"])
        if "node" in fields:
            draft.node = int(fields["node"])
        for gpu in self.gpus:
            by_node = draft.node is not None and gpu.node == draft.node
            if by_node or (draft.pci_address and gpu.pci_address == draft.pci_address):
                draft.gpu_ids += (gpu.gpu_id,)
                draft.pci_address = gpu.pci_address
        return draft

    def _record(self, draft: Incident, known: Incident | None, occurrences: int) -> Incident:
        incident = self._incidents.record(draft, self._witness, known, occurrences)
        self._note_place(incident, draft.time_ns)
        _put_last(self._latest, draft.pci_address, incident)
        return incident

    def _note_place(self, incident: Incident, time_ns: int | None) -> None:
        self._recorded += 1
        if incident.place_in_log is None and self._witness.channel != "runtime":
            incident.place_in_log = time_ns or 0, self._recorded

    def _add_fault_line(self, message: Message, line: KernelLog) -> None:
        role, address = message.pattern.role, message.pci_address
        fault = self._faults.get(address)
        if fault and not is_within(fault.draft.time_ns, line.time_ns, _LONGEST_FAULT_NS):
            fault = None
        if role is Role.OCCURS or fault is None or fault.details.repeats(message.fields):
            self._close_fault(address)
            if role is Role.DETAIL:
                return
            fault = _OpenFault(self._draft(message, line), Fault(), [])
            _put_last(self._faults, address, fault)
        fault.is_proven = True
        fault.details.learn(message.fields)
        self._keep_fault_line(fault, line)
        if role is not Role.OCCURS or "pid" in message.fields:
            self._record_fault(fault)

    def _close_fault(self, address: str | None) -> None:
        """Close the fault of one GPU, because its next one begins."""
        fault = self._faults.pop(address, None)
        if fault:
            self._record_fault(fault)

    def _keep_fault_line(self, fault: _OpenFault, line: KernelLog) -> None:
        if fault.incident is None:
            fault.lines.append(line.text)
        elif any(fault.details is kept for kept in fault.incident.faults):
            fault.incident.keep_line(line.text)
            self._incidents.changed[fault.incident] = None

    def _record_fault(self, fault: _OpenFault) -> None:
        if fault.incident or not fault.is_proven:
            return
        reset = self._reset_under_way(fault.draft)
        if reset and reset.recovered is False and self._witness.channel != "runtime":
            time_ns = fault.draft.time_ns
            if time_ns is not None and is_within(reset.end_ns, time_ns, CLOCK_SLACK_NS):
                fault.incident = reset  # the reset pulled the memory from under it
                return
        known = self._incidents.find(fault.draft, self._witness)
        incident = fault.incident = self._record(fault.draft, known, 1)
        if fault.draft.pid is not None:
            incident.pid = fault.draft.pid  # the driver's event names only a thread
        first = incident.fault
        is_complete = first.address is not None and first.client is not None
        if len(incident.faults) < _FAULTS_KEPT and not is_complete:
            incident.faults.append(fault.details)
            for text in fault.lines:
                incident.keep_line(text)

    def _name_process(self, message: Message, line: KernelLog) -> None:
        address = message.pci_address
        fault = self._faults.get(address)
        latest = self._latest_on(address)
        if "kernel" in message.fields:  # the runtime names the kernel that it aborted
            self.flush()
            latest = self._latest_on(address)
            if latest:
                latest.facts.setdefault("kernel", message.fields["kernel"])
                latest.keep_line(line.text)
        elif fault and fault.draft.pid is None and fault.details.address is None:
            _take_process(fault.draft, message.fields)
            self._keep_fault_line(fault, line)
            self._record_fault(fault)
            if fault.incident and fault.incident.pid is None and fault.incident.id == "vm-fault":
                _take_process(fault.incident, message.fields)
        elif latest and latest.id == "ring-timeout":
            if latest.pid is None:
                _take_process(latest, message.fields)
            elif int(message.fields["pid"]) not in (0, latest.pid):
                latest.facts["other_processes"] = "yes"
            latest.keep_line(line.text)
            self._incidents.changed[latest] = None
        else:  # a paste that begins inside a fault; only the fault's next line makes it count
            self._close_fault(address)
            held = _OpenFault(self._draft(message, line), Fault(), [line.text], is_proven=False)
            _put_last(self._faults, address, held)

    def _latest_on(self, address: str | None) -> Incident | None:
        if address is None:
            return next(reversed(self._latest.values()), None)
        return self._latest.get(address) or self._latest.get(None)

    def _add_stack_line(self, message: Message, line: KernelLog) -> None:
        if message.pattern.id == "driver-crash" and message.pattern.role is not Role.PROCESS:
            self._unexplained.has_kernel_crash = True
        incident = self._stacks.add(message, line, self._draft(message, line))
        if incident:
            self._note_place(incident, incident.time_ns)
        elif message.pattern.role is Role.FRAME and self._stacks.begins_stray_stack(line):
            self._note_complaint(line)

    def _add_other(self, message: Message, line: KernelLog) -> None:
        draft, role = self._draft(message, line), message.pattern.role
        is_of_a_gpu = bool(draft.gpu_ids) or draft.pci_address in self._addresses
        if "device" in message.fields and not is_of_a_gpu:
            return
        earlier = self._failure_behind(draft, role)
        if earlier:
            earlier.keep_line(line.text)
            told = earlier.witnesses.get(self._witness)
            if told and earlier.id == "gpu-reset":  # a dead GPU goes on complaining
                told.last_ns = max(told.last_ns, line.time_ns or 0)
            return
        if draft.id != "gpu-reset":
            known = self._incidents.find(draft, self._witness)
        elif role is Role.OCCURS:
            known = self._incidents.find_reset_start(draft, self._witness)
        else:
            known = self._incidents.find_reset_under_way(draft, self._witness)
        if known is None and role is Role.DETAIL:
            self._note_unmatched(line)
            return
        incident = self._record(draft, known, 1 if role is Role.OCCURS else 0)
        incident.keep_line(line.text)
        incident.facts.update(
            (name, message.fields[name]) for name in _FACTS if name in message.fields
        )
        has_recovered = role is Role.RECOVERED or "recovered" in message.fields
        if draft.id == "ring-timeout":
            _advance_ring(incident, role, has_recovered=has_recovered)
        if has_recovered:
            incident.recovered = True
        if draft.id == "gpu-reset":
            self._advance_reset(incident, role, line)

    def _advance_reset(self, reset: Incident, role: Role, line: KernelLog) -> None:
        if role is Role.OCCURS:
            reset.facts["begun"] = "yes"
            self._locate_hang(reset, line)
        if role is Role.FAILED:
            reset.facts["failed"] = "yes"
        if role is Role.RECOVERED:
            finish_reset(self._incidents, reset, self._witness)
        elif not reset.recovered and line.source != "runtime":  # which is not told how it ends
            is_undecided = "resuming" in reset.facts and "failed" not in reset.facts
            reset.recovered = None if is_undecided else False

    def _locate_hang(self, reset: Incident, line: KernelLog) -> None:
        """Before Linux 6.12 a hang's lines name no GPU. The reset that follows at once does."""
        hang = self._latest.get(None)
        if hang is None or hang.id not in _HANGS or hang.pci_address or hang.recovered:
            return
        if is_within(hang.end_ns, line.time_ns, CLOCK_SLACK_NS):
            hang.pci_address = reset.pci_address
            self._incidents.changed[hang] = None

    def _reset_under_way(self, draft: Incident) -> Incident | None:
        """Return the reset of a line's GPU that this log saw begin, and has not seen end."""
        step = attrs.evolve(draft, id="gpu-reset", cause=None)
        reset = self._incidents.find_reset_under_way(step, self._witness)
        return reset if reset and self._witness in reset.witnesses and not reset.recovered else None

    def _failure_behind(self, draft: Incident, role: Role) -> Incident | None:
        """Return the incident that this line is a mere after-effect of."""
        reset = self._reset_under_way(draft) if draft.id in _HANGS else None
        if reset:
            return reset
        is_freed_buffer = draft.id == "queue-buffer-freed"
        if role is Role.FOLLOWS and self._incidents.find(draft, self._witness):
            return None
        if role is not Role.FOLLOWS and not is_freed_buffer:
            return None
        recent = [
            incident
            for id_ in _FAILURES
            for incident in self._incidents.near(id_, draft.time_ns)[:MAX_UNEXPLAINED]
            if is_same_gpu(incident, draft)
            and is_within(incident.end_ns, draft.time_ns, AFTERMATH_NS)
        ]
        return max(recent, key=lambda incident: incident.number, default=None)

    def _note_unmatched(self, line: KernelLog) -> None:
        if line.text.startswith("WARNING: "):  # which has a stack of its own
            self._stacks.begin_other(line)
        if _ALARMING.search(line.text):
            self._note_complaint(line)

    def _note_complaint(self, line: KernelLog) -> None:
        if not _DISPLAY.search(line.text):
            self._unexplained.count += 1
            lines = self._unexplained.lines
            if len(lines) < MAX_UNEXPLAINED and line.text not in lines:
                lines.append(line.text)


def _advance_ring(timeout: Incident, role: Role, *, has_recovered: bool) -> None:
    """Note how the ring's own reset went. Of a burst, only the last one counts."""
    if role is Role.OCCURS:
        timeout.recovered = None
        timeout.facts.pop("ring_reset", None)
    if role is Role.FAILED:
        timeout.recovered = False
        timeout.facts["ring_reset"] = "failed"
    elif has_recovered:
        timeout.facts.setdefault("ring_reset", "worked")


def finish_reset(incidents: IncidentList, reset: Incident, witness: Witness) -> None:
    """Note that a GPU came back. That ends the hangs that led to its reset."""
    reset.recovered = True
    ended = [reset]
    for id_ in _HANGS:
        for hang in incidents.near(id_, reset.end_ns):
            if is_same_gpu(hang, reset) and is_within(hang.end_ns, reset.time_ns, AFTERMATH_NS):
                hang.recovered = True
                incidents.changed[hang] = None
                ended.append(hang)
    for incident in ended:
        if witness in incident.witnesses:
            incident.witnesses[witness].is_over = True


def _take_process(incident: Incident, fields: dict[str, str]) -> None:
    pid = int(fields.get("pid", 0))
    if pid:  # the driver prints 0 where it knows of no process
        incident.pid, incident.tid = pid, int(fields.get("tid", pid))
        incident.name = fields["name"] or None


def _put_last(table: dict[str | None, _T], address: str | None, value: _T) -> None:
    table.pop(address, None)
    if len(table) >= MAX_GPUS:
        del table[next(iter(table))]
    table[address] = value
