"""The old home of what is now in `tracer.files`."""

from tracer.files import Output, write_all

__all__ = ["Output", "write_all"]
