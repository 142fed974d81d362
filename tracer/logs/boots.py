"""The lines of one boot of one host, put on one clock.

A log that counts from boot keeps its own times. One that has only dates counts from its first
line, and its header gets a wall-clock time only if the log gave both the year and the zone.

Beside a recording of the same host, the lines go on that recording's clock instead. Whatever has
to be assumed for that (the year, the zone, or that the boot is the same) is said in a `Notice`.
"""

import hashlib
from collections.abc import Sequence

import attrs

from tracer.logs.spellings import Line
from tracer.logs.stamps import WallTime, from_unix_ns
from tracer.records import KernelLog, Notice, Record
from tracer.records.batch import Batch
from tracer.records.header import End, Header
from tracer.text import HOUR_NS, MINUTE_NS, SECOND_NS

KERNEL_LOG, RUNTIME_STDERR = "kernel-log", "runtime-stderr"

# Lines from different CPUs may be slightly out of order, and summer time ends with an hour twice.
_BOOT_CLOCK_DISORDER_NS = 5 * SECOND_NS
_WALL_CLOCK_DISORDER_NS = 2 * HOUR_NS
# How far a log's first boot line may be from when a recording says that its host booted.
_BOOT_SLACK_NS = 10 * MINUTE_NS
_MAX_TIME_NS = 2**62


def _clock(line: Line) -> str | None:
    """Return which of a line's times to go by. The kernel's own stops in a suspend, and drifts."""
    if line.wall and (line.wall.zone_ns is not None or line.boot_ns is None):
        return "wall"
    if line.delta_ns is not None:
        return "wall"  # `dmesg -H` gives a date whenever the minute changes
    return None if line.boot_ns is None else "boot"


def starts_boot(line: Line) -> bool:
    """Whether this is the first line that a kernel prints."""
    return line.message is not None and "kernel" in line.message.fields and line.origin != "runtime"


