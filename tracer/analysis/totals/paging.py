"""Each process's faults and their latency, and its transfers by direction and trigger."""

from typing import NamedTuple

import numpy as np

from tracer.analysis.report.results import Latency, Transfers
from tracer.analysis.totals.tables import COMPLETE, Groups, Index, Ints, Mask, Rows, ints, raw
from tracer.records.kfd import MIGRATE_TRIGGERS
from tracer.records.schema import enum_name
from tracer.records.table import Table

DIRECTIONS = ("to_host", "to_gpu", "gpu_to_gpu", "host_to_host", "unknown")
TO_HOST, TO_GPU = 0, 1
PREFETCH, GPU_FAULT, CPU_FAULT, TTM_EVICTION = range(4)
_POWERS = 10 ** np.arange(19, dtype=np.int64)


class Faults(NamedTuple):
    lives: Ints
    gpus: Ints
    starts: Ints
    lengths: Ints  # -1 unless it was seen to end
    addresses: Ints

    @classmethod
    def of(cls, table: Table, lives: Ints) -> "Faults":
        gpus, starts, addresses = (ints(table, name) for name in ("gpu_id", "time_ns", "address"))
        return cls(lives, gpus, starts, lengths_of(table), addresses)


class Moves(NamedTuple):
    lives: Ints
    directions: Ints
    triggers: Ints
    starts: Ints
    lengths: Ints  # -1 unless it was seen to end
    addresses: Ints
    sizes: Ints
    failed: Mask

    @classmethod
    def of(cls, table: Table, lives: Ints) -> "Moves":
        errors = raw(table, "error")
        return cls(
            lives,
            (raw(table, "dst_gpu_id") != 0).astype(np.int64),
            raw(table, "trigger").astype(np.int64),
            ints(table, "time_ns"),
            lengths_of(table),
            ints(table, "address"),
            ints(table, "size_bytes"),
            (errors != 0) & (errors != np.iinfo(np.int32).min),
        )

    @property
    def succeeded(self) -> Mask:
        return (self.lengths >= 0) & ~self.failed


def lengths_of(table: Table) -> Ints:
    return np.where(raw(table, "outcome") == COMPLETE, ints(table, "duration_ns", -1), -1)


class Latencies:
    """A histogram for each process, whose bins are the times rounded to `digits` digits."""

    def __init__(self) -> None:
        self.digits = 3
        self._bins = Groups("latencies", 2, np.add, np.add, np.maximum, shrink=self._coarsen)

    def add(self, faults: Faults) -> None:
        lengths = faults.lengths
        self._bins.add(faults.lives, self._round(lengths), np.ones_like(lengths), lengths, lengths)

    def results(self) -> dict[int, tuple[int, Latency | None]]:
        """How many faults each process had, and how long they took."""
        index = self._bins.index()
        return {life: _latency(*index[life]) for life in index}

    def _round(self, lengths: Ints) -> Ints:
        places = np.log10(lengths.clip(1)).astype(np.int64) + 1
        steps = _POWERS.take(places - self.digits, mode="clip")
        rounded: Ints = np.rint(lengths / steps).astype(np.int64) * steps
        return rounded if self.digits else np.minimum(lengths, 0)

    def _coarsen(self, rows: Rows) -> Rows:
        self.digits = max(self.digits - 1, 0)
        return [rows[0], self._round(rows[1]), *rows[2:]]


def _latency(bins: Ints, counts: Ints, totals: Ints, longest: Ints) -> tuple[int, Latency | None]:
    ended = slice(1 if bins[0] < 0 else 0, None)
    ranks = counts[ended].cumsum()
    if not len(ranks):
        return int(counts[0]), None
    # The nearest rank, and the longest time in its bin: so each is a time that some fault took.
    found = np.searchsorted(ranks, [-(-int(ranks[-1]) * share // 100) for share in (50, 90, 99)])
    p50, p90, p99 = longest[ended][found].tolist()
    total_ns = int(totals[ended].sum())
    latency = Latency(
        p50_ns=p50, p90_ns=p90, p99_ns=p99, max_ns=int(longest.max()), total_ns=total_ns
    )
    return int(counts.sum()), latency


class Traffic:
    """Totals of migrations, or of copies, which have no trigger."""

    def __init__(self) -> None:
        # By process, direction, trigger and outcome: count, bytes, time, first and last start.
        folds = np.add, np.add, np.add, np.minimum, np.maximum
        self._totals = Groups("kinds of transfer", 4, *folds)

    def add(self, moves: Moves) -> None:
        states = np.where(moves.lengths < 0, 2, moves.failed)
        keys = moves.lives, moves.directions, moves.triggers, states
        ones, lengths = np.ones_like(moves.lives), moves.lengths.clip(0)
        self._totals.add(*keys, ones, moves.sizes, lengths, moves.starts, moves.starts)

    def add_copies(self, table: Table, lives: Ints) -> None:
        sources, targets = raw(table, "src_gpu_id"), raw(table, "dst_gpu_id")
        directions = np.array([3, TO_GPU, TO_HOST, 2])[(sources != 0) * 2 + (targets != 0)]
        directions[np.maximum(sources, targets) == np.iinfo(np.uint32).max] = 4
        zeros, sizes = np.zeros_like(lives), ints(table, "size_bytes")
        self.add(
            Moves(lives, directions, zeros, zeros, lengths_of(table), zeros, sizes, zeros != 0)
        )

    def index(self) -> Index:
        return self._totals.index()


def transfers(index: Index, life: int, *, triggered: bool) -> tuple[Transfers, ...]:
    """One process's part of a `Traffic`, the largest first."""
    ways: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
    for direction, trigger, state, count, size, length, *_ in index.tuples(life):
        ways.setdefault((direction, trigger), [(0, 0, 0)] * 3)[state] = count, size, length
    found = [
        Transfers(
            direction=DIRECTIONS[direction],
            trigger=enum_name(MIGRATE_TRIGGERS, trigger) if triggered else None,
            count=good[0] + failed[0] + unfinished[0],
            size_bytes=good[1] + failed[1] + unfinished[1],
            duration_ns=good[2] + failed[2],
            bytes_per_second=good[1] * 10**9 // good[2] if good[2] else None,
            failed=failed[0],
            unfinished=unfinished[0],
        )
        for (direction, trigger), (good, failed, unfinished) in ways.items()
    ]
    return tuple(sorted(found, key=lambda way: -way.size_bytes))
