"""Takes private details out of text that is going to be posted in public.

Findings quote the outside world in whole sentences, so a detail can turn up anywhere. The details
are therefore gathered first, from every field of the report and from this machine, and then looked
for in all of the text: host names, user names, paths outside the system's folders, and the
command's arguments. Each is replaced by a word in capitals that says what stood there.
"""

import contextlib
import getpass
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tracer.analysis.report.results import Report

HOST, USER, PATH, ARGUMENT = "HOST", "USER", "PATH", "ARGUMENT"
ID = "ID"

# Names that identify nobody, and that our own sentences and the kernel's need.
_GENERIC_NAMES = {
    *("root", "admin", "user", "nobody", "localhost", "localdomain", "local", "host", "node"),
    *("server", "gpu", "amd", "amdgpu", "linux", "kernel", "rocm", "kfd", "job", "vm", "cpu"),
}
# Arguments that give nothing away: numbers, interpreters, and the runtime's own switches.
_HARMLESS_ARGUMENT = re.compile(
    r".{0,2} | [-+]?[\d.,]{1,6}[a-zA-Z]? | (python|bash|env|torchrun|mpirun|srun)[\d.]* "
    r"| (HSA|HIP|GPU|ROC|ROCR|AMD)_\w+(=[\d,]*)?",
    re.VERBOSE,
)
# An argument or a name like this may be a word of our own prose, such as "memory" or "--runtime".
_PLAIN_WORD = re.compile(r"-{0,2}[a-z]+(-[a-z]+)*")
_SHELL_SEPARATORS = re.compile(r"""[\s"'=,;:&|<>()]+""")

_PATH = r"""(?<![\w/.~-]) (?<!http:) (?<!https:) (?:~[\w.-]*)? /+ [\w.] [^\s"'`,;()<>\[\]]*"""
_MAIL_ADDRESS = r"(?<![\w.+-]) [\w.+-]{1,64} @ \w[\w.-]*"
_JOB_OR_CONTAINER = r"(?<=\bjob\ ) \d[\w+-]* | (?:(?<=\bjob\ )|(?<=\bcontainer\ )) [0-9a-f]{12,}"
# The start of a word that a finding shortened.
_SHORTENED = r"(?<![\w.-]) [\w.-]{4,200}? (?=\.\.\.)"
_SYSTEM_PATH = re.compile(
    r"/(usr(?!/home|/people)|lib|lib64|bin|sbin|etc|opt/rocm[\w.-]*|opt/amdgpu|proc"
    r"|dev(?!/shm)|sys(?!/fs/cgroup))(/|$)"
)
_HOME = re.compile(r"(?:/(?:home\w*|users?|people|u)/|(?<![\w/])~)([a-z_][\w.-]*)", re.IGNORECASE)
_TASK_NAME_LENGTH = 15  # the kernel cuts a process's name to this
# A name this long is also found inside a longer word, as in "mariana2".
_DISTINCTIVE_LENGTH = 6
# The fields that hold our own sentences, or the command itself.
_NOT_QUOTED = frozenset(
    ("summary", "title", "evidence", "advice", "description", "reason", "id", "command")
)


