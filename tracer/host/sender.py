"""Where the sampler's and the inspector's threads hand over what they found.

Both threads describe processes, so one lock keeps this rule: nothing about a process is sent after
its exit, when the pid may be another's.
"""

import threading
from collections.abc import Callable, Sequence

from tracer.host.watched import RECORDS_AT_ONCE, WatchedProcess
from tracer.records import Process, Record


class Sender:
    """Passes records to `send` and notices to `notice`. Both block until the trace has them."""

    def __init__(
        self, send: Callable[[Sequence[Record]], None], notice: Callable[[str, str], None]
    ) -> None:
        self._send = send
        self._notice = notice
        self._lock = threading.Lock()
        self._topics: set[str] = set()

    def send(self, records: Sequence[Record]) -> None:
        """Send records that are about no one process, or that the sampler knows to be in time."""
        for start in range(0, len(records), RECORDS_AT_ONCE):
            self._send(records[start : start + RECORDS_AT_ONCE])

    def wait_for_trace(self) -> None:
        """Wait until the trace's own thread has had a turn."""
        self._send(())

    def notice(self, topic: str, text: str, *, once: bool = True) -> None:
        """Tell the user something. With `once`, later notices on the topic are dropped."""
        if not once or topic not in self._topics:
            self._topics.add(topic)
            self._notice(topic, text)

    def describe(self, watched: WatchedProcess, description: Process) -> bool:
        """Send a process's description if it differs from the last. Return whether it did."""
        with self._lock:
            return self._describe(watched, description)

    def refresh(self, watched: WatchedProcess) -> None:
        """Describe a process by what is known already, if that is news."""
        with self._lock:
            self._describe(watched, watched.description or watched.outline())

    def send_about(
        self, watched: WatchedProcess, records: Sequence[Record], *, last: bool = False
    ) -> None:
        """Send records about a process, unless its `last` ones have been sent."""
        with self._lock:
            if not watched.is_over:
                watched.is_over = last
                self.send(records)

    def _describe(self, watched: WatchedProcess, description: Process) -> bool:
        if watched.is_over:
            return False
        news = watched.update_description(description)
        self.send(news)
        return bool(news)
