"""What each kind of record is for, and whose it is.

This is the one rule for "whose record is this?". Filters, the narrowing of inputs and the choice
of a live trace's events all follow it:

- A record with a `pid` belongs to that process.
- A record with only a `tid` belongs to that thread's process. The driver names a thread in a VM
  fault, and it is usually the main one, whose id is the pid.
- Any other record concerns everybody, as a GPU reset does. So does one whose owner is None.
- Loss always concerns everybody. The `pid` of a `Dropped` is the reader's, not a victim's.
"""

from collections.abc import Callable, Collection
from typing import Literal

from tracer import records
from tracer.records.base import Record
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.schema import fields
from tracer.records.table import Table, is_uniform

# These say that other records are missing. No filter hides them.
LOSS: frozenset[type[Record]] = frozenset({records.Lost, records.Dropped})

# These are written once and hold from then on, so a reader who starts later needs them too.
CONTEXT: frozenset[type[Record]] = frozenset(
    {
        records.Process,
        records.TaskName,
        records.Mapping,
        records.CodeObjectLoad,
        records.CodeObjectUnload,
        records.KernelSymbol,
        records.Allocation,
        records.Free,
        records.HostSettings,
        records.Notice,
    }
)

# These are written first and given up last, because the machine may not survive them.
URGENT: tuple[type[Record], ...] = (records.ResetStart, records.ResetEnd, records.VmFault)

MAX_THREADS = 100_000


def owner_field(kind: type[Record]) -> Literal["pid", "tid"] | None:
    """Return the field that says whose a record is, or None if it concerns everybody."""
    if kind in LOSS:
        return None
    if "pid" in fields(kind):
        return "pid"
    if "tid" in fields(kind):
        return "tid"
    return None


def owned_by(table: Table, is_wanted: Callable[[int, bool], bool]) -> bytes | bool:
    """Choose the records of some processes, and those that concern everybody, for `Batch.where`.

    `is_wanted(number, is_thread)` is asked once about each pid or thread id in the table.
    """
    name = owner_field(table.kind)
    if name is None:
        return True
    field = fields(table.kind)[name]
    numbers = table.numbers(name)
    column = table.columns[name]
    # A storm is usually one process's.
    has_one_owner = isinstance(column, bytes) and is_uniform(column, field.width)
    present = set(numbers[:1] if has_one_owner else numbers)
    wanted = {
        number
        for number in present
        if (field.optional and number == field.null) or is_wanted(number, name == "tid")
    }
    if not wanted:
        return False
    if wanted == present:
        return True
    return bytes(map(wanted.__contains__, numbers))


class Threads:
    """The threads of some processes, learnt from the records that name both."""

    def __init__(self, pids: Collection[int]) -> None:
        self._pids = frozenset(pids)
        self._owners: dict[int, int] = {}

    def learn(self, batch: Batch) -> None:
        """Take note of the threads that a batch names."""
        for kind, table in batch.tables.items():
            if owner_field(kind) != "pid" or "tid" not in fields(kind):
                continue
            pairs = zip(table.numbers("tid"), table.numbers("pid"), strict=True)
            for tid, pid in dict(pairs).items():
                if pid not in self._pids:
                    self._owners.pop(tid, None)  # the id has been used again
                elif len(self._owners) < MAX_THREADS:
                    self._owners[tid] = pid

    def process_of(self, tid: int) -> int:
        """Return a thread's pid. A thread that we have not heard of is taken for a main thread."""
        return self._owners.get(tid, tid)

    def includes(self, number: int, is_thread: bool) -> bool:
        """Say whether a pid, or a thread id, is one of these processes'."""
        return (self.process_of(number) if is_thread else number) in self._pids


def chosen_pids(*headers: Header) -> set[int] | None:
    """Return the pids to which some traces were narrowed, or None if they have every process."""
    choices = [header.settings.get("chosen_pids") for header in headers]
    lists = [choice for choice in choices if isinstance(choice, list | tuple)]
    if not lists:
        return None
    return {pid for choice in lists for pid in choice if isinstance(pid, int)}
