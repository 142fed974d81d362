"""/dev/kfd: its two ioctls, and which events go on which descriptor."""

import contextlib
import errno
import fcntl
import os
import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tracer import records
from tracer.errors import remedy
from tracer.records import Record

PATH = "/dev/kfd"
GET_VERSION = 0x40084B01 if os.uname().machine.startswith("ppc") else 0x80084B01
SMI_EVENTS = 0xC0084B1F
ALL_PROCESSES = 1 << 63
_DROPPED = 1 << 13
_FUTURE_IDS = (1 << 63) - (1 << 14)


class Lane(NamedTuple):
    """The events that share one descriptor, and so one of the driver's small queues."""

    mask: int
    kinds: tuple[type[Record], ...]
    busy: bool = False  # it can storm
    named: bool = False  # its lines end in a task's name, which may hold anything


def _bits(*ids: int) -> int:
    return sum(1 << number - 1 for number in ids)


# A start shares its lane with its end, which keeps them in order. A storm cannot push out what is
# in another lane, and a name cannot pass for another kind of line where only one kind is expected.
LANES = (
    Lane(_bits(7, 8) | _DROPPED, (records.FaultStart, records.FaultEnd), busy=True),
    Lane(_bits(5, 6) | _DROPPED, (records.MigrateStart, records.MigrateEnd), busy=True),
    Lane(_bits(11) | _DROPPED | _FUTURE_IDS, (records.Unmap,), busy=True),
    Lane(_bits(9, 10) | _DROPPED, (records.QueueEvict, records.QueueRestore), busy=True),
    Lane(_bits(2, 3, 4) | _DROPPED, (records.Throttle, records.ResetStart, records.ResetEnd)),
    Lane(_bits(1), (records.VmFault,), named=True),
    Lane(_bits(12), (records.ProcessStart,), named=True),
    Lane(_bits(13), (records.ProcessEnd,), named=True),
)
DEVICE_LANE = LANES[4]  # these reach every descriptor, whoever opened it
_SPANS: dict[type[Record], type[Record]] = {
    records.PageFault: records.FaultStart,
    records.Migration: records.MigrateStart,
    records.Stall: records.QueueEvict,
}


def lanes_for(kinds: Collection[type[Record]] | None) -> list[Lane]:
    """The lanes that carry these events, or the events of these spans."""
    if kinds is None:
        return list(LANES)
    wanted = {_SPANS.get(kind, kind) for kind in kinds}
    if strays := wanted.difference(*(lane.kinds for lane in LANES), [records.Dropped]):
        names = ", ".join(sorted(getattr(kind, "kind", repr(kind)) for kind in strays))
        raise ValueError(f"not among the driver's events or their spans: {names}")
    return [lane for lane in LANES if wanted.intersection(lane.kinds)]


@contextlib.contextmanager
def opened() -> Iterator[int]:
    """This makes the caller a GPU process until it exits, whatever it closes."""
    device = os.open(PATH, os.O_RDWR | os.O_CLOEXEC)
    try:
        yield device
    finally:
        os.close(device)


def version(device: int) -> tuple[int, int]:
    major, minor = struct.unpack("II", fcntl.ioctl(device, GET_VERSION, bytes(8)))
    return major, minor


def driver_version() -> tuple[int, int]:
    with opened() as device:
        return version(device)


def open_events(device: int, gpu_id: int) -> int:
    fd: int = struct.unpack("II", fcntl.ioctl(device, SMI_EVENTS, struct.pack("II", gpu_id, 0)))[1]
    os.set_inheritable(fd, False)  # the driver leaves it open across exec
    return fd


def enable(fd: int, mask: int) -> None:
    os.write(fd, struct.pack("Q", mask))


def refusal(error: OSError) -> str:
    """Why /dev/kfd did not open, and the next step."""
    if error.errno == errno.EACCES:
        import grp

        group = "render"
        with contextlib.suppress(OSError, KeyError):
            group = grp.getgrgid(os.stat(PATH).st_gid).gr_name
        step = f"join its group (sudo usermod -aG {group} $USER) and log in again"
    elif error.errno in (errno.ENOENT, errno.EPERM):
        step = "in a container, add --device /dev/kfd --device /dev/dri"
    elif error.errno in (errno.EAGAIN, errno.EINVAL):
        step = "a GPU may be in a reset or suspended, so try again"
    else:
        return f"cannot use {PATH}: {remedy(error)}"
    return f"cannot use {PATH}: {error.strerror}; {step}"
