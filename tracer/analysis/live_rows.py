"""The rows of a `Snapshot`, made from what `Live` keeps."""

from collections.abc import Iterable, Mapping, Sequence

from tracer.analysis.live_tallies import (
    INCIDENT_IDS,
    Eviction,
    HostTally,
    ProcessTally,
    covers,
    measured_on,
)
from tracer.analysis.processes import Life, Machine
from tracer.analysis.report.results import DriverTotals
from tracer.analysis.snapshots import LiveGpu, LiveHost, LiveProcess
from tracer.records.coverage import PROCESS_FIGURES, Coverage

MAX_INCIDENTS = 100  # of one host


def live_process(
    life: Life,
    process: ProcessTally,
    host: HostTally,
    stopped: Mapping[int, Sequence[Eviction]],
    now_ns: int | None,
) -> LiveProcess:
    """Return a process's row. `stopped` has its evictions that are going on, by GPU."""
    evictions = [eviction for on_gpu in stopped.values() for eviction in on_gpu]
    totals = process.tally.totals(evictions, now_ns)
    latest_cause = process.latest_cause
    if totals.stopped_since_ns is not None:
        gpu_id = next(iter(stopped))
        latest_cause = host.matcher.peek(life.pid, totals.stopped_since_ns, gpu_id=gpu_id)
    measured: frozenset[str] = frozenset()
    if process.has_events or covers(process.header, life):
        asked_for = Coverage.of(process.header).asked_for
        measured = frozenset(name for name, kind in PROCESS_FIGURES.items() if asked_for(kind))
    driver_by_gpu = process.driver_by_gpu()
    return LiveProcess(
        key=life.index,
        header=process.header,
        now_ns=now_ns,
        pid=life.pid,
        name=life.name,
        description=life.description,
        exit_ns=life.exit_ns,
        totals=totals,
        gpus={
            gpu_id: tally.totals(stopped.get(gpu_id, ()), now_ns)
            for gpu_id, tally in process.gpus.items()
        },
        counters=dict(process.counters),
        life=life,
        observed_ns=max(host.held(now_ns).observed_ns(life), totals.stalled_ns),
        measured=measured,
        driver=_driver_total(driver_by_gpu.values()),
        driver_by_gpu=driver_by_gpu,
        causes={cause: share for cause, share in process.causes.items() if cause is not None},
        latest_cause=latest_cause,
    )


def live_gpu(
    machine: Machine,
    host: HostTally,
    gpu_id: int,
    evictions: Sequence[Eviction],
    now_ns: int | None,
) -> LiveGpu:
    """Return a GPU's row. `evictions` are those of any process that are going on there."""
    counts = {name: host.incidents.count(id_, gpu_id) for name, id_ in INCIDENT_IDS.items()}
    measured = host.measured.get(gpu_id) or measured_on(gpu_id, machine.header)
    return LiveGpu(
        header=machine.header,
        now_ns=now_ns,
        gpu_id=gpu_id,
        totals=host.gpus[gpu_id].totals(evictions, now_ns),
        measured=measured | {name for name, count in counts.items() if count},
        **counts,
    )


def live_host(machine: Machine, host: HostTally, now_ns: int | None) -> LiveHost:
    """Return a host's row."""
    return LiveHost(
        header=machine.header,
        now_ns=now_ns,
        duration_ns=host.held(now_ns).total_ns,
        incidents=host.incidents.all()[-MAX_INCIDENTS:],
        **{name: host.incidents.count(id_) for name, id_ in INCIDENT_IDS.items()},
    )


def _driver_total(gpus: Iterable[DriverTotals]) -> DriverTotals | None:
    """Return the rise on all of a process's GPUs. Each of them counts the same stall."""
    rises = list(gpus)
    if not rises:
        return None

    def known(name: str) -> list[int]:
        return [getattr(rise, name) for rise in rises if getattr(rise, name) is not None]

    def summed(name: str) -> int | None:
        return sum(known(name)) if known(name) else None

    return DriverTotals(
        stalled_ns=max(known("stalled_ns"), default=None),
        faults=summed("faults"),
        bytes_to_gpu=summed("bytes_to_gpu"),
        bytes_to_host=summed("bytes_to_host"),
        agrees=None,
    )
