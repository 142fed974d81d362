"""The script that becomes a launched command. It imports nothing of ours, to start quickly.

The driver gives an unprivileged descriptor only the events of the pid that opened it, and exec
keeps the pid. So this process opens the descriptors, hands them to the tracer, and then execs.
A request is a length and a marshalled tuple. A reply is an errno and the eight bytes that the last
ioctl gave, with any descriptors.
"""

import errno
import fcntl
import marshal
import os
import struct
import sys

MAX_FDS = 64


def _read(channel: int, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := os.read(channel, size - len(data))):
            os._exit(125)  # the tracer gave up, so the command must not start
        data += more
    return data


def _exec(arguments: list[bytes], environment: dict[bytes, bytes]) -> None:
    try:
        os.execvpe(arguments[0], arguments, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script with no "#!" line, which a shell would run itself.
    os.execve("/bin/sh", [b"sh", b"-c", b'"$0" "$@"', *arguments], environment)


def main(channel: int) -> None:
    # The C modules, because `socket` and `signal` would double the time that this takes to start.
    import _signal  # type: ignore[import-not-found]
    import _socket

    # Undo what the interpreter did to its own signals.
    for number in _signal.SIGPIPE, _signal.SIGXFSZ, _signal.SIGINT:
        if number != _signal.SIGINT or _signal.getsignal(number) != _signal.SIG_IGN:
            _signal.signal(number, _signal.SIG_DFL)
    os.set_inheritable(channel, False)
    tracer = _socket.socket(fileno=channel)
    device = -1
    while True:
        verb, *details = marshal.loads(_read(channel, int.from_bytes(_read(channel, 4), "little")))
        fds: list[int] = []
        failure, answer = 0, bytes(8)
        try:
            if verb == "ioctl":
                path, request, argument, count = details
                if device < 0:
                    device = os.open(path, os.O_RDWR | os.O_CLOEXEC)
                for _ in range(count or 1):
                    answer = fcntl.ioctl(device, request, struct.pack("II", argument, 0))
                    fds += struct.unpack("II", answer)[1:] if count else ()
            elif verb == "exec":
                for number in details[2]:
                    _signal.signal(number, _signal.SIG_IGN)
                _exec(details[0], details[1])
        except OSError as error:
            failure = error.errno or errno.EIO
        rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))
        reply = failure.to_bytes(4, "little") + answer
        tracer.sendmsg([reply], [rights] if fds and not failure else [])
        for fd in fds:
            os.close(fd)


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]))
    except ConnectionError:
        os._exit(125)
