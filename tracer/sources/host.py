"""The context of the driver's events: an eviction names no culprit, so record the suspects."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence

import attrs
import trio

from tracer.errors import UnavailableError
from tracer.host import processes
from tracer.host.outlet import Outlet
from tracer.host.sampler import Sampler
from tracer.records import ProcessExit, Record
from tracer.records.batch import Batch
from tracer.text import decode
from tracer.trace.feed import Feed

# Seconds that the last readings may take. The second is for a locked address space.
LAST_READINGS, LAST_INSPECTION = 5.0, 1.0


class Host:
    """Records the host's memory management, settings and kernel log, and who each process is.

    It also reads the driver's per-process counters. None of this needs a privilege, but for the
    kernel log. Readings come ten times a second during events, and otherwise as seldom as keeps
    the cost negligible; an `interval` is the most seconds between them, whatever that costs.

    The reading is done on two threads, which end with the trace.
    """

    def __init__(self, *, interval: float | None = None) -> None:
        if interval is not None and not 0.001 <= interval < math.inf:
            raise ValueError("interval must be a number of seconds, 0.001 or more")
        self._interval = interval and min(interval, 3600)

    async def __call__(
        self, feed: Feed, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        await _Run(feed, self._interval).run(task_status)


class _Run:
    """One trace's threads. They hand each batch to the trio thread, and wait until it is taken."""

    def __init__(self, feed: Feed, interval: float | None) -> None:
        self._feed = feed
        self._token = trio.lowlevel.current_trio_token()
        self._is_open = True
        self._failed = trio.Event()
        self._failure: Exception | None = None
        self._threads: list[tuple[threading.Thread, trio.Event]] = []
        self._outlet = Outlet(self._send, self._notice)
        self._sampler = Sampler(self._outlet, feed.pid, interval)
        self._sampler.sees_target_only = self._sees_target_only

    def saw(self, pids: Iterable[int]) -> None:
        """Events have come from these processes or threads. This takes about a microsecond."""
        self._sampler.saw(pids)

    def describe(self, pids: Iterable[int], *, mappings: bool = False) -> None:
        """Record who these processes are, though they may use no GPU."""
        self._sampler.describe(pids, mappings=mappings)

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        feed, sampler = self._feed, self._sampler
        with contextlib.closing(sampler.log):
            self._describe()
            feed.peers.host = self
            task_status.started()
            try:
                # Threads started earlier would compete with the launch, and describe the launcher.
                try:
                    await feed.wait_running()
                finally:
                    self._start()
                await self._failed.wait()
            finally:
                with trio.CancelScope(shield=True):
                    await self._stop()
                if self._failure:
                    raise self._failure

    def _describe(self) -> None:
        sampler, target = self._sampler, self._feed.target
        self._feed.describe(
            context={
                "vmstat": sampler.memory.has_vmstat,
                "pressure": sampler.memory.has_pressure,
                "kernel_log": sampler.log.problem is None,
                "process_counters": sampler.roster.has_counters,
                "host_pids": sampler.roster.sees_host_pids,
            }
        )
        if target.kind == "command" and (watched := sampler.roster.target):
            # Said in advance, since a short command is gone before anyone can look at it.
            watched.variables = target.environment
            name = decode(os.path.basename(os.fsencode(target.command[0]))[:15])
            self._feed.send_nowait(watched.announce(attrs.evolve(watched.outline(), name=name)))

    def _sees_target_only(self) -> bool:
        """With a runtime's shim in the job, its children's events arrive too."""
        driver = self._feed.peers.driver
        if driver is None or driver.coverage != "process" or self._feed.pid is None:
            return False
        has_shim = self._feed.peers.has_runtime or "runtime" in self._feed.shared
        return not has_shim or not processes.has_gpu_children(self._feed.pid)

    def _start(self) -> None:
        for name, work in (
            ("sampler", self._sampler.run),
            ("inspector", self._sampler.inspector.run),
        ):
            done = trio.Event()
            thread = threading.Thread(
                target=self._work, args=(work, done), name=f"tracer host {name}", daemon=True
            )
            try:
                thread.start()
            except RuntimeError as error:
                raise UnavailableError(
                    f"cannot record the host's context: {error}; raise the limit (ulimit -u)"
                ) from error
            self._threads.append((thread, done))

    def _work(self, work: Callable[[], None], done: trio.Event) -> None:
        with contextlib.suppress(trio.RunFinishedError):  # given up, and the trace is long over
            try:
                work()
            except Exception as error:
                self._failure = error
                self._token.run_sync_soon(self._failed.set)
            self._token.run_sync_soon(done.set)

    async def _stop(self) -> None:
        self._sampler.stop()
        limits = LAST_READINGS, LAST_INSPECTION
        for (thread, done), limit in zip(self._threads, limits, strict=False):
            with trio.move_on_after(limit):
                await done.wait()
                thread.join()
        self._is_open = False
        if (pid := self._sampler.inspector.is_at) is not None:
            self._feed.notice(
                "mappings",
                f"the address space of process {pid} stayed locked, so its last mappings are not "
                "recorded: the driver or the kernel's memory management may be holding it",
            )

    def _send(self, records: Sequence[Record]) -> None:
        batch = Batch(records)
        self._hand_over(lambda: self._deliver(batch))

    def _deliver(self, batch: Batch) -> None:
        if runtime := self._feed.shared.get("runtime"):
            for exit_ in batch.records(ProcessExit):
                runtime.finish(exit_.pid)  # a process's last kernels come before its exit
        for exit_ in batch.records(ProcessExit):
            self._feed.peers.flush_exited(exit_.pid)
        self._feed.send_nowait(batch)

    def _notice(self, topic: str, text: str) -> None:
        self._hand_over(lambda: self._feed.notice(topic, text))

    def _hand_over(self, deliver: Callable[[], None]) -> None:
        trio.from_thread.run_sync(
            lambda: deliver() if self._is_open else None, trio_token=self._token
        )
