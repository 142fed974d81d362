"""Why the kernel's probes cannot be had, and what would allow them."""

import errno
import re
import resource

from tracer.errors import UnavailableError, next_step
from tracer.host import privileges, procfs
from tracer.perf import refusals, syscall

_LOCKDOWN = "/sys/kernel/security/lockdown"


class NoDriverError(UnavailableError):
    """The kernel has no GPU driver to probe."""


def check_possible() -> None:
    """Raise UnavailableError unless there is a driver here that this process may probe."""
    if not re.search(rb"^ *\d+ kfd$", procfs.read("/proc/devices") or b"", re.MULTILINE):
        raise NoDriverError(
            "the amdgpu driver is not loaded in this kernel", remedy="see kfd-tracer doctor"
        )
    if syscall.MACHINE != "x86_64" or not syscall.is_supported():
        raise UnavailableError(
            f"the probes work only on x86-64, and this is {syscall.MACHINE}",
            remedy="the report gives likely causes without them",
        )
    refusal = _no_privilege()
    if refusal:
        raise refusal


def _no_privilege() -> UnavailableError | None:
    """Return why this process is not allowed any probe, or None if it has the privilege."""
    if refusals.is_privileged():
        return None
    if not privileges.in_first_namespace("user"):
        return UnavailableError(
            "the kernel allows no probes in a user namespace, such as a rootless container's",
            remedy="run kfd-tracer as root on the host",
        )
    needed, level = refusals.needed_capability(), refusals.paranoid()
    return UnavailableError(
        f"kernel probes need {needed} (kernel.perf_event_paranoid is {level})",
        remedy="run sudo kfd-tracer record --user $USER -- COMMAND",
    )


def refused(error: OSError, function: str) -> UnavailableError:
    """Explain why the probe of a function did not open."""
    if error.errno in (errno.EPERM, errno.EACCES, errno.ENOSYS):
        return _not_allowed()
    if error.errno == errno.EOPNOTSUPP:
        return UnavailableError(
            "this kernel has no kprobes", remedy="use one built with CONFIG_KPROBE_EVENTS"
        )
    if error.errno == errno.ENOENT:
        return UnavailableError(
            f"this driver has no function {function} to probe",
            remedy="use Linux 6.1 or later, or AMD's own amdgpu driver",
        )
    remedy = next_step(error)
    if error.errno == errno.EMFILE:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        remedy = f"each probe takes a descriptor for each CPU, so raise ulimit -n from {files:,}"
    return UnavailableError(
        f"the kernel refuses to probe {function} ({error.strerror})", remedy=remedy
    )


def _not_allowed() -> UnavailableError:
    if refusals.is_filtered():
        return UnavailableError(
            "a seccomp filter blocks perf_event_open",
            remedy="allow that call in the container's profile or the service's SystemCallFilter",
        )
    if "[confidentiality]" in (procfs.read_text(_LOCKDOWN) or ""):
        return UnavailableError(
            "the kernel is locked down for confidentiality, which forbids kprobes",
            remedy="boot with lockdown=integrity",
        )
    return _no_privilege() or UnavailableError(
        "the kernel forbids kprobes, even to root",
        remedy="look for lockdown, SELinux or AppArmor in dmesg",
    )


def no_memory() -> UnavailableError:
    """Explain that the rings could not be mapped."""
    return UnavailableError(
        "too little memory may be locked for the probes",
        remedy="raise ulimit -l or kernel.perf_event_mlock_kb",
    )


def no_addresses() -> UnavailableError:
    """Explain why the frames of a kernel stack have no names."""
    if refusals.sysctl("kptr_restrict") == 2:
        return UnavailableError(
            "kernel.kptr_restrict is 2, which hides the names in kernel stacks even from root",
            remedy="run sysctl kernel.kptr_restrict=1",
        )
    return UnavailableError(
        "the names in kernel stacks are hidden from this process", remedy="give it CAP_SYSLOG"
    )


def other_pids() -> UnavailableError:
    """Explain why culprits have no pids."""
    return UnavailableError(
        "this container has pids of its own, so a culprit outside it cannot be named",
        remedy="share the host's pids (--pid=host)",
    )
