"""Whose events a trace can see, and which of those it wants."""

import os
from typing import Literal

from tracer.host.lineage import Family
from tracer.host.privileges import in_first_namespace, sees_all_events
from tracer.records import Dropped
from tracer.records.batch import Batch
from tracer.records.table import Table

Coverage = Literal["all", "descendants", "process", "device"]

NO_CAPABILITY = (
    "without CAP_SYS_ADMIN the driver hides other processes' faults, migrations and evictions: "
    "run this with sudo, or launch the job with kfd-tracer record -- COMMAND"
)
NO_CHILDREN = (
    "the driver's events cover the command's own process, not its children: add --children, or "
    "trace as root on the host"
)
OTHER_PIDS = (
    "in this container, pids may not be those that the driver reports, so the job's events may be "
    "missed: use --all, or share the host's pids (--pid=host)"
)


class Scope:
    """The driver gives an unprivileged descriptor its opener's events, and a privileged one all.

    It may do the second whatever we ask for, so the choosing is done here.
    """

    def __init__(self, target: str, pid: int | None, *, exclude_self: bool) -> None:
        privileged, same_pids = sees_all_events(), in_first_namespace("pid")
        self.warning: str | None = None
        self.left_out = self.kept = 0
        self.coverage: Coverage = "process"
        if target in ("pid", "all") and not privileged:
            self.coverage, self.warning = "device", NO_CAPABILITY
        elif target == "all":
            self.coverage = "all"
        elif target == "pid" or (target == "command" and privileged and same_pids):
            self.coverage, self.warning = "descendants", None if same_pids else OTHER_PIDS
        elif target == "command":
            self.warning = NO_CHILDREN
        self.asks_for_all = self.coverage in ("all", "descendants")
        self.family: Family | None = None
        if pid is not None and (same_pids or self.asks_for_all):
            self.family = Family(pid, descendants=target != "self", follow=self.asks_for_all)
        # An unprivileged descriptor's pids are right, though they may be another namespace's.
        self._checks_pids = privileged
        self._own_pid = os.getpid() if exclude_self and same_pids else None

    def close(self) -> None:
        if self.family:
            self.family.close()

    def choose(self, batch: Batch) -> tuple[Batch, set[int]]:
        """The wanted records, and their pids and thread ids."""
        seen: set[int] = set()

        def wanted(table: Table) -> bytes | bool:
            name = "pid" if "pid" in table.columns else "tid"
            if name not in table.columns or table.kind is Dropped:
                return True
            numbers = table.numbers(name)
            present = set(numbers)
            ours = {number for number in present if self._is_wanted(number, name == "tid")}
            seen.update(ours)
            if len(ours) in (0, len(present)):
                return bool(ours)
            return bytes(map(ours.__contains__, numbers))

        chosen = batch.where(wanted)
        self.left_out += len(batch) - len(chosen)
        self.kept += len(seen)
        return chosen, seen

    def _is_wanted(self, number: int, is_thread: bool) -> bool:
        if self.family and (is_thread or self._checks_pids):
            return self.family.includes(number, is_thread=is_thread)
        return number != self._own_pid
