"""Reading several logs together: which machine each is of, and what two of them both tell."""

import os
from collections.abc import Hashable, Iterable, Iterator

import attrs

from tracer import text
from tracer.logs.boots import KERNEL_LOG, RUNTIME_STDERR
from tracer.logs.stamps import find_wall_time
from tracer.records import KernelLog, Notice, Record
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.overlap import boot_key

MAX_BOOTS = 16384
MAX_HELD_RECORDS = 100_000  # of jobs' stderr, while we wait for a kernel log
MAX_REMEMBERED_LINES = 200_000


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


def without_repeated_lines(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Leave out the kernel's lines that an earlier file had, as the journal has kern.log's."""
    first_files: dict[Hashable, object] = {}

    def is_new(record: Record, header: Header) -> bool:
        key = _identity(record, header)
        file = header.settings.get("file")
        if key is not None and len(first_files) < MAX_REMEMBERED_LINES:
            first_files.setdefault(key, file)
        return first_files.get(key, file) == file

    for batch in batches:
        if batch and batch.header.settings.get("format") == KERNEL_LOG:
            new = [record for record in batch if is_new(record, batch.header)]
            if new or batch.end:
                yield Batch(new, header=batch.header, end=batch.end)
        else:
            yield batch


def _identity(line: Record, header: Header) -> Hashable:
    """Return what is the same in every spelling of a line, or None if it has no time."""
    if not isinstance(line, KernelLog) or line.time_ns is None:
        return None
    wall = find_wall_time(line.stamp or "")
    if wall is None:
        return header.host, line.time_ns, line.text
    return header.host, wall.month_number, wall.day, wall.of_day_ns // text.SECOND_NS, line.text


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
        elif form == KERNEL_LOG and len(boots) < MAX_BOOTS:
            boots.setdefault(boot_key(batch.header), batch.header)
        yield batch
    moved: dict[Header, Header] = {}
    for batch in held:
        if len(boots) == 1:
            yield from _into_boot(batch, *boots.values(), moved=moved)
        else:
            yield batch


def _into_boot(batch: Batch, log: Header, *, moved: dict[Header, Header]) -> Iterator[Batch]:
    """The stderr's times move to the log's clock if both have full dates, and are else dropped."""
    own = batch.header
    file = _file_name(own)
    began_ns, log_began_ns = own.start_unix_ns, log.start_unix_ns
    is_earlier = began_ns is not None and log_began_ns is not None and began_ns < log_began_ns
    if own.host not in (file, log.host) or is_earlier:
        yield batch
        return
    if own not in moved:
        moved[own] = attrs.evolve(log, trace_id=own.trace_id, settings=own.settings)
        yield Batch(header=moved[own])
        remark = f"{file} was taken to be from the same machine and boot as the kernel log"
        yield Batch([Notice(time_ns=None, topic="log", text=remark)], header=moved[own])
    end = batch.end and attrs.evolve(batch.end, time_ns=log.start_ns)
    if batch or end:
        lines = [attrs.evolve(line, time_ns=_on_clock_of(log, own, line)) for line in batch]
        yield Batch(lines, header=moved[own], end=end)


def _on_clock_of(log: Header, own: Header, line: Record) -> int | None:
    unix_ns, offset_ns = own.unix_ns(line.time_ns), log.unix_ns(0)
    return None if unix_ns is None or offset_ns is None else unix_ns - offset_ns


def _file_name(header: Header) -> str | None:
    file = header.settings.get("file")
    return text.decode(os.fsencode(file)) if isinstance(file, str) else None
