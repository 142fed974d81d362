"""How the sources of one trace cooperate, in whatever order they were listed.

Sources start one at a time. Each puts what it offers on `feed.peers` as early as it can. One that
needs another's offer in order to start calls `wait_for_others` first: the trace then starts the
rest, and comes back to it. Everything here runs on the trio thread, and only that call waits.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Protocol

import trio

from tracer.kfd.scope import Coverage
from tracer.records.batch import Batch

# Set for each source's task. Calling it lets the trace go on to start the next source.
STEP_ASIDE: ContextVar[Callable[[], None]] = ContextVar("STEP_ASIDE")


# Sees each batch of the driver's events before other processes' are taken out, and returns the
# batch to go on with. Its second argument empties the driver's queues, and returns what they held
# without sending it. The third is true for the last batch. A batch may be empty.
DriverTap = Callable[[Batch, Callable[[], Batch], bool], Batch]


class DriverEvents(Protocol):
    """What the `Kfd` source offers, once it has descriptors for at least one GPU."""

    # Whose events its own descriptors get.
    coverage: Coverage
    # The GPUs that it reads.
    gpu_ids: list[int]
    # The event masks that a worker must open on each of those GPUs, for `serve_fds`.
    masks: list[int]
    # Whether no GPU of this machine is hidden from it, or refused.
    has_every_gpu: bool

    def wants(self, pid: int) -> bool:
        """Whether this process's events are kept, when the driver sends them."""

    async def serve_fds(self, fds: Sequence[tuple[int, int, int]], pid: int) -> None:
        """Read a worker's (gpu_id, mask, fd) until it exits, and then close them."""

    def drain(self) -> None:
        """Read and send all that the driver holds now. After the end, do nothing."""

    def received(self) -> Mapping[str, int]:
        """Count the events read so far, by `kind`, those of other processes included.

        Every kind that was asked for is a key. Call `drain` first to bring it up to date.
        """


class ProcessWatcher(Protocol):
    """What the `Host` source offers. Each call takes about a microsecond."""

    # Whether it searches the driver's list of processes for those of the job.
    finds_workers: bool

    def saw(self, pids: Iterable[int]) -> None:
        """The driver has sent events about these processes or threads."""

    def describe(self, pids: Iterable[int], *, mappings: bool = False) -> None:
        """Record who these processes are. They need not use a GPU."""

    def announce(self, pid: int, name: str | None, variables: Mapping[str, str] | None) -> None:
        """A process of the job uses a GPU, and may say what it is called and which rank it is.

        `variables` are its present values of `host.processes.JOB_VARIABLES`. They outrank /proc,
        which shows only the environment of the last exec.
        """

    def mark_covered(self, pid: int) -> None:
        """We hold this worker's own descriptors, and so get its events."""

    def renumber(self, pid: int, driver_pid: int) -> None:
        """The driver's events carry `driver_pid` for this process of our container."""


class Peers:
    """What the sources of one trace offer each other. It is `feed.peers`."""

    def __init__(self) -> None:
        # Set by `Kfd`. None after `wait_for_others` means that this trace has no driver events.
        self.driver: DriverEvents | None = None
        # Set by the source that counts what the driver dropped.
        self.driver_tap: DriverTap | None = None
        # Set by `Host`.
        self.host: ProcessWatcher | None = None
        # Set by `Runtime` before it waits for anything, so that `Kfd` does not load the shim too.
        self.has_runtime = False
        self._before_exit: list[Callable[[int], None]] = []
        self._all_launched = trio.Event()

    async def wait_for_others(self) -> None:
        """Wait until every other source has started, or is waiting here too.

        Call it before `task_status.started()`. Cancelling it leaves nothing behind.
        """
        STEP_ASIDE.get()()
        await self._all_launched.wait()

    def describe_processes(self, pids: Iterable[int], *, mappings: bool = False) -> None:
        """Ask for a `Process` record for each pid, and later its `ProcessExit`.

        The pids are those of our own /proc. With `mappings`, their `Mapping` records come too.
        Repeats are cheap. Nothing comes for a kernel thread, or without a `Host` source.
        """
        if self.host is not None:
            self.host.describe(pids, mappings=mappings)

    @contextlib.contextmanager
    def before_exit(self, flush: Callable[[int], None]) -> Iterator[None]:
        """Within the block, call `flush(pid)` just before each `ProcessExit` is sent.

        A source uses it to send what it still holds about that process.
        """
        self._before_exit.append(flush)
        try:
            yield
        finally:
            self._before_exit.remove(flush)

    def flush_exited(self, pid: int) -> None:
        """Have every source send what it holds about a process, ahead of its `ProcessExit`."""
        for flush in list(self._before_exit):
            flush(pid)

    def mark_all_launched(self) -> None:
        """Wake the sources in `wait_for_others`. Only the trace calls this."""
        self._all_launched.set()
