"""What to do about each cause of a stall. docs/causes.md says which of these were tried, and how.

Several things that sound right do not work, and each remedy names those too.
"""

from tracer.analysis.report.results import HostReport
from tracer.host import chips
from tracer.records.header import Header

RECORD_AS_ROOT = "sudo kfd-tracer record --user $USER -- COMMAND"

RECLAIM = (
    "Lock the buffers in memory with mlock(buffer, size), after ulimit -l unlimited. For "
    "anonymous memory, though not for a mapped file, swapoff -a works too."
)
FREE_MEMORY = "Or free host memory."
RAISE_LIMIT = "Or raise the cgroup's memory.max, or run the other work outside it."
RAISE_HIGH = "Or raise the cgroup's memory.high, or run the other work outside it."
KEEP_LIMIT = "Or do not lower the cgroup's limit while the job runs."
STOP_RECLAIMING = "Or stop whatever writes to the cgroup's memory.reclaim."
PROACTIVE = "To stop only kcompactd's proactive runs, run sysctl vm.compaction_proactiveness=0."
ON_REQUEST = "Or stop whatever writes to /proc/sys/vm/compact_memory."
KHUGEPAGED = (
    "Call madvise(buffer, size, MADV_NOHUGEPAGE), or run echo madvise > "
    "/sys/kernel/mm/transparent_hugepage/enabled. Give MADV_HUGEPAGE only to memory that is not "
    "filled yet. mlock does not help."
)
NUMA = (
    "Turn it off, as ROCm's tuning guides ask: sysctl kernel.numa_balancing=0. Or give the "
    "buffers a policy with mbind. mlock does not help."
)
PINNED_COPIES = (
    "Load the weights without mmap. Or have copies go through a staging buffer by setting "
    "GPU_PINNED_MIN_XFER_SIZE above the largest, as in GPU_PINNED_MIN_XFER_SIZE=4096: HIP from "
    "2025 on reads that as MiB. Do not do so on HIP 6.2 or 6.3, where a large value stops the job "
    "from starting."
)
STUCK = (
    "No remedy is confirmed. The queues cannot restart while the pages that they need are swapped "
    "out or keep moving, so check the process's VmSwap and the host's free memory before you "
    "restart the job."
)
NEVER_RESTARTED = (
    "The driver never restarts a queue whose own buffer was unmapped. Restart the job, and look "
    "for code that frees a stream's memory before it destroys the stream."
)
_MALLOC = (
    "MALLOC_TRIM_THRESHOLD_=4000000000 together with MALLOC_MMAP_THRESHOLD_=33554432, or for "
    "blocks above 32 MiB with MALLOC_MMAP_MAX_=0. The first alone can make it worse."
)
_FORK = (
    "Start children with posix_spawn, or in Python with subprocess and no preexec_fn, or with "
    "multiprocessing.set_start_method('spawn'). Or fork before the GPU is used, or keep the "
    "buffers from children with madvise(buffer, size, MADV_DONTFORK). mlock does not help."
)
_UNREGISTER = "or take the memory from the GPU first (hipHostUnregister)"

# For the causes whose remedy depends on nothing else.
OF_CAUSE = {
    "khugepaged": KHUGEPAGED,
    "ksm": (
        "Stop merging with echo 0 > /sys/kernel/mm/ksm/run, or do not mark the buffers "
        "MADV_MERGEABLE."
    ),
    "numa_balancing": NUMA,
    "writeback": (
        "Give the GPU a private copy of the file's data, and not a shared, writable mapping of "
        "it. The driver dirties those pages itself, so this recurs in an idle job. mlock does not "
        "help."
    ),
    "fork": _FORK,
    "copy_on_write": f"The pages were still shared, as they are after a fork. {_FORK}",
    "madvise": (
        f"Do not call madvise on memory that the GPU uses: keep the buffer and reuse it, "
        f"{_UNREGISTER}. If an allocator makes the call, turn off its purging."
    ),
    "mprotect": f"Set the protection before the GPU is given the memory, {_UNREGISTER}.",
    "munmap": (
        f"Keep the buffer and reuse it, {_UNREGISTER}. If free makes the call, set {_MALLOC}"
    ),
    "mremap": f"Give the buffer its full size at first, so that it never moves, {_UNREGISTER}.",
    "brk": f"free gives memory back to the kernel while the GPU still has it. Set {_MALLOC}",
    "move_pages": (
        "Place the memory before the GPU is given it, with mbind or numactl --membind, and do not "
        "move it afterwards."
    ),
    "descriptor_close": (
        "The GPU's memory is not full: the driver evicts a process whenever a child closes its "
        "copy of the GPU's descriptor, as each exec does. Start children before the GPU is used, "
        "or from a helper process that never uses it."
    ),
    "suspend": (
        "Keep the machine awake while the job runs: systemd-inhibit --what=sleep COMMAND. If it "
        "did not sleep, look for a GPU reset in dmesg."
    ),
}


def compaction(host: HostReport) -> str:
    """Return the remedy for compaction, which depends on the GPU and on a setting."""
    name = "vm.compact_unevictable_allowed"
    huge_pages = (
        "madvise(buffer, size, MADV_HUGEPAGE) before the buffer is first filled, since on filled "
        "memory that causes stalls."
    )
    if any(map(chips.is_mi300a, host.gpus)):
        return (
            f"Call {huge_pages} On this MI300A, AMD asks that {name} be 1, and then mlock does "
            "not help."
        )
    lock = "Lock the buffers with mlock(buffer, size)"
    if host.settings.get(name) == "0":
        return f"{lock}, which works because {name} is 0 already. Or call {huge_pages}"
    # An MI300A has the architecture of an MI300X, so only its device id rules it out.
    is_known = bool(host.gpus) and all(
        gpu.device_id or gpu.architecture not in (None, "gfx942") for gpu in host.gpus
    )
    but = "" if is_known else " (but not on an MI300A, where AMD asks for 1)"
    return f"{lock} and run sysctl {name}=0{but}; neither helps alone. Or call {huge_pages}"


def vram(host: HostReport) -> str:
    """Return the remedy for a GPU that has run out of memory."""
    if not (host.gpus and all(map(chips.is_apu, host.gpus))):
        return (
            "Use less VRAM (a smaller batch or cache, or fewer processes on the GPU), or reorder "
            "the work so that it finishes with some data before it touches more."
        )
    # Only AMD's own packages give the driver a version, and they rename this module.
    is_dkms = "amdgpu.version" in host.settings or "amdttm.pages_limit" in host.settings
    module = "amdttm" if is_dkms else "ttm"
    advice = (
        "This GPU shares the host's memory, up to a limit: use less, run fewer processes on it, "
        f"or check whether {module}.pages_limit is lower than you meant: "
        f"cat /sys/module/{module}/parameters/pages_limit."
    )
    if not host.settings:
        advice += " With AMD's DKMS driver the module is amdttm."
    return advice


def how_to_prove(header: Header) -> str:
    """Return the next step towards a proven cause, given what the trace says of its probes."""
    probes = header.settings.get("causes")
    if isinstance(probes, dict):
        if probes.get("method"):
            return "The kernel's probes were on, but showed no cause for these stalls."
        cause, remedy = probes.get("cause"), probes.get("remedy")
        if probes.get("has_driver") and isinstance(cause, str) and isinstance(remedy, str):
            return f"The kernel's probes would prove the cause, but {cause}: {remedy}."
    return f"To prove the cause, record with the kernel's probes: {RECORD_AS_ROOT}."
