"""Why a process's queues were stopped. docs/causes.md has each rule's threshold.

The rules run in order, and each takes the stalls that it explains from those that are left. A
stall that never ended comes first, then the causes that the kernel proved. The rest can only be
matched to a pattern, and such a finding says "likely". Where the evidence is weak, the last rule
lists the suspects and says how to find out.
"""

import os
from collections import Counter
from collections.abc import Iterator

import attrs
import numpy as np

from tracer.analysis import cause_words, wording
from tracer.analysis.findings import stall_host, stall_proofs, stall_remedies
from tracer.analysis.findings.facts import ProcessFacts
from tracer.analysis.findings.stall_set import StallSet
from tracer.analysis.report.results import Finding
from tracer.analysis.totals import host_memory
from tracer.analysis.totals.incident_context import ANSWER_NS
from tracer.analysis.totals.incident_fold import HostIncidents
from tracer.analysis.totals.stall_clues import StallClues
from tracer.analysis.totals.stalls import IS_EXITED, IS_OPEN
from tracer.analysis.totals.tables import Mask
from tracer.text import MILLISECOND_NS, SECOND_NS, format_duration, format_size, plural

# A stall that has not ended is stuck after this long, or twice as long if it was never retried.
STUCK_NS = SECOND_NS
# NUMA balancing comes in at least this many bursts, which are further apart than this.
NUMA_BURSTS = 3
NUMA_GAP_NS = 200 * MILLISECOND_NS
# Loading a model gives this many stalls in a minute, each short and half of them very short.
LOADING_STALLS = 100
LOADING_WINDOW_NS = 60 * SECOND_NS
SHORT_NS = 300 * MILLISECOND_NS
TYPICAL_SHORT_NS = 50 * MILLISECOND_NS
LOADING_UNMAPS = 10
UNMAP_SLACK_NS = 20 * MILLISECOND_NS
MAX_UNMAPS_NAMED = 64

_OWN_CALLS = "the job's own madvise, munmap, mprotect, free or fork"
_TRIGGERS = {
    "suspend": "'suspend' means that the machine slept or the GPU was reset.",
    "criu_checkpoint": "'criu_checkpoint' means that the process was being checkpointed.",
    "criu_restore": "'criu_restore' means that the process was being restored from a checkpoint.",
}


def diagnose(case: ProcessFacts) -> Iterator[Finding]:
    """Yield the findings about one process's stalls."""
    if (case.process.stalled_ns or 0) < stall_proofs.LEAST_NS and not case.refaults:
        return
    stalls = StallSet(case)
    proofs = stall_proofs.Proofs(stalls)
    yield from _stuck(stalls, proofs)
    proven = list(proofs.findings())
    yield from proven
    could_be_loading = len(stalls.starts) >= LOADING_STALLS
    if not (stalls.matters(stalls.left) or could_be_loading or case.refaults):
        return  # No pattern can match, and weighing them is slow where there are many processes.
    patterns = _Patterns(stalls)
    if not any(finding.id == "vram-oversubscribed" for finding in proven):
        yield from patterns.vram()
    yield from patterns.numa()
    yield from patterns.pinned_copies()
    yield from patterns.host_memory()
    yield from patterns.many_short()
    yield from patterns.unrecorded_host()
    yield from patterns.rest()


