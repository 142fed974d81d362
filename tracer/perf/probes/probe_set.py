"""Choosing the probes that this kernel and driver allow, and reading their rings.

Each function is tried, whatever the kernel's version. The first choice is kprobes in the driver.
Failing those, ordinary tracepoints fire in the same task with the same stack, but name no victim.
Every probe has rings of its own, so that a busy one cannot push out an eviction.
"""

import contextlib
import errno
import select
import time
from collections.abc import Iterable
from typing import NamedTuple

from tracer.clock import now_ns
from tracer.errors import UnavailableError
from tracer.files import forks
from tracer.host import privileges, procfs
from tracer.perf import events, pmus, syscall, tracepoints
from tracer.perf.probes import btf, definitions, hits, refusals
from tracer.perf.probes.attach import Attacher
from tracer.perf.probes.hits import Hit, Point
from tracer.perf.probes.kernel_symbols import KernelSymbols
from tracer.perf.probes.task_names import TaskNames
from tracer.perf.ring import Ring
from tracer.perf.sampling import suspended_ns

EVICTION = "kfd_smi_event_queue_eviction"
WAIT = "kgd2kfd_schedule_evict_and_restore_process"
MOVE = "amdgpu_bo_move"
# The callbacks of the driver's MMU notifiers. A driver has at most one of the first two.
NOTIFIERS = (
    "amdgpu_hmm_invalidate_hsa",
    "amdgpu_mn_invalidate_hsa",
    "svm_range_cpu_invalidate_pagetables",
)


class _RingBytes(NamedTuple):
    """How much one probe's rings get: on all CPUs together, and at least and at most on one."""

    in_all: int
    least: int
    most: int


# Rings are locked memory. With many CPUs, those that are on by default fit in the 516 KiB for each
# CPU that perf allows anyone.
_EVICTION_RINGS = _RingBytes(32 << 20, 256 << 10, 1 << 20)
_CONTEXT_RINGS = _RingBytes(8 << 20, 64 << 10, 256 << 10)
_INVALIDATION_RINGS = _RingBytes(64 << 20, 256 << 10, 4 << 20)
_NAMES_RING = 32 << 10
_DUMMY = 9  # the software event that counts nothing


class _Stream(NamedTuple):
    ring: Ring
    point: Point
    sample_type: int


class Drained(NamedTuple):
    """`hits` are in time order. `gaps` are the points whose rings may have overflowed."""

    hits: list[Hit]
    gaps: set[Point]


