"""Whose events a trace can see, and which of those it wants.

The driver gives an unprivileged descriptor the events of the process that opened it, and a
privileged one those of every process. Newer drivers do the second whatever we ask for, so the
job's events are picked out here.
"""

import os
from typing import Literal

from tracer.host.lineage import ProcessTree
from tracer.host.privileges import in_first_namespace, sees_all_events
from tracer.records.batch import Batch
from tracer.records.roles import owned_by

# Whose events our own descriptors get: everyone's, the target's and those of all that it starts,
# the target's alone, or only those that concern a whole GPU.
Coverage = Literal["all", "descendants", "process", "device"]

NO_CAPABILITY = (
    "without CAP_SYS_ADMIN the driver hides other processes' faults, migrations and evictions: "
    "run this with sudo, or launch the job with kfd-tracer record -- COMMAND"
)
NO_CHILDREN = (
    "the driver's events cover the command's own process, not its children: leave out "
    "--no-children (in the library, use Kfd(children=True)), or trace as root on the host"
)
OTHER_PIDS = (
    "in this container, pids may not be those that the driver reports, so the job's events may be "
    "missed: use --all, or share the host's pids (--pid=host)"
)


def _coverage(target: str, *, children: bool, privileged: bool, same_pids: bool) -> Coverage:
    if target in ("pid", "all") and not privileged:
        return "device"
    if target == "all":
        return "all"
    if target == "pid":
        return "descendants"
    if (target == "command" or children) and privileged and same_pids:
        return "descendants"
    return "process"


class Scope:
    """Chooses the job's events. `target` is the kind of the trace's target, and `pid` its pid.

    `warning` says what this trace cannot see, if anything. `left_out` counts the records that
    `choose` has dropped, and `kept` is not zero once it has kept any that is about a process.
    """

    def __init__(self, target: str, pid: int | None, *, children: bool, exclude_self: bool) -> None:
        privileged = sees_all_events()
        same_pids = in_first_namespace("pid")
        self.coverage = _coverage(
            target, children=children, privileged=privileged, same_pids=same_pids
        )
        self.warning: str | None = None
        if self.coverage == "device":
            self.warning = NO_CAPABILITY
        elif self.coverage == "descendants" and not same_pids:
            self.warning = OTHER_PIDS
        self.asks_for_all = self.coverage in ("all", "descendants")
        self.left_out = 0
        self.kept = 0
        has_descendants = target != "self" or children
        self.tree: ProcessTree | None = None
        if pid is not None and (same_pids or self.asks_for_all):
            self.tree = ProcessTree(pid, descendants=has_descendants, follow=self.asks_for_all)
        # Whether the events on a worker's own descriptors get past `choose`.
        self.keeps_workers = has_descendants or not privileged or self.tree is None
        # In a container, a process's own events show which of the host's pids it has.
        self.learns_pids = not same_pids and not privileged
        # An unprivileged descriptor's pids are right, though they may be another namespace's.
        self._checks_pids = privileged
        self._own_pid = os.getpid() if exclude_self and same_pids else None

    def close(self) -> None:
        if self.tree:
            self.tree.close()

    def choose(self, batch: Batch) -> tuple[Batch, set[int]]:
        """Return the wanted records, and the pids and thread ids that they are about."""
        seen: set[int] = set()

        def keep(number: int, is_thread: bool) -> bool:
            is_wanted = self.wants(number, is_thread=is_thread)
            if is_wanted:
                seen.add(number)
            return is_wanted

        chosen = batch.where(lambda table: owned_by(table, keep))
        self.left_out += len(batch) - len(chosen)
        self.kept += len(seen)
        return chosen, seen

    def wants(self, number: int, *, is_thread: bool = False) -> bool:
        """Whether the events of this process or thread belong in the trace."""
        if self.tree and (is_thread or self._checks_pids):
            return self.tree.includes(number, is_thread=is_thread)
        return number != self._own_pid
