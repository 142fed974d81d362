"""Rows of text, made from whole columns at a time. JSON lines and CSV are both spelled with it.

Formatting one row at a time in Python costs over two microseconds. Here a column becomes `Cells`:
a matrix of bytes with one row for each record, in which shorter cells are padded with NULs. A
table's cells and the text between them are laid side by side, each row is copied to its record's
place in the batch, and then all the NULs are deleted. So no cell may hold a NUL of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.records import arrays
from tracer.records.arrays import Array, Labels, Numbers
from tracer.records.batch import Batch
from tracer.records.schema import fields
from tracer.records.table import Table

# Either a matrix of padded cells, or plain bytes that are the same in every row.
Cells = bytes | NDArray[np.uint8]
Text = bytes | bytearray

# One long name pads every row of its table. A batch that would take more is spelled in halves.
MAX_PADDED_BYTES = 8 << 20
# Rows are put in order this many at a time, so that the work stays in the processor's cache.
_RUN_ROWS = 2048

_GROUP = 10_000  # numbers are spelled four digits at a time, by looking each group up
_GROUP_DIGITS = 4


class _TooWide(Exception):
    """The padded rows would take more than MAX_PADDED_BYTES."""


def _group_table(*, zero: bytes) -> Array:
    """Each group's four bytes as one number: first as a number's leading group, then as a later."""
    leading = [zero, *(b"%d" % group for group in range(1, _GROUP))]
    padded = [text.rjust(_GROUP_DIGITS, b"\0") for text in leading]
    later = [b"%04d" % group for group in range(_GROUP)]
    return np.frombuffer(b"".join(padded + later), np.uint32)


_UNITS_GROUP = _group_table(zero=b"0")
_HIGHER_GROUP = _group_table(zero=b"")


def column(table: Table, name: str, spell: Callable[[Any], bytes], *, none: bytes) -> Cells:
    """Spell one field: an integer in decimal, None as `none`, and anything else by `spell`."""
    field, data = fields(table.kind)[name], table.columns[name]
    if field.form in ("text", "enum", "number") and field.dtype != "f8":
        numbers = arrays.numbers(field, data)
        # In a field that cannot be None, the number that would stand for it is only a number.
        if field.optional or not numbers.missing.any():
            if field.form == "number":
                return integers(numbers, none=none)
            return _names(arrays.labels(field, data), spell, none)
    values = table.values(name)
    if field.form == "flag":
        spellings = {None: none, False: spell(False), True: spell(True)}
        return _texts([spellings[value] for value in values])
    return _texts([none if value is None else spell(value) for value in values])


def integers(numbers: Numbers, *, none: bytes) -> Cells:
    """Spell integers in decimal, and the missing ones as `none`."""
    values, missing = numbers
    if missing.all():
        return none
    if not missing.any():
        return _decimal(values)
    # A present value stands in for the missing ones, which would otherwise widen the column.
    digits = _decimal(np.where(missing, values[missing.argmin()], values))
    matrix = _side_by_side([bytes(max(len(none) - _width(digits), 0)), digits], len(values))
    matrix[missing] = np.frombuffer(none.rjust(matrix.shape[1], b"\0"), np.uint8)
    return matrix


def _decimal(values: Array) -> Cells:
    lowest, highest = int(values.min()), int(values.max())
    if lowest == highest:
        return b"%d" % lowest
    if lowest < 0:
        signs = np.where(values < 0, ord("-"), 0).astype(np.uint8)
        sizes = np.abs(values.astype(np.int64)).astype(np.uint64)
        return _side_by_side([signs[:, None], _decimal(sizes)], len(values))
    width = len(str(highest))
    count = -(-width // _GROUP_DIGITS)
    groups = np.empty((len(values), count), np.uint32)
    rest = values
    for place in range(count):  # from the units upwards
        table = _UNITS_GROUP if place == 0 else _HIGHER_GROUP
        if lowest == highest:  # as the first digits of times and addresses are
            groups[:, -1 - place] = table[lowest % _GROUP + _GROUP * (lowest >= _GROUP)]
        else:
            if highest < 2**32:
                rest = rest.astype(np.uint32, copy=False)  # which divides faster
            higher = rest // _GROUP
            index = (rest - higher * _GROUP).astype(np.intp)
            if lowest >= _GROUP:
                table = table[_GROUP:]
            elif highest >= _GROUP:
                index += (higher > 0) * _GROUP
            groups[:, -1 - place] = table.take(index)
            rest = higher
        lowest, highest = lowest // _GROUP, highest // _GROUP
    return groups.view(np.uint8)[:, -width:]


def _names(labels: Labels, spell: Callable[[str], bytes], none: bytes) -> Cells:
    """Spell a column of texts. `spell` is called once for each text that occurs."""
    codes = np.where(labels.missing, len(labels.names), labels.codes)
    used = np.flatnonzero(np.bincount(codes))
    spelled = [spell(labels.names[c]) if c < len(labels.names) else none for c in used.tolist()]
    if len(spelled) == 1:
        return spelled[0]
    renumbered = np.zeros(len(labels.names) + 1, np.intp)
    renumbered[used] = np.arange(len(used))
    _check_size(len(codes), max(map(len, spelled)))
    return _as_matrix(np.array(spelled).take(renumbered.take(codes)))


def _texts(spelled: list[bytes]) -> Cells:
    """Make cells of values that are already spelled, one for each row."""
    _check_size(len(spelled), max(map(len, spelled)))
    return _as_matrix(np.array(spelled))


def spell_batch(batch: Batch, cells_of: Callable[[Table], Sequence[Cells]]) -> Iterator[Text]:
    """Yield a batch's rows, in its order. `cells_of` gives a table's cells, from left to right."""
    try:
        matrices = [_side_by_side(cells_of(t), t.length) for t in batch.tables.values()]
    except _TooWide:
        for half in batch.pieces((len(batch) + 1) // 2):
            yield from spell_batch(half, cells_of)
    else:
        yield from _interleave(batch, [_as_items(matrix) for matrix in matrices])


def _interleave(batch: Batch, tables: list[Array]) -> Iterator[Text]:
    """Yield the rows in the batch's order, a run at a time. Each of `tables` has one kind's."""
    places = [arrays.places(batch, kind) for kind in batch.tables]
    widths = np.empty(len(batch), np.int64)
    for table, rows in zip(tables, places, strict=True):
        widths[rows] = table.itemsize
    starts = np.concatenate([[0], widths.cumsum()])
    edges = [*range(0, len(batch), _RUN_ROWS), len(batch)]
    # Where each run begins among each kind's rows.
    cuts = [np.searchsorted(rows, edges).tolist() for rows in places]
    for run, (first, last) in enumerate(pairwise(starts[edges].tolist())):
        padded = bytearray(last - first)
        for table, rows, cut in zip(tables, places, cuts, strict=True):
            inside = slice(cut[run], cut[run + 1])
            if inside.start < inside.stop:
                # An array whose item n is the row's worth of bytes from byte n of `padded` on.
                count = len(padded) - table.itemsize + 1
                windows: Array = np.ndarray(count, table.dtype, padded, strides=(1,))
                windows[starts[rows[inside]] - first] = table[inside]
        yield padded.replace(b"\0", b"")


def _side_by_side(parts: Sequence[Cells], length: int) -> NDArray[np.uint8]:
    constant = b"".join(p if isinstance(p, bytes) else bytes(_width(p)) for p in parts)
    _check_size(length, len(constant))
    matrix = np.frombuffer(bytearray(constant) * length, np.uint8).reshape(length, len(constant))
    left = 0
    for part in parts:
        right = left + _width(part)
        if not isinstance(part, bytes):
            _as_items(matrix[:, left:right])[:] = _as_items(part)
        left = right
    return matrix


def _as_items(matrix: NDArray[np.uint8]) -> Array:
    """View each row as one item, which numpy copies several times faster than its bytes."""
    return matrix.view(f"V{matrix.shape[1]}")[:, 0]


def _as_matrix(strings: Array) -> NDArray[np.uint8]:
    return strings.view(np.uint8).reshape(len(strings), -1)


def _width(cells: Cells) -> int:
    return len(cells) if isinstance(cells, bytes) else int(cells.shape[1])


def _check_size(length: int, width: int) -> None:
    if length > 1 and length * width > MAX_PADDED_BYTES:
        raise _TooWide
