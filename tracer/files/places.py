"""Where a path leads, and who may read what we put there.

Root often writes in folders that other users can change. So as root we never hand the kernel a
whole path. `Place.find` walks it one name at a time, refuses a symbolic link that belongs to
somebody else, and keeps the last folder open. Everything after that is done relative to the open
folder and without following links, so swapping a name in the meantime gains nothing.
"""

import contextlib
import errno
import grp
import os
import pwd
import stat
from typing import NamedTuple, Self

from tracer.errors import OutputError, from_os_error

_MAX_LINKS = 40  # in one path, as in Linux
_MAX_ID = 2**32 - 2
FOLDER = os.O_PATH | os.O_DIRECTORY


def find_user(user: str | int) -> int:
    """Return the id of a user who is given by name or by number."""
    with contextlib.suppress(KeyError, ValueError):
        return pwd.getpwnam(str(user)).pw_uid
    return _as_id(user, "user", "getent passwd")


def find_group(group: str | int) -> int:
    """Return the id of a group that is given by name or by number."""
    with contextlib.suppress(KeyError, ValueError):
        return grp.getgrnam(str(group)).gr_gid
    return _as_id(group, "group", "getent group")


def _as_id(name: str | int, noun: str, command: str) -> int:
    text = str(name)
    if text.isascii() and text.isdecimal() and len(text) <= 10 and int(text) <= _MAX_ID:
        return int(text)
    raise OutputError(f"there is no {noun} called {text!r}", remedy=f"`{command}` lists them")


class Access(NamedTuple):
    """Who owns an output, and which group may read it. None leaves either as it comes."""

    uid: int | None = None
    gid: int | None = None

    @classmethod
    def of(cls, owner: str | int | None, group: str | int | None) -> Self:
        """Look up a user and a group, each given by name or by number."""
        uid = None if owner is None else find_user(owner)
        gid = None if group is None else find_group(group)
        return cls(uid, gid)

    def apply(self, fd: int, path: str) -> None:
        """Give an open file or folder this owner and group, and close it to everybody else."""
        is_folder = stat.S_ISDIR(os.fstat(fd).st_mode)
        mode = 0o700 if is_folder else 0o600
        if self != Access():
            self._change_owner(fd, path)
        if self.gid is not None:
            mode |= 0o050 if is_folder else 0o040
        with contextlib.suppress(PermissionError):  # somebody else's file, or no modes here
            os.fchmod(fd, mode)

    def _change_owner(self, fd: int, path: str) -> None:
        uid = -1 if self.uid is None else self.uid
        gid = -1 if self.gid is None else self.gid
        if self.uid is not None and self.gid is None:
            with contextlib.suppress(KeyError):
                gid = pwd.getpwuid(self.uid).pw_gid
        try:
            os.fchown(fd, uid, gid)
        except OSError as error:
            what = f"cannot give {path} to that {'group' if self.uid is None else 'user'}"
            remedy = "run this as root on a local disk, or name a group that you are in"
            raise from_os_error(OutputError, what, error, remedy=remedy) from error


class Place:
    """A name in an open folder. Use it in a `with` block, which closes the folder."""

    def __init__(self, folder: int, name: str, *, follow: bool) -> None:
        self.folder = folder
        self.name = name
        self._no_follow = 0 if follow else os.O_NOFOLLOW

    @classmethod
    def find(cls, path: str, *, make_folders: bool = False) -> "Place":
        """Find where a path leads, through any links that we may follow. It need not exist.

        With `make_folders`, missing folders on the way are made. Raises OSError as `open` would.
        """
        if not path:
            raise os_error(errno.ENOENT)
        if os.geteuid() == 0:
            return _walk(path, make_folders)
        # The kernel's own checks are all that an ordinary user needs.
        if os.path.isfile(path) or not os.path.exists(path):
            path = os.path.realpath(path)
        parent, name = os.path.split(path.rstrip("/") or "/.")
        if make_folders and parent:
            os.makedirs(parent, exist_ok=True)
        return cls(os.open(parent or ".", FOLDER), name, follow=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self.folder)

    def open(self, flags: int, mode: int = 0o600) -> int:
        return os.open(self.name, flags | self._no_follow, mode, dir_fd=self.folder)

    def mode(self) -> int | None:
        """Return the type and permissions of what is there, or None if nothing is."""
        try:
            follow = not self._no_follow
            return os.stat(self.name, dir_fd=self.folder, follow_symlinks=follow).st_mode
        except FileNotFoundError:
            return None


def os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _names(path: str) -> list[str]:
    """Split a path, with the first name last. An absolute one begins with "/"."""
    names = [name for name in path.split("/") if name]
    if path.startswith("/"):
        names.insert(0, "/")
    return names[::-1]


def _walk(path: str, make_folders: bool) -> Place:
    names = _names(path)
    links = 0
    folder = os.open(".", FOLDER)
    try:
        while True:
            name = names.pop()
            link = _read_link(folder, name, path, is_last=not names)
            if link is not None and not _is_in_proc(folder):
                links += 1
                if links > _MAX_LINKS:
                    raise os_error(errno.ELOOP)
                names += _names(link)
                continue
            # Only the kernel can follow a link such as /proc/self/fd/1, and nobody can swap one.
            place = Place(folder, name, follow=link is not None)
            if not names:
                return place
            if make_folders and place.mode() is None:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            folder = place.open(FOLDER)
            place.close()
    except BaseException:
        os.close(folder)
        raise


def _read_link(folder: int, name: str, path: str, *, is_last: bool) -> str | None:
    """Return where a link leads, or None if this is no link. Another user's link is refused."""
    try:
        entry = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    except FileNotFoundError:
        return None
    try:
        status = os.fstat(entry)
        if not stat.S_ISLNK(status.st_mode):
            return None
        # Whoever ran sudo may well reach their own folders through a link of their own.
        is_callers = not is_last and str(status.st_uid) == os.environ.get("SUDO_UID")
        if status.st_uid != 0 and not is_callers:
            subject = path if is_last else f"{name}, on the way to {path},"
            raise OutputError(
                f"{subject} is a symbolic link of another user (uid {status.st_uid}), and root "
                "does not write through those",
                remedy="give the real path, or choose another name",
            )
        return os.readlink("", dir_fd=entry)
    finally:
        os.close(entry)


def _is_in_proc(folder: int) -> bool:
    try:
        return os.fstat(folder).st_dev == os.stat("/proc/self").st_dev
    except OSError:
        return False
