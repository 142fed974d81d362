"""Where records go. A sink is any `async def sink(batches)`; these are ours."""

from typing import TYPE_CHECKING

from tracer import lazy

if TYPE_CHECKING:
    from tracer.sinks.file import File
    from tracer.sinks.flight_recorder import FlightRecorder
    from tracer.sinks.metrics import Metrics
    from tracer.sinks.nats import Nats
    from tracer.sinks.terminal import Terminal
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            "File": "tracer.sinks.file",
            "Terminal": "tracer.sinks.terminal",
            "FlightRecorder": "tracer.sinks.flight_recorder",
            "Metrics": "tracer.sinks.metrics",
            "Nats": "tracer.sinks.nats",
        },
    )

__all__ = ["File", "FlightRecorder", "Metrics", "Nats", "Terminal"]
