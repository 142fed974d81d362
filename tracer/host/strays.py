"""The processes that may have done a job's GPU work out of the trace's sight.

A process that detaches itself, as with `setsid -f`, cannot be told from a stranger's. One that the
command leaves behind goes on after the trace. Neither can be traced, so the recording says that
they were there, and no view then gives an all-clear.
"""

import os
from collections.abc import Collection

from tracer.host import lineage, processes, procfs
from tracer.text import plural

TOPIC = "strays"
_MAX_GENERATIONS = 64
_MAX_PIDS_SHOWN = 8


def may_be_detached_from(pid: int, root: int) -> bool:
    """Whether a process has the job's user and cgroup, began after it, and was adopted by init."""
    try:
        first, stat = procfs.read_stat(root), procfs.read_stat(pid)
        if first is None or stat is None or _home(pid) != _home(root):
            return False
        for _ in range(_MAX_GENERATIONS):
            parent = procfs.read_stat(stat.parent)
            if parent is None or stat.start_ns < first.start_ns:
                return False
            if stat.parent == 1 or parent.name == "systemd":
                return stat.session != first.session
            stat = parent
    except OSError:  # one of them has just exited
        pass
    return False


def _home(pid: int) -> tuple[int, bytes | None]:
    return os.stat(f"/proc/{pid}").st_uid, procfs.read(f"/proc/{pid}/cgroup")


def detached_notice(pids: Collection[int]) -> str:
    """Return the warning about GPU processes that `may_be_detached_from` the job."""
    return (
        f"{_listed(pids)} used a GPU, and may have detached from the job, but could not be "
        "traced: keep workers under the command, with its environment, or use --all"
    )


def left_behind_notice(*, has_used_gpu: bool) -> str | None:
    """Return a warning if our command has ended, and its GPU work may go on without it.

    Helpers such as a logger often outlive a job. So a process that has no GPU open counts only if
    the job has not used one yet.
    """
    left = [pid for pid in lineage.orphans() if not has_used_gpu or processes.has_gpu_open(pid)]
    return orphans_text(left) if left else None


def orphans_text(pids: Collection[int]) -> str:
    """Say that the command has left these processes running."""
    shown = ", ".join(map(str, sorted(pids)[:_MAX_PIDS_SHOWN]))
    return (
        f"the command left {plural(len(pids), 'process', 'processes')} running ({shown}), no "
        "longer traced: make it wait for them, or use --all"
    )


def _listed(pids: Collection[int]) -> str:
    shown = ", ".join(map(str, sorted(pids)[:_MAX_PIDS_SHOWN]))
    return f"{plural(len(pids), 'process', 'processes')} ({shown})"
