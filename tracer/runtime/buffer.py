"""The tracer's side of one process's trace buffer. shim/ring.h has the layout.

The job can write anything to this memory at any time. So its size is ours, it is sealed against
shrinking, and the shim's C reader copies things out before anyone looks at them.
"""

import ctypes
import fcntl
import functools
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tracer.errors import UnavailableError

SHIM = Path(__file__).with_name("_shim.abi3.so")
NOT_BUILT = (
    "tracing the ROCm runtime and a command's children needs kfd-tracer's C part, which was not "
    "built: install a C compiler, then reinstall kfd-tracer"
)

ENTRY_BYTES, HEADER_BYTES, LOG_BYTES, RUN = 96, 4096, 4 << 20, 64
DEFAULT_BYTES, MIN_BYTES, MAX_BYTES = 24 << 20, 16 << 10, 1 << 30
ENTRY_TYPES, LOST_TYPES = 3, 5
_FORKED, _STOPPED = 5, 8  # words of the header
_ROOM = 8192  # entries at a time, between which other tasks get their turn


class _Pass(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("last", "room", "start", "visited")),
        ("taken", ctypes.c_uint32 * ENTRY_TYPES),
        ("unreadable", ctypes.c_uint32),
    )


class Taken(NamedTuple):
    """Private copies: each type's entries, and the log, which is None if it made no sense."""

    entries: list[bytes]
    unreadable: int
    log: bytes | None
    lost: list[int]  # running totals
    forked: bool


@functools.cache
def load_shim() -> ctypes.CDLL:
    """Raises UnavailableError if it was not built."""
    if not SHIM.exists():
        raise UnavailableError(NOT_BUILT)
    try:
        library = ctypes.CDLL(os.fspath(SHIM))
    except OSError as error:
        raise UnavailableError(f"cannot load {error}: reinstall kfd-tracer") from None
    arguments = ctypes.c_void_p, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_void_p
    library.kfd_tracer_take_entries.argtypes = library.kfd_tracer_take_log.argtypes = arguments
    library.kfd_tracer_take_entries.restype = None
    library.kfd_tracer_take_log.restype = ctypes.c_int64
    return library


class Reader:
    """What all the buffers of one trace share: their size, and the memory to copy into."""

    def __init__(self, size_bytes: int = DEFAULT_BYTES) -> None:
        self.entries = size_bytes // ENTRY_BYTES // RUN * RUN
        self.file_bytes = HEADER_BYTES + self.entries * (1 + ENTRY_BYTES) + LOG_BYTES
        self.library = load_shim()

    @functools.cached_property
    def scratch(self) -> "ctypes.Array[ctypes.c_char]":
        return ctypes.create_string_buffer(max(LOG_BYTES, ENTRY_TYPES * _ROOM * ENTRY_BYTES))


class Buffer:
    """Raises ValueError if `fd` is not a sealed buffer of the reader's size. `fd` stays open."""

    def __init__(self, fd: int, reader: Reader) -> None:
        try:
            sealed = fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
        except OSError:
            sealed = 0
        # Huge pages can run out, and reading would then kill us.
        if not sealed or os.fstatvfs(fd).f_bsize != mmap.PAGESIZE:
            raise ValueError("it is not sealed memory")
        if os.fstat(fd).st_size != reader.file_bytes:
            raise ValueError("it has the wrong size")
        self._reader = reader
        self._memory = mmap.mmap(fd, reader.file_bytes)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._header = memoryview(self._memory)[:HEADER_BYTES].cast("Q")
        self._log_tail = ctypes.c_uint64()

    def stop(self) -> None:
        """Tell the job to record no more."""
        self._header[_STOPPED] = 1

    def close(self) -> None:
        self._header.release()
        self._memory.close()

    def take(self, *, last: bool = False) -> Iterator[Taken]:
        """Go once over the entries and take the complete ones; with `last`, the begun ones too."""
        library, scratch, count = self._reader.library, self._reader.scratch, self._reader.entries
        going, copied = _Pass(last=last, room=_ROOM), memoryview(scratch).cast("B")
        while going.visited < count and not self._memory.closed:
            library.kfd_tracer_take_entries(self._address, count, ctypes.byref(going), scratch)
            entries = [
                bytes(copied[kind * _ROOM * ENTRY_BYTES :][: taken * ENTRY_BYTES])
                for kind, taken in enumerate(going.taken)
            ]
            # After the entries, so that it holds every name that they use.
            tail = ctypes.byref(self._log_tail)
            size = library.kfd_tracer_take_log(self._address, count, tail, scratch)
            log = None if size < 0 else bytes(copied[:size])
            lost = self._header[:LOST_TYPES].tolist()
            yield Taken(entries, going.unreadable, log, lost, bool(self._header[_FORKED]))
