"""One connection to a broker, through nats-py. It never reconnects: its user opens another.

That leaves one way to recover from everything, and no buffer that we cannot account for.
"""

import asyncio
import contextlib
import datetime
import json
import logging
import os
import random
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import nats.errors
import nats.js.errors
import trio
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api

from tracer.errors import UnavailableError
from tracer.fleet.broker import Broker, Server
from tracer.fleet.failures import FAILURES, BrokerError, explain
from tracer.fleet.loop import Loop
from tracer.fleet.messages import Message

T = TypeVar("T")

CONNECT_TIMEOUT = 3
CLOSE_TIMEOUT = 2.0
REPLY_TIMEOUT = 10.0
PULL_SECONDS = 2.0
PULL_MESSAGES = 512
PULL_BYTES = 8 << 20

# For a stream that does not exist yet. One that does is used as it is.
STREAM_BYTES = 1 << 30
STREAM_SECONDS = 7 * 86400

_ID_HEADER = "Nats-Msg-Id"
_SIZE_HEADER = "Kfd-Tracer-Header-Bytes"
_HEADERS_BYTES = 256  # more than those two take
_SUBJECT = re.compile(r"\S+\.(?P<key>[0-9a-f]{16})\.(records|context)")
_MESSAGE_ID = re.compile(r"(?P<key>[0-9a-f]{16})\.(?P<number>[0-9]{1,18})")
_NUMBER = re.compile(r"[0-9]{1,9}")

# JetStream's error codes, and the status with which it ends a request that has run out of time.
_TOO_LARGE = 10054
_NAME_IN_USE = 10058
_EXPIRED = "408"

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2.0
_RANDOM = random.Random()  # the shared one belongs to the job, which may have seeded it

logging.getLogger("nats").addHandler(logging.NullHandler())


class Delivery(NamedTuple):
    """A place in the stream, and its message unless that is somebody else's."""

    sequence: int
    message: Message | None


class Extent(NamedTuple):
    """How far a stream reaches. One with another `identity` is new, under the old name."""

    identity: object
    last_sequence: int


def _ours(message: Msg) -> Message | None:
    """Return a message that one of our publishers sent, or None for anybody else's."""
    headers = message.headers or {}
    subject = _SUBJECT.fullmatch(message.subject)
    identity = _MESSAGE_ID.fullmatch(headers.get(_ID_HEADER, ""))
    header_bytes = _NUMBER.fullmatch(headers.get(_SIZE_HEADER, ""))
    if not (subject and identity and header_bytes) or subject["key"] != identity["key"]:
        return None
    return Message(message.subject, int(identity["number"]), int(header_bytes[0]), message.data)


