"""Every fault, migration and kernel, put aside until the pictures' axes are known.

They go to an unnamed temporary file, so memory stays flat and a pipe need not be read twice.
"""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.totals.paging import Faults, Moves, lengths_of
from tracer.analysis.totals.tables import Ints, ints
from tracer.errors import OutputError, remedy
from tracer.records.table import Table

FAULT, KERNEL = 2, 3  # after the two directions of a migration
_ROW = np.dtype([("life", "i4"), ("kind", "u1"), ("time", "i8"), ("address", "i8"), ("size", "i8")])
_CHUNK = 1 << 17


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(8 << 20)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def add_faults(self, faults: Faults) -> None:
        self._write(faults.lives, FAULT, faults.starts, faults.addresses, 0)

    def add_moves(self, moves: Moves) -> None:
        rows = np.flatnonzero(moves.succeeded)
        columns = moves.lives, moves.directions, moves.starts, moves.addresses, moves.sizes
        self._write(*(column[rows] for column in columns))

    def add_kernels(self, table: Table, lives: Ints) -> None:
        self._write(lives, KERNEL, ints(table, "time_ns"), 0, lengths_of(table).clip(0))

    def __iter__(self) -> Iterator[NDArray[Any]]:
        self._file.seek(0)
        while data := self._file.read(_CHUNK * _ROW.itemsize):
            yield np.frombuffer(data, _ROW)

    def _write(self, lives: Ints, *columns: Ints | int) -> None:
        rows = np.empty(len(lives), _ROW)
        for name, column in zip(_ROW.names or (), (lives, *columns), strict=True):
            rows[name] = column
        try:
            self._file.write(rows.tobytes())
            self._file.flush()
        except OSError as error:
            raise OutputError(
                f"cannot keep the page's events in a temporary file (see TMPDIR): {remedy(error)}"
            ) from None
