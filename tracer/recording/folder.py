"""A flight recorder's folder: which files are its own, room for more, and packing the closed ones.

Every call blocks. The folder is held open and locked, and files are reached only through that
descriptor. A packed file is written under a hidden name, synced, and then renamed over the
original. So a reader has one version or the other, and `kill -9` leaves at most the hidden file,
which the next run removes.
"""

import contextlib
import fcntl
import os
import re
import stat
import time
from collections import deque
from collections.abc import Generator

from tracer import files
from tracer.errors import OutputError, from_os_error
from tracer.files import Access, Output, forks
from tracer.recording.paths import FLIGHT_SUFFIX

BLOCK_BYTES = 4096  # the least that a file is taken to cost, which bounds their number too


def host_name() -> str:
    """Return this machine's name, fit to be part of a file's."""
    return re.sub(r"^[.-]|[^A-Za-z0-9.-]", "_", os.uname().nodename)


class Folder:
    """Files are `flight.HOST.NUMBER.TIME.msgpack.zst`. Only this host's are ever touched.

    The number orders them, because the wall clock may be set back. `size_bytes` is that of the
    file being written, and `packed_files` counts those that have been packed.
    """

    def __init__(self, path: str, max_bytes: int, access: Access) -> None:
        self.path = path
        self.size_bytes = 0
        self.packed_files = 0
        self._max_bytes = max_bytes
        self._access = access
        self._prefix = f"flight.{host_name()}"
        self._own_name = re.compile(re.escape(self._prefix) + FLIGHT_SUFFIX)
        self._partial_name = f".{self._prefix}.packing"
        self._fd = -1
        self._number = 0
        self._closed_files: dict[str, int] = {}  # what each costs, oldest first
        self._closed_bytes = 0
        self._output: Output | None = None
        self._entry_is_synced = False
        self._unpacked: deque[str] = deque()  # the most urgent first
        self._packing: Generator[None, None, None] | None = None

    @property
    def is_open(self) -> bool:
        """Whether a file is being written."""
        return self._output is not None

    def was_taken_away(self) -> bool:
        """Say whether somebody has removed the file being written, or moved it to keep it."""
        return self._output is not None and not os.path.exists(self._output.path)

    def begin_file(self) -> None:
        try:
            self._claim()
        except OSError as error:
            raise self._failed(error) from error
        moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        name = f"{self._prefix}.{self._number + 1:08}.{moment}.msgpack.zst"
        try:
            self._output = self._create(name)
        except OutputError as error:
            raise self._failed(error) from error
        self._number += 1
        self.size_bytes, self._entry_is_synced = 0, False

    def _create(self, name: str) -> Output:
        uid, gid = self._access
        return Output(os.path.join(self.path, name), owner=uid, group=gid, folder=self._fd)

    def write(self, data: bytes, *, sync: bool = False) -> None:
        """Write all of it or none: after a failure the file is closed as it was before."""
        assert self._output
        try:
            self._make_room(self.size_bytes + len(data))
            self._output.write(data)
            if sync:
                self._sync(self._output)
        except (OSError, OutputError) as error:
            with contextlib.suppress(OSError):
                os.ftruncate(self._output.fileno(), self.size_bytes)
            with contextlib.suppress(OutputError):
                self.end_file()
            raise self._failed(error) from error
        self.size_bytes += len(data)

    def end_file(self) -> None:
        output, self._output = self._output, None
        if output is None:
            return
        if self.size_bytes == 0:
            self._number -= 1  # an empty file is removed, so its number is free again
        else:
            name = os.path.basename(output.path)
            self._set_cost(name, self.size_bytes)
            self._unpacked.appendleft(name)
        self.size_bytes = 0
        output.close()

    def close(self) -> None:
        try:
            self.end_file()
        finally:
            self._release()

    def _failed(self, error: OSError | OutputError) -> OutputError:
        cause = error if isinstance(error, OSError) else error.__cause__
        what = f"cannot record in {self.path}"
        if isinstance(cause, NotADirectoryError) and os.path.isfile(self.path):
            return OutputError(f"{what}: it is a file", remedy="give a folder")
        if isinstance(error, OutputError) and not isinstance(cause, OSError):
            return OutputError(error.cause, remedy=error.remedy)
        assert isinstance(cause, OSError)
        if isinstance(error, OutputError) and isinstance(cause, PermissionError):
            return from_os_error(OutputError, what, cause, remedy=error.remedy)
        return from_os_error(OutputError, what, cause)

    def _claim(self) -> None:
        """Open and lock the folder, or the new one that has taken its name."""
        fd = files.open_folder(self.path, self._access)
        if self._fd >= 0 and os.path.sameopenfile(self._fd, fd):
            os.close(fd)
            return
        self._release()
        self._fd = forks.private(fd)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._release()
            raise OutputError(
                f"another flight recorder is writing in {self.path}",
                remedy="stop it, or give each its own folder, as in --dir 'flight/%h.%r'",
            ) from None
        except OSError:  # a file system without locks
            pass
        with contextlib.suppress(OSError):
            os.unlink(self._partial_name, dir_fd=fd)
        self._list()
        self._unpacked = deque(reversed(self._closed_files))

    def _release(self) -> None:
        if self._packing:
            self._packing.close()
            self._packing = None
        fd, self._fd = self._fd, -1
        if fd >= 0:
            forks.close(fd)

    def _list(self) -> None:
        current = self._output and os.path.basename(self._output.path)
        found = []
        with os.scandir(self._fd) as entries:
            for entry in entries:
                name = self._own_name.fullmatch(entry.name)
                if name is None or entry.name == current:
                    continue
                number = int(name["number"])
                self._number = max(self._number, number)
                with contextlib.suppress(FileNotFoundError):
                    if entry.is_file(follow_symlinks=False):
                        size_bytes = entry.stat(follow_symlinks=False).st_size
                        found.append((number, entry.name, size_bytes))
        self._closed_files, self._closed_bytes = {}, 0
        for _, file_name, size_bytes in sorted(found):
            self._set_cost(file_name, size_bytes)

    def _set_cost(self, name: str, size_bytes: int) -> None:
        cost_bytes = max(size_bytes, BLOCK_BYTES)
        self._closed_bytes += cost_bytes - self._closed_files.get(name, 0)
        self._closed_files[name] = cost_bytes

    def _has_room(self, size_bytes: int) -> bool:
        return self._closed_bytes + size_bytes <= self._max_bytes

    def _make_room(self, size_bytes: int) -> None:
        if self._closed_files and not self._has_room(size_bytes):
            self._list()  # somebody may have made room already
        while self._closed_files and not self._has_room(size_bytes):
            oldest = next(iter(self._closed_files))
            with contextlib.suppress(FileNotFoundError):
                os.unlink(oldest, dir_fd=self._fd)
            self._closed_bytes -= self._closed_files.pop(oldest)

    def _sync(self, output: Output) -> None:
        output.sync()
        if not self._entry_is_synced:  # or a power cut could leave the data with no name
            with contextlib.suppress(OSError):
                os.fsync(self._fd)
            self._entry_is_synced = True

    @property
    def has_packing_to_do(self) -> bool:
        return self._fd >= 0 and bool(self._packing or self._unpacked)

    def pack_a_little(self) -> None:
        """Take one short step of packing. A file that cannot be packed stays as it is."""
        if not self.has_packing_to_do:
            return
        self._packing = self._packing or self._pack(self._unpacked.popleft())
        try:
            next(self._packing)
        except (StopIteration, OSError, OutputError):
            self._packing = None

    def _pack(self, name: str) -> Generator[None, None, None]:
        from tracer.recording import packing  # which would slow the start of every `record`

        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        fd = forks.private(os.open(name, flags, dir_fd=self._fd))
        try:
            original = os.fstat(fd)
            if not stat.S_ISREG(original.st_mode):
                return
            packed = yield from packing.pack(fd)
        finally:
            forks.close(fd)
        if packed is None:
            return
        # Both versions exist for a moment. Old files make way for that only if it saves much.
        needed_bytes = self.size_bytes + len(packed)
        if len(packed) <= original.st_size // 2:
            self._make_room(needed_bytes)
        if self._has_room(needed_bytes) and name in self._closed_files:
            self._replace(name, original, packed)

    def _replace(self, name: str, original: os.stat_result, packed: bytes) -> None:
        folder = self._fd
        try:
            with contextlib.closing(self._create(self._partial_name)) as output:
                output.write(packed)
                _copy_attributes(original, output.fileno())
                output.sync()
            now = os.stat(name, dir_fd=folder, follow_symlinks=False)
            if os.path.samestat(now, original) and now.st_size == original.st_size:
                os.replace(self._partial_name, name, src_dir_fd=folder, dst_dir_fd=folder)
                self._set_cost(name, len(packed))
                self.packed_files += 1
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._partial_name, dir_fd=folder)


def _copy_attributes(original: os.stat_result, fd: int) -> None:
    """Whoever could read the original can read its replacement, and nobody else."""
    own = os.fstat(fd)
    if (own.st_uid, own.st_gid) != (original.st_uid, original.st_gid):
        os.fchown(fd, original.st_uid, original.st_gid)
    with contextlib.suppress(PermissionError):  # a file system without modes
        os.fchmod(fd, original.st_mode & 0o666)
        os.utime(fd, ns=(original.st_atime_ns, original.st_mtime_ns))
