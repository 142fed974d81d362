"""The traces of a whole fleet, from NATS JetStream."""

import math
from typing import TypeVar

import trio

from tracer.errors import InputError
from tracer.fleet import require_extra
from tracer.fleet.broker import Broker, PathName
from tracer.fleet.loop import open_loop
from tracer.fleet.messages import Message, Unpacker, foreign
from tracer.fleet.order import WallOrder
from tracer.records.batch import Batch
from tracer.trace.feed import Feed

T = TypeVar("T")

# A publisher speaks at least every 30 s. One that has not for so long is taken to be dead.
SILENCE_SECONDS = 600.0
# More messages than this at once are a backlog, which has no time to be ordered record by record.
FEW = 32
# A running reader hears from the broker at least this often, so a longer wait was an outage.
_LONGEST_LISTEN_SECONDS = 2.0


class _Relay:
    """Messages in, and their batches out to the trace, in order."""

    def __init__(self, feed: Feed, broker: Broker) -> None:
        self.unpacker = Unpacker()
        self._feed = feed
        self._broker = broker
        self._order = WallOrder()
        self._unsent: Batch | None = None  # the one in hand, should its send be cancelled
        self._has_heard = False
        # The seconds spent listening. A publisher's silence is measured on this clock, so that an
        # outage or a backlog of our own does not count.
        self._listened = 0.0

    async def next_from(self, channel: trio.MemoryReceiveChannel[T]) -> T:
        """Wait for the channel, and meanwhile send what falls due."""
        began = trio.current_time()
        while True:
            with trio.move_on_at(self._order.due):
                value = await channel.receive()
                self._listened += min(trio.current_time() - began, _LONGEST_LISTEN_SECONDS)
                return value
            await self._send_due()

    async def take(self, messages: list[Message | None]) -> None:
        """Pass on one delivery. None stands for a message of another program."""
        self._has_heard |= any(messages)
        if not self._has_heard and not messages:
            self._feed.notice(
                "broker",
                f"nothing has come from {self._broker} yet: run kfd-tracer record --publish on "
                "each machine, or look further back with --history",
            )
        for message in messages:
            try:
                if message is None:
                    raise foreign(str(self._broker))
                for batch in self.unpacker.unpack(message, self._listened):
                    self._order.put(batch, trio.current_time(), finely=len(messages) <= FEW)
                    await self._send_due()
            except InputError as error:
                self._feed.notice("unreadable", str(error))
        for batch in self.unpacker.expire(self._listened - SILENCE_SECONDS):
            self._order.put(batch, trio.current_time())
        await self._send_due()

    def stop(self) -> None:
        """Send all that is held, and an end for each trace, without waiting."""
        if self._unsent is not None:
            self._feed.send_nowait(self._unsent)
        for batch in [*self._order.take(math.inf), *self.unpacker.stop()]:
            self._feed.send_nowait(batch)

    async def _send_due(self) -> None:
        for batch in self._order.take(trio.current_time()):
            self._unsent = batch
            await self._feed.send(batch)
            self._unsent = None


class Nats:
    """A source of all that `sinks.Nats` publishes to `url`, in about the order of the wall clock.

    It starts `history` seconds back (`math.inf` is all that the broker has), never ends by itself,
    and catches up after an outage. Each batch has its own host's header. `credentials` is a .creds
    or nkey file; `ca`, `certificate` and `key` are PEM files. It needs the `nats` extra.

    It raises UnavailableError if it cannot connect at the start. When it is cancelled, it passes on
    what it has received and ends each host's trace there.
    """

    relays = True

    def __init__(
        self,
        url: str,
        *,
        history: float = 60.0,
        credentials: PathName | None = None,
        ca: PathName | None = None,
        certificate: PathName | None = None,
        key: PathName | None = None,
    ) -> None:
        if not history >= 0:
            raise ValueError("history is a number of seconds, and not negative")
        self._history = history
        self._broker = Broker(url, credentials=credentials, ca=ca, certificate=certificate, key=key)
        require_extra()

    async def __call__(
        self, feed: Feed, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        from tracer.fleet.follower import Follower

        follower = Follower(self._broker, self._history, feed)
        relay = _Relay(feed, self._broker)
        send, receive = trio.open_memory_channel[list[Message | None]](0)
        try:
            async with open_loop() as loop, trio.open_nursery() as nursery:
                nursery.start_soon(follower.run, loop, send, task_status.started)
                while True:
                    messages = await relay.next_from(receive)
                    relay.unpacker.after_gap = follower.has_skipped
                    await relay.take(messages)
        finally:
            relay.stop()
