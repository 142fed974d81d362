"""Finding the processes that `--pid` and `--job` mean, and when each of them had its pid.

A process is described only after its first events, so this takes a pass of its own. Pids are
reused: a process has its pid from the exit of the one before until the next one is described. What
is found in one trace holds for every trace of the same boot, such as a kernel log beside it.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import attrs
import numpy as np

from tracer.errors import InputError
from tracer.recording.selection import Selection
from tracer.records import Process, ProcessExit, TaskName, arrays, roles
from tracer.records.batch import Batch
from tracer.records.header import Header, trace_key
from tracer.records.schema import NO_TIME, fields
from tracer.records.table import Table
from tracer.text import SECOND_NS, plural

MAX_PROCESSES = 1_000_000  # that are chosen
_MAX_NAMES = 10  # in a message
_DESCRIPTION_DELAY_NS = 10 * SECOND_NS  # at most, after a process's first event

FIRST_NS, LAST_NS = NO_TIME + 1, 2**63 - 1


class Interval(NamedTuple):
    """From `first_ns` to `last_ns`, both included."""

    first_ns: int
    last_ns: int


ALWAYS = Interval(NO_TIME, LAST_NS)


def clock_key(header: Header) -> Hashable:
    """Return what the traces share whose times and pids mean the same."""
    boot = header.boot_id or header.unix_ns(0)
    if header.host is None or boot is None:
        return trace_key(header)
    return header.host, boot


class Owners:
    """The chosen processes of one boot of one host.

    `pids` has when each pid was theirs. For a job, `lifetimes` has when any of them was running.
    """

    def __init__(self, pids: dict[int, list[Interval]], lifetimes: Iterable[Interval] = ()) -> None:
        self.pids = pids
        self.lifetimes = _merged(lifetimes)
        self.threads = roles.Threads(pids)

    def includes(self, pid: int | None, time_ns: int) -> bool:
        """Say whether something of this process, or of none, concerns the chosen ones."""
        if pid is None:
            return not self.lifetimes or _any_holds(self.lifetimes, time_ns)
        return _any_holds(self.pids.get(self.threads.process_of(pid), ()), time_ns)

    def mask(self, table: Table) -> arrays.Mask:
        """Return which records are theirs, or concern everybody and fall within their lifetime."""
        times = arrays.raw(table, "time_ns")
        name = roles.owner_field(table.kind)
        if name is None:
            if table.kind in roles.LOSS or table.kind in roles.CONTEXT:
                return np.ones(table.length, np.bool_)
            return self._in_lifetime(times)
        numbers = arrays.raw(table, name)
        keep = np.zeros(table.length, np.bool_)
        if fields(table.kind)[name].optional:
            keep = arrays.missing(table, name) & self._in_lifetime(times)
        for number in distinct_numbers(numbers):
            pid = self.threads.process_of(number) if name == "tid" else number
            if pid in self.pids:
                keep |= (numbers == number) & _within(times, self.pids[pid])
        return keep

    def _in_lifetime(self, times: arrays.Array) -> arrays.Mask:
        return _within(times, self.lifetimes or [ALWAYS])


def distinct_numbers(numbers: arrays.Array) -> list[int]:
    """Return each number once. Most tables are of one process, which is quick to see."""
    if not len(numbers):
        return []
    if numbers.min() == numbers.max():
        return [int(numbers[0])]
    return list(set(numbers.tolist()))


def _any_holds(intervals: Iterable[Interval], time_ns: int) -> bool:
    return any(first <= time_ns <= last for first, last in intervals)


def _within(times: arrays.Array, intervals: Iterable[Interval]) -> arrays.Mask:
    inside: arrays.Mask = times == NO_TIME
    for first_ns, last_ns in intervals:
        inside |= (times >= first_ns) & (times <= last_ns)
    return inside


def _merged(intervals: Iterable[Interval]) -> list[Interval]:
    merged: list[Interval] = []
    for interval in sorted(intervals):
        if merged and interval.first_ns <= merged[-1].last_ns:
            merged[-1] = Interval(merged[-1].first_ns, max(merged[-1].last_ns, interval.last_ns))
        else:
            merged.append(interval)
    return merged


@attrs.define
class _Chosen:
    """One process that was asked for, as one trace tells of it."""

    process: Process
    header: Header
    first_ns: int  # of its hold on the pid
    born_ns: int
    last_ns: int = LAST_NS
    exit_ns: int | None = None

    @property
    def lifetime(self) -> Interval:
        last_ns = self.last_ns if self.exit_ns is None else self.exit_ns
        return Interval(max(self.born_ns, self.first_ns), last_ns)


class _Holder(NamedTuple):
    """The last process that a trace described under some pid."""

    start_ns: int | None
    exit_ns: int | None = None
    chosen: _Chosen | None = None


class ProcessSearch:
    """Give it every batch, then ask for the `owners`. `warnings` then has what is worth saying."""

    def __init__(self, selection: Selection) -> None:
        self.warnings: list[str] = []
        self._selection = selection
        self._chosen: list[_Chosen] = []
        self._holders: dict[Hashable, dict[int, _Holder]] = {}
        self._headers: dict[Hashable, Header] = {}
        self._threads: dict[Hashable, list[Table]] = {}
        self._jobs_seen: dict[str, None] = {}

    def add(self, batch: Batch) -> None:
        header = batch.header
        if not self._selection.has_host(header.host):
            return
        self._headers.setdefault(clock_key(header), header)
        holders = self._holders.setdefault(trace_key(header), {})
        pids = self._selection.pids_on(header.host)
        for record in batch.records(Process, ProcessExit):
            if isinstance(record, Process):
                self._described(holders, header, record, pids)
            elif isinstance(record, ProcessExit) and record.time_ns is not None:
                self._exited(holders, record.pid, record.time_ns)
        if TaskName in batch.tables:
            self._keep_threads(header, batch.tables[TaskName], holders, pids)
        if batch.end:
            for holder in self._holders.pop(trace_key(header)).values():
                if holder.chosen and batch.end.time_ns is not None:
                    holder.chosen.last_ns = max(
                        batch.end.time_ns, holder.chosen.process.time_ns or 0
                    )

    def _is_wanted(self, process: Process, pids: set[int]) -> bool:
        selection = self._selection
        if selection.jobs and (process.job or process.container) not in selection.jobs:
            return False
        return not selection.pids or process.pid in pids or process.namespace_pid in pids

    def _described(
        self, holders: dict[int, _Holder], header: Header, process: Process, pids: set[int]
    ) -> None:
        job = process.job or process.container
        if job is not None and len(self._jobs_seen) < _MAX_NAMES:
            self._jobs_seen[job] = None
        is_wanted = self._is_wanted(process, pids)
        time_ns = process.time_ns or 0
        born_ns = time_ns if process.start_ns is None else process.start_ns
        holder = holders.get(process.pid) or _Holder(process.start_ns)
        first_ns = NO_TIME
        if _is_another(holder, process, is_wanted):
            first_ns = born_ns if holder.exit_ns is None else holder.exit_ns + 1
            if holder.chosen:
                holder.chosen.last_ns = first_ns - 1
            holder = _Holder(process.start_ns)
        if is_wanted and holder.chosen is None:
            if len(self._chosen) >= MAX_PROCESSES:
                raise InputError(
                    f"more than {MAX_PROCESSES:,} processes match", remedy="give fewer files"
                )
            self._chosen.append(_Chosen(process, header, first_ns, born_ns, exit_ns=holder.exit_ns))
            holder = holder._replace(chosen=self._chosen[-1])
        holders[process.pid] = holder

    def _exited(self, holders: dict[int, _Holder], pid: int, time_ns: int) -> None:
        holder = holders.get(pid)
        if holder is not None and holder.exit_ns is None:
            holders[pid] = holder._replace(exit_ns=time_ns)
            if holder.chosen:
                holder.chosen.exit_ns = time_ns

    def _keep_threads(
        self, header: Header, names: Table, holders: dict[int, _Holder], pids: set[int]
    ) -> None:
        """A thread is named after its VM fault, too late for whoever reads in order."""

        def is_chosen(pid: int, is_thread: bool) -> bool:
            return pid in pids or (pid in holders and holders[pid].chosen is not None)

        chosen = Batch.from_tables([names]).where(lambda table: roles.owned_by(table, is_chosen))
        tables = self._threads.setdefault(clock_key(header), [])
        if len(tables) < roles.MAX_THREADS:
            tables += chosen.tables.values()

    def undated(self) -> dict[Hashable, list[Interval]]:
        """Return when a job's processes that have no `start_ns` may have had their first events."""
        intervals: dict[Hashable, list[Interval]] = {}
        for chosen in self._chosen if self._selection.jobs else ():
            if chosen.process.start_ns is None:
                intervals.setdefault(clock_key(chosen.header), []).append(_before_birth(chosen))
        return {key: _merged(found) for key, found in intervals.items()}

    def date_by_events(self, batches: Iterable[Batch]) -> None:
        """Take such a process to have begun with its first event."""
        undated: dict[tuple[Hashable, int], list[_Chosen]] = {}
        for chosen in self._chosen:
            if chosen.process.start_ns is None:
                undated.setdefault((clock_key(chosen.header), chosen.process.pid), []).append(
                    chosen
                )
        for batch in batches:
            key = clock_key(batch.header)
            for kind, table in batch.tables.items():
                if roles.owner_field(kind) != "pid":
                    continue
                pids, times = arrays.raw(table, "pid"), arrays.raw(table, "time_ns")
                for pid in distinct_numbers(pids):
                    for chosen in undated.get((key, pid), ()):
                        is_own = (pids == pid) & (times >= _before_birth(chosen).first_ns)
                        chosen.born_ns = int(times[is_own].min(initial=chosen.born_ns))

    def owners(self) -> dict[Hashable, Owners]:
        """Return what was found, by `clock_key`. Raises InputError if a job is not there at all."""
        selection = self._selection
        if selection.jobs and not self._chosen:
            raise self._no_such_job()
        by_clock: dict[Hashable, list[_Chosen]] = {}
        for chosen in self._chosen:
            by_clock.setdefault(clock_key(chosen.header), []).append(chosen)
        found = {}
        for key, header in self._headers.items():
            asked = selection.pids_on(header.host)
            processes = self._without_namesakes(by_clock.get(key, []), asked, header)
            pids = {} if selection.jobs else {pid: [ALWAYS] for pid in asked}
            for chosen in processes:
                interval = Interval(chosen.first_ns, chosen.last_ns)
                pids.setdefault(chosen.process.pid, []).append(interval)
            if not selection.jobs:
                found[key] = Owners(pids)
            else:
                found[key] = Owners(pids, (chosen.lifetime for chosen in processes))
            for names in self._threads.get(key, ()):
                found[key].threads.learn(Batch.from_tables([names]))
        return found

    def _without_namesakes(
        self, processes: list[_Chosen], asked: set[int], header: Header
    ) -> list[_Chosen]:
        """A number means the pid inside a container only if no process has it on the host."""
        on_host = {chosen.process.pid for chosen in processes} & asked
        kept = []
        inside: dict[int, set[int]] = {}
        for chosen in processes:
            pid, namespace_pid = chosen.process.pid, chosen.process.namespace_pid
            if not asked or pid in asked:
                kept.append(chosen)
            elif namespace_pid is not None and namespace_pid not in on_host:
                kept.append(chosen)
                inside.setdefault(namespace_pid, set()).add(pid)
        for namespace_pid, pids in inside.items():
            if len(pids) > 1:
                self.warnings.append(
                    f"{plural(len(pids), 'process', 'processes')} on {header.host or 'one host'} "
                    f"had pid {namespace_pid} inside a container, and all are kept: for one of "
                    f"them, give its pid on the host, such as {min(pids)}"
                )
        return kept

    def _no_such_job(self) -> InputError:
        names = " or ".join(sorted(self._selection.jobs))
        also = " and has that pid" if self._selection.pids else ""
        remedy = "none names a job; try --pid"
        if self._jobs_seen:
            remedy = f"choose from their jobs, such as {', '.join(self._jobs_seen)}"
        return InputError(f"no process in the inputs belongs to job {names}{also}", remedy=remedy)


def _before_birth(chosen: _Chosen) -> Interval:
    described_ns = chosen.process.time_ns or 0
    first_ns = max(described_ns - _DESCRIPTION_DELAY_NS, chosen.first_ns, FIRST_NS)
    return Interval(first_ns, described_ns)


def _is_another(holder: _Holder, process: Process, is_wanted: bool) -> bool:
    """Say whether a description is of a new process, and not more or less about the same one."""
    if holder.start_ns is not None and process.start_ns is not None:
        return holder.start_ns != process.start_ns
    if holder.exit_ns is not None:
        return True
    return holder.chosen is not None and not is_wanted and process.job is not None
