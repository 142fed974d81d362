"""Reading a broker's stream without end: each message once, whatever happens to the connection."""

import time
from collections.abc import Callable

import trio

from tracer.errors import UnavailableError
from tracer.fleet.broker import Broker
from tracer.fleet.connection import Connection, Delivery, open_connection, pause
from tracer.fleet.failures import BrokerError
from tracer.fleet.loop import Loop
from tracer.fleet.messages import Message
from tracer.trace.feed import Feed


class Follower:
    """Reads a stream from `history` seconds back, reconnecting for as long as it takes.

    It keeps its own place, so the broker keeps nothing for it that could go stale. `has_skipped`
    becomes true once messages were gone before it could read them.
    """

    def __init__(self, broker: Broker, history: float, feed: Feed) -> None:
        self._broker = broker
        self._feed = feed
        self._history = history
        self._since_ns = int(max(time.time() - history, 0) * 1e9)
        self._stream: object = None  # its identity, once we have connected
        self._next: int | None = None  # the place in the stream, once that is known
        self.has_skipped = False

    async def run(
        self,
        loop: Loop,
        channel: trio.MemorySendChannel[list[Message | None]],
        started: Callable[[], None],
    ) -> None:
        """Send what comes, and an empty list whenever the broker says that there is no more."""
        failures, has_started = 0, False
        while True:
            try:
                async with open_connection(loop, self._broker) as connection:
                    await self._seek(connection)
                    if not has_started:
                        has_started = True
                        started()
                    while True:
                        await channel.send(self._checked(await connection.pull()))
                        failures = 0
            except BrokerError as error:
                if not has_started:
                    cause = f"cannot follow {self._broker}: {error.cause}"
                    raise UnavailableError(cause, remedy=error.remedy) from None
                if failures == 1 or error.lasting:  # once is only a connection that went stale
                    text = f"cannot follow {self._broker} just now, and will catch up: {error}"
                    self._feed.notice("broker", text)
                await pause(failures)
                failures += 1

    async def _seek(self, connection: Connection) -> None:
        extent = await connection.extent()
        following = extent.last_sequence + 1
        if self._stream is None:
            if self._history == 0 or not extent.last_sequence:
                self._next = following
        elif extent.identity != self._stream or following < (self._next or 0):
            # The broker has lost its store, or part of it.
            self._next = 1
            self.has_skipped = True
        self._stream = extent.identity
        if self._next is not None:
            await connection.seek(sequence=self._next)
        else:
            await connection.seek(unix_ns=self._since_ns or None)

    def _checked(self, deliveries: list[Delivery]) -> list[Message | None]:
        """Move our place past the deliveries, warn of any gap, and return their messages."""
        for delivery in deliveries:
            if self._next is not None and delivery.sequence > self._next:
                self.has_skipped = True
                self._feed.notice(
                    "broker",
                    f"{self._broker} discarded messages before they were read, perhaps whole "
                    "traces: raise the stream's limits, or give each reader fewer machines",
                )
            self._next = delivery.sequence + 1
        return [delivery.message for delivery in deliveries]
