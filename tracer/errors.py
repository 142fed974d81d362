"""Failures of the world outside. A caller's own mistakes are ValueError or TypeError.

Each message is one line that names what failed, the cause and the next step.
"""

import errno
from typing import TypeVar

# What to try after a system call on a file has failed.
_NEXT_STEPS = {
    errno.ENOENT: "check the path",
    errno.ENOTDIR: "check the path",
    errno.EISDIR: "give a file's name",
    errno.EACCES: "check its permissions, or choose another place",
    errno.EPERM: "check its permissions, or choose another place",
    errno.EROFS: "choose another place",
    errno.ENOSPC: "free some space, or choose another disk",
    errno.EDQUOT: "free some space, or choose another disk",
    errno.EFBIG: "raise the limit (ulimit -f)",
    errno.EMFILE: "raise the limit (ulimit -n)",
    errno.ENFILE: "raise the limit (sysctl fs.file-max)",
    errno.EPIPE: "check the program that reads it",
}


class TracerError(Exception):
    """Something outside the program went wrong: a file, a device, a permission.

    `cause` says what failed and why, and `remedy` is the next step, or None if there is none to
    give. `str(error)` is both, on one line.
    """

    def __init__(self, cause: object = "", *more: object, remedy: str | None = None) -> None:
        super().__init__(cause if remedy is None else f"{cause}: {remedy}", *more)
        self.cause = str(cause)
        self.remedy = remedy


class UnavailableError(TracerError):
    """What was asked for does not exist on this machine, or is not allowed."""


class InputError(TracerError):
    """A file or stream cannot be read as a recording or a log of driver lines."""


class OutputError(TracerError):
    """A file, terminal or server did not take what we wrote."""


class CommandError(TracerError):
    """The command could not start. `exit_status` is 126 or 127, as in a shell."""

    def __init__(self, message: str, exit_status: int = 126, *, remedy: str | None = None) -> None:
        super().__init__(message, remedy=remedy)
        self.exit_status = exit_status


def missing_extra(feature: str, extra: str) -> UnavailableError:
    """The error for a feature whose optional dependency is not installed."""
    return UnavailableError(
        f"{feature} needs the '{extra}' extra",
        remedy=f"in kfd-tracer's source folder, run pip install '.[{extra}]'",
    )


_Error = TypeVar("_Error", bound=TracerError)


def from_os_error(
    kind: type[_Error], what: str, error: OSError, *, remedy: str | None = None
) -> _Error:
    """Build the error for a failed system call. `what` is, for example, "cannot write x".

    Without a `remedy`, it gets the usual one for that error number.
    """
    failure = kind(f"{what}: {error.strerror or error}")
    failure.remedy = remedy or next_step(error)
    failure.args = (f"{failure.cause}; {failure.remedy}",)
    return failure


def next_step(error: OSError) -> str:
    """Return the usual remedy for a failed system call."""
    return _NEXT_STEPS.get(error.errno or 0, "see dmesg for more")


def remedy(error: OSError) -> str:
    """The cause of a failed system call and the next step, to follow "cannot ...: "."""
    return f"{error.strerror or error}; {next_step(error)}"
