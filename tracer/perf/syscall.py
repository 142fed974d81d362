"""perf_event_open, and the three things that we do with its descriptors. Failures are OSError."""

import ctypes
import errno
import fcntl
import functools
import os
import struct
from typing import NamedTuple

from tracer.perf.events import Event

# perf_event_attr's flags.
DISABLED, INHERIT, PINNED, EXCLUSIVE = 1, 1 << 1, 1 << 2, 1 << 3
EXCLUDE_USER, EXCLUDE_KERNEL, EXCLUDE_HV, EXCLUDE_IDLE = 1 << 4, 1 << 5, 1 << 6, 1 << 7
MMAP, COMM, FREQ, ENABLE_ON_EXEC, TASK = 1 << 8, 1 << 9, 1 << 10, 1 << 12, 1 << 13
WATERMARK, PRECISE, MMAP_DATA, SAMPLE_ID_ALL = 1 << 14, 1 << 15, 1 << 17, 1 << 18
EXCLUDE_HOST, EXCLUDE_GUEST, MMAP2, COMM_EXEC = 1 << 19, 1 << 20, 1 << 23, 1 << 24
EXCLUDE_CALLCHAIN_KERNEL, USE_CLOCKID, BUILD_ID = 1 << 21, 1 << 25, 1 << 34
USER_ONLY = EXCLUDE_KERNEL | EXCLUDE_HV

# Its read_format and sample_type.
READ_TIMES, READ_LOST = 3, 16
IP, TID, TIME, ADDR, CALLCHAIN, PERIOD, RAW = 0x1, 0x2, 0x4, 0x8, 0x20, 0x100, 0x400

MACHINE = os.uname().machine
_NUMBERS = {"x86_64": 298, "aarch64": 241, "riscv64": 241, "loongarch64": 241, "ppc64le": 319}
_IO = 0x20002400 if MACHINE == "ppc64le" else 0x2400
ENABLE, DISABLE, SET_OUTPUT = _IO, _IO + 1, _IO + 5

_CLOEXEC = 8
# An older kernel takes a longer structure as long as the part that it does not know is zero.
_ATTR = struct.Struct("=IIQQQQQIIQQ20xi32xQ")


class Mode(NamedTuple):
    """The part of perf_event_attr that says how an event is used, and not which it is."""

    flags: int = 0
    read_format: int = 0
    sample_type: int = 0
    period: int = 0
    watermark: int = 0
    clock: int = 0


def pack(event: Event, mode: Mode) -> bytes:
    flags = event.flags | mode.flags
    if flags & EXCLUDE_KERNEL and mode.sample_type & CALLCHAIN:
        flags |= EXCLUDE_CALLCHAIN_KERNEL  # without which newer kernels ask for privilege
    return _ATTR.pack(
        *(event.type, _ATTR.size, event.config, mode.period, mode.sample_type, mode.read_format),
        *(flags, mode.watermark, 0, event.config1, event.config2),
        *(mode.clock, event.config3),
    )


def is_supported() -> bool:
    return MACHINE in _NUMBERS and struct.calcsize("P") == 8


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.syscall.argtypes = [ctypes.c_long, ctypes.c_char_p, *[ctypes.c_long] * 4]
    libc.syscall.restype = ctypes.c_long
    return libc


def open_event(attr: bytes | None, pid: int, cpu: int, leader: int = -1) -> int:
    """A new descriptor, closed on exec."""
    if not is_supported():
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    # A copy, because the kernel writes its own size into a structure that it finds too long.
    buffer = None if attr is None else ctypes.create_string_buffer(attr)
    fd: int = _libc().syscall(_NUMBERS[MACHINE], buffer, pid, cpu, leader, _CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def can_open(event: Event, mode: Mode) -> bool:
    """Whether the kernel takes this for the calling thread, in user mode."""
    try:
        os.close(
            open_event(pack(event, mode._replace(flags=mode.flags | DISABLED | USER_ONLY)), 0, -1)
        )
    except OSError:
        return False
    return True


def control(fd: int, request: int, argument: int = 0) -> None:
    fcntl.ioctl(fd, request, argument)


def read(fd: int) -> tuple[int, ...]:
    """The value and what read_format adds. Nothing, if a pinned event has lost its counter."""
    return tuple(memoryview(os.read(fd, 64)).cast("Q"))
