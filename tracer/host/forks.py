"""The former home of `tracer.files.forks`."""

from tracer.files.forks import close, forget, private

__all__ = ["close", "forget", "private"]
