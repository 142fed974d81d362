"""The source of what the ROCm runtime does inside the job."""

import contextlib
import ctypes
import os
import signal
import subprocess

import trio

from tracer.clock import now_ns
from tracer.errors import UnavailableError, from_os_error
from tracer.host.processes import JOB_VARIABLES
from tracer.records import DispatchCounters, ProcessExit
from tracer.records.batch import Batch
from tracer.runtime import attach, blocks, buffer
from tracer.runtime import profile as profiles
from tracer.runtime.link import Door
from tracer.runtime.profile import Profile
from tracer.runtime.registry import CodeObjects
from tracer.sources.shim_processes import ShimProcesses
from tracer.trace.feed import LOGGER, Feed

LIST_SECONDS = 0.1
_SEARCH_SECONDS = 0.5  # looking for the library means reading all of a process's mappings
_MAX_FAILED_LISTINGS = 20  # one fails whenever it meets a load, so a few mean nothing
_SHELL_OFFSET = 128  # a shell reports death by signal N as the exit status 128 + N
_ASKED_TO_STOP = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGPIPE)
NEEDS_A_JOB = "the ROCm runtime can be traced only in one job: launch it, or give its pid"
_ONLY_CODE = (
    "the ROCm runtime lets a tracer in only as it starts, so only this process's code objects are "
    "listed: for calls, copies and kernels, start tracing before the job first uses the GPU"
)
_NOBODY_CAME = (
    "no process of the job started the ROCm runtime with our library, so there are no calls, "
    "copies or kernels: check that it uses the GPU, and that no launcher or container in between "
    "drops HSA_TOOLS_LIB or the KFD_TRACER_SHIM_ variables"
)
_DIED = (
    "the job died while --runtime had a library of ours loaded in it: to rule that out, run it "
    "again without --runtime"
)
_NOTHING_COUNTED = (
    "no kernel was counted: check the patterns and the dispatch range against the kernels in the "
    "report"
)


def _has_died(exit_status: int | None, sudden_ends: int) -> bool:
    """Tell whether a job crashed, or failed after one of its GPU processes did."""
    if not exit_status:
        return False
    number = exit_status - _SHELL_OFFSET
    if number in _ASKED_TO_STOP:
        return False
    return 0 < number < signal.NSIG or sudden_ends > 0


