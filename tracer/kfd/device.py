"""/dev/kfd: its two ioctls, and which events go on which descriptor."""

import contextlib
import errno
import fcntl
import grp
import os
import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tracer import records
from tracer.errors import UnavailableError, from_os_error
from tracer.files import forks
from tracer.records import Record

PATH = "/dev/kfd"
GET_VERSION = 0x40084B01 if os.uname().machine.startswith("ppc") else 0x80084B01
SMI_EVENTS = 0xC0084B1F
ALL_PROCESSES = 1 << 63


class Lane(NamedTuple):
    """The events that share one descriptor, and so one of the driver's small queues."""

    mask: int
    kinds: tuple[type[Record], ...]
    busy: bool = False  # it can storm
    named: bool = False  # its lines end in a task's name, which may hold anything


def _bits(*ids: int) -> int:
    return sum(1 << (number - 1) for number in ids)


# The driver's numbers for its events, from kfd_ioctl.h.
_VM_FAULT, _THROTTLE, _PRE_RESET, _POST_RESET = 1, 2, 3, 4
_MIGRATE_START, _MIGRATE_END, _FAULT_START, _FAULT_END = 5, 6, 7, 8
_EVICTION, _RESTORE, _UNMAP, _PROCESS_START, _PROCESS_END, _DROPPED = 9, 10, 11, 12, 13, 14
_FUTURE_IDS = range(15, 64)

# These reach every descriptor, whoever opened it.
DEVICE_LANE = Lane(
    _bits(_THROTTLE, _PRE_RESET, _POST_RESET, _DROPPED),
    (records.Throttle, records.ResetStart, records.ResetEnd),
)
# A start shares its lane with its end, which keeps them in order. A storm cannot push out what is
# in another lane, and a name cannot pass for another kind of line where only one kind is expected.
LANES = (
    Lane(
        _bits(_FAULT_START, _FAULT_END, _DROPPED),
        (records.FaultStart, records.FaultEnd),
        busy=True,
    ),
    Lane(
        _bits(_MIGRATE_START, _MIGRATE_END, _DROPPED),
        (records.MigrateStart, records.MigrateEnd),
        busy=True,
    ),
    Lane(_bits(_UNMAP, _DROPPED, *_FUTURE_IDS), (records.Unmap,), busy=True),
    Lane(
        _bits(_EVICTION, _RESTORE, _DROPPED), (records.QueueEvict, records.QueueRestore), busy=True
    ),
    DEVICE_LANE,
    Lane(_bits(_VM_FAULT), (records.VmFault,), named=True),
    Lane(_bits(_PROCESS_START), (records.ProcessStart,), named=True),
    Lane(_bits(_PROCESS_END), (records.ProcessEnd,), named=True),
)
# Each span, and the event that begins it.
_SPANS: dict[type[Record], type[Record]] = {
    records.PageFault: records.FaultStart,
    records.Migration: records.MigrateStart,
    records.Stall: records.QueueEvict,
}


def lanes_for(kinds: Collection[type[Record]] | None) -> list[Lane]:
    """Return the lanes that carry these events, or the events of these spans."""
    if kinds is None:
        return list(LANES)
    wanted = {_SPANS.get(kind, kind) for kind in kinds}
    strays = wanted.difference(*(lane.kinds for lane in LANES), [records.Dropped])
    if strays:
        names = ", ".join(sorted(getattr(kind, "kind", repr(kind)) for kind in strays))
        raise ValueError(f"not among the driver's events or their spans: {names}")
    return [lane for lane in LANES if wanted.intersection(lane.kinds)]


@contextlib.contextmanager
def opened() -> Iterator[int]:
    """Open /dev/kfd. This makes the caller a GPU process until it exits, whatever it closes."""
    device = forks.private(os.open(PATH, os.O_RDWR | os.O_CLOEXEC))
    try:
        yield device
    finally:
        forks.close(device)


def version(device: int) -> tuple[int, int]:
    """Return the major and minor version of the driver's interface."""
    major, minor = struct.unpack("II", fcntl.ioctl(device, GET_VERSION, bytes(8)))
    return major, minor


def driver_version() -> tuple[int, int]:
    """Open /dev/kfd, and return its `version`."""
    with opened() as device:
        return version(device)


def open_events(device: int, gpu_id: int) -> int:
    """Return a new descriptor for one GPU's events. It gets none until `enable` is called."""
    fd: int = struct.unpack("II", fcntl.ioctl(device, SMI_EVENTS, struct.pack("II", gpu_id, 0)))[1]
    os.set_inheritable(fd, False)  # the driver leaves it open across exec
    return fd


def enable(fd: int, mask: int, *, all_processes: bool = False) -> None:
    """Choose a descriptor's events. `all_processes` has effect only with CAP_SYS_ADMIN."""
    if all_processes:
        mask |= ALL_PROCESSES
    os.write(fd, struct.pack("Q", mask))


def open_error(error: OSError, what: str = f"cannot use {PATH}") -> UnavailableError:
    """Explain why /dev/kfd did not open, with the next step as the `remedy`."""
    remedy = None
    if error.errno == errno.EACCES:
        group = "render"
        with contextlib.suppress(OSError, KeyError):
            group = grp.getgrgid(os.stat(PATH).st_gid).gr_name
        remedy = f"join its group (sudo usermod -aG {group} $USER) and log in again"
    elif error.errno in (errno.ENOENT, errno.EPERM):
        remedy = "in a container, add --device /dev/kfd --device /dev/dri"
    elif error.errno in (errno.EAGAIN, errno.EINVAL):
        remedy = "a GPU may be in a reset or suspended, so try again"
    return from_os_error(UnavailableError, what, error, remedy=remedy)


def refusal(error: OSError) -> str:
    """Return `open_error` as one line of text."""
    return str(open_error(error))
