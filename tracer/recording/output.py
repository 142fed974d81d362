"""The file that a recording goes to. Every call blocks."""

import contextlib
import os
import select
import stat
import sys

from tracer.errors import OutputError, remedy


def write_all(fd: int, data: bytes) -> None:
    with memoryview(data) as view:
        done = 0
        while done < len(view):
            try:
                done += os.write(fd, view[done:])
            except BlockingIOError:  # whoever shares the descriptor made it nonblocking
                waiting = select.poll()
                waiting.register(fd, select.POLLOUT)
                waiting.poll()


class Output:
    """Created with mode 0600; "-" is standard output.

    Nothing is lost to a run that records nothing: with `force`, an old file is emptied only at
    the first write, and a new file that was never written to is removed.
    """

    def __init__(self, path: str | os.PathLike[str], force: bool = False) -> None:
        self.path = os.fspath(path)
        self._created = self._written = False
        try:
            self._fd = self._open(force)
        except OSError as error:
            raise self._failed(error) from error

    def _open(self, force: bool) -> int:
        if self.path == "-":
            if sys.__stdout__ is None:  # by now its number may be another file's
                raise OutputError("stdout is closed: name a file instead of -")
            return os.dup(1)
        flags = os.O_WRONLY | os.O_CLOEXEC | os.O_NOCTTY
        try:
            fd = os.open(self.path, flags | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            is_file = os.path.isfile(self.path) or not os.path.exists(self.path)
            if is_file and not force:  # a pipe or /dev/null has nothing to lose
                raise OutputError(
                    f"{self.path} exists: choose another name, or overwrite it with --force"
                ) from None
            return os.open(self.path, flags | os.O_CREAT, 0o600)
        self._created = True
        return fd

    def _failed(self, error: OSError) -> OutputError:
        kept = " (what was written is kept)" if self._written else ""
        return OutputError(f"cannot write {self.path}: {remedy(error)}{kept}")

    def write(self, data: bytes) -> None:
        try:
            is_old = not (self._written or self._created or self.path == "-")
            if is_old and stat.S_ISREG(os.fstat(self._fd).st_mode):
                with contextlib.suppress(PermissionError):  # someone else's file
                    os.fchmod(self._fd, 0o600)
                os.ftruncate(self._fd, 0)
            write_all(self._fd, data)
            self._written = True
        except OSError as error:
            raise self._failed(error) from error

    def sync(self) -> None:
        try:
            os.fdatasync(self._fd)
        except OSError as error:
            raise self._failed(error) from error

    def close(self) -> None:
        if self._fd < 0:
            return
        fd, self._fd = self._fd, -1
        with contextlib.suppress(OSError):
            if self._created and not os.fstat(fd).st_size:
                os.unlink(self.path)
        try:
            os.close(fd)  # where a network file system reports a full disk
        except OSError as error:
            raise self._failed(error) from error
