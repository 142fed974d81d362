"""Several inputs as one stream in which every trace knows its host.

Traces come one after the other, not interleaved by time. That holds one frame and one trace's
open spans at once however many hosts there are, and nothing downstream needs an order: spans
already follow their end. `Header.unix_ns` puts the hosts on one clock.
"""

import os
from collections.abc import Hashable, Iterable, Iterator

import attrs

from tracer import text
from tracer.records.batch import Batch
from tracer.records.header import Header


def distinct(paths: Iterable[str]) -> list[str]:
    """Each file once, however often and by whatever names it was given."""
    found: dict[Hashable, str] = {}
    for path in paths:
        found.setdefault(identity(path) or path, path)
    return list(found.values())


def identity(path: str | int) -> tuple[int, int] | None:
    """What is equal for two names of one file; "-" is standard input. None if there is none."""
    try:
        status = os.stat(0 if path == "-" else path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def with_hosts(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Give a text log, which names no host, its file's name for one.

    Two logs may be from two machines, and then the same pid in both is two processes.
    """
    named: dict[Header, Header] = {}
    for batch in batches:
        header = batch.header
        if header.host is None and isinstance(file := header.settings.get("file"), str):
            if header not in named:
                named[header] = attrs.evolve(header, host=text.decode(os.fsencode(file)))
            batch = batch.with_origin(named.pop(header) if batch.end else named[header], batch.end)
        yield batch
