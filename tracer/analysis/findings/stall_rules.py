"""Why a process's queues were stopped. docs/report.md has each rule's threshold.

An eviction names no culprit, so a rule looks for a pattern and says "likely". The rules run from
the most specific to the least, and each takes the stalls that it explains from those left.
"""

from collections.abc import Iterator

import attrs
import numpy as np

from tracer.analysis import wording
from tracer.analysis.report.results import Finding, HostReport, HotRange, ProcessReport
from tracer.analysis.totals import host_memory
from tracer.analysis.totals.stalls import IS_EXITED, IS_OPEN, Episodes, Stalls
from tracer.analysis.totals.tables import Mask
from tracer.host import chips
from tracer.text import format_duration, format_size, plural

MS, SECOND = 10**6, 10**9
LEAST_NS = 50 * MS  # less time stalled than this is never a finding
STUCK_ADVICE = (
    "No remedy is confirmed. A restore cannot finish while the pages that it needs are "
    "swapped out or keep moving, so check the process's VmSwap and the host's free memory "
    "before you restart the job."
)
_TRIGGERS = {
    "svm": "'svm' means that the host changed or unmapped shared memory that the GPU uses.",
    "userptr": "'userptr' means that the host changed or unmapped pages registered with the GPU.",
    "suspend": "'suspend' means that the machine slept or the GPU was reset.",
    "criu_checkpoint": "'criu_checkpoint' means that the process was being checkpointed.",
    "criu_restore": "'criu_restore' means that the process was being restored from a checkpoint.",
}


@attrs.frozen(kw_only=True)
class Case:
    """What the rules know about one process."""

    process: ProcessReport
    who: str
    host: HostReport
    memory: host_memory.Memory
    stalls: Stalls
    episodes: Episodes
    watched: bool  # whether its exit would have been seen
    ranges: list[HotRange]
    refaults: int
    pulls: tuple[int, ...]  # migrations by CPU faults: count, bytes, time, first and last start

    def finding(self, id_: str, title: str, evidence: str, advice: str, cost_ns: int) -> Finding:
        return Finding(
            id=id_,
            title=f"{self.who} {title}",
            evidence=evidence,
            advice=advice,
            processes=({"host": self.process.host, "pid": self.process.pid},),
            cost_ns=cost_ns,
        )


def diagnose(case: Case) -> Iterator[Finding]:
    if (case.process.stalled_ns or 0) >= LEAST_NS or case.refaults:
        rules = _Rules(case)
        for rule in rules.stuck, rules.vram, rules.numa, rules.short, rules.host, rules.rest:
            if finding := rule():
                yield finding


