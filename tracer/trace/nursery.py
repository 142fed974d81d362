"""A running trace: starting its tasks in order, and stopping them without losing anything.

Every source and sink is a task in one nursery. Each is shielded, so a cancellation from outside
reaches none of them directly. It only asks the trace to stop, and the trace stops them in order.

Starting:

1. The sources start one at a time, each until it calls `started()` or waits for the others.
2. The sinks start one at a time. An error up to here is raised from `open_trace` itself.
3. A launched command execs.
4. The hub opens, and hands out the header and the backlog. It does so once there is a receiver
   and the caller's first lines have had their chance to subscribe.

Stopping:

1. The sources are cancelled. Each sends what it still holds as it goes.
2. The target's exit and the trace's end are sent, and the channels are closed.
3. The sinks finish what waits for them. Those that miss the deadline are cancelled, and reported.

A task that fails after it has started ends alone. Its error is kept until the trace is left.
"""

import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar, Unpack, overload

import trio

from tracer.clock import now_ns
from tracer.errors import OutputError, TracerError
from tracer.records import Notice, ProcessExit, Record
from tracer.records.header import Header
from tracer.text import plural
from tracer.trace.channels import DEFAULT_MAX_DELAY, Batches, Channel, Hub
from tracer.trace.command import Command
from tracer.trace.feed import Feed
from tracer.trace.peers import STEP_ASIDE
from tracer.trace.subscription import Narrowing, Subscription, make_filter
from tracer.trace.target import Target

A = TypeVar("A", bound=Record)
B = TypeVar("B", bound=Record)
C = TypeVar("C", bound=Record)
D = TypeVar("D", bound=Record)
E = TypeVar("E", bound=Record)

# A source may set `relays = True`: its batches bring their own headers, so it needs none of ours.
Source = Callable[[Feed], Awaitable[None]]
# A sink may set `spans = False`: it then gets only events, as a recording holds them. It may set
# `max_delay` to the seconds that it is content to wait for a live event, which saves CPU time.
Sink = Callable[[Batches], Awaitable[None]]


def sole_error(error: BaseException) -> BaseException:
    """Return the error itself, from inside however many groups that hold nothing else."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def only_relay(sources: Iterable[Source]) -> bool:
    """Whether all these sources pass on other traces, so that none describes this machine."""
    return all(getattr(source, "relays", False) for source in sources)


class _Task:
    """One source or sink. It also serves as that function's `task_status`."""

    def __init__(self, function: Callable[..., Awaitable[None]], argument: object) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self.scope = trio.CancelScope(shield=True)
        self.gave_way = trio.Event()  # it is ready, or waits for the sources after it
        self.ready = trio.Event()
        self.done = trio.Event()
        self._startup_error: BaseException | None = None
        self._function = function
        self._argument = argument
        self._takes_status = "task_status" in inspect.signature(function).parameters

    def started(self, value: object = None) -> None:
        self.ready.set()
        self.gave_way.set()

    def raise_startup_error(self) -> None:
        if self._startup_error:
            raise self._startup_error

    async def run(self, on_done: Callable[["_Task", BaseException | None], None]) -> None:
        failure = None
        STEP_ASIDE.set(self.gave_way.set)
        try:
            with self.scope:
                if self._takes_status:
                    await self._function(self._argument, task_status=self)
                else:
                    self.started()
                    await self._function(self._argument)
        except Exception as error:
            if self.ready.is_set():
                failure = sole_error(error)
            else:
                self._startup_error = sole_error(error)
        finally:
            self.started()
            self.done.set()
            on_done(self, failure)


