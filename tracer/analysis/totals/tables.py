"""The numpy tools that the folds share: reading columns, and bounded tables of totals.

Every column here is int64. An input may hold any number, so `ints` cuts values down to `HUGE`, and
sums stop there too: a total never wraps round to a negative one.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.errors import InputError
from tracer.records.arrays import raw as raw
from tracer.records.base import OUTCOMES
from tracer.records.table import Table, Texts

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Rows = list[Ints]  # columns of one length

COMPLETE, OPEN, EXITED = (OUTCOMES.index(name) for name in ("complete", "open", "exited"))
# Far above any real time, address or size, and low enough for two to be added.
HUGE = 2**61
MAX_GROUPS = 500_000  # rows of a table that can do with fewer
MAX_ROWS = 2_000_000  # rows of one that cannot, and refuses
MAX_NAMES = 100_000
MAX_NAME_LENGTH = 1024

_MIN_FRESH = 65536  # rows that are worth folding into the rest
_PART_WEIGHT = 64  # what a part costs by itself, in rows
_SMALL_PART = 4096
_MIXER = np.int64(-0x61C8864680B583EB)  # 2**64 over the golden ratio, the usual odd multiplier


def too_many(limit: int, what: str) -> InputError:
    """Return the refusal for a table that has reached its limit."""
    return InputError(
        f"the inputs have more than {limit:,} {what}, too many for one report",
        remedy="narrow it with --pid, --job, --since or --until, or give fewer files",
    )


def ints(table: Table, name: str, low: int = 0) -> Ints:
    """Return a column with its values moved in between `low` and HUGE. A signed None is `low`."""
    values = raw(table, name)
    if values.dtype == np.uint64:
        return np.asarray(np.minimum(values, np.uint64(HUGE))).view(np.int64)
    clipped: Ints = values.astype(np.int64, copy=False).clip(low, HUGE)
    return clipped


def total(values: NDArray[Any]) -> int:
    """Return the sum of numbers that are not negative, or HUGE if it is more."""
    if int(values.max(initial=0)) * len(values) <= HUGE or values.sum(dtype=np.float64) <= HUGE:
        return int(values.sum())
    return HUGE


def starts_of(*keys: Ints) -> Ints:
    """Return where each run of equal keys begins."""
    changes = np.ones(len(keys[0]), np.bool_)
    changes[1:] = keys[0][1:] != keys[0][:-1]
    for key in keys[1:]:
        changes[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(changes)


def pick(rows: Sequence[Ints], which: Any) -> Rows:
    """Return the rows that a mask, a slice or an array of positions chooses."""
    if isinstance(which, np.ndarray) and which.dtype == np.bool_:
        which = np.flatnonzero(which)
    return [column[which] for column in rows]


def joined(parts: Sequence[Rows], width: int) -> Rows:
    """Return the rows of several parts, each of `width` columns, as one."""
    if len(parts) == 1:
        return parts[0]
    if not parts:
        return [np.empty(0, np.int64) for _ in range(width)]
    return [np.concatenate([part[column] for part in parts]) for column in range(width)]


def covered(starts: Ints, ends: Ints, until: Ints) -> Ints:
    """Return how much of some sorted, disjoint intervals lies before each time in `until`."""
    if not len(starts):
        return np.zeros_like(until)
    lengths = ends - starts
    before_each = lengths.cumsum() - lengths
    last = (np.searchsorted(starts, until) - 1).clip(0)
    found: Ints = before_each[last] + (until - starts[last]).clip(0, lengths[last])
    return found


def scramble(*keys: Ints) -> Ints:
    """Return a hash of each row, which is best in its high bits."""
    mixed = keys[0] * _MIXER
    for key in keys[1:]:
        mixed ^= mixed >> 29
        mixed += key
        mixed *= _MIXER
    return mixed


class Index:
    """Rows that are sorted by their first column, to be looked up by it."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        starts = starts_of(rows[0])
        self._edges: list[int] = [*starts.tolist(), len(rows[0])]
        self._positions = dict(zip(rows[0][starts].tolist(), range(len(starts)), strict=True))
        self._nothing = [column[:0] for column in rows[1:]]
        self._matrix: NDArray[np.int64] | None = None

    @classmethod
    def sorting(cls, rows: Rows) -> "Index":
        """Sort rows by their first column and then their second, and index them."""
        return cls(pick(rows, np.lexsort((rows[1], rows[0]))))

    def __contains__(self, key: int) -> bool:
        return key in self._positions

    def __iter__(self) -> Iterator[int]:
        return iter(self._positions)

    def __getitem__(self, key: int) -> Rows:
        """Return the other columns of a key's rows. They are empty if it has none."""
        if key not in self._positions:
            return self._nothing
        run = self._run(key)
        return [column[run] for column in self.rows[1:]]

    def tuples(self, key: int) -> list[tuple[int, ...]]:
        """Return a key's rows, without the key, as Python numbers."""
        if key not in self._positions:
            return []
        if self._matrix is None:
            self._matrix = np.column_stack(self.rows[1:])
        return list(map(tuple, self._matrix[self._run(key)].tolist()))

    def all_tuples(self) -> Iterator[tuple[int, ...]]:
        """Yield every row, with its key, as Python numbers."""
        return zip(*(column.tolist() for column in self.rows), strict=True)

    def runs(self) -> Iterator[tuple[int, int, int]]:
        """Yield each key, with the position of its first row and of the row after its last."""
        return zip(self._positions, self._edges, self._edges[1:], strict=False)

    def _run(self, key: int) -> slice:
        position = self._positions[key]
        return slice(self._edges[position], self._edges[position + 1])


