"""Every fault, migration and kernel, put aside until the charts' axes are known.

They go to an unnamed temporary file, so memory stays flat and a pipe need not be read twice.
"""

import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.totals.spans import Faults, Moves, lengths_of
from tracer.analysis.totals.tables import Ints, ints
from tracer.errors import OutputError, from_os_error
from tracer.records.table import Table

# The kinds of row. 0 and 1 are the two directions of a migration, TO_HOST and TO_GPU.
FAULT, KERNEL = 2, 3
# For a kernel, `size` is its duration.
_ROW = np.dtype(
    [("process", "i4"), ("kind", "u1"), ("time", "i8"), ("address", "i8"), ("size", "i8")]
)
_ROWS_PER_READ = 1 << 17
_BYTES_IN_MEMORY = 8 << 20

Rows = NDArray[Any]


class Spool:
    """Takes events in any order, and gives them back in chunks, as often as asked."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        # An analysis may be asked for a report at any time, so nobody is there to close it.
        weakref.finalize(self, self._file.close)

    def add_faults(self, faults: Faults) -> None:
        self._write(faults.lives, FAULT, faults.starts, faults.addresses, 0)

    def add_moves(self, moves: Moves) -> None:
        done = np.flatnonzero(moves.succeeded)
        columns = moves.lives, moves.directions, moves.starts, moves.addresses, moves.sizes
        self._write(*(column[done] for column in columns))

    def add_kernels(self, table: Table, processes: Ints) -> None:
        self._write(processes, KERNEL, ints(table, "time_ns"), 0, lengths_of(table).clip(0))

    def __iter__(self) -> Iterator[Rows]:
        self._file.seek(0)
        while data := self._file.read(_ROWS_PER_READ * _ROW.itemsize):
            yield np.frombuffer(data, _ROW)

    def _write(self, processes: Ints, *columns: Ints | int) -> None:
        rows = np.empty(len(processes), _ROW)
        for name, column in zip(_ROW.names or (), (processes, *columns), strict=True):
            rows[name] = column
        try:
            self._file.seek(0, os.SEEK_END)
            self._file.write(rows.tobytes())
            self._file.flush()
        except OSError as error:
            what = "cannot keep the page's events in a temporary file (see TMPDIR)"
            raise from_os_error(OutputError, what, error) from None
