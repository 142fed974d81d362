"""The words for a stall's cause, shared by the findings and the live views."""

from tracer.records.causes import StallCause
from tracer.text import printable

# The causes that are a call in the culprit's own code. In the others that code is a bystander.
CALLS = frozenset(
    {"fork", "copy_on_write", "madvise", "mprotect", "munmap", "mremap", "brk", "move_pages"}
    | {"vram", "descriptor_close", "unknown"}
)

_LABELS = {
    "unknown": "an unrecognised kernel path",
    "compaction": "memory compaction",
    "reclaim": "reclaim",
    "khugepaged": "huge page collapse",
    "ksm": "same-page merging (KSM)",
    "numa_balancing": "NUMA balancing",
    "writeback": "writeback",
    "copy_on_write": "copy-on-write",
    "brk": "free (brk)",
    "move_pages": "page migration",
    "vram": "lack of GPU memory",
    "descriptor_close": "closing a GPU descriptor",
}


def label(cause: str) -> str:
    """Return a cause in a few plain words, such as "memory compaction" or "madvise"."""
    return _LABELS.get(cause, cause)


def culprit(name: str | None, pid: int | None) -> str:
    """Return a task as "rsync (977)", or as much of that as is known."""
    if name and pid:
        return f"{printable(name)} ({pid})"
    if pid:
        return f"pid {pid}"
    return printable(name) if name else "a task outside this container"


def describe(record: StallCause) -> str:
    """Return a cause and its culprit, such as "memory compaction by kcompactd0 (41)"."""
    words = label(record.cause)
    if record.cause == "numa_balancing":  # the kernel does this in the job's own thread
        return words
    if record.culprit_pid is None and record.culprit_name is None:
        return words
    if record.culprit_pid == record.pid:
        return f"{words} by the process itself"
    return f"{words} by {culprit(record.culprit_name, record.culprit_pid)}"
