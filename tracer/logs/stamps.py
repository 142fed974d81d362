"""The dates and times that loggers put before a line, with only what each one really says."""

import datetime
import re

import attrs

from tracer.text import DAY_NS, HOUR_NS, MINUTE_NS, SECOND_NS

_EPOCH = datetime.date(1970, 1, 1).toordinal()
_YEARS = range(1970, 2200)  # those that fit in 63 bits of nanoseconds, with room to spare
_LEAP_YEAR = 2000

_TIME = r"(?P<hour>[01]\d|2[0-3]):(?P<minute>[0-5]\d)"
_SECONDS = r":(?P<second>[0-6]\d)(?:[.,](?P<fraction>\d{1,9}))?"
_ISO = re.compile(
    rf"(?P<year>\d{{4}})[-/](?P<month>\d\d)[-/](?P<day>\d\d)[T ]{_TIME}{_SECONDS}"
    r"(?P<zone>Z| UTC| GMT| ?[+-]\d\d:?\d\d\b)?"
)
# The journal's and syslog's "Aug 16 21:15:49", and `dmesg -T`'s, which adds the year.
_NAMED_MONTH = re.compile(
    rf"(?P<month>[^\s\[>:]{{1,16}}) +(?P<day>\d\d?) {_TIME}{_SECONDS}(?: (?P<year>\d{{4}})(?=\]))?"
)
_MINUTE = re.compile(rf"\[ ?(?P<month>[^\]]{{1,16}}?) ?(?P<day>\d\d?) {_TIME}\]")  # dmesg -H
_UNIX = re.compile(r"(?<![\d.])(?P<seconds>[1-6]\d{9})\.(?P<fraction>\d{6})\b")
_TIME_OF_DAY = re.compile(rf"(?<![\d:]){_TIME}{_SECONDS}")
_DATE = re.compile(r"(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)")

# How each month's short name begins, in the languages where no other month's does. Any other name
# still tells one month from the next, and only cannot be set against a recording.
_MONTH_NAMES = (
    "jan ene gen led sty янв oca",
    "feb fev fév úno lut фев şub",
    "mar mär mrt bře мар",
    "apr abr avr dub kwi апр nis",
    "may mai mag mei maj kvě мая май",
    "jun juin giu čen cze июн haz",
    "jul juil lug čec июл tem",
    "aug ago aoû srp sie авг ağu",
    "sep set zář wrz сен eyl",
    "oct okt ott out říj paź окт eki",
    "nov ноя kas",
    "dec dez déc dic des pro gru дек ara",
)
_MONTHS = {name: n for n, names in enumerate(_MONTH_NAMES, 1) for name in names.split()}


@attrs.frozen
class WallTime:
    """A date and time as a log wrote it. `zone_ns` is the offset from UTC, where it gave one."""

    text: str
    year: int | None
    month: str
    day: int
    of_day_ns: int
    zone_ns: int | None = None

    @property
    def month_number(self) -> int | None:
        """The month from 1 to 12, if its name is one that we know."""
        digits = re.match(r"[0-9]{1,2}", self.month)  # also "8月" and "8월"
        if digits:
            return int(digits[0])
        name = self.month.lower()
        return _MONTHS.get(name[:4]) or _MONTHS.get(name[:3])

    def day_number(self, year: int | None = None) -> int | None:
        """Return the days since 1970. `year` is for a date that has none of its own."""
        year = self.year or year
        if year is None or year not in _YEARS:
            return None
        try:
            return datetime.date(year, self.month_number or 0, self.day).toordinal() - _EPOCH
        except ValueError:
            return None

    @property
    def unix_ns(self) -> int | None:
        """The moment, if the log gave the year and the zone."""
        days = self.day_number()
        if days is None or self.zone_ns is None:
            return None
        return days * DAY_NS + self.of_day_ns - self.zone_ns

    def in_local_zone(self, year: int | None = None) -> int | None:
        """Return the moment, taking a missing zone to be this machine's. That is a guess."""
        days = self.day_number(year)
        if days is None or self.zone_ns is not None:
            return self.unix_ns
        seconds, fraction_ns = divmod(self.of_day_ns, SECOND_NS)
        naive = datetime.datetime(1970, 1, 1) + datetime.timedelta(days, seconds)
        return int(naive.timestamp()) * SECOND_NS + fraction_ns

    def days_after(self, earlier: "WallTime") -> int:
        """Return how many days later this date is. Without years, the count may be a day out."""
        if (self.year, self.month) == (earlier.year, earlier.month):
            return self.day - earlier.day
        ours, theirs = self.day_number(_LEAP_YEAR), earlier.day_number(_LEAP_YEAR)
        if ours is None or theirs is None:
            return max(30 - earlier.day, 0) + self.day  # take it for the next month
        if self.year and earlier.year:
            return ours - theirs
        is_new_year = ours < theirs - 31
        return ours - theirs + (366 if is_new_year else 0)

    def ns_after(self, earlier: "WallTime") -> int:
        """Return how much later this is than another time of the same log."""
        zones_ns = (self.zone_ns or 0) - (earlier.zone_ns or 0)
        return self.days_after(earlier) * DAY_NS + self.of_day_ns - earlier.of_day_ns - zones_ns


def find_wall_time(prefix: str) -> WallTime | None:
    """Return the date and time in what a logger put before a line."""
    found = _ISO.search(prefix) or _NAMED_MONTH.search(prefix) or _MINUTE.search(prefix)
    if found:
        fields = found.groupdict()
        return WallTime(
            text=found[0].strip("[] "),
            year=int(fields["year"]) if fields.get("year") else None,
            month=fields["month"],
            day=int(fields["day"]),
            of_day_ns=_of_day_ns(found),
            zone_ns=_zone_ns(fields.get("zone")),
        )
    found = _UNIX.search(prefix)
    return from_unix_ns(seconds_ns(found["seconds"], found["fraction"])) if found else None


def find_time_on(date_line: str, prefix: str) -> WallTime | None:
    """Return a prefix's bare time of day, on the date that an earlier line gave."""
    date, time = _DATE.search(date_line), _TIME_OF_DAY.search(prefix)
    if not date or not time:
        return None
    text = f"{date[0]} {time[0]}"
    return WallTime(text, int(date["year"]), date["month"], int(date["day"]), _of_day_ns(time))


def from_unix_ns(unix_ns: int) -> WallTime:
    """Return a moment as a date in UTC."""
    moment = datetime.datetime.fromtimestamp(unix_ns // SECOND_NS, datetime.UTC)
    text = moment.isoformat()
    return WallTime(text, moment.year, f"{moment.month:02}", moment.day, unix_ns % DAY_NS, 0)


def seconds_ns(seconds: str, fraction: str | None) -> int:
    """Return the nanoseconds in the digits before and after a decimal point."""
    return int(seconds) * SECOND_NS + int((fraction or "").ljust(9, "0"))


def _of_day_ns(found: re.Match[str]) -> int:
    fields = found.groupdict()
    whole_minutes_ns = int(fields["hour"]) * HOUR_NS + int(fields["minute"]) * MINUTE_NS
    return whole_minutes_ns + seconds_ns(fields.get("second") or "0", fields.get("fraction"))


def _zone_ns(zone: str | None) -> int | None:
    if zone is None:
        return None
    digits = re.sub(r"\D", "", zone) or "0000"
    offset_ns = int(digits[:2]) * HOUR_NS + int(digits[2:]) * MINUTE_NS
    return -offset_ns if "-" in zone else offset_ns
