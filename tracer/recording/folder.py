"""A flight recorder's folder: which files are its own, and room for more. Every call blocks."""

import contextlib
import fcntl
import os
import re
import time
from collections import deque
from typing import NamedTuple

from tracer.errors import OutputError, remedy
from tracer.recording.output import Output

BLOCK_BYTES = 4096  # the least that a file is taken to cost, which bounds their number too


class _Old(NamedTuple):
    number: int
    path: str
    size_bytes: int


def host_name() -> str:
    """This machine's name, fit to be part of a file's."""
    return re.sub(r"^[.-]|[^A-Za-z0-9.-]", "_", os.uname().nodename)


class Folder:
    """Files are `flight.HOST.NUMBER.TIME.msgpack.zst`. Only this host's are ever removed.

    The number orders them, because the wall clock may be set back. `size_bytes` is that of the
    file being written.
    """

    def __init__(self, path: str, max_bytes: int) -> None:
        self.path, self.size_bytes = path, 0
        self._max_bytes = max_bytes
        self._prefix = f"flight.{host_name()}."
        self._ours = re.compile(
            re.escape(self._prefix) + r"([0-9]{8,18})\.[0-9]{8}T[0-9]{6}Z\.msgpack\.zst"
        )
        self._old: deque[_Old] = deque()
        self._old_bytes = self._number = 0
        self._output: Output | None = None
        self._lock = -1
        self._entry_is_synced = False

    @property
    def is_open(self) -> bool:
        return self._output is not None

    def was_taken_away(self) -> bool:
        """Whether somebody has removed the file being written, or moved it to keep it."""
        return self._output is not None and not os.path.exists(self._output.path)

    def begin_file(self) -> None:
        try:
            self._claim()
            self._list()
        except OSError as error:
            raise self._failed(error) from error
        self._number += 1
        moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        name = f"{self._prefix}{self._number:08}.{moment}.msgpack.zst"
        try:
            self._output = Output(os.path.join(self.path, name))
        except OutputError as error:
            self._number -= 1
            raise self._failed(error.__cause__ or error) from error
        self.size_bytes, self._entry_is_synced = 0, False

    def write(self, data: bytes, *, sync: bool = False) -> None:
        """All of it or none: after a failure the file is closed as it was before."""
        assert self._output
        try:
            self._make_room(self.size_bytes + len(data))
            self._output.write(data)
            if sync:
                self._sync(self._output)
        except (OSError, OutputError) as error:
            with contextlib.suppress(OSError):
                os.truncate(self._output.path, self.size_bytes)
            with contextlib.suppress(OutputError):
                self.end_file()
            raise self._failed(error.__cause__ or error) from error
        self.size_bytes += len(data)

    def end_file(self) -> None:
        output, self._output = self._output, None
        if output:
            self._number -= not self.size_bytes  # an empty one is removed
            output.close()

    def close(self) -> None:
        try:
            self.end_file()
        finally:
            self._unlock()

    def _failed(self, error: BaseException) -> OutputError:
        if isinstance(error, FileExistsError):
            return OutputError(f"cannot record in {self.path}: it is a file; give a folder")
        if isinstance(error, OSError):
            return OutputError(f"cannot record in {self.path}: {remedy(error)}")
        return OutputError(str(error))

    def _claim(self) -> None:
        os.makedirs(self.path, 0o700, exist_ok=True)
        if self._lock >= 0 and os.path.samestat(os.fstat(self._lock), os.stat(self.path)):
            return
        self._unlock()
        self._lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._unlock()
            raise OutputError(
                f"another flight recorder is writing in {self.path}: stop it, or give each its "
                "own folder, as in --dir 'flight/%h.%r'"
            ) from None
        except OSError:  # a file system without locks
            pass

    def _unlock(self) -> None:
        lock, self._lock = self._lock, -1
        if lock >= 0:
            os.close(lock)

    def _list(self) -> None:
        found = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                if self._output and entry.path == self._output.path:
                    continue
                if name := self._ours.fullmatch(entry.name):
                    self._number = max(self._number, int(name[1]))
                    with contextlib.suppress(FileNotFoundError):
                        if entry.is_file(follow_symlinks=False):
                            size = max(entry.stat(follow_symlinks=False).st_size, BLOCK_BYTES)
                            found.append(_Old(int(name[1]), entry.path, size))
        self._old = deque(sorted(found))
        self._old_bytes = sum(old.size_bytes for old in found)

    def _make_room(self, size_bytes: int) -> None:
        if self._old and self._old_bytes + size_bytes > self._max_bytes:
            self._list()  # somebody may have made room already
        while self._old and self._old_bytes + size_bytes > self._max_bytes:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._old[0].path)
            self._old_bytes -= self._old.popleft().size_bytes

    def _sync(self, output: Output) -> None:
        output.sync()
        if not self._entry_is_synced:  # or a power cut could leave the data with no name
            with contextlib.suppress(OSError):
                os.fsync(self._lock)
            self._entry_is_synced = True
