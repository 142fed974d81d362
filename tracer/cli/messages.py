"""Our own lines on stderr."""

import contextlib
import os

from tracer.redaction import without_secrets
from tracer.text import printable

_STDERR = 2
_MAX_REMEMBERED = 10_000
_said: set[str] = set()


def say(text: str) -> None:
    """Print one line, unless it has been printed before."""
    line = printable(without_secrets(text))
    if line in _said:
        return
    if len(_said) < _MAX_REMEMBERED:
        _said.add(line)
    # A closed terminal is no reason to stop recording.
    with contextlib.suppress(OSError):
        os.write(_STDERR, f"kfd-tracer: {line}\n".encode())
