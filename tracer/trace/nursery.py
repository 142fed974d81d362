"""A running trace: starting its tasks in order, and stopping them without losing anything."""

import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar, overload

import trio

from tracer.clock import now_ns
from tracer.errors import OutputError, TracerError
from tracer.records import Notice, ProcessExit, Record
from tracer.records.filters import Filter
from tracer.records.header import Header
from tracer.records.schema import fields
from tracer.text import plural
from tracer.trace.channels import Batches, Hub
from tracer.trace.feed import Feed
from tracer.trace.peers import STEP_ASIDE
from tracer.trace.subscription import Subscription
from tracer.trace.target import Target

R = TypeVar("R", bound=Record)

# A source may set `relays = True`: its batches bring their own headers, so it needs none of ours.
Source = Callable[[Feed], Awaitable[None]]
# A sink may set `spans = False`: it then gets only events, as a recording holds them.
Sink = Callable[[Batches], Awaitable[None]]


def sole_error(error: BaseException) -> BaseException:
    """The error itself, from inside however many groups that hold nothing else."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


class _Task:
    """One source or sink. It is shielded, so that only the trace decides when it stops."""

    def __init__(self, function: Callable[..., Awaitable[None]], argument: object) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self.scope = trio.CancelScope(shield=True)
        self.ready, self.done = trio.Event(), trio.Event()
        self.gave_way = trio.Event()  # it is ready, or waits for the sources after it
        self.startup_error: BaseException | None = None
        self._function, self._argument = function, argument
        self._reports = "task_status" in inspect.signature(function).parameters

    def started(self, value: object = None) -> None:
        self.ready.set()
        self.gave_way.set()

    async def run(self, on_done: Callable[["_Task", BaseException | None], None]) -> None:
        failure = None
        STEP_ASIDE.set(self.gave_way.set)
        try:
            with self.scope:
                if self._reports:
                    await self._function(self._argument, task_status=self)
                else:
                    self.started()
                    await self._function(self._argument)
        except Exception as error:
            if self.ready.is_set():
                failure = sole_error(error)
            else:
                self.startup_error = sole_error(error)
        finally:
            self.started()
            self.done.set()
            on_done(self, failure)


def _several(value: int | Iterable[int] | None) -> frozenset[int]:
    return frozenset([value] if isinstance(value, int) else value or ())


class Trace:
    """What `open_trace` gives.

    It ends when its block is left, `stop` is called, the traced process exits, every source has
    returned, or its last sink has with no subscriber left.
    """

    def __init__(
        self, nursery: trio.Nursery, target: Target, shutdown_timeout: float, patience: float
    ) -> None:
        self._nursery = nursery
        self._target = target
        self._shutdown_timeout = shutdown_timeout
        self._patience = patience
        self._hub = Hub(self._end_if_idle)
        self._feed = Feed(self._hub, target)
        self._sources: list[_Task] = []
        self._sinks: dict[_Task, Batches] = {}
        self._errors: list[BaseException] = []
        self._running = False
        self._exit: ProcessExit | None = None
        self._ending, self._ended = trio.Event(), trio.Event()
        self._sink_deadline = trio.CancelScope(shield=True)

    @property
    def header(self) -> Header:
        """This machine, its GPUs and the target. A replayed batch has its own."""
        return self._feed._header

    @property
    def notices(self) -> tuple[Notice, ...]:
        """What the sources have said so far that they cannot see."""
        return tuple(self._feed._notices)

    @property
    def exit_status(self) -> int | None:
        """The launched command's, once it has exited: 128 + N if signal N ended it."""
        return self._target.exit_status

    @overload
    def subscribe(
        self,
        *,
        pid: int | Iterable[int] | None = None,
        gpu_id: int | Iterable[int] | None = None,
        min_duration_ns: int | None = None,
    ) -> Subscription[Record]: ...
    @overload
    def subscribe(
        self,
        *kinds: type[R],
        pid: int | Iterable[int] | None = None,
        gpu_id: int | Iterable[int] | None = None,
        min_duration_ns: int | None = None,
    ) -> Subscription[R]: ...
    def subscribe(
        self,
        *kinds: type[Record],
        pid: int | Iterable[int] | None = None,
        gpu_id: int | Iterable[int] | None = None,
        min_duration_ns: int | None = None,
    ) -> Subscription[Any]:
        """Records of these types, or of all, from now on. Use it with `async with`.

        A subscription made straight after opening the trace gets everything from its start.
        """
        for kind in kinds:
            fields(kind)
        chosen = Filter(
            kinds=kinds,
            pids=_several(pid),
            gpu_ids=_several(gpu_id),
            min_duration_ns=min_duration_ns,
        )
        subscription = Subscription[Any](self._hub, chosen, self._feed._open)
        if not self._hub.opened.is_set() and not self._ending.is_set():
            self._nursery.start_soon(self._open_soon)
        return subscription

    def stop(self) -> None:
        """Begin to end the trace. A launched command runs on."""
        self._ending.set()
        if self._sink_deadline.deadline == math.inf:
            self._sink_deadline.deadline = trio.current_time() + self._shutdown_timeout

    def _hurry(self) -> None:
        self._shutdown_timeout = 0
        self._sink_deadline.cancel()

    async def wait(self) -> None:
        """Wait until the trace has ended and its sinks have finished."""
        self._feed._open()
        await self._ended.wait()

    async def _start(self, sources: Sequence[Source], sinks: Sequence[Sink]) -> None:
        self._feed._is_local = not all(getattr(source, "relays", False) for source in sources)
        self._nursery.start_soon(self._conduct)
        for source in sources:
            self._sources.append(task := _Task(source, self._feed))
            await self._launch(task)
        self._feed.peers.mark_all_launched()
        for task in self._sources:
            await task.ready.wait()
            if task.startup_error:
                raise task.startup_error
        for sink in sinks:
            channel = Batches(spans=getattr(sink, "spans", True))
            self._sinks[task := _Task(sink, channel)] = self._hub.add(channel)
            await self._launch(task)
        await self._target.release()
        self._running = True
        self._nursery.start_soon(self._watch_target)
        if sinks:
            self._nursery.start_soon(self._open_soon)
        self._end_if_idle()

    async def _launch(self, task: _Task) -> None:
        self._nursery.start_soon(task.run, self._on_done, name=task.name)
        await task.gave_way.wait()
        if task.startup_error:
            raise task.startup_error

    async def _open_soon(self) -> None:
        # The block's first lines get the chance to subscribe. From another thread that takes time.
        await trio.sleep(self._patience)
        self._feed._open()

    async def _watch_target(self) -> None:
        await self._target.wait()
        assert self._target.pid is not None
        self._exit = ProcessExit(
            time_ns=now_ns(),
            pid=self._target.pid,
            exit_status=self._target.exit_status,
            signal=self._target.exit_signal,
        )
        self.stop()

    def _on_done(self, task: _Task, error: BaseException | None) -> None:
        if error:
            self._errors.append(error)
            text = str(error) if isinstance(error, TracerError) else f"{task.name}: {error!r}"
            self._feed.notice("failure", text)
        if task in self._sinks:
            self._hub.remove(self._sinks[task])
        self._end_if_idle()

    def _end_if_idle(self) -> None:
        if not self._running:
            return
        if self._sinks and not self._hub.channels and self._hub.opened.is_set():
            self.stop()
        # No deadline for the sinks here: a replay into a slow reader must lose nothing.
        elif self._target.kind != "command" and all(t.done.is_set() for t in self._sources):
            self._ending.set()

    async def _conduct(self) -> None:
        with trio.CancelScope(shield=True):
            await self._ending.wait()
            for task in self._sources:
                task.scope.cancel()
            for task in self._sources:
                await task.done.wait()
            if self._running:
                await self._hub.opened.wait()
                if self._exit and self._feed._is_local:
                    self._feed.send_nowait([self._exit])
                self._feed._end()
            self._hub.close()
            await self._finish_sinks()
            self._ended.set()

    async def _finish_sinks(self) -> None:
        with self._sink_deadline:
            for task in self._sinks:
                if task.ready.is_set():
                    await task.done.wait()
        for task, channel in self._sinks.items():
            if task.ready.is_set() and not task.done.is_set():
                limit = f" within {self._shutdown_timeout:g} s" if self._shutdown_timeout else ""
                waiting = plural(channel._held_records + channel._missed_records, "record")
                self._errors.append(
                    OutputError(
                        f"the sink {task.name} did not finish{limit} and was given up, at least "
                        f"{waiting} short: check what it writes to"
                    )
                )
            task.scope.cancel()
        for task in self._sinks:
            await task.done.wait()

    async def _shut_down(self) -> None:
        if self._running:
            self._feed._open()
        self.stop()
        with trio.CancelScope(shield=True):
            await self._ended.wait()
        self._nursery.cancel_scope.cancel()
