"""The names of the abstract Unix sockets on which tracers wait for marks.

A tracer listens under the name of the process that it traces, and a process looks for tracers
under its own name and those of its ancestors. So nothing is added to the job's environment, and a
tracer that attaches later is found too. An orphan has lost its ancestors, so the tracer of a
launched command also listens under the name of the process group.
"""

import socket
import struct
from typing import NamedTuple

# So many tracers can watch one process at once.
_SLOTS = 4
_CREDENTIALS = struct.Struct("iII")


class Peer(NamedTuple):
    """The process at the other end of a connection, as the kernel vouches for it."""

    pid: int
    uid: int
    gid: int


def of_process(pid: int) -> list[str]:
    """Return the names that the tracers of this process and its descendants may have."""
    return [f"\0kfd-tracer-marks/process/{pid}/{slot}" for slot in range(_SLOTS)]


def of_group(group: int) -> list[str]:
    """Return the names that the tracers of commands launched in this process group may have."""
    return [f"\0kfd-tracer-marks/group/{group}/{slot}" for slot in range(_SLOTS)]


def new_socket() -> socket.socket:
    """Return an unconnected socket that never blocks."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def peer_of(connection: socket.socket) -> Peer:
    """Ask the kernel who is at the other end."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return Peer(*_CREDENTIALS.unpack(raw))
