"""The KFD driver's events, and the spans that pairing makes of them."""

from typing import Literal, get_args

import attrs

from tracer.records.base import I32, U32, U64, Outcome, Record

# Each name's position is the driver's number for it. A newer driver's number that has no name yet
# is given as "unknown_N".
MigrateTrigger = Literal["prefetch", "pagefault_gpu", "pagefault_cpu", "ttm_eviction"]
EvictTrigger = Literal["svm", "userptr", "ttm", "suspend", "criu_checkpoint", "criu_restore"]
UnmapTrigger = Literal["mmu_notify", "mmu_notify_migrate", "unmap_from_cpu"]
Access = Literal["read", "write"]
Resolution = Literal["migrated", "updated"]

MIGRATE_TRIGGERS: tuple[MigrateTrigger, ...] = get_args(MigrateTrigger)
EVICT_TRIGGERS: tuple[EvictTrigger, ...] = get_args(EvictTrigger)
UNMAP_TRIGGERS: tuple[UnmapTrigger, ...] = get_args(UnmapTrigger)


@attrs.frozen(kw_only=True)
class _Move(Record):
    time_ns: int
    pid: I32
    address: U64
    size_bytes: U64
    src_gpu_id: U32
    dst_gpu_id: U32
    trigger: MigrateTrigger


@attrs.frozen(kw_only=True)
class MigrateStart(_Move):
    """The driver began to move a range. GPU 0 is system memory; the size is what was asked for."""

    kind = "migrate_start"
    prefetch_gpu_id: U32 | None = None
    preferred_gpu_id: U32 | None = None


@attrs.frozen(kw_only=True)
class MigrateEnd(_Move):
    """The move ended. `error` is a negative errno or 0, and None where the driver gives none."""

    kind = "migrate_end"
    error: I32 | None = None


@attrs.frozen(kw_only=True)
class Migration(_Move):
    """A move of a range of memory between the host and a GPU, from its start to its end.

    GPU 0 is the host's memory. `size_bytes` is what was asked for, and less may have moved.
    `trigger` says why, and `error` is a negative errno or 0, where the driver gives one.
    `duration_ns` is None unless both ends are known, and `outcome` says how it ended.
    """

    kind = "migration"
    prefetch_gpu_id: U32 | None = None
    preferred_gpu_id: U32 | None = None
    error: I32 | None = None
    duration_ns: int | None
    outcome: Outcome


@attrs.frozen(kw_only=True)
class _OnGpu(Record):
    time_ns: int
    pid: I32
    gpu_id: U32


@attrs.frozen(kw_only=True)
class FaultStart(_OnGpu):
    """A GPU touched a page that was not mapped for it."""

    kind = "fault_start"
    address: U64
    access: Access


@attrs.frozen(kw_only=True)
class FaultEnd(_OnGpu):
    """The driver finished with a fault. That does not prove that it succeeded."""

    kind = "fault_end"
    address: U64
    resolution: Resolution


@attrs.frozen(kw_only=True)
class PageFault(_OnGpu):
    """The time for which a GPU waited for a page that was not mapped for it.

    `resolution` says whether the page was moved or only mapped. `duration_ns` is None unless both
    ends are known, and `outcome` says how it ended.
    """

    kind = "page_fault"
    address: U64
    access: Access
    resolution: Resolution | None = None
    duration_ns: int | None
    outcome: Outcome


@attrs.frozen(kw_only=True)
class QueueEvict(_OnGpu):
    """The driver is stopping a process's queues on one GPU."""

    kind = "queue_evict"
    trigger: EvictTrigger


@attrs.frozen(kw_only=True)
class QueueRestore(_OnGpu):
    """The driver is restarting the queues or, if `rescheduled`, has put that off."""

    kind = "queue_restore"
    rescheduled: bool = False


@attrs.frozen(kw_only=True)
class Stall(_OnGpu):
    """A time for which the driver stopped a process's work on one GPU.

    One stall of a process gives one such record for each GPU that it may use. `triggers` are the
    driver's reasons, and `retries` counts the times that it put off the restart. `duration_ns` is
    None unless both ends are known, and `outcome` says how it ended.
    """

    kind = "stall"
    triggers: tuple[EvictTrigger, ...]
    retries: U32
    duration_ns: int | None
    outcome: Outcome


@attrs.frozen(kw_only=True)
class Unmap(_OnGpu):
    """A range was taken out of a GPU's page tables."""

    kind = "unmap"
    address: U64
    size_bytes: U64
    trigger: UnmapTrigger


@attrs.frozen(kw_only=True)
class Dropped(Record):
    """The driver's own report of events that it dropped. `pid` opened the stream."""

    kind = "dropped"
    time_ns: int
    pid: I32
    count: int


@attrs.frozen(kw_only=True)
class _Task(Record):
    gpu_id: U32 | None
    tid: U32
    name: str


@attrs.frozen(kw_only=True)
class VmFault(_Task):
    """A GPU made a forbidden access. The thread is the one that attached to the GPU."""

    kind = "vm_fault"


@attrs.frozen(kw_only=True)
class ProcessStart(_Task):
    """A process attached to a GPU."""

    kind = "process_start"


@attrs.frozen(kw_only=True)
class ProcessEnd(_Task):
    """The driver tore down a process that had exited."""

    kind = "process_end"


@attrs.frozen(kw_only=True)
class Throttle(Record):
    """A GPU slowed itself down. `count` is its running total of such interrupts."""

    kind = "throttle"
    gpu_id: U32 | None
    reasons: tuple[str, ...]
    count: U64


@attrs.frozen(kw_only=True)
class _Reset(Record):
    gpu_id: U32 | None
    sequence: U32
    cause: str | None = None


@attrs.frozen(kw_only=True)
class ResetStart(_Reset):
    """A GPU is about to be reset."""

    kind = "reset_start"


@attrs.frozen(kw_only=True)
class ResetEnd(_Reset):
    """The reset with the same `sequence` succeeded."""

    kind = "reset_end"


KINDS: tuple[type[Record], ...] = (
    *(MigrateStart, MigrateEnd, FaultStart, FaultEnd, QueueEvict, QueueRestore, Unmap),
    *(Dropped, VmFault, Throttle, ResetStart, ResetEnd, ProcessStart, ProcessEnd),
    *(Migration, PageFault, Stall),
)
SPANS: tuple[type[Record], ...] = (Migration, PageFault, Stall)
