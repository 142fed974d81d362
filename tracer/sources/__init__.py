"""Where records come from. A source is any `async def source(feed)`; these are ours."""

from typing import TYPE_CHECKING

from tracer import lazy

if TYPE_CHECKING:
    from tracer.sources.causes import Causes
    from tracer.sources.counters import Counters
    from tracer.sources.host import Host
    from tracer.sources.kfd import Kfd
    from tracer.sources.nats import Nats
    from tracer.sources.replay import Replay
    from tracer.sources.runtime import Runtime
    from tracer.sources.samples import Samples
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            "Kfd": "tracer.sources.kfd",
            "Replay": "tracer.sources.replay",
            "Causes": "tracer.sources.causes",
            "Counters": "tracer.sources.counters",
            "Samples": "tracer.sources.samples",
            "Host": "tracer.sources.host",
            "Runtime": "tracer.sources.runtime",
            "Nats": "tracer.sources.nats",
        },
    )

__all__ = ["Causes", "Counters", "Host", "Kfd", "Nats", "Replay", "Runtime", "Samples"]
