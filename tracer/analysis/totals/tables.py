"""The numpy tools that the folds share: reading columns, and bounded tables of totals."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.errors import InputError
from tracer.records.base import OUTCOMES
from tracer.records.schema import fields
from tracer.records.table import Table, Texts

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Rows = list[Ints]  # columns of one length

COMPLETE, OPEN, EXITED = (OUTCOMES.index(name) for name in ("complete", "open", "exited"))
# Far above any real time, address or size, and low enough for two to be added.
HUGE = 2**61
MAX_GROUPS = 500_000
MAX_NAMES = 100_000
MAX_NAME_LENGTH = 1024
_MIXER = np.int64(-0x61C8864680B583EB)


def too_many(limit: int, what: str) -> InputError:
    return InputError(
        f"the inputs have more than {limit:,} {what}, too many for one report: narrow it with "
        "--pid, --since or --until, or give fewer files"
    )


def raw(table: Table, name: str) -> NDArray[Any]:
    """A packed column in place. None is still the field's `null`."""
    column = table.columns[name]
    data = column.codes if isinstance(column, Texts) else column
    assert isinstance(data, bytes)
    return np.frombuffer(data, fields(table.kind)[name].dtype)


def ints(table: Table, name: str, low: int = 0) -> Ints:
    """A column from `low` to HUGE. So a signed None is `low`."""
    values = raw(table, name)
    if values.dtype == np.uint64:
        return np.asarray(np.minimum(values, np.uint64(HUGE))).view(np.int64)
    clipped: Ints = values.astype(np.int64, copy=False).clip(low, HUGE)
    return clipped


