"""What a simulated GPU does, as a script of moments.

Each of the driver's events is kept as the very line that the driver would write, so a simulated
trace goes through the same decoder and pairer as a real one.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from tracer.records import (
    HostActivity,
    KernelLog,
    Mapping,
    Mark,
    Record,
    ResetEnd,
    ResetStart,
    VmFault,
)
from tracer.records.header import Gpu
from tracer.text import MICROSECOND_NS, MILLISECOND_NS, SECOND_NS

GPUS = tuple(
    Gpu(gpu_id=gpu_id, name="simulated", architecture="gfx90a", has_svm=True, simulated=True)
    for gpu_id in (1001, 1002)
)
PAGE_SIZE = 4096

# The driver's number for each kind of line, and for each trigger.
_MIGRATE_START, _MIGRATE_END, _FAULT_START, _FAULT_END, _EVICT, _RESTORE = "56789a"
_BY_GPU_FAULT, _BY_CPU_FAULT = 1, 2
_EVICTION_TRIGGERS = {"svm": 0, "userptr": 1, "ttm": 2, "suspend": 3}
_NO_LOCATION = "ffffffff:ffffffff"

# The memory that faults and migrates.
_FIRST_PAGE, _PAGES = 0x7F3A1C200, 512
_ROUND_TRIP_NS = 15 * MILLISECOND_NS


class Moment(NamedTuple):
    """One thing that happens. `make(time_ns, pid)` returns a record or a line of the driver's."""

    offset_ns: int
    make: Callable[[int, int], Record | str]


