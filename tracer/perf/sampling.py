"""Sampled events and their rings: opening, draining and accounting for loss. It never waits.

Each event has a ring on each CPU, which its threads share. Mappings and task names come through
rings of their own, so a storm of samples cannot push them out and each loss has one kind.
"""

import contextlib
import errno
import mmap
import select
import time
from collections.abc import Sequence
from typing import NamedTuple

from tracer.clock import now_ns
from tracer.errors import UnavailableError, from_os_error
from tracer.files import forks
from tracer.perf import decoder, events, pmus, refusals, syscall, tasks
from tracer.perf.descriptors import Descriptors, Opened, Scope
from tracer.perf.events import Event, Group
from tracer.perf.ring import Ring
from tracer.perf.tracepoints import Format
from tracer.records import Mapping, Record, TaskName
from tracer.records.batch import Batch
from tracer.records.table import Table

DEFAULT_FREQUENCY_HZ = 1000
# Rings are locked memory, so with many CPUs and events each gets less.
MIN_RING, MAX_RING, ALL_RINGS = 256 << 10, 4 << 20, 64 << 20
MAX_CHANGES_RING = 1 << 20
# A record's size is a 16-bit number. A ring with less room than this may have refused one.
_LARGEST_RECORD = 1 << 16
# Samples that are decoded one by one come in small helpings, since the driver's readers must wait.
_SLOW_WATERMARK = 64 << 10
_PRECISION = 3 * syscall.PRECISE  # both bits of the level
# A smaller change in the difference between the two clocks is only an error of measurement.
_LEAST_SUSPEND_NS = 10**6

# The "dummy" event, which counts nothing.
_CHANGES = Event("mappings", events.SOFTWARE, 9, flags=syscall.USER_ONLY, has_levels=True)
_CHANGES_FLAGS = syscall.MMAP | syscall.MMAP2 | syscall.MMAP_DATA | syscall.TASK
_CHANGES_FLAGS |= syscall.COMM | syscall.COMM_EXEC


def with_default_rate(event: Event) -> Event:
    """Give a rate to an event that has none: a frequency to clocks and hardware, else every hit."""
    if event.period or event.frequency_hz:
        return event
    if event.type in (events.SOFTWARE, events.TRACEPOINT) and not event.is_software(*events.CLOCKS):
        return event._replace(period=1)
    allowed = refusals.sysctl("perf_event_max_sample_rate") or DEFAULT_FREQUENCY_HZ
    return event._replace(frequency_hz=min(DEFAULT_FREQUENCY_HZ, allowed))


def suspended_ns() -> int:
    """Return how far CLOCK_BOOTTIME is ahead of CLOCK_MONOTONIC: 0 until the first suspend."""
    # Of three tries, trust the one that was interrupted least.
    readings = [(time.monotonic_ns(), now_ns(), time.monotonic_ns()) for _ in range(3)]
    before, boot, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return 0 if boot <= after else boot - (before + after) // 2


class _Stream(NamedTuple):
    ring: Ring
    decoder: decoder.Decoder
    fds: list[int]
    is_monotonic: bool


