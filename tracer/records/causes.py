"""Who stopped a process's queues, as the kernel's probes saw it."""

from typing import Annotated

import attrs

from tracer.records.base import I32, U32, U64, Record

# A recording stores a cause by its position here, so new ones go at the end.
CAUSES = (
    "unknown",
    "compaction",
    "reclaim",
    "khugepaged",
    "ksm",
    "numa_balancing",
    "writeback",
    "fork",
    "copy_on_write",
    "madvise",
    "mprotect",
    "munmap",
    "mremap",
    "brk",
    "move_pages",
    "vram",
    "descriptor_close",
    "suspend",
    "exit",
)


@attrs.frozen(kw_only=True)
class StallCause(Record):
    """The task that made the driver stop the queues of process `pid`, and by what mechanism.

    One record stands for the stall on all of the process's GPUs. `pid` and `trigger` are None
    where they could not be read. The record is complete in itself, because a culprit is often no
    GPU process and may be gone a moment later.

    Both stacks begin with the innermost frame. Kernel frames are names, so that they give away
    no kernel address. User frames are addresses in the culprit, and for each of them
    `user_files`, `user_offsets` and `user_build_ids` say which file held it and where, with ""
    for what is not known. The `python_` fields are the line that CPython was running.

    `address`, `size_bytes` and `mapping` are the victim's memory that was hit, and are known
    only when invalidations are probed.
    """

    kind = "stall_cause"
    pid: I32 | None
    trigger: str | None = None
    cause: Annotated[str, CAUSES]
    culprit_pid: I32 | None = None
    culprit_tid: I32 | None = None
    culprit_name: str | None = None
    kernel_stack: tuple[str, ...] = ()
    user_stack: tuple[int, ...] = ()
    address: U64 | None = None
    size_bytes: U64 | None = None
    mapping: str | None = None
    culprit_cgroup: str | None = None
    culprit_container: str | None = None
    culprit_job: str | None = None
    user_files: tuple[str, ...] = ()
    user_offsets: tuple[int, ...] = ()
    user_build_ids: tuple[str, ...] = ()
    python_file: str | None = None
    python_function: str | None = None
    python_line: U32 | None = None


@attrs.frozen(kw_only=True)
class Invalidation(Record):
    """One task changed GPU-mapped memory of process `pid`, `count` times in `duration_ns`.

    A change in mid-stall makes the driver start its restore again, so these show what kept a
    stall going. `address` and `size_bytes` span all of the memory that was hit. `by_restore`
    says that the task was the driver's own worker, bringing pages back after an earlier change.
    """

    kind = "invalidation"
    pid: I32 | None
    duration_ns: int
    count: int
    cause: Annotated[str, CAUSES]
    culprit_pid: I32 | None = None
    culprit_name: str | None = None
    by_restore: bool = False
    address: U64 | None = None
    size_bytes: U64 | None = None


KINDS: tuple[type[Record], ...] = (StallCause, Invalidation)
