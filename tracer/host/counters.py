"""The driver's per-process counters in sysfs, which any user may read.

`sdma_*` and `cu_occupancy` are left alone: reading either one queries the GPU.
"""

import os
from typing import NamedTuple

from tracer.clock import now_ns
from tracer.host import procfs
from tracer.records import ProcessCounters

KFD_PROC = "/sys/class/kfd/kfd/proc"
# A process has a folder for every GPU that it may use, and mostly uses one. So a sweep reads the
# GPUs that are in use, and asks only this many of the others, in turn, whether they hold VRAM.
PROBES = 4
# With no more unused GPUs than this, all are read every time.
_FEW_UNUSED = 2
_MAX_GPU_ID = 2**32 - 2


class _Reading(NamedTuple):
    """One process's counters on one GPU. One whose file is missing is None."""

    evicted_ms: int | None
    faults: int | None
    pages_in: int | None
    pages_out: int | None
    vram_bytes: int | None

    @property
    def shows_use(self) -> bool:
        # `evicted_ms` rises on unused GPUs too, so it is no sign of use.
        return bool(self.faults or self.pages_in or self.pages_out or self.vram_bytes)

    def is_news_after(self, old: "_Reading | None") -> bool:
        if old is None:
            return any(value is not None for value in self)
        # Files go one by one at an exit, and half a reading would hide the last whole one.
        return self != old and self.count(None) <= old.count(None)


def gpu_processes() -> set[int] | None:
    """Return every process that has opened /dev/kfd, by its pid on the host. None if unknown."""
    try:
        return {int(name) for name in os.listdir(KFD_PROC) if name.isdecimal()}
    except OSError:
        return None


class DriverCounters:
    """The counters in one process's `folder`."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._readings: dict[int, _Reading] = {}
        self._turn = 0

    def forget(self) -> None:
        """Make the next reading give every GPU again."""
        self._readings = {}

    def read(self, pid: int, *, everything: bool = False) -> list[ProcessCounters]:
        """Return a record for each GPU where they changed. Only `everything` reads every GPU."""
        found = []
        gpu_ids = self._all_gpus() if everything or not self._readings else self._likely_gpus()
        for gpu_id in gpu_ids:
            reading = self._read_gpu(gpu_id)
            if reading.is_news_after(self._readings.get(gpu_id)):
                self._readings[gpu_id] = reading
                values = reading._asdict()
                found.append(ProcessCounters(time_ns=now_ns(), pid=pid, gpu_id=gpu_id, **values))
        return found

    def _all_gpus(self) -> list[int]:
        gpu_ids = set()
        for name in procfs.listing(self._folder):
            kind, _, number = name.partition("_")
            if kind in ("vram", "stats") and number.isdecimal() and int(number) <= _MAX_GPU_ID:
                gpu_ids.add(int(number))
        return sorted(gpu_ids)

    def _likely_gpus(self) -> list[int]:
        used = [gpu_id for gpu_id, reading in self._readings.items() if reading.shows_use]
        unused = [gpu_id for gpu_id, reading in self._readings.items() if not reading.shows_use]
        if len(unused) <= _FEW_UNUSED:
            return used + unused
        start = self._turn * PROBES % len(unused)
        self._turn += 1
        probed = (unused[start:] + unused[:start])[:PROBES]
        holding = [gpu for gpu in probed if procfs.read_number(f"{self._folder}/vram_{gpu}")]
        # One is read in full, for a process that faults on a GPU where it holds no VRAM.
        in_full = unused[self._turn % len(unused)]
        # With none in use, one is still read every time, for its `evicted_ms`.
        always = used or unused[:1]
        return list(dict.fromkeys([*always, in_full, *holding]))

    def _read_gpu(self, gpu_id: int) -> _Reading:
        folder = self._folder
        return _Reading(
            evicted_ms=procfs.read_number(f"{folder}/stats_{gpu_id}/evicted_ms"),
            faults=procfs.read_number(f"{folder}/counters_{gpu_id}/faults"),
            pages_in=procfs.read_number(f"{folder}/counters_{gpu_id}/page_in"),
            pages_out=procfs.read_number(f"{folder}/counters_{gpu_id}/page_out"),
            vram_bytes=procfs.read_number(f"{folder}/vram_{gpu_id}"),
        )
