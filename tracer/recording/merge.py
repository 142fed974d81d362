"""Telling apart the traces of several inputs."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator

import attrs

from tracer import text
from tracer.logs.boots import KERNEL_LOG, RUNTIME_STDERR
from tracer.records import Notice
from tracer.records.batch import Batch
from tracer.records.header import Header, trace_key
from tracer.records.overlap import Overlaps, boot_key

MAX_TRACES = 16384  # that are checked for overlaps
MAX_HELD_RECORDS = 100_000  # of jobs' stderr, while we wait for a kernel log


def with_hosts(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Give a text log, which names no host, its file's name for one.

    Two logs may be from two machines, and then the same pid in both is two processes.
    """
    named: dict[Header, Header] = {}
    for batch in batches:
        header = batch.header
        file = _file_name(header)
        if header.host is not None or file is None:
            yield batch
            continue
        if header not in named:
            named[header] = attrs.evolve(header, host=file)
        yield batch.with_origin(named.pop(header) if batch.end else named[header], batch.end)


def with_stderr_in_its_boot(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Take a job's stderr to be from the kernel log beside it, if that is of a single boot.

    The two tell of the same crash, which then counts once. Give it what `with_hosts` yields.
    """
    held: list[Batch] = []
    held_records = 0
    boots: dict[Hashable, Header] = {}
    for batch in batches:
        form = batch.header.settings.get("format")
        if form == RUNTIME_STDERR and held_records < MAX_HELD_RECORDS:
            held.append(batch)
            held_records += len(batch) + 1
            continue
        if form == RUNTIME_STDERR:  # too long to hold, so it is read by itself
            yield from held
            held = []
        elif form == KERNEL_LOG and len(boots) < MAX_TRACES:
            boots.setdefault(boot_key(batch.header), batch.header)
        yield batch
    moved: dict[Header, Header] = {}
    for batch in held:
        if len(boots) == 1:
            yield from _into_boot(batch, *boots.values(), moved=moved)
        else:
            yield batch


def _into_boot(batch: Batch, log: Header, *, moved: dict[Header, Header]) -> Iterator[Batch]:
    """The stderr's own times are on another clock, so only its dates as text are kept."""
    own = batch.header
    file = _file_name(own)
    if own.host not in (file, log.host):
        yield batch
        return
    if own not in moved:
        moved[own] = attrs.evolve(log, trace_id=own.trace_id, settings=own.settings)
        yield Batch(header=moved[own])
        remark = f"{file} was taken to be from the same machine and boot as the kernel log"
        yield Batch([Notice(time_ns=None, topic="log", text=remark)], header=moved[own])
    end = batch.end and attrs.evolve(batch.end, time_ns=log.start_ns)
    if batch or end:
        lines = [attrs.evolve(line, time_ns=None) for line in batch]
        yield Batch(lines, header=moved[own], end=end)


def _file_name(header: Header) -> str | None:
    file = header.settings.get("file")
    return text.decode(os.fsencode(file)) if isinstance(file, str) else None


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
