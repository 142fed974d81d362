"""The perf_event_open system call, and the calls on its descriptors. Failures are OSError."""

import ctypes
import errno
import fcntl
import functools
import os
import struct
from typing import NamedTuple

from tracer.files import forks
from tracer.perf.events import Event

# The bits of perf_event_attr's flags.
DISABLED = 1 << 0
INHERIT = 1 << 1
PINNED = 1 << 2
EXCLUSIVE = 1 << 3
EXCLUDE_USER = 1 << 4
EXCLUDE_KERNEL = 1 << 5
EXCLUDE_HV = 1 << 6
EXCLUDE_IDLE = 1 << 7
MMAP = 1 << 8
COMM = 1 << 9
FREQ = 1 << 10
ENABLE_ON_EXEC = 1 << 12
TASK = 1 << 13
WATERMARK = 1 << 14
PRECISE = 1 << 15  # the lower of two bits, which hold a level from 0 to 3
MMAP_DATA = 1 << 17
SAMPLE_ID_ALL = 1 << 18
EXCLUDE_HOST = 1 << 19
EXCLUDE_GUEST = 1 << 20
EXCLUDE_CALLCHAIN_KERNEL = 1 << 21
EXCLUDE_CALLCHAIN_USER = 1 << 22
MMAP2 = 1 << 23
COMM_EXEC = 1 << 24
USE_CLOCKID = 1 << 25
BUILD_ID = 1 << 34
USER_ONLY = EXCLUDE_KERNEL | EXCLUDE_HV

# The bits of its read_format.
READ_TIMES = 0x3  # both the time enabled and the time running
READ_LOST = 0x10

# The bits of its sample_type.
IP = 0x1
TID = 0x2
TIME = 0x4
ADDR = 0x8
CALLCHAIN = 0x20
PERIOD = 0x100
RAW = 0x400
REGS_USER = 0x1000
STACK_USER = 0x2000
REGS_INTR = 0x40000

MACHINE = os.uname().machine
_NUMBERS = {"x86_64": 298, "aarch64": 241, "riscv64": 241, "loongarch64": 241, "ppc64le": 319}

# The ioctl requests.
_IO = 0x20002400 if MACHINE == "ppc64le" else 0x2400
ENABLE = _IO
DISABLE = _IO + 1
SET_OUTPUT = _IO + 5
_SET_FILTER = 0x40082406

_CLOEXEC = 8
# An older kernel takes a longer structure as long as the part that it does not know is zero.
_ATTR = struct.Struct("=IIQQQQQI4xQQ8xQIiQ24xQ")


class Mode(NamedTuple):
    """The part of perf_event_attr that says how an event is used, and not which it is.

    `watermark` is in bytes with the flag WATERMARK, and in samples without it.
    """

    flags: int = 0
    read_format: int = 0
    sample_type: int = 0
    period: int = 0
    watermark: int = 0
    clock: int = 0
    user_registers: int = 0
    user_stack_bytes: int = 0
    kernel_registers: int = 0


def pack(event: Event, mode: Mode) -> bytes:
    """Build a perf_event_attr."""
    flags = event.flags | mode.flags
    if flags & EXCLUDE_KERNEL and mode.sample_type & CALLCHAIN:
        flags |= EXCLUDE_CALLCHAIN_KERNEL  # without which newer kernels ask for privilege
    return _ATTR.pack(
        event.type,
        _ATTR.size,
        event.config,
        mode.period,
        mode.sample_type,
        mode.read_format,
        flags,
        mode.watermark,
        event.config1,
        event.config2,
        mode.user_registers,
        mode.user_stack_bytes,
        mode.clock,
        mode.kernel_registers,
        event.config3,
    )


def is_supported() -> bool:
    """Whether we know the system call's number here, and have 64-bit pointers."""
    return MACHINE in _NUMBERS and struct.calcsize("P") == 8


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.syscall.argtypes = [ctypes.c_long, ctypes.c_char_p, *[ctypes.c_long] * 4]
    libc.syscall.restype = ctypes.c_long
    return libc


def open_event(attr: bytes | None, pid: int, cpu: int, leader: int = -1) -> int:
    """Return a new descriptor, which neither an exec nor a fork passes on. See `close`."""
    if not is_supported():
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    # A copy, because the kernel writes its own size into a structure that it finds too long.
    buffer = None if attr is None else ctypes.create_string_buffer(attr)
    fd: int = _libc().syscall(_NUMBERS[MACHINE], buffer, pid, cpu, leader, _CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return forks.private(fd)


def close(fd: int) -> None:
    """Close a descriptor from `open_event`."""
    forks.close(fd)


def can_open(event: Event, mode: Mode) -> bool:
    """Whether the kernel takes this for the calling thread, in user mode."""
    attr = pack(event, mode._replace(flags=mode.flags | DISABLED | USER_ONLY))
    try:
        close(open_event(attr, 0, -1))
    except OSError:
        return False
    return True


def control(fd: int, request: int, argument: int = 0) -> None:
    """Send ENABLE, DISABLE or SET_OUTPUT."""
    fcntl.ioctl(fd, request, argument)


def set_filter(fd: int, condition: str) -> None:
    """Keep only those hits of a tracepoint whose fields meet a condition, such as "cpu == 1"."""
    fcntl.ioctl(fd, _SET_FILTER, condition.encode() + b"\0")


def read(fd: int) -> tuple[int, ...]:
    """Return the value and what read_format adds; nothing, if a pinned event lost its counter."""
    return tuple(memoryview(os.read(fd, 64)).cast("Q"))
