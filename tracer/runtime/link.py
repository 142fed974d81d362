"""How a job's processes find the tracer, and what they hand over. shim/link.c is the other end.

The socket's name is public. To be heard, a process must also belong to the job and know the secret
that is only in the job's environment. Nothing here blocks, and nothing is ever sent back.
"""

import errno
import hmac
import os
import re
import socket
import struct
from collections.abc import Mapping
from typing import NamedTuple

from tracer.files import forks
from tracer.host import procfs
from tracer.host.lineage import is_descendant
from tracer.runtime.buffer import SHIM
from tracer.text import decode

PREFIX = "KFD_TRACER_SHIM_"
BUFFER, EVENTS, NO_MORE, DESCRIPTION = 1, 2, 3, 4  # the kinds of parcel
_PARCEL = struct.Struct("=32sIII")  # the secret, the kind, a GPU and an errno
_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid
_MAX_FDS = 16
_MAX_TEXT = 4096
_LIBRARY_VERSION = re.compile(r"\.so\.(\d{1,3}\.\d{1,3}(?:\.\d{1,6})?)")


class Parcel(NamedTuple):
    """One message from a process. Whoever receives it closes its `fds`."""

    kind: int
    gpu_id: int
    error: int  # the errno of making or passing the descriptors, or 0
    fds: list[int]
    text: bytes = b""


class Description(NamedTuple):
    """What a process said about itself as it started the ROCm runtime."""

    name: str | None
    variables: dict[str, str]  # those that were asked for, with the values that it had then
    runtime_version: str | None  # such as "HIP 7.2.53211, HSA 1.18.0"

    @classmethod
    def parse(cls, text: bytes) -> "Description":
        """Read a parcel's NAME=value items. Those that are not variables begin with a dot."""
        pairs = [decode(item).partition("=") for item in text.split(b"\0") if item]
        items = {name: value for name, _, value in pairs}
        versions = []
        for label, key in ("HIP", ".hip"), ("HSA", ".hsa"):
            found = _LIBRARY_VERSION.search(items.get(key, ""))
            if found:
                versions.append(f"{label} {found[1]}")
        return cls(
            name=items.get(".name") or None,
            variables={name: value for name, value in items.items() if not name.startswith(".")},
            runtime_version=", ".join(versions) or None,
        )


class Link:
    """One process's connection. It stays open to show the process that we are alive."""

    def __init__(self, connection: socket.socket, secret: bytes) -> None:
        self._connection, self._secret = forks.private(connection), secret
        connection.setblocking(False)
        credentials = connection.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        self.pid: int = _CREDENTIALS.unpack(credentials)[0]

    def receive(self) -> Parcel | None:
        """Return the next parcel, if one waits.

        Raise EOFError at the end, and ValueError if the sender does not know the secret.
        """
        try:
            body, extras, flags, _ = self._connection.recvmsg(
                _PARCEL.size + _MAX_TEXT, socket.CMSG_SPACE(4 * _MAX_FDS), socket.MSG_CMSG_CLOEXEC
            )
        except BlockingIOError:
            return None
        except OSError:
            raise EOFError from None
        rights = [data for _, kind, data in extras if kind == socket.SCM_RIGHTS]
        fds = [fd for data in rights for fd in memoryview(data).cast("i")]
        if len(body) >= _PARCEL.size:
            secret, kind, gpu_id, error = _PARCEL.unpack_from(body)
            if flags & socket.MSG_CTRUNC:  # the kernel could not give us all the descriptors
                error = errno.EMFILE
            if hmac.compare_digest(secret, self._secret):
                return Parcel(kind, gpu_id, error, fds, body[_PARCEL.size :])
        for fd in fds:
            os.close(fd)
        if not body:
            raise EOFError
        raise ValueError("it does not know the secret")

    def close(self) -> None:
        self._connection.close()


class Door:
    """The socket on which the tracer listens for the job's processes."""

    def __init__(self) -> None:
        self._name, self._secret = f"kfd-tracer-{os.urandom(8).hex()}", os.urandom(16).hex()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        forks.private(self._socket)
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
        """Return the variables that load the shim with these settings. None means "unset"."""
        changes: dict[str, str | None] = {k: None for k in environment if k.startswith(PREFIX)}
        settings = {"SOCKET": self._name, "SECRET": self._secret, **settings}
        changes |= {PREFIX + name: value for name, value in settings.items()}
        shim = "".join(f"\\{c}" if c in ' "\\' else c for c in os.fspath(SHIM))
        tools = environment.get("HSA_TOOLS_LIB", "").strip()
        # First, so that the other tools' hooks wrap ours and see the job as they would without us.
        changes["HSA_TOOLS_LIB"] = tools if shim in tools else f"{shim} {tools}".strip()
        # Otherwise the runtime skips HSA_TOOLS_LIB whenever a rocprofiler-sdk tool is present.
        changes["HSA_TOOLS_ROCPROFILER_V1_TOOLS"] = "1"
        # rocprofiler-sdk, which PyTorch starts, otherwise makes queues that we cannot join.
        if "ENTRIES" in settings and "ROCPROFILER_QUEUE_INTERPOSITION" not in environment:
            changes["ROCPROFILER_QUEUE_INTERPOSITION"] = "0"
        return changes


def _stat(pid: int) -> procfs.Stat | None:
    try:
        return procfs.read_stat(pid)
    except OSError:
        return None


class Job:
    """Tells which processes may belong to the job whose first process is `pid`."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        stat = _stat(pid)
        self._start_ns = stat.start_ns if stat else 0

    def may_include(self, pid: int) -> bool:
        """Accept a descendant, and a younger process whose parent may have been one and exited."""
        if pid <= 0:  # in a pid namespace that is not below ours
            return False
        if is_descendant(pid, self._pid) is not False:
            return True
        stat = _stat(pid)
        if stat and stat.start_ns < self._start_ns:
            return False
        while stat and stat.start_ns >= self._start_ns and stat.parent > 1:
            stat = _stat(stat.parent)
        # An orphan goes to init, or to the systemd of its user's session.
        return stat is None or stat.start_ns >= self._start_ns or stat.name == "systemd"
