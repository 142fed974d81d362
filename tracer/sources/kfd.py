"""The source of the driver's events."""

import contextlib
import errno
import os
import struct
from collections.abc import Iterable, Sequence

import trio

from tracer.errors import UnavailableError, remedy
from tracer.host.lineage import Family
from tracer.kfd import device, native, pump, topology
from tracer.kfd.scope import NO_CHILDREN, Scope
from tracer.records import Record
from tracer.records.header import Gpu
from tracer.sources.polling import Channel, Poller
from tracer.text import plural
from tracer.trace.feed import Feed
from tracer.trace.target import Command

_OUT_OF_FDS = errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS


class _Unavailable(UnavailableError):
    def __init__(self, topic: str, text: str) -> None:
        super().__init__(text)
        self.topic = topic


class _Opener:
    """Opens descriptors in the process whose events they are to carry: a command's, or ours."""

    def __init__(self, feed: Feed, stack: contextlib.ExitStack) -> None:
        self._command = feed.target if isinstance(feed.target, Command) else None
        self._stack = stack
        self._device = -1 if self._command else stack.enter_context(device.opened())

    async def version(self) -> tuple[int, int]:
        if not self._command:
            return device.version(self._device)
        reply = await self._command.ioctl(device.PATH, device.GET_VERSION)
        major, minor = struct.unpack("II", reply.answer)
        return major, minor

    async def open(self, gpu_id: int, count: int) -> Sequence[int]:
        if not self._command:
            return [self._own(device.open_events(self._device, gpu_id)) for _ in range(count)]
        reply = await self._command.ioctl(device.PATH, device.SMI_EVENTS, gpu_id, fds=count)
        return list(map(self._own, reply.fds))

    def _own(self, fd: int) -> int:
        self._stack.callback(os.close, fd)
        return fd


def _find_gpus(feed: Feed) -> list[Gpu]:
    gpus, hidden, without_id = topology.scan()
    if gpus:
        if without_id:
            count = plural(len(without_id), "GPU")
            feed.notice("gpu", f"sysfs gives no gpu_id for {count}, left out: see dmesg")
        return gpus
    cause = "no AMD GPU was found"
    if hidden:
        cause += " that this container or job may use"
    elif without_id:
        cause += " that has a gpu_id in sysfs"
    raise _Unavailable("no_gpu", f"{cause}, so there are no driver events: see kfd-tracer doctor")