class Groups:
    """For each distinct row of the first `keys` columns, the other columns folded by `folds`.

    Past `limit` rows it calls `shrink`. Without one, or if that returns None, it refuses with a
    message that names `what` there is too much of.
    """

    def __init__(
        self,
        what: str,
        keys: int,
        *folds: np.ufunc,
        limit: int = MAX_ROWS,
        shrink: Callable[[Rows], Rows | None] | None = None,
    ) -> None:
        self._what = what
        self._keys = keys
        self._folds = folds
        self._limit = limit
        self._shrink = shrink
        self._parts: list[Rows] = []
        self._kept = 0
        self._fresh = 0

    def add(self, *columns: NDArray[Any]) -> Rows:
        """Add rows, and return them folded among themselves."""
        rows = self._fold([column.astype(np.int64, copy=False) for column in columns])
        self._parts.append(rows)
        self._fresh += len(rows[0]) + _PART_WEIGHT
        if self._fresh > max(self._kept, _MIN_FRESH):
            self._compact()
        return rows

    def index(self) -> Index:
        """Return the totals, sorted by their keys."""
        rows = self._compact()
        order = np.lexsort(rows[: self._keys][::-1])
        return Index(self._reduce(pick(rows, order)))

    def _compact(self) -> Rows:
        rows = list(joined(self._parts, self._keys + len(self._folds)))
        self._parts = []
        rows = self._fold(rows)
        while len(rows[0]) > self._limit:
            fewer = self._shrink(rows) if self._shrink else None
            if fewer is None:
                raise too_many(self._limit, self._what)
            rows = self._fold(fewer) if len(fewer[0]) > self._limit else fewer
        self._parts, self._kept, self._fresh = [rows], len(rows[0]), 0
        return rows

    def _fold(self, rows: Rows) -> Rows:
        """Fold the rows that have equal keys, and return the same list with new columns.

        Each column is replaced in turn, so that a large table is not in memory three times over.
        """
        # Sorting a hash with the row's number in its low bits is ten times as fast as `lexsort`.
        # Keys that collide may stay in several rows, until `index` sorts them exactly.
        length = len(rows[0])
        low_bits = (1 << length.bit_length()) - 1
        order = scramble(*rows[: self._keys])
        order &= ~low_bits
        order |= np.arange(length)
        order.sort()
        order &= low_bits
        for index, column in enumerate(rows):
            rows[index] = column.take(order)
        return self._reduce(rows)

    def _reduce(self, rows: Rows) -> Rows:
        """Fold each run of rows that have equal keys into one, by replacing the list's columns."""
        starts = starts_of(*rows[: self._keys])
        if len(starts) == len(rows[0]):
            return rows
        for index in range(self._keys):
            rows[index] = rows[index].take(starts)
        for index, fold in zip(range(self._keys, len(rows)), self._folds, strict=True):
            rows[index] = _fold_runs(fold, rows[index], starts)
        return rows


def _fold_runs(fold: np.ufunc, column: Ints, starts: Ints) -> Ints:
    folded: Ints = fold.reduceat(column, starts)
    if fold is np.add and int(column.max()) * len(column) > HUGE:
        folded[np.add.reduceat(column, starts, dtype=np.float64) > HUGE] = HUGE
    return folded


class Recent:
    """The latest rows: at least `limit` of them, once there have been so many."""

    def __init__(self, width: int, limit: int) -> None:
        self.parts: deque[Rows] = deque()
        self.length = 0
        self.dropped: Rows | None = None  # the last part to go
        self._width = width
        self._limit = limit

    def add(self, rows: Rows) -> None:
        if not len(rows[0]):
            return
        self.length += len(rows[0])
        if self.parts and len(self.parts[-1][0]) + len(rows[0]) < _SMALL_PART:
            rows = joined([self.parts.pop(), rows], self._width)
        self.parts.append(rows)
        while self.length - len(self.parts[0][0]) >= self._limit:
            self.dropped = self.parts.popleft()
            self.length -= len(self.dropped[0])

    def rows(self) -> Rows:
        return joined(self.parts, self._width)

    def take(self) -> Rows:
        """Return the rows, and forget them."""
        rows = self.rows()
        self.parts.clear()
        self.length = 0
        return rows


class Names:
    """Numbers for texts, as positions in `texts`. 0 is None, and a long text is cut."""

    def __init__(self, what: str) -> None:
        self.texts: list[str | None] = [None]
        self._what = what
        self._numbers: dict[str, int] = {}

    def of(self, table: Table, field: str) -> Ints:
        """Return the number of each record's text."""
        column = table.columns[field]
        assert isinstance(column, Texts)
        # None has the highest code, which is clipped to the 0 at the end.
        numbers = np.array([*map(self._number, column.names), 0], np.int64)
        return numbers.take(raw(table, field).astype(np.int64), mode="clip")

    def _number(self, text: str) -> int:
        if len(text) > MAX_NAME_LENGTH:  # C++ names may differ only at their ends
            half = MAX_NAME_LENGTH // 2
            text = f"{text[:half]}...{text[-half:]}"
        if text not in self._numbers:
            if len(self._numbers) >= MAX_NAMES:
                raise too_many(MAX_NAMES, self._what)
            self._numbers[text] = len(self.texts)
            self.texts.append(text)
        return self._numbers[text]
