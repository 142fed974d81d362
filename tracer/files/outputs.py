"""The ways to open an output: written in turn, appended to, replaced whole, or a folder."""

import contextlib
import errno
import fcntl
import glob
import os
import shutil
import stat
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from tracer.errors import OutputError, from_os_error, next_step
from tracer.files import forks
from tracer.files.descriptors import WRITER_LOCK, standard_stream, write_all
from tracer.files.places import FOLDER, Access, Place, os_error

StrPath = str | os.PathLike[str]

PARTIAL_PREFIX = ".kfd-tracer-partial-"
_WRITE = os.O_WRONLY | os.O_NOCTTY
_CREATE = _WRITE | os.O_CREAT | os.O_EXCL


def cannot_write(path: str, error: OSError) -> OutputError:
    """Build the error for a failed system call on an output."""
    return from_os_error(OutputError, f"cannot write {path}", error)


def already_exists(path: str) -> OutputError:
    """Build the error for an output that would replace something."""
    return OutputError(f"{path} exists", remedy="choose another name, or overwrite it with --force")


class Output:
    """A file that is written from start to end, such as a recording. "-" is standard output.

    A file that exists is an OutputError without `force`. `owner` then owns it, and `group` may
    read it. A relative `path` starts from `folder`, which is a descriptor, if that is given.

    Nothing is lost to a run that writes nothing: an old file is emptied only at the first write,
    and a new file that was never written to is removed.
    """

    def __init__(
        self,
        path: StrPath,
        force: bool = False,
        *,
        owner: str | int | None = None,
        group: str | int | None = None,
        folder: int | None = None,
    ) -> None:
        self.path = os.fspath(path)
        self._access = Access.of(owner, group)
        self._created: Place | None = None
        self._is_written = False
        self._fd = -1
        try:
            self._open(force, folder)
        except OSError as error:
            self.close()
            raise self._failed(error) from error
        except OutputError:
            self.close()
            raise

    def _open(self, force: bool, folder: int | None) -> None:
        if self.path == "-":
            standard_stream("stdout")
            self._fd = forks.private(os.dup(1))
            return
        if folder is None:
            place = _place_of_file(self.path, force=force)
        else:
            place = Place(os.dup(folder), os.path.basename(self.path), follow=False)
        try:
            self._fd = forks.private(place.open(_CREATE))
        except FileExistsError:
            with place:
                if _holds_data(place.mode()) and not force:
                    raise already_exists(self.path) from None
                self._fd = forks.private(place.open(_WRITE))
        except OSError:
            place.close()
            raise
        else:
            self._created = place
            forks.private(place.folder)
            self._access.apply(self._fd, self.path)
        with contextlib.suppress(OSError):  # without the lock, a reader takes it for cut short
            fcntl.fcntl(self._fd, fcntl.F_OFD_SETLK, WRITER_LOCK)

    def _failed(self, error: OSError) -> OutputError:
        remedy = next_step(error)
        if self._is_written:
            remedy += " (what was written is kept)"
        return from_os_error(OutputError, f"cannot write {self.path}", error, remedy=remedy)

    def fileno(self) -> int:
        return self._fd

    def write(self, data: bytes) -> None:
        try:
            is_old = not (self._is_written or self._created or self.path == "-")
            if is_old and stat.S_ISREG(os.fstat(self._fd).st_mode):
                self._access.apply(self._fd, self.path)
                os.ftruncate(self._fd, 0)
            write_all(self._fd, data)
            self._is_written = True
        except OSError as error:
            raise self._failed(error) from error

    def sync(self) -> None:
        """Wait until what was written is on the disk."""
        try:
            os.fdatasync(self._fd)
        except OSError as error:
            raise self._failed(error) from error

    def close(self) -> None:
        if self._fd < 0:
            return
        fd, self._fd = self._fd, -1
        if self._created:
            with contextlib.suppress(OSError):
                if not os.fstat(fd).st_size:
                    os.unlink(self._created.name, dir_fd=self._created.folder)
            forks.close(self._created.folder)
        try:
            forks.close(fd)  # where a network file system reports a full disk
        except OSError as error:
            raise self._failed(error) from error


def _holds_data(mode: int | None) -> bool:
    """Say whether writing here would destroy something. A pipe or /dev/null has nothing to lose."""
    return mode is not None and (stat.S_ISREG(mode) or stat.S_ISBLK(mode))


def _place_of_file(path: str, *, force: bool) -> Place:
    if path.endswith("/"):
        raise os_error(errno.EISDIR)
    place = Place.find(path)
    # A link that leads nowhere is in the way too: following it could put our file anywhere.
    if not force and os.path.islink(path) and not os.path.exists(path):
        place.close()
        raise already_exists(path)
    return place


