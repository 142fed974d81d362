"""A small HTTP server that answers Prometheus's scrapes from a trio task.

It is not prometheus-client's server, which starts a thread for each client without bound.
"""

import contextlib
import errno
import re
from collections.abc import Awaitable, Callable

import trio

from tracer.errors import OutputError
from tracer.files import forks

MAX_CLIENTS = 16
MAX_REQUEST_BYTES = 16 * 1024
CLIENT_TIMEOUT = 10.0

_REQUEST_LINE = re.compile(rb"(?P<method>GET|HEAD) (?P<path>[^ ?]*)\S* HTTP/1\.[01]\r?\n")
_END_OF_REQUEST = re.compile(rb"\n\r?\n")
_REMEDIES = {
    errno.EADDRINUSE: "choose another port, or stop what listens there",
    errno.EACCES: "choose a port above 1023",
    errno.EMFILE: "raise the limit (ulimit -n)",
}

Page = Callable[[], Awaitable[bytes]]


async def listen(host: str, port: int) -> list[trio.SocketListener]:
    """Open a listener on each of a host's addresses, or raise OutputError. Close them after."""
    try:
        listeners = await trio.open_tcp_listeners(port, host=host)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "not a host's name"
        remedy = _REMEDIES.get(getattr(error, "errno", 0), "give an address of this machine")
        cause = f"cannot serve metrics on {host}:{port}: {reason}"
        raise OutputError(cause, remedy=remedy) from error
    for listener in listeners:
        forks.private(listener.socket)
    return listeners


async def serve(listener: trio.SocketListener, page: Page) -> None:
    """Answer each client with `await page()`, until cancelled."""
    clients: dict[trio.CancelScope, None] = {}  # the oldest first

    async def attend(stream: trio.SocketStream, scope: trio.CancelScope) -> None:
        with scope, forks.private(stream.socket), contextlib.suppress(trio.BrokenResourceError):
            request = await _receive_request(stream)
            if request is not None:
                await stream.send_all(await _response(request, page))
        clients.pop(scope, None)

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
            scope = trio.move_on_after(CLIENT_TIMEOUT)
            clients[scope] = None
            nursery.start_soon(attend, stream, scope)


async def _receive_request(stream: trio.SocketStream) -> bytes | None:
    """Return a request up to its blank line, or None if it is too long or the client leaves."""
    request = b""
    while not _END_OF_REQUEST.search(request):
        more = await stream.receive_some(4096)
        request += more
        if not more or len(request) > MAX_REQUEST_BYTES:
            return None
    return request


async def _response(request: bytes, page: Page) -> bytes:
    line = _REQUEST_LINE.match(request)
    if not line:
        status, body = "400 Bad Request", b"Ask for GET /metrics\n"
    elif line["path"] not in (b"/", b"/metrics"):
        status, body = "404 Not Found", b"The metrics are at /metrics\n"
    else:
        status, body = "200 OK", await page()
    head = (
        f"HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
        f"X-Content-Type-Options: nosniff\r\nContent-Length: {len(body)}\r\n"
        "Connection: close\r\n\r\n"
    ).encode()
    if line and line["method"] == b"HEAD":
        return head
    return head + body
