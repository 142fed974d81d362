"""The checks of our privileges, of the host, and of what is installed."""

import contextlib
import importlib.util
import os

from tracer.doctor.findings import Check
from tracer.host import counters, privileges
from tracer.host.kernel_log import LogReader
from tracer.host.memory import Memory
from tracer.kfd import native
from tracer.perf.refusals import Reason
from tracer.runtime.buffer import SHIM

_EXTRAS = {
    "nats": "nats",
    "parquet": "pyarrow",
    "perfetto": "perfetto",
    "prometheus": "prometheus_client",
    "symbols": "elftools",
}
_REBUILD = "install gcc and Python's headers, then install kfd-tracer again"


def check_capability() -> Check:
    """Say whether the driver would give us the events of processes that we did not launch."""
    if privileges.sees_all_events():
        return Check("capability", "ok", "CAP_SYS_ADMIN lets the driver show every process")
    detail = "without CAP_SYS_ADMIN the driver shows only the events of a launched command"
    step = "run with sudo"
    if not privileges.in_first_namespace("user"):
        detail += ", and root in a user namespace does not count"
        step = "run as root on the host"
    elif os.geteuid() == 0:
        step = "start the container with --cap-add SYS_ADMIN"
    remedy = f"launch the job with kfd-tracer record -- COMMAND, or {step}"
    return Check("capability", "gap", detail, remedy)


def check_container() -> Check:
    """Say whether the pids in the driver's events can be looked up here."""
    if privileges.in_first_namespace("pid"):
        return Check("container", "ok", "process ids here are the host's, which the driver uses")
    detail = "this container has pids of its own, so running GPU processes cannot be named"
    remedy = "start it with --pid=host (hostPID: true in Kubernetes), or launch the job from here"
    return Check("container", "gap", detail, remedy)


def check_counters(has_driver: bool) -> Check:
    if counters.gpu_processes() is not None:
        return Check("counters", "ok", "the driver's per-process counters can be read")
    remedy = "mount the host's /sys, or move to Linux 6.1 or later"
    detail = f"{counters.KFD_PROC} cannot be read"
    if not has_driver:
        return Check("counters", "note", "there are none without the driver")
    return Check("counters", "gap", detail, remedy)


def check_memory(memory: Memory) -> Check:
    if not memory.has_vmstat:
        remedy = "mount /proc without subset=pid (systemd's ProcSubset)"
        return Check("memory", "gap", "/proc/vmstat cannot be read", remedy)
    if not memory.has_pressure:
        detail = "vmstat can be read, but this kernel does not measure memory pressure"
        return Check("memory", "gap", detail, "boot with psi=1")
    return Check("memory", "ok", "the host's memory counters and pressure can be read")


def check_kernel_log() -> Check:
    with contextlib.closing(LogReader()) as log:
        if log.problem is None:
            return Check("kernel_log", "ok", "/dev/kmsg can be read")
        remedy = (
            "run with sudo or set kernel.dmesg_restrict=0; "
            "in a container, add --device /dev/kmsg --cap-add SYSLOG"
        )
        return Check("kernel_log", "gap", f"cannot read /dev/kmsg: {log.problem}", remedy)


def check_perf(refusals: dict[str, Reason | None]) -> Check:
    """Say how much perf_event may count, from why each wider reach was refused."""
    left_with = {
        "user": "nothing can be counted",
        "kernel": "your own processes can be counted, in user mode only",
        "machine": "your own processes can be counted, but not the machine or a GPU",
    }
    for reach, what in left_with.items():
        reason = refusals[reach]
        if reason:
            remedy = reason.remedy or "see kfd-tracer list"
            return Check("perf", "gap", f"{what}: {reason.cause}", remedy)
    return Check("perf", "ok", "any process and the whole machine can be counted")


def check_native() -> Check:
    if native.MODULE:
        return Check("native", "ok", "the C code that reads the driver's events quickly is built")
    detail = (
        "the C code for the driver's events is missing, so bursts lose more, even with --realtime"
    )
    if os.environ.get("KFD_TRACER_NO_NATIVE") == "1":
        return Check("native", "gap", detail, "unset KFD_TRACER_NO_NATIVE")
    return Check("native", "gap", detail, _REBUILD)


def check_shim() -> Check:
    if os.path.exists(SHIM):
        return Check("shim", "ok", "the C library that runs inside a job is built")
    detail = "the C library for --runtime, and for a job's workers without root, is missing"
    return Check("shim", "gap", detail, _REBUILD)


def check_extras() -> Check:
    missing = [extra for extra, module in _EXTRAS.items() if not importlib.util.find_spec(module)]
    if not missing:
        return Check("extras", "ok", "all optional packages are installed")
    remedy = f"if you need them, run pip install '.[{','.join(missing)}]' in the source folder"
    return Check("extras", "note", f"not installed: {', '.join(missing)}", remedy)
