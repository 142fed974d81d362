"""Who a pid is, for every view. It imports no numpy.

Traces from one boot of one host share a clock and its pids, so they share a `Machine`. The kernel
reuses pids, so one pid may stand for several processes, each of which is a `Life`. A pid's lives
are kept in order, and each holds the pid from its `since_ns` until the next one's.

A pid changes hands in three ways: its process exits and a later record names it again; a `Process`
record gives it another starting time; or the driver announces a new process under it. Records that
say so may come after the events that they explain, so a view gives `Processes.add` each batch
before it asks about any record in that batch.
"""

from bisect import bisect_right
from collections.abc import Hashable, Iterable
from operator import attrgetter

from tracer import records
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.overlap import boot_key as machine_key

__all__ = ["GRACE_NS", "LIFECYCLE", "NO_TIME", "Life", "Machine", "Processes", "machine_key"]

NO_TIME = -(2**63)
# The driver's workers may still write a line about a process just after it has gone.
GRACE_NS = 100_000_000
# The kinds that say who a process is, or when it began or ended.
LIFECYCLE = (
    records.Process,
    records.ProcessExit,
    records.ProcessStart,
    records.ProcessEnd,
    records.TaskName,
)
_TICK_NS = 10_000_000  # to which a process's starting time is known
_END_OF_TIME = 2**63 - 1
_MAX_PID = 2**31 - 1

_since = attrgetter("since_ns")


class Machine:
    """One boot of one host. `header` is that of its latest batch."""

    def __init__(self, index: int, header: Header) -> None:
        self.index = index
        self.header = header
        self.lives: dict[int, list[Life]] = {}  # by pid
        # The processes in containers, by what stays the same under either of their pids.
        self.contained: dict[Hashable, Life] = {}


class Life:
    """One process, which holds its pid from `since_ns` until the pid's next process does.

    `index` numbers the processes in the order in which they were met, and is never reused.
    `description` is the latest `Process` record. `name`, `job`, `rank`, `container` and
    `namespace_pid` are the best that any record has said, and None if none has.

    A process in a container has two pids. It may be described under one, and then under the other
    once its events show which they carry. The first is then marked `is_alias`.
    """

    __slots__ = (
        "container",
        "description",
        "exit",
        "exit_ns",
        "index",
        "is_alias",
        "job",
        "machine",
        "name",
        "namespace_pid",
        "pid",
        "rank",
        "since_ns",
    )

    def __init__(self, index: int, machine: Machine, pid: int, since_ns: int) -> None:
        self.index = index
        self.machine = machine
        self.pid = pid
        self.since_ns = since_ns
        self.exit_ns: int | None = None
        self.exit: records.ProcessExit | None = None  # kept only where it has an exit status
        self.description: records.Process | None = None
        self.name: str | None = None
        self.job: str | None = None
        self.rank: int | None = None
        self.container: str | None = None
        self.namespace_pid: int | None = None
        self.is_alias = False

    def __repr__(self) -> str:
        return f"<Life {self.index}: {self.name or 'process'} with pid {self.pid}>"

    @property
    def start_ns(self) -> int | None:
        """When the process began, if the host said."""
        return self.description.start_ns if self.description else None

    @property
    def is_shown(self) -> bool:
        """Whether a table of processes has a row for it even if nothing happened to it."""
        return self.description is not None and not self.is_alias

    def began_in(self, header: Header) -> bool:
        """Return whether it did nothing on a GPU before the part of a trace that we hold."""
        if header.settings.get("narrowed"):
            return False
        if header.target == "command" and self.pid == header.pid:
            return True
        if self.start_ns is None or header.start_ns is None:
            return False
        return self.start_ns + _TICK_NS >= header.start_ns

    def lifetime(self) -> tuple[int, int]:
        """Return the widest times between which it may have been alive."""
        first_ns = max(self.since_ns, self.start_ns or 0)
        if self.exit_ns is not None:
            return first_ns, self.exit_ns
        later = (life.since_ns for life in self.machine.lives.get(self.pid, ()))
        return first_ns, min((ns for ns in later if ns > self.since_ns), default=_END_OF_TIME)

    def began_after(self, time_ns: int | None) -> bool:
        """Return whether a record of this time is too early to be about this process."""
        start_ns = self.start_ns
        if start_ns is None or time_ns is None or time_ns <= 0 or self.since_ns >= start_ns:
            return False
        return time_ns < start_ns - GRACE_NS

    def has_left_by(self, time_ns: int | None) -> bool:
        """Return whether a record of this time is too late to be about this process."""
        if self.exit_ns is None or time_ns is None:
            return False
        return time_ns > self.exit_ns + GRACE_NS


