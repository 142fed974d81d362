"""Who stopped a process's queues, as the kernel's probes saw it."""

from typing import Annotated

import attrs

from tracer.records.base import I32, U64, Record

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
    """The task that was running when the driver stopped the queues of process `pid`.

    `pid` and `trigger` are None where the probe could not read them. Both stacks begin with the
    innermost frame. Kernel frames are names, so that they give away no kernel address, and user
    frames are addresses in the culprit. `address` and `size_bytes` are the memory that was hit.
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


KINDS: tuple[type[Record], ...] = (StallCause,)
