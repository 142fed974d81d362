"""Reading opened counters as `Counter` records."""

from collections import Counter as Tally
from collections.abc import Sequence
from typing import NamedTuple

from tracer.clock import now_ns
from tracer.errors import UnavailableError, from_os_error
from tracer.perf import pmus, refusals, syscall
from tracer.perf.descriptors import Descriptors, Opened, Scope
from tracer.perf.events import Event, Group
from tracer.records import Counter

_MODE = syscall.Mode(read_format=syscall.READ_TIMES)


class _Totals(NamedTuple):
    """An event's running totals, summed over its descriptors."""

    value: int = 0
    enabled_ns: int = 0
    running_ns: int = 0


def _difference(value: int, earlier: int) -> int:
    """Subtract two readings of a 64-bit counter, which may have wrapped between them."""
    return (value - earlier + (1 << 63)) % (1 << 64) - (1 << 63)


def check_limits(groups: Sequence[Group]) -> None:
    """Refuse more counters that must run together than their hardware is known to have."""
    pinned = [event for group in groups if group[0].flags & syscall.PINNED for event in group]
    for together in *groups, pinned:
        matches = (pmus.AMDGPU.fullmatch(event.pmu) for event in together)
        cards = Tally(match[1] for match in matches if match)
        for card, count in cards.items():
            if count > pmus.AMDGPU_COUNTERS:
                raise ValueError(
                    f"amdgpu_{card} can run {pmus.AMDGPU_COUNTERS} counters at once, not {count}: "
                    "name fewer, or let them take turns, neither pinned nor grouped"
                )


def taken(event: Event) -> UnavailableError:
    """Build the error for a pinned event that has no counter."""
    reason = refusals.Reason(
        f"it is pinned, and the {event.pmu} PMU's counters are taken",
        "stop the other profiler, pin fewer, or let them take turns",
    )
    return refusals.refusal(event, reason)


class Counting:
    """Counters, opened and stopped. The owner calls `close`.

    `evicted` has the pinned events that the last `read` found to have lost their counters.
    """

    def __init__(self, groups: Sequence[Group], scope: Scope) -> None:
        self.descriptors = Descriptors(groups, scope, lambda event: _MODE)
        self.evicted: list[Event] = []
        self.running = False
        self._has_run = False
        self._last: dict[str, _Totals] = {}

    def start(self) -> None:
        """Start all of them or none."""
        self.descriptors.enable()
        self.running = True
        try:
            # The kernel does not refuse a pinned event. It only gives nothing to read.
            for opened in self.descriptors.opened:
                if opened.event.flags & syscall.PINNED and self._totals(opened) is None:
                    raise taken(opened.event)
        except BaseException:
            self.stop()
            raise
        self._has_run = True

    def stop(self) -> None:
        self.running = False
        self.descriptors.disable()

    def close(self) -> None:
        self.running = False
        self.descriptors.close()

    def _totals(self, opened: Opened) -> _Totals | None:
        """Read an event, or return None if it is pinned and has lost its counter."""
        # The IOMMU's driver adds the whole hardware count at each read of a running event, and
        # zeroes it only at a start. A stopped event is read once, by the stop.
        pause = self.running and pmus.IOMMU.fullmatch(opened.event.pmu)
        value = enabled_ns = running_ns = 0
        try:
            for fd in opened.fds:
                if pause:
                    syscall.control(fd, syscall.DISABLE)
                words = syscall.read(fd)
                if not words:
                    return None
                if pause:
                    syscall.control(fd, syscall.ENABLE)
                value += words[0]
                enabled_ns += words[1]
                running_ns += words[2]
        except OSError as error:
            what = f"cannot read {opened.event.name}"
            raise from_os_error(UnavailableError, what, error) from error
        return _Totals(value % (1 << 64), enabled_ns, running_ns)

    def read(self) -> list[Counter]:
        """Return each counter, summed over its threads or CPUs."""
        self.evicted = []
        time_ns = now_ns()
        return [self._reading(opened, time_ns) for opened in self.descriptors.opened]

    def _reading(self, opened: Opened, time_ns: int) -> Counter:
        event = opened.event
        value = delta = enabled_ns = running_ns = None
        totals = self._totals(opened)
        if totals is None:
            self.evicted.append(event)
        else:
            before = self._last.get(event.name, _Totals())
            self._last[event.name] = totals
            _, enabled_ns, running_ns = totals
            # Neither time moves while a process sleeps, and then 0 is the true count.
            if self._has_run and (running_ns or not enabled_ns):
                value = totals.value
                if running_ns > before.running_ns or enabled_ns == before.enabled_ns:
                    delta = _difference(value, before.value)
        return Counter(
            time_ns=time_ns,
            name=event.name,
            value=value,
            delta=delta,
            enabled_ns=enabled_ns,
            running_ns=running_ns,
            scale=event.scale,
            unit=event.unit,
        )