def _stuck(stalls: StallSet, proofs: stall_proofs.Proofs) -> Iterator[Finding]:
    """Explain the last stall that was still going on at the end, or that only an exit ended."""
    case = stalls.case
    is_open = (stalls.flags & IS_OPEN) != 0
    is_retried = stalls.retries > 0
    # An ordinary exit is no stall at all, so one that is here had stopped the process for good.
    is_never_retried = ~is_retried & (is_open & case.watched | (stalls.flags & IS_EXITED != 0))
    stuck = is_open & is_retried & (stalls.lengths >= STUCK_NS)
    stuck |= is_never_retried & (stalls.lengths >= 2 * STUCK_NS)
    if not stuck.any():
        return
    row = int(np.flatnonzero(stuck)[-1])
    chosen = np.arange(len(stuck)) == row
    cause = proofs.cause_of(row)
    if cause and cause.cause == "exit":
        return
    if not is_retried[row] and _ran_into_a_hang(stalls, row):
        stalls.left &= ~chosen  # It is an after-effect, and the hang's own finding mentions it.
        return

    length, triggers = format_duration(int(stalls.lengths[row])), stalls.triggers(chosen)
    title = f"was still stopped at the end, after {length}"
    state = "The process was alive." if case.watched else "No exit was seen."
    if not is_open[row]:
        title, state = f"was stopped for the last {length} before it exited", ""
    if is_retried[row]:
        attempts = f"The driver put off the restore {plural(int(stalls.retries[row]), 'time')}"
        verdict, advice = "cannot restart its queues", [stall_remedies.STUCK]
    else:
        attempts = "The driver reported no attempt to restart them"
        verdict, advice = "gave up its queues", [stall_remedies.STUCK]
        if "svm" in triggers and (cause is None or cause.cause in ("munmap", "mremap", "brk")):
            advice = [stall_remedies.NEVER_RESTARTED]
    evidence = [f"{attempts} (trigger: {', '.join(triggers)}).", state]
    if cause is None:
        title += f": the driver likely {verdict}"
        evidence.append(stalls.meanwhile(chosen))
        finding = stalls.explain(chosen, "stuck-restore", title, evidence, advice)
        stalls.left |= chosen  # a pattern may yet say what began it
        stalls.stuck = chosen
        yield finding
        return
    title += f"; it {proofs.sentence(chosen)}"
    if is_retried[row]:
        advice += proofs.remedy(cause)
    finding = stalls.explain(
        chosen, "stuck-restore", title, evidence + proofs.details(chosen), advice
    )
    yield attrs.evolve(finding, proven=True)


def _ran_into_a_hang(stalls: StallSet, row: int) -> bool:
    """Return whether the GPU's scheduler hung, or the GPU was reset, soon after a stall began."""
    case, start_ns = stalls.case, int(stalls.starts[row])
    story = case.facts.fold(HostIncidents).stories[case.life.machine]
    return any(
        incident.id in ("scheduler-hang", "gpu-reset")
        and incident.time_ns is not None
        and incident.time_ns - ANSWER_NS <= start_ns <= (incident.end_ns or incident.time_ns)
        for incident in story.chosen
    )


