"""Probes that are defined in tracefs's kprobe_events.

Unlike a probe of perf's kprobe PMU, such a definition can follow pointers, and all CPUs share
it. But it is global, and outlives a process that is killed. It does nothing once its descriptors
are closed. Its group is named after its owner, so that the next run can tell that it was left.
"""

import contextlib
import os
import re
from pathlib import Path

from tracer.errors import UnavailableError
from tracer.host import procfs
from tracer.perf import tracepoints

_PREFIX = "kfd_tracer"
_OURS = re.compile(rf"^p:({_PREFIX}_(\d+)_(\d+)_[0-9a-f]+/\w+) ", re.MULTILINE)


def _file() -> Path:
    return tracepoints.events_folder().with_name("kprobe_events")


def _write(line: str) -> None:
    # Opening the file with O_TRUNC would remove everybody's probes.
    fd = os.open(_file(), os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC)
    try:
        os.write(fd, f"{line}\n".encode())
    finally:
        os.close(fd)


def _start_ms(pid: int) -> int | None:
    """Return when a running process began, which tells the holders of one pid apart."""
    stat = procfs.read_stat(pid)
    return stat.start_ns // 10**6 if stat and stat.is_alive else None


def are_possible() -> bool:
    """Whether tracefs is mounted, and we may define probes in it."""
    try:
        return os.access(_file(), os.W_OK)
    except UnavailableError:
        return False


def remove_abandoned() -> None:
    """Remove what a killed run left. The kernel refuses to remove a probe that is in use."""
    with contextlib.suppress(UnavailableError, OSError):
        for name, pid, start_ms in _OURS.findall(_file().read_text(errors="replace")):
            if _start_ms(int(pid)) != int(start_ms):
                with contextlib.suppress(OSError):
                    _write(f"-:{name}")


class Definitions:
    """The probes of one trace. Call `close` after closing their descriptors."""

    def __init__(self) -> None:
        self._owner_pid = os.getpid()
        start_ms = _start_ms(self._owner_pid) or 0
        self._group = f"{_PREFIX}_{self._owner_pid}_{start_ms}_{os.urandom(2).hex()}"
        self._names: list[str] = []

    def add(self, function: str, fields: str = "") -> str:
        """Define a probe, and return its name as a tracepoint. Raises OSError if it is refused.

        `fields` are what it fetches, as in "start=+8($arg2):u64".
        """
        name = f"probe{len(self._names)}"
        _write(f"p:{self._group}/{name} {function} {fields}")
        self._names.append(name)
        return f"{self._group}:{name}"

    def close(self) -> None:
        """Remove the definitions. One that cannot be removed is left to the next run."""
        while self._names and os.getpid() == self._owner_pid:
            with contextlib.suppress(UnavailableError, OSError):
                _write(f"-:{self._group}/{self._names.pop()}")
