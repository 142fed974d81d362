"""Perf samples: where they fell, and which CPU access pulled each range back from a GPU.

The kernel samples a page fault as it begins, and the driver then starts the migration. So the
culprit is the latest sample before a migration whose address lies inside it. Counting all the
samples in a range would blame the code that first filled it.
"""

import numpy as np

from tracer.analysis.totals.paging import CPU_FAULT, Moves
from tracer.analysis.totals.tables import Groups, Index, Ints, Names, Recent, Rows, ints, pick, raw
from tracer.records.table import Table

WINDOW = 200_000  # samples, and migrations, by which one may arrive before the other
MAX_WAIT_NS = 50_000_000
MAX_OVERTAKEN = 64  # by other threads' samples


class Culprits:
    def __init__(self) -> None:
        self.events = Names("sampled events")
        self._samples = Recent(4, WINDOW)  # process, time, address, ip
        self._pulls = Recent(4, WINDOW)  # process, time, address, end
        self._fresh = 0
        self._counts = Groups("sampled events", 2, np.add)
        # By machine, event, process and ip; and by process, ip and range: count, and a time.
        self._sites = Groups("sites", 4, np.add, np.maximum, limit=WINDOW, shrink=_commonest)
        self._found = Groups("sites", 4, np.add, np.maximum, limit=WINDOW, shrink=_commonest)

    def add_samples(self, table: Table, lives: Ints, machine: int) -> None:
        events, times = self.events.of(table, "event"), ints(table, "time_ns")
        ips, ones = raw(table, "ip").view(np.int64), np.ones_like(lives)
        machines = np.full_like(lives, machine)
        sites = self._sites.add(machines, events, lives, ips, ones, times)
        self._counts.add(sites[0], sites[1], sites[4])
        present = np.unique(sites[1]).tolist()
        faults = [event for event in present if "fault" in (self.events.texts[event] or "")]
        rows = pick([lives, times, ints(table, "address"), ips], np.isin(events, faults))
        self._queue(self._samples, rows)

    def add_moves(self, moves: Moves) -> None:
        rows = [moves.lives, moves.starts, moves.addresses, moves.sizes]
        rows = pick(rows, (moves.triggers == CPU_FAULT) & moves.succeeded)
        rows[3] += rows[2]
        self._queue(self._pulls, rows)

    def sites(self) -> tuple[Index, Index]:
        """By machine: each event's count, and its sites."""
        return self._counts.index(), self._sites.index()

    def culprits(self) -> Index:
        """By process: ip, the start and end of what it pulled back, how often, and a time."""
        self._match(final=True)
        return self._found.index()

    def _queue(self, recent: Recent, rows: Rows) -> None:
        if self._samples.length and self._fresh + len(rows[0]) > WINDOW // 2:
            self._match(final=False)
        recent.add(rows)
        self._fresh += len(rows[0])

    def _match(self, *, final: bool) -> None:
        self._fresh = 0
        if not self._samples.length or not self._pulls.length:
            return
        samples, pulls = Index.sorting(self._samples.rows()), Index.sorting(self._pulls.take())
        for life in pulls:
            times, starts, ends = pulls[life]
            sampled, addresses, ips = samples[life]
            lives = np.full_like(times, life)
            # The sample of a later one may still be in its ring.
            due = (
                times <= sampled[-1] + (MAX_WAIT_NS if final else 0) if len(sampled) else times < 0
            )
            unmatched, rows = np.ones(len(times), np.bool_), np.flatnonzero(due)
            places = np.searchsorted(sampled, times[rows], "right")
            for _ in range(MAX_OVERTAKEN):
                places = places - 1
                near = (places >= 0) & (sampled[places.clip(0)] >= times[rows] - MAX_WAIT_NS)
                rows, places = rows[near], places[near]
                if not len(rows):
                    break
                hit = (addresses[places] >= starts[rows]) & (addresses[places] < ends[rows])
                mine, theirs = rows[hit], places[hit]
                ones = np.ones_like(mine)
                self._found.add(
                    lives[mine], ips[theirs], starts[mine], ends[mine], ones, sampled[theirs]
                )
                unmatched[mine] = False
                rows, places = rows[~hit], places[~hit]
            # Each CPU has its own ring, so a recent one gets another chance.
            again = unmatched & (~due | (times > times[-1] - 10**9))
            self._pulls.add(
                pick([lives, times, starts, ends], np.flatnonzero(again)[-WINDOW // 2 :])
            )


def _commonest(rows: Rows) -> Rows:
    return pick(rows, np.argpartition(rows[4], -WINDOW // 2)[-WINDOW // 2 :])
