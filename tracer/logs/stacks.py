"""The kernel's own reports that come with a stack: hung tasks, oopses and lockups.

Their first line says what happened, and only the stack says whether the GPU driver had a part in
it. So the report is held back until one of the driver's frames follows.
"""

from tracer.logs.incident import Incident, Witness
from tracer.logs.incident_list import IncidentList, is_within
from tracer.logs.patterns import Message, Role
from tracer.records import KernelLog
from tracer.text import SECOND_NS

IDS = ("hung-task", "driver-crash")

_MAX_FRAMES = 64
_LONGEST_NS = 2 * SECOND_NS  # from the first line to the last


class StackReader:
    """Follows one log's reports, of which only one is printed at a time."""

    def __init__(self, incidents: IncidentList, witness: Witness) -> None:
        self._incidents, self._witness = incidents, witness
        self._draft: Incident | None = None
        self._frames = 0
        self._other_stack: KernelLog | None = None  # the start of one that is of no incident

    def begin_other(self, line: KernelLog) -> None:
        """Note that the frames from here on belong to something else, such as a warning."""
        self._draft, self._other_stack = None, line

    def begins_stray_stack(self, line: KernelLog) -> bool:
        """Whether a frame that `add` did not take is the first of a stack with no first line."""
        other = self._other_stack
        if self._draft or (other and is_within(other.time_ns, line.time_ns, _LONGEST_NS)):
            return False
        self._other_stack = line
        return True

    def add(self, message: Message, line: KernelLog, draft: Incident) -> Incident | None:
        """Take a line of one of `IDS`. Return its incident, once the driver is seen in it."""
        role, held = message.pattern.role, self._draft
        if held and not is_within(held.time_ns, line.time_ns, _LONGEST_NS):
            held = None
        goes_on = held is not None and held.id == draft.id and not self._frames
        if role is Role.OCCURS or (role is Role.SHOWS and not goes_on):
            held, self._frames = draft, 0
            if "seconds" in message.fields:
                held.facts["seconds"] = message.fields["seconds"]
        self._draft = held
        if held is None or self._frames >= _MAX_FRAMES:
            return None
        if role is Role.PROCESS and held.pid is None:
            held.pid, held.tid, held.name = draft.pid, draft.tid, draft.name
        if role is not Role.FRAME:
            held.keep_line(line.text)
            return None
        self._frames += 1
        known = self._incidents.find(held, self._witness)
        incident = self._incidents.record(held, self._witness, known, 1 if self._frames == 1 else 0)
        incident.facts.update(held.facts)
        incident.facts.setdefault("function", message.fields["function"])
        incident.keep_line(line.text)
        return incident
