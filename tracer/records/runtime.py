"""What the ROCm runtime did inside the job."""

from typing import Annotated

import attrs

from tracer.records.base import I32, U32, U64, Outcome, Record

MEMORY_KINDS = ("device", "managed", "host", "registered")


@attrs.frozen(kw_only=True)
class _Activity(Record):
    """What calls, copies and kernels share. `correlation_id` ties each to its HIP call."""

    pid: I32
    tid: I32
    correlation_id: U64 | None = None
    duration_ns: int | None
    outcome: Outcome


@attrs.frozen(kw_only=True)
class ApiCall(_Activity):
    """A HIP call, from entry to return."""

    kind = "api_call"
    name: str


@attrs.frozen(kw_only=True)
class Copy(_Activity):
    """A copy between memories. GPU 0 is system memory; None is not known."""

    kind = "copy"
    size_bytes: U64 | None
    src_gpu_id: U32 | None
    dst_gpu_id: U32 | None


@attrs.frozen(kw_only=True)
class Kernel(_Activity):
    """A kernel's run on the GPU. `grid` counts work-items.

    It was queued at `dispatch_ns`, began at `time_ns`, and was seen to have finished at
    `complete_ns`. Without a duration, `time_ns` is `dispatch_ns`.
    """

    kind = "kernel"
    name: str | None
    gpu_id: U32 | None
    queue_id: U64
    dispatch_id: U64
    dispatch_ns: int
    complete_ns: int | None = None
    grid: tuple[int, ...]
    workgroup: tuple[int, ...]


@attrs.frozen(kw_only=True)
class DispatchCounters(Record):
    """The GPU's counters over one kernel, with that `Kernel`'s identity and times."""

    kind = "dispatch_counters"
    pid: I32
    dispatch_id: U64
    correlation_id: U64 | None = None
    duration_ns: int | None
    counters: dict[str, int]
    name: str | None = None
    tid: I32 | None = None
    gpu_id: U32 | None = None
    queue_id: U64 | None = None
    dispatch_ns: int | None = None
    complete_ns: int | None = None


@attrs.frozen(kw_only=True)
class CodeObjectLoad(Record):
    """GPU code was loaded at `address`."""

    kind = "code_object_load"
    pid: I32
    code_object_id: U64
    gpu_id: U32 | None
    address: U64
    size_bytes: U64 | None
    uri: str | None


@attrs.frozen(kw_only=True)
class CodeObjectUnload(Record):
    """GPU code was unloaded, and its addresses may be used again."""

    kind = "code_object_unload"
    pid: I32
    code_object_id: U64


@attrs.frozen(kw_only=True)
class KernelSymbol(Record):
    """Where a kernel is in its code object. It is recorded at the kernel's first dispatch.

    `address` and `size_bytes` are its instructions. A dispatch names `descriptor_address`.
    """

    kind = "kernel_symbol"
    pid: I32
    code_object_id: U64
    name: str
    descriptor_address: U64
    address: U64 | None = None
    size_bytes: U64 | None = None


@attrs.frozen(kw_only=True)
class Allocation(Record):
    """The job allocated or registered memory that a GPU can use.

    `memory` is "device" for a GPU's own, "managed" for memory that migrates, "host" for pinned
    system memory, and "registered" for the job's own memory that it pinned. `time_ns` is when the
    call returned. `stack` has up to 16 return addresses, from the caller of the runtime outwards.
    """

    kind = "allocation"
    pid: I32
    tid: I32
    address: U64
    size_bytes: U64
    memory: Annotated[str, MEMORY_KINDS]
    gpu_id: U32 | None = None
    stack: tuple[int, ...] = ()


@attrs.frozen(kw_only=True)
class Free(Record):
    """The job freed or unregistered the `Allocation` that begins at `address`."""

    kind = "free"
    pid: I32
    tid: I32
    address: U64
    stack: tuple[int, ...] = ()


KINDS: tuple[type[Record], ...] = (
    *(ApiCall, Copy, Kernel, DispatchCounters),
    *(CodeObjectLoad, CodeObjectUnload, KernelSymbol),
    *(Allocation, Free),
)
