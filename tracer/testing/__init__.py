"""Help with tests: a simulated GPU that plays a `Story`, and the `kfd_trace` fixture."""

from typing import TYPE_CHECKING

from tracer import lazy

if TYPE_CHECKING:
    from tracer.testing.guard import TraceGuard
    from tracer.testing.simulated_gpu import SimulatedGpu
    from tracer.testing.story import Story
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            "SimulatedGpu": "tracer.testing.simulated_gpu",
            "Story": "tracer.testing.story",
            "TraceGuard": "tracer.testing.guard",
        },
    )

__all__ = ["SimulatedGpu", "Story", "TraceGuard"]
