"""See what the AMD GPU driver did to your job, and why.

Trace a command, and ask what slowed it:

    file = tracer.sinks.File("app.msgpack")
    with tracer.sync.open_trace(command=["./app"], sinks=[file]) as trace:
        trace.wait()
    with tracer.read("app.msgpack") as recording:
        print(tracer.analysis.analyse(recording).summary)

Where to look:

    open_trace   runs a trace under trio; `aio` has it for asyncio, and `sync` for a plain `with`
    sources      where records come from: the driver, the host, perf_event, the ROCm runtime
    sinks        where they go: a file, a terminal, a flight recorder, Prometheus, NATS
    records      the types of record, such as `Stall` and `Migration`
    read         opens recordings and logs
    analysis     turns records into a report, or into running totals
    mark         names a step or a request from inside the job
    testing      a simulated GPU, and the `kfd_trace` fixture's type
"""

from typing import TYPE_CHECKING

from tracer import lazy
from tracer.version import VERSION as __version__  # noqa: F401

if TYPE_CHECKING:
    from tracer import aio, analysis, perf, records, runtime, sinks, sources, sync, testing
    from tracer.errors import CommandError, InputError, OutputError, TracerError, UnavailableError
    from tracer.kfd.topology import list_gpus
    from tracer.marks.job import mark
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
            "mark": "tracer.marks.job",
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
    "mark",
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