def open_appending(path: str) -> TextIO:
    """Open a text file to add lines to, so that a wrong name loses nothing."""
    try:
        with _place_of_file(path, force=True) as place:
            fd = place.open(_WRITE | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        raise cannot_write(path, error) from error
    return open(fd, "a", encoding="utf-8")


def partial_name() -> str:
    """Make up a hidden name for something that is not whole yet."""
    return PARTIAL_PREFIX + os.urandom(6).hex()


@contextlib.contextmanager
def _reported(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_write(path, error) from error


@contextlib.contextmanager
def replacing(
    path: str, *, force: bool, mode: int = 0o600, regular_only: bool = False
) -> Iterator[BinaryIO]:
    """Give a file to write, which takes its name only if the block ends without an error.

    So nobody ever sees half of it. A pipe or a device is written as it is or, with
    `regular_only`, refused. An OSError from the caller's own writes passes through unchanged.
    """
    with _reported(path):
        place = _place_of_file(path, force=force)
    with place:
        with _reported(path):
            found = place.mode()
        if _holds_data(found) and not force:
            raise already_exists(path)
        if found is None or stat.S_ISREG(found):
            with _under_hidden_name(place, path, force=force, mode=mode) as file:
                yield file
            return
        if regular_only:
            raise OutputError(f"{path} is not a regular file", remedy="give a file's name")
        with _reported(path):
            fd = place.open(_WRITE)
        with open(fd, "wb") as file:
            yield file


@contextlib.contextmanager
def _under_hidden_name(place: Place, path: str, *, force: bool, mode: int) -> Iterator[BinaryIO]:
    partial = Place(place.folder, partial_name(), follow=False)
    try:
        with _reported(path):
            fd = partial.open(_CREATE)
        with open(fd, "wb") as file:
            with contextlib.suppress(PermissionError):  # a file system without modes
                os.fchmod(fd, mode)
            yield file
        with _reported(path):
            if not force:
                try:
                    os.close(place.open(_CREATE))
                except FileExistsError:  # it appeared while we worked
                    raise already_exists(path) from None
            os.replace(partial.name, place.name, src_dir_fd=place.folder, dst_dir_fd=place.folder)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial.name, dir_fd=place.folder)


def open_folder(path: str, access: Access) -> int:
    """Open a folder to write files in, making it if need be. Raises OSError.

    Only a folder that we make gets `access`: one that exists is as its owner wants it.
    """
    with Place.find(path, make_folders=True) as place:
        is_new = place.mode() is None
        if is_new:
            os.mkdir(place.name, 0o700, dir_fd=place.folder)
        fd = place.open(os.O_RDONLY | os.O_DIRECTORY)
    try:
        if is_new:
            access.apply(fd, path)
    except BaseException:
        os.close(fd)
        raise
    return fd


def files_in(folder: str, pattern: str) -> list[str]:
    """List the paths in a folder that match a glob pattern."""
    return [os.path.join(folder, name) for name in glob.glob(pattern, root_dir=folder)]


@contextlib.contextmanager
def filling_folder(path: str, pattern: str, *, force: bool) -> Iterator[str]:
    """Give an empty folder to fill with files that match `pattern`, which then move to `path`.

    With `force`, the matching files that were there are removed, and nothing else is. An OSError
    from the caller's own writes passes through unchanged.
    """
    with contextlib.ExitStack() as stack:
        with _reported(path):
            place = stack.enter_context(Place.find(path))
            found = place.mode()
            if found is None:
                os.mkdir(place.name, 0o700, dir_fd=place.folder)
                stack.callback(_remove_if_empty, place)
            elif not stat.S_ISDIR(found):
                raise OutputError(
                    f"{path} is not a folder, and this format needs one",
                    remedy="choose another name",
                )
            folder = place.open(os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, folder)
            if os.listdir(folder) and not force:
                raise OutputError(
                    f"{path} is not empty", remedy="choose another folder, or add --force"
                )
            partial = Place(folder, partial_name(), follow=False)
            os.mkdir(partial.name, 0o700, dir_fd=folder)
            stack.callback(shutil.rmtree, partial.name, ignore_errors=True, dir_fd=folder)
            scratch = partial.open(FOLDER)
            stack.callback(os.close, scratch)
        scratch_path = _path_of(scratch, os.path.join(path, partial.name))
        yield scratch_path
        with _reported(path):
            _move_files(scratch_path, path, pattern, force=force)


def _path_of(folder: int, fallback: str) -> str:
    """Name an open folder in a way that nobody else can redirect, where /proc allows."""
    through_proc = f"/proc/self/fd/{folder}"
    return through_proc if os.geteuid() == 0 and os.path.isdir(through_proc) else fallback


def _remove_if_empty(place: Place) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(place.name, dir_fd=place.folder)


def _move_files(scratch: str, path: str, pattern: str, *, force: bool) -> None:
    earlier = files_in(path, pattern)
    if earlier and not force:  # another export, at the same time
        raise already_exists(earlier[0])
    for old in earlier:
        with _inside(os.path.dirname(old)) as folder:
            os.unlink(os.path.basename(old), dir_fd=folder)
        parent = os.path.dirname(os.path.relpath(old, path))
        while parent:
            with Place.find(os.path.join(path, parent)) as place:
                _remove_if_empty(place)
            parent = os.path.dirname(parent)
    for new in files_in(scratch, pattern):
        target = os.path.join(path, os.path.relpath(new, scratch))
        with _inside(os.path.dirname(target)) as folder:
            os.replace(new, os.path.basename(target), dst_dir_fd=folder)


@contextlib.contextmanager
def _inside(path: str) -> Iterator[int]:
    with Place.find(path, make_folders=True) as place:
        if place.mode() is None:
            os.mkdir(place.name, dir_fd=place.folder)
        folder = place.open(FOLDER)
    try:
        yield folder
    finally:
        os.close(folder)
