"""Each process's GPU page faults and their latency, its migrations, its copies and its unmaps."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tracer import records
from tracer.analysis import wording
from tracer.analysis.processes import Life
from tracer.analysis.report.results import Finding, Latency, Transfers
from tracer.analysis.totals.fold import Chunk, Fields, Fold, Handlers
from tracer.analysis.totals.spans import (
    CPU_FAULT,
    DIRECTIONS,
    GPU_FAULT,
    GPU_TO_GPU,
    HOST_TO_HOST,
    PREFETCH,
    TO_GPU,
    TO_HOST,
    TTM_EVICTION,
    UNKNOWN_DIRECTION,
    Faults,
    Moves,
    lengths_of,
)
from tracer.analysis.totals.tables import MAX_GROUPS, Groups, Index, Ints, Rows, ints, total
from tracer.records.arrays import missing, raw
from tracer.records.kfd import MIGRATE_TRIGGERS
from tracer.records.schema import enum_name
from tracer.text import SECOND_NS

if TYPE_CHECKING:
    from tracer.analysis.findings.facts import Facts
    from tracer.analysis.totals.state import State

__all__ = [
    "CPU_FAULT",
    "GPU_FAULT",
    "PREFETCH",
    "TO_GPU",
    "TO_HOST",
    "TTM_EVICTION",
    "Faults",
    "Moves",
    "Paging",
    "Pulls",
    "lengths_of",
]

_DIGITS = 3  # to which latencies are rounded, while there is room
_POWERS = 10 ** np.arange(19, dtype=np.int64)
_SUCCEEDED, _FAILED, _UNFINISHED = range(3)


class Pulls(NamedTuple):
    """One process's successful migrations by CPU page faults, and when the first and last began."""

    number: int = 0
    size_bytes: int = 0
    duration_ns: int = 0
    first_ns: int = 0
    last_ns: int = 0


class _Way(NamedTuple):
    """A row of `_Traffic`: one process's transfers with one direction, trigger and outcome."""

    direction: int
    trigger: int
    outcome: int
    number: int
    size_bytes: int
    duration_ns: int
    first_ns: int
    last_ns: int


class Paging(Fold):
    """The fold of faults, migrations, copies and unmaps."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        self._latencies = _Latencies()
        self._migrations = _Traffic()
        self._copies = _Traffic()
        self._unmap_counts = Groups("pairs of a process and a GPU", 2, np.add)
        self._unmaps = self._unmap_counts.index()

    def handlers(self) -> Handlers:
        return {
            records.PageFault: lambda chunk: self._latencies.add(chunk.faults),
            records.Migration: lambda chunk: self._migrations.add(chunk.moves),
            records.Copy: lambda chunk: self._copies.add(_copies(chunk)),
            records.Unmap: self._add_unmaps,
        }

    def prepare(self, facts: "Facts") -> None:
        self._latencies.prepare()
        self._migrations.prepare()
        self._copies.prepare()
        self._unmaps = self._unmap_counts.index()

    def listed(self) -> Iterable[int]:
        return self._copies.index

    def process_fields(self, life: Life, facts: "Facts") -> Fields:
        faults, latency = self._latencies.of(life)
        migrations = self._migrations.transfers(life, triggered=True)
        moved = self.moved(life, facts)
        # Every GPU writes a line for the same unmap.
        unmaps = max((count for _, count in self._unmaps.tuples(life.index)), default=0)
        return {
            "faults": faults if faults or facts.sees(life, records.PageFault) else None,
            "fault_latency": latency,
            "bytes_to_gpu": moved and moved[TO_GPU],
            "bytes_to_host": moved and moved[TO_HOST],
            "migrations": migrations,
            "unmaps": unmaps if unmaps or facts.sees(life, records.Unmap) else None,
            "copies": self._copies.transfers(life, triggered=False),
        }

    def notes(self, facts: "Facts") -> Iterator[Finding]:
        if self._latencies.digits < _DIGITS:
            yield wording.limit_note("Fault percentiles are right to fewer than three digits")

    def moved(self, life: Life, facts: "Facts") -> dict[int, int] | None:
        """Return the bytes that a process migrated in each direction, or None if unmeasured."""
        ways = self._migrations.ways(life)
        if not ways and not facts.sees(life, records.Migration):
            return None
        moved = {TO_GPU: 0, TO_HOST: 0}
        for way in ways:
            moved[way.direction] += way.size_bytes
        return moved

    def pulls(self, life: Life) -> Pulls:
        """Return what a process's CPU page faults brought back from GPUs."""
        for way in self._migrations.ways(life):
            if (way.direction, way.trigger, way.outcome) == (TO_HOST, CPU_FAULT, _SUCCEEDED):
                return Pulls(way.number, way.size_bytes, way.duration_ns, way.first_ns, way.last_ns)
        return Pulls()

    def migration_times(self, life: Life) -> list[int]:
        """Return some times at which a process's migrations began, the first and last included."""
        return [ns for way in self._migrations.ways(life) for ns in (way.first_ns, way.last_ns)]

    def _add_unmaps(self, chunk: Chunk) -> None:
        lives = chunk.owners
        self._unmap_counts.add(lives, ints(chunk.table, "gpu_id"), np.ones_like(lives))