class Trace:
    """A running trace, as `open_trace` gives it.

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
        self._companions: list[_Task] = []
        self._sinks: dict[_Task, Channel] = {}
        self._errors: list[BaseException] = []
        self._is_running = False
        self._exit: ProcessExit | None = None
        self._ending = trio.Event()
        self._ended = trio.Event()
        self._was_stopped = False
        self._sources_are_done = False
        self._sink_deadline = trio.CancelScope(shield=True)

    @property
    def header(self) -> Header:
        """The facts about this machine, its GPUs and the target. A replayed batch has its own."""
        return self._feed.header

    @property
    def notices(self) -> tuple[Notice, ...]:
        """What the sources have said so far about what they cannot see."""
        return tuple(self._feed._notices)

    @property
    def exit_status(self) -> int | None:
        """A launched command's exit status, once it has exited: 128 + N if signal N ended it."""
        return self._target.exit_status

    @property
    def exit_signal(self) -> int | None:
        """The signal that ended a launched command, or None if none has."""
        return self._target.exit_signal

    # With one type variable, a type checker would take the types' common base, not their union.
    @overload
    def subscribe(self, **narrowing: Unpack[Narrowing]) -> Subscription[Record]: ...
    @overload
    def subscribe(self, a: type[A], /, **narrowing: Unpack[Narrowing]) -> Subscription[A]: ...
    @overload
    def subscribe(
        self, a: type[A], b: type[B], /, **narrowing: Unpack[Narrowing]
    ) -> Subscription[A | B]: ...
    @overload
    def subscribe(
        self, a: type[A], b: type[B], c: type[C], /, **narrowing: Unpack[Narrowing]
    ) -> Subscription[A | B | C]: ...
    @overload
    def subscribe(
        self, a: type[A], b: type[B], c: type[C], d: type[D], /, **narrowing: Unpack[Narrowing]
    ) -> Subscription[A | B | C | D]: ...
    @overload
    def subscribe(
        self,
        a: type[A],
        b: type[B],
        c: type[C],
        d: type[D],
        e: type[E],
        /,
        **narrowing: Unpack[Narrowing],
    ) -> Subscription[A | B | C | D | E]: ...
    @overload
    def subscribe(self, *kinds: type[A], **narrowing: Unpack[Narrowing]) -> Subscription[A]: ...
    def subscribe(
        self,
        *kinds: type[Record],
        pid: int | Iterable[int] | None = None,
        gpu_id: int | Iterable[int] | None = None,
        min_duration_ns: int | None = None,
    ) -> Subscription[Any]:
        """Subscribe to the records of these types, or of all. Use the result with `async with`.

        `pid` and `gpu_id` keep the records of those processes and GPUs, and `min_duration_ns` the
        spans that last at least so long. A subscription made straight after opening the trace gets
        everything from its start, and a later one what comes from then on.
        """
        chosen = make_filter(kinds, pid=pid, gpu_id=gpu_id, min_duration_ns=min_duration_ns)
        subscription = Subscription[Any](self._hub, chosen, self._feed._open)
        if not self._hub.opened.is_set() and not self._ending.is_set():
            self._nursery.start_soon(self._open_soon)
        return subscription

    def stop(self, *, wait_for_sinks: bool = True) -> None:
        """Begin to end the trace, and return at once. A launched command runs on.

        Without `wait_for_sinks`, a sink that has not finished is given up, which is an OutputError.
        """
        self._was_stopped = True
        self._ending.set()
        if not wait_for_sinks:
            self._shutdown_timeout = 0
            self._sink_deadline.cancel()
        self._start_sink_deadline()

    def send_signal(self, number: int) -> None:
        """Send a signal to a launched command, unless it has exited."""
        if not isinstance(self._target, Command):
            raise RuntimeError("only a trace that launched a command can send it a signal")
        self._target.send_signal(number)

    async def wait(self) -> None:
        """Wait until the trace has ended and its sinks have finished. Cancelling stops nothing."""
        self._feed._open()
        await self._ended.wait()

    async def _start(
        self, sources: Sequence[Source], sinks: Sequence[Sink], companions: Sequence[Source]
    ) -> None:
        """`companions` are sources that run beside the others, and do not keep the trace alive."""
        self._feed._is_local = not only_relay(sources)
        self._nursery.start_soon(self._stop_in_order)
        for tasks, functions in (self._companions, companions), (self._sources, sources):
            for function in functions:
                tasks.append(_Task(function, self._feed))
                await self._launch(tasks[-1])
        self._feed.peers.mark_all_launched()
        for task in (*self._companions, *self._sources):
            await task.ready.wait()
            task.raise_startup_error()
        for sink in sinks:
            channel = Channel(
                spans=getattr(sink, "spans", True),
                max_delay=getattr(sink, "max_delay", DEFAULT_MAX_DELAY),
            )
            task = _Task(sink, Batches(channel))
            self._sinks[task] = channel
            self._hub.add(channel)
            await self._launch(task)
        await self._target.release()
        self._is_running = True
        self._nursery.start_soon(self._watch_target)
        if sinks:
            self._nursery.start_soon(self._open_soon)
        self._end_if_idle()

    async def _launch(self, task: _Task) -> None:
        self._nursery.start_soon(task.run, self._on_done, name=task.name)
        await task.gave_way.wait()
        task.raise_startup_error()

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
        if not self._is_running or self._ending.is_set():
            return
        if self._sinks and not self._hub.channels and self._hub.opened.is_set():
            self.stop()
        elif self._target.kind != "command" and all(task.done.is_set() for task in self._sources):
            # No deadline for the sinks here: a replay into a slow reader must lose nothing.
            self._ending.set()

    def _start_sink_deadline(self) -> None:
        # The time that the sources take to stop is not held against the sinks.
        is_due = self._was_stopped and self._sources_are_done
        if is_due and self._sink_deadline.deadline == math.inf:
            self._sink_deadline.deadline = trio.current_time() + self._shutdown_timeout

    async def _stop_in_order(self) -> None:
        with trio.CancelScope(shield=True):
            await self._ending.wait()
            self._feed._stop_clock()
            sources = [*self._companions, *self._sources]
            for task in sources:
                task.scope.cancel()
            for task in sources:
                await task.done.wait()
            self._sources_are_done = True
            self._start_sink_deadline()
            if self._is_running:
                await self._hub.opened.wait()
                self._feed._end(self._exit)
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
                self._errors.append(self._given_up(task, channel))
            task.scope.cancel()
        for task in self._sinks:
            await task.done.wait()

    def _given_up(self, task: _Task, channel: Channel) -> OutputError:
        limit = f" within {self._shutdown_timeout:g} s" if self._shutdown_timeout else ""
        statistics = channel.statistics()
        missing = plural(statistics.waiting_records + statistics.missed_records, "record")
        return OutputError(
            f"the sink {task.name} did not finish{limit} and was given up, at least "
            f"{missing} short",
            remedy="check what it writes to",
        )

    async def _shut_down(self) -> None:
        if self._is_running:
            self._feed._open()
        self.stop()
        with trio.CancelScope(shield=True):
            await self._ended.wait()
        self._nursery.cancel_scope.cancel()
