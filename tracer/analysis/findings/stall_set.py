"""One process's stalls, as the rules that explain them take them in turn."""

import attrs
import numpy as np

from tracer.analysis import wording
from tracer.analysis.findings.facts import ProcessFacts
from tracer.analysis.report.results import Finding
from tracer.analysis.totals.incident_fold import HostIncidents
from tracer.analysis.totals.tables import Mask
from tracer.text import MILLISECOND_NS, format_duration, format_share, plural

# Stalls are worth a finding if they take this long in all, and also 1% of the time or, for one of
# them, half a second.
LEAST_NS = 50 * MILLISECOND_NS
ONE_IN = 100
LONG_NS = 500 * MILLISECOND_NS


class StallSet:
    """The columns of a process's stalls.

    `left` marks those that no rule has explained yet. `stuck` marks one of them that has a
    finding already, and needs another only if that can say what began it.
    """

    def __init__(self, case: ProcessFacts) -> None:
        self.case = case
        self.starts, self.ends, self.retries, self.flags = case.episodes
        self.lengths = self.ends - self.starts
        self.left: Mask = np.ones(len(self.starts), np.bool_)
        self.stuck: Mask = ~self.left

    def having(self, *triggers: str) -> Mask:
        """Return which of the stalls that are left have any of these triggers."""
        return self.left & self.case.stalls.having(self.flags, *triggers)

    def total_ns(self, chosen: Mask) -> int:
        return int(self.lengths[chosen].sum())

    def matters(self, chosen: Mask, *, least_ns: int = LEAST_NS) -> bool:
        """Whether some stalls cost enough to be worth a finding."""
        total_ns = self.total_ns(chosen)
        if total_ns < least_ns:
            return False
        is_share = ONE_IN * total_ns >= self.case.process.observed_ns
        return is_share or int(self.lengths[chosen].max()) >= LONG_NS

    def triggers(self, chosen: Mask) -> tuple[str, ...]:
        return self.case.stalls.triggers(int(np.bitwise_or.reduce(self.flags[chosen])))

    def share(self, cost_ns: int) -> str:
        return format_share(cost_ns, self.case.process.observed_ns)

    def cost(self, chosen: Mask) -> str:
        """Return their time in words, such as "3 s (15% of the time)"."""
        total_ns = self.total_ns(chosen)
        return f"{format_duration(total_ns)} ({self.share(total_ns)} of the time)"

    def account(self, chosen: Mask) -> str:
        """Return a sentence such as "4 stalls (svm), the longest 2 s, with 3 retries."."""
        count, retries = int(chosen.sum()), int(self.retries[chosen].sum())
        longest = format_duration(int(self.lengths[chosen].max()))
        text = f"{plural(count, 'stall')} ({', '.join(self.triggers(chosen))})"
        text += f" of {longest}" if count == 1 else f", the longest {longest}"
        if retries:
            text += f", with {plural(retries, 'retry', 'retries')}"
        return f"{text}."

    def meanwhile(self, chosen: Mask) -> str:
        """Return a sentence on the host's counters that rose during them, or ""."""
        rose = self.case.memory.rises(self.starts[chosen], self.ends[chosen])
        return f"Meanwhile on the host: {wording.rises(rose)}." if rose else ""

    def explain(
        self, chosen: Mask, id_: str, title: str, evidence: list[str], advice: list[str]
    ) -> Finding:
        """Take some stalls from those that are left, and return their finding.

        `evidence` and `advice` are sentences, of which any may be empty.
        """
        self.left = self.left & ~chosen
        finding = self.case.finding(
            id_,
            title,
            " ".join(filter(None, evidence)),
            " ".join(filter(None, advice)),
            self.total_ns(chosen),
        )
        return attrs.evolve(finding, kernel_log=self._slow_restore_lines(chosen))

    def _slow_restore_lines(self, chosen: Mask) -> tuple[str, ...]:
        """Return the kernel's last complaint about slow restores, if some of these were slow."""
        is_slow = (self.retries > 0) | (self.lengths >= LONG_NS)
        if not (chosen & is_slow & self.case.stalls.having(self.flags, "svm", "userptr")).any():
            return ()
        lines = self.case.facts.fold(HostIncidents).lines(self.case.life.machine, "slow-restore")
        return lines[-1:]
