"""The script that becomes a launched command. It imports nothing of ours, to start quickly.

The driver gives an unprivileged descriptor only the events of the pid that opened it, and exec
keeps the pid. So this process opens the descriptors, hands them to the tracer, and then execs.

A request is a length and a marshalled tuple: a verb, and the arguments of its method of `Launcher`.
A reply is an errno and the eight bytes that the last ioctl gave, with any descriptors.
"""

import errno
import fcntl
import marshal
import os
import struct
import sys

MAX_FDS = 64
NUMBER_BYTES = 4  # of a length or an errno
ANSWER_BYTES = 8
_TRACER_GAVE_UP = 125


class Launcher:
    """Carries out the tracer's requests. A method leaves its reply in `answer` and `fds`."""

    def __init__(self) -> None:
        self.answer = bytes(ANSWER_BYTES)
        self.fds: list[int] = []
        self._device = -1

    def ping(self) -> None:
        """Show that we are still here."""

    def ioctl(self, path: str, request: int, argument: int, fd_count: int) -> None:
        """Make an ioctl once or, with an `fd_count`, until it has given so many descriptors."""
        if self._device < 0:
            self._device = os.open(path, os.O_RDWR | os.O_CLOEXEC)
        for _ in range(fd_count or 1):
            self.answer = fcntl.ioctl(self._device, request, struct.pack("II", argument, 0))
            if fd_count:
                self.fds.append(struct.unpack("II", self.answer)[1])

    def become(self, uid: int, gid: int, groups: list[int]) -> None:
        """Give up root for another user's ids, for good."""
        # The exec needs a module that this imports, and that user may be unable to read it.
        os.get_exec_path({})
        os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)

    def exec(
        self, arguments: list[bytes], environment: dict[bytes, bytes], ignored_signals: list[int]
    ) -> None:
        """Become the command. This returns only by raising OSError."""
        import _signal  # type: ignore[import-not-found]

        for number in ignored_signals:
            _signal.signal(number, _signal.SIG_IGN)
        try:
            os.execvpe(arguments[0], arguments, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        # A script with no "#!" line, which a shell would run itself.
        os.execve("/bin/sh", [b"sh", b"-c", b'"$0" "$@"', *arguments], environment)


def _read(channel: int, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = os.read(channel, size - len(data))
        if not more:
            os._exit(_TRACER_GAVE_UP)  # so the command must not start
        data += more
    return data


def main(channel: int) -> None:
    # The C modules, because `socket` and `signal` would double the time that this takes to start.
    import _signal
    import _socket

    # Undo what the interpreter did to its own signals. It leaves an ignored SIGINT alone.
    _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
    _signal.signal(_signal.SIGXFSZ, _signal.SIG_DFL)
    if _signal.getsignal(_signal.SIGINT) != _signal.SIG_IGN:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    os.set_inheritable(channel, False)
    tracer = _socket.socket(fileno=channel)
    launcher = Launcher()
    while True:
        size = int.from_bytes(_read(channel, NUMBER_BYTES), "little")
        verb, *arguments = marshal.loads(_read(channel, size))
        failure = 0
        try:
            getattr(launcher, verb)(*arguments)
        except OSError as error:
            failure = error.errno or errno.EIO
        rights = []
        if launcher.fds and not failure:
            numbers = struct.pack(f"{len(launcher.fds)}i", *launcher.fds)
            rights.append((_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers))
        tracer.sendmsg([failure.to_bytes(NUMBER_BYTES, "little") + launcher.answer], rights)
        while launcher.fds:
            os.close(launcher.fds.pop())


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]))
    except ConnectionError:
        os._exit(_TRACER_GAVE_UP)
