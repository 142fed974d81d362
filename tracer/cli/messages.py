"""Our own lines on stderr."""

import contextlib
import os

from tracer.redaction import without_secrets
from tracer.text import printable

_said: set[str] = set()


def say(text: str) -> None:
    """Print one line, once. A closed terminal is no reason to stop recording."""
    line = printable(without_secrets(text))
    if line not in _said:
        if len(_said) < 10_000:
            _said.add(line)
        with contextlib.suppress(OSError):
            os.write(2, f"kfd-tracer: {line}\n".encode())
