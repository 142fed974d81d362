"""Counts the events that the driver dropped. No descriptors of its own, and no clock.

The driver drops a line that does not fit its queue, and tells nobody. The reader can only see
that a queue was nearly full, and marks the place with a `Lost` that has no count. But each line
comes from one call of a kfd_smi_event_* function, and probes count those calls. So

    dropped = calls - lines received

once every line has been read. The calls are counted before and after reading the queues dry,
which brackets the truth, and gives it exactly if none came meanwhile. A mark gets what is
certain. The rest follows in a later `Lost`, or at the end in one without a count. A mark where
nothing was dropped after all is taken out.

One call for a retry writes a line for each GPU of its process, which may not be every GPU. So
retries are counted as the calls of the helper that writes every line, less all other lines.
"""

from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

import attrs

from tracer.records import Dropped, Lost, QueueRestore, Unknown
from tracer.records.batch import Batch
from tracer.records.table import Table

RECOUNT_NS = 500_000_000  # between tries to finish a count while events keep coming
_RETRY = "queue_retry"  # a `QueueRestore` that is rescheduled
_RETRY_FUNCTION = "kfd_smi_event_queue_restore_rescheduled"
_EVERY_LINE = "kfd_smi_event_add"
# The lines for which no function is called exactly once. They are rare, and have their own queues.
_IRREGULAR = ("vm_fault", "process_start", "process_end")


class _Emitter(NamedTuple):
    """A function of the driver, and the kinds of line that it writes.

    One that is not `exact` may write no line, or if `on_each_gpu` one for every GPU. Its calls
    can prove that none was dropped, but not how many were.
    """

    kinds: tuple[str, ...]
    exact: bool = True
    on_each_gpu: bool = False


_EMITTERS = {
    "kfd_smi_event_page_fault_start": _Emitter(("fault_start",)),
    "kfd_smi_event_page_fault_end": _Emitter(("fault_end",)),
    "kfd_smi_event_migration_start": _Emitter(("migrate_start",)),
    "kfd_smi_event_migration_end": _Emitter(("migrate_end",)),
    "kfd_smi_event_unmap_from_gpu": _Emitter(("unmap",)),
    "kfd_smi_event_queue_eviction": _Emitter(("queue_evict",)),
    "kfd_smi_event_queue_restore": _Emitter(("queue_restore",)),
    _RETRY_FUNCTION: _Emitter((_RETRY,), exact=False, on_each_gpu=True),
    "kfd_smi_event_update_thermal_throttling": _Emitter(("throttle",)),
    "kfd_smi_event_update_gpu_reset": _Emitter(("reset_start", "reset_end")),
    "kfd_smi_event_update_vmfault": _Emitter(("vm_fault",), exact=False),
}
_EXACT = [name for name, emitter in _EMITTERS.items() if emitter.exact]


def functions_to_count(kinds: Collection[str]) -> list[str]:
    """Return the functions whose calls a trace of these kinds of event needs."""
    functions = _functions_for(kinds)
    if _RETRY_FUNCTION in functions and set(_IRREGULAR).issubset(kinds):
        return list(dict.fromkeys([*functions, *_EXACT, _EVERY_LINE]))
    return functions


def _functions_for(kinds: Collection[str]) -> list[str]:
    """Return the driver's functions that write these kinds of event."""
    if QueueRestore.kind in kinds:
        kinds = (*kinds, _RETRY)
    return [name for name, emitter in _EMITTERS.items() if emitter.kinds[0] in kinds]


class _Bracket(NamedTuple):
    """The least and the most that a function's calls can exceed its lines by."""

    least: int
    most: int


class _Count(NamedTuple):
    """One queue's newly certain loss.

    Unless it `is_finished`, a later count may add to it. `has_more` is loss that none ever can.
    """

    lines: int
    is_finished: bool
    has_more: bool


