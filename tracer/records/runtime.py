"""What the ROCm runtime did inside the job."""

import attrs

from tracer.records.base import I32, U32, U64, Outcome, Record


@attrs.frozen(kw_only=True)
class _Activity(Record):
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
    """A copy between memories. GPU 0 is system memory."""

    kind = "copy"
    size_bytes: U64
    src_gpu_id: U32 | None
    dst_gpu_id: U32 | None


@attrs.frozen(kw_only=True)
class Kernel(_Activity):
    """A kernel's run on the GPU. `grid` counts work-items."""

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
    """The GPU's counters over one kernel."""

    kind = "dispatch_counters"
    pid: I32
    dispatch_id: U64
    correlation_id: U64 | None = None
    duration_ns: int | None
    counters: dict[str, int]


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


KINDS: tuple[type[Record], ...] = (
    *(ApiCall, Copy, Kernel, DispatchCounters),
    *(CodeObjectLoad, CodeObjectUnload),
)
