"""What `Live` gives: the running totals at one moment, and each rise in them."""

from typing import NamedTuple

import attrs

from tracer import records
from tracer.analysis.processes import Life
from tracer.analysis.report.results import DriverTotals
from tracer.logs.incidents import Incident
from tracer.records.header import Header


@attrs.frozen(kw_only=True)
class Totals:
    """The totals of a process or a GPU since the trace began.

    `stalls` and `stalled_ns` include a stall that is still going on. `stalls` also includes the
    `unmeasured_stalls`, whose end was lost. If the queues are stopped now, `stopped_ns` is for how
    long, and `triggers` is why.
    """

    stalls: int
    stalled_ns: int
    stopped_since_ns: int | None
    stopped_ns: int | None
    triggers: tuple[str, ...]
    faults: int
    migrations: int
    bytes_to_gpu: int
    bytes_to_host: int
    unmeasured_stalls: int = 0


class CauseShare(NamedTuple):
    """The stalls of a process that have ended, and that the kernel traced to one cause."""

    stalls: int = 0
    stalled_ns: int = 0


@attrs.frozen(kw_only=True)
class LiveProcess:
    """One process, with its `totals` and its share of each of its `gpus`.

    `key` is the same in every snapshot, and differs between processes that had the same pid. `life`
    has its job, rank and container. `observed_ns` is for how long it was both alive and traced.
    `measured` names those of "stalls", "faults" and "migrations" for which a 0 means that there
    were none.

    `counters` are the driver's latest readings on each GPU. `driver` is how far they have risen
    while we watched, in all, and `driver_by_gpu` on each. They are all there is for a process
    whose events are not measured.

    `latest_cause` is why it is stopped now, if it is, and otherwise the last cause recorded.
    """

    key: int
    header: Header
    now_ns: int | None
    pid: int
    name: str | None
    description: records.Process | None
    exit_ns: int | None
    totals: Totals
    gpus: dict[int, Totals]
    counters: dict[int, records.ProcessCounters]
    life: Life = attrs.field(eq=False, repr=False)
    observed_ns: int
    measured: frozenset[str]
    driver: DriverTotals | None
    driver_by_gpu: dict[int, DriverTotals]
    causes: dict[str, CauseShare]
    latest_cause: records.StallCause | None


@attrs.frozen(kw_only=True)
class LiveGpu:
    """One GPU or partition. It counts as stalled while any process's queues on it are stopped.

    `measured` names those of "stalls", "faults", "migrations", "resets", "vm_faults" and
    "throttles" for which a 0 means that there were none.
    """

    header: Header
    now_ns: int | None
    gpu_id: int
    totals: Totals
    resets: int
    vm_faults: int
    throttles: int
    measured: frozenset[str]


@attrs.frozen(kw_only=True)
class LiveHost:
    """One boot of one host. A reset of a GPU counts once here, however many partitions it has.

    `duration_ns` is the time traced. `incidents` are the latest, in time order. Later lines of the
    log may still refine them.
    """

    header: Header
    now_ns: int | None
    duration_ns: int
    resets: int
    vm_faults: int
    throttles: int
    incidents: list[Incident]


@attrs.frozen(kw_only=True)
class Snapshot:
    """The running totals at one moment.

    `losses` counts the reports of loss: after one, the totals are lower bounds.
    `forgotten_processes` counts those that made way for others.
    """

    processes: list[LiveProcess]
    gpus: list[LiveGpu]
    losses: int
    forgotten_processes: int
    hosts: list[LiveHost] = attrs.Factory(list)


class OpenStall(NamedTuple):
    """A process whose queues on one GPU have been stopped since `since_ns`."""

    header: Header
    life: Life
    gpu_id: int
    since_ns: int


class Count(NamedTuple):
    """A rise of one total by `amount`, which is more than 0. A stall rises once it has ended.

    | `figure`                                          | `life` | `gpu_id`      | `label`      |
    |---------------------------------------------------|--------|---------------|--------------|
    | faults, migrations, bytes_to_gpu, bytes_to_host   | set    | set           |              |
    | stalls, stalled_ns, on one GPU                    | set    | set           |              |
    | process_stalls, process_stalled_ns, on all as one | set    |               | cause        |
    | resets, vm_faults, throttles                      |        | where known   |              |
    | incidents, with `pci_address` where known         |        |               | incident id  |

    The cause is None where the kernel's probes gave none within a few seconds.
    """

    header: Header
    life: Life | None
    gpu_id: int | None
    figure: str
    amount: int
    label: str | None = None
    pci_address: str | None = None