def starts_of(*keys: Ints) -> Ints:
    """Where each run of equal keys begins."""
    changes = np.ones(len(keys[0]), np.bool_)
    changes[1:] = keys[0][1:] != keys[0][:-1]
    for key in keys[1:]:
        changes[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(changes)


def pick(rows: Sequence[Ints], which: Any) -> Rows:
    if isinstance(which, np.ndarray) and which.dtype == np.bool_:
        which = np.flatnonzero(which)
    return [column[which] for column in rows]


def joined(parts: Sequence[Rows], width: int) -> Rows:
    if len(parts) == 1:
        return parts[0]
    return [np.concatenate([np.empty(0, np.int64), *(p[i] for p in parts)]) for i in range(width)]


def covered(starts: Ints, ends: Ints, until: Ints) -> Ints:
    """How much of some sorted, disjoint intervals lies before each time."""
    if not len(starts):
        return np.zeros_like(until)
    last = (np.searchsorted(starts, until) - 1).clip(0)
    lengths = ends - starts
    total: Ints = (lengths.cumsum() - lengths)[last] + (until - starts[last]).clip(0, lengths[last])
    return total


class Index:
    """Rows that are sorted by their first column, to be looked up by it."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        starts = starts_of(rows[0])
        ends = [*starts[1:].tolist(), len(rows[0])]
        self._runs = dict(
            zip(rows[0][starts].tolist(), map(slice, starts.tolist(), ends), strict=False)
        )
        self._nothing = [column[:0] for column in rows[1:]]

    @classmethod
    def sorting(cls, rows: Rows) -> "Index":
        """By the first column, and then the second."""
        return cls(pick(rows, np.lexsort((rows[1], rows[0]))))

    def __contains__(self, key: int) -> bool:
        return key in self._runs

    def __iter__(self) -> Iterator[int]:
        return iter(self._runs)

    def __getitem__(self, key: int) -> Rows:
        """The other columns."""
        run = self._runs.get(key)
        return [column[run] for column in self.rows[1:]] if run else self._nothing

    def tuples(self, key: int) -> list[tuple[int, ...]]:
        if key not in self._runs:
            return []
        return list(zip(*(column.tolist() for column in self[key]), strict=True))


class Groups:
    """For each distinct row of the first `keys` columns, the other columns folded by `folds`.

    Past `limit` rows it calls `shrink`, or else refuses, naming `what` there is too much of.
    """

    def __init__(
        self,
        what: str,
        keys: int,
        *folds: np.ufunc,
        limit: int = MAX_GROUPS,
        shrink: Callable[[Rows], Rows] | None = None,
    ) -> None:
        self._what, self._keys, self._folds = what, keys, folds
        self._limit, self._shrink = limit, shrink
        self._parts: list[Rows] = []
        self._kept = self._fresh = 0

    def add(self, *columns: NDArray[Any]) -> Rows:
        """Returns the new rows, folded among themselves."""
        rows = self._fold([column.astype(np.int64, copy=False) for column in columns])
        self._parts.append(rows)
        self._fresh += len(rows[0]) + 64
        if self._fresh > max(self._kept, 65536):
            self._compact()
        return rows

    def index(self) -> Index:
        """The totals, sorted by their keys."""
        rows = self._compact()
        return Index(self._reduce(pick(rows, np.lexsort(rows[self._keys - 1 :: -1]))))

    def _compact(self) -> Rows:
        rows, self._parts = joined(self._parts, self._keys + len(self._folds)), []
        rows = self._fold(rows)
        while len(rows[0]) > self._limit:
            if self._shrink is None:
                raise too_many(self._limit, self._what)
            rows = self._shrink(rows)
            rows = self._fold(rows) if len(rows[0]) > self._limit else rows
        self._parts, self._kept, self._fresh = [rows], len(rows[0]), 0
        return rows

    def _fold(self, rows: Rows) -> Rows:
        # Sorting a hash with the row's number in its low bits is ten times as fast as `lexsort`.
        # Keys that collide may stay in several rows, until `index` sorts them exactly.
        length = len(rows[0])
        mixed = scramble(*rows[: self._keys])
        low = (1 << length.bit_length()) - 1
        mixed &= ~low
        mixed |= np.arange(length)
        mixed.sort()
        mixed &= low
        return self._reduce([column.take(mixed) for column in rows])

    def _reduce(self, rows: Rows) -> Rows:
        keys, values = rows[: self._keys], rows[self._keys :]
        starts = starts_of(*keys)
        if len(starts) == len(rows[0]):
            return rows
        folded = (
            fold.reduceat(column, starts) for fold, column in zip(self._folds, values, strict=True)
        )
        return [*pick(keys, starts), *folded]


def scramble(*keys: Ints) -> Ints:
    """A hash of each row, best in its high bits."""
    mixed = keys[0] * _MIXER
    for key in keys[1:]:
        mixed ^= mixed >> 29
        mixed += key
        mixed *= _MIXER
    return mixed


class Recent:
    """The latest rows: at least `limit` of them, once there have been so many."""

    def __init__(self, width: int, limit: int) -> None:
        self.parts: deque[Rows] = deque()
        self.length = 0
        self.dropped: Rows | None = None  # the last part to go
        self._width, self._limit = width, limit

    def add(self, rows: Rows) -> None:
        if not len(rows[0]):
            return
        self.length += len(rows[0])
        if self.parts and len(self.parts[-1][0]) + len(rows[0]) < 4096:
            rows = joined([self.parts.pop(), rows], self._width)
        self.parts.append(rows)
        while self.length - len(self.parts[0][0]) >= self._limit:
            self.dropped = self.parts.popleft()
            self.length -= len(self.dropped[0])

    def rows(self) -> Rows:
        return joined(self.parts, self._width)

    def take(self) -> Rows:
        rows = self.rows()
        self.parts.clear()
        self.length = 0
        return rows


class Names:
    """Numbers for texts. 0 is None; a long text is cut."""

    def __init__(self, what: str) -> None:
        self.texts: list[str | None] = [None]
        self._what = what
        self._numbers: dict[str, int] = {}

    def of(self, table: Table, field: str) -> Ints:
        column = table.columns[field]
        assert isinstance(column, Texts)
        numbers = np.array([*map(self._number, column.names), 0], np.int64)
        return numbers.take(raw(table, field).astype(np.int64), mode="clip")

    def _number(self, text: str) -> int:
        if len(text) > MAX_NAME_LENGTH:  # C++ names may differ only at their ends
            text = f"{text[: MAX_NAME_LENGTH // 2]}...{text[-MAX_NAME_LENGTH // 2 :]}"
        if text not in self._numbers:
            if len(self._numbers) >= MAX_NAMES:
                raise too_many(MAX_NAMES, self._what)
            self._numbers[text] = len(self.texts)
            self.texts.append(text)
        return self._numbers[text]
