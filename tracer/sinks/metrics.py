"""Totals for Prometheus: served over HTTP, or kept in a file for node_exporter."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

import trio

from tracer import files
from tracer.clock import now_ns
from tracer.errors import OutputError, missing_extra
from tracer.records.header import Header
from tracer.sinks import scrapes
from tracer.sinks.families import Family
from tracer.sinks.series import Series
from tracer.sinks.series_table import Group
from tracer.text import printable
from tracer.trace.channels import Batches
from tracer.trace.feed import LOGGER

# So many are counted between two turns of the sources, which share our thread.
RECORDS_PER_TURN = 4096
# The file is written again soon after the start, when the first batches have named the host.
_FIRST_PAUSE_SECONDS = 0.25
_READABLE_BY_ALL = 0o644  # node_exporter runs as another user


class Metrics:
    """A sink that gives totals to Prometheus. It needs the `prometheus` extra.

    It serves /metrics on `host` and `port`, rewrites `textfile` every `interval` seconds, or both.
    With port 0, `port` is the one that was chosen once the trace has started. Past `max_jobs` on a
    host, jobs share the label "other".

    It raises OutputError if it cannot listen or write at the start. When the trace ends the port
    closes, and the file keeps the final totals. If it is cancelled, the file keeps the last ones
    that were written, and is never half written.
    """

    spans = False
    max_delay = 0.25

    def __init__(
        self,
        port: int | None = None,
        *,
        host: str = "127.0.0.1",
        textfile: str | os.PathLike[str] | None = None,
        interval: float = 5.0,
        max_jobs: int = 32,
    ) -> None:
        if port is None and textfile is None:
            raise ValueError("give a port, a textfile, or both")
        if port is not None and not 0 <= port < 65536:
            raise ValueError(f"{port} is not a port: give one from 1 to 65535")
        if not interval > 0 or max_jobs < 1:
            raise ValueError("interval and max_jobs must be positive")
        try:
            import prometheus_client  # noqa: F401
        except ImportError:
            raise missing_extra("giving metrics to Prometheus", "prometheus") from None
        self.port = port
        self._host = host
        self._interval = interval
        self._max_jobs = max_jobs
        self._textfile = None if textfile is None else os.path.abspath(textfile)

    async def __call__(
        self, batches: Batches, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        self._series = Series(self._max_jobs)
        self._boot_id = _boot_id()
        self._rendering = trio.Lock()
        async with contextlib.AsyncExitStack() as stack:
            listeners = []
            if self.port is not None:
                listeners = await scrapes.listen(self._host, self.port)
                self.port = listeners[0].socket.getsockname()[1]
            for listener in listeners:
                await stack.enter_async_context(listener)
            await self._write()
            task_status.started()
            async with trio.open_nursery() as servers:
                for listener in listeners:
                    servers.start_soon(scrapes.serve, listener, self._page)
                await self._count(batches)
                servers.cancel_scope.cancel()
        await self._write()

    async def _count(self, batches: Batches) -> None:
        finished = trio.Event()
        async with trio.open_nursery() as nursery:
            if self._textfile:
                nursery.start_soon(self._keep_writing, finished)
            async for batch in batches:
                for piece in batch.pieces(RECORDS_PER_TURN):
                    self._series.add(piece, now_ns())
                    await trio.lowlevel.checkpoint()
            finished.set()

    def _snapshot(self) -> list[Group]:
        return self._series.snapshot(now_ns(), self._now_on)

    def _now_on(self, header: Header) -> int | None:
        """Return the present on a trace's clock: ours, or else by way of the wall clock."""
        if header.boot_id is not None and header.boot_id == self._boot_id:
            return now_ns()
        offset_ns = header.unix_ns(0)
        return None if offset_ns is None else time.time_ns() - offset_ns

    async def _page(self) -> bytes:
        async with self._rendering:
            return await trio.to_thread.run_sync(_render, self._snapshot())

    async def _write(self) -> None:
        if self._textfile:
            groups = self._snapshot()
            await trio.to_thread.run_sync(_replace, self._textfile, groups, abandon_on_cancel=True)

    async def _keep_writing(self, finished: trio.Event) -> None:
        # It is told to stop and not cancelled, lest an abandoned write replace the final file.
        pause = min(self._interval, _FIRST_PAUSE_SECONDS)
        was_failing = False
        while True:
            with trio.move_on_after(pause):
                await finished.wait()
                return
            try:
                await self._write()
                was_failing = False
            except OutputError as error:
                if not was_failing:
                    LOGGER.warning("cannot write metrics just now: %s", printable(str(error)))
                was_failing = True
            pause = self._interval


class _Collector:
    """Our series in the form that prometheus-client renders."""

    def __init__(self, groups: list[Group]) -> None:
        self._groups = groups

    def collect(self) -> Iterator[Any]:
        from prometheus_client import Metric

        metrics: dict[Family, Metric] = {}
        for group in self._groups:
            for (family, own_labels), value in group.values.items():
                if family not in metrics:
                    kind = "counter" if family.is_counter else "gauge"
                    metrics[family] = Metric(family.name.removesuffix("_total"), family.help, kind)
                labels = group.labels | dict(zip(family.labels, own_labels, strict=True))
                metrics[family].add_sample(family.name, labels, value)
        return iter(metrics.values())


def _render(groups: list[Group]) -> bytes:
    from prometheus_client import generate_latest

    return generate_latest(_Collector(groups))


def _replace(path: str, groups: list[Group]) -> None:
    try:
        with files.replacing(path, force=True, mode=_READABLE_BY_ALL, regular_only=True) as file:
            file.write(_render(groups))
    except OSError as error:
        raise files.cannot_write(path, error) from error


def _boot_id() -> str | None:
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return None