class Scrubber:
    """Removes the private details of one report, and the names of its `files`, from any text."""

    def __init__(self, report: Report, files: Iterable[str] = ()) -> None:
        fields = list(_texts(report.to_dict()))
        quoted = [text for name, text in fields if name not in _NOT_QUOTED]
        quoted += (note.title for note in report.notes if note.id == "notice")
        all_quoted = "\n".join(dict.fromkeys(quoted)).lower()
        # What to hide, in lower case, and what to put in its place. Later ones take precedence.
        self._hidden: dict[str, str] = {}
        for argument in _arguments(report):
            if not _PLAIN_WORD.fullmatch(argument) or argument in all_quoted:
                self._hide(argument, ARGUMENT)
        for file in files:
            if file.lower() in all_quoted and not _PLAIN_WORD.fullmatch(file) and file != "-":
                self._hidden[file.lower()] = PATH
        for name, text in fields:
            # A path that is a whole field is known to its end, even if it has spaces.
            if text.startswith("/") and " " in text and name not in _NOT_QUOTED:
                self._hide(text, _without_folders(text))
            for user in _HOME.findall(text):
                self._hide(user.rstrip("."), USER)
        for user in _local_users():
            self._hide(user, USER)
        self._hide_hosts(report, all_quoted)
        self._pattern = self._compile()

    def __call__(self, text: str) -> str:
        """Return `text` without the private details."""
        return self._pattern.sub(self._replace, text)

    def _hide(self, detail: str, replacement: str) -> None:
        for spelling in detail.lower(), detail.lower()[:_TASK_NAME_LENGTH]:
            is_cut_path = spelling != detail.lower() and "/" in spelling
            if spelling and spelling not in _GENERIC_NAMES and not is_cut_path:
                self._hidden[spelling] = replacement

    def _hide_hosts(self, report: Report, all_quoted: str) -> None:
        names = list(dict.fromkeys(host.host for host in report.hosts if host.host))
        labels = {}
        own = os.uname().nodename
        if not _PLAIN_WORD.fullmatch(own) or own in all_quoted:
            labels[own] = HOST
        for number, name in enumerate(names, 1):
            labels[name] = f"{HOST}-{number}" if len(names) > 1 else HOST
        for name, label in labels.items():
            short, _, domain = name.partition(".")
            if "." in domain and not short.isdecimal():
                self._hide(domain, HOST)
            if not short.isdecimal():
                self._hide(short, label)
            self._hide(name, label)

    def _compile(self) -> re.Pattern[str]:
        """Return one pattern for everything, so that no replacement is itself replaced."""
        whole_paths, words = ["(?!)"], ["(?!)"]
        for detail in sorted(self._hidden, key=len, reverse=True):
            pattern = re.escape(detail)
            if len(detail) < _DISTINCTIVE_LENGTH or self._hidden[detail] == ARGUMENT:
                pattern = rf"(?<![^\W_]){pattern}(?![^\W_])"
            is_whole_path = detail.startswith("/") and " " in detail
            (whole_paths if is_whole_path else words).append(pattern)
        return re.compile(
            rf"(?P<whole_path>{'|'.join(whole_paths)}) | (?P<path>{_PATH})"
            rf"| (?P<mail>{_MAIL_ADDRESS}) | (?P<word>{'|'.join(words)})"
            rf"| (?P<id>{_JOB_OR_CONTAINER}) | (?P<shortened>{_SHORTENED})",
            re.VERBOSE | re.IGNORECASE,
        )

    def _replace(self, found: re.Match[str]) -> str:
        text = found[0]
        if found["id"]:
            return ID
        if found["mail"]:
            return f"{USER}@{HOST}"
        if found["word"]:
            return self._hidden.get(text.lower(), ARGUMENT)
        if found["shortened"]:
            starts = (new for old, new in self._hidden.items() if old.startswith(text.lower()))
            return next(starts, None) or self(text)
        path = text.rstrip(".:")
        if found["path"] and _SYSTEM_PATH.match(path):
            return "/".join(map(self, path.split("/"))) + text[len(path) :]
        folder, _, name = _without_folders(path).partition("/")
        return (f"{folder}/{self(name)}" if name else folder) + text[len(path) :]


def _without_folders(path: str) -> str:
    """Keep only a file's name. One with no extension may be a folder, named after its owner."""
    name = path.rpartition("/")[2]
    return f"{PATH}/{name}" if "." in name.strip(".") else PATH


def _texts(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield every text in a report's plain form, with the name of its field."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, name)


def _arguments(report: Report) -> Iterator[str]:
    """Yield each argument, the words in it as a shell would see them, and their files' names."""
    for host in report.hosts:
        for argument in (host.command or ())[1:]:
            if _HARMLESS_ARGUMENT.fullmatch(argument):
                continue
            words = _SHELL_SEPARATORS.split(argument)
            names = [word.rstrip("/").rpartition("/")[2] for word in (argument, *words)]
            for part in argument, *words, *names:
                if not _HARMLESS_ARGUMENT.fullmatch(part):
                    yield part


def _local_users() -> Iterator[str]:
    """Yield the names of whoever is making the report, who probably ran the job too."""
    with contextlib.suppress(OSError, KeyError):
        yield getpass.getuser()
    yield os.environ.get("SUDO_USER", "")
