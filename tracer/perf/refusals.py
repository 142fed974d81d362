"""Why the kernel said no, and what to do about it."""

import contextlib
import errno
import os
import resource
from pathlib import Path

from tracer.errors import UnavailableError, remedy
from tracer.host import privileges
from tracer.perf import events, syscall
from tracer.perf.events import Event
from tracer.text import printable

SYSCTLS = Path("/proc/sys/kernel")
NO_MEMORY = (
    "too little memory may be locked; raise ulimit -l or kernel.perf_event_mlock_kb, "
    "or sample fewer events"
)


def sysctl(name: str) -> int | None:
    try:
        return int((SYSCTLS / name).read_text())
    except (OSError, ValueError):
        return None


def paranoid() -> int | None:
    return sysctl("perf_event_paranoid")


def how_to_allow(level: int) -> str:
    """The setting that stands in the way, and the ways past it."""
    now = paranoid()
    # Debian's and Ubuntu's levels above 2 ask for more than CAP_PERFMON.
    capability = "CAP_SYS_ADMIN" if now is not None and now > 2 else "CAP_PERFMON"
    return (
        f"kernel.perf_event_paranoid is {now}; "
        f"run sysctl kernel.perf_event_paranoid={level} as root, or run with {capability}"
    )


def is_privileged() -> bool:
    return privileges.has_capability(privileges.SYS_ADMIN) or (
        privileges.has_capability(privileges.PERFMON) and (paranoid() or 0) <= 2
    )


def exceeded_rate(event: Event) -> int | None:
    """The kernel's limit on samples a second, if the event asks for more."""
    most = sysctl("perf_event_max_sample_rate")
    return most if most and (event.frequency_hz or 0) > most else None


def is_filtered() -> bool:
    """Whether seccomp answers in the kernel's place, which would refuse a null pointer first."""
    try:
        syscall.open_event(None, 0, -1)
    except OSError as error:
        if error.errno == errno.EFAULT or (error.errno == errno.EACCES and (paranoid() or 0) > 2):
            return False
    with contextlib.suppress(OSError):
        return b"\nSeccomp:\t2" in Path("/proc/thread-self/status").read_bytes()
    return False


def _is_anothers(pid: int) -> bool:
    try:
        os.readlink(f"/proc/{pid}/exe")  # guarded by the same check as perf_event_open
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _not_allowed(event: Event, pid: int | None, sampling: bool) -> str:
    if not is_privileged():
        if pid is not None and _is_anothers(pid):
            return (
                f"process {pid} is another user's, or may not be inspected; "
                "run as its owner, or with CAP_PERFMON"
            )
        what, level = "perf events are not allowed", 2
        if pid is None:
            what, level = "it covers the whole machine", 0
        elif not event.flags & syscall.EXCLUDE_KERNEL:
            what, level = "it needs to see kernel mode", 1
        if event.tracepoint and sampling:
            what, level = "a tracepoint's fields are privileged", -1
        if (paranoid() or 0) > level:
            return f"{what}, and {how_to_allow(level)}"
    return (
        "the kernel does not allow it, whatever perf_event_paranoid says; run as the host's root, "
        "and look for SELinux, AppArmor or lockdown in dmesg"
    )


def _not_taken(event: Event, number: int, sampling: bool) -> str:
    if number != errno.EINVAL and event.type in (events.HARDWARE, events.CACHE, events.RAW):
        return (
            "this processor has no PMU that offers it, as in many virtual machines; "
            "use cpu-clock, or another event from kfd-tracer list"
        )
    if most := exceeded_rate(event):
        return f"kernel.perf_event_max_sample_rate is {most}; ask for at most /{most}Hz"
    steps = ["check its terms", "drop its modifiers", "make its group smaller"]
    if sampling:
        steps.insert(0, "count it with -e, as many events cannot be sampled")
    return f"the {event.pmu} PMU does not take it ({os.strerror(number)}); {', or '.join(steps)}"


def cause(error: OSError, event: Event, pid: int | None, *, sampling: bool = False) -> str:
    """The cause and the next step, after perf_event_open failed. A `pid` of None is the machine."""
    number = error.errno or errno.EIO
    if not syscall.is_supported():
        return f"perf events are not supported on {syscall.MACHINE}; use a 64-bit Python and kernel"
    if number in (errno.EPERM, errno.EACCES, errno.ENOSYS) and is_filtered():
        return (
            "a seccomp filter blocks perf_event_open; in a container, "
            "add --cap-add PERFMON or allow the call in its seccomp profile"
        )
    if number in (errno.EPERM, errno.EACCES):
        return _not_allowed(event, pid, sampling)
    if number in (errno.ENOENT, errno.ENODEV, errno.ENXIO, errno.EOPNOTSUPP, errno.EINVAL):
        return _not_taken(event, number, sampling)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return {
        errno.ENOSYS: "this kernel has no perf events; use one built with CONFIG_PERF_EVENTS",
        errno.ESRCH: f"there is no process {pid}; find the job's pid with ps or pgrep",
        errno.EBUSY: "another program has the PMU to itself; stop that profiler and try again",
        errno.ENOSPC: "the PMU has no room for it; name fewer events",
        errno.EMFILE: f"too many open files: each event takes one for each thread or CPU, and the "
        f"limit is {files:,}; raise it (ulimit -n), or name fewer events",
    }.get(number) or remedy(error)


def refusal(event: Event, reason: str, *, sampling: bool = False) -> UnavailableError:
    verb = "sample" if sampling else "count"
    return UnavailableError(printable(f"cannot {verb} {event.name}: {reason}"))
