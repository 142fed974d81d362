"""What to keep of some inputs: a stretch of time, some hosts, some processes or a job.

This is only the request. search.py looks through the inputs for what it refers to, and
narrowing.py applies it.
"""

import contextlib
import datetime
import difflib
import re
from collections.abc import Iterable

import attrs

from tracer.logs.incident import IDS
from tracer.recording.moments import Moment, as_moment, parse_moment
from tracer.text import SECOND_NS, parse_duration

__all__ = ["Moment", "Selection", "Time", "parse_around", "parse_pids"]

Time = str | float | datetime.datetime | Moment

LONGEST_STALL = "stall"
ANY_INCIDENT = "incident"
LANDMARKS = ("reset", LONGEST_STALL, ANY_INCIDENT, *IDS)
DEFAULT_MARGIN_NS = 10 * SECOND_NS
_MAX_PID = 2**31 - 1


@attrs.frozen(kw_only=True)
class Selection:
    """What to keep. It is false if that is everything.

    Each of `pids` is a host, or None for any, and a pid. `around` is one of `LANDMARKS`, or a time.
    """

    since: Moment | None = None
    until: Moment | None = None
    around: str | Moment | None = None
    margin_ns: int = DEFAULT_MARGIN_NS
    pids: frozenset[tuple[str | None, int]] = frozenset()
    jobs: frozenset[str] = frozenset()
    hosts: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls,
        *,
        since: Time | None = None,
        until: Time | None = None,
        around: Time | None = None,
        margin: str | float | None = None,
        pids: Iterable[int | str] = (),
        jobs: Iterable[int | str] = (),
        hosts: Iterable[str] = (),
    ) -> "Selection":
        """Make a selection of the arguments of `tracer.read`. Raises ValueError as `check` does."""
        if isinstance(around, str):
            around = parse_around(around)
        elif around is not None:
            around = as_moment(around)
        margin_ns = DEFAULT_MARGIN_NS
        if margin is not None:
            if around is None:
                raise ValueError("--margin needs --around")
            margin_ns = parse_duration(margin if isinstance(margin, str) else f"{margin:.9f}")
        selection = cls(
            since=None if since is None else as_moment(since),
            until=None if until is None else as_moment(until),
            around=around,
            margin_ns=margin_ns,
            pids=frozenset(pid for text in _texts(pids) for pid in parse_pids(text)),
            jobs=frozenset(_texts(jobs)),
            hosts=frozenset(_texts(hosts)),
        )
        selection.check()
        return selection

    def check(self) -> None:
        """Raise ValueError if the parts contradict each other."""
        since, until = self.since, self.until
        if self.around and (since or until):
            raise ValueError("--around chooses the time itself: leave out --since and --until")
        # Times of day may be either side of midnight.
        if since and until and since.origin == until.origin != "midnight":
            is_later = until.ns < since.ns if since.origin == "end" else until.ns > since.ns
            if not is_later:
                raise ValueError("--until must be later than --since")

    def __bool__(self) -> bool:
        return bool(self.moments or self.around or self.pids or self.jobs or self.hosts)

    @property
    def moments(self) -> list[Moment]:
        """All the times that it names."""
        return [each for each in (self.since, self.until, self.around) if isinstance(each, Moment)]

    @property
    def depends_on_span(self) -> bool:
        """Whether the window is known only once the inputs have been looked through."""
        if isinstance(self.around, str):
            return True
        return any(moment.origin in ("end", "midnight") for moment in self.moments)

    def has_host(self, host: str | None) -> bool:
        """Say whether a host is wanted."""
        return not self.hosts or any(is_same_host(name, host) for name in self.hosts)

    def pids_on(self, host: str | None) -> set[int]:
        """Return the pids that were asked for on a host."""
        return {pid for name, pid in self.pids if name is None or is_same_host(name, host)}


def is_same_host(typed: str, host: str | None) -> bool:
    """Say whether a name means this host. Either may leave out the domain."""
    if host is None:
        return False
    shorter, longer = sorted([typed.lower(), host.lower()], key=len)
    return longer == shorter or longer.startswith(shorter + ".")


def _texts(values: Iterable[int | str] | int) -> list[str]:
    if isinstance(values, str | int):  # one by itself, which is an easy slip
        return [str(values)]
    return [str(value) for value in values]


def parse_pids(text: str) -> list[tuple[str | None, int]]:
    """Read a list such as "4242,node7:977". Raises ValueError."""
    pids = []
    for part in text.split(","):
        host, _, pid = part.strip().rpartition(":")
        if not re.fullmatch(r"[0-9]{1,10}", pid) or int(pid) > _MAX_PID:
            raise ValueError(f"{part!r} is not a pid: write one like 4242 or node7:4242")
        pids.append((host or None, int(pid)))
    return pids


def parse_around(text: str) -> str | Moment:
    """Read one of `LANDMARKS`, or a time. Raises ValueError."""
    word = re.sub(r"[\s_]+", "-", text.strip().lower())
    if word in LANDMARKS:
        return word
    if any(character.isdigit() for character in word):
        return parse_moment(text)
    with contextlib.suppress(ValueError):
        return parse_moment(text)
    near = difflib.get_close_matches(word, LANDMARKS, cutoff=0.5) or LANDMARKS
    raise ValueError(
        f"{text!r} is neither an incident nor a time: try {', '.join(near)}, or a time like 04:30"
    )
