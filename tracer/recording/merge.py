"""Telling apart the traces of several inputs."""

import os
from collections.abc import Iterable, Iterator

import attrs

from tracer import text
from tracer.files import identity
from tracer.recording.paths import distinct
from tracer.records.batch import Batch
from tracer.records.header import Header

__all__ = ["distinct", "identity", "with_hosts"]


def with_hosts(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Give a text log, which names no host, its file's name for one.

    Two logs may be from two machines, and then the same pid in both is two processes.
    """
    named: dict[Header, Header] = {}
    for batch in batches:
        header = batch.header
        file = header.settings.get("file")
        if header.host is not None or not isinstance(file, str):
            yield batch
            continue
        if header not in named:
            named[header] = attrs.evolve(header, host=text.decode(os.fsencode(file)))
        yield batch.with_origin(named.pop(header) if batch.end else named[header], batch.end)
