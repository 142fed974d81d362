"""Opening a probe on every CPU, since the culprit may be any task, and closing it again.

perf's kprobe PMU is the first choice: it needs no tracefs, and nothing outlives the descriptor.
But each descriptor is then a probe of its own, and the kernel takes tens of milliseconds to
remove each, one at a time. So with many CPUs they share one definition, where that is allowed.
"""

import contextlib
import ctypes
import errno
import mmap
import os
from typing import NamedTuple

from tracer.perf import pmus, syscall, tracepoints
from tracer.perf.events import Event
from tracer.perf.probes import definitions
from tracer.perf.ring import Ring

MAX_UNSHARED_CPUS = 8
_SMALLEST_RING = 32 << 10  # room for a few samples with their stacks


class Mapped(NamedTuple):
    """A probe's descriptor on one CPU, with its ring."""

    fd: int
    ring: Ring


def kprobe_type() -> int | None:
    """Return the number of perf's kprobe PMU, or None if this kernel has none."""
    text = pmus.read_text(pmus.SYSFS / "bus/event_source/devices/kprobe/type")
    return int(text) if text else None


class Attacher:
    """Owns the descriptors, rings and definitions of one trace's probes. Failures are OSError.

    `is_slow_to_close` says that there are many CPUs, and that they cannot share a probe.
    """

    def __init__(self, cpus: tuple[int, ...]) -> None:
        self.cpus = cpus
        self.fds: list[int] = []
        self._rings: list[Ring] = []
        self._definitions = definitions.Definitions()
        has_many = len(cpus) > MAX_UNSHARED_CPUS
        self.shares = has_many and definitions.are_possible()
        self.is_slow_to_close = has_many and not self.shares

    def define(self, function: str, fields: str = "") -> Event:
        """Define a probe in tracefs, and return the event that stands for it."""
        return tracepoints.event(self._definitions.add(function, fields))

    def open_function(self, function: str, mode: syscall.Mode) -> list[int]:
        """Open a disabled probe at the start of a kernel function, or of "module:function"."""
        if self.shares:
            return self.open_event(self.define(function), mode)
        pmu_type = kprobe_type()
        if pmu_type is None:
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
        name = ctypes.create_string_buffer(function.encode())
        return self.open_event(Event(function, pmu_type, 0, config1=ctypes.addressof(name)), mode)

    def open_event(self, event: Event, mode: syscall.Mode) -> list[int]:
        """Open a disabled event on every CPU, or on none."""
        attr = syscall.pack(event, mode._replace(flags=mode.flags | syscall.DISABLED))
        fds: list[int] = []
        with contextlib.ExitStack() as undo:
            for cpu in self.cpus:
                fds.append(syscall.open_event(attr, -1, cpu))
                undo.callback(syscall.close, fds[-1])
            undo.pop_all()
        self.fds += fds
        return fds

    def map(self, fds: list[int], size: int, *, overwrite: bool = False) -> list[Mapped]:
        """Give each descriptor a ring: of that size, or smaller if so much may not be locked."""
        mapped: list[Mapped] = []
        try:
            for fd in fds:
                mapped.append(Mapped(fd, Ring(fd, size, overwrite=overwrite)))
        except OSError as error:
            for each in mapped:
                each.ring.close()
            is_too_large = error.errno in (errno.EPERM, errno.ENOMEM)
            if not is_too_large or size <= max(_SMALLEST_RING, mmap.PAGESIZE):
                raise
            return self.map(fds, size // 2, overwrite=overwrite)
        self._rings += (each.ring for each in mapped)
        return mapped

    def discard(self, fds: list[int]) -> None:
        """Close descriptors that have no rings, and turned out to be of no use."""
        for fd in fds:
            self.fds.remove(fd)
            syscall.close(fd)

    def close(self) -> None:
        """Close everything, which can take seconds. Closing again does nothing."""
        while self._rings:
            self._rings.pop().close()
        while self.fds:
            syscall.close(self.fds.pop())
        self._definitions.close()
