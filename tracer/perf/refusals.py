"""Why the kernel refused a perf event, and what to do about it."""

import contextlib
import errno
import os
import resource
from pathlib import Path
from typing import NamedTuple

from tracer.errors import UnavailableError, next_step
from tracer.host import privileges
from tracer.perf import events, syscall
from tracer.perf.events import Event
from tracer.text import printable

SYSCTLS = Path("/proc/sys/kernel")
# Debian's and Ubuntu's levels of perf_event_paranoid above this ask for more than CAP_PERFMON.
HIGHEST_UPSTREAM_LEVEL = 2


class Reason(NamedTuple):
    """What stands in the way, and the next step."""

    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


NO_MEMORY = Reason(
    "too little memory may be locked",
    "raise ulimit -l or kernel.perf_event_mlock_kb, or sample fewer events",
)


class RefusedError(UnavailableError):
    """The kernel refused `what`, such as "cannot count cycles". `reason` does not repeat that."""

    def __init__(self, what: str, reason: Reason | None = None) -> None:
        # Copying or pickling an exception calls this with its whole message alone.
        self.reason = reason or Reason(what, "")
        cause = printable(f"{what}: {reason.cause}" if reason else what)
        super().__init__(f"{cause}; {reason.remedy}" if reason else cause)
        self.cause, self.remedy = cause, self.reason.remedy or None


def sysctl(name: str) -> int | None:
    """Return a number from /proc/sys/kernel, or None if it cannot be read."""
    try:
        return int((SYSCTLS / name).read_text())
    except (OSError, ValueError):
        return None


def paranoid() -> int | None:
    """Return kernel.perf_event_paranoid."""
    return sysctl("perf_event_paranoid")


def needed_capability() -> str:
    """Return the capability that lifts the limits of perf_event_paranoid on this machine."""
    if (paranoid() or 0) > HIGHEST_UPSTREAM_LEVEL:
        return "CAP_SYS_ADMIN"
    return "CAP_PERFMON"


def how_to_allow(level: int) -> Reason:
    """Explain that perf_event_paranoid is above the level that is needed."""
    return Reason(
        f"kernel.perf_event_paranoid is {paranoid()}",
        f"run sysctl kernel.perf_event_paranoid={level} as root, or run with {needed_capability()}",
    )


def is_privileged() -> bool:
    """Whether this process is free of the limits of perf_event_paranoid."""
    if privileges.has_capability(privileges.SYS_ADMIN):
        return True
    return needed_capability() == "CAP_PERFMON" and privileges.has_capability(privileges.PERFMON)


def exceeded_rate(event: Event) -> int | None:
    """Return the kernel's limit on samples a second, if the event asks for more."""
    most = sysctl("perf_event_max_sample_rate")
    if most and (event.frequency_hz or 0) > most:
        return most
    return None


def is_filtered() -> bool:
    """Whether a seccomp filter answers perf_event_open in the kernel's place."""
    try:
        syscall.open_event(None, 0, -1)
    except OSError as error:
        # The kernel itself would refuse the null pointer, or at Debian's level the caller.
        is_paranoid = error.errno == errno.EACCES and (paranoid() or 0) > HIGHEST_UPSTREAM_LEVEL
        if error.errno == errno.EFAULT or is_paranoid:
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


def _needed_level(event: Event, pid: int | None, sampling: bool) -> tuple[str, int]:
    """Return what makes an event privileged, and the perf_event_paranoid that allows it."""
    if event.tracepoint and sampling:
        return "a tracepoint's fields are privileged", -1
    if pid is None:
        return "it covers the whole machine", 0
    if not event.flags & syscall.EXCLUDE_KERNEL:
        return "it needs to see kernel mode", 1
    return "perf events are not allowed", 2


def _not_allowed(event: Event, pid: int | None, sampling: bool) -> Reason:
    if not is_privileged():
        if pid is not None and _is_anothers(pid):
            return Reason(
                f"process {pid} is another user's, or may not be inspected",
                "run as its owner, or with CAP_PERFMON",
            )
        what, level = _needed_level(event, pid, sampling)
        if (paranoid() or 0) > level:
            setting = how_to_allow(level)
            return Reason(f"{what}, and {setting.cause}", setting.remedy)
    return Reason(
        "the kernel does not allow it, whatever perf_event_paranoid says",
        "run as the host's root, and look for SELinux, AppArmor or lockdown in dmesg",
    )


def _not_taken(event: Event, number: int, sampling: bool) -> Reason:
    if number != errno.EINVAL and event.type in (events.HARDWARE, events.CACHE, events.RAW):
        return Reason(
            "this processor has no PMU that offers it, as in many virtual machines",
            "use cpu-clock, or another event from kfd-tracer list",
        )
    most = exceeded_rate(event)
    if most:
        return Reason(f"kernel.perf_event_max_sample_rate is {most}", f"ask for at most /{most}Hz")
    steps = ["check its terms", "drop its modifiers", "make its group smaller"]
    if sampling:
        steps.insert(0, "count it with -e, as many events cannot be sampled")
    cause = f"the {event.pmu} PMU does not take it ({os.strerror(number)})"
    return Reason(cause, ", or ".join(steps))


def cause(error: OSError, event: Event, pid: int | None, *, sampling: bool = False) -> Reason:
    """Say why perf_event_open failed. A `pid` of None is the whole machine."""
    number = error.errno or errno.EIO
    if not syscall.is_supported():
        what = f"perf events are not supported on {syscall.MACHINE}"
        return Reason(what, "use a 64-bit Python and kernel")
    if number in (errno.EPERM, errno.EACCES, errno.ENOSYS) and is_filtered():
        return Reason(
            "a seccomp filter blocks perf_event_open",
            "in a container, add --cap-add PERFMON or allow the call in its seccomp profile",
        )
    if number in (errno.EPERM, errno.EACCES):
        return _not_allowed(event, pid, sampling)
    if number in (errno.ENOENT, errno.ENODEV, errno.ENXIO, errno.EOPNOTSUPP, errno.EINVAL):
        return _not_taken(event, number, sampling)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    reasons = {
        errno.ENOSYS: Reason(
            "this kernel has no perf events", "use one built with CONFIG_PERF_EVENTS"
        ),
        errno.ESRCH: Reason(f"there is no process {pid}", "find the job's pid with ps or pgrep"),
        errno.EBUSY: Reason(
            "another program has the PMU to itself", "stop that profiler and try again"
        ),
        errno.ENOSPC: Reason("the PMU has no room for it", "name fewer events"),
        errno.EMFILE: Reason(
            "too many open files: each event takes one for each thread or CPU, and the limit is "
            f"{files:,}",
            "raise it (ulimit -n), or name fewer events",
        ),
    }
    return reasons.get(number) or Reason(error.strerror or str(error), next_step(error))


def refusal(event: Event, reason: Reason, *, sampling: bool = False) -> RefusedError:
    """Build the error for an event that cannot be counted or sampled."""
    verb = "sample" if sampling else "count"
    return RefusedError(f"cannot {verb} {event.name}", reason)


def reason_of(error: UnavailableError) -> Reason:
    """Return an error's cause, without the name of the event if it was one event's."""
    if isinstance(error, RefusedError):
        return error.reason
    return Reason(error.cause, error.remedy or "see kfd-tracer list")