class Sampling:
    """Events with rings, opened and stopped. The owner calls `close`.

    `wakeups` becomes readable when a ring is filling. `ring_bytes` is what each event's rings
    have, which is less than `wanted_bytes` if that much memory may not be locked.
    """

    def __init__(
        self, groups: Sequence[Group], scope: Scope, *, callchain: bool, ring_bytes: int | None
    ) -> None:
        self.names = tasks.Names()
        self._callchain = callchain
        self._events = [event.name for group in groups for event in group]
        # Only what cannot fire in an NMI may use BOOTTIME, and a group has one clock.
        self._monotonic = {
            event.name
            for group in groups
            if any(member.type != events.SOFTWARE for member in group)
            for event in group
        }
        self._suspended_ns = suspended_ns()
        self._streams: list[_Stream] = []
        self._stack = contextlib.ExitStack()
        # From Linux 6.0 and 5.12, and backported.
        self._read_format = _if_known(syscall.Mode(read_format=syscall.READ_LOST)).read_format
        self._build_id = _if_known(syscall.Mode(flags=syscall.BUILD_ID)).flags
        self._maybe_full: set[Ring] = set()
        share = ALL_RINGS // (len(self._events) * len(pmus.online_cpus()))
        self.wanted_bytes = ring_bytes or min(max(_floor(share), MIN_RING), MAX_RING)
        self.ring_bytes = self.wanted_bytes
        while not self._open([*groups, (_CHANGES,)], scope):
            self.ring_bytes //= 2

    def _open(self, groups: Sequence[Group], scope: Scope) -> bool:
        """Open the events and map their rings. Return False if smaller rings may fit.

        Everything is then closed again, because a ring's watermark is fixed by the open.
        """
        try:
            self.descriptors = Descriptors(groups, scope, self._mode, sampling=True)
            self._stack.callback(self.descriptors.close)
            self.wakeups = self._stack.enter_context(select.epoll())
            self._stack.callback(forks.forget, forks.private(self.wakeups.fileno()))
            for opened in self.descriptors.opened:
                self._map(opened)
        except BaseException as error:
            self.close()
            if not isinstance(error, OSError):
                raise
            if error.errno not in (errno.EPERM, errno.ENOMEM):
                raise from_os_error(UnavailableError, "cannot map perf's rings", error) from error
            if self.ring_bytes <= mmap.PAGESIZE:
                raise refusals.RefusedError(
                    "cannot map perf's rings", refusals.NO_MEMORY
                ) from error
            return False
        return True

    def _size(self, event: Event) -> int:
        if event is not _CHANGES:
            return self.ring_bytes
        return min(max(self.ring_bytes // 4, mmap.PAGESIZE), MAX_CHANGES_RING)

    def _sample_type(self, event: Event) -> int:
        chosen = decoder.BASE
        if self._callchain and event is not _CHANGES:
            chosen |= syscall.CALLCHAIN
        is_precise = event.flags & _PRECISION or event.pmu == "ibs_op"
        if event.is_software(*events.FAULTS) or is_precise:
            chosen |= syscall.ADDR
        if event.tracepoint:
            # Without PERIOD, one that counts nanoseconds would be sampled once for each of them.
            chosen |= syscall.RAW | (syscall.PERIOD if event.period == 1 else 0)
        return chosen

    def _mode(self, event: Event) -> syscall.Mode:
        flags = syscall.SAMPLE_ID_ALL | syscall.USE_CLOCKID | syscall.WATERMARK
        if event is _CHANGES:
            flags |= _CHANGES_FLAGS | self._build_id
        # Several wakeups come before a ring is full, so a missed one costs nothing.
        watermark = self._size(event) // 4
        if self._sample_type(event) & (syscall.CALLCHAIN | syscall.RAW):
            watermark = min(watermark, _SLOW_WATERMARK)
        return syscall.Mode(
            flags=flags | (syscall.FREQ if event.frequency_hz else 0),
            read_format=self._read_format,
            sample_type=self._sample_type(event),
            period=event.frequency_hz or event.period or 1,
            watermark=watermark,
            clock=time.CLOCK_MONOTONIC if event.name in self._monotonic else time.CLOCK_BOOTTIME,
        )

    def _layout(self, event: Event) -> decoder.Layout:
        if event is _CHANGES:
            return decoder.Layout((), 0, decoder.BASE, kinds=(Mapping.kind, TaskName.kind))
        return decoder.Layout(
            self._events,
            self._events.index(event.name),
            self._sample_type(event),
            zero_is_address=event.is_software(*events.FAULTS),
            format=Format.of(event.tracepoint) if event.tracepoint else None,
        )

    def _map(self, opened: Opened) -> None:
        layout = self._layout(opened.event)
        by_cpu: dict[int, list[int]] = {}
        for cpu, fd in zip(opened.cpus, opened.fds, strict=True):
            by_cpu.setdefault(cpu, []).append(fd)
        for cpu, fds in by_cpu.items():
            ring = Ring(fds[0], self._size(opened.event))
            self._stack.callback(ring.close)
            for fd in fds[1:]:
                syscall.control(fd, syscall.SET_OUTPUT, fds[0])
            for fd in fds:  # any one of the threads may be the last to exit
                self.wakeups.register(fd, select.EPOLLIN)
            is_monotonic = opened.event.name in self._monotonic
            self._streams.append(_Stream(ring, decoder.Decoder(layout, cpu), fds, is_monotonic))

    def start_changes(self) -> None:
        """Follow mappings and names. What is read from /proc after this leaves no gap."""
        self.descriptors.enable(self.descriptors.opened[-1:])

    def start(self) -> None:
        self.descriptors.enable()

    def drain(self) -> Batch:
        """Empty the rings: changes and losses come in time order, then each ring's samples."""
        # A thread that has exited reports POLLHUP for ever, which would leave us spinning.
        for fd, state in self.wakeups.poll(0):
            if state & ~select.EPOLLIN:
                self.wakeups.unregister(fd)
        if self._monotonic:
            suspended = suspended_ns()
            if abs(suspended - self._suspended_ns) > _LEAST_SUSPEND_NS:
                self._suspended_ns = suspended
        samples: list[Table] = []
        changes: list[Record | decoder.Fork] = []
        for stream in self._streams:
            data = stream.ring.take()
            if data:
                self._maybe_full.discard(stream.ring)
                if stream.ring.size - len(data) < min(_LARGEST_RECORD, stream.ring.size // 2):
                    self._maybe_full.add(stream.ring)
                offset_ns = self._suspended_ns if stream.is_monotonic else 0
                found = stream.decoder.decode(data, now_ns(), offset_ns)
                changes += [*found.others, *found.forks]
                if found.samples:
                    samples.append(found.samples)
        batch = Batch(self.names.follow(changes))
        if not samples:
            return batch
        return Batch.join([batch, Batch.from_tables([Table.join(samples)])])

    def finish(self) -> Batch:
        """Stop, and drain once more.

        A ring reports a loss only before its next record, so the last loss has to be asked for.
        """
        self.descriptors.disable()
        last, losses = self.drain(), []
        for stream in self._streams:
            readings = [syscall.read(fd) for fd in stream.fds]
            if not all(readings):  # it is pinned, and has lost its counter
                losses.append(stream.decoder.gap(now_ns(), None))
            elif self._read_format:
                untold = sum(lost for _, lost in readings) - stream.decoder.lost
                if untold > 0:
                    losses.append(stream.decoder.gap(now_ns(), untold))
            elif stream.ring in self._maybe_full:
                losses.append(stream.decoder.gap(now_ns(), None))
        return Batch.join([last, Batch(losses)])

    def close(self) -> None:
        self._streams = []
        self._stack.close()


def _floor(size: int) -> int:
    """Return the power of two at or below `size`."""
    return 1 << max(size.bit_length() - 1, 0)


def _if_known(mode: syscall.Mode) -> syscall.Mode:
    """Return a mode if this kernel knows all of its bits, and else one with none."""
    return mode if syscall.can_open(_CHANGES, mode) else syscall.Mode()