def _runtime_runs_here() -> bool:
    try:
        runtime = ctypes.CDLL("libhsa-runtime64.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return not runtime.hsa_system_get_info(0, ctypes.byref(ctypes.c_uint64()))


class Runtime:
    """The job's HIP calls, copies, kernels, allocations, ROCTX ranges and code objects.

    It works on a launched command, and on the calling process if that has yet to use the GPU.
    Otherwise it lists code objects only. Beside `Kfd`, it also gets that source the driver's
    events of the job's children; with `activity=False` it does nothing else.

    `profile` adds the GPU's counters. `buffer_bytes` is each process's room for records that we
    have not yet taken, at 96 bytes each. `code_objects` is kept up to date as records arrive.

    When the trace stops or is cancelled, what has not finished is sent as `open`. The job's
    environment is put back, and its processes run on untraced.
    """

    def __init__(
        self,
        *,
        activity: bool = True,
        profile: Profile | None = None,
        buffer_bytes: int = buffer.DEFAULT_BYTES,
    ) -> None:
        if profile is not None and not isinstance(profile, Profile):
            raise TypeError("profile must be a tracer.runtime.Profile, such as Profile('SQ_WAVES')")
        if profile and not activity:
            raise ValueError("a profile needs activity=True")
        if not buffer.MIN_BYTES <= buffer_bytes <= buffer.MAX_BYTES:
            raise ValueError("the runtime's buffer must be from 16 KiB to 1 GiB")
        self.code_objects = CodeObjects()
        self._activity, self._profile, self._buffer_bytes = activity, profile, int(buffer_bytes)

    async def __call__(
        self, feed: Feed, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        if feed.pid is None:
            raise ValueError(NEEDS_A_JOB)
        kind = feed.target.kind
        # Our own workers load the shim as they start, even if it is too late for this process.
        if kind == "command" or (kind == "self" and not (self._activity and _runtime_runs_here())):
            await self._inject(feed, task_status)
        elif self._profile:
            raise UnavailableError(
                "GPU counters must be set up before the job starts", remedy="launch it"
            )
        elif self._activity:
            await self._list(feed, feed.pid, task_status)
        else:
            feed.notice("runtime", "children are followed only from a job's start: launch it")

    async def _inject(self, feed: Feed, task_status: trio.TaskStatus[None]) -> None:
        feed.peers.has_runtime = True
        await feed.peers.wait_for_others()
        kfd = feed.peers.driver
        if kfd and kfd.coverage != "process":
            kfd = None  # its own descriptors get the children's events
        if not self._activity and not kfd:
            return
        reader = buffer.Reader(self._buffer_bytes)
        variables = feed.target.variables
        settings = await self._check_profile(feed, dict(variables))
        settings["VARIABLES"] = " ".join(JOB_VARIABLES)
        if self._activity:
            settings["ENTRIES"] = str(reader.entries)
        if kfd and kfd.masks:
            settings["GPUS"] = " ".join(map(str, kfd.gpu_ids))
            settings["MASKS"] = " ".join(map(str, kfd.masks))
        try:
            door = Door()
        except OSError as error:
            raise from_os_error(UnavailableError, "cannot listen for the job", error) from error
        changes = door.changes_to(variables, settings)
        learner = _Learner(feed, self.code_objects, self._profile)
        with contextlib.closing(door), feed.target.changed_variables(changes):
            processes = ShimProcesses(
                feed,
                door,
                reader=reader if self._activity else None,
                kfd=kfd,
                counters=self._profile.counters if self._profile else (),
                learn=learner,
                on_end=self._forget,
            )
            self._describe(feed, activity=self._activity, children=bool(kfd))
            task_status.started()
            try:
                with feed.peers.before_exit(processes.finish):
                    await processes.serve()
            finally:
                if feed.target.exit_status is not None:
                    self._forget(feed.pid)
                if self._activity:
                    self._say_what_is_amiss(feed, processes, learner.counted)

    def _say_what_is_amiss(self, feed: Feed, processes: ShimProcesses, counted: int) -> None:
        if not processes.arrivals:
            feed.notice("runtime", _NOBODY_CAME)
        elif _has_died(feed.target.exit_status, processes.sudden_ends):
            feed.notice("runtime_death", _DIED)
        elif self._profile and not counted:
            feed.notice("gpu_counters", _NOTHING_COUNTED)

    def _forget(self, pid: int | None) -> None:
        if pid is not None:
            self.code_objects.add([ProcessExit(time_ns=now_ns(), pid=pid)])

    def _describe(self, feed: Feed, *, activity: bool, children: bool) -> None:
        counters = list(self._profile.counters) if self._profile else []
        feed.describe(runtime={"activity": activity, "children": children, "counters": counters})

    async def _check_profile(self, feed: Feed, variables: dict[str, str]) -> dict[str, str]:
        if not self._profile:
            return {}
        command, its_variables = blocks.probe_command(variables)
        output = b""
        with trio.move_on_after(blocks.TIMEOUT_S):
            done = await trio.run_process(
                command,
                env=its_variables,
                capture_stdout=True,
                stderr=subprocess.DEVNULL,
                check=False,
            )
            output = done.stdout
        settings, problems = profiles.check(self._profile, blocks.parse_probe(output, variables))
        for text in (profiles.WARNING, *(f"some GPUs are not counted: {p}" for p in problems)):
            feed.notice("gpu_counters", text)
        return settings

    async def _list(self, feed: Feed, pid: int, task_status: trio.TaskStatus[None]) -> None:
        watcher = attach.Watcher(pid)
        try:
            changes = await trio.to_thread.run_sync(watcher.poll)
        except UnavailableError as problem:
            feed.notice("runtime", str(problem))
            return
        self._describe(feed, activity=False, children=False)
        feed.notice("runtime", _ONLY_CODE)
        failures = 0
        with contextlib.suppress(UnavailableError):  # the process has gone
            while True:
                self.code_objects.add(changes)
                feed.send_nowait(changes)
                task_status.started()
                task_status = trio.TASK_STATUS_IGNORED
                failures = 0 if watcher.is_readable else failures + 1
                if failures == _MAX_FAILED_LISTINGS:
                    feed.notice("runtime", str(attach.unreadable(pid)))
                await trio.sleep(LIST_SECONDS if watcher.has_runtime else _SEARCH_SECONDS)
                changes = await trio.to_thread.run_sync(watcher.poll)
        self._forget(pid)


class _Learner:
    """Shows each batch to the registry and to the profile's callback."""

    def __init__(self, feed: Feed, code_objects: CodeObjects, profile: Profile | None) -> None:
        self.counted = 0
        self._feed, self._code_objects = feed, code_objects
        self._callback = profile.callback if profile else None

    def __call__(self, batch: Batch) -> None:
        self._code_objects.add(batch)
        self.counted += batch.count(DispatchCounters)
        try:
            if self._callback:
                for counters in batch.records(DispatchCounters):
                    self._callback(counters)
        except Exception as error:
            self._callback = None
            LOGGER.debug("the profile's callback failed", exc_info=True)
            text = f"the profile's callback raised {error!r}, and is called no more"
            self._feed.notice("failure", text)
