"""Who is who: the machines that batches come from, and the processes that held each pid.

Traces from one boot of one host share a clock and its pids, so they share a `Machine`. A pid
changes hands when its holder exits, or when a description gives it another starting time.
"""

from bisect import bisect_right
from collections.abc import Hashable, Iterable
from operator import attrgetter

from tracer import records
from tracer.records.header import Header

NO_TIME = -(2**63)
# The driver's workers may still write a line about a process just after it has gone.
GRACE_NS = 100_000_000
LIFECYCLE = (records.Process, records.ProcessExit, records.ProcessStart, records.ProcessEnd)

_since = attrgetter("since_ns")


class Machine:
    """One boot of one host. `header` is that of its latest batch."""

    def __init__(self, index: int, header: Header) -> None:
        self.index, self.header = index, header
        self.lives: dict[int, list[Life]] = {}


class Life:
    """One process. It holds its pid from `since_ns` until the next holder's."""

    __slots__ = ("description", "exit_ns", "index", "machine", "name", "pid", "since_ns")

    def __init__(self, index: int, machine: Machine, pid: int, since_ns: int) -> None:
        self.index, self.machine, self.pid, self.since_ns = index, machine, pid, since_ns
        self.exit_ns: int | None = None
        self.description: records.Process | None = None
        self.name: str | None = None

    @property
    def start_ns(self) -> int | None:
        return self.description.start_ns if self.description else None


def machine_key(header: Header) -> Hashable:
    if header.host is None:
        return header.trace_id or header
    return header.host, header.boot_id


class Census:
    """Machines and processes are numbered in the order in which they are met."""

    def __init__(self) -> None:
        self.machines: dict[Hashable, Machine] = {}
        self.lives: dict[int, Life] = {}
        self._machines_met = self._lives_met = 0

    def machine(self, header: Header) -> Machine:
        key = machine_key(header)
        if key not in self.machines:
            self.machines[key] = Machine(self._machines_met, header)
            self._machines_met += 1
        self.machines[key].header = header
        return self.machines[key]

    def sole_holder(self, machine: Machine, pid: int, first_ns: int, last_ns: int) -> Life | None:
        """The process, if the pid means the same one between these times."""
        life = self._latest(machine, pid, last_ns)
        if life.exit_ns is not None and last_ns > life.exit_ns + GRACE_NS:
            return None
        return life if life.since_ns <= first_ns else None

    def holder(self, machine: Machine, pid: int, time_ns: int | None) -> Life:
        """The process that a record of this time is about."""
        life = self._latest(machine, pid, time_ns)
        if life.exit_ns is not None and time_ns is not None and time_ns > life.exit_ns + GRACE_NS:
            return self._add(machine, pid, life.exit_ns + GRACE_NS + 1)
        return life

    def learn(self, machine: Machine, found: Iterable[records.Record]) -> None:
        """Take in `LIFECYCLE` records, before the other records that came with them."""
        for record in found:
            time_ns = record.time_ns
            if isinstance(record, records.Process):
                self._describe(machine, record)
            elif isinstance(record, records.ProcessExit):
                life = self._latest(machine, record.pid, time_ns)
                life.exit_ns = time_ns if life.exit_ns is None else life.exit_ns
            elif isinstance(record, records.ProcessStart | records.ProcessEnd):
                self._hear_from_driver(machine, record)

    def forget(self, life: Life) -> None:
        del self.lives[life.index]
        holders = life.machine.lives[life.pid]
        holders.remove(life)
        if not holders:
            del life.machine.lives[life.pid]

    def _hear_from_driver(
        self, machine: Machine, record: records.ProcessStart | records.ProcessEnd
    ) -> None:
        # These name a thread, mostly the first. The host's word is better, where it is given.
        if record.tid >= 2**31:
            return
        time_ns, life = record.time_ns, self._latest(machine, record.tid, record.time_ns)
        if life.description and life.start_ns is not None:
            return
        if isinstance(record, records.ProcessEnd):
            life.exit_ns = time_ns if life.exit_ns is None else life.exit_ns
        elif life.exit_ns is not None and time_ns is not None and time_ns >= life.exit_ns:
            life = self._add(machine, life.pid, max(time_ns, life.exit_ns + 1))
        life.name = life.name or record.name

    def _describe(self, machine: Machine, process: records.Process) -> None:
        life = self._latest(machine, process.pid, process.time_ns)
        began, known, exit_ns = process.start_ns, life.start_ns, life.exit_ns
        if began is not None and known is not None:
            if began > known:
                life = self._add(machine, life.pid, max(began, life.since_ns + 1))
            elif began < known:  # from an earlier recording that is read later
                since, life.since_ns = life.since_ns, max(known, life.since_ns + 1)
                life = self._add(machine, life.pid, since)
        elif exit_ns is not None and (began or process.time_ns or NO_TIME) > exit_ns:
            life = self._add(machine, life.pid, exit_ns + 1)
        life.description, life.name = process, process.name or life.name

    def _latest(self, machine: Machine, pid: int, time_ns: int | None) -> Life:
        lives = machine.lives.get(pid) or [self._add(machine, pid, NO_TIME)]
        if time_ns is None:
            return lives[-1]
        return lives[max(bisect_right(lives, time_ns, key=_since) - 1, 0)]

    def _add(self, machine: Machine, pid: int, since_ns: int) -> Life:
        lives = machine.lives.setdefault(pid, [])
        life = self.lives[self._lives_met] = Life(self._lives_met, machine, pid, since_ns)
        self._lives_met += 1
        lives.insert(bisect_right(lives, since_ns, key=_since), life)
        return life
