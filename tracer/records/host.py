"""The host's side: its processes, its memory management and its settings."""

import attrs

from tracer.records.base import I32, U32, U64, Record


@attrs.frozen(kw_only=True)
class Process(Record):
    """Who a pid is, from this time on. `pid` is the number that the driver's events carry.

    `start_ns` is when it began, to a clock tick, and tells the holders of a reused pid apart.
    `environment` is what it was started with, and None where that could not be read.
    `covered` is False for a GPU process of the traced job whose driver events do not reach us, so
    that only the driver's counters speak for it. It is None where nobody checked.
    """

    kind = "process"
    pid: I32
    name: str | None = None
    namespace_pid: I32 | None = None
    cgroup: str | None = None
    container: str | None = None
    job: str | None = None
    rank: I32 | None = None
    environment: dict[str, str] | None = None
    start_ns: int | None = None
    covered: bool | None = None


@attrs.frozen(kw_only=True)
class ProcessExit(Record):
    """A process was seen to have exited.

    `exit_status` is known for a launched command. If a signal ended it, `signal` is that number and
    `exit_status` is 128 more, as in a shell.
    """

    kind = "process_exit"
    pid: I32
    exit_status: I32 | None = None
    signal: I32 | None = None


@attrs.frozen(kw_only=True)
class Mapping(Record):
    """A range of a process's address space. `path` is None for anonymous memory.

    `build_id` is the mapped file's ELF build id in hex, where perf reported it.
    """

    kind = "mapping"
    pid: I32
    address: U64
    size_bytes: U64
    offset_bytes: U64 | None = None
    permissions: str | None = None
    path: str | None = None
    build_id: str | None = None


@attrs.frozen(kw_only=True)
class ProcessCounters(Record):
    """The driver's own running totals for one process on one GPU."""

    kind = "process_counters"
    pid: I32
    gpu_id: U32
    evicted_ms: int | None = None
    faults: int | None = None
    pages_in: int | None = None
    pages_out: int | None = None
    vram_bytes: int | None = None


@attrs.frozen(kw_only=True)
class HostActivity(Record):
    """What the host's memory management did in the `interval_ns` before `time_ns`.

    `vmstat` has the increase of each /proc/vmstat counter about moving or reclaiming memory that
    rose. The two pressures are how long some, or all, tasks waited for memory.
    """

    kind = "host_activity"
    interval_ns: int
    vmstat: dict[str, int]
    pressure_some_ns: int | None = None
    pressure_full_ns: int | None = None


@attrs.frozen(kw_only=True)
class HostSettings(Record):
    """Sysctls (`kernel.numa_balancing`) and driver parameters (`amdgpu.noretry`), as text."""

    kind = "host_settings"
    settings: dict[str, str]


@attrs.frozen(kw_only=True)
class KernelLog(Record):
    """A line of the kernel log about the GPU, or the ROCm runtime's message about a crash.

    `level` is its syslog priority. `stamp` is the date as a text log wrote it, such as
    "Jan 15 08:00:00". `source` is None for the kernel, and "runtime" for the runtime's stderr.
    """

    kind = "kernel_log"
    level: I32 | None = None
    text: str
    stamp: str | None = None
    source: str | None = None


KINDS: tuple[type[Record], ...] = (
    *(Process, ProcessExit, Mapping, ProcessCounters),
    *(HostActivity, HostSettings, KernelLog),
)
