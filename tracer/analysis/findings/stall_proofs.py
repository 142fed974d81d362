"""Findings for the stalls whose cause the kernel's probes saw: one for each cause."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import attrs
import numpy as np

from tracer.analysis import cause_words, wording
from tracer.analysis.findings import stall_remedies
from tracer.analysis.findings.stall_set import StallSet
from tracer.analysis.report.results import Finding, Site
from tracer.analysis.totals.causes import NO_CAUSE, Charge, StallCauses, by_culprit
from tracer.analysis.totals.tables import Mask
from tracer.perf.probes.mechanisms import functions_in
from tracer.records.causes import StallCause
from tracer.text import MILLISECOND_NS, format_duration, plural

# A proven cause cannot be a coincidence, so less time makes a finding than for a pattern.
LEAST_NS = 10 * MILLISECOND_NS
# Where the stalls matter only together, a cause with this part of their time gets a finding.
LEAST_PART = 0.2
MAX_NAMED = 3  # culprits, mappings or prolonging tasks
MAX_FRAMES_SHOWN = 12

_IDS = {
    "numa_balancing": "numa-balancing",
    "vram": "vram-oversubscribed",
    "descriptor_close": "descriptor-close",
    "suspend": "suspended",
    "unknown": "unexplained-stalls",
}
# What a process did, for the causes that it can bring on itself.
_OWN_DEEDS = {
    "fork": "calling fork",
    "copy_on_write": "writing to copy-on-write memory",
    "madvise": "calling madvise",
    "mprotect": "calling mprotect",
    "munmap": "calling munmap",
    "mremap": "calling mremap",
    "brk": "freeing memory (brk)",
    "move_pages": "moving its pages",
}
_DEEDS = {
    "khugepaged": "merged its pages into huge ones",
    "ksm": "merged its pages with identical ones",
    "writeback": "wrote its mapped file to disk",
    "move_pages": "moved its pages",
}
_ROCM_LIBRARIES = ("libamdhip64", "libhsa-runtime64", "libhsakmt")
_DRIVER_FRAMES = ("kfd_", "kgd2kfd_", "amdgpu_", "svm_range_", "__mmu_notifier", "mn_itree")


class Proofs:
    """The proven causes of one process's stalls."""

    def __init__(self, stalls: StallSet) -> None:
        self._stalls = stalls
        self._case = stalls.case
        self._fold = self._case.facts.fold(StallCauses)
        self._numbers = self._fold.numbers_of(self._case.life, self._case.episodes)

    def cause_of(self, row: int) -> StallCause | None:
        """Return the cause of one stall, if it has one that we recognise."""
        number = int(self._numbers[row])
        if number == NO_CAUSE or self._fold.causes[number].cause == "unknown":
            return None
        return self._fold.causes[number]

    def findings(self) -> Iterator[Finding]:
        """Take every stall that has a cause, and yield a finding for each cause that matters."""
        stalls = self._stalls
        groups: dict[tuple[str, bool], list[int]] = {}
        for number in np.unique(self._numbers[self._numbers != NO_CAUSE]).tolist():
            cause = self._fold.causes[number]
            groups.setdefault(self._group_of(cause), []).append(number)
        everything = stalls.left.copy()
        for (name, _), numbers in groups.items():
            chosen = stalls.left & np.isin(self._numbers, numbers)
            if name == "unknown":
                # For these the probe saw only a worker, or the trigger says more than the stack.
                chosen &= ~stalls.having("ttm", "suspend", "criu_checkpoint", "criu_restore")
            is_after_effect = name == "exit" or (name == "suspend" and self._case.host.resets)
            is_large_part = stalls.total_ns(chosen) >= LEAST_PART * stalls.total_ns(everything)
            matters = stalls.matters(chosen, least_ns=LEAST_NS) or (
                is_large_part and stalls.matters(everything)
            )
            if matters and not is_after_effect:
                yield self._finding(chosen)
            stalls.left = stalls.left & ~chosen

    def sentence(self, chosen: Mask) -> str:
        """Return what stopped some stalls of one cause, to follow the process's name."""
        charges = self._charges(chosen)
        return self._title(charges, int(chosen.sum()), self._stalls.total_ns(chosen))

    def details(self, chosen: Mask) -> list[str]:
        """Return sentences on the culprits and the memory of some stalls of one cause."""
        charges = self._charges(chosen)
        return [self._proof(charges), self._mappings(charges), self._prolonging(chosen)]

    def remedy(self, cause: StallCause) -> list[str]:
        """Return the advice for a cause, as sentences."""
        host, functions = self._case.host, functions_in(cause.kernel_stack)
        if cause.cause == "compaction":
            advice = [stall_remedies.compaction(host)]
            if (cause.culprit_name or "").startswith("kcompactd"):
                advice.append(stall_remedies.PROACTIVE)
            elif _is_requested(functions):
                advice.append(stall_remedies.ON_REQUEST)
            return advice
        if cause.cause == "reclaim":
            return [stall_remedies.RECLAIM, _why_reclaim(functions).remedy]
        if cause.cause == "vram":
            return [stall_remedies.vram(host)]
        if cause.cause not in stall_remedies.OF_CAUSE:
            return ["The stack says what the culprit was doing. Keep that off the GPU's memory."]
        advice = [stall_remedies.OF_CAUSE[cause.cause]]
        files = map(os.path.basename, cause.user_files)
        if cause.cause in _OWN_DEEDS and any(name.startswith(_ROCM_LIBRARIES) for name in files):
            advice.append("ROCm made the call for the job. If that is while a model loads:")
            advice.append(stall_remedies.PINNED_COPIES)
        return advice

    def _group_of(self, cause: StallCause) -> tuple[str, bool]:
        return cause.cause, self._is_own(cause)

    def _is_own(self, cause: StallCause) -> bool:
        return cause.cause in _OWN_DEEDS and cause.culprit_pid == self._case.life.pid

    def _charges(self, chosen: Mask) -> list[Charge]:
        return self._fold.charges(self._numbers[chosen], self._stalls.lengths[chosen])

    def _finding(self, chosen: Mask) -> Finding:
        stalls = self._stalls
        charges = self._charges(chosen)
        group = self._group_of(charges[0].cause)
        dropped = self._fold.dropped_charges(self._case.life)
        charges += (charge for charge in dropped if self._group_of(charge.cause) == group)
        count = sum(charge.stalls for charge in charges)
        cost_ns = sum(charge.stalled_ns for charge in charges)
        cause = by_culprit(charges)[0][0].cause
        id_ = _IDS.get(cause.cause, "host-memory-stalls")
        if cause.cause in _OWN_DEEDS and cause.culprit_pid in (None, self._case.life.pid):
            id_ = "own-call-stalls"
        account = stalls.account(chosen)
        if count > chosen.sum():
            account = f"Among them: {account}"
        evidence = [
            self._proof(charges),
            account,
            f"That is {stalls.share(cost_ns)} of the time.",
            self._mappings(charges),
            self._prolonging(chosen),
        ]
        title = self._title(charges, count, cost_ns)
        finding = stalls.explain(chosen, id_, title, evidence, self.remedy(cause))
        return attrs.evolve(finding, cost_ns=cost_ns, proven=cause.cause != "unknown")

    def _title(self, charges: list[Charge], count: int, cost_ns: int) -> str:
        culprits = by_culprit(charges)
        cause, cost = culprits[0][0].cause, format_duration(cost_ns)
        if self._is_own(cause):
            times = "once" if count == 1 else f"{count:,} times"
            sites = self._fold.sites(self._case.life.machine, charges)
            place = _place(sites[0]) if sites else ""
            if len(sites) > 1:
                place += " and elsewhere"
            return f"stopped itself {times}, for {cost}, by {_own_deed(cause)}{place}"
        who = self._culprit(cause)
        if len(culprits) > 1:
            who += f" and {plural(len(culprits) - 1, 'other')}"
        return f"was stopped for {cost} {self._reason(cause, who)}"

    def _culprit(self, cause: StallCause) -> str:
        if cause.culprit_pid == self._case.life.pid:
            return "it"
        name = cause.culprit_name and wording.shorten(cause.culprit_name, 40)
        is_kernel_thread = (
            name
            and not (cause.user_stack or cause.culprit_cgroup)
            and any(frame == "kthread" for frame in cause.kernel_stack)
        )
        return cause_words.culprit(name, None if is_kernel_thread else cause.culprit_pid)

    def _reason(self, cause: StallCause, who: str) -> str:
        functions = functions_in(cause.kernel_stack)
        deed = _DEEDS.get(cause.cause, "made the call")
        if cause.cause == "numa_balancing":
            return "by automatic NUMA balancing: the kernel scanned or moved its pages"
        if cause.cause == "suspend":
            return "while the machine or its GPU was suspended"
        if cause.cause == "vram":
            return f"because the GPU ran out of memory: {who} needed room"
        if cause.cause == "descriptor_close":
            return f"because {who} closed an inherited GPU descriptor"
        if cause.cause == "unknown":
            return f"by something that {who} did, which we do not recognise"
        if cause.cause == "compaction":
            deed = "moved its pages"
            if "try_to_compact_pages" in functions:
                deed = "needed contiguous memory, as for a huge page"
            elif _is_requested(functions):
                deed = "asked for it"
        elif cause.cause == "reclaim":
            deed = _why_reclaim(functions).deed.format(whose="its" if who == "it" else "their")
        return f"by {cause_words.label(cause.cause)}: {who} {deed}"

    def _proof(self, charges: list[Charge]) -> str:
        culprits = by_culprit(charges)
        cause = culprits[0][0].cause
        if cause.cause == "unknown":
            return f"The kernel's probes caught {self._caught(culprits)}. {_stack(cause)}"
        if cause.cause == "numa_balancing":
            return (
                "Proven by the kernel's probes. The kernel does this work in the job's own "
                "threads, but the job's code is not at fault."
            )
        return f"Proven by the kernel's probes, which caught {self._caught(culprits)}."

    def _caught(self, culprits: list[list[Charge]]) -> str:
        """Name the worst culprits, each with its container, its job and its code."""
        phrases = []
        for group in culprits[:MAX_NAMED]:
            cause = group[0].cause
            phrase = "the process itself"
            if cause.culprit_pid != self._case.life.pid:
                phrase = cause_words.culprit(cause.culprit_name, cause.culprit_pid)
                if cause.culprit_container:
                    phrase += f" in container {wording.shorten(cause.culprit_container, 40)}"
                if cause.culprit_job:
                    phrase += f" of job {wording.shorten(cause.culprit_job, 40)}"
            sites = self._fold.sites(self._case.life.machine, group)
            if sites:
                phrase += f" in {wording.listing(map(wording.site, sites))}"
            phrases.append(phrase)
        if len(culprits) > MAX_NAMED:
            phrases.append(plural(len(culprits) - MAX_NAMED, "other"))
        return wording.listing(phrases)

    def _mappings(self, charges: list[Charge]) -> str:
        counts: Counter[str] = Counter()
        for charge in charges:
            if charge.cause.mapping:
                counts[charge.cause.mapping] += charge.stalls
        names = [
            "anonymous memory" if name == "[anonymous]" else wording.shorten(name, 200)
            for name, _ in counts.most_common(MAX_NAMED)
        ]
        return f"What was hit: {wording.listing(names)}." if names else ""

    def _prolonging(self, chosen: Mask) -> str:
        """Say what changed the memory again in those stalls whose restore had to be retried."""
        stalls = self._stalls
        retried = chosen & (stalls.retries > 0)
        starts, ends = stalls.starts[retried], stalls.ends[retried]
        counts: Counter[str] = Counter()
        for change in self._fold.invalidations(self._case.life) if retried.any() else ():
            first_ns = change.time_ns or 0
            row = int(np.searchsorted(ends, min(first_ns, int(ends[-1]) + 1)))
            if row == len(ends) or first_ns + change.duration_ns < int(starts[row]):
                continue
            phrase = "the driver's own work to bring the pages back"
            if not change.by_restore:
                who = cause_words.culprit(change.culprit_name, change.culprit_pid)
                phrase = f"{cause_words.label(change.cause)} by {who}"
            counts[phrase] += change.count
        phrases = [
            f"{phrase} ({plural(count, 'time')})" for phrase, count in counts.most_common(MAX_NAMED)
        ]
        return f"What kept it stopped: {wording.listing(phrases)}." if phrases else ""


