"""How a job's processes find the tracer, and what they hand over. shim/link.c is the other end.

The socket's name is public. To be heard, a process must also belong to the job and know the secret
that is only in the job's environment. Nothing here blocks, and nothing is ever sent back.
"""

import errno
import hmac
import os
import socket
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tracer.host.lineage import is_descendant
from tracer.runtime.buffer import SHIM

PREFIX = "KFD_TRACER_SHIM_"
BUFFER, EVENTS, NO_MORE = 1, 2, 3
_PARCEL = struct.Struct("=32sIII")
_MAX_FDS = 16


class Parcel(NamedTuple):
    """Whoever receives one closes its `fds`. `error` is the errno of making or passing them."""

    kind: int
    gpu_id: int
    error: int
    fds: list[int]


class Link:
    """One process's connection. It stays open to show the process that we are alive."""

    def __init__(self, connection: socket.socket, secret: bytes) -> None:
        self._connection, self._secret = connection, secret
        connection.setblocking(False)
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid: int = struct.unpack("iII", credentials)[0]

    def receive(self) -> Parcel | None:
        """The next parcel, if one waits. Raises EOFError at the end, ValueError for a stranger."""
        try:
            body, extras, flags, _ = self._connection.recvmsg(
                _PARCEL.size + 1, socket.CMSG_SPACE(4 * _MAX_FDS), socket.MSG_CMSG_CLOEXEC
            )
        except BlockingIOError:
            return None
        except OSError:
            raise EOFError from None
        rights = [data for _, kind, data in extras if kind == socket.SCM_RIGHTS]
        fds = [fd for data in rights for fd in memoryview(data).cast("i")]
        if len(body) == _PARCEL.size and hmac.compare_digest(body[:32], self._secret):
            _, kind, gpu_id, error = _PARCEL.unpack(body)
            return Parcel(kind, gpu_id, errno.EMFILE if flags & socket.MSG_CTRUNC else error, fds)
        for fd in fds:
            os.close(fd)
        raise ValueError("it does not know the secret") if body else EOFError

    def close(self) -> None:
        self._connection.close()


class Door:
    """The listening socket."""

    def __init__(self) -> None:
        self._name, self._secret = f"kfd-tracer-{os.urandom(8).hex()}", os.urandom(16).hex()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        try:
            self._socket.bind(f"\0{self._name}")
            self._socket.listen(4096)
        except OSError:
            self._socket.close()
            raise

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def accept(self) -> Link | None:
        try:
            return Link(self._socket.accept()[0], self._secret.encode())
        except (BlockingIOError, ConnectionAbortedError):
            return None

    def changes_to(
        self, environment: Mapping[str, str], settings: Mapping[str, str]
    ) -> dict[str, str | None]:
        """What makes the runtime load the shim with these settings. None means "unset"."""
        changes: dict[str, str | None] = {k: None for k in environment if k.startswith(PREFIX)}
        settings = {"SOCKET": self._name, "SECRET": self._secret, **settings}
        changes |= {PREFIX + name: value for name, value in settings.items()}
        shim = "".join(f"\\{c}" if c in ' "\\' else c for c in os.fspath(SHIM))
        tools = environment.get("HSA_TOOLS_LIB", "").strip()
        # First, so that the other tools' hooks wrap ours and see the job as they would without us.
        changes["HSA_TOOLS_LIB"] = tools if shim in tools else f"{shim} {tools}".strip()
        # Otherwise the runtime skips HSA_TOOLS_LIB whenever a rocprofiler-sdk tool is present.
        changes["HSA_TOOLS_ROCPROFILER_V1_TOOLS"] = "1"
        return changes


def _facts(pid: int) -> tuple[bytes, int, int]:
    """A process's name, parent and start."""
    name, _, rest = Path(f"/proc/{pid}/stat").read_bytes().partition(b"(")[2].rpartition(b") ")
    return name, int(rest.split()[1]), int(rest.split()[19])


class Job:
    """Which processes may be the job's."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        try:
            self._start = _facts(pid)[2]
        except (OSError, IndexError, ValueError):
            self._start = 0

    def may_include(self, pid: int) -> bool:
        """Its descendants do, and so may a younger process whose ancestry was cut by an exit."""
        if pid <= 0:  # in a pid namespace that is not below ours
            return False
        if is_descendant(pid, self._pid) is not False:
            return True
        try:
            name, parent, start = _facts(pid)
            if start < self._start:
                return False
            while start >= self._start and parent > 1:
                name, parent, start = _facts(parent)
        except (OSError, IndexError, ValueError):
            return True
        # An orphan goes to init, or to the systemd of its user's session.
        return start >= self._start or name == b"systemd"