class _Patterns:
    """The rules for stalls that have no proven cause. Each yields at most one finding."""

    def __init__(self, stalls: StallSet) -> None:
        self._stalls = stalls
        self._case = stalls.case
        self._host = stall_host.weigh(stalls)
        home = self._case.facts.state.homes[self._case.life.index]
        self._how_to_prove = stall_remedies.how_to_prove(home.header)

    def _by_host(self) -> Mask:
        """Return the stalls that are left, and that a change to host memory began."""
        return self._stalls.having("svm", "userptr")

    def _likely(
        self, chosen: Mask, id_: str, cause: str, remark: str, advice: list[str]
    ) -> Finding:
        stalls = self._stalls
        title = f"was stopped for {stalls.cost(chosen)}, likely {cause}"
        evidence = [stalls.account(chosen), remark, stalls.meanwhile(chosen)]
        return stalls.explain(chosen, id_, title, evidence, [*advice, self._how_to_prove])

    def vram(self) -> Iterator[Finding]:
        stalls, case = self._stalls, self._case
        chosen = stalls.having("ttm")
        if not (stalls.matters(chosen) or case.refaults):
            return
        cost_ns = stalls.total_ns(chosen)
        evidence = [stalls.account(chosen)] if chosen.any() else []
        for way in case.process.migrations:
            if way.trigger == "ttm_eviction" and way.direction == "to_host":
                cost_ns += way.duration_ns
                evidence.append(f"{format_size(way.size_bytes)} was evicted from VRAM.")
        advice = [stall_remedies.vram(case.host)]
        if case.refaults:
            evidence.append(f"The GPU then faulted on {plural(case.refaults, 'evicted page')}.")
        if cost_ns > stalls.total_ns(chosen) or case.refaults:
            cause = "likely because the GPU ran out of memory"
        else:
            cause = "either because the GPU ran out of memory or because it started a child process"
            advice.append("A child that closes the GPU's descriptor causes the same stall.")
            advice.append(self._how_to_prove)
        title = f"lost {format_duration(cost_ns)}, {cause}"
        finding = stalls.explain(chosen, "vram-oversubscribed", title, evidence, advice)
        yield attrs.evolve(finding, cost_ns=cost_ns)

    def numa(self) -> Iterator[Finding]:
        stalls, by_host = self._stalls, self._by_host()
        setting = self._case.host.settings.get("kernel.numa_balancing")
        chosen = by_host & self._host.likely["numa_balancing"]
        if setting not in ("1", "3") or 2 * chosen.sum() < by_host.sum():
            return
        starts, ends = stalls.starts[chosen], stalls.ends[chosen]
        bursts = np.concatenate([starts[:1], starts[1:][starts[1:] - ends[:-1] > NUMA_GAP_NS]])
        if len(bursts) < NUMA_BURSTS or not stalls.matters(chosen):
            return
        period = format_duration(float(np.median(np.diff(bursts))))
        remark = f"They come about every {period}, and kernel.numa_balancing is {setting}."
        cause = "by automatic NUMA balancing"
        yield self._likely(chosen, "numa-balancing", cause, remark, [stall_remedies.NUMA])

    def pinned_copies(self) -> Iterator[Finding]:
        """Many short stalls that come with unmaps, as when a model is copied to the GPU."""
        chosen = self._short_burst()
        if chosen is None:
            return
        count, file = self._unmaps_during(chosen)
        if count < LOADING_UNMAPS:
            return
        cause = "because each copy pins pageable or file-mapped memory"
        remark = f"{self._typical(chosen)}, and {plural(count, 'unmap')} came with them"
        if file:
            name = wording.shorten(os.path.basename(file), 80)
            cause = f"because each copy from the mapped file {name} pins its pages"
            remark += f", in {wording.shorten(file, 200)}"
        remark += ", as when a model loads."
        yield self._likely(
            chosen, "many-short-stalls", cause, remark, [stall_remedies.PINNED_COPIES]
        )

    def host_memory(self) -> Iterator[Finding]:
        stalls, case = self._stalls, self._case
        remedies = {
            "reclaim": [stall_remedies.RECLAIM, stall_remedies.FREE_MEMORY],
            "compaction": [stall_remedies.compaction(case.host)],
            "khugepaged": [stall_remedies.KHUGEPAGED],
        }
        if case.memory.totals["compact_daemon_migrate_scanned"]:
            remedies["compaction"].append(stall_remedies.PROACTIVE)
        blamed = {name: self._by_host() & self._host.likely[name] for name in remedies}
        chosen = np.logical_or.reduce(list(blamed.values()))
        if not stalls.matters(chosen):
            return
        names = [name for name, mask in blamed.items() if mask.any()]
        names.sort(key=lambda name: -stalls.total_ns(blamed[name]))
        labels = wording.listing(map(cause_words.label, names))
        cause = f"because the host moved memory that the GPU uses, by {labels}"
        advice = [sentence for name in names for sentence in remedies[name]]
        yield self._likely(chosen, "host-memory-stalls", cause, "", advice)

    def many_short(self) -> Iterator[Finding]:
        """Many short stalls and nothing else: copies that pin memory, or the job's own calls."""
        stalls = self._stalls
        chosen = self._short_burst()
        if chosen is None:
            return
        title = f"was stopped for {stalls.cost(chosen)}, in many short stalls of unknown cause"
        evidence = [stalls.account(chosen), f"{self._typical(chosen)}.", stalls.meanwhile(chosen)]
        advice = [
            f"The suspects are {_OWN_CALLS}, and copies that pin pageable or file-mapped memory.",
            self._how_to_prove,
            "If they came while a model loaded:",
            stall_remedies.PINNED_COPIES,
        ]
        yield stalls.explain(chosen, "many-short-stalls", title, evidence, advice)

    def unrecorded_host(self) -> Iterator[Finding]:
        """The trigger says that host memory changed, and nothing says who changed it."""
        stalls = self._stalls
        chosen = self._by_host() & ~self._host.is_read & ~stalls.stuck
        if not stalls.matters(chosen):
            return
        title = (
            f"was stopped for {stalls.cost(chosen)}, because host memory that the GPU uses changed"
        )
        evidence = [stalls.account(chosen), "What the host did was not recorded."]
        advice = [
            f"The suspects are compaction, reclaim, NUMA balancing, and {_OWN_CALLS}.",
            self._how_to_prove,
        ]
        yield stalls.explain(chosen, "host-memory-stalls", title, evidence, advice)

    def rest(self) -> Iterator[Finding]:
        stalls = self._stalls
        chosen = stalls.left & ~stalls.stuck
        if self._case.host.resets:
            chosen &= ~stalls.having("suspend")
        if not stalls.matters(chosen):
            return
        advice = [_TRIGGERS[name] for name in stalls.triggers(chosen) if name in _TRIGGERS]
        evidence = [stalls.account(chosen), stalls.meanwhile(chosen)]
        by_host = chosen & self._by_host()
        if by_host.any():
            suspects = self._active_mechanisms(by_host)
            if suspects:
                evidence.append("That is too little, or too usual on this host, to prove anything.")
            advice.append(f"Suspect {', or '.join([_OWN_CALLS, *suspects])}.")
            advice.append(self._how_to_prove)
        title = f"was stopped for {stalls.cost(chosen)}, and the cause is unknown"
        advice = advice or ["See what came with them: kfd-tracer report --around stall."]
        yield stalls.explain(chosen, "unexplained-stalls", title, evidence, advice)

    def _active_mechanisms(self, chosen: Mask) -> list[str]:
        """Name what the host did at all during some stalls."""
        stalls = self._stalls
        _, rises = self._case.memory.during(stalls.starts[chosen], stalls.ends[chosen])
        moved = stall_host.pages_moved(rises)
        names = [name for name in stall_host.MECHANISMS if moved[name].any()]
        rose = dict(zip(host_memory.NAMES, rises.sum(axis=0).tolist(), strict=True))
        if rose["compact_stall"] and "compaction" not in names:
            names.append("compaction")
        if rose["pgmigrate_success"] and "compaction" not in names:
            names.append("move_pages")
        return [f"{cause_words.label(name)} on the host" for name in names]

    def _short_burst(self) -> Mask | None:
        """Return the short stalls that are left, if enough of them came close together."""
        stalls = self._stalls
        chosen = self._by_host() & (stalls.lengths <= SHORT_NS)
        starts = stalls.starts[chosen]
        if len(starts) < LOADING_STALLS:
            return None
        spans = starts[LOADING_STALLS - 1 :] - starts[: len(starts) - LOADING_STALLS + 1]
        if spans.min() > LOADING_WINDOW_NS or np.median(stalls.lengths[chosen]) > TYPICAL_SHORT_NS:
            return None
        return chosen

    def _typical(self, chosen: Mask) -> str:
        median = format_duration(float(np.median(self._stalls.lengths[chosen])))
        return f"Half took {median} or less"

    def _unmaps_during(self, chosen: Mask) -> tuple[int, str | None]:
        """Return how many unmaps came with some stalls, and the file that most were in."""
        stalls, life, facts = self._stalls, self._case.life, self._case.facts
        times, addresses = facts.fold(StallClues).unmaps(life)
        starts, ends = stalls.starts[chosen], stalls.ends[chosen]
        latest = np.searchsorted(starts, times + UNMAP_SLACK_NS, "right") - 1
        rows = np.flatnonzero((latest >= 0) & (times <= ends[latest] + UNMAP_SLACK_NS))
        # Every GPU writes a line for the same unmap, so count each address once for a stall.
        count = len(set(zip(latest[rows].tolist(), addresses[rows].tolist(), strict=True)))
        sample = rows[:: len(rows) // MAX_UNMAPS_NAMED + 1]
        files: Counter[str] = Counter()
        for row in sample.tolist():
            mapping = facts.state.mappings.holder(life.index, int(addresses[row]), int(times[row]))
            if mapping and mapping.path and mapping.path.startswith("/"):
                files[mapping.path] += 1
        if 2 * files.total() < len(sample) or not files:
            return count, None
        return count, files.most_common(1)[0][0]
