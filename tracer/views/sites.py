"""Names the line of code that caused a stall, for the live views."""

from collections.abc import Hashable

from tracer.analysis.symbols.lookup import Location, Symbols, is_plumbing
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
        key = boot_key(header)
        if key not in self._symbols:
            if len(self._symbols) >= MAX_HOSTS:
                del self._symbols[next(iter(self._symbols))]
            self._symbols[key] = Symbols(header)
        if cause.python_file:
            file, function, line = cause.python_file, cause.python_function, cause.python_line
            return str(Location(path=file, file=file, function=function, line=line))
        frames = zip(cause.user_files, cause.user_offsets, cause.user_build_ids, strict=False)
        for path, offset, build_id in frames:
            if path and not is_plumbing(path):
                symbols = self._symbols[key]
                return str(symbols.locate_in_file(path, offset, build_id or None, cause.time_ns))
        return None