class Processes:
    """The machines that batches come from, and the processes that held each of their pids.

    With `max_processes`, `add` keeps about that many processes and machines. It forgets first the
    processes that have exited, then the oldest, and counts them in `forgotten`.
    """

    def __init__(self, *, max_processes: int | None = None) -> None:
        self.machines: dict[Hashable, Machine] = {}
        self.lives: dict[int, Life] = {}  # by index
        self.forgotten = 0
        self._limit = max_processes
        self._machines_met = 0
        self._lives_met = 0

    def add(self, batch: Batch) -> Machine:
        """Learn what a batch says about processes, and return the machine that it is from."""
        if self._limit is not None:
            self._make_room(self._limit)
        machine = self.machine(batch.header)
        if not batch.tables.keys().isdisjoint(LIFECYCLE):
            self.learn(machine, batch.records(*LIFECYCLE))
        return machine

    def of(self, header: Header, pid: int, time_ns: int | None) -> Life:
        """Return the process that a record is about. With no time, it is the pid's latest."""
        return self.holder(self.machine(header), pid, time_ns)

    def machine(self, header: Header) -> Machine:
        """Return the machine that a trace ran on."""
        key = machine_key(header)
        if key not in self.machines:
            self.machines[key] = Machine(self._machines_met, header)
            self._machines_met += 1
        machine = self.machines[key]
        machine.header = header
        return machine

    def holder(self, machine: Machine, pid: int, time_ns: int | None) -> Life:
        """Return the process that held a pid at a time, making one up if none is known."""
        life = self._latest(machine, pid, time_ns)
        if life.exit_ns is not None and life.has_left_by(time_ns):
            return self._add(machine, pid, life.exit_ns + GRACE_NS + 1)
        if life.began_after(time_ns):
            return self._add_before(life)
        return life

    def sole_holder(self, machine: Machine, pid: int, first_ns: int, last_ns: int) -> Life | None:
        """Return the process that held a pid between two times, or None if it changed hands."""
        life = self._latest(machine, pid, last_ns)
        if life.has_left_by(last_ns) or life.since_ns > first_ns or life.began_after(first_ns):
            return None
        return life

    def learn(self, machine: Machine, found: Iterable[records.Record]) -> None:
        """Take in `LIFECYCLE` records, and ignore any other."""
        for record in found:
            if isinstance(record, records.Process):
                self._describe(machine, record)
            elif isinstance(record, records.ProcessExit):
                self._note_exit(machine, record)
            elif isinstance(record, records.ProcessStart | records.ProcessEnd):
                self._hear_from_driver(machine, record)
            elif isinstance(record, records.TaskName) and record.tid == record.pid:
                life = self.holder(machine, record.pid, record.time_ns)
                if life.description is None or life.name is None:
                    life.name = record.name

    def forget(self, life: Life) -> None:
        """Drop a process. A later record with its pid gets a new `Life`."""
        machine = life.machine
        del self.lives[life.index]
        machine.lives[life.pid].remove(life)
        if not machine.lives[life.pid]:
            del machine.lives[life.pid]
        if life.description is not None and not life.is_alias:
            machine.contained.pop(_identity(life.description), None)
        self.forgotten += 1

    def forget_machine(self, machine: Machine) -> list[Life]:
        """Drop a machine with all its processes, and return those."""
        del self.machines[machine_key(machine.header)]
        leavers = [life for lives in machine.lives.values() for life in lives]
        for life in leavers:
            self.forget(life)
        return leavers

    def _make_room(self, limit: int) -> None:
        if len(self.machines) > limit:
            self.forget_machine(next(iter(self.machines.values())))
        excess = len(self.lives) - limit
        if excess > 0:
            # An eighth more goes, so that the table is not sorted for every batch.
            exited_first = sorted(self.lives.values(), key=lambda life: life.exit_ns is None)
            for life in exited_first[: excess + limit // 8]:
                self.forget(life)

    def _note_exit(self, machine: Machine, record: records.ProcessExit) -> None:
        named = self._latest(machine, record.pid, record.time_ns)
        lives = [named]
        if named.is_alias and named.description is not None:
            lives.append(machine.contained.get(_identity(named.description), named))
        for life in lives:
            if life.exit_ns is None:
                life.exit_ns = record.time_ns
            if record.exit_status is not None:
                life.exit = record

    def _hear_from_driver(
        self, machine: Machine, record: records.ProcessStart | records.ProcessEnd
    ) -> None:
        # These name a thread, mostly the first. The host's word is better, where it is given.
        if record.tid > _MAX_PID:
            return
        time_ns = record.time_ns
        life = self._latest(machine, record.tid, time_ns)
        if life.start_ns is not None:
            return
        if isinstance(record, records.ProcessEnd):
            if life.exit_ns is None:
                life.exit_ns = time_ns
        elif life.exit_ns is not None and time_ns is not None and time_ns >= life.exit_ns:
            life = self._add(machine, life.pid, max(time_ns, life.exit_ns + 1))
        life.name = life.name or record.name

    def _describe(self, machine: Machine, process: records.Process) -> None:
        life = self._described_by(machine, process)
        # A process on its way out, or one in another tool's trace, is described with less to go on.
        if process.start_ns is not None or life.start_ns is None:
            life.description = process
            life.name = process.name or life.name
        life.job = process.job or life.job
        life.container = process.container or life.container
        if process.rank is not None:
            life.rank = process.rank
        if process.namespace_pid is not None:
            life.namespace_pid = process.namespace_pid
            self._find_alias(machine, life, process)

    def _described_by(self, machine: Machine, process: records.Process) -> Life:
        """Return the process that a description is of, which is new if it began at another time."""
        life = self._latest(machine, process.pid, process.time_ns)
        began_ns, known_ns = process.start_ns, life.start_ns
        if began_ns is None or known_ns is None:
            seen_ns = began_ns or process.time_ns or NO_TIME
            if life.exit_ns is not None and seen_ns > life.exit_ns:
                return self._add(machine, life.pid, life.exit_ns + 1)
            return life
        if began_ns > known_ns:
            return self._add(machine, life.pid, max(began_ns, life.since_ns + 1))
        if began_ns < known_ns:
            return self._add_before(life)
        return life

    def _add_before(self, life: Life) -> Life:
        """Return a new holder of a process's pid before it, as an earlier recording may show."""
        since_ns = life.since_ns
        life.since_ns = max(life.start_ns or 0, since_ns + 1)
        return self._add(life.machine, life.pid, since_ns)

    def _find_alias(self, machine: Machine, life: Life, process: records.Process) -> None:
        if process.start_ns is None:
            return
        other = machine.contained.get(_identity(process))
        if other is not None:
            other.is_alias = True
        life.is_alias = False
        machine.contained[_identity(process)] = life

    def _latest(self, machine: Machine, pid: int, time_ns: int | None) -> Life:
        """Return the last process to have taken a pid by a time, whether or not it has exited."""
        lives = machine.lives.get(pid)
        if not lives:
            return self._add(machine, pid, NO_TIME)
        if time_ns is None or len(lives) == 1:
            return lives[-1]
        return lives[max(bisect_right(lives, time_ns, key=_since) - 1, 0)]

    def _add(self, machine: Machine, pid: int, since_ns: int) -> Life:
        life = Life(self._lives_met, machine, pid, since_ns)
        self._lives_met += 1
        self.lives[life.index] = life
        lives = machine.lives.setdefault(pid, [])
        lives.insert(bisect_right(lives, since_ns, key=_since), life)
        return life


def _identity(process: records.Process) -> Hashable:
    return process.start_ns, process.namespace_pid, process.cgroup
