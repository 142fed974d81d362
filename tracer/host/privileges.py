"""What the kernel lets this process see."""

import contextlib
import os

SYS_ADMIN, PERFMON = 21, 38
# The fixed inode numbers of the machine's first namespaces.
_FIRST = {"user": 0xEFFFFFFD, "pid": 0xEFFFFFFC}


def in_first_namespace(kind: str) -> bool:
    """Whether our "user" or "pid" namespace is the host's own, and not a container's."""
    try:
        return os.stat(f"/proc/self/ns/{kind}").st_ino == _FIRST[kind]
    except OSError:  # a kernel without such namespaces
        return True


def has_capability(bit: int) -> bool:
    """Whether the kernel's `capable()` would pass. Root inside a user namespace does not."""
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"CapEff:"):
                effective = int(line.split()[1], 16)
                return bool(effective & (1 << bit)) and in_first_namespace("user")
    return False


def sees_all_events() -> bool:
    """Whether the driver gives us other processes' events."""
    return has_capability(SYS_ADMIN)