class _Latencies:
    """A histogram for each process, whose bins are the times rounded to `digits` digits."""

    def __init__(self) -> None:
        self.digits = _DIGITS
        # By process and bin: how many, their time in all, and the longest.
        self._bins = Groups(
            "latencies", 2, np.add, np.add, np.maximum, limit=MAX_GROUPS, shrink=self._coarsen
        )
        self._index = self._bins.index()

    def add(self, faults: Faults) -> None:
        lengths = faults.lengths
        self._bins.add(faults.lives, self._round(lengths), np.ones_like(lengths), lengths, lengths)

    def prepare(self) -> None:
        self._index = self._bins.index()

    def of(self, life: Life) -> tuple[int, Latency | None]:
        """Return how many faults a process had, and how long those took that were seen to end."""
        if life.index not in self._index:
            return 0, None
        bins, counts, times, longest = self._index[life.index]
        number = int(counts.sum())
        ended = bins >= 0
        if not ended.any():
            return number, None
        ranks = counts[ended].cumsum()
        # The nearest rank, and the longest time in its bin: so each is a time that some fault took.
        wanted = [(int(ranks[-1]) * percent + 99) // 100 for percent in (50, 90, 99)]
        p50, p90, p99 = longest[ended][np.searchsorted(ranks, wanted)].tolist()
        return number, Latency(
            p50_ns=p50,
            p90_ns=p90,
            p99_ns=p99,
            max_ns=int(longest.max()),
            total_ns=total(times[ended]),
        )

    def _round(self, lengths: Ints) -> Ints:
        if self.digits == 0:
            return np.minimum(lengths, 0)
        places = np.log10(lengths.clip(1)).astype(np.int64) + 1
        steps = _POWERS.take(places - self.digits, mode="clip")
        rounded: Ints = np.rint(lengths / steps).astype(np.int64) * steps
        return rounded

    def _coarsen(self, rows: Rows) -> Rows | None:
        if self.digits == 0:
            return None
        self.digits -= 1
        lives, bins, *totals = rows
        return [lives, self._round(bins), *totals]


class _Traffic:
    """Totals of migrations, or of copies, as rows of a process and a `_Way`."""

    def __init__(self) -> None:
        folds = np.add, np.add, np.add, np.minimum, np.maximum
        self._totals = Groups("kinds of transfer", 4, *folds)
        self.index: Index = self._totals.index()

    def add(self, moves: Moves) -> None:
        outcomes = np.where(moves.failed, _FAILED, _SUCCEEDED)
        outcomes[moves.lengths < 0] = _UNFINISHED
        self._totals.add(
            *(moves.lives, moves.directions, moves.triggers, outcomes),
            *(np.ones_like(moves.lives), moves.sizes, moves.lengths.clip(0)),
            *(moves.starts, moves.starts),
        )

    def prepare(self) -> None:
        self.index = self._totals.index()

    def ways(self, life: Life) -> list[_Way]:
        return [_Way(*row) for row in self.index.tuples(life.index)]

    def transfers(self, life: Life, *, triggered: bool) -> tuple[Transfers, ...]:
        """Return one process's part, the largest first."""
        if life.index not in self.index:
            return ()
        routes: dict[tuple[int, int], list[_Way]] = {}
        for way in self.ways(life):
            routes.setdefault((way.direction, way.trigger), []).append(way)
        found = [_transfers(ways, triggered=triggered) for ways in routes.values()]
        return tuple(sorted(found, key=lambda transfers: -transfers.size_bytes))


def _transfers(ways: list[_Way], *, triggered: bool) -> Transfers:
    """Add up the outcomes of one direction and trigger."""
    counts = {way.outcome: way.number for way in ways}
    rate = None
    for way in ways:
        if way.outcome == _SUCCEEDED and way.duration_ns:
            rate = way.size_bytes * SECOND_NS // way.duration_ns
    return Transfers(
        direction=DIRECTIONS[ways[0].direction],
        trigger=enum_name(MIGRATE_TRIGGERS, ways[0].trigger) if triggered else None,
        count=sum(counts.values()),
        size_bytes=sum(way.size_bytes for way in ways),
        duration_ns=sum(way.duration_ns for way in ways),
        bytes_per_second=rate,
        failed=counts.get(_FAILED, 0),
        unfinished=counts.get(_UNFINISHED, 0),
    )


def _copies(chunk: Chunk) -> Moves:
    """Return a chunk of `Copy` in the shape of migrations, with no trigger or address."""
    table = chunk.table
    from_gpu, to_gpu = raw(table, "src_gpu_id") != 0, raw(table, "dst_gpu_id") != 0
    is_unknown = missing(table, "src_gpu_id") | missing(table, "dst_gpu_id")
    directions = np.select(
        [is_unknown, from_gpu & to_gpu, from_gpu, to_gpu],
        [UNKNOWN_DIRECTION, GPU_TO_GPU, TO_HOST, TO_GPU],
        HOST_TO_HOST,
    )
    zeros = np.zeros_like(chunk.owners)
    return Moves(
        lives=chunk.owners,
        directions=directions,
        triggers=zeros,
        starts=zeros,
        lengths=lengths_of(table),
        addresses=zeros,
        sizes=np.where(missing(table, "size_bytes"), 0, ints(table, "size_bytes")),
        failed=np.zeros(table.length, np.bool_),
    )