class _Reclaim(NamedTuple):
    functions: tuple[str, ...]
    deed: str
    remedy: str


# The first that matches wins, because all but the last go through try_to_free_mem_cgroup_pages.
_RECLAIMS = (
    _Reclaim(
        ("memory_reclaim", "user_proactive_reclaim"),
        "asked for it, by writing to memory.reclaim",
        stall_remedies.STOP_RECLAIMING,
    ),
    _Reclaim(
        ("memory_max_write", "memory_high_write"),
        "lowered the memory limit of a cgroup",
        stall_remedies.KEEP_LIMIT,
    ),
    _Reclaim(
        ("reclaim_high", "mem_cgroup_handle_over_high", "__mem_cgroup_handle_over_high"),
        "went over the memory.high of {whose} cgroup",
        stall_remedies.RAISE_HIGH,
    ),
    _Reclaim(
        ("try_to_free_mem_cgroup_pages",),
        "reached the memory limit of {whose} cgroup",
        stall_remedies.RAISE_LIMIT,
    ),
    _Reclaim(
        ("try_to_free_pages",),
        "needed memory when the host had none free",
        stall_remedies.FREE_MEMORY,
    ),
)


def _why_reclaim(functions: frozenset[str]) -> _Reclaim:
    matching = (kind for kind in _RECLAIMS if not functions.isdisjoint(kind.functions))
    return next(matching, _Reclaim((), "took its pages", stall_remedies.FREE_MEMORY))


def _own_deed(cause: StallCause) -> str:
    if cause.cause == "munmap" and "do_mmap" in functions_in(cause.kernel_stack):
        return "mapping over its memory with mmap"
    return _OWN_DEEDS[cause.cause]


def _is_requested(functions: frozenset[str]) -> bool:
    return not functions.isdisjoint({"sysctl_compaction_handler", "compact_store"})


def _place(site: Site) -> str:
    if site.file and site.line:
        return f" at {wording.shorten(os.path.basename(site.file), 80)}:{site.line}"
    if site.function:
        return f" in {wording.site(site)}"
    return f" in {wording.shorten(os.path.basename(site.object), 80)}" if site.object else ""


def _stack(cause: StallCause) -> str:
    """Show a stack from where the driver's own frames, which are always the same, end."""
    frames = list(cause.kernel_stack)
    if not frames:
        return "Its kernel stack has no names: see kfd-tracer doctor."
    while len(frames) > 1 and frames[0].startswith(_DRIVER_FRAMES):
        del frames[0]
    shown = (wording.shorten(frame, 60) for frame in frames[:MAX_FRAMES_SHOWN])
    return f"Its kernel stack, innermost first: {', '.join(shown)}."
