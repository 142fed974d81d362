"""See what the AMD GPU driver did to your job, and why.

`open_trace` runs `sources` and sends their `records` to `sinks` and subscribers, under trio;
`aio` and `sync` do the same for asyncio and a plain `with`. `read` opens a recording.
docs/architecture.md has the floors that the modules stand on.
"""

from typing import TYPE_CHECKING

from tracer import lazy
from tracer.version import VERSION as __version__  # noqa: F401

if TYPE_CHECKING:
    from tracer import aio, analysis, perf, records, runtime, sinks, sources, sync, testing
    from tracer.errors import CommandError, InputError, OutputError, TracerError, UnavailableError
    from tracer.kfd.topology import list_gpus
    from tracer.opening import open_trace
    from tracer.recording.reader import Recording, read
    from tracer.records.batch import Batch
    from tracer.records.header import End, Gpu, Header
    from tracer.trace.channels import Batches
    from tracer.trace.feed import Feed
    from tracer.trace.nursery import Trace
    from tracer.trace.subscription import Subscription
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            "aio": "tracer.aio",
            "analysis": "tracer.analysis",
            "perf": "tracer.perf",
            "records": "tracer.records",
            "runtime": "tracer.runtime",
            "sinks": "tracer.sinks",
            "sources": "tracer.sources",
            "sync": "tracer.sync",
            "testing": "tracer.testing",
            "TracerError": "tracer.errors",
            "UnavailableError": "tracer.errors",
            "InputError": "tracer.errors",
            "OutputError": "tracer.errors",
            "CommandError": "tracer.errors",
            "Batch": "tracer.records.batch",
            "Header": "tracer.records.header",
            "Gpu": "tracer.records.header",
            "End": "tracer.records.header",
            "read": "tracer.recording.reader",
            "Recording": "tracer.recording.reader",
            "open_trace": "tracer.opening",
            "Trace": "tracer.trace.nursery",
            "Feed": "tracer.trace.feed",
            "Batches": "tracer.trace.channels",
            "Subscription": "tracer.trace.subscription",
            "list_gpus": "tracer.kfd.topology",
        },
    )

__all__ = [
    "Batch",
    "Batches",
    "CommandError",
    "End",
    "Feed",
    "Gpu",
    "Header",
    "InputError",
    "OutputError",
    "Recording",
    "Subscription",
    "Trace",
    "TracerError",
    "UnavailableError",
    "aio",
    "analysis",
    "list_gpus",
    "open_trace",
    "perf",
    "read",
    "records",
    "runtime",
    "sinks",
    "sources",
    "sync",
    "testing",
]
