"""A simulated GPU, for demos and for testing code that uses a trace."""

from tracer.testing.simulated_gpu import SimulatedGpu

__all__ = ["SimulatedGpu"]
