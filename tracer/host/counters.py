"""The driver's per-process counters in sysfs, which any user may read.

`sdma_*` and `cu_occupancy` are left alone: reading either one queries the GPU.
"""

import os

from tracer.clock import now_ns
from tracer.host import procfs
from tracer.records import ProcessCounters

KFD_PROC = "/sys/class/kfd/kfd/proc"
# A process has a folder for every GPU that it may use, and mostly uses one. So a sweep reads the
# GPUs that are in use, and asks only this many of the others, in turn, whether they hold VRAM.
PROBES = 4

_Values = tuple[int | None, ...]


def gpu_processes() -> set[int] | None:
    """Every process that has opened /dev/kfd, by its pid on the host, or None if unknown."""
    try:
        return {int(name) for name in os.listdir(KFD_PROC) if name.isdecimal()}
    except OSError:
        return None


class DriverCounters:
    """One process's counters. A reading gives records only for the GPUs where they changed."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._values: dict[int, _Values] = {}
        self._turn = 0

    def forget(self) -> None:
        """Make the next reading give every GPU again."""
        self._values = {}

    def read(self, pid: int, *, everything: bool = False) -> list[ProcessCounters]:
        found = []
        for gpu_id in self._all() if everything or not self._values else self._likely():
            values, old = self._read_gpu(gpu_id), self._values.get(gpu_id)
            # Files go one by one at an exit, and half a reading would hide the last whole one.
            if values == old or values.count(None) > (old.count(None) if old else len(values) - 1):
                continue
            self._values[gpu_id] = values
            evicted_ms, faults, pages_in, pages_out, vram_bytes = values
            found.append(
                ProcessCounters(
                    time_ns=now_ns(),
                    pid=pid,
                    gpu_id=gpu_id,
                    evicted_ms=evicted_ms,
                    faults=faults,
                    pages_in=pages_in,
                    pages_out=pages_out,
                    vram_bytes=vram_bytes,
                )
            )
        return found

    def _all(self) -> list[int]:
        names = (name.partition("_") for name in procfs.listing(self._folder))
        ids = {int(id_) for kind, _, id_ in names if kind in ("vram", "stats") and id_.isdecimal()}
        return sorted(gpu_id for gpu_id in ids if gpu_id < 2**32 - 1)

    def _likely(self) -> list[int]:
        # `evicted_ms` rises on unused GPUs too, so it is no sign of use.
        used = [gpu_id for gpu_id, values in self._values.items() if any(values[1:])]
        others = [gpu_id for gpu_id, values in self._values.items() if not any(values[1:])]
        if len(others) <= 2:
            return used + others
        start = self._turn * PROBES % len(others)
        self._turn += 1
        probed = (others[start:] + others[:start])[:PROBES]
        # One is read in full, for a process that faults on a GPU where it holds no VRAM.
        whole = others[self._turn % len(others)]
        holding = [gpu for gpu in probed if procfs.read_number(f"{self._folder}/vram_{gpu}")]
        return list(dict.fromkeys([*(used or others[:1]), whole, *holding]))

    def _read_gpu(self, gpu_id: int) -> _Values:
        names = (
            f"stats_{gpu_id}/evicted_ms",
            *(f"counters_{gpu_id}/{name}" for name in ("faults", "page_in", "page_out")),
            f"vram_{gpu_id}",
        )
        return tuple(procfs.read_number(f"{self._folder}/{name}") for name in names)
