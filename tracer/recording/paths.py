"""Which files some paths stand for, and in what order to read them."""

import errno
import glob
import os
import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from tracer import files
from tracer.errors import InputError, from_os_error

StrPath = str | os.PathLike[str]

_COMPRESSED = r"(\.\d+)?(\.(zst|gz|xz|bz2))*"
_RECORDING = re.compile(rf".*\.msgpack{_COMPRESSED}", re.DOTALL)
_LOG_NAME = r"(?:.*\.(?:log|txt|raw)|(?:.*/)?(?:syslog|messages|dmesg))"
_LOG = re.compile(_LOG_NAME + _COMPRESSED, re.DOTALL)
_JOB_OUTPUT = re.compile(rf".*\.(out|err){_COMPRESSED}", re.DOTALL)
_KERNEL_LOG = re.compile(r"kern(el)?\b|dmesg|journal")
_ROTATED = re.compile(rf"({_LOG_NAME})\.([0-9]{{1,4}})(?:\.(?:zst|gz|xz|bz2))?", re.DOTALL)
FLIGHT_SUFFIX = r"\.(?P<number>[0-9]{8,18})\.[0-9]{8}T[0-9]{6}Z\.msgpack\.zst"
_FLIGHT = re.compile(rf"(?P<recorder>(?:.*/)?flight\.[^/]*){FLIGHT_SUFFIX}", re.DOTALL)


def display_name(path: str) -> str:
    """Return what a message calls an input."""
    return "standard input" if path == "-" else path


def cannot_read(path: str, error: OSError) -> InputError:
    """Build the error for a failed system call on an input."""
    remedy = None
    if error.errno in (errno.EACCES, errno.EPERM):
        remedy = "check its permissions"
        if os.geteuid() != 0:
            remedy = "run this with sudo, or record with --user or --group so that you may read it"
    return from_os_error(InputError, f"cannot read {display_name(path)}", error, remedy=remedy)


def is_named_as_recording(path: str) -> bool:
    return _RECORDING.fullmatch(path) is not None


def recorder_of(path: str) -> str | None:
    """Return what the files of one flight recorder share, or None for any other file."""
    found = _FLIGHT.fullmatch(path)
    return found["recorder"] if found else None


def _in_folder(folder: str) -> list[str]:
    def refuse(error: OSError) -> None:
        if error.errno != errno.ENOENT:
            raise cannot_read(error.filename, error)

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [os.path.join(parent, name) for name in names if not name.startswith(".")]
    # A job's own logs often lie beside its recordings.
    for pattern in _RECORDING, _LOG, _JOB_OUTPUT:
        chosen = sorted(filter(os.path.isfile, filter(pattern.fullmatch, found)))
        if chosen:
            return chosen
    raise InputError(
        f"{folder} holds no recording (*.msgpack) or log (*.log)", remedy="name the files"
    )


def find_files(paths: Iterable[StrPath]) -> list[str]:
    """Return the paths, with each folder replaced by its recordings or, if it has none, its logs.

    The files of a rotated log come together, oldest first.
    """
    logs: dict[str, list[str]] = {}
    for path in [os.fspath(each) for each in paths]:
        for file in _in_folder(path) if os.path.isdir(path) else [path]:
            logs.setdefault(_Rotation.of(file).log, []).append(file)
    ordered = []
    for log in logs.values():
        ordered += sorted(log, key=lambda file: -_Rotation.of(file).age)
    return ordered


def kernel_logs_passed_over(named: Iterable[str], chosen: Iterable[str]) -> list[str]:
    """Return the files directly in the `named` folders that look like kernel logs, by name."""
    folders = [path for path in named if os.path.isdir(path)]
    patterns = (os.path.join(glob.escape(folder), "*") for folder in folders)
    found = {path for pattern in patterns for path in glob.glob(pattern)}
    logs = {path for path in found if _KERNEL_LOG.match(os.path.basename(path))}
    return sorted(filter(os.path.isfile, logs - set(chosen)))


def distinct(paths: Iterable[str]) -> list[str]:
    """Return each file once, however often and by whatever names it was given."""
    found: dict[Hashable, str] = {}
    for path in paths:
        found.setdefault(files.identity(path) or path, path)
    return list(found.values())


class _Rotation(NamedTuple):
    """A log's name, and how many rotations ago this file had it. Other files are their own."""

    log: str
    age: int

    @classmethod
    def of(cls, path: str) -> "_Rotation":
        found = _ROTATED.fullmatch(path)
        return cls(found[1], int(found[2])) if found else cls(path, 0)


def log_of(path: str) -> str:
    """Return what the files of one rotated log share."""
    return _Rotation.of(path).log


def continues(older: str, newer: str) -> bool:
    """Say whether these are parts of one rotated log, such as kfd.log.2.gz and kfd.log.1."""
    before, after = _Rotation.of(older), _Rotation.of(newer)
    return before.log == after.log and before.age > after.age
