"""The times in a batch, found cheaply and without numpy. Writers and readers must agree on them."""

from tracer.records import roles
from tracer.records.batch import Batch
from tracer.records.schema import CODES, NO_TIME, fields

# A kind's records arrive almost in time order, so its latest is among the last few.
_LAST_FEW = 64


def latest_ns(batch: Batch, before: int | None = None) -> int | None:
    """Return the latest of the batch's times and `before`, or None if there is none."""
    latest = NO_TIME if before is None else before
    for table in batch.tables.values():
        latest = max(latest, max(table.numbers("time_ns")[-_LAST_FEW:]))
    return None if latest == NO_TIME else latest


def first_ns(batch: Batch) -> int | None:
    """Return the time of the batch's first record, or None if there is none."""
    for kind, table in batch.tables.items():
        if CODES[kind] == batch.order[0]:
            time_ns: int = table.numbers("time_ns")[0]
            return None if time_ns == NO_TIME else time_ns
    return None


def arrival_ns(batch: Batch) -> int | None:
    """Return about when a batch's records began to arrive.

    Spans and descriptions are dated from when their subject began, so they are a last resort.
    """
    times = [
        table.numbers("time_ns")[0]
        for kind, table in batch.tables.items()
        if kind not in roles.CONTEXT and "duration_ns" not in fields(kind)
    ]
    known = [time_ns for time_ns in times if time_ns != NO_TIME]
    return min(known) if known else first_ns(batch)