class DriverLoss:
    """Gives the driver's `Lost` records their counts. Show it every batch of every process.

    `calls(function)` reads the probe of one of `functions`.
    """

    def __init__(
        self, functions: Collection[str], calls: Callable[[str], int], gpu_count: int
    ) -> None:
        self._emitters = [function for function in functions if function in _EMITTERS]
        self._calls, self._gpu_count = calls, gpu_count
        self._by_remainder = {*_EXACT, _EVERY_LINE}.issubset(functions)
        self._lacks_irregular = False
        self._received: Counter[str] = Counter()
        # For each function, the excess of calls that is no news: from before the trace, or told.
        self._known: dict[str, _Bracket] = {}
        # The last mark of each queue whose count is not finished, by the queue's kinds.
        self._unfinished: dict[tuple[str, ...], Lost] = {}
        self._counted_ns = 0
        self._has_begun = False
        self._is_off = False

    def account(
        self, batch: Batch, read_more: Callable[[], Batch], now_ns: int, *, last: bool = False
    ) -> Batch:
        """Return the batch, with counts in its marks and with whatever else had to be read.

        `read_more` reads the driver's queues dry.
        """
        self._receive(batch)
        if self._is_off:
            return self._give_up(batch)
        if not self._has_begun:
            self._has_begun = True
            batch, self._known = self._measure(batch, read_more, self._emitters)
            return batch
        queues = {mark.kinds for mark in batch.records(Lost) if self._is_countable(mark)}
        if last or now_ns - self._counted_ns >= RECOUNT_NS:
            queues.update(self._unfinished)
        if not queues:
            return batch
        self._counted_ns = now_ns
        functions = [function for kinds in queues for function in _functions_for(kinds or ())]
        batch, brackets = self._measure(batch, read_more, functions)
        if self._is_off:
            return self._give_up(batch)
        batch = self._settle(batch, brackets, now_ns)
        return self._give_up(batch) if last else batch

    def _receive(self, batch: Batch) -> None:
        for kind, table in batch.tables.items():
            retries = sum(table.numbers("rescheduled")) if kind is QueueRestore else 0
            self._received[kind.kind] += table.length - retries
            self._received[_RETRY] += retries
            # Such a driver counts for itself, and a line that we cannot read was not dropped.
            self._is_off |= kind in (Dropped, Unknown)
        for lost in batch.records(Lost):
            self._lacks_irregular |= not set(lost.kinds or _IRREGULAR).isdisjoint(_IRREGULAR)

    def _is_countable(self, mark: Lost) -> bool:
        functions = _functions_for(mark.kinds or ())
        is_probed = bool(functions) and all(name in self._emitters for name in functions)
        return mark.where == "driver" and mark.count is None and is_probed

    def _measure(
        self, batch: Batch, read_more: Callable[[], Batch], functions: Collection[str]
    ) -> tuple[Batch, dict[str, _Bracket]]:
        by_remainder = self._by_remainder and _RETRY_FUNCTION in functions
        counted = {*functions, *_EXACT, _EVERY_LINE} if by_remainder else set(functions)
        before = {function: self._calls(function) for function in counted}
        more = read_more()
        self._receive(more)
        after = {function: self._calls(function) for function in counted}

        brackets = {}
        for function in functions:
            emitter = _EMITTERS[function]
            lines_each = self._gpu_count if emitter.on_each_gpu else 1
            least, most = before[function] * lines_each, after[function] * lines_each
            kinds = emitter.kinds
            if by_remainder and function == _RETRY_FUNCTION:
                least = before[_EVERY_LINE] - sum(after[name] for name in _EXACT)
                most = after[_EVERY_LINE] - sum(before[name] for name in _EXACT)
                kinds += _IRREGULAR
            received = sum(self._received[kind] for kind in kinds)
            brackets[function] = _Bracket(least - received, most - received)
        return Batch.join([batch, more]), brackets

    def _is_exact(self, function: str) -> bool:
        if function == _RETRY_FUNCTION:
            return self._by_remainder and not self._lacks_irregular
        return _EMITTERS[function].exact

    def _settle(self, batch: Batch, brackets: dict[str, _Bracket], now_ns: int) -> Batch:
        losses = list(batch.records(Lost))
        marks: dict[tuple[str, ...], list[int]] = {}
        for row, lost in enumerate(losses):
            if self._is_countable(lost):
                marks.setdefault(lost.kinds or (), []).append(row)
        kept = bytearray([1] * len(losses))
        later = []
        for kinds in {*marks, *self._unfinished}:
            rows = marks.get(kinds, [])
            earlier = self._unfinished.get(kinds)
            count, is_finished, has_more = self._count(_functions_for(kinds), brackets)
            last_mark = losses[rows[-1]] if rows else self._unfinished[kinds]
            gpus = {losses[row].gpu_id for row in rows} | {(earlier or last_mark).gpu_id}
            if len(gpus) > 1:  # the probes do not tell which GPU's queue it was
                last_mark = attrs.evolve(last_mark, gpu_id=None)
            for row in rows:
                losses[row] = attrs.evolve(losses[row], count=0)
                kept[row] = bool(count or has_more or not is_finished)
            if rows:
                losses[rows[-1]] = attrs.evolve(last_mark, count=count)
            elif count:
                later.append(attrs.evolve(last_mark, time_ns=now_ns, count=count))
            if has_more:
                later.append(attrs.evolve(last_mark, count=None))
            self._unfinished.pop(kinds, None)
            if not is_finished:
                self._unfinished[kinds] = last_mark
        if losses:
            tables = batch.tables | {Lost: Table.of(Lost, losses)}
            batch = batch.with_tables(tables.values(), batch.order)
            batch = batch.where(lambda table: bytes(kept) if table.kind is Lost else True)
        return Batch.join([batch, Batch(later)])

    def _count(self, functions: list[str], brackets: dict[str, _Bracket]) -> _Count:
        if not all(function in brackets for function in functions):
            # Its mark came with `read_more`, so it is counted next time.
            return _Count(0, is_finished=False, has_more=False)
        count = 0
        is_finished, has_more = True, False
        for function in functions:
            known, bracket = self._known[function], brackets[function]
            excess = max(bracket.least - known.most, 0)
            if self._is_exact(function):
                count += excess
                has_more |= known.least < known.most  # events were coming as the trace began
            else:
                has_more |= excess > 0
            told = known.most + excess
            self._known[function] = _Bracket(told, told)
            is_finished &= bracket.most <= told
        return _Count(count, is_finished, has_more)

    def _give_up(self, batch: Batch) -> Batch:
        """Say of each count that is not finished that there may be more."""
        marks = [attrs.evolve(mark, count=None) for mark in self._unfinished.values()]
        self._unfinished.clear()
        return Batch.join([batch, Batch(marks)]) if marks else batch