class Boot:
    """Becomes one trace. `first` is its first line, and `name` the file's."""

    def __init__(self, first: Line, name: str, number: int, beside: Sequence[Header]) -> None:
        self.records: list[Record] = []
        self.has_kept_lines = False
        self._has_begun = False
        self._clock = _clock(first)
        self._boot_id = first.boot_id
        self._boot_ns, self._wall = first.boot_ns, first.wall
        self._wall_ns = first.boot_ns or 0  # the time of `_wall`, on the log's own clock
        self._time_ns = None if self._clock is None else self._wall_ns
        self._latest_ns = self._time_ns
        self._shift_ns = 0
        seed = f"{name} {number}".encode(errors="backslashreplace")
        identity = hashlib.sha256(seed).hexdigest()[:16]
        is_stderr = first.origin == "runtime"
        self.header = Header(
            trace_id=identity,
            host=first.host,
            # Its clock is its own, so it must not pass for the same boot as any other input.
            boot_id=f"log-{identity}",
            start_ns=self._time_ns,
            start_unix_ns=first.wall.unix_ns if first.wall else None,
            target="log",
            settings={
                "file": name,
                "format": RUNTIME_STDERR if is_stderr else KERNEL_LOG,
                "kfd": None,
                "context": {"kernel_log": not is_stderr},
            },
        )
        self._join_recording(first, number, beside)

    def goes_on_with(self, line: Line) -> bool:
        """Whether a line can be of this boot and on this clock."""
        if line.boot_id != self._boot_id or (starts_boot(line) and self.has_kept_lines):
            return False
        if _clock(line) is None or (line.origin == "runtime" and self._clock != "wall"):
            return True
        if _clock(line) != self._clock:
            return False
        if line.boot_ns is not None and self._boot_ns is not None:
            return line.boot_ns >= self._boot_ns - _BOOT_CLOCK_DISORDER_NS
        if line.wall and self._wall:
            is_alike = (line.wall.year is None) == (self._wall.year is None)
            return is_alike and line.wall.ns_after(self._wall) >= -_WALL_CLOCK_DISORDER_NS
        return True

    def add(self, line: Line) -> None:
        """Take the next line. One of the kernel's that has no time gets that of the line before."""
        if self._time_ns is not None:
            self._time_ns = min(self._advance(line, self._time_ns), _MAX_TIME_NS)
            self._latest_ns = max(self._latest_ns or 0, self._time_ns)
        if not line.is_kept:
            return
        self.has_kept_lines = True
        wall = line.wall or (self._wall if line.delta_ns is not None else None)
        # A job's error may have been pasted anywhere in the log.
        is_undated = line.origin == "runtime" and line.wall is None
        self.records.append(
            KernelLog(
                time_ns=None if is_undated else self._shifted(self._time_ns),
                level=line.level,
                text=line.text,
                stamp=wall.text if wall else None,
                source="runtime" if line.origin == "runtime" else None,
            )
        )

    def _advance(self, line: Line, time_ns: int) -> int:
        if line.boot_ns is not None:
            self._boot_ns = line.boot_ns
        if self._clock == "boot":
            return time_ns if line.boot_ns is None else line.boot_ns
        if line.delta_ns is not None:
            return time_ns + line.delta_ns
        if line.wall is None:
            return time_ns
        self._wall_ns = self._wall_ns + line.wall.ns_after(self._wall) if self._wall else time_ns
        self._wall = line.wall
        return self._wall_ns

    def _shifted(self, time_ns: int | None) -> int | None:
        return None if time_ns is None else max(time_ns + self._shift_ns, 0)

    def take(self) -> list[Batch]:
        """Return the records so far. A trace's first batch has only its header."""
        batches = [] if self._has_begun else [Batch(header=self.header)]
        self._has_begun = True
        if self.records:
            batches.append(Batch(self.records, header=self.header))
            self.records = []
        return batches

    def finish(self, *, complete: bool = True) -> list[Batch]:
        """Return the last records, and the end of the trace."""
        end = End(time_ns=self._shifted(self._latest_ns), complete=complete)
        return [*self.take(), Batch(header=self.header, end=end)]

    def _join_recording(self, first: Line, number: int, beside: Sequence[Header]) -> None:
        recordings = recordings_of(first.host, beside)
        if first.boot_id:
            recordings = [h for h in recordings if _plain_id(h.boot_id) in (None, first.boot_id)]
        if self._clock == "wall" and first.wall:
            placed = self._place_by_date(first, first.wall, recordings)
        else:
            placed = self._place_by_boot(first, number, recordings)
        if placed is None:
            if any(header.target != "log" for header in beside) and first.is_kept:
                self._say("is read by itself: no recording here is surely of its host and boot")
            return
        start_ns = self._shifted(self._time_ns)
        self.header = attrs.evolve(
            self.header,
            host=placed.host,
            boot_id=placed.boot_id,
            kernel=placed.kernel,
            gpus=placed.gpus,
            start_ns=start_ns,
            start_unix_ns=placed.unix_ns(start_ns),
        )

    def _place_by_date(self, first: Line, wall: WallTime, found: list[Header]) -> Header | None:
        """Choose the last of the recorded boots that began before the first line."""
        for header in sorted(found, key=lambda header: -(header.unix_ns(0) or 0)):
            booted_ns, start_ns = header.unix_ns(0), header.start_unix_ns
            if booted_ns is None or start_ns is None or not 0 <= start_ns < _MAX_TIME_NS:
                continue
            year = from_unix_ns(start_ns).year or 0
            guesses = filter(None, map(wall.in_local_zone, (year - 1, year, year + 1)))
            unix_ns = min(guesses, key=lambda guess: abs(guess - start_ns), default=None)
            if unix_ns is None or not -_BOOT_SLACK_NS <= unix_ns - booted_ns < _MAX_TIME_NS:
                continue
            if starts_boot(first) and unix_ns > booted_ns + _BOOT_SLACK_NS:
                return None  # the host has booted again since
            self._shift_ns = unix_ns - booted_ns - self._wall_ns
            if wall.unix_ns is None:
                missing = "time zone" if wall.year else "year or time zone"
                taken = "" if wall.year else "the recording's year and "
                self._say(f"gives no {missing}, so {taken}this machine's zone were assumed")
            return header
        return None

    def _place_by_boot(self, first: Line, number: int, found: list[Header]) -> Header | None:
        if number > 1 or len({header.boot_id for header in found}) != 1:
            return None
        if self._clock == "wall":
            return None  # a piece of `dmesg -H` that begins after its date
        kernel = first.message.fields.get("kernel") if first.message else None
        if starts_boot(first) and found[0].kernel not in (None, kernel):
            return None
        self._say("has no dates, so it was taken to be from the same boot as the recording")
        return found[0]

    def _say(self, text: str) -> None:
        name = self.header.settings["file"]
        text = f"{name} {text}: journalctl -k -o short-iso-precise gives exact times"
        self.records.append(Notice(time_ns=self._shifted(self._time_ns), topic="log", text=text))


def recordings_of(host: str | None, beside: Sequence[Header]) -> list[Header]:
    """Return the recordings of a log's host. A log that names none fits only a single host's."""
    recordings = [header for header in beside if header.host and header.target != "log"]
    if host is not None:
        return [header for header in recordings if _short(header.host) == _short(host)]
    return recordings if len({header.host for header in recordings}) == 1 else []


def _short(host: str | None) -> str:
    return (host or "").partition(".")[0].lower()


def _plain_id(boot_id: str | None) -> str | None:
    return boot_id and boot_id.replace("-", "")
