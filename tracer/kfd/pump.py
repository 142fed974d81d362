"""The native thread that empties descriptors into a large buffer, whatever Python is doing."""

from collections.abc import Sequence
from typing import NamedTuple

from tracer.errors import UnavailableError, from_os_error
from tracer.files import forks
from tracer.kfd import native

BUFFER_BYTES = 24 << 20  # about 450,000 events
TAKE_BYTES = 512 << 10
END_OF_INPUT = -1  # in place of an errno

NOT_BUILT = (
    "--realtime needs the C part, so tracing goes on without it: install gcc and Python's headers, "
    "then install kfd-tracer again"
)
NOT_ALLOWED = (
    "the pump runs at normal priority, so a busy machine may still lose events: for real-time "
    "priority run as root, or allow it with ulimit -r 1"
)


class Piece(NamedTuple):
    """Some of one descriptor's bytes, with what was lost before them or went wrong after."""

    source: int  # the descriptor's position in the pump's list
    data: bytes
    is_one_read: bool  # and a long one. Short reads prove that nothing was lost, and are joined.
    dropped: int  # lines before `data` that the buffer had no room for
    dropped_long_read: bool
    error: int  # after `data`: an errno, or END_OF_INPUT


class Pump:
    """The caller keeps the descriptors open until `stop` has returned.

    With a `queue_bytes` of None they are pipes: a full buffer then makes the pump wait, not drop.
    """

    def __init__(
        self, fds: Sequence[int], queue_bytes: int | None, buffer_bytes: int = BUFFER_BYTES
    ) -> None:
        try:
            self._pump = native.MODULE.Pump(tuple(fds), queue_bytes or 0, buffer_bytes)
        except OSError as error:
            raise from_os_error(
                UnavailableError, "cannot start --realtime's thread", error
            ) from error
        self.priority = "realtime" if self._pump.is_realtime() else "normal"
        self._own_fds = [forks.private(fd) for fd in self._pump.fds()]

    def fileno(self) -> int:
        """Return a descriptor that is readable while there is something to take."""
        fd: int = self._pump.fileno()
        return fd

    def take(self) -> list[Piece]:
        """Return the oldest pieces, in order for each descriptor."""
        return list(map(Piece._make, self._pump.take(TAKE_BYTES)))

    def stop(self) -> None:
        """End the thread. What it has read can still be taken."""
        self._pump.stop()

    def close(self) -> None:
        """End the thread, and drop what it has read."""
        while self._own_fds:
            forks.forget(self._own_fds.pop())
        self._pump.close()
