"""`open_trace` for a plain `with`. The trace, with its sources and sinks, runs on a trio thread."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self, TypeVar

from tracer import opening
from tracer.records import Record
from tracer.trace.bridge import RemoteSubscription, RemoteTrace
from tracer.trace.nursery import Sink, Source

__all__ = ["Subscription", "Trace", "open_trace"]

R = TypeVar("R", bound=Record, covariant=True)
K = TypeVar("K", bound=Record)


class Subscription(RemoteSubscription[R]):
    """As `tracer.Subscription`, for `with` and `for`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> R:
        while (record := next(self._records, None)) is None:
            if not self._accept(self._request().result()):
                raise StopIteration
        return record  # type: ignore[no-any-return]


class Trace(RemoteTrace):
    """As `tracer.Trace`, but `wait` blocks."""

    def subscribe(
        self,
        *kinds: type[K],
        pid: int | Iterable[int] | None = None,
        gpu_id: int | Iterable[int] | None = None,
        min_duration_ns: int | None = None,
    ) -> Subscription[K]:
        chosen = self._subscribe(kinds, pid=pid, gpu_id=gpu_id, min_duration_ns=min_duration_ns)
        return Subscription(self._bridge, chosen)

    def wait(self) -> None:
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
    shutdown_timeout: float = 10.0,
) -> Iterator[Trace]:
    """As `tracer.open_trace`."""
    bridge = opening.on_thread(
        sources=sources,
        sinks=sinks,
        command=command,
        pid=pid,
        all_processes=all_processes,
        env=env,
        shutdown_timeout=shutdown_timeout,
    )
    try:
        bridge.thread.start()
        bridge.started.result()
        if not bridge.finished.done():
            yield Trace(bridge)
            bridge.leave(cancel=False)
        bridge.finished.result()
    finally:
        bridge.leave(cancel=True)
        if bridge.thread.ident:
            bridge.thread.join()
