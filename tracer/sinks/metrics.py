"""Totals for Prometheus: served over HTTP, or kept in a file for node_exporter."""

import contextlib
import errno
import os
import re
import time
from collections.abc import Iterator
from typing import Any

import trio

from tracer.clock import now_ns
from tracer.errors import OutputError, missing_extra, remedy
from tracer.records.header import Header
from tracer.sinks.series import Family, Group, Series
from tracer.text import printable
from tracer.trace.channels import Batches
from tracer.trace.feed import LOGGER

MAX_CLIENTS = 16
MAX_REQUEST_BYTES = 16 * 1024
CLIENT_TIMEOUT = 10.0
# Counted between two turns of the sources.
RECORDS_PER_TURN = 4096


class _Collector:
    def __init__(self, groups: list[Group]) -> None:
        self._groups = groups

    def collect(self) -> Iterator[Any]:
        from prometheus_client import Metric

        metrics: dict[Family, Metric] = {}
        for shared, values in self._groups:
            for (family, labels), value in values.items():
                if family not in metrics:
                    name = family.name.removesuffix("_total")
                    kind = "gauge" if name == family.name else "counter"
                    metrics[family] = Metric(name, family.help, kind)
                named = shared | dict(zip(family.labels, labels, strict=True))
                metrics[family].add_sample(family.name, named, value)
        return iter(metrics.values())


def _render(groups: list[Group]) -> bytes:
    from prometheus_client import generate_latest

    return generate_latest(_Collector(groups))


def _replace(path: str, groups: list[Group]) -> None:
    """node_exporter, which is another user, must never see half of a file."""
    scratch = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError(errno.EISDIR, "Not a regular file")
        with open(scratch, "xb") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(_render(groups))
        os.replace(scratch, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(scratch)
        raise OutputError(f"cannot write metrics to {path}: {remedy(error)}") from error


def _now_on(header: Header, boot_id: str | None) -> int | None:
    if header.boot_id is not None and header.boot_id == boot_id:
        return now_ns()
    offset_ns = header.unix_ns(0)
    return None if offset_ns is None else time.time_ns() - offset_ns


def _boot_id() -> str | None:
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return None


class Metrics:
    """Serve /metrics on `host` and `port`, rewrite `textfile` every `interval` seconds, or both.

    With port 0, `port` is the one that was chosen once the trace has started. Past `max_jobs` on
    a host, jobs share the label "other". It needs the `prometheus` extra.
    """

    spans = False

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
        self._host, self._interval, self._max_jobs = host, interval, max_jobs
        self._textfile = None if textfile is None else os.path.abspath(textfile)

    async def __call__(
        self, batches: Batches, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        self._series, self._boot_id = Series(self._max_jobs), _boot_id()
        self._one_at_a_time = trio.Lock()
        async with contextlib.AsyncExitStack() as stack:
            listeners = [await stack.enter_async_context(one) for one in await self._listen()]
            await self._write()
            task_status.started()
            async with trio.open_nursery() as nursery:
                for listener in listeners:
                    nursery.start_soon(self._serve, listener)
                finished = trio.Event()
                writer = trio.Event()
                nursery.start_soon(self._keep_writing, finished, writer)
                async for batch in batches:
                    for piece in batch.pieces(RECORDS_PER_TURN):
                        self._series.add(piece, now_ns())
                        await trio.lowlevel.checkpoint()
                finished.set()
                await writer.wait()
                nursery.cancel_scope.cancel()
        await self._write()

    def _snapshot(self) -> list[Group]:
        return self._series.snapshot(now_ns(), lambda header: _now_on(header, self._boot_id))

    async def _write(self) -> None:
        if self._textfile:
            groups = self._snapshot()
            await trio.to_thread.run_sync(_replace, self._textfile, groups, abandon_on_cancel=True)

    async def _keep_writing(self, finished: trio.Event, done: trio.Event) -> None:
        # Never cancelled in mid-write, lest an older file replace the last one.
        pause, failing = min(self._interval, 0.25), False
        while self._textfile:
            with trio.move_on_after(pause):
                await finished.wait()
                break
            try:
                await self._write()
                failing = False
            except OutputError as error:
                if not failing:
                    LOGGER.warning("%s", printable(str(error)))
                failing = True
            pause = self._interval
        done.set()

    async def _listen(self) -> list[trio.SocketListener]:
        if self.port is None:
            return []
        try:
            listeners = await trio.open_tcp_listeners(self.port, host=self._host)
        except (OSError, UnicodeError) as error:
            steps = {
                errno.EADDRINUSE: "choose another port, or stop what listens there",
                errno.EACCES: "choose a port above 1023",
                errno.EMFILE: "raise the limit (ulimit -n)",
            }
            step = steps.get(getattr(error, "errno", 0), "give an address of this machine")
            cause = getattr(error, "strerror", None) or "not a host's name"
            raise OutputError(
                f"cannot serve metrics on {self._host}:{self.port}: {cause}; {step}"
            ) from error
        self.port = listeners[0].socket.getsockname()[1]
        return listeners

    async def _serve(self, listener: trio.SocketListener) -> None:
        # Not prometheus-client's server, which starts a thread for each client without bound.
        clients: dict[trio.CancelScope, None] = {}
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    stream = await listener.accept()
                except OSError:  # out of descriptors, for now
                    await trio.sleep(0.5)
                    continue
                if len(clients) >= MAX_CLIENTS:  # so that idle clients cannot shut out a scrape
                    oldest = next(iter(clients))
                    oldest.cancel()
                    del clients[oldest]
                clients[scope := trio.move_on_after(CLIENT_TIMEOUT)] = None
                nursery.start_soon(self._attend, stream, scope, clients)

    async def _attend(
        self,
        stream: trio.SocketStream,
        scope: trio.CancelScope,
        clients: dict[trio.CancelScope, None],
    ) -> None:
        with scope, stream.socket, contextlib.suppress(trio.BrokenResourceError):
            request = b""
            while b"\n\r\n" not in request and b"\n\n" not in request:
                if not (more := await stream.receive_some(4096)):
                    break
                if len(request := request + more) > MAX_REQUEST_BYTES:
                    break
            else:
                await stream.send_all(await self._answer(request))
        clients.pop(scope, None)

    async def _answer(self, request: bytes) -> bytes:
        line = re.match(rb"(GET|HEAD) ([^ ?]*)\S* HTTP/1\.[01]\r?\n", request)
        if not line:
            status, body = "400 Bad Request", b"Ask for GET /metrics\n"
        elif line[2] not in (b"/", b"/metrics"):
            status, body = "404 Not Found", b"The metrics are at /metrics\n"
        else:
            async with self._one_at_a_time:
                status, body = "200 OK", await trio.to_thread.run_sync(_render, self._snapshot())
        head = (
            f"HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
            f"X-Content-Type-Options: nosniff\r\nContent-Length: {len(body)}\r\n"
            "Connection: close\r\n\r\n"
        )
        return head.encode() + (b"" if line and line[1] == b"HEAD" else body)
