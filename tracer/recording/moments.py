"""Times as people type them, and as we print them.

A duration counts from the start of a trace, or back from the end of the last. A date is in local
time unless it names a zone. A time of day alone is settled once we know what the inputs span.
"""

import contextlib
import datetime
import re
import time
from collections.abc import Iterator
from typing import Literal

import attrs

from tracer.errors import InputError
from tracer.text import DAY_NS, SECOND_NS, local_time, parse_duration

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_DAYS_FROM_TODAY = {"yesterday": -1, "today": 0, "tomorrow": 1}
_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MAX_DAYS = 4000  # that are searched for a time of day
_EXAMPLES = (
    "write 90s (after the start), -5m (before the end), 04:30, yesterday, "
    "or a date and time like 2026-03-01T04:30"
)

_DAY = r"""
      (?P<word>yesterday|today|tomorrow)
    | (?P<year>\d{4}) [-/] (?P<month>\d\d?) [-/] (?P<day>\d\d?)
    | (?P<month_name>[a-z]{3,9}) \ (?P<day_of_month>\d\d?)
"""
_CLOCK = r"""
    (?P<hour>\d\d?) : (?P<minute>\d\d) (?: : (?P<second>\d\d) (?: [.,] (?P<fraction>\d{1,9}) )? )?
    (?: \ ? (?P<half>am|pm) )?
"""
_ZONE = r"(?P<zone> [a-z]{1,5} | [+-] \d\d (?: :? \d\d )? )"
_DATE_AND_TIME = re.compile(
    rf"(?: {_DAY} )? (?: (?: ^ | \ at\  | ,?\  | [t_] ) {_CLOCK} )? (?: \ ? {_ZONE} )?",
    re.VERBOSE | re.ASCII,
)


@attrs.frozen
class Moment:
    """`ns` after each trace's start, before the last one's end, since the Unix epoch, or midnight.

    A time of day may also have its `month_and_day`, and a `zone` other than the local one.
    """

    ns: int
    origin: Literal["start", "end", "unix", "midnight"] = "start"
    month_and_day: tuple[int, int] | None = None
    zone: datetime.timezone | None = None
    text: str = attrs.field(default="", eq=False)


def as_moment(value: "str | float | datetime.datetime | Moment") -> Moment:
    """Take a text as `parse_moment` does, a datetime, or seconds: negative ones before the end."""
    if isinstance(value, Moment):
        return value
    if isinstance(value, str):
        return parse_moment(value)
    if isinstance(value, datetime.datetime):
        return Moment(_unix_ns(value), "unix")
    return Moment(round(abs(value) * SECOND_NS), "end" if value < 0 else "start")


def parse_moment(text: str) -> Moment:
    """Read a time such as "90s", "-5m", "2h ago", "04:30", "yesterday" or "2026-03-01 04:30 UTC".

    Raises ValueError for one that makes no sense, or that could mean two things.
    """
    words = " ".join(text.replace("\N{MINUS SIGN}", "-").lower().split())
    _refuse_ambiguous(text, words)
    with contextlib.suppress(ValueError):
        return _parse_duration(words)
    try:
        found = _DATE_AND_TIME.fullmatch(words)
        if found and (found["hour"] or found["word"] or found["day"] or found["day_of_month"]):
            return _parse_date_and_time(text, found)
        return Moment(_unix_ns(datetime.datetime.fromisoformat(words.upper())), "unix")
    except _Ambiguous:
        raise
    except (ValueError, OverflowError, OSError):
        raise ValueError(f"{text!r} is not a time: {_EXAMPLES}") from None


class _Ambiguous(ValueError):
    """The text is a time, but we cannot tell which."""


def _refuse_ambiguous(text: str, words: str) -> None:
    if re.fullmatch(r"[0-9]{8}", words):
        other = f"a date, like {words[:4]}-{words[4:6]}-{words[6:]}"
    elif re.fullmatch(r"[0-9]{9,}(\.[0-9]+)?", words):
        other = f"a Unix time, like @{words}"
    elif re.fullmatch(r"0[0-9][0-5][0-9]", words):
        other = f"a time of day, like {words[:2]}:{words[2:]}"
    elif re.fullmatch(r"[0-9]{1,2}([/.-])[0-9]{1,2}\1[0-9]{2,4}( .*)?", words):
        raise _Ambiguous(f"{text!r} is ambiguous: write the year first, as in 2026-03-01")
    else:
        return
    raise _Ambiguous(f"{text!r} is ambiguous: write {other}, or seconds, like {words}s")


def _parse_duration(words: str) -> Moment:
    if words == "now":
        return Moment(time.time_ns(), "unix")
    if words.endswith(" ago"):
        return Moment(time.time_ns() - parse_duration(words.removesuffix(" ago")), "unix")
    unix = re.fullmatch(r"@([0-9]{1,11})(?:\.([0-9]{1,9}))?", words)
    if unix:
        return Moment(int(unix[1]) * SECOND_NS + _fraction_ns(unix[2]), "unix")
    if words.startswith("-"):
        return Moment(parse_duration(words[1:]), "end")
    return Moment(parse_duration(words.removeprefix("+")), "start")


