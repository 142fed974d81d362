"""The name of a culprit, which may have exited before we could look.

The kernel writes every fork and change of name to a small ring for each CPU, over the oldest.
Nobody reads those rings until a name is missing from /proc, so they cost us nothing.
"""

import struct
from collections.abc import Iterator, Sequence

from tracer.host import procfs
from tracer.perf import decoder
from tracer.perf.ring import Ring
from tracer.text import decode

_HEADER = struct.Struct("=IHH")
_IDS = struct.Struct("=ii")
_FORK = struct.Struct("=iiii")  # pid, parent's pid, tid, parent's tid
_TIME = struct.Struct("=Q")  # each record ends with it
_MAX_ANCESTORS = 4


class TaskNames:
    """Names processes, from /proc or else from rings of COMM and FORK records."""

    def __init__(self, rings: Sequence[Ring]) -> None:
        self._rings = rings

    def name(self, pid: int) -> str | None:
        """Return the name of a process that is running or has lately exited."""
        name = _current_name(pid, pid)
        if name is None and self._rings:
            return last_name([ring.snapshot() for ring in self._rings], pid)
        return name


def last_name(histories: Sequence[bytes], pid: int) -> str | None:
    """Return the last name that the rings' contents give a process, or that it inherited."""
    tid, until_ns = pid, 1 << 64
    for _ in range(_MAX_ANCESTORS):
        changes = [change for history in histories for change in _changes(history, pid, tid)]
        earlier = [change for change in changes if change[0] < until_ns]
        if not earlier:
            # An ancestor's present name is the one that it had, unless it has changed since.
            return None if changes else _current_name(pid, tid)
        until_ns, kind, body = max(earlier)
        if kind == decoder.COMM:
            return decode(body[_IDS.size :].partition(b"\0")[0])
        _, pid, _, tid = _FORK.unpack_from(body)
    return None


def _current_name(pid: int, tid: int) -> str | None:
    raw = procfs.read_value(f"/proc/{pid}/task/{tid}/comm")
    return None if raw is None else decode(raw.removesuffix(b"\n"))


def _changes(history: bytes, pid: int, tid: int) -> Iterator[tuple[int, int, bytes]]:
    """Yield the time, kind and body of each record that names a thread or tells of its start.

    The history begins in mid-record, so it is searched for the pid, with which both kinds begin.
    A name cannot pass for a record, because a header holds zero bytes.
    """
    needle = struct.pack("=i", pid)
    at = history.find(needle, _HEADER.size)
    while at >= 0:
        start = at - _HEADER.size
        kind, _, size = _HEADER.unpack_from(history, start)
        body = history[at : start + size]
        if at % 8 == 0 and len(body) == size - _HEADER.size and len(body) >= _FORK.size + 8:
            is_rename = kind == decoder.COMM and _IDS.unpack_from(body)[1] == tid
            is_start = kind == decoder.FORK and _FORK.unpack_from(body)[2] == tid
            if is_rename or is_start:
                yield _TIME.unpack(body[-_TIME.size :])[0], kind, body
        at = history.find(needle, at + 1)
