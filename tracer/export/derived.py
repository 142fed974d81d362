"""Adds each process's stalls and each incident to the batches, as `records.derived` rows.

The rules are the analysis's. A stall's row follows once nothing more can join it. The incidents
come at the very end, since any later trace of the same boot may add to one.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import cast

from tracer.analysis import cause_words
from tracer.analysis.process_stalls import ProcessStall, ProcessStalls
from tracer.logs.incidents import Incident, Incidents
from tracer.records import Record, derived
from tracer.records.base import Outcome
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.overlap import MAX_BOOTS, boot_key
from tracer.records.roles import chosen_pids
from tracer.text import plural
from tracer.views.sites import Sites

MAX_HEADERS = 50_000  # of one boot's incidents; far more than the incidents that are kept
_MAX_NS = 2**63 - 1


class _Boot:
    """One boot's incidents, and the header of the trace that first told of each."""

    def __init__(self, header: Header) -> None:
        self._incidents = Incidents()
        self._first_header = header
        self._headers: dict[int, Header] = {}

    def add(self, batch: Batch) -> None:
        for incident in self._incidents.add(batch):
            self._headers.setdefault(incident.number, batch.header)
            if len(self._headers) > MAX_HEADERS:
                del self._headers[next(iter(self._headers))]

    def finish(self, warn: Callable[[str], None]) -> Iterator[Batch]:
        if self._incidents.forgotten:
            earliest = plural(self._incidents.forgotten, "incident")
            warn(
                f"{self._first_header.host or 'a log'} has too many incidents, and the earliest "
                f"{earliest} have no row: export a shorter time with --since and --until"
            )
        pids = chosen_pids(self._first_header)
        return _batches(
            (self._headers.get(incident.number, self._first_header), _incident_row(incident))
            for incident in self._incidents.all()
            if incident.concerns(pids)
        )


def with_derived_rows(batches: Iterable[Batch], warn: Callable[[str], None]) -> Iterator[Batch]:
    """Yield paired batches, and among them batches of derived rows.

    Such a batch has the header of a trace, and may come after that trace's end.
    """
    stalls = ProcessStalls()
    sites = Sites()
    boots: dict[Hashable, _Boot] = {}
    for batch in batches:
        key = boot_key(batch.header)
        if key not in boots:
            if len(boots) >= MAX_BOOTS:
                yield from boots.pop(next(iter(boots))).finish(warn)
            boots[key] = _Boot(batch.header)
        boots[key].add(batch)
        yield from _stall_batches(stalls.add(batch), sites)
        yield batch
    yield from _stall_batches(stalls.finish(), sites)
    for boot in boots.values():
        yield from boot.finish(warn)


def _batches(rows: Iterable[tuple[Header, Record]]) -> Iterator[Batch]:
    by_header: dict[Header, list[Record]] = {}
    for header, row in rows:
        by_header.setdefault(header, []).append(row)
    for header, found in by_header.items():
        yield Batch(found, header=header)


def _stall_batches(stalls: list[ProcessStall], sites: Sites) -> Iterator[Batch]:
    return _batches((stall.header, _stall_row(stall, sites)) for stall in stalls)


def _stall_row(stall: ProcessStall, sites: Sites) -> derived.ProcessStall:
    process, proof = stall.life, stall.cause
    return derived.ProcessStall(
        time_ns=stall.time_ns,
        duration_ns=None if stall.duration_ns is None else min(stall.duration_ns, _MAX_NS),
        outcome=cast(Outcome, stall.outcome),
        pid=process.pid,
        name=process.name,
        job=process.job,
        rank=process.rank,
        container=process.container,
        gpu_ids=tuple(stall.gpu_ids),
        triggers=tuple(stall.triggers),
        retries=stall.retries,
        cause=proof.cause if proof else None,
        culprit_pid=proof.culprit_pid if proof else None,
        culprit_name=proof.culprit_name if proof else None,
        culprit_job=proof.culprit_job if proof else None,
        site=sites.of(stall.header, proof) if proof else None,
        description=f"stopped by {cause_words.describe(proof)}" if proof else None,
    )


def _incident_row(incident: Incident) -> derived.Incident:
    duration_ns = None
    if incident.time_ns is not None and incident.end_ns is not None:
        duration_ns = min(incident.end_ns - incident.time_ns, _MAX_NS)
    return derived.Incident(
        time_ns=incident.time_ns,
        duration_ns=duration_ns,
        id=incident.id,
        description=incident.description,
        stamp=incident.stamp,
        pci_address=incident.pci_address,
        gpu_ids=incident.gpu_ids,
        pid=_within(incident.pid, 2**31),
        name=incident.name,
        count=incident.count,
        suspect=incident.suspect,
        recovered=incident.recovered,
        address=_within(incident.address, 2**64),
        access=incident.access,
        client=incident.client,
        lines=tuple(incident.lines),
    )


def _within(number: int | None, limit: int) -> int | None:
    """A log may hold any number, and a column may not."""
    return number if number is not None and 0 <= number < limit else None