def _fraction_ns(digits: str | None) -> int:
    return int((digits or "").ljust(9, "0"))


def _parse_date_and_time(text: str, found: re.Match[str]) -> Moment:
    since_midnight_ns = _time_of_day_ns(found)
    zone = _parse_zone(text, found["zone"])
    if found["word"]:
        today = datetime.datetime.now(zone).date()
        day = today + datetime.timedelta(_DAYS_FROM_TODAY[found["word"]])
    elif found["year"]:
        day = datetime.date(int(found["year"]), int(found["month"]), int(found["day"]))
    else:
        return Moment(since_midnight_ns, "midnight", _month_and_day(found), zone, text.strip())
    times = _times_on(day, since_midnight_ns, zone)
    if len(times) > 1:
        raise _Ambiguous(
            f"{text!r} is ambiguous, because the clocks changed then: add the zone, as in +01:00"
        )
    return Moment(times[0], "unix")


def _time_of_day_ns(found: re.Match[str]) -> int:
    hour, minute, second = (int(found[name] or 0) for name in ("hour", "minute", "second"))
    if found["half"]:
        if not 1 <= hour <= 12:
            raise ValueError
        hour = hour % 12 + (12 if found["half"] == "pm" else 0)
    if (hour, minute, second) != (24, 0, 0):
        datetime.time(hour, minute, second)  # which checks their ranges
    return ((hour * 60 + minute) * 60 + second) * SECOND_NS + _fraction_ns(found["fraction"])


def _month_and_day(found: re.Match[str]) -> tuple[int, int] | None:
    if not found["month_name"]:
        return None
    (month,) = (n for n, name in enumerate(_MONTHS, 1) if name.startswith(found["month_name"]))
    day = int(found["day_of_month"])
    datetime.date(2024, month, day)  # which checks the day, in a leap year
    return month, day


def _parse_zone(text: str, name: str | None) -> datetime.timezone | None:
    if name is None:
        return None
    if name in ("z", "utc", "gmt"):
        return datetime.UTC
    if name[0] in "+-":
        digits = name[1:].replace(":", "")
        offset = datetime.timedelta(hours=int(digits[:2]), minutes=int(digits[2:] or 0))
        return datetime.timezone(-offset if name[0] == "-" else offset)
    # Abbreviations are not unique in the world, so we know only the two that we print here.
    for own, west_s in zip(time.tzname, (time.timezone, time.altzone), strict=True):
        if name == own.lower():
            return datetime.timezone(datetime.timedelta(seconds=-west_s))
    raise _Ambiguous(
        f"{text!r} is not in this machine's time zone, or is not a time: give the zone as UTC, or "
        "like +01:00"
    )


def _unix_ns(when: datetime.datetime) -> int:
    if when.tzinfo is None:
        when = when.astimezone()
    return (when - _EPOCH) // datetime.timedelta(microseconds=1) * 1000


def _times_on(
    day: datetime.date, since_midnight_ns: int, zone: datetime.tzinfo | None
) -> list[int]:
    """Return when the clocks showed this. That is twice in the hour when they go back."""
    seconds, rest_ns = divmod(since_midnight_ns, SECOND_NS)
    when = datetime.datetime.combine(day, datetime.time(), zone)
    when += datetime.timedelta(seconds=seconds)
    return sorted({_unix_ns(when.replace(fold=fold)) + rest_ns for fold in (0, 1)})


def _occurrences(moment: Moment, first_ns: int, last_ns: int) -> Iterator[int]:
    first, last = local_time(first_ns - DAY_NS), local_time(last_ns + DAY_NS)
    if first is None or last is None:
        return
    if moment.month_and_day:
        for year in range(first.year - 1, last.year + 2):
            with contextlib.suppress(ValueError):  # 29 February
                day = datetime.date(year, *moment.month_and_day)
                yield from _times_on(day, moment.ns, moment.zone)
        return
    days = (last.date() - first.date()).days
    for back in range(min(days, _MAX_DAYS) + 1):
        yield from _times_on(last.date() - datetime.timedelta(back), moment.ns, moment.zone)


def settle(moment: Moment, first_unix_ns: int, last_unix_ns: int) -> Moment:
    """Give a time of day its date: the one within the inputs' span, or else the nearest to it.

    Raises InputError if that span has the time more than once.
    """

    def distance(unix_ns: int) -> int:
        return max(first_unix_ns - unix_ns, unix_ns - last_unix_ns, 0)

    times = sorted(_occurrences(moment, first_unix_ns, last_unix_ns))
    inside = [unix_ns for unix_ns in times if distance(unix_ns) == 0]
    if len(inside) == 1 or (times and not inside):
        return Moment(min(times, key=distance), "unix")
    latest = local_time(inside[-1]) if inside else None
    example = "2026-03-01T04:30" if latest is None else latest.isoformat()
    raise InputError(
        f"{moment.text!r} is ambiguous, because the inputs span it {len(inside)} times",
        remedy=f"add the date, as in {example}",
    )
