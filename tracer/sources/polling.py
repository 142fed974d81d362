"""The tasks that read the driver's descriptors. They do as little as they can between reads."""

import contextlib
import errno
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import trio

from tracer.kfd import device
from tracer.kfd.decoder import Decoder
from tracer.kfd.pump import Pump
from tracer.kfd.scope import Scope
from tracer.kfd.stream import READ_SIZE, Capacity, Echoes, Stream
from tracer.records import Lost
from tracer.trace.feed import Feed
from tracer.trace.target import wait_for_exit

# Building and sending a batch costs as much as many reads, so it is done seldom. The short wait
# before it lets the lines that the driver writes to each GPU in turn travel together.
GATHER_SECONDS, REST_SECONDS = 0.001, 0.009
# After a batch of so many records, nobody is waiting for any one of them.
STORM, STORM_REST_SECONDS = 80, 0.05
MAX_GATHERED = 32768  # records


class Channel(NamedTuple):
    fd: int
    stream: Stream


class Poller:
    """One trace's descriptors, all feeding one decoder. It is `feed.peers.driver`."""

    def __init__(
        self,
        feed: Feed,
        scope: Scope,
        lanes: Sequence[device.Lane],
        version: tuple[int, int],
        realtime: bool,
    ) -> None:
        self.coverage = scope.coverage
        self.gpu_ids: list[int] = []
        # What another process must open for us. The GPUs' own events come to us already.
        self.masks = [lane.mask for lane in lanes if lane is not device.DEVICE_LANE]
        self._feed, self._scope, self._realtime = feed, scope, realtime
        self._decoder = Decoder(os.sysconf("SC_PAGE_SIZE"))
        self._capacity, self._echoes = Capacity(version), Echoes()
        self._polled: dict[Channel, None] = {}
        self._pumps: dict[Pump, list[Channel]] = {}
        self._received = {kind.kind: 0 for lane in lanes for kind in lane.kinds}
        self._due = trio.Event()
        self._sending: Iterator[None] = iter(())
        self._is_due = self._warned = False

    def channel(self, gpu_id: int, lane: device.Lane, fd: int) -> Channel:
        return Channel(fd, Stream(gpu_id, lane, self._decoder, self._capacity, self._echoes))

    async def serve(
        self, channels: Sequence[Channel], stack: contextlib.ExitStack, nursery: trio.Nursery
    ) -> str:
        """Start reading. Leaving `stack` drains the channels. Returns the priority they got."""
        busy = [channel for channel in channels if channel.stream.lane.busy and self._realtime]
        pump = Pump([channel.fd for channel in busy], self._capacity.size_bytes) if busy else None
        stack.callback(self._finish, channels, pump)
        if pump:
            self._pumps[pump] = busy
            nursery.start_soon(self._poll_pump, pump)
        for channel in channels:
            if not (pump and channel.stream.lane.busy):
                self._polled[channel] = None
                nursery.start_soon(self._poll, channel)
        return pump.priority if pump else "normal"

    async def serve_fds(self, fds: Sequence[tuple[int, int, int]], pid: int) -> None:
        """Read another process's (gpu_id, mask, fd) until it exits, and then close them."""
        lanes = {lane.mask: lane for lane in device.LANES}
        with contextlib.ExitStack() as stack:
            for *_, fd in fds:
                stack.callback(os.close, fd)
            channels = [self.channel(gpu_id, lanes[mask], fd) for gpu_id, mask, fd in fds]
            for channel in channels:
                os.set_blocking(channel.fd, False)
                device.enable(channel.fd, channel.stream.lane.mask)
            async with trio.open_nursery() as nursery:
                await self.serve(channels, stack, nursery)
                await wait_for_exit(pid)
                nursery.cancel_scope.cancel()

    async def _poll(self, channel: Channel) -> None:
        fd, is_busy = channel.fd, channel.stream.lane.busy
        while channel in self._polled:
            try:
                await trio.lowlevel.wait_readable(fd)
            except OSError as error:
                self._fail(channel, error.errno or errno.EIO)
                continue
            if not is_busy:  # it may tell of an exit or a reset, and what led to that comes first
                self._read_busy()
            self._read(channel)
            if not self._is_due:
                self._is_due = True
                self._due.set()

    def _read(self, channel: Channel) -> None:
        try:
            data = os.read(channel.fd, READ_SIZE)
        except BlockingIOError:
            return
        except OSError as error:
            self._fail(channel, error.errno or errno.EIO)
            return
        if data:
            channel.stream.feed_read(data)
        else:
            self._fail(channel, -1)

    def _read_busy(self) -> None:
        for pump in self._pumps:
            self._take(pump)
        for channel in [channel for channel in self._polled if channel.stream.lane.busy]:
            self._read(channel)

    def _fail(self, channel: Channel, number: int) -> None:
        self._polled.pop(channel, None)
        channel.stream.lost("read_error")
        cause = os.strerror(number) if number > 0 else "the descriptor was closed"
        self._feed.notice(
            "driver_failed",
            f"cannot read GPU {channel.stream.gpu_id}'s events any more ({cause}), so they are "
            "missing from here on: see dmesg, then start tracing again",
        )

    async def _poll_pump(self, pump: Pump) -> None:
        while True:
            await trio.lowlevel.wait_readable(pump.fileno())
            await trio.sleep(GATHER_SECONDS)
            while self._take(pump) >= MAX_GATHERED:
                # The pump's buffer is larger than a channel, so the sinks may have a turn first.
                await trio.lowlevel.checkpoint()
                with trio.move_on_after(REST_SECONDS):
                    await self._feed._hub.wait_for_room()
            self.flush()
            await trio.sleep(REST_SECONDS)

    def _take(self, pump: Pump) -> int:
        """Decode what the pump holds, or enough of it. Returns how many records that sent."""
        channels = self._pumps[pump]
        while pieces := pump.take():
            for piece in pieces:
                stream = channels[piece.source].stream
                if piece.dropped:
                    stream.lost("pump", piece.dropped)
                if piece.dropped_long_read:
                    stream.lost("driver")
                (stream.feed_read if piece.is_one_read else stream.feed)(piece.data)
                if piece.error:
                    self._fail(channels[piece.source], piece.error)
            if (count := self._decoder.count()) >= MAX_GATHERED:
                self.flush()
                return count
        return 0

    async def send_when_due(self) -> None:
        while True:
            await self._due.wait()
            await trio.sleep(GATHER_SECONDS)
            self._due, self._is_due = trio.Event(), False
            is_storm = self._decoder.count() > STORM
            self._sending = self._send()
            for _ in self._sending:
                await trio.lowlevel.checkpoint()
            await trio.sleep(STORM_REST_SECONDS if is_storm else REST_SECONDS)

    def flush(self) -> None:
        for _ in itertools.chain(self._sending, self._send()):
            pass

    def _send(self) -> Iterator[None]:
        """In steps, between which the descriptors can be read."""
        if not self._decoder.count():
            return
        batch = self._decoder.take()
        for kind in batch.tables:
            if kind.kind in self._received:
                self._received[kind.kind] += batch.count(kind)
        yield
        batch, pids = self._scope.choose(batch)
        yield
        self._feed.send_nowait(batch)
        if pids and self._feed.peers.host:
            self._feed.peers.host.saw(pids)
        if not self._warned and batch.count(Lost):
            self._warn({lost.where for lost in batch.records(Lost)})

    def _warn(self, places: set[str]) -> None:
        if not places.isdisjoint(["driver", "pump"]):
            self._warned = True
            step = "ask for fewer kinds with --events" if self._realtime else "try --realtime"
            what = (
                "the pump's buffer overflowed"
                if "pump" in places
                else ("the driver's queue was full")
            )
            self._feed.notice("loss", f"{what}, so events may be missing: {step}")

    def received(self) -> dict[str, int]:
        """Count the events read so far, by kind, those of other processes included."""
        return dict(self._received)

    def drain(self) -> None:
        """Send all that the driver holds now."""
        self._read_busy()
        for channel in [channel for channel in self._polled if not channel.stream.lane.busy]:
            self._read(channel)
        self.flush()

    def _finish(self, channels: Sequence[Channel], pump: Pump | None) -> None:
        if pump:
            with contextlib.closing(pump):
                pump.stop()
                while self._take(pump):
                    pass
            self._polled |= dict.fromkeys(self._pumps.pop(pump))
        for channel in sorted(channels, key=lambda channel: not channel.stream.lane.busy):
            if channel in self._polled:
                self._read(channel)
                self._polled.pop(channel, None)
            channel.stream.finish()
        self.flush()
