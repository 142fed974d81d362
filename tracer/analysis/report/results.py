"""What an analysis found. The fields are those of `report --json`; None was not measured."""

from typing import TYPE_CHECKING, Any

import attrs

from tracer.records.header import Gpu

if TYPE_CHECKING:
    from tracer.analysis.charts.results import Charts


@attrs.frozen(kw_only=True)
class Finding:
    """A likely cause, or in `Report.notes` something that could not be seen.

    `processes` has a host and pid for each process concerned; the evidence is that of the first.
    `cost_ns` is the time that it took from all of them together. It is `proven` only where the
    kernel named the cause.
    """

    id: str
    title: str
    evidence: str
    advice: str
    processes: tuple[dict[str, Any], ...] = ()
    cost_ns: int | None = None
    kernel_log: tuple[str, ...] = ()
    proven: bool = False


@attrs.frozen(kw_only=True)
class Incident:
    """A fault, a hang, a reset or the like. A burst of them is one incident with a `count`.

    `description` says in a sentence what happened, and `lines` are the log's lines about it.
    `suspect` is "job", "driver", "hardware" or "host". `address`, `access` and `client` are
    those of a fault. `end_ns` is its last sign, and `stamp` its date as a text log wrote it.
    """

    id: str
    host: str | None
    time_ns: int | None
    unix_ns: int | None
    description: str
    pci_address: str | None = None
    pid: int | None = None
    name: str | None = None
    count: int = 1
    suspect: str | None = None
    recovered: bool | None = None
    address: int | None = None
    access: str | None = None
    client: str | None = None
    lines: tuple[str, ...] = ()
    stamp: str | None = None
    end_ns: int | None = None
    gpu_ids: tuple[int, ...] = ()


@attrs.frozen(kw_only=True)
class Versions:
    """The software of one host.

    `firmware` has a version for each of MES, MEC, SDMA and SMU, and `parameters` has the amdgpu
    parameters that differ from their defaults.
    """

    kernel: str | None = None
    driver: str | None = None
    firmware: dict[str, str] = attrs.field(factory=dict)
    runtime: str | None = None
    tracer: str | None = None
    parameters: dict[str, str] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Group:
    """The totals of one job, host, cause or day. `stalled_ns` is the sum over its processes.

    `key` is None for what belongs to no job, or has no date. `causes` says what the time was lost
    to, the costliest first: a cause that the kernel named, the id of a finding that is only likely,
    or "unexplained". `processes` counts its processes, and `hosts` names where they ran. For a day,
    `hosts` has only those with a stall or an incident.
    """

    key: str | None
    stalled_ns: int | None
    stalls: int | None
    resets: int | None
    vm_faults: int | None
    causes: dict[str, int] = attrs.field(factory=dict)
    processes: int = 0
    hosts: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class BlindSpot:
    """Something that the inputs could not show, so that silence about it is no all-clear.

    `id` is "no-gpu", "no-driver", "no-privilege", "not-recorded", "log-only", "uncovered-workers"
    (those in `pids`), "partial-coverage" (there may have been such workers), "nothing-selected" or
    "outside-recording". `figures` are those of "stalls", "faults" and "migrations" that it hides.
    `reason` says it in a sentence.
    """

    id: str
    host: str | None
    figures: tuple[str, ...]
    reason: str
    pids: tuple[int, ...] = ()


@attrs.frozen(kw_only=True)
class LongStall:
    """A time in which a process's queues were stopped on at least one GPU.

    `offset_ns` counts from the start of its host's trace. `host_activity` has the memory
    counters that rose meanwhile, and `kernel` is one that was running. `cause` and its culprit are
    None unless the kernel's probes recorded them.
    """

    time_ns: int
    offset_ns: int
    duration_ns: int
    triggers: tuple[str, ...]
    retries: int
    outcome: str
    host_activity: dict[str, int] | None
    kernel: str | None
    cause: str | None = None
    culprit_pid: int | None = None
    culprit_name: str | None = None


@attrs.frozen(kw_only=True)
class Latency:
    """Of the faults that were seen to end. Percentiles have three significant digits."""

    p50_ns: int
    p90_ns: int
    p99_ns: int
    max_ns: int
    total_ns: int


@attrs.frozen(kw_only=True)
class Transfers:
    """Migrations or copies that went one way. Throughput is of those that succeeded."""

    direction: str
    trigger: str | None
    count: int
    size_bytes: int
    duration_ns: int
    bytes_per_second: int | None
    failed: int
    unfinished: int


@attrs.frozen(kw_only=True)
class DriverTotals:
    """The rise of the driver's own counters. `agrees` is None where there is nothing to compare."""

    stalled_ns: int | None
    faults: int | None
    bytes_to_gpu: int | None
    bytes_to_host: int | None
    agrees: bool | None


@attrs.frozen(kw_only=True)
class Calls:
    """The runs of one kernel or API function. Times are of those that finished."""

    name: str | None
    count: int
    total_ns: int
    longest_ns: int
    unfinished: int


@attrs.frozen(kw_only=True)
class KernelCalls(Calls):
    """With what overlapped them, counted once for each dispatch that it overlapped."""

    faults: int | None
    migrations: int | None
    migrated_bytes: int | None
    stalls: int | None
    stalled_ns: int | None
    counters: dict[str, int]


@attrs.frozen(kw_only=True)
class Site:
    """A place in the code, and how often it was sampled. `object` is the file that is mapped."""

    count: int
    ip: int
    object: str | None
    function: str | None
    file: str | None
    line: int | None


