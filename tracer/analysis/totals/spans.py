"""Page faults and migrations as numpy columns, as several folds take them."""

from typing import NamedTuple

import numpy as np

from tracer.analysis.totals.tables import COMPLETE, Ints, Mask, ints
from tracer.records.arrays import missing, raw
from tracer.records.table import Table

# A direction is a position in DIRECTIONS, and a trigger one in `records.kfd.MIGRATE_TRIGGERS`.
DIRECTIONS = ("to_host", "to_gpu", "gpu_to_gpu", "host_to_host", "unknown")
TO_HOST, TO_GPU, GPU_TO_GPU, HOST_TO_HOST, UNKNOWN_DIRECTION = range(len(DIRECTIONS))
PREFETCH, GPU_FAULT, CPU_FAULT, TTM_EVICTION = range(4)
UNFINISHED = -1  # the length of a span that was not seen to end


class Faults(NamedTuple):
    """GPU page faults. `lives` has each one's process."""

    lives: Ints
    gpus: Ints
    starts: Ints
    lengths: Ints
    addresses: Ints

    @classmethod
    def of(cls, table: Table, lives: Ints) -> "Faults":
        return cls(
            lives=lives,
            gpus=ints(table, "gpu_id"),
            starts=ints(table, "time_ns"),
            lengths=lengths_of(table),
            addresses=ints(table, "address"),
        )


class Moves(NamedTuple):
    """Migrations, or copies. `lives` has each one's process."""

    lives: Ints
    directions: Ints
    triggers: Ints
    starts: Ints
    lengths: Ints
    addresses: Ints
    sizes: Ints
    failed: Mask

    @classmethod
    def of(cls, table: Table, lives: Ints) -> "Moves":
        return cls(
            lives=lives,
            directions=(raw(table, "dst_gpu_id") != 0).astype(np.int64),
            triggers=raw(table, "trigger").astype(np.int64),
            starts=ints(table, "time_ns"),
            lengths=lengths_of(table),
            addresses=ints(table, "address"),
            sizes=ints(table, "size_bytes"),
            failed=(raw(table, "error") != 0) & ~missing(table, "error"),
        )

    @property
    def succeeded(self) -> Mask:
        return (self.lengths >= 0) & ~self.failed


def lengths_of(table: Table) -> Ints:
    """Return each span's duration, or UNFINISHED."""
    is_complete = raw(table, "outcome") == COMPLETE
    return np.where(is_complete, ints(table, "duration_ns", UNFINISHED), UNFINISHED)
