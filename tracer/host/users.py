"""The user that a command is run as: their ids, their groups, and the variables that name them."""

import os
import pwd
from collections.abc import Mapping

import attrs

from tracer.errors import TracerError, UnavailableError
from tracer.files import find_user
from tracer.text import printable

# These describe the session of whoever started us, and would mislead the other user's programs.
_SESSION_VARIABLES = ("MAIL", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
_SUDO_PREFIX = "SUDO_"
_HOME_FOLDERS = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME")


@attrs.frozen(kw_only=True)
class User:
    """An entry of the user database, with all the groups that a login would give."""

    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    shell: str

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Return the variables for this user's command. What does not name a user is kept."""
        our_home = inherited.get("HOME", self.home).rstrip("/") + "/"
        variables = {}
        for name, value in inherited.items():
            if name in _SESSION_VARIABLES or name.startswith(_SUDO_PREFIX):
                continue
            if name in _HOME_FOLDERS and value.startswith(our_home):
                continue
            variables[name] = value
        variables |= {"HOME": self.home, "USER": self.name, "LOGNAME": self.name}
        variables["SHELL"] = self.shell or "/bin/sh"
        runtime_folder = f"/run/user/{self.uid}"
        if os.path.isdir(runtime_folder):
            variables["XDG_RUNTIME_DIR"] = runtime_folder
        return variables


def user_to_become(user: str | int) -> User | None:
    """Look up a user by name or number. Return None if it is the one that we run as already.

    Raises UnavailableError if there is no such user, or if we may not become them.
    """
    shown = printable(str(user))
    try:
        uid = find_user(user)
        # By name where we have one, since several names may share a number.
        entry = pwd.getpwuid(uid) if str(user) == str(uid) else pwd.getpwnam(str(user))
    except (KeyError, OverflowError, TracerError):
        raise UnavailableError(
            f"there is no user {shown} on this machine", remedy="getent passwd lists them"
        ) from None
    if entry.pw_uid == os.getuid() == os.geteuid():
        return None
    if os.geteuid() != 0:
        raise UnavailableError(f"only root can run a command as {shown}", remedy="use sudo")
    return User(
        name=entry.pw_name,
        uid=entry.pw_uid,
        gid=entry.pw_gid,
        groups=tuple(os.getgrouplist(entry.pw_name, entry.pw_gid)),
        home=entry.pw_dir,
        shell=entry.pw_shell,
    )
