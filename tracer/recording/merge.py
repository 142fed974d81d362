"""Counting once what the traces of one file, or of one recorder, both hold."""

from collections.abc import Callable, Hashable, Iterable, Iterator

from tracer.records.batch import Batch
from tracer.records.header import trace_key
from tracer.records.overlap import Overlaps, boot_key

MAX_TRACES = 16384  # that are checked for overlaps


def without_overlaps(
    batches: Iterable[Batch], read_again: Callable[[], Iterable[Batch]] | None
) -> Iterator[Batch]:
    """Count once what the traces of one file, or of one recorder, both hold.

    They seldom overlap, and looking for that costs as much as reading. So we begin only when a
    trace starts before another of its boot has ended, and first catch up on those that have been
    read already, if `read_again` allows.
    """
    remaining = iter(batches)
    ends: dict[Hashable, dict[Hashable, int | None]] = {}  # by boot and trace; None while it runs
    for batch in remaining:
        header, key = batch.header, trace_key(batch.header)
        if header.host is not None and header.start_ns is not None and len(ends) < MAX_TRACES:
            boot = ends.setdefault(boot_key(header), {})
            others = () if key in boot else boot.values()
            if any(end_ns is None or end_ns > header.start_ns for end_ns in others):
                break
            if len(boot) < MAX_TRACES:
                boot[key] = (batch.end.time_ns or 0) if batch.end else None
        yield batch
    else:
        return
    overlaps = Overlaps(is_source=True)
    for earlier in read_again() if read_again else ():
        if earlier.header.trace_id == header.trace_id:
            break
        overlaps.filter(earlier)
    yield overlaps.filter(batch)
    yield from map(overlaps.filter, remaining)
