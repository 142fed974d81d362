"""What was lost or could not be seen, as the report's `losses` and `notes`."""

from collections.abc import Iterable, Iterator, Sequence

import attrs

from tracer import records
from tracer.analysis import wording
from tracer.analysis.processes import Life, Machine
from tracer.analysis.report.results import Finding, HostReport, Loss, ProcessReport
from tracer.analysis.totals.traces import Trace
from tracer.analysis.wording import note
from tracer.host import chips
from tracer.records import kfd, runtime
from tracer.text import plural

KINDS = (records.Lost, records.Dropped, records.Unknown, records.Notice)
MAX_LOSSES = 10_000  # distinct hosts, places and kinds; any more are added up as one
MAX_NOTICES = 100
# The kinds that totals are made of.
_COUNTED = frozenset(kind.kind for kind in (*kfd.KINDS, *runtime.KINDS))
_WANTED = {
    "stalls": records.QueueEvict,
    "faults": records.FaultStart,
    "migrations": records.MigrateStart,
}
_NO_DRIVER = ("no_gpu", "no_access")  # topics of notices
_PLACES = {"perf": "in perf's rings", "perf_throttle": "to perf's throttling"}
_REMEDIES = {
    "driver": "Its queue holds 1 to 8 KiB: record with --realtime, or with fewer --events.",
    "sink": "Write to a faster disk, or record fewer --events.",
    "perf": "Sample less often.",
}