class Kfd:
    """The driver's events on every GPU: all, or those that make up the record types in `kinds`.

    `realtime` reads the kinds that can storm on a native thread, which no Python code holds up.
    With no GPU, or no access to it, this gives a notice and returns; with `required` it raises
    UnavailableError. `children` says that a `Runtime` source covers the command's children.
    `exclude_self` leaves our own process out of a trace of all.
    """

    def __init__(
        self,
        *,
        kinds: Iterable[type[Record]] | None = None,
        realtime: bool = False,
        required: bool = False,
        children: bool = False,
        exclude_self: bool = False,
    ) -> None:
        self._lanes = device.lanes_for(None if kinds is None else list(kinds))
        if not self._lanes:
            raise ValueError("name at least one kind; the driver's drop reports come with any")
        self._realtime, self._required = realtime, required
        self._children, self._exclude_self = children, exclude_self

    async def __call__(
        self, feed: Feed, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        scope = Scope(feed.target.kind, feed.pid, exclude_self=self._exclude_self)
        with contextlib.closing(scope), contextlib.ExitStack() as stack:
            try:
                poller, channels = await self._open(feed, scope, stack)
            except _Unavailable as problem:
                if self._required:
                    raise UnavailableError(str(problem)) from None
                feed.describe(kfd=None)
                feed.notice(problem.topic, str(problem))
                task_status.started()
                return
            stack.push(lambda *_: self._explain_silence(feed, scope))
            async with trio.open_nursery() as nursery:
                priority = await poller.serve(channels, stack, nursery)
                self._describe(feed, scope, channels, priority)
                feed.shared["kfd"] = feed.peers.driver = poller
                nursery.start_soon(poller.send_when_due)
                if scope.family and scope.asks_for_all:
                    nursery.start_soon(_follow, scope.family)
                task_status.started()

    async def _open(
        self, feed: Feed, scope: Scope, stack: contextlib.ExitStack
    ) -> tuple[Poller, list[Channel]]:
        try:
            gpus = _find_gpus(feed)
            feed.describe(gpus=gpus)
            opener = _Opener(feed, stack)
            version = await opener.version()
        except OSError as error:
            if error.errno in _OUT_OF_FDS:
                raise UnavailableError(device.refusal(error)) from error
            raise _Unavailable("no_access", f"no driver events: {device.refusal(error)}") from None
        lanes = self._usable_lanes(feed, scope, version)
        poller = Poller(feed, scope, lanes, version, self._realtime and bool(native.MODULE))
        channels: list[Channel] = []
        for gpu in {gpu.gpu_id: gpu for gpu in gpus}.values():
            try:
                fds = await opener.open(gpu.gpu_id, len(lanes))
                for lane, fd in zip(lanes, fds, strict=True):
                    os.set_blocking(fd, False)
                    device.enable(fd, lane.mask | scope.asks_for_all * device.ALL_PROCESSES)
            except OSError as error:
                if error.errno in _OUT_OF_FDS:
                    needed = len(lanes) * len(gpus)
                    raise UnavailableError(
                        f"cannot open the {needed} descriptors for GPU events: {remedy(error)}"
                    ) from error
                feed.notice(
                    "gpu",
                    f"the driver refuses GPU {gpu.gpu_id}'s events ({error.strerror}): check that "
                    "this container or job may use its /dev/dri/renderD node",
                )
                continue
            channels += (poller.channel(gpu.gpu_id, *pair) for pair in zip(lanes, fds, strict=True))
            poller.gpu_ids.append(gpu.gpu_id)
        if not channels:
            raise _Unavailable("no_access", "no GPU gives us its events: see kfd-tracer doctor")
        return poller, channels

    def _usable_lanes(
        self, feed: Feed, scope: Scope, version: tuple[int, int]
    ) -> list[device.Lane]:
        lanes = [lane for lane in self._lanes if not lane.busy]
        if version < (1, 10):
            feed.notice(
                "old_driver",
                f"this driver (KFD {version[0]}.{version[1]}) reports no faults, migrations or "
                "evictions: they need Linux 6.1 or later",
            )
        elif scope.coverage != "device":
            lanes = self._lanes
        if scope.warning and not (scope.warning is NO_CHILDREN and self._children):
            feed.notice("coverage", scope.warning)
        if not lanes:
            raise _Unavailable("no_access", "none of the events that were asked for can be seen")
        return lanes

    def _describe(self, feed: Feed, scope: Scope, channels: list[Channel], priority: str) -> None:
        lanes = dict.fromkeys(channel.stream.lane for channel in channels)
        seen = [lane for lane in lanes if scope.coverage != "device" or not lane.named]
        kinds = [kind.kind for lane in seen for kind in lane.kinds]
        pumped = self._realtime and bool(native.MODULE) and any(lane.busy for lane in lanes)
        feed.describe(
            kfd={"kinds": kinds, "coverage": scope.coverage, "pump": pumped, "priority": priority}
        )
        if not native.MODULE:
            feed.notice("no_native", pump.NOT_BUILT if self._realtime else native.MISSING)
        elif pumped and priority == "normal":
            feed.notice("priority", pump.NOT_ALLOWED)

    def _explain_silence(self, feed: Feed, scope: Scope) -> None:
        if scope.family and scope.left_out and not scope.kept:
            feed.notice(
                "other_processes",
                f"the driver's {plural(scope.left_out, 'event')} came from other processes, and "
                "none from this one: trace them all with --all",
            )


async def _follow(family: Family) -> None:
    while True:
        if family.forks:
            await trio.lowlevel.wait_readable(family.forks)
        while family.follow(16):
            await trio.lowlevel.checkpoint()
        await trio.sleep(0.2 if family.forks else 5)
        family.forget_strangers()