class Story:
    """A script for `SimulatedGpu`. Each method adds to its end, and returns it for chaining.

        story = Story().wait(1).stall(5).vm_fault().reset()

    Times are in seconds. It all happens to the traced process, or else to ours.
    """

    def __init__(self) -> None:
        self._moments: list[Moment] = []
        self._length_ns = 0

    def wait(self, seconds: float) -> Self:
        """Let time pass in which nothing happens."""
        self._length_ns += _nanoseconds(seconds)
        return self

    def stall(
        self,
        seconds: float,
        *,
        trigger: str = "userptr",
        retries: int = 0,
        vmstat: dict[str, int] | None = None,
    ) -> Self:
        """Stop the process's queues on both GPUs for this long.

        `trigger` is "userptr", "svm", "ttm" or "suspend", and `retries` is how often the restore is
        put off. `vmstat` is what the host's memory counters rise by as the stall begins.
        """
        if trigger not in _EVICTION_TRIGGERS:
            raise ValueError(f"{trigger!r} is not one of {', '.join(_EVICTION_TRIGGERS)}")
        if retries < 0:
            raise ValueError("a stall cannot have fewer than 0 retries")
        length_ns = _nanoseconds(seconds)
        for gpu in GPUS:
            self._line(0, _EVICT, f"{gpu.gpu_id:x} {_EVICTION_TRIGGERS[trigger]}")
            for retry in range(1, retries + 1):
                self._line(length_ns * retry // (retries + 1), _RESTORE, f"{gpu.gpu_id:x} R")
            self._line(length_ns, _RESTORE, f"{gpu.gpu_id:x} 0")
        if vmstat:
            reading_ns = min(50 * MILLISECOND_NS, length_ns)
            self._record(reading_ns, HostActivity, interval_ns=2 * reading_ns, vmstat=dict(vmstat))
        self._length_ns += length_ns
        return self

    def ping_pong(self, round_trips: int = 40) -> Self:
        """Have a GPU and the CPU take turns to fault on the same 2 MiB, 15 ms to a round trip."""
        gpu = f"{GPUS[0].gpu_id:x}"
        block = f"@{_FIRST_PAGE:x}({_PAGES:x})"
        self._add(
            0,
            lambda time_ns, pid: Mapping(
                time_ns=time_ns,
                pid=pid,
                address=_FIRST_PAGE * PAGE_SIZE,
                size_bytes=_PAGES * PAGE_SIZE,
                path="[simulated]",
            ),
        )
        for trip in range(round_trips):
            page = f"@{_FIRST_PAGE + trip % _PAGES:x}({gpu})"
            # The time that a migration takes varies a little, as a real one's would.
            took_ns = (380 + trip * 37 % 90) * MICROSECOND_NS
            back_ns = 7 * MILLISECOND_NS
            there, back = f"{block} 0->{gpu}", f"{block} {gpu}->0"
            self._line(0, _FAULT_START, f"{page} W")
            self._line(
                20 * MICROSECOND_NS, _MIGRATE_START, f"{there} {_NO_LOCATION} {_BY_GPU_FAULT}"
            )
            self._line(took_ns, _MIGRATE_END, f"{there} {_BY_GPU_FAULT} 0")
            self._line(took_ns + 45 * MICROSECOND_NS, _FAULT_END, f"{page} M")
            self._line(back_ns, _MIGRATE_START, f"{back} {_NO_LOCATION} {_BY_CPU_FAULT}")
            self._line(back_ns + took_ns, _MIGRATE_END, f"{back} {_BY_CPU_FAULT} 0")
            self._length_ns += _ROUND_TRIP_NS
        return self

    def vm_fault(self) -> Self:
        """Have the first GPU make a forbidden memory access."""
        gpu_id = GPUS[0].gpu_id
        self._add(
            0,
            lambda time_ns, pid: VmFault(time_ns=time_ns, gpu_id=gpu_id, tid=pid, name="simulated"),
        )
        return self

    def reset(self, seconds: float = 1.0, *, recovers: bool = True) -> Self:
        """Reset the first GPU, which comes back after this long if it `recovers`."""
        length_ns = _nanoseconds(seconds)
        # The count of moments so far serves as the reset's sequence number.
        fields = {"gpu_id": GPUS[0].gpu_id, "sequence": len(self._moments), "cause": "simulated"}
        self._record(0, ResetStart, **fields)
        if recovers:
            self._record(length_ns, ResetEnd, **fields)
        self._length_ns += length_ns
        return self

    def kernel_log(self, text: str) -> Self:
        """Put a line in the kernel log."""
        self._record(0, KernelLog, text=text)
        return self

    def mark(self, name: str, during: "Story | float", /, **values: object) -> Self:
        """Add a step or request, as `tracer.mark` would: so many seconds, or around a story."""
        inside = during if isinstance(during, Story) else Story().wait(during)
        length_ns = inside._length_ns
        for moment in list(inside._moments):
            self._add(moment.offset_ns, moment.make)
        self._add(
            length_ns,
            lambda end_ns, pid: Mark(
                time_ns=end_ns - length_ns,
                pid=pid,
                tid=pid,
                name=name,
                duration_ns=length_ns,
                outcome="complete",
                values=values,
            ),
        )
        self._length_ns += length_ns
        return self

    def _add(self, after_ns: int, make: Callable[[int, int], Record | str]) -> None:
        self._moments.append(Moment(self._length_ns + after_ns, make))

    def _line(self, after_ns: int, number: str, rest: str) -> None:
        self._add(after_ns, lambda time_ns, pid: f"{number} {time_ns} -{pid} {rest}\n")

    def _record(self, after_ns: int, kind: type[Record], **fields: Any) -> None:
        self._add(after_ns, lambda time_ns, pid: kind(time_ns=time_ns, **fields))


def length_ns(story: Story) -> int:
    """Return how long a story takes."""
    return story._length_ns


def tell(story: Story, pid: int, start_ns: int) -> Iterator[tuple[int, Record | str]]:
    """Yield each record or line of a story that begins at `start_ns`, with its time, in order."""
    for moment in sorted(story._moments, key=lambda moment: moment.offset_ns):
        time_ns = start_ns + moment.offset_ns
        yield time_ns, moment.make(time_ns, pid)


def demo_story() -> Story:
    """Return the default story: a ping-pong, then a stall while the host compacts memory."""
    compaction = {"compact_stall": 12, "pgmigrate_success": 41_000}
    return Story().ping_pong(40).wait(0.1).stall(1.2, retries=2, vmstat=compaction).wait(0.1)


def _nanoseconds(seconds: float) -> int:
    if not 0 <= seconds < 10**9:
        raise ValueError(f"{seconds} is not a length of time in seconds")
    return round(seconds * SECOND_NS)
