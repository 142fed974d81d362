"""Failures of the world outside. A caller's own mistakes are ValueError or TypeError.

Each message is one line that names what failed, the cause and the next step.
"""


class TracerError(Exception):
    """Something outside the program went wrong: a file, a device, a permission."""


class UnavailableError(TracerError):
    """What was asked for does not exist on this machine, or is not allowed."""


class InputError(TracerError):
    """A file or stream cannot be read as a recording or a log of driver lines."""


class OutputError(TracerError):
    """A file, terminal or server did not take what we wrote."""


class CommandError(TracerError):
    """The command could not start. `exit_status` is 126 or 127, as in a shell."""

    def __init__(self, message: str, exit_status: int = 126) -> None:
        super().__init__(message)
        self.exit_status = exit_status


def missing_extra(feature: str, extra: str) -> UnavailableError:
    """The error for a feature whose optional dependency is not installed."""
    return UnavailableError(
        f"{feature} needs the '{extra}' extra: in kfd-tracer's source folder, "
        f"run pip install '.[{extra}]'"
    )


def remedy(error: OSError) -> str:
    """The cause of a failed system call and the next step, to follow "cannot ...: "."""
    import errno

    steps = {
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
    return f"{error.strerror or error}; {steps.get(error.errno or 0, 'see dmesg for more')}"
