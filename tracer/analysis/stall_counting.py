"""What counts as one stall of a process. The report and the running totals both follow it.

1. The driver writes a line for each GPU, so stalls of one process that overlap in time are one,
   and its retries are those of the GPU that had the most.
2. A stall that is still open when its trace ends lasts until then, or until its process exited.
3. Every process's queues are stopped for good when it exits. That is no stall: see `_is_exit`.
4. A stall whose end was lost has no length. It counts unless it could be another GPU's report of
   a stall that is counted already, since a lower bound must never be above the truth.
5. A stall that began before the trace counts from the first sign of it: see `EarlierStalls`.
"""

from collections.abc import Collection, Hashable
from typing import NamedTuple

import attrs

from tracer import records
from tracer.analysis.processes import Life
from tracer.records.base import Outcome
from tracer.records.batch import Batch
from tracer.records.coverage import Coverage
from tracer.records.header import Header, trace_key

# How much later than the first GPU another may report the same stall.
SAME_STALL_NS = 100_000_000
# How long a process may take to exit once its queues are stopped. Freeing much memory is slow.
MAX_EXIT_NS = 10 * 10**9
# An exit reaches the driver as the unmapping of the process's memory.
_EXIT_TRIGGERS = frozenset({"svm", "userptr"})
# The trigger of a stall whose start we did not see.
BEFORE_TRACE = "before_trace"
MAX_PIDS = 100_000  # that `EarlierStalls` remembers


class Ending(NamedTuple):
    """How far a stall counts, and how it ended. With `is_exit` it does not count at all."""

    end_ns: int
    outcome: str
    is_exit: bool = False


def ending(stall: records.Stall, life: Life, header: Header, trace_end_ns: int) -> Ending:
    """Apply the rules to one GPU's report. If its end was lost, it is "orphaned" at its start."""
    start_ns = stall.time_ns
    if stall.outcome == "open":
        outcome, end_ns = "open", trace_end_ns
        if life.exit_ns is not None:
            outcome, end_ns = "exited", min(life.exit_ns, trace_end_ns)
    elif stall.duration_ns is None or stall.duration_ns < 0:
        return Ending(start_ns, "orphaned")
    else:
        outcome = "exited" if stall.outcome == "exited" else "complete"
        end_ns = start_ns + stall.duration_ns
    end_ns = max(start_ns, end_ns)
    return Ending(end_ns, outcome, _is_exit(stall, outcome, end_ns - start_ns, header))


def _is_exit(stall: records.Stall, outcome: str, duration_ns: int, header: Header) -> bool:
    """Return whether a stall is only the way in which its process left.

    The driver makes no attempt to restart the queues of a process that is exiting. A text log does
    not show the exit itself, so there a stall with no retry and no end is taken for one.
    """
    if outcome == "complete" or stall.retries or not _EXIT_TRIGGERS.issuperset(stall.triggers):
        return False
    if outcome == "exited":
        return duration_ns < MAX_EXIT_NS
    return not Coverage.of(header).sees_exits


def known_triggers(names: Collection[str]) -> tuple[str, ...]:
    """Return the triggers of a merged stall, without `BEFORE_TRACE` if some trace saw its start."""
    return tuple(sorted(name for name in names if name != BEFORE_TRACE or len(names) == 1))


@attrs.define
class Retrying:
    """The driver's failed attempts to restart one process's queues on one GPU."""

    pid: int
    gpu_id: int
    first_ns: int
    last_ns: int
    retries: int = 0

    def until(self, end_ns: int | None, outcome: Outcome) -> records.Stall:
        return records.Stall(
            time_ns=self.first_ns,
            pid=self.pid,
            gpu_id=self.gpu_id,
            triggers=(BEFORE_TRACE,),  # type: ignore[arg-type]  # our word, not the driver's
            retries=self.retries,
            duration_ns=None if end_ns is None else min(max(end_ns - self.first_ns, 0), 2**62),
            outcome=outcome,
        )


