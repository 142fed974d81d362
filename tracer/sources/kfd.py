"""The source of the driver's events: finding the GPUs, opening their descriptors, and saying what
cannot be seen. `polling.py` does the reading."""

import contextlib
import errno
import os
import struct
from collections.abc import Iterable, Sequence

import trio

from tracer.errors import UnavailableError, from_os_error
from tracer.files import forks
from tracer.host.lineage import ProcessTree
from tracer.kfd import device, native, pump, topology
from tracer.kfd.queues import Queue
from tracer.kfd.scope import NO_CHILDREN, Scope
from tracer.records import Record
from tracer.sources.polling import Poller
from tracer.text import plural
from tracer.trace.command import Command
from tracer.trace.feed import Feed

_OUT_OF_FDS = errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS
# The first version of the driver's interface that has faults, migrations and evictions.
_PROCESS_EVENTS_VERSION = (1, 10)
# How many reports of forks are taken between two turns of the event loop, and how often.
_FORKS_PER_TURN = 16
_FOLLOW_SECONDS = 0.2
_FORGET_SECONDS = 5


class _NoEvents(Exception):
    """The trace can go on, but without the driver's events. `topic` is that of its notice."""

    def __init__(self, topic: str, error: UnavailableError) -> None:
        super().__init__(topic)
        self.topic = topic
        self.error = error


def _ask_doctor(topic: str, cause: str) -> _NoEvents:
    return _NoEvents(topic, UnavailableError(cause, remedy="see kfd-tracer doctor"))


