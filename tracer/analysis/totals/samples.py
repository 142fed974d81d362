"""Perf samples: where they fell, and which CPU access pulled each range back from a GPU.

The kernel samples a page fault as it begins, and the driver then starts the migration. So the
culprit is the latest sample before a migration whose address lies inside it. Counting all the
samples in a range would blame the code that first filled it.
"""

import numpy as np

from tracer.analysis.totals.spans import CPU_FAULT, Moves
from tracer.analysis.totals.tables import (
    Groups,
    Index,
    Ints,
    Mask,
    Names,
    Recent,
    Rows,
    ints,
    pick,
    raw,
)
from tracer.records.table import Table
from tracer.text import MILLISECOND_NS, SECOND_NS

WINDOW = 200_000  # samples, and migrations, by which one may arrive before the other
MAX_WAIT_NS = 50 * MILLISECOND_NS  # from a fault's sample to the start of its migration
MAX_OVERTAKEN = 64  # how many samples of other threads may come between the two
_RETRY_NS = SECOND_NS  # each CPU has its own ring, so a sample can come this much out of order


class Culprits:
    """Totals of samples by instruction, and the instructions that pulled ranges back."""

    def __init__(self) -> None:
        self.events = Names("sampled events")
        self._samples = Recent(4, WINDOW)  # process, time, address, ip
        self._pulls = Recent(4, WINDOW)  # process, time, address, end
        self._fresh = 0
        self._counts = Groups("sampled events", 2, np.add)
        # By machine, event, process and ip: count, and a time.
        self._sites = Groups("sites", 4, np.add, np.maximum, limit=WINDOW, shrink=_commonest)
        # By process, ip, and the start and end of a range: count, and a time.
        self._found = Groups("sites", 4, np.add, np.maximum, limit=WINDOW, shrink=_commonest)

    def add_samples(self, table: Table, lives: Ints, machine: int) -> None:
        events, times = self.events.of(table, "event"), ints(table, "time_ns")
        ips, ones = raw(table, "ip").view(np.int64), np.ones_like(lives)
        machines = np.full_like(lives, machine)
        sites = self._sites.add(machines, events, lives, ips, ones, times)
        site_machines, site_events, _, _, site_counts, _ = sites
        self._counts.add(site_machines, site_events, site_counts)
        present = np.unique(site_events).tolist()
        faults = [event for event in present if "fault" in (self.events.texts[event] or "")]
        rows = pick([lives, times, ints(table, "address"), ips], np.isin(events, faults))
        self._queue(self._samples, rows)

    def add_moves(self, moves: Moves) -> None:
        rows = [moves.lives, moves.starts, moves.addresses, moves.addresses + moves.sizes]
        rows = pick(rows, (moves.triggers == CPU_FAULT) & moves.succeeded)
        self._queue(self._pulls, rows)

    def sites(self) -> tuple[Index, Index]:
        """Return each event's count, and its instructions, both by machine."""
        return self._counts.index(), self._sites.index()

    def culprits(self) -> Index:
        """Return by process: an ip, the start and end of what it pulled, a count and a time."""
        self._match(final=True)
        return self._found.index()

    def _queue(self, recent: Recent, rows: Rows) -> None:
        if self._samples.length and self._fresh + len(rows[0]) > WINDOW // 2:
            self._match(final=False)
        recent.add(rows)
        self._fresh += len(rows[0])

    def _match(self, *, final: bool) -> None:
        """Find the sample of each waiting migration, and keep those whose sample may yet come."""
        self._fresh = 0
        if not self._samples.length or not self._pulls.length:
            return
        samples, pulls = Index.sorting(self._samples.rows()), Index.sorting(self._pulls.take())
        for life in pulls:
            times, starts, ends = pulls[life]
            sample_times = samples[life][0]
            # The sample of a migration after the latest sample may still be in its ring.
            is_due = np.zeros(len(times), np.bool_)
            if len(sample_times):
                is_due = times <= sample_times[-1] + (MAX_WAIT_NS if final else 0)
            is_matched = self._match_process(life, samples[life], pulls[life], is_due)
            is_recent = times > times[-1] - _RETRY_NS
            again = np.flatnonzero(~is_matched & (~is_due | is_recent))[-WINDOW // 2 :]
            self._pulls.add(pick([np.full_like(times, life), times, starts, ends], again))

    def _match_process(self, life: int, samples: Rows, pulls: Rows, is_due: Mask) -> Mask:
        """Step back through the samples before each due migration. Return which found theirs."""
        sample_times, addresses, ips = samples
        times, starts, ends = pulls
        is_matched = np.zeros(len(times), np.bool_)
        searching = np.flatnonzero(is_due)
        candidates = np.searchsorted(sample_times, times[searching], "right")
        for _ in range(MAX_OVERTAKEN):
            candidates = candidates - 1
            is_near = sample_times[candidates.clip(0)] >= times[searching] - MAX_WAIT_NS
            searching, candidates = pick([searching, candidates], is_near & (candidates >= 0))
            if not len(searching):
                break
            touched = addresses[candidates]
            is_hit = (starts[searching] <= touched) & (touched < ends[searching])
            pull, sample = pick([searching, candidates], is_hit)
            lives, ones = np.full_like(pull, life), np.ones_like(pull)
            self._found.add(
                lives, ips[sample], starts[pull], ends[pull], ones, sample_times[sample]
            )
            is_matched[pull] = True
            searching, candidates = pick([searching, candidates], ~is_hit)
        return is_matched


def _commonest(rows: Rows) -> Rows:
    counts = rows[-2]
    return pick(rows, np.argpartition(counts, -WINDOW // 2)[-WINDOW // 2 :])