class Gaps:
    def __init__(self) -> None:
        self._losses: dict[tuple[Machine | None, str, tuple[str, ...] | None], Loss] = {}
        self._notices: dict[records.Notice, None] = {}
        self._unknown = 0
        self._example = ""

    def add(self, machine: Machine, found: Iterable[records.Record]) -> None:
        for record in found:
            if isinstance(record, records.Lost):
                kinds = None if record.kinds is None else tuple(record.kinds)
                self._lose(machine, record.where, kinds, record.count)
            elif isinstance(record, records.Dropped):
                self._lose(machine, "driver", None, record.count)
            elif isinstance(record, records.Notice) and len(self._notices) < MAX_NOTICES:
                self._notices[attrs.evolve(record, time_ns=None)] = None
            elif isinstance(record, records.Unknown):
                self._unknown += 1
                self._example = self._example or wording.shorten(record.text, 60)

    @property
    def losses(self) -> tuple[Loss, ...]:
        return tuple(self._losses.values())

    @property
    def lowers_totals(self) -> bool:
        return any(loss.kinds is None or _COUNTED & set(loss.kinds) for loss in self.losses)

    def notes(self) -> Iterator[Finding]:
        places: dict[str, list[Loss]] = {}
        for loss in self.losses:
            places.setdefault(loss.where, []).append(loss)
        for where, losses in list(places.items())[:MAX_NOTICES]:
            kinds = dict.fromkeys(kind for loss in losses for kind in loss.kinds or ["any"])
            counted, times = (
                sum(loss.count or 0 for loss in losses),
                sum(loss.reports for loss in losses),
            )
            place = _PLACES.get(where, f"in the {where}")
            if all(loss.count is not None for loss in losses):
                title = f"Lost {plural(counted, 'record')} {place}"
            elif counted:
                title = f"Lost at least {plural(counted, 'record')} {place}"
            else:
                title = f"Records may have been lost {place}, and how many is not known"
            evidence = f"Reported {plural(times, 'time')}. Kinds: {', '.join(list(kinds)[:12])}."
            yield note("lost", title, evidence, _REMEDIES.get(where, ""))
        if self._unknown:
            title = f"{plural(self._unknown, 'line')} could not be decoded"
            advice = "To see them: kfd-tracer tail --kind unknown --from FILE."
            yield note("unknown-lines", title, f"The first is '{self._example}'.", advice)

    def notices(self) -> Iterator[Finding]:
        for notice in self._notices:
            if notice.topic not in (*_NO_DRIVER, "coverage"):
                evidence = f"Said while recording, on the topic '{notice.topic}'."
                yield note("notice", wording.sentence(notice.text), evidence)

    def blindness(self, traces: Sequence[Trace]) -> Iterator[Finding]:
        """What the way of recording kept out of sight."""
        live = [trace for trace in traces if trace.driver is not None]
        if blind := [t for t in traces if t.driver is None and not t.header.simulated]:
            said = next((n.text for n in self._notices if n.topic in _NO_DRIVER), None)
            why = "no AMD GPU was found"
            if any(trace.header.gpus for trace in blind):
                why = "the driver could not be read"
            yield note(
                "no-driver",
                f"No GPU events could be seen{' in some traces' if live else ''}: {why}",
                wording.sentence(said or "the recording's header says so") + ".",
                "" if "doctor" in (said or "") else "Run kfd-tracer doctor there.",
            )
        asked = [trace for trace in live if (trace.driver or {}).get("coverage") != "device"]
        if len(asked) < len(live):
            yield note(
                "no-privilege",
                "Stalls, faults and migrations could not be seen without CAP_SYS_ADMIN",
                "Without it, the driver gives a process only its own events.",
                "Record as root, or launch the job with kfd-tracer record -- COMMAND.",
            )
        elif said := next((n.text for n in self._notices if n.topic == "coverage"), None):
            yield note("partial-coverage", wording.sentence(said), "Said while recording.")
        if missing := [
            k for k, kind in _WANTED.items() if not all(t.asked_for(kind) for t in asked)
        ]:
            yield note(
                "not-recorded",
                f"{wording.sentence(wording.listing(missing))} were not recorded",
                "They were not asked for, or the driver is older than Linux 6.1.",
                "Record with --events all.",
            )
        if any(trace.header.target == "log" for trace in traces):
            yield note(
                "text-log",
                "A text log does not show lost events, or what the host did",
                "It holds only the driver's lines.",
                "A live kfd-tracer record keeps both.",
            )

    def _lose(
        self, machine: Machine, where: str, kinds: tuple[str, ...] | None, count: int | None
    ) -> None:
        key: tuple[Machine | None, str, tuple[str, ...] | None] = machine, where, kinds
        if key not in self._losses and len(self._losses) >= MAX_LOSSES:
            key = None, "rest", None
        host = key[0].header.host if key[0] else None
        old = self._losses.get(key) or Loss(
            host=host, where=key[1], reports=0, count=0, kinds=key[2]
        )
        total = None if count is None or old.count is None else old.count + count
        self._losses[key] = attrs.evolve(old, reports=old.reports + 1, count=total)


def xnack_off(host: HostReport, members: Sequence[tuple[Life, ProcessReport]]) -> Finding | None:
    """That no fault could have been seen. Where nothing shows the setting, it says nothing."""
    faults = {process.faults for _, process in members} - {None}
    if not host.gpus or faults != {0}:
        return None
    described = (life.description for life, _ in members if life.description)
    environments = [found.environment for found in described if found.environment is not None]
    advice = "If the job uses managed memory, run it with HSA_XNACK=1, or use hipMalloc."
    if all(chips.has_xnack(gpu) is False for gpu in host.gpus):
        evidence = f"{host.gpus[0].architecture} cannot retry a fault."
        advice = "Managed memory stays on the host here: give what the GPU uses most to hipMalloc."
    elif not any(map(chips.chooses_xnack, host.gpus)):
        if host.settings.get("amdgpu.noretry") != "1":
            return None
        evidence = "amdgpu.noretry is 1, which decides it for every process on this GPU."
        advice = "If the job uses managed memory, load amdgpu with noretry=0, or use hipMalloc."
    elif environments and all(found.get("HSA_XNACK") != "1" for found in environments):
        evidence = "No process was started with HSA_XNACK=1."
    else:
        return None
    title = "Fault retry (XNACK) is off, so no page fault can be seen"
    return note("xnack-off", title, evidence, advice)
