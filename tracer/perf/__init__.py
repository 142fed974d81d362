"""Linux's perf_event counters, outside a trace: `list_blocks` and `CounterSet`. See docs/perf.md.

Inside, `names` turns text into `events`, with the help of `pmus` and `tracepoints`. `descriptors`
opens them, and then `counting` reads totals, or `sampling` drains rings into a `decoder`.
`probes` has the kernel probes behind `sources.Causes`.
"""

from typing import TYPE_CHECKING

from tracer import lazy

if TYPE_CHECKING:
    from tracer.perf.blocks import Block, list_blocks
    from tracer.perf.counter_set import CounterSet
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            "Block": "tracer.perf.blocks",
            "list_blocks": "tracer.perf.blocks",
            "CounterSet": "tracer.perf.counter_set",
        },
    )

__all__ = ["Block", "CounterSet", "list_blocks"]