class _Rules:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._starts, self._ends, self._retries, self._flags = case.episodes
        self._lengths = self._ends - self._starts
        # Queues are stopped for good when a process exits, and a log may not show the exit.
        leaving = self._flags & (IS_EXITED if case.watched else IS_EXITED | IS_OPEN) != 0
        self._real = ~(leaving & (self._retries == 0))
        self._left = self._real.copy()
        self._by_host = self._real & case.stalls.having(self._flags, "svm", "userptr")
        self._read, self._rises = case.memory.during(self._starts, self._ends)
        self._stuck = np.zeros_like(self._left)

    def stuck(self) -> Finding | None:
        stuck = (self._flags & IS_OPEN != 0) & (self._retries > 0) & (self._lengths >= SECOND)
        if not stuck.any():
            return None
        self._stuck, last = stuck, np.flatnonzero(stuck)[-1]
        length, retries = int(self._lengths[last]), int(self._retries[last])
        alive = "The process was alive." if self._case.watched else "No exit was seen."
        return self._case.finding(
            "stuck-restore",
            f"was still stopped at the end, after {format_duration(length)}: the driver likely "
            "cannot restart its queues",
            f"The driver put off the restore {plural(retries, 'time')} (trigger: "
            f"{self._triggers(stuck)}). {alive}{self._meanwhile(stuck)}",
            STUCK_ADVICE,
            length,
        )

    def vram(self) -> Finding | None:
        case = self._case
        ttm = self._real & case.stalls.having(self._flags, "ttm")
        if not (self._matters(ttm) or case.refaults):
            return None
        self._left &= ~ttm
        evidence, cost = [self._account(ttm)] if ttm.any() else [], int(self._lengths[ttm].sum())
        for way in case.process.migrations:
            if way.trigger == "ttm_eviction" and way.direction == "to_host":
                cost += way.duration_ns
                evidence.append(f"{format_size(way.size_bytes)} was evicted from VRAM.")
        if case.refaults:
            evidence.append(f"The GPU then faulted on {plural(case.refaults, 'evicted page')}.")
        advice = (
            "Use less VRAM (a smaller batch or cache, or fewer processes on the GPU), or reorder "
            "the work so that it finishes with some data before it touches more."
        )
        if case.host.gpus and all(map(chips.is_apu, case.host.gpus)):
            advice = (
                "This GPU shares the host's memory, up to a limit: use less, run fewer processes "
                "on it, or check whether ttm.pages_limit is lower than you meant."
            )
        title = f"lost {format_duration(cost)}, likely because more is resident than VRAM holds"
        return case.finding("vram-oversubscribed", title, " ".join(evidence), advice, cost)

    def numa(self) -> Finding | None:
        setting = self._case.host.settings.get("kernel.numa_balancing")
        scanned = self._by_host & host_memory.balanced_numa(self._rises)
        if setting not in ("1", "3") or 2 * scanned.sum() < self._by_host.sum():
            return None
        starts = self._starts[scanned]
        bursts = np.concatenate(
            [starts[:1], starts[1:][starts[1:] - self._ends[scanned][:-1] > 200 * MS]]
        )
        if len(bursts) < 3 or not self._matters(scanned):
            return None
        period = format_duration(float(np.median(np.diff(bursts))))
        return self._explain(
            scanned,
            "numa-balancing",
            "by automatic NUMA balancing",
            f" They come about every {period}, and kernel.numa_balancing is {setting}.",
            "Turn it off, as ROCm's tuning guides ask: sysctl kernel.numa_balancing=0.",
        )

    def short(self) -> Finding | None:
        short = self._by_host & (self._lengths <= 300 * MS)
        starts, unmaps = self._starts[short], self._case.process.unmaps or 0
        if len(starts) < 100 or (starts[99:] - starts[:-99]).min() > 60 * SECOND:
            return None
        typical = float(np.median(self._lengths[short]))
        if unmaps < 50 or 4 * unmaps < len(starts) or typical > 50 * MS:
            return None
        return self._explain(
            short,
            "many-short-stalls",
            "because each copy pins pageable or file-mapped memory",
            f" Half took {format_duration(typical)} or less, and {plural(unmaps, 'unmap')} came "
            "with them, as when a model loads.",
            "Raise GPU_PINNED_MIN_XFER_SIZE above your largest copy, so that copies go through "
            "a staging buffer, or load the weights without mmap.",
        )

    def host(self) -> Finding | None:
        moved = self._left & self._by_host & self._read & host_memory.moved_pages(self._rises)
        # These triggers point at the host even where nothing recorded what it did.
        blind = self._left & self._by_host & ~self._read & ~self._stuck
        if not self._matters(moved | blind):
            return None
        remark = ""
        if not moved.any():
            remark = " What the host did was not recorded: kfd-tracer record adds that."
        cause = "because the host moved memory that the GPU uses"
        return self._explain(
            moved | blind, "host-memory-stalls", cause, remark, self._host_advice()
        )

    def rest(self) -> Finding | None:
        case, left = self._case, self._left & ~self._stuck
        if case.host.resets:
            left &= ~case.stalls.having(self._flags, "suspend")
        if not self._matters(left):
            return None
        triggers = case.stalls.triggers(int(np.bitwise_or.reduce(self._flags[left])))
        advice = [_TRIGGERS[name] for name in triggers if name in _TRIGGERS]
        if (left & self._by_host).any():
            advice.append(
                "The kernel moved few pages meanwhile, so suspect the job's own munmap, madvise, "
                "mprotect or fork."
            )
        cost = int(self._lengths[left].sum())
        return case.finding(
            "unexplained-stalls",
            f"was stopped for {self._cost(cost)}, in no pattern that we know",
            self._account(left) + self._meanwhile(left),
            " ".join(advice) or "See what came with them: kfd-tracer report --around stall.",
            cost,
        )

    def _matters(self, stalls: Mask) -> bool:
        lengths = self._lengths[stalls]
        total = int(lengths.sum())
        if total < LEAST_NS:
            return False
        return 100 * total >= self._case.process.observed_ns or int(lengths.max()) >= 500 * MS

    def _explain(self, stalls: Mask, id_: str, cause: str, remark: str, advice: str) -> Finding:
        self._left &= ~stalls
        cost = int(self._lengths[stalls].sum())
        title = f"was stopped for {self._cost(cost)}, likely {cause}"
        evidence = self._account(stalls) + remark + self._meanwhile(stalls)
        return self._case.finding(id_, title, evidence, advice, cost)

    def _cost(self, cost_ns: int) -> str:
        observed = self._case.process.observed_ns
        return f"{format_duration(cost_ns)} ({wording.share(cost_ns, observed)} of the time)"

    def _triggers(self, stalls: Mask) -> str:
        return ", ".join(self._case.stalls.triggers(int(np.bitwise_or.reduce(self._flags[stalls]))))

    def _account(self, stalls: Mask) -> str:
        count, retries = int(stalls.sum()), int(self._retries[stalls].sum())
        longest = format_duration(int(self._lengths[stalls].max()))
        length = f" of {longest}" if count == 1 else f", the longest {longest}"
        tries = f", with {plural(retries, 'retry', 'retries')}" if retries else ""
        return f"{plural(count, 'stall')} ({self._triggers(stalls)}){length}{tries}."

    def _meanwhile(self, stalls: Mask) -> str:
        rose = self._case.memory.rises(self._starts[stalls], self._ends[stalls])
        return f" Meanwhile on the host: {wording.rises(rose)}." if rose else ""

    def _host_advice(self) -> str:
        advice = "Free host memory, mlock the buffers, or align them to 2 MiB with MADV_HUGEPAGE."
        name, gpus = "vm.compact_unevictable_allowed", self._case.host.gpus
        if any(map(chips.is_mi300a, gpus)):
            return f"{advice} On this MI300A, AMD asks that {name} be 1."
        if self._case.host.settings.get(name) == "0":
            return f"{advice} {name} is 0 already."
        known = gpus and all(g.device_id or g.architecture not in (None, "gfx942") for g in gpus)
        but = "" if known else " (but not on an MI300A, where AMD asks for 1)"
        return f"{advice} To keep compaction off locked pages, set {name}=0{but}."
