"""Names the line of code that caused a stall, for the live views."""

from collections.abc import Hashable

from tracer.analysis import cause_words
from tracer.analysis.symbols.lookup import Symbols
from tracer.records.causes import StallCause
from tracer.records.header import Header
from tracer.records.overlap import boot_key

MAX_HOSTS = 64


class Sites:
    """Looking a site up may read the culprit's files, so call it on a worker thread."""

    def __init__(self) -> None:
        self._symbols: dict[Hashable, Symbols] = {}

    def of(self, header: Header, cause: StallCause) -> str | None:
        """Return a place such as "trim (allocator.c:88)", or None if none is known."""
        if cause.cause not in cause_words.CALLS:  # then that code only happened to be running
            return None
        key = boot_key(header)
        if key not in self._symbols:
            if len(self._symbols) >= MAX_HOSTS:
                del self._symbols[next(iter(self._symbols))]
            self._symbols[key] = Symbols(header)
        found = self._symbols[key].culprit_site(cause)
        if found is None:
            return None
        _, location = found
        return str(location)
