"""What a trace could see, and so where silence means that nothing happened.

The driver gives root every process's events, and anybody else only their own. Some kinds of event
may not have been asked for, and some GPUs never send some kinds. Every view asks this module before
it shows a 0, and shows "not measured" otherwise.

The facts come from the header's `settings["kfd"]`, which is one of:

- a dict with `coverage` (the scope), `kinds` (the events asked for), `children` (whether the job's
  workers hand us their events) and `finds_workers` (whether uncovered workers were searched for);
- None, where the driver could not be read;
- absent, in a text log or a constructed trace, which is taken to hold whatever there was.
"""

import functools
import re
from typing import Any

import attrs

from tracer.records import kfd
from tracer.records.base import Record
from tracer.records.header import Gpu, Header
from tracer.records.host import Process

# The figures that views show, and the event that each is counted from.
PROCESS_FIGURES: dict[str, type[Record]] = {
    "stalls": kfd.QueueEvict,
    "faults": kfd.FaultStart,
    "migrations": kfd.MigrateStart,
}
DEVICE_FIGURES: dict[str, type[Record]] = {
    "resets": kfd.ResetStart,
    "vm_faults": kfd.VmFault,
    "throttles": kfd.Throttle,
}

_SCOPES = ("all", "descendants", "process", "device")
# A span was measured if the event that begins it was.
_BEGUN_BY: dict[type[Record], type[Record]] = {
    kfd.Stall: kfd.QueueEvict,
    kfd.PageFault: kfd.FaultStart,
    kfd.Migration: kfd.MigrateStart,
}
# These concern a whole GPU, so the driver sends them to every reader.
_SENT_TO_ALL = (kfd.ResetStart, kfd.ResetEnd, kfd.VmFault, kfd.Throttle)

# Only the power firmware of Instinct GPUs reports throttling: gfx908, gfx90a, gfx94x, gfx950 and,
# by the look of the newest driver, gfx125x. These are the known architectures outside that list.
_NEVER_THROTTLES = re.compile(r"gfx([678]..|90[0-79c]|1[01]..|120.)")
# The driver's interrupt handler for GFX10 writes a VM fault to the kernel log only.
_NO_VM_FAULT_EVENT = re.compile(r"gfx10..")


def can_send(gpu: Gpu, kind: type[Record]) -> bool:
    """Return whether a GPU ever sends this kind of event. An unknown architecture may send any."""
    architecture = gpu.architecture or ""
    if kind is kfd.Throttle:
        return not _NEVER_THROTTLES.fullmatch(architecture)
    if kind is kfd.VmFault:
        return not _NO_VM_FAULT_EVENT.fullmatch(architecture)
    return True


@attrs.frozen(kw_only=True)
class Coverage:
    """Whose events, and which kinds of them, one trace was given. Make one with `Coverage.of`.

    `scope` is "all" (every process), "descendants" (the target and whatever it starts), "process"
    (the target, and its workers only with `covers_workers`), "device" (only what concerns a whole
    GPU, such as a reset), "none" (the driver was not read) or "unknown" (a log, which does not
    say). `kinds` names the events that were asked for, and is None if the header has no list.
    """

    scope: str
    kinds: frozenset[str] | None = None
    gpus: tuple[Gpu, ...] = ()
    target: str | None = None
    target_pid: int | None = None
    covers_workers: bool = False
    finds_workers: bool = False

    @staticmethod
    def of(header: Header) -> "Coverage":
        """Return what the trace with this header could see."""
        return _read(header)

    @property
    def may_miss_workers(self) -> bool:
        """Whether a launched command may have had GPU workers of which the trace has no sign."""
        if self.scope != "process" or self.target != "command":
            return False
        return not (self.covers_workers or self.finds_workers)

    @property
    def sees_exits(self) -> bool:
        """Whether a process's exit would be recorded. A text log has only the driver's lines."""
        return self.target != "log"

    def asked_for(self, kind: type[Record]) -> bool:
        """Return whether the driver was asked for a kind of event, or for the events of a span."""
        if self.scope == "none":
            return False
        return self.kinds is None or _BEGUN_BY.get(kind, kind).kind in self.kinds

    def measures(self, kind: type[Record], gpu_id: int | None = None) -> bool:
        """Return whether events of a kind would have come: from one GPU, or else from every one."""
        if not self.asked_for(kind):
            return False
        if self.scope == "device" and kind not in _SENT_TO_ALL:
            return False
        return all(can_send(gpu, kind) for gpu in self.gpus if gpu_id in (None, gpu.gpu_id))

    def covers(self, pid: int, description: Process | None = None) -> bool:
        """Return whether this process's own events would have come.

        `description` is its latest `Process` record, which may say so for this very process.
        """
        if self.scope in ("none", "device"):
            return False
        if self.scope != "process":
            return True
        if description is not None and description.covered is not None:
            return description.covered
        return pid == self.target_pid or self.covers_workers

    def sees(self, kind: type[Record], pid: int, description: Process | None = None) -> bool:
        """Return whether having no record of this kind about this process means there was none."""
        return self.covers(pid, description) and self.measures(kind)


@functools.lru_cache(maxsize=256)
def _read(header: Header) -> Coverage:
    unknown = Coverage(
        scope="unknown", gpus=header.gpus, target=header.target, target_pid=header.pid
    )
    if header.target == "torch":
        return attrs.evolve(unknown, scope="none")
    if "kfd" not in header.settings:
        return unknown
    driver = header.settings["kfd"]
    if not isinstance(driver, dict):
        # A simulated GPU stands in for the driver that is not there.
        return unknown if header.simulated else attrs.evolve(unknown, scope="none")
    scope = driver.get("coverage")
    return attrs.evolve(
        unknown,
        scope=scope if scope in _SCOPES else "unknown",
        kinds=_names(driver.get("kinds")),
        covers_workers=bool(driver.get("children")) or _runtime_covers_workers(header),
        finds_workers=bool(driver.get("finds_workers")),
    )


def _names(kinds: Any) -> frozenset[str] | None:
    if not isinstance(kinds, list | tuple):
        return None
    return frozenset(name for name in kinds if isinstance(name, str))


def _runtime_covers_workers(header: Header) -> bool:
    runtime = header.settings.get("runtime")
    return isinstance(runtime, dict) and bool(runtime.get("children"))