class EarlierStalls:
    """Finds the stalls that had begun when tracing on a machine did. Pairing makes no span of them.

    While the driver cannot restart a process's queues it keeps trying, and writes a line each
    time. So if the first line about a process's queues is such a retry, it was stopped already.
    Traces that run at once are taken together, since each may have only some of a stall's lines.
    `going_on` has those that have not ended, by pid and GPU.
    """

    def __init__(self) -> None:
        self.going_on: dict[tuple[int, int], Retrying] = {}
        self._known_pids: set[int] = set()
        self._running: set[Hashable] = set()

    def add(self, batch: Batch) -> list[records.Stall]:
        """Take the machine's next batch, and return the earlier stalls that ended in it."""
        suspects = self._new_suspects(batch)
        ended = self._follow(batch, suspects) if suspects else []
        if batch.end is None:
            if len(self._running) < MAX_PIDS:
                self._running.add(trace_key(batch.header))
            return ended
        self._running.discard(trace_key(batch.header))
        if not self._running:
            ended += (retrying.until(None, "open") for retrying in self.going_on.values())
            self.going_on.clear()
            self._known_pids.clear()
        return ended

    def _follow(self, batch: Batch, suspects: set[int]) -> list[records.Stall]:
        ended: list[records.Stall] = []
        running: set[tuple[int, int]] = set()
        kinds = records.QueueRestore, records.Stall, records.ProcessExit, records.ProcessEnd
        for record in batch.records(*kinds, records.Lost, records.Dropped):
            if isinstance(record, records.QueueRestore):
                key = record.pid, record.gpu_id
                if not record.rescheduled:
                    running.add(key)
                    if key in self.going_on:
                        ended.append(self.going_on.pop(key).until(record.time_ns, "complete"))
                elif key in self.going_on or (record.pid in suspects and key not in running):
                    self._note_retry(record)
            elif isinstance(record, records.Stall):
                self._leave_to(record)
            else:
                ended += self._cut(record, running)
        return ended

    def _new_suspects(self, batch: Batch) -> set[int]:
        """Return the pids whose very first line about their queues is a retry in this batch."""
        evictions = batch.tables.get(records.QueueEvict)
        restores = batch.tables.get(records.QueueRestore)
        fresh = {
            pid for table in (evictions, restores) if table for pid in set(table.numbers("pid"))
        }
        fresh -= self._known_pids
        # A second GPU's first retry may come in a later batch than the first GPU's.
        suspects = {pid for pid, _ in self.going_on}
        if not fresh or len(self._known_pids) >= MAX_PIDS:
            return suspects
        self._known_pids |= fresh
        if restores is None:
            return suspects
        # Going backwards leaves each pid's first row in the dict.
        pids = restores.numbers("pid")[::-1]
        first_is_retry = dict(zip(pids, restores.numbers("rescheduled")[::-1], strict=True))
        first_restore = dict(zip(pids, restores.numbers("time_ns")[::-1], strict=True))
        first_eviction: dict[int, int] = {}
        if evictions is not None:
            columns = (evictions.numbers(name)[::-1] for name in ("pid", "time_ns"))
            first_eviction = dict(zip(*columns, strict=True))
        for pid in fresh:
            if first_is_retry.get(pid) and first_restore[pid] < first_eviction.get(pid, 2**63):
                suspects.add(pid)
        return suspects

    def _note_retry(self, retry: records.QueueRestore) -> None:
        key = retry.pid, retry.gpu_id
        if key not in self.going_on:
            if len(self.going_on) >= MAX_PIDS:
                return
            self.going_on[key] = Retrying(retry.pid, retry.gpu_id, retry.time_ns, retry.time_ns)
        self.going_on[key].last_ns = retry.time_ns
        self.going_on[key].retries += 1

    def _leave_to(self, stall: records.Stall) -> None:
        """A window inside a stall has neither of its ends, but has the span that was cut to it."""
        retrying = self.going_on.get((stall.pid, stall.gpu_id))
        if retrying is None or stall.duration_ns is None:
            return
        if (
            stall.time_ns <= retrying.first_ns
            and retrying.last_ns <= stall.time_ns + stall.duration_ns
        ):
            del self.going_on[stall.pid, stall.gpu_id]

    def _cut(self, record: records.Record, running: set[tuple[int, int]]) -> list[records.Stall]:
        """End the stalls of a process that has exited, or all whose end may have been lost."""
        ended = []
        for key, retrying in list(self.going_on.items()):
            if isinstance(record, records.ProcessExit | records.ProcessEnd):
                pid = record.pid if isinstance(record, records.ProcessExit) else record.tid
                if pid != retrying.pid:
                    continue
                ended.append(retrying.until(record.time_ns or retrying.last_ns, "exited"))
            elif _may_hide_restore(record):
                ended.append(retrying.until(retrying.last_ns, "complete"))
            else:
                continue
            del self.going_on[key]
            running.add(key)
        return ended


def _may_hide_restore(loss: records.Record) -> bool:
    if isinstance(loss, records.Lost) and loss.kinds is not None:
        return records.QueueRestore.kind in loss.kinds
    return True
