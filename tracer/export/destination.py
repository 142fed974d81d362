"""Where an export goes. It is written under a hidden name and takes its own only when whole.

Like a recording, whose command lines and addresses it repeats, only its owner can read it.
"""

import contextlib
import errno
import glob
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from typing import BinaryIO

from tracer.errors import OutputError

_PREFIX = ".kfd-tracer-partial-"


def _taken(path: str) -> OutputError:
    return OutputError(f"{path} exists: choose another name, or add --force")


def _mode(path: str) -> int | None:
    try:
        return os.stat(path).st_mode
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def open_file(path: str, *, force: bool) -> Iterator[BinaryIO]:
    """A file to write. A pipe or a device is used as it is."""
    mode = _mode(path)
    if path.endswith("/"):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if mode is not None and not force and (stat.S_ISREG(mode) or stat.S_ISBLK(mode)):
        raise _taken(path)
    if mode is not None and not stat.S_ISREG(mode):
        with open(path, "wb") as file:
            yield file
        return
    # A link that leads nowhere is in the way too: following it could put our file anywhere.
    if not force and os.path.islink(path):
        raise _taken(path)
    target = os.path.realpath(path)
    fd, partial = tempfile.mkstemp(prefix=_PREFIX, dir=os.path.dirname(target))
    try:
        with open(fd, "wb") as file:
            yield file
        if not force:
            try:
                os.close(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            except FileExistsError:  # it appeared while we worked
                raise _taken(path) from None
        os.replace(partial, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def files_in(folder: str, pattern: str) -> list[str]:
    return [os.path.join(folder, name) for name in glob.glob(pattern, root_dir=folder)]


@contextlib.contextmanager
def open_folder(path: str, pattern: str, *, force: bool) -> Iterator[str]:
    """An empty folder to fill with files that match `pattern`, which then move to `path`.

    With `force`, the files of an earlier export there are removed, and nothing else is.
    """
    mode = _mode(path)
    if mode is not None and not stat.S_ISDIR(mode):
        raise OutputError(f"{path} is not a folder, and Parquet needs one: choose another name")
    if mode is None:
        os.mkdir(path, 0o700)
    elif not force and os.listdir(path):
        raise OutputError(f"{path} is not empty: choose another folder, or add --force")
    partial = None
    try:
        partial = tempfile.mkdtemp(prefix=_PREFIX, dir=path)
        yield partial
        earlier = files_in(path, pattern)
        if earlier and not force:  # another export, at the same time
            raise _taken(earlier[0])
        for old in earlier:
            os.unlink(old)
            with contextlib.suppress(OSError):  # stops at the first folder that is in use
                os.rmdir(parent := os.path.dirname(old))
                os.rmdir(os.path.dirname(parent))
        for new in files_in(partial, pattern):
            target = os.path.join(path, os.path.relpath(new, partial))
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.replace(new, target)
    finally:
        if partial:
            shutil.rmtree(partial, ignore_errors=True)
        if mode is None:
            with contextlib.suppress(OSError):
                os.rmdir(path)
