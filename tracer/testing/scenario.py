"""The story that the simulated GPUs tell, as the driver's own lines: a ping-pong, then a stall."""

from collections.abc import Iterator

from tracer.records import HostActivity, Mapping, Record
from tracer.records.header import Gpu

GPUS = tuple(
    Gpu(gpu_id=gpu_id, name="simulated", architecture="gfx90a", has_svm=True, simulated=True)
    for gpu_id in (1001, 1002)
)
PAGE_SIZE = 4096
ROUND_TRIPS = 40
_PAGE, _PAGES = 0x7F3A1C200, 512
_US, _MS = 10**3, 10**6


def context(pid: int, start_ns: int) -> list[tuple[int, Record]]:
    """The memory that bounces, and the compaction that causes the stall."""
    address, size_bytes = _PAGE * PAGE_SIZE, _PAGES * PAGE_SIZE
    vmstat = {"compact_stall": 12, "pgmigrate_success": 41_000}
    records = [
        Mapping(
            time_ns=start_ns, pid=pid, address=address, size_bytes=size_bytes, path="[simulated]"
        ),
        HostActivity(time_ns=start_ns + 750 * _MS, interval_ns=100 * _MS, vmstat=vmstat),
    ]
    return [(record.time_ns or 0, record) for record in records]


def lines(pid: int, start_ns: int) -> Iterator[tuple[int, str]]:
    """Each line with its time, in order. They span two seconds."""
    gpu, other = (f"{each.gpu_id:x}" for each in GPUS)
    block = f"@{_PAGE:x}({_PAGES:x})"

    def line(after_ns: int, number: str, rest: str) -> tuple[int, str]:
        return start_ns + after_ns, f"{number} {start_ns + after_ns} -{pid} {rest}\n"

    for trip in range(ROUND_TRIPS):
        at = trip * 15 * _MS
        took = (380 + trip * 37 % 90) * _US
        yield line(at, "7", f"@{_PAGE + trip:x}({gpu}) W")
        yield line(at + 20 * _US, "5", f"{block} 0->{gpu} ffffffff:ffffffff 1")
        yield line(at + took, "6", f"{block} 0->{gpu} 1 0")
        yield line(at + took + 45 * _US, "8", f"@{_PAGE + trip:x}({gpu}) M")
        yield line(at + 7 * _MS, "5", f"{block} {gpu}->0 ffffffff:ffffffff 2")
        yield line(at + 7 * _MS + took, "6", f"{block} {gpu}->0 2 0")
    for at, number, flag in (700, "9", "1"), (1100, "a", "R"), (1500, "a", "R"), (1900, "a", "0"):
        yield line(at * _MS, number, f"{gpu} {flag}")
        yield line(at * _MS + 30 * _US, number, f"{other} {flag}")
