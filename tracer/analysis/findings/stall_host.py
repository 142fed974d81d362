"""Weighs the host's memory counters as evidence for the cause of some stalls.

The counters are the whole host's, so a rise beside a stall may be any neighbour's. A mechanism
counts as the likely cause only if it moved much during the stall, and if it does not move about
as much anyway. That is tested a few seconds before and after, away from every stall. Where there
is no such time to compare with, only a stall that is long or was retried can be blamed on it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.findings.stall_set import LONG_NS, StallSet
from tracer.analysis.totals import host_memory
from tracer.analysis.totals.tables import Ints, Mask
from tracer.text import SECOND_NS

MECHANISMS = ("reclaim", "compaction", "khugepaged", "numa_balancing")
LEAST_PAGES = 8192  # 32 MiB
_PAGES_IN_HUGE_PAGE = 512
# How far from a stall the comparison is made, and how far it must then be from every stall. A
# reading spans up to a second.
_AWAY_NS = 3 * SECOND_NS
_CLEAR_NS = 1_200_000_000
_LEAST_GAP_NS = 1_500_000_000


class Weighed(NamedTuple):
    """For each stall, whether any reading covers it, and by mechanism whether it is `likely`."""

    is_read: Mask
    likely: dict[str, Mask]


def pages_moved(rises: NDArray[np.int64]) -> dict[str, Ints]:
    """Return how many pages each mechanism moved, for each row of `Memory.during`."""
    rise = dict(zip(host_memory.NAMES, rises.T, strict=True))
    # Other work migrates pages too, and compaction isolates each page that it moves.
    compacted = np.where(
        rise["compact_isolated"] > 0,
        np.minimum(rise["pgmigrate_success"], rise["compact_isolated"]),
        rise["pgmigrate_success"] * (rise["compact_stall"] > 0),
    )
    reclaimed = [rise[name] for name in ("pgsteal", "pswpout", "pswpin", "zswpout")]
    return {
        "reclaim": np.maximum.reduce(reclaimed),
        "compaction": compacted,
        "khugepaged": rise["thp_collapse_alloc"] * _PAGES_IN_HUGE_PAGE,
        "numa_balancing": rise["numa_pte_updates"],
    }


def weigh(stalls: StallSet) -> Weighed:
    """Set each of a process's stalls against what its host did."""
    memory = stalls.case.memory
    is_read, rises = memory.during(stalls.starts, stalls.ends)
    during = pages_moved(rises)
    rows, starts, ends = _times_to_compare(stalls)
    is_fair, other_rises = memory.during(starts, ends)
    otherwise = pages_moved(other_rises)
    # Counters come in whole readings, so a short interval gets as much as one of a second.
    part = np.maximum(ends - starts, SECOND_NS) / np.maximum(stalls.lengths[rows], SECOND_NS)

    likely = {}
    for mechanism in MECHANISMS:
        is_much = during[mechanism] >= LEAST_PAGES
        compared = is_fair & is_much[rows]
        is_as_much = 2 * otherwise[mechanism] >= during[mechanism][rows] * part
        if not compared.any():
            is_much &= (stalls.retries > 0) | (stalls.lengths >= LONG_NS)
        elif 2 * (compared & is_as_much).sum() > compared.sum():
            is_much[:] = False
        likely[mechanism] = is_much
    return Weighed(is_read, likely)


def _times_to_compare(stalls: StallSet) -> tuple[Ints, Ints, Ints]:
    """Return quiet intervals: the stall that each is compared with, its start and its end.

    They lie a few seconds before and after each stall, or else half-way to the next one.
    """
    rows = np.arange(len(stalls.starts))
    lengths = np.minimum(stalls.lengths, _AWAY_NS)
    starts = np.concatenate([stalls.starts - _AWAY_NS - lengths, stalls.ends + _AWAY_NS])
    ends = starts + np.tile(lengths, 2)
    begun = np.searchsorted(stalls.starts, ends + _CLEAR_NS)
    is_clear = begun == np.searchsorted(stalls.ends, starts - _CLEAR_NS)

    gaps = stalls.starts[1:] - stalls.ends[:-1]
    is_narrow = (gaps >= _LEAST_GAP_NS) & ~is_clear[len(rows) : -1]
    middles = (stalls.ends[:-1] + gaps // 2)[is_narrow]
    return (
        np.concatenate([np.tile(rows, 2)[is_clear], rows[:-1][is_narrow]]),
        np.concatenate([starts[is_clear], middles]),
        np.concatenate([ends[is_clear], middles]),
    )