class Connection:
    """Its public methods are trio's and raise BrokerError. The private ones run on the loop."""

    def __init__(self, loop: Loop, broker: Broker) -> None:
        self._loop = loop
        self._broker = broker
        self._client = Client()
        self._jetstream = self._client.jetstream(timeout=REPLY_TIMEOUT)
        self._broken = asyncio.Event()
        self._first_failure: Exception | None = None  # later ones only follow from it
        self._arrived: asyncio.Queue[Msg] = asyncio.Queue()  # bounded by what was pulled
        self._pull_subject = ""
        self._inbox = ""
        self._awaited = 0  # messages that the last request may still bring
        self._delivered = 0

    async def connect(self, address: Server, name: str, options: dict[str, Any]) -> None:
        """Connect and log in. `name` is the host that its certificate must be for."""
        await self._call(self._connect, address, name, options)

    async def close(self) -> None:
        """Drop the connection and whatever it has not sent. This goes on briefly if cancelled."""
        with trio.move_on_after(CLOSE_TIMEOUT, shield=True), contextlib.suppress(OSError):
            await self._loop.drop_connection(self._client.close)

    async def publish(self, message: Message) -> bool:
        """Return once the broker has stored it, or False if it is too large for that, ever."""
        return await self._call(self._publish, message)

    async def extent(self) -> Extent:
        """Return how far the stream reaches. The stream is made if it is missing."""
        return await self._call(self._extent)

    async def seek(self, *, sequence: int = 1, unix_ns: int | None = None) -> None:
        """Begin to read the stream at a message, or at a time. Call it once."""
        await self._call(self._seek, sequence, unix_ns)

    async def pull(self) -> list[Delivery]:
        """Return the next messages as soon as there are any, or none after `PULL_SECONDS`."""
        return await self._call(self._pull)

    async def _call(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        try:
            return await self._loop.call(self._unless_broken, function, *arguments)
        except FAILURES as error:
            raise explain(self._first_failure or error, self._broker) from None

    async def _unless_broken(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        # nats-py would wait out its timeout for a reply that can no longer come.
        work = asyncio.ensure_future(function(*arguments))
        broken = asyncio.ensure_future(self._broken.wait())
        try:
            await asyncio.wait([work, broken], return_when=asyncio.FIRST_COMPLETED)
            if not work.done() or work.cancelled():
                raise self._client.last_error or nats.errors.ConnectionClosedError()
            return work.result()
        finally:
            work.cancel()
            broken.cancel()

    async def _connect(self, address: Server, name: str, options: dict[str, Any]) -> None:
        async def failed(error: Exception) -> None:
            self._first_failure = self._first_failure or error
            self._broken.set()

        async def closed() -> None:
            self._broken.set()

        try:
            await self._client.connect(
                f"nats://{address}",
                name=f"kfd-tracer on {os.uname().nodename}",
                tls_hostname=name,
                allow_reconnect=False,
                max_reconnect_attempts=1,
                dont_randomize=True,
                connect_timeout=CONNECT_TIMEOUT,
                error_cb=failed,
                closed_cb=closed,
                **options,
            )
            if not self._client.is_connected:
                raise nats.errors.ConnectionClosedError
        except (ConnectionError, nats.errors.ConnectionClosedError):
            # TLS 1.3 refuses our certificate after the handshake, and its alert may not reach us.
            if "tls" in options:
                remedy = "check --nats-cert and --nats-key"
                raise BrokerError("it hung up on TLS", remedy=remedy) from None
            raise

    async def _publish(self, message: Message) -> bool:
        subject, data = message.subject, message.data
        if len(data) + _HEADERS_BYTES > self._client.max_payload:
            return False
        headers = {
            _ID_HEADER: f"{message.key}.{message.number}",
            _SIZE_HEADER: str(message.header_bytes),
        }
        try:
            try:
                await self._jetstream.publish(subject, data, headers=headers)
            except nats.js.errors.NoStreamResponseError:
                # Only now, so that a node needs no permission but to publish.
                await self._extent()
                await self._jetstream.publish(subject, data, headers=headers)
        except nats.js.errors.APIError as error:
            if error.err_code != _TOO_LARGE:
                raise
            return False
        return True

    async def _extent(self) -> Extent:
        name = self._broker.stream
        try:
            info = await self._jetstream.stream_info(name)
        except nats.js.errors.NotFoundError:
            config = api.StreamConfig(
                name=name, subjects=[f"{name}.>"], max_bytes=STREAM_BYTES, max_age=STREAM_SECONDS
            )
            try:
                await self._jetstream.add_stream(config)
            except nats.js.errors.APIError as error:
                if error.err_code != _NAME_IN_USE:
                    raise
            info = await self._jetstream.stream_info(name)
        return Extent(info.created, info.state.last_seq)

    async def _seek(self, sequence: int, unix_ns: int | None) -> None:
        config = api.ConsumerConfig(
            ack_policy=api.AckPolicy.NONE, mem_storage=True, num_replicas=1, inactive_threshold=30
        )
        if unix_ns is None:
            config.deliver_policy = api.DeliverPolicy.BY_START_SEQUENCE
            config.opt_start_seq = sequence
        else:
            config.deliver_policy = api.DeliverPolicy.BY_START_TIME
            config.opt_start_time = datetime.datetime.fromtimestamp(unix_ns / 1e9, datetime.UTC)
        stream = self._broker.stream
        consumer = await self._jetstream.add_consumer(stream, config)
        self._pull_subject = f"{api.DEFAULT_PREFIX}.CONSUMER.MSG.NEXT.{stream}.{consumer.name}"
        self._inbox = self._client.new_inbox()

        async def arrived(message: Msg) -> None:
            self._arrived.put_nowait(message)

        await self._client.subscribe(self._inbox, cb=arrived)

    async def _pull(self) -> list[Delivery]:
        # nats-py's `fetch` has no limit in bytes, and holds messages back to fill its batch.
        if not self._awaited:
            self._awaited = PULL_MESSAGES
            size = max(PULL_BYTES, 2 * self._client.max_payload)
            request = {
                "batch": PULL_MESSAGES,
                "max_bytes": size,
                "expires": int(PULL_SECONDS * 1e9),
            }
            await self._client.publish(
                self._pull_subject, json.dumps(request).encode(), self._inbox
            )
        messages = [await asyncio.wait_for(self._arrived.get(), PULL_SECONDS + REPLY_TIMEOUT)]
        messages += [self._arrived.get_nowait() for _ in range(self._arrived.qsize())]
        deliveries = []
        for message in messages:
            if message.reply:
                numbers = message.metadata.sequence
                self._delivered += 1
                if numbers.consumer != self._delivered:
                    raise ConnectionError("a message went missing on the way")
                self._awaited = max(self._awaited - 1, 0)
                deliveries.append(Delivery(numbers.stream, _ours(message)))
            else:  # the request has run out, of time or of bytes, or its consumer is gone
                self._awaited = 0
                status = message.headers or {}
                reason = status.get(api.Header.DESCRIPTION, "the consumer is gone")
                if status.get(api.Header.STATUS) != _EXPIRED and "MaxBytes" not in reason:
                    raise ConnectionError(reason)
        return deliveries


async def _addresses(server: Server) -> list[Server]:
    # Here and not in asyncio, whose resolving threads would hold up our exit.
    found = await trio.socket.getaddrinfo(server.host, server.port, type=socket.SOCK_STREAM)
    return [Server(str(address[0]), server.port) for *_, address in found]


@contextlib.asynccontextmanager
async def open_connection(loop: Loop, broker: Broker) -> AsyncIterator[Connection]:
    """Connect to any one of the broker's servers, or raise the first one's BrokerError."""
    try:
        options = await trio.to_thread.run_sync(broker.options, abandon_on_cancel=True)
    except UnavailableError as error:
        raise BrokerError(error.cause, remedy=error.remedy, lasting=True) from None
    failures = []
    for server in _RANDOM.sample(broker.servers, len(broker.servers)):
        try:
            addresses = await _addresses(server)
        except OSError as error:
            failures.append(
                BrokerError(str(error.strerror), remedy=f"check the name {server.host}")
            )
            continue
        for address in addresses:
            connection = Connection(loop, broker)
            try:
                try:
                    await connection.connect(address, server.host, options)
                except BrokerError as error:
                    failures.append(error)
                    continue
                yield connection
                return
            finally:
                await connection.close()
    raise max(failures, key=lambda failure: failure.lasting)


async def pause(failures: int) -> None:
    """Wait before another try: up to 2 s, and unevenly, so that a fleet does not come at once."""
    doubled = _FIRST_PAUSE_SECONDS * 2 ** min(failures, 8)
    await trio.sleep(min(doubled, _LONGEST_PAUSE_SECONDS) * _RANDOM.uniform(0.5, 1.0))
