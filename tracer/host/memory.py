"""What the host's memory management is doing: /proc/vmstat and memory pressure, as increases."""

import itertools
import re

from tracer.clock import now_ns
from tracer.host import procfs
from tracer.records import HostActivity
from tracer.text import SECOND_NS, decode

# The counters about pages that move or go away, since that is what stops a GPU's queues.
_COUNTERS = re.compile(
    rb"compact_|pgmigrate_|pgscan_|pgsteal_|pgdemote_|allocstall|pswp|zswp|zone_reclaim"
    rb"|thp_(?:migration|collapse|split|swpout|fault)|numa_(?:pte|huge|hint|pages)"
    rb"|pgpromote_success|pgmajfault|oom_kill|drop_pagecache|balloon_inflate|cow_ksm"
)
_PRESSURE = re.compile(rb"(some|full) .* total=(\d+)")
# Intervals in which nothing rose are joined into one record, up to this length.
QUIET_NS = 10 * SECOND_NS


class Memory:
    """Successive records cover the time since this was made, with no gap and no overlap."""

    def __init__(self, proc: str = "/proc") -> None:
        self._proc = proc
        self._reported_ns = self._read_ns = now_ns()
        # The kernel's list never changes, so the pattern is matched against it only once.
        self._is_wanted: list[bool] = []
        self._counters = self._read_counters()
        self._pressure = self._read_pressure()
        self.has_vmstat = bool(self._counters)
        self.has_pressure = bool(self._pressure)

    def sample(self, *, last: bool = False) -> list[HostActivity]:
        """Take a reading, and return the records that it completes. The `last` completes all."""
        now = now_ns()
        counters = self._read_counters()
        if not counters:  # out of descriptors, perhaps; the next sample covers this time too
            return []
        pressure = self._read_pressure() or self._pressure
        rose = _rises(_only_in(self._counters, counters), _only_in(counters, self._counters))
        waited_us = _rises(self._pressure, pressure)
        self._counters, self._pressure = counters, pressure
        previous_ns, self._read_ns = self._read_ns, now
        was_active = bool(rose or waited_us)
        found = []
        if was_active and previous_ns > self._reported_ns:  # the quiet time before it
            found.append(self._record(previous_ns, {}, {}))
        if was_active or last or now - self._reported_ns >= QUIET_NS:
            found.append(self._record(now, rose, waited_us))
        return found

    def _read_counters(self) -> list[bytes]:
        """Return the lines of the counters that matter. Few change, so they are not parsed yet."""
        lines = (procfs.read(f"{self._proc}/vmstat") or b"").splitlines()
        if len(lines) != len(self._is_wanted):
            self._is_wanted = [bool(_COUNTERS.match(line)) for line in lines]
        return list(itertools.compress(lines, self._is_wanted))

    def _read_pressure(self) -> dict[bytes, bytes]:
        return dict(_PRESSURE.findall(procfs.read_value(f"{self._proc}/pressure/memory") or b""))

    def _record(self, end_ns: int, rose: dict[str, int], waited_us: dict[str, int]) -> HostActivity:
        start_ns, self._reported_ns = self._reported_ns, end_ns
        return HostActivity(
            time_ns=end_ns,
            interval_ns=end_ns - start_ns,
            vmstat=rose,
            pressure_some_ns=self._pressure_ns("some", waited_us),
            pressure_full_ns=self._pressure_ns("full", waited_us),
        )

    def _pressure_ns(self, name: str, waited_us: dict[str, int]) -> int | None:
        if name.encode() not in self._pressure:
            return None
        return waited_us.get(name, 0) * 1000


def _only_in(lines: list[bytes], others: list[bytes]) -> dict[bytes, bytes]:
    """Return the name and the value of each line that is not among the others."""
    if lines == others:
        return {}
    known = set(others)
    parts = (line.partition(b" ") for line in lines if line not in known)
    return {name: value for name, _, value in parts}


def _rises(before: dict[bytes, bytes], after: dict[bytes, bytes]) -> dict[str, int]:
    """Return by how much each counter rose."""
    rises = {}
    for name, value in after.items():
        old = before.get(name, value)
        if value != old and value.isdigit() and old.isdigit() and int(value) > int(old):
            rises[decode(name)] = int(value) - int(old)
    return rises
