"""What was lost or could not be decoded, and what the tracer said while it recorded."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import attrs

from tracer import records
from tracer.analysis import wording
from tracer.analysis.processes import Machine
from tracer.analysis.report.results import Finding, Loss
from tracer.analysis.totals.fold import Chunk, Fields, Fold, Handlers
from tracer.analysis.totals.traces import HeldTrace
from tracer.host import strays
from tracer.records import kfd, runtime
from tracer.text import plural

if TYPE_CHECKING:
    from tracer.analysis.findings.facts import Facts
    from tracer.analysis.totals.state import State

MAX_LOSSES = 10_000  # distinct hosts, places and kinds; any more are added up as one
MAX_NOTICES = 100
# The topics of the notices that say why events could not be seen. Those get notes of their own.
NO_DRIVER_TOPICS = ("no_gpu", "no_access")
COVERAGE_TOPIC = "coverage"

_READING_TOPICS = ("log", "torch")
_SAID_ON_READING = "This was noticed while the inputs were read."
_MAX_KINDS_SHOWN = 12
# The kinds that totals are made of.
_COUNTED = frozenset(kind.kind for kind in (*kfd.KINDS, *runtime.KINDS))
_PLACES = {"perf": "in perf's rings", "perf_throttle": "to perf's throttling"}
_REMEDIES = {
    "driver": "Its queue holds 1 to 8 KiB: record with --realtime, or with fewer --events.",
    "sink": "Write to a faster disk, or record fewer --events.",
    "perf": "Sample less often.",
    "marks": "Make fewer marks, with less than 4 KiB of values each.",
}


class _Place(NamedTuple):
    machine: Machine | None
    where: str
    kinds: tuple[str, ...] | None


class Losses(Fold):
    """The fold of the records about the trace itself."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        self.notices: dict[records.Notice, None] = {}  # without their times
        self.coverage_warnings: dict[HeldTrace, str] = {}
        self.stray_warnings: dict[HeldTrace, str] = {}
        self._losses: dict[_Place, Loss] = {}
        self._unknown_lines = 0
        self._first_unknown = ""

    def handlers(self) -> Handlers:
        return {
            records.Lost: self._add_lost,
            records.Dropped: self._add_dropped,
            records.Notice: self._add_notices,
            records.Unknown: self._add_unknown,
        }

    @property
    def lowers_totals(self) -> bool:
        """Whether records that totals are made of may be among those lost."""
        return any(place.kinds is None or _COUNTED & set(place.kinds) for place in self._losses)

    def may_lack(self, machine: Machine, kind: type[records.Record]) -> bool:
        """Return whether records of a kind from this machine may be among those lost."""
        return any(
            place.machine in (machine, None) and (place.kinds is None or kind.kind in place.kinds)
            for place in self._losses
        )

    def report_fields(self, facts: "Facts") -> Fields:
        return {"losses": tuple(self._losses.values())}

    def notes(self, facts: "Facts") -> Iterator[Finding]:
        by_place: dict[str, list[Loss]] = {}
        for loss in self._losses.values():
            by_place.setdefault(loss.where, []).append(loss)
        for where, losses in list(by_place.items())[:MAX_NOTICES]:
            yield _loss_note(where, losses)
        if self._unknown_lines:
            yield wording.note(
                "unknown-lines",
                f"{plural(self._unknown_lines, 'line')} could not be decoded",
                f"The first is '{self._first_unknown}'.",
                "To see them: kfd-tracer tail --kind unknown --from FILE.",
            )

    def notice_notes(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        """Yield a note for each notice that no other note, and no finding, stands for."""
        said = {*NO_DRIVER_TOPICS, COVERAGE_TOPIC, strays.TOPIC}
        if any(finding.id == "job-killed" for finding in findings):
            said.add("runtime_death")
        for notice in self.notices:
            if notice.topic not in said:
                when = _SAID_ON_READING if notice.topic in _READING_TOPICS else wording.SAID_EARLIER
                yield wording.note("notice", wording.sentence(notice.text), when)

    def _add_lost(self, chunk: Chunk) -> None:
        for lost in chunk.table.records():
            kinds = None if lost.kinds is None else tuple(lost.kinds)
            self._count(_Place(chunk.machine, lost.where, kinds), lost.count)

    def _add_dropped(self, chunk: Chunk) -> None:
        for count in chunk.table.values("count"):
            self._count(_Place(chunk.machine, "driver", None), count)

    def _add_notices(self, chunk: Chunk) -> None:
        for notice in chunk.table.records():
            if len(self.notices) < MAX_NOTICES:
                self.notices[attrs.evolve(notice, time_ns=None)] = None
            if notice.topic == COVERAGE_TOPIC:
                self.coverage_warnings.setdefault(chunk.trace, notice.text)
            elif notice.topic == strays.TOPIC:
                self.stray_warnings.setdefault(chunk.trace, notice.text)

    def _add_unknown(self, chunk: Chunk) -> None:
        if not self._unknown_lines:
            self._first_unknown = wording.shorten(chunk.table.slice(0, 1).values("text")[0], 60)
        self._unknown_lines += chunk.table.length

    def _count(self, place: _Place, count: int | None) -> None:
        if place not in self._losses and len(self._losses) >= MAX_LOSSES:
            place = _Place(None, "rest", None)
        known = self._losses.get(place)
        if known is None:
            host = place.machine.header.host if place.machine else None
            known = Loss(host=host, where=place.where, reports=0, count=0, kinds=place.kinds)
        total = None
        if count is not None and known.count is not None:
            total = known.count + max(count, 0)
        self._losses[place] = attrs.evolve(known, reports=known.reports + 1, count=total)


def _loss_note(where: str, losses: list[Loss]) -> Finding:
    place = _PLACES.get(where, f"in the {where}")
    counted = sum(loss.count or 0 for loss in losses)
    if all(loss.count is not None for loss in losses):
        title = f"Lost {plural(counted, 'record')} {place}"
    elif counted:
        title = f"Lost at least {plural(counted, 'record')} {place}"
    else:
        title = f"Records may have been lost {place}, and how many is not known"
    reports = sum(loss.reports for loss in losses)
    kinds = list(dict.fromkeys(kind for loss in losses for kind in loss.kinds or ["any"]))
    evidence = f"Reported {plural(reports, 'time')}. Kinds: {', '.join(kinds[:_MAX_KINDS_SHOWN])}."
    return wording.note("lost", title, evidence, _REMEDIES.get(where, ""))
