"""The incidents of one boot, and the rule for when two reports are of the same one.

Reports arrive as drafts: an `Incident` that holds only what one line or event said. A draft joins
an incident of its kind if nothing known about them differs (GPU, process, cause) and their times
are close. Drafts need not come in time order, because several traces may be read one after
another. A draft with no time can only join what its own witness has reported.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator

from tracer.logs.incident import BURST_GAP_NS, IDS, Incident, Witness
from tracer.text import MINUTE_NS, SECOND_NS

MAX_INCIDENTS = 10_000  # of each kind
MAX_COUNTED_GPUS = 4096
_MAX_CANDIDATES = 256

# How far two witnesses may disagree on a time. The journal gives whole seconds, and the kernel
# log's own clock drifts from ours.
CLOCK_SLACK_NS = 5 * SECOND_NS
LONGEST_RESET_NS = 10 * MINUTE_NS

_FILLED_IN = ("pci_address", "node", "pid", "tid", "name", "cause", "sequence", "pasid", "stamp")


def _time(incident: Incident) -> int:
    return incident.time_ns or 0


class IncidentList:
    """Keeps the latest incidents of each kind, and counts them all."""

    def __init__(self) -> None:
        self.forgotten = 0
        self.changed: dict[Incident, None] = {}  # since the caller last cleared it
        self.by_address: Counter[tuple[str, str | None]] = Counter()
        self.by_gpu: Counter[tuple[str, int]] = Counter()
        self._of_kind: dict[str, list[Incident]] = {id_: [] for id_ in IDS}
        self._counted_under: dict[Incident, str | None] = {}
        self._next_number = 0

    def __iter__(self) -> Iterator[Incident]:
        for incidents in self._of_kind.values():
            yield from incidents

    def __contains__(self, incident: Incident) -> bool:
        return incident in self._counted_under

    def near(self, id_: str, time_ns: int | None, ahead_ns: int = 0) -> list[Incident]:
        """Return the incidents of a kind that began by `ahead_ns` after a time, latest first."""
        incidents = self._of_kind[id_]
        stop = len(incidents)
        if time_ns is not None:
            stop = bisect_right(incidents, time_ns + ahead_ns, key=_time)
        return incidents[max(stop - _MAX_CANDIDATES, 0) : stop][::-1]

    def find(self, draft: Incident, witness: Witness) -> Incident | None:
        """Return the burst that a draft is part of."""
        for incident in self.near(draft.id, draft.time_ns, CLOCK_SLACK_NS):
            if _is_during(incident, draft, witness) and is_alike(incident, draft):
                return incident
        return None

    def find_reset_start(self, draft: Incident, witness: Witness) -> Incident | None:
        """Return the reset, already reported by another witness or partition, that begins here."""
        found = []
        for reset in self.near(draft.id, draft.time_ns, LONGEST_RESET_NS):
            told = reset.witnesses.get(witness)
            # The runtime says so in each process. Older kernels do for each ring that timed out,
            # and then go on with only the first.
            may_repeat = draft.sequence is not None or witness.channel == "runtime"
            if witness.channel != "event" and "begun" in reset.facts:
                may_repeat |= "failed" not in reset.facts and draft.time_ns is not None
            if told and (told.is_over or not may_repeat):
                continue
            if (draft.time_ns is None or reset.time_ns is None) and not told:
                continue
            later_ns = _time(reset) - _time(draft)
            only_its_end_is_known = "begun" not in reset.facts and later_ns >= 0
            is_close = abs(later_ns) <= CLOCK_SLACK_NS or only_its_end_is_known
            if is_close and _is_same_reset(reset, draft):
                found.append(reset)
        return min(found, key=lambda reset: abs(_time(reset) - _time(draft)), default=None)

    def find_reset_under_way(self, draft: Incident, witness: Witness) -> Incident | None:
        """Return the reset that a step or an end belongs to."""
        found = []
        for reset in self.near(draft.id, draft.time_ns, CLOCK_SLACK_NS):
            told = reset.witnesses.get(witness)
            if not _is_same_reset(reset, draft):
                continue
            if told and (not told.is_over or draft.sequence is not None):
                silence_ns = _time(draft) - told.last_ns
                if draft.sequence is not None or silence_ns <= LONGEST_RESET_NS:
                    return reset
            elif not told and draft.time_ns is not None and reset.end_ns is not None:
                reach_ns = CLOCK_SLACK_NS if reset.recovered else LONGEST_RESET_NS
                if draft.time_ns <= reset.end_ns + reach_ns:
                    found.append(reset)
        return min(found, key=lambda reset: abs((reset.end_ns or 0) - _time(draft)), default=None)

    def record(
        self, draft: Incident, witness: Witness, known: Incident | None, occurrences: int = 0
    ) -> Incident:
        """Add a draft to the `known` incident, or keep it as a new one. Returns which it was."""
        incident = known or self._insert(draft)
        count_before, gpus_before = incident.count, _charged_gpus(incident)
        for name in _FILLED_IN:
            if getattr(incident, name) is None:
                setattr(incident, name, getattr(draft, name))
        if len(incident.gpu_ids) < _MAX_CANDIDATES:
            incident.gpu_ids = tuple(dict.fromkeys((*incident.gpu_ids, *draft.gpu_ids)))
        incident.hear(witness, draft.time_ns, occurrences)
        if incident in self:
            self._count(incident, incident.count - count_before, gpus_before)
            self.changed[incident] = None
        return incident

    def remove(self, incident: Incident) -> None:
        """Take back an incident, and what it added to the counts."""
        self._count(incident, -incident.count, _charged_gpus(incident))
        self._of_kind[incident.id].remove(incident)
        del self._counted_under[incident]
        self.changed.pop(incident, None)

    def _insert(self, incident: Incident) -> Incident:
        incidents = self._of_kind[incident.id]
        if len(incidents) >= MAX_INCIDENTS:
            del self._counted_under[incidents.pop(0)]
            self.forgotten += 1
        incident.number = self._next_number
        self._next_number += 1
        incidents.insert(bisect_right(incidents, _time(incident), key=_time), incident)
        has_room = len(self.by_address) < MAX_COUNTED_GPUS
        is_known = (incident.id, incident.pci_address) in self.by_address
        self._counted_under[incident] = incident.pci_address if has_room or is_known else None
        return incident

    def _count(self, incident: Incident, rise: int, gpus_before: tuple[int, ...]) -> None:
        self.by_address[incident.id, self._counted_under[incident]] += rise
        for gpu_id in _charged_gpus(incident):
            if (incident.id, gpu_id) in self.by_gpu or len(self.by_gpu) < MAX_COUNTED_GPUS:
                self.by_gpu[incident.id, gpu_id] += (
                    rise if gpu_id in gpus_before else incident.count
                )


def _charged_gpus(incident: Incident) -> tuple[int, ...]:
    """A reset counts for every partition of its GPU, and anything else for one."""
    return incident.gpu_ids if incident.id == "gpu-reset" else incident.gpu_ids[:1]


def _differ(ours: object, theirs: object) -> bool:
    return ours is not None and theirs is not None and ours != theirs


def is_within(earlier_ns: int | None, later_ns: int | None, limit_ns: int) -> bool:
    """Whether one time is at most `limit_ns` after another. In a log with no times, it is."""
    if earlier_ns is None or later_ns is None:
        return earlier_ns == later_ns
    return later_ns - earlier_ns <= limit_ns


def is_same_gpu(one: Incident, other: Incident) -> bool:
    """Whether two incidents may be on the same GPU. Its partitions differ in the PCI function."""
    if one.pci_address and other.pci_address:
        return one.pci_address.partition(".")[0] == other.pci_address.partition(".")[0]
    if one.gpu_ids and other.gpu_ids:
        return not set(one.gpu_ids).isdisjoint(other.gpu_ids)
    return not _differ(one.node, other.node)


def is_alike(one: Incident, other: Incident) -> bool:
    """Whether nothing that is known of two incidents tells them apart, except their times."""
    if not is_same_gpu(one, other) or _differ(one.cause, other.cause):
        return False
    if one.id == "ring-timeout":
        return True  # whichever process is named may be a bystander
    if one.pasid and other.pasid and one.pasid != other.pasid:
        return False  # the same one proves nothing: the next process gets it again
    return not _differ(one.pid, other.pid) or (one.tid is not None and one.tid == other.tid)


def _is_during(incident: Incident, draft: Incident, witness: Witness) -> bool:
    told = incident.witnesses.get(witness)
    if told and told.is_over:
        return False
    if draft.time_ns is None or incident.end_ns is None:
        return told is not None
    gap_ns = BURST_GAP_NS[draft.id]
    if any(other.is_over for other in incident.witnesses.values()):
        gap_ns = 0
    return draft.time_ns <= incident.end_ns + max(gap_ns, CLOCK_SLACK_NS)


def _is_same_reset(reset: Incident, draft: Incident) -> bool:
    if _differ(reset.sequence, draft.sequence):
        return False
    if is_same_gpu(reset, draft):
        return True
    # Without addresses, partitions cannot be told from GPUs. Resets that have the same number and
    # moment then count as one, which is never more than the truth.
    if reset.pci_address or draft.pci_address or draft.sequence is None:
        return False
    moments = _time(reset), reset.end_ns or 0
    return any(abs(moment - _time(draft)) <= SECOND_NS for moment in moments)
