"""The context of the driver's events: the host's memory management, and who each process is.

Two threads do the reading (`host/sampler.py` and `host/inspector.py`), so that the tasks that empty
the driver's queues never wait for /proc. This module starts and stops them, and carries what they
find over to the trio thread.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs
import trio

from tracer.clock import now_ns
from tracer.errors import UnavailableError
from tracer.host import processes, procfs, strays
from tracer.host.sampler import Sampler, Workers
from tracer.host.sender import Sender
from tracer.host.watched import WatchedProcess
from tracer.records import Process, ProcessExit, Record
from tracer.records.batch import Batch
from tracer.text import decode
from tracer.trace.feed import Feed
from tracer.trace.target import wait_for_exit

# At the end, a thread that stays blocked in the kernel for this many seconds is left behind.
BLOCKED_SECONDS = 1.0
# One that is only short of CPU time gets this long.
LAST_READINGS_SECONDS = 20.0
MAX_EXIT_WATCHES = 128  # each takes a descriptor
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.001, 3600
_TASK_NAME_BYTES = 15


class Host:
    """A source of the host's memory activity, settings and kernel log, and of who each process is.

    It also reads the driver's per-process counters. None of this needs a privilege, but for the
    kernel log. Readings come ten times a second during events, and otherwise as seldom as keeps
    the cost negligible. An `interval` is the most seconds between them, whatever that costs.

    The reading is done on two threads. When the source is cancelled, they take their last readings
    and end; one that the kernel keeps blocked is left to end by itself, and a notice says so.
    """

    def __init__(self, *, interval: float | None = None) -> None:
        if interval is not None:
            if not _SHORTEST_INTERVAL <= interval < math.inf:
                raise ValueError("interval must be a number of seconds, 0.001 or more")
            interval = min(interval, _LONGEST_INTERVAL)
        self._interval = interval

    async def __call__(
        self, feed: Feed, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        await _Run(feed, self._interval).run(task_status)


@attrs.frozen
class _Thread:
    thread: threading.Thread
    done: trio.Event

    async def wait(self) -> bool:
        """Wait for it to end. Return True if it was given up because it is blocked."""
        assert self.thread.native_id is not None
        deadline = time.monotonic() + LAST_READINGS_SECONDS
        while time.monotonic() < deadline:
            before = procfs.sleeping_since(self.thread.native_id)
            if await self._ends_within(BLOCKED_SECONDS):
                self.thread.join()
                break
            if before is not None and before == procfs.sleeping_since(self.thread.native_id):
                return True
        return False

    async def _ends_within(self, seconds: float) -> bool:
        # By the real clock, since a test's virtual one does not hurry a thread.
        deadline = time.monotonic() + seconds
        while not self.done.is_set() and time.monotonic() < deadline:
            with trio.move_on_after(deadline - min(time.monotonic(), deadline)):
                await self.done.wait()
        return self.done.is_set()


class _Run:
    """One trace's threads. They hand each batch to the trio thread, and wait until it is taken.

    It is `feed.peers.host`, and so has the methods of `ProcessWatcher`.
    """

    def __init__(self, feed: Feed, interval: float | None) -> None:
        self._feed = feed
        self._token = trio.lowlevel.current_trio_token()
        self._is_open = True
        self._has_covered_workers = False
        self._failed = trio.Event()
        self._failure: Exception | None = None
        self._threads: list[_Thread] = []
        self._exit_watchers: trio.Nursery | None = None
        self._awaited: set[WatchedProcess] = set()
        self._sampler = Sampler(Sender(self._send, self._notice), feed.pid, interval)
        self._sampler.sees_target_only = self._sees_target_only
        self.finds_workers = self._sampler.table.has_counters and feed.pid is not None

    def saw(self, pids: Iterable[int]) -> None:
        self._sampler.saw(pids)

    def describe(self, pids: Iterable[int], *, mappings: bool = False) -> None:
        self._sampler.describe(pids, mappings=mappings)

    def announce(self, pid: int, name: str | None, variables: Mapping[str, str] | None) -> None:
        self._sampler.announce(pid, name, variables)

    def mark_covered(self, pid: int) -> None:
        self._has_covered_workers = True
        self._sampler.mark_covered(pid)

    def renumber(self, pid: int, driver_pid: int) -> None:
        self._sampler.renumber(pid, driver_pid)

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        with contextlib.closing(self._sampler.log):
            self._feed.peers.host = self
            await self._feed.peers.wait_for_others()
            self._describe_context()
            task_status.started()
            try:
                # Threads started earlier would compete with the launch, and describe the launcher.
                try:
                    await self._feed.wait_running()
                finally:
                    self._start()
                async with trio.open_nursery() as self._exit_watchers:
                    await self._failed.wait()
                    self._exit_watchers.cancel_scope.cancel()
            finally:
                self._exit_watchers = None
                with trio.CancelScope(shield=True):
                    await self._stop()
                self._mention_strays()
                if self._failure:
                    raise self._failure

    def _is_limited_to_target(self) -> bool:
        driver = self._feed.peers.driver
        return driver is not None and driver.coverage == "process"

    def _describe_context(self) -> None:
        sampler, target = self._sampler, self._feed.target
        self._feed.describe(
            context={
                "vmstat": sampler.memory.has_vmstat,
                "pressure": sampler.memory.has_pressure,
                "kernel_log": sampler.log.problem is None,
                "process_counters": sampler.table.has_counters,
                "host_pids": sampler.table.sees_host_pids,
            }
        )
        watched = sampler.table.target
        if watched and self._is_limited_to_target():
            watched.covered = True
        if watched and target.kind == "command":
            # Said in advance, since a short command is gone before anyone can look at it.
            watched.variables = dict(target.environment)
            name = decode(os.path.basename(os.fsencode(target.command[0]))[:_TASK_NAME_BYTES])
            description = attrs.evolve(watched.outline(), name=name)
            self._feed.send_nowait(watched.update_description(description))

    def _sees_target_only(self) -> bool:
        """With the runtime's shim in the job, the events of its workers arrive too."""
        if not self._is_limited_to_target() or self._feed.pid is None:
            return False
        if not self._feed.peers.has_runtime:
            return True
        return not self._has_covered_workers and not processes.gpu_descendants(self._feed.pid)

    def _start(self) -> None:
        if self._is_limited_to_target():
            has_handover = self._feed.header.settings.get("kfd", {}).get("children")
            self._sampler.workers = Workers.BY_HANDOVER if has_handover else Workers.NOT_AT_ALL
        jobs = {"sampler": self._sampler.run, "inspector": self._sampler.inspector.run}
        for name, work in jobs.items():
            done = trio.Event()
            thread = threading.Thread(
                target=self._work, args=(work, done), name=f"tracer host {name}", daemon=True
            )
            try:
                thread.start()
            except RuntimeError as error:
                raise UnavailableError(
                    f"cannot record the host's context: {error}",
                    remedy="raise the limit (ulimit -u)",
                ) from error
            self._threads.append(_Thread(thread, done))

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
        is_blocked = False
        for thread in self._threads:
            is_blocked = await thread.wait()
            self._sampler.inspector.stop()  # the sampler does this too, unless it is stuck
        self._is_open = False
        locked_pid = self._sampler.inspector.reading
        if is_blocked and locked_pid is not None:
            self._feed.notice(
                "mappings",
                f"the address space of process {locked_pid} stayed locked, so its last mappings "
                "are not recorded: if the job hangs, look for hung tasks in dmesg",
            )
        elif not all(thread.done.is_set() for thread in self._threads):
            self._feed.notice(
                "context",
                "the last readings of the host's activity took too long, and are not recorded",
            )

    def _send(self, records: Sequence[Record]) -> None:
        batch = Batch(records)
        self._hand_over(lambda: self._deliver(batch))

    def _deliver(self, batch: Batch) -> None:
        for exit_ in batch.records(ProcessExit):
            self._feed.peers.flush_exited(exit_.pid)
        self._feed.send_nowait(batch)
        for process in batch.records(Process):
            self._watch_exit(self._sampler.table.living.get(process.pid))

    def _watch_exit(self, watched: WatchedProcess | None) -> None:
        """The sampler notices an exit late, and a stall that the exit ends would seem longer."""
        if watched is None or watched in self._awaited or len(self._awaited) >= MAX_EXIT_WATCHES:
            return
        if self._exit_watchers and watched.local_pid and watched.uses_gpu:
            self._awaited.add(watched)
            with contextlib.suppress(RuntimeError):  # the nursery is closing
                self._exit_watchers.start_soon(self._note_exit, watched, watched.local_pid)

    async def _note_exit(self, watched: WatchedProcess, pid: int) -> None:
        await wait_for_exit(pid)
        watched.exited_ns = now_ns()
        self._awaited.discard(watched)

    def _mention_strays(self) -> None:
        driver, table = self._feed.peers.driver, self._sampler.table
        if driver is None or self._feed.target.kind != "command":
            return
        if table.strays and self._is_limited_to_target():
            self._feed.notice(strays.TOPIC, strays.detached_notice(table.strays))
        if self._feed.target.exit_status is not None:
            text = strays.left_behind_notice(has_used_gpu=table.has_used_gpu)
            if text:
                self._feed.notice(strays.TOPIC, text)

    def _notice(self, topic: str, text: str) -> None:
        self._hand_over(lambda: self._feed.notice(topic, text))

    def _hand_over(self, deliver: Callable[[], None]) -> None:
        def deliver_if_open() -> None:
            if self._is_open:
                deliver()

        trio.from_thread.run_sync(deliver_if_open, trio_token=self._token)
