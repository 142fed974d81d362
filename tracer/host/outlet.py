"""Where the sampler's and the inspector's threads hand over what they found."""

import threading
from collections.abc import Callable, Sequence

from tracer.host.watched import PIECE, Watched
from tracer.records import Process, Record


class Outlet:
    """Nothing about a process passes after its exit, when the pid may be another's."""

    def __init__(
        self, send: Callable[[Sequence[Record]], None], notice: Callable[[str, str], None]
    ) -> None:
        self._send, self._notice = send, notice
        self._lock = threading.Lock()
        self._said: set[str] = set()

    def send(self, records: Sequence[Record]) -> None:
        for start in range(0, len(records), PIECE):
            self._send(records[start : start + PIECE])

    def notice(self, topic: str, text: str, *, once: bool = True) -> None:
        if not once or topic not in self._said:
            self._said.add(topic)
            self._notice(topic, text)

    def announce(self, watched: Watched, description: Process, *, if_first: bool = False) -> bool:
        """Returns whether that was news."""
        with self._lock:
            if watched.is_over or (if_first and watched.description):
                return False
            self.send(news := watched.announce(description))
            return bool(news)

    def send_about(
        self, watched: Watched, records: Sequence[Record], *, last: bool = False
    ) -> None:
        with self._lock:
            if not watched.is_over:
                watched.is_over = last
                self.send(records)