class ProbeSet:
    """The probes of one trace. Opening and closing them can each take a second or more.

    Raises UnavailableError if there can be none, or if `invalidations` cannot be had. With
    `cpus`, as for a trial, only those are watched and no earlier run's probes are cleared away.
    The owner calls `close`.

    `method` is "kprobes" or "tracepoints", and `attached` names what is probed. `limits` say
    what is less than it could be. `wakeups` becomes readable when there is something to drain.
    """

    def __init__(self, *, invalidations: bool = False, cpus: tuple[int, ...] | None = None) -> None:
        refusals.check_possible()
        self.method = "kprobes"
        self.attached: list[str] = []
        self.limits: list[UnavailableError] = []
        self.symbols = KernelSymbols()
        self.names = TaskNames([])
        self._streams: list[_Stream] = []
        self._counters: dict[str, list[int]] = {}
        self._later: list[Hit] = []
        self._attacher = Attacher(cpus or pmus.online_cpus())
        self.wakeups = select.epoll()
        forks.private(self.wakeups.fileno())
        try:
            if cpus is None:
                definitions.remove_abandoned()
            self._open(invalidations)
        except BaseException:
            self.close()
            raise

    def count_calls(self, functions: Iterable[str]) -> list[str]:
        """Start counting the calls of some functions, and return those that can be counted."""
        if self.method != "kprobes":
            return []
        if self._attacher.is_slow_to_close:
            self.limits.append(
                UnavailableError(
                    "the events that the driver drops are not counted, because with "
                    f"{len(self._attacher.cpus)} CPUs that needs tracefs",
                    remedy="run as root, with tracefs mounted at /sys/kernel/tracing",
                )
            )
            return []
        for function in functions:
            with contextlib.suppress(OSError, UnavailableError):
                fds = self._open_copies(function, syscall.Mode())
                _enable(fds)
                self._counters[function] = fds
        return list(self._counters)

    def calls(self, function: str) -> int:
        """Return how often a counted function has been called."""
        return sum(syscall.read(fd)[0] for fd in self._counters[function])

    def drain(self, *, last: bool = False) -> Drained:
        """Take the hits from before this call. With `last`, take all that there are.

        The rings are read one after another. A hit that comes meanwhile is kept for the next
        call, since an earlier one may just have gone to a ring that was read before.
        """
        self.wakeups.poll(0)
        until_ns = now_ns()
        offset_ns = suspended_ns()
        found = self._later
        gaps = set()
        for stream in self._streams:
            data = stream.ring.take()
            if not data:
                continue
            decoded = hits.decode(data, stream.point, stream.sample_type, offset_ns)
            found += decoded.hits
            # A ring reports a loss only before its next record, which may never come.
            is_full = stream.ring.size - len(data) < len(data) // max(len(decoded.hits), 1)
            if decoded.has_gap or is_full:
                gaps.add(stream.point)
        found.sort(key=lambda hit: hit.time_ns)
        self._later = [] if last else [hit for hit in found if hit.time_ns > until_ns]
        return Drained(found[: len(found) - len(self._later)], gaps)

    @property
    def holds_hits(self) -> bool:
        """Whether the last `drain` kept some hits for the next."""
        return bool(self._later)

    def close(self) -> None:
        """Remove every probe. Closing again does nothing."""
        self._streams, self._counters = [], {}
        if not self.wakeups.closed:
            forks.forget(self.wakeups.fileno())
            self.wakeups.close()
        self._attacher.close()

    def _open(self, invalidations: bool) -> None:
        try:
            self._open_kprobes()
        except UnavailableError as refusal:
            if invalidations or not self._open_tracepoints():
                raise
            self.method = "tracepoints"
            cause = f"tracepoints stand in for kprobes and see less, because {refusal.cause}"
            self.limits.append(UnavailableError(cause, remedy=refusal.remedy))
        if invalidations:
            self._open_notifiers()
        with contextlib.suppress(OSError):
            self._open_names()
        if not self.symbols.has_addresses:
            self.limits.append(refusals.no_addresses())
        if not privileges.in_first_namespace("pid"):
            self.limits.append(refusals.other_pids())

    def _open_kprobes(self) -> None:
        mode = hits.mode(arguments=True, user=True)
        try:
            # Samples are few, and a culprit must be looked at before it exits: wake at each.
            fds = self._open_copies(EVICTION, mode._replace(watermark=1))
        except OSError as error:
            raise refusals.refused(error, EVICTION) from error
        self._start(fds, Point.EVICTION, mode, _EVICTION_RINGS)
        self.attached += self.symbols.copies_of(EVICTION)
        for function, point in (WAIT, Point.WAIT), (MOVE, Point.MOVE):
            try:
                self._start(self._open_copies(function, mode), point, mode, _CONTEXT_RINGS)
            except OSError as error:
                refusal = refusals.refused(error, function)
            except UnavailableError as error:
                refusal = error
            else:
                self.attached += self.symbols.copies_of(function)
                continue
            cause = f"a stall for lack of GPU memory may have no culprit, because {refusal.cause}"
            self.limits.append(UnavailableError(cause, remedy=refusal.remedy))

    def _open_copies(self, function: str, mode: syscall.Mode) -> list[int]:
        """Probe a function in every module that has it. The kernel refuses an ambiguous name."""
        # One that is not listed is tried too, to have the kernel's own reason for refusing it.
        copies = self.symbols.copies_of(function) or [function]
        return [fd for copy in copies for fd in self._attacher.open_function(copy, mode)]

    def _open_tracepoints(self) -> bool:
        """Open the stand-ins, and say whether the one that matters is among them."""
        # Only the names in its stack tell a hit in the driver from the many others.
        callback = self.symbols.address_of("delayed_work_timer_fn")
        if not callback:
            return False
        mode = hits.mode(user=True)
        wanted = (
            ("timer:timer_start", f"function == {callback:#x}", Point.TIMER),
            ("dma_fence:dma_fence_enable_signal", 'driver == "amdgpu_amdkfd_fence"', Point.WAIT),
            ("amdgpu:amdgpu_bo_move", None, Point.MOVE),
        )
        for name, condition, point in wanted:
            try:
                fds = self._attacher.open_event(tracepoints.event(name), mode)
                for fd in fds if condition else ():
                    syscall.set_filter(fd, condition or "")
                sizes = _EVICTION_RINGS if point is Point.TIMER else _CONTEXT_RINGS
                self._start(fds, point, mode, sizes)
                self.attached.append(name)
            except (OSError, UnavailableError):
                if point is Point.TIMER:
                    return False
        return True

    def _open_notifiers(self) -> None:
        fields = _notifier_fields()
        mode = hits.mode(fields=True)
        present = [copy for function in NOTIFIERS for copy in self.symbols.copies_of(function)]
        if not present:
            raise refusals.refused(OSError(errno.ENOENT, "absent"), NOTIFIERS[0])
        for function in present:
            try:
                event = self._attacher.define(function, fields)
                fds = self._attacher.open_event(event, mode)
            except OSError as error:
                if not definitions.are_possible():
                    raise UnavailableError(
                        "tracefs's kprobe_events is closed to this process", remedy="run as root"
                    ) from error
                raise refusals.refused(error, function) from error
            self._start(fds, Point.INVALIDATION, mode, _INVALIDATION_RINGS)
            self.attached.append(function)

    def _open_names(self) -> None:
        flags = syscall.COMM | syscall.TASK | syscall.SAMPLE_ID_ALL | syscall.USE_CLOCKID
        mode = syscall.Mode(flags=flags, sample_type=syscall.TIME, clock=time.CLOCK_MONOTONIC)
        fds = self._attacher.open_event(events.Event("names", events.SOFTWARE, _DUMMY), mode)
        mapped = self._attacher.map(fds, _NAMES_RING, overwrite=True)
        _enable(fds)
        self.names = TaskNames([each.ring for each in mapped])

    def _start(self, fds: list[int], point: Point, mode: syscall.Mode, sizes: _RingBytes) -> None:
        """Give a probe its rings, and enable it."""
        share = 1 << ((sizes.in_all // len(fds)).bit_length() - 1)  # a power of two
        try:
            mapped = self._attacher.map(fds, min(max(share, sizes.least), sizes.most))
        except OSError as error:
            self._attacher.discard(fds)
            raise refusals.no_memory() from error
        for fd, ring in mapped:
            self.wakeups.register(fd, select.EPOLLIN)
            self._streams.append(_Stream(ring, point, mode.sample_type))
        _enable(fds)


def _enable(fds: list[int]) -> None:
    for fd in fds:
        syscall.control(fd, syscall.ENABLE)


def _notifier_fields() -> str:
    """Say how to fetch `hits.NOTIFIER_FIELDS` from a notifier callback's arguments."""
    try:
        types = btf.Btf(procfs.read(btf.VMLINUX) or b"")
        tree = types.offset("mmu_interval_notifier", "interval_tree")
        first = tree + types.offset("interval_tree_node", "start")
        last = tree + types.offset("interval_tree_node", "last")
        start = types.offset("mmu_notifier_range", "start")
        end = types.offset("mmu_notifier_range", "end")
    except ValueError as error:
        raise UnavailableError(
            f"the layout of the kernel's structures cannot be read from {btf.VMLINUX} ({error})",
            remedy="use a kernel built with CONFIG_DEBUG_INFO_BTF",
        ) from error
    victim = "\\0"  # a constant, for a kernel without memory cgroups, where an mm has no owner
    fields = f"first=+{first}($arg1):u64 last=+{last}($arg1):u64 "
    fields += f"start=+{start}($arg2):u64 end=+{end}($arg2):u64"
    with contextlib.suppress(ValueError):
        mm = types.offset("mmu_interval_notifier", "mm")
        owner = types.offset("mm_struct", "owner")
        tgid = types.offset("task_struct", "tgid")
        victim = f"+{tgid}(+{owner}(+{mm}($arg1)))"
    return f"{fields} victim={victim}:s32"