@attrs.frozen(kw_only=True)
class CauseTotal:
    """The stalls of one process that the kernel traced to one cause and culprit.

    `sites` are the places in the culprit's code that made the call, the most frequent first.
    """

    cause: str
    culprit_pid: int | None
    culprit_name: str | None
    stalls: int
    stalled_ns: int
    sites: tuple[Site, ...] = ()


@attrs.frozen(kw_only=True)
class MarkReport:
    """One step, request or range, and how long its process was stopped during it.

    `usual_ns` is the median duration of the process's marks of that name.
    """

    name: str
    values: dict[str, Any]
    time_ns: int
    duration_ns: int | None
    stalled_ns: int | None
    usual_ns: int | None = None


@attrs.frozen(kw_only=True)
class RangeAllocation:
    """The allocation that holds a hot range. `sites` are the code that made it."""

    address: int
    size_bytes: int
    memory: str
    sites: tuple[Site, ...]


@attrs.frozen(kw_only=True)
class ProcessReport:
    """One process. `stalls` includes the `unmeasured_stalls`, whose end was lost.

    `observed_ns` is for how long it was both alive and traced. `covered` says whether the driver
    gave us its events; if not, `driver` may still have its totals. `namespace_pid` is its pid
    inside its container. `exit_status` and `signal` are known for a launched command.
    """

    host: str | None
    pid: int
    name: str | None
    job: str | None
    rank: int | None
    container: str | None
    exited: bool
    observed_ns: int
    stalls: int | None
    stalled_ns: int | None
    longest_stall_ns: int | None
    retries: int | None
    unmeasured_stalls: int | None
    longest_stalls: tuple[LongStall, ...]
    faults: int | None
    fault_latency: Latency | None
    bytes_to_gpu: int | None
    bytes_to_host: int | None
    migrations: tuple[Transfers, ...]
    unmaps: int | None
    driver: DriverTotals | None
    kernels: tuple[KernelCalls, ...]
    api_calls: tuple[Calls, ...]
    copies: tuple[Transfers, ...]
    namespace_pid: int | None = None
    covered: bool = True
    exit_status: int | None = None
    signal: int | None = None
    causes: tuple[CauseTotal, ...] = ()
    marks: tuple[MarkReport, ...] = ()


@attrs.frozen(kw_only=True)
class HotRange:
    """Adjacent addresses that moved about equally often.

    `returned_by` counts the migrations to the host by trigger. `mapping` is a path, a name such
    as "[heap]", or "[anonymous]". `pulled_back_by` is the code whose access brought it back.
    """

    host: str | None
    pid: int
    address: int
    size_bytes: int
    round_trips: int
    bytes_to_gpu: int
    bytes_to_host: int
    duration_ns: int
    faults: int
    first_ns: int
    last_ns: int
    returned_by: dict[str, int]
    mapping: str | None
    pulled_back_by: tuple[Site, ...]
    allocation: RangeAllocation | None = None
    kernels: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class CounterTotal:
    """A perf counter's rise. Below a `running_share` of 1, it is an estimate."""

    name: str
    total: float | None
    unit: str | None
    running_share: float | None


@attrs.frozen(kw_only=True)
class SampleTotal:
    """How often an event was sampled, and where most often."""

    event: str | None
    count: int
    sites: tuple[Site, ...]


@attrs.frozen(kw_only=True)
class HostReport:
    """One boot of one host. `duration_ns` leaves out the time between its recordings.

    `kernel_log_read` says that an incident which only the kernel log shows would have been seen.
    """

    host: str | None
    start_ns: int | None
    start_unix_ns: int | None
    duration_ns: int
    command: tuple[str, ...] | None
    gpus: tuple[Gpu, ...]
    resets: int | None
    vm_faults: int | None
    throttles: int | None
    settings: dict[str, str]
    host_activity: dict[str, int] | None
    counters: tuple[CounterTotal, ...]
    samples: tuple[SampleTotal, ...]
    versions: Versions = attrs.field(factory=Versions)
    kernel_log_read: bool = False


@attrs.frozen(kw_only=True)
class Loss:
    """What one place lost. `count` is None if any of its `reports` could not say how much."""

    host: str | None
    where: str
    reports: int
    count: int | None
    kinds: tuple[str, ...] | None


@attrs.frozen(kw_only=True)
class Report:
    """`summary` is the answer, in a sentence. The worst process and finding come first.

    `complete` says that no input was cut short or damaged. With `lower_bounds`, events are or may
    be missing for that or another reason. `blind_spots` are what could not be seen at all.
    `groups` has the totals of each job, host, cause or day, if `grouped_by` names one of those.
    `charts` is what the page draws, if that was asked for. It is not in the JSON.
    """

    summary: str
    complete: bool
    lower_bounds: bool
    simulated: bool
    findings: tuple[Finding, ...]
    notes: tuple[Finding, ...]
    losses: tuple[Loss, ...]
    hosts: tuple[HostReport, ...]
    processes: tuple[ProcessReport, ...]
    ranges: tuple[HotRange, ...]
    incidents: tuple[Incident, ...] = ()
    groups: tuple[Group, ...] = ()
    grouped_by: str | None = None
    blind_spots: tuple[BlindSpot, ...] = ()
    charts: "Charts | None" = attrs.field(default=None, eq=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return what `report --json` prints, as dicts, lists and plain values."""
        plain: dict[str, Any] = _plain(self)
        return plain

    def _repr_html_(self) -> str:
        """Show the report as its page in Jupyter."""
        from tracer.views.report import page  # which imports this module

        return page.embedded(self)


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, int | str | float):
        return value
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return dict(value)
    names = (field.name for field in attrs.fields(type(value)) if field.name != "charts")
    return {name: _plain(getattr(value, name)) for name in names}
