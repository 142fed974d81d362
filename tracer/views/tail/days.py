"""Looks ahead in an input, to give its lines their dates from the first one on."""

from collections.abc import Iterable

from tracer.analysis.stall_history import latest_time
from tracer.records.batch import Batch
from tracer.text import local_time

# Looking further would keep the first line waiting. The formatter notices a later day by itself.
MAX_BATCHES = 2000
MAX_RECORDS = 500_000


def spans_days(batches: Iterable[Batch]) -> bool:
    """Return whether the first batches of an input fall on more than one day."""
    days = set()
    records = 0
    for number, batch in enumerate(batches, 1):
        for time_ns in batch.header.start_ns, latest_time(batch):
            moment = local_time(batch.header.unix_ns(time_ns))
            if moment:
                days.add(moment.date())
        records += len(batch)
        if len(days) > 1 or number >= MAX_BATCHES or records >= MAX_RECORDS:
            break
    return len(days) > 1
