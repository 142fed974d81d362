"""Reading /proc and sysfs, where any file may be missing, forbidden, or vanish half-way."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from tracer.text import decode

PAGE = 4096
_TICK_NS = 10**9 // os.sysconf("SC_CLK_TCK")
_PF_FORKNOEXEC = 0x00000040
_PF_KTHREAD = 0x00200000
# Positions in /proc/PID/stat, counted from the field after the name.
_STATE, _PARENT, _GROUP, _SESSION, _FLAGS, _THREADS, _START = 0, 1, 2, 3, 6, 17, 19


def chunks(path: str, size: int = 16 * PAGE) -> Iterator[bytes]:
    """Yield a file piece by piece. This raises OSError."""
    fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
    try:
        while chunk := os.read(fd, size):
            yield chunk
    finally:
        os.close(fd)


def read(path: str) -> bytes | None:
    """Return a whole file, or None if it cannot be read."""
    try:
        return b"".join(chunks(path))
    except OSError:
        return None


def read_value(path: str) -> bytes | None:
    """Return a file that the kernel gives in one piece, with the fewest system calls."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
        try:
            return os.read(fd, PAGE)
        finally:
            os.close(fd)
    except OSError:
        return None


def read_text(path: str) -> str | None:
    """Return a short file as stripped text, or None if it cannot be read."""
    value = read_value(path)
    return None if value is None else decode(value.strip())


def read_number(path: str) -> int | None:
    """Return the decimal in a file, if it fits a signed 64-bit column."""
    value = (read_value(path) or b"").strip()
    return int(value) if value.isdigit() and len(value) < 19 else None


def pids() -> list[int]:
    """List the processes that our /proc shows."""
    return [int(name) for name in listing("/proc") if name.isdecimal()]


def listing(path: str) -> list[str]:
    """List a folder. One that cannot be read is empty."""
    try:
        return os.listdir(path)
    except OSError:
        return []


class Stat(NamedTuple):
    """What /proc/PID/stat says. `start_ns` is on CLOCK_BOOTTIME, to a clock tick."""

    name: str
    state: str
    parent: int
    group: int
    session: int
    threads: int
    start_ns: int
    is_kernel_thread: bool
    is_bare_fork: bool  # it has not called exec since it was forked

    @property
    def is_alive(self) -> bool:
        """Whether any thread runs. A main thread that ends first is a zombie until the rest do."""
        return self.state not in ("Z", "X") or self.threads > 1


def parse_stat(text: bytes) -> Stat | None:
    """Parse the contents of /proc/PID/stat. Return None if they are cut short or garbled."""
    # The name is not escaped, and may itself hold ") ". No later field can.
    head, _, tail = text.rpartition(b") ")
    fields = tail.split()
    try:
        return Stat(
            name=decode(head.partition(b"(")[2]),
            state=decode(fields[_STATE]),
            parent=int(fields[_PARENT]),
            group=int(fields[_GROUP]),
            session=int(fields[_SESSION]),
            threads=int(fields[_THREADS]),
            start_ns=int(fields[_START]) * _TICK_NS,
            is_kernel_thread=bool(int(fields[_FLAGS]) & _PF_KTHREAD),
            is_bare_fork=bool(int(fields[_FLAGS]) & _PF_FORKNOEXEC),
        )
    except (IndexError, ValueError):
        return None


def read_stat(pid: int) -> Stat | None:
    """Return the stat of a process or thread, or None if there is none. This never blocks.

    Other failures, such as running out of descriptors, raise OSError: they do not show an exit.
    """
    try:
        fd = os.open(f"/proc/{pid}/stat", os.O_RDONLY | os.O_CLOEXEC)
        try:
            return parse_stat(os.read(fd, PAGE))
        finally:
            os.close(fd)
    except (FileNotFoundError, ProcessLookupError):
        return None


def is_running(pid: int) -> bool:
    """Whether any thread of this process runs. Where that cannot be read, assume so."""
    try:
        stat = read_stat(pid)
    except OSError:
        return True
    return stat is not None and stat.is_alive


def sleeping_since(tid: int) -> int | None:
    """Return a number that stays the same while one of our threads stays in one sleep.

    It is None if the thread is running or ready to run. So a thread that is blocked can be told
    from one that a busy machine, or the interpreter's lock, is holding up.
    """
    status = read(f"/proc/self/task/{tid}/status") or b""
    found = re.search(rb"\nState:\t[SD].*\nvoluntary_ctxt_switches:\t(\d+)", status, re.DOTALL)
    return int(found[1]) if found else None
