"""`open_trace` for a plain `with`. The trace, with its sources and sinks, runs on a trio thread."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar, Unpack, overload

from tracer import lazy, opening
from tracer.records import Record
from tracer.trace.bridge import Bridge, RemoteSubscription, RemoteTrace
from tracer.trace.nursery import A, B, C, D, E, Sink, Source
from tracer.trace.subscription import Narrowing

__all__ = ["Subscription", "Trace", "open_trace"]
lazy.list_public_names(__name__)

R = TypeVar("R", bound=Record, covariant=True)


class Subscription(RemoteSubscription[R]):
    """The records that `Trace.subscribe` chose. Iteration ends when the trace has.

    Use it with `with`, and iterate with `for`. `header` belongs to the record last
    given. Interrupting a receive loses nothing.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> R:
        while True:
            record: R | None = next(self._records, None)
            if record is not None:
                return record
            if not self._accept(self._request().result()):
                raise StopIteration


class Trace(RemoteTrace):
    """A running trace, as `tracer.sync.open_trace` gives it.

    It ends when its block is left, `stop` is called, the traced process exits, every source has
    returned, or its last sink has with no subscriber left.
    """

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
        """Subscribe to the records of these types, or of all. Use the result with `with`.

        `pid` and `gpu_id` keep the records of those processes and GPUs, and `min_duration_ns` the
        spans that last at least so long. A subscription made straight after opening the trace gets
        everything from its start, and a later one what comes from then on.
        """
        chosen = self._subscribe(kinds, pid=pid, gpu_id=gpu_id, min_duration_ns=min_duration_ns)
        return Subscription(self._bridge, chosen)

    def wait(self) -> None:
        """Block until the trace has ended and its sinks have finished."""
        self._wait().result()


@contextlib.contextmanager
def open_trace(
    *,
    sources: Iterable[Source] | None = None,
    sinks: Iterable[Sink] = (),
    command: Sequence[str | os.PathLike[str]] | None = None,
    pid: int | None = None,
    all_processes: bool = False,
    env: Mapping[str, str] | None = None,
    user: str | int | None = None,
    shutdown_timeout: float = 10.0,
) -> Iterator[Trace]:
    """Trace what the GPU driver does to a job, in plain code: `with open_trace() as trace`.

    The target is the calling process, or else one of: a `command` to launch, another `pid`, and
    `all_processes`. A command gets the variables in `env`, or ours, and root may run it as `user`.
    `sources` default to `Kfd`, which also covers a command's workers, `Host` and `Causes`.
    `sinks` are trio functions that each get every batch. On entry, all of them have started.
    They run on a thread of their own, so that your code may block without losing events.

    Leaving the block, even by Ctrl-C, stops the sources, drains them, and gives the sinks
    `shutdown_timeout` seconds to finish. It then waits for a launched command; after an exception
    or a cancellation it ends the command instead, with SIGTERM and then SIGKILL. In a forked
    child, leaving does nothing, and the parent's trace goes on.

    A source or sink that fails leaves the others, and the command, running. Its error is raised
    on leaving: as itself, or in an ExceptionGroup if there were several.
    """
    opener = functools.partial(
        opening.open_for_another_thread,
        sources=sources,
        sinks=sinks,
        command=command,
        pid=pid,
        all_processes=all_processes,
        env=env,
        user=user,
        shutdown_timeout=shutdown_timeout,
    )
    bridge = Bridge(opener)
    try:
        bridge.thread.start()
        bridge.started.result()
        if not bridge.finished.done():
            yield Trace(bridge)
            bridge.leave(cancel=False)
        if not bridge.is_inherited:
            bridge.finished.result()
    finally:
        bridge.leave(cancel=True)
        if bridge.thread.ident and not bridge.is_inherited:
            bridge.thread.join()
