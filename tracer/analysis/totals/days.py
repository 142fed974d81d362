"""Each process's stalls by calendar day, in the local time zone, for `--by day`."""

import datetime
from typing import TYPE_CHECKING

import numpy as np

from tracer.analysis.processes import Life
from tracer.analysis.totals.fold import Fold
from tracer.analysis.totals.tables import HUGE, Groups, Index, Ints, Rows, pick
from tracer.text import SECOND_NS, local_time

if TYPE_CHECKING:
    from tracer.analysis.totals.state import State

NO_DAY = 0  # for a time with no date; other days are `datetime.date.toordinal`
MAX_DAYS = 3660  # between the first and the last stall; the rest have no date


def day_of(unix_ns: int | None) -> int:
    """Return the local day of a wall-clock time."""
    when = local_time(unix_ns)
    return NO_DAY if when is None else when.toordinal()


def day_name(day: int) -> str | None:
    """Return a day as "2027-01-15"."""
    return None if day == NO_DAY else datetime.date.fromordinal(day).isoformat()


def _midnight_ns(day: int) -> int:
    return int(datetime.datetime.fromordinal(day).timestamp()) * SECOND_NS


class Days(Fold):
    """A stall counts on the day on which it began, and its time on the days on which it passed."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        self._dropped = _table()
        if state.by == "day":
            state.stalls.on_drop.append(lambda rows: self._add(self._dropped, rows))

    def totals(self) -> Index:
        """Return, by process: a day, how many stalls, and their time."""
        table = _table()
        table.add(*self._dropped.index().rows)
        self._add(table, self.state.stalls.all_episodes().rows)
        lives, starts, _ = self.state.stalls.unmeasured()
        self._add(table, [lives, starts, starts])
        return table.index()

    def split(self, life: Life, starts: Ints, ends: Ints) -> dict[int, int]:
        """Return the time on each day of some of one process's stalls."""
        table = _table()
        self._add(table, [np.full_like(starts, life.index), starts, ends])
        return {day: time_ns for day, _, time_ns in table.index().tuples(life.index)}

    def _add(self, table: Groups, stalls: Rows) -> None:
        lives, starts, ends = stalls[:3]
        if not len(lives):
            return
        offsets = self._clock_offsets(lives)
        is_dated = (offsets > -HUGE) & (starts + offsets > 0) & (ends + offsets < 2 * HUGE)
        first_day = NO_DAY
        if is_dated.any():
            first_day = day_of(int((starts + offsets)[is_dated].min()))
            last_day = min(day_of(int((ends + offsets)[is_dated].max())), first_day + MAX_DAYS)
            midnights = np.array([_midnight_ns(day) for day in range(first_day, last_day + 2)])
            is_dated &= ends + offsets < midnights[-1]
            dated = pick([lives, starts + offsets, ends + offsets], is_dated)
            _add_dated(table, dated, midnights, first_day)
        lives, lengths = pick([lives, ends - starts], ~is_dated)
        table.add(lives, np.full_like(lives, NO_DAY), np.ones_like(lives), lengths)

    def _clock_offsets(self, lives: Ints) -> Ints:
        """Return what turns each process's times into wall-clock times, or -HUGE."""
        distinct, places = np.unique(lives, return_inverse=True)
        offsets = []
        for life in distinct.tolist():
            offset_ns = self.state.homes[life].header.unix_ns(0)
            offsets.append(-HUGE if offset_ns is None or abs(offset_ns) > HUGE else offset_ns)
        found: Ints = np.array(offsets, np.int64)[places]
        return found


def _table() -> Groups:
    return Groups("pairs of a process and a day", 2, np.add, np.add)


def _add_dated(table: Groups, stalls: Rows, midnights: Ints, first_day: int) -> None:
    lives, starts, ends = stalls
    counts = np.ones_like(lives)
    # Each pass takes what lies before the next midnight, and leaves the rest for the next pass.
    while len(lives):
        days = np.searchsorted(midnights, starts, "right") - 1
        cuts = np.minimum(ends, midnights[days + 1])
        table.add(lives, days + first_day, counts, cuts - starts)
        lives, starts, ends = pick([lives, cuts, ends], cuts < ends)
        counts = np.zeros_like(lives)
