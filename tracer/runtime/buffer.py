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

# As in shim/ring.h.
ENTRY_BYTES = 96
HEADER_BYTES = 4096
LOG_BYTES = 4 << 20
RUN = 64
ENTRY_TYPES = 3
LOST_TYPES = 7
# Positions in the header, in words of 64 bits.
_FORKED, _STOPPED, _LAUNCHES, _EXITED = 7, 8, 32, 33

DEFAULT_BYTES, MIN_BYTES, MAX_BYTES = 24 << 20, 16 << 10, 1 << 30
_ROOM = 8192  # entries that are taken at a time, between which other tasks get their turn


class _Pass(ctypes.Structure):
    """How far one pass over the entries has come. The C reader updates it."""

    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("last", "room", "start", "visited")),
        ("taken", ctypes.c_uint32 * ENTRY_TYPES),
        ("unreadable", ctypes.c_uint32),
    )


class Taken(NamedTuple):
    """Private copies of a part of a buffer."""

    entries: list[bytes]  # for each type of entry
    unreadable: int  # how many entries made no sense
    log: bytes | None  # None if it made no sense
    lost: list[int]  # running totals, for each type of record
    forked: bool  # a forked child has used its parent's runtime
    launches: int  # HIP calls that launch a kernel, since the last kernel that the shim saw
    is_last: bool  # nothing more will be taken from this buffer


@functools.cache
def load_shim() -> ctypes.CDLL:
    """Load the shim for its reading functions. Raise UnavailableError if it was not built."""
    if not SHIM.exists():
        raise UnavailableError(
            "tracing the ROCm runtime and a command's children needs kfd-tracer's C part, which "
            "was not built",
            remedy="install a C compiler, then reinstall kfd-tracer",
        )
    try:
        # Its calls are brief. Giving up the interpreter's lock for each would cost far more.
        library = ctypes.PyDLL(os.fspath(SHIM))
    except OSError as error:
        raise UnavailableError(f"cannot load {error}", remedy="reinstall kfd-tracer") from None
    arguments = ctypes.c_void_p, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_void_p
    library.kfd_tracer_take_entries.argtypes = library.kfd_tracer_take_log.argtypes = arguments
    library.kfd_tracer_take_entries.restype = None
    library.kfd_tracer_take_log.restype = ctypes.c_int64
    pointer, number = ctypes.c_void_p, ctypes.c_uint32
    library.kfd_tracer_cut_column.argtypes = pointer, number, number, number, pointer
    library.kfd_tracer_cut_column.restype = None
    library.kfd_tracer_code_names.argtypes = pointer, number, pointer, number, pointer
    library.kfd_tracer_code_names.restype = ctypes.c_bool
    return library


def cut_column(entries: bytes, offset: int, width: int) -> bytes:
    """Return the number of 2, 4 or 8 bytes that each entry has at an offset, packed."""
    count = len(entries) // ENTRY_BYTES
    column = bytearray(count * width)
    load_shim().kfd_tracer_cut_column(entries, count, offset, width, _address_of(column))
    return bytes(column)


def code_names(entries: bytes, codes: bytes) -> bytes | None:
    """Look up each entry's name in a packed table of 32-bit codes. Return None if one has none."""
    count = len(entries) // ENTRY_BYTES
    column = bytearray(count * 4)
    found = load_shim().kfd_tracer_code_names(
        entries, count, codes, len(codes) // 4, _address_of(column)
    )
    return bytes(column) if found else None


def _address_of(memory: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = address, size, number, number, number, ctypes.c_long
    libc.mmap.restype = ctypes.c_ssize_t
    libc.madvise.argtypes = address, size, number
    libc.munmap.argtypes = address, size
    return libc


def _map(fd: int, size: int) -> int:
    """Map a file so that a forked child gets none of it. Python's mmap keeps a descriptor."""
    address: int = _libc().mmap(
        None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, 0
    )
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _libc().madvise(address, size, mmap.MADV_DONTFORK)
    return address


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
    """One process's buffer, mapped from `fd`, which the caller still closes.

    It raises ValueError if `fd` is not sealed memory of the reader's size.
    """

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
        self._address = _map(fd, reader.file_bytes)
        self._is_open = True
        header = (ctypes.c_char * HEADER_BYTES).from_address(self._address)
        self._header = memoryview(header).cast("B").cast("Q")
        self._log_tail = ctypes.c_uint64()

    def stop(self) -> None:
        """Tell the job to record no more."""
        self._header[_STOPPED] = 1

    @property
    def has_exited(self) -> bool:
        """Whether the process has reached exit(), which one that crashes or is killed does not."""
        return bool(self._header[_EXITED])

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._header.release()
            _libc().munmap(self._address, self._reader.file_bytes)

    def take(self, *, last: bool = False) -> Iterator[Taken]:
        """Go once over the entries and take the complete ones; with `last`, the begun ones too."""
        library, scratch, count = self._reader.library, self._reader.scratch, self._reader.entries
        progress = _Pass(last=last, room=_ROOM)
        copied = memoryview(scratch).cast("B")
        while progress.visited < count and self._is_open:
            library.kfd_tracer_take_entries(self._address, count, ctypes.byref(progress), scratch)
            entries = [
                bytes(copied[kind * _ROOM * ENTRY_BYTES :][: taken * ENTRY_BYTES])
                for kind, taken in enumerate(progress.taken)
            ]
            # After the entries, so that it holds every name that they use.
            tail = ctypes.byref(self._log_tail)
            size = library.kfd_tracer_take_log(self._address, count, tail, scratch)
            yield Taken(
                entries=entries,
                unreadable=progress.unreadable,
                log=None if size < 0 else bytes(copied[:size]),
                lost=self._header[:LOST_TYPES].tolist(),
                forked=bool(self._header[_FORKED]),
                launches=self._header[_LAUNCHES],
                is_last=last and progress.visited >= count,
            )
