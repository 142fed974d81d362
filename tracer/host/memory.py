"""What the host's memory management is doing: /proc/vmstat and memory pressure, as increases."""

import re

from tracer.clock import now_ns
from tracer.host import procfs
from tracer.records import HostActivity

# The counters about pages that move or go away, since that is what stops a GPU's queues.
_COUNTERS = re.compile(
    rb"\n((?:compact_|pgmigrate_|pgscan_|pgsteal_|pgdemote_|allocstall|pswp|zswp|zone_reclaim"
    rb"|thp_(?:migration|collapse|split|swpout|fault)|numa_(?:pte|huge|hint|pages)"
    rb"|pgpromote_success|pgmajfault|oom_kill|drop_pagecache|balloon_inflate|cow_ksm)\w*) (\d+)"
)
_PRESSURE = re.compile(rb"(some|full) .* total=(\d+)")
# Intervals in which nothing rose are joined into one record, up to this length.
QUIET_NS = 10 * 10**9


class Memory:
    """Successive records cover the time since this was made, with no gap and no overlap."""

    def __init__(self, proc: str = "/proc") -> None:
        self._proc = proc
        self._reported_ns = self._read_ns = now_ns()
        self._counters, self._pressure = self._read()
        self.has_vmstat, self.has_pressure = bool(self._counters), bool(self._pressure)

    def _read(self) -> tuple[dict[bytes, bytes], dict[bytes, bytes]]:
        vmstat = procfs.read(f"{self._proc}/vmstat") or b""
        pressure = procfs.read_value(f"{self._proc}/pressure/memory") or b""
        return dict(_COUNTERS.findall(b"\n" + vmstat)), dict(_PRESSURE.findall(pressure))

    def sample(self, *, last: bool = False) -> list[HostActivity]:
        now = now_ns()
        counters, pressure = self._read()
        if not counters:  # out of descriptors, perhaps; the next sample covers this time too
            return []
        pressure = pressure or self._pressure
        rose, waited = _rises(self._counters, counters), _rises(self._pressure, pressure)
        self._counters, self._pressure = counters, pressure
        previous, self._read_ns = self._read_ns, now
        found = []
        if (rose or waited) and previous > self._reported_ns:
            found.append(self._record(previous, {}, {}))
        if rose or waited or last or now - self._reported_ns >= QUIET_NS:
            found.append(self._record(now, rose, waited))
        return found

    def _record(self, end_ns: int, rose: dict[str, int], waited_us: dict[str, int]) -> HostActivity:
        start_ns, self._reported_ns = self._reported_ns, end_ns
        some, full = (
            waited_us.get(name, 0) * 1000 if name.encode() in self._pressure else None
            for name in ("some", "full")
        )
        return HostActivity(
            time_ns=end_ns,
            interval_ns=end_ns - start_ns,
            vmstat=rose,
            pressure_some_ns=some,
            pressure_full_ns=full,
        )


def _rises(before: dict[bytes, bytes], after: dict[bytes, bytes]) -> dict[str, int]:
    return {
        name.decode(): rise
        for name, value in after.items()
        if value != (old := before.get(name, value)) and (rise := int(value) - int(old)) > 0
    }