class _Opener:
    """Opens descriptors in the process whose events they are to carry: a command's, or ours."""

    def __init__(self, feed: Feed, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._command = None
        self._device = -1
        if isinstance(feed.target, Command):
            self._command = feed.target
        else:
            self._device = stack.enter_context(device.opened())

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
        return [self._own(fd) for fd in reply.fds]

    def _own(self, fd: int) -> int:
        self._stack.callback(forks.close, fd)
        return forks.private(fd)


class Kfd:
    """A source of the GPU driver's events: stalls, page faults, migrations, resets and the rest.

    `kinds` narrows them to the events that make up those record types. `realtime` reads the kinds
    that can storm on a native thread, which no Python code holds up. With no GPU, or no access to
    one, the source gives a notice and returns; with `required` it raises UnavailableError.

    `children` also covers the workers that a launched command, or the calling process, starts.
    Without CAP_SYS_ADMIN that takes a few variables in their environment, which make the ROCm
    runtime load a small library of ours. `exclude_self` leaves our own process out of a trace of
    all processes. When the source is cancelled, it sends what the driver still holds.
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
        self._realtime = realtime
        self._uses_pump = realtime and native.MODULE is not None
        self._required = required
        self._children = children
        self._exclude_self = exclude_self

    async def __call__(
        self, feed: Feed, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        scope = Scope(
            feed.target.kind, feed.pid, children=self._children, exclude_self=self._exclude_self
        )
        with contextlib.closing(scope), contextlib.ExitStack() as stack:
            try:
                poller, queues = await self._open(feed, scope, stack)
            except _NoEvents as problem:
                if self._required:
                    raise problem.error from None
                feed.describe(kfd=None)
                feed.notice(problem.topic, str(problem.error))
                task_status.started()
                return
            stack.callback(_explain_silence, feed, scope)
            async with trio.open_nursery() as nursery:
                priority = poller.start(queues, stack, nursery)
                feed.peers.driver = poller
                stack.enter_context(feed.peers.before_exit(lambda pid: poller.drain()))
                if scope.tree and scope.asks_for_all:
                    nursery.start_soon(_follow_forks, scope.tree)
                await feed.peers.wait_for_others()
                covers_workers = await self._cover_workers(feed, scope, nursery)
                self._describe(feed, scope, queues, priority, covers_workers=covers_workers)
                poller.drain()
                task_status.started()

    async def _open(
        self, feed: Feed, scope: Scope, stack: contextlib.ExitStack
    ) -> tuple[Poller, list[Queue]]:
        try:
            found = _find_gpus(feed)
            feed.describe(gpus=found.gpus)
            opener = _Opener(feed, stack)
            version = await opener.version()
            lanes = self._usable_lanes(feed, scope, version)
            poller = Poller(feed, scope, lanes, version, stack, realtime=self._uses_pump)
        except OSError as error:
            if error.errno in _OUT_OF_FDS:
                raise device.open_error(error) from error
            refused = device.open_error(error, f"no driver events: cannot use {device.PATH}")
            raise _NoEvents("no_access", refused) from None
        gpu_ids = list(dict.fromkeys(gpu.gpu_id for gpu in found.gpus))
        queues: list[Queue] = []
        for gpu_id in gpu_ids:
            try:
                fds = await opener.open(gpu_id, len(lanes))
                for lane, fd in zip(lanes, fds, strict=True):
                    os.set_blocking(fd, False)
                    device.enable(fd, lane.mask, all_processes=scope.asks_for_all)
            except OSError as error:
                if error.errno in _OUT_OF_FDS:
                    what = f"cannot open the {len(lanes) * len(gpu_ids)} descriptors for GPU events"
                    raise from_os_error(UnavailableError, what, error) from error
                feed.notice(
                    "gpu",
                    f"the driver refuses GPU {gpu_id}'s events ({error.strerror}): check that "
                    "this container or job may use its /dev/dri/renderD node",
                )
                continue
            queues += (poller.queue(gpu_id, lane, fd) for lane, fd in zip(lanes, fds, strict=True))
            poller.gpu_ids.append(gpu_id)
        if not queues:
            raise _ask_doctor("no_access", "no GPU gives us its events")
        poller.has_every_gpu = poller.gpu_ids == gpu_ids and not (found.hidden or found.without_id)
        return poller, queues

    def _usable_lanes(
        self, feed: Feed, scope: Scope, version: tuple[int, int]
    ) -> list[device.Lane]:
        lanes = [lane for lane in self._lanes if not lane.busy]
        if version < _PROCESS_EVENTS_VERSION:
            feed.notice(
                "old_driver",
                f"this driver (KFD {version[0]}.{version[1]}) reports no faults, migrations or "
                "evictions: they need Linux 6.1 or later",
            )
        elif scope.coverage != "device":
            lanes = self._lanes
        if scope.warning:
            feed.notice("coverage", scope.warning)
        if not lanes:
            cause = "none of the events that were asked for can be seen"
            raise _ask_doctor("no_access", cause)
        return lanes

    async def _cover_workers(self, feed: Feed, scope: Scope, nursery: trio.Nursery) -> bool:
        """See that the events of the job's workers reach us, if asked. Return whether they do."""
        if scope.coverage != "process":
            return scope.asks_for_all
        if feed.peers.has_runtime:
            return scope.keeps_workers
        if not self._children:
            if feed.target.kind == "command":
                feed.notice("coverage", NO_CHILDREN)
            return False
        # Imported late, because only an unprivileged trace on a machine with a GPU needs it.
        from tracer.sources.runtime import Runtime

        try:
            await nursery.start(Runtime(activity=False), feed)
        except UnavailableError as problem:
            feed.notice("coverage", f"the job's workers are not traced: {problem}")
            return False
        return True

    def _describe(
        self,
        feed: Feed,
        scope: Scope,
        queues: list[Queue],
        priority: str,
        *,
        covers_workers: bool,
    ) -> None:
        lanes = list(dict.fromkeys(queue.stream.lane for queue in queues))
        # A named line is about some process, and "device" coverage has none of those.
        seen = [lane for lane in lanes if scope.coverage != "device" or not lane.named]
        is_pumped = self._uses_pump and any(lane.busy for lane in lanes)
        host = feed.peers.host
        feed.describe(
            kfd={
                "kinds": [kind.kind for lane in seen for kind in lane.kinds],
                "coverage": scope.coverage,
                "children": covers_workers,
                "finds_workers": host is not None and host.finds_workers,
                "pump": is_pumped,
                "priority": priority,
            }
        )
        if not native.MODULE:
            feed.notice("no_native", pump.NOT_BUILT if self._realtime else native.MISSING)
        elif is_pumped and priority == "normal":
            feed.notice("priority", pump.NOT_ALLOWED)


def _find_gpus(feed: Feed) -> topology.Topology:
    found = topology.scan()
    if found.gpus:
        if found.without_id:
            count = plural(len(found.without_id), "GPU")
            feed.notice("gpu", f"sysfs gives no gpu_id for {count}, left out: see dmesg")
        return found
    cause = "no AMD GPU was found"
    if found.hidden:
        cause += " that this container or job may use"
    elif found.without_id:
        cause += " that has a gpu_id in sysfs"
    raise _ask_doctor("no_gpu", f"{cause}, so there are no driver events")


def _explain_silence(feed: Feed, scope: Scope) -> None:
    if scope.tree and scope.left_out and not scope.kept:
        feed.notice(
            "other_processes",
            f"the driver's {plural(scope.left_out, 'event')} came from other processes, and "
            "none from this one: trace them all with --all",
        )


async def _follow_forks(tree: ProcessTree) -> None:
    while True:
        if tree.fork_reports:
            await trio.lowlevel.wait_readable(tree.fork_reports)
            while tree.follow(_FORKS_PER_TURN):
                await trio.lowlevel.checkpoint()
            await trio.sleep(_FOLLOW_SECONDS)
        else:
            await trio.sleep(_FORGET_SECONDS)
        tree.forget_strangers()
