"""Text for people: units, dates, and names from outside made harmless."""

import datetime
import re

MICROSECOND_NS = 10**3
MILLISECOND_NS = 10**6
SECOND_NS = 10**9
MINUTE_NS = 60 * SECOND_NS
HOUR_NS = 60 * MINUTE_NS
DAY_NS = 24 * HOUR_NS

# The units that durations are printed in, each with the length from which the next takes over.
# Seconds last longer than the others, because "738 s" is how people compare stalls.
_PRINTED_UNITS = (
    ("ns", 1, 999.5),
    ("µs", MICROSECOND_NS, 999.5),
    ("ms", MILLISECOND_NS, 999.5),
    ("s", SECOND_NS, 999.5),
    ("min", MINUTE_NS, 59.95),
    ("h", HOUR_NS, 23.95),
)
_UNIT_SPELLINGS = {
    1: "ns nsec nsecs nanosecond nanoseconds",
    MICROSECOND_NS: "us µs \N{GREEK SMALL LETTER MU}s usec usecs microsecond microseconds",
    MILLISECOND_NS: "ms msec msecs millisecond milliseconds",
    SECOND_NS: "s sec secs second seconds",
    MINUTE_NS: "m min mins minute minutes",
    HOUR_NS: "h hr hrs hour hours",
    DAY_NS: "d day days",
    7 * DAY_NS: "w wk wks week weeks",
}
_TYPED_UNITS = {word: ns for ns, words in _UNIT_SPELLINGS.items() for word in words.split()}
_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_SIZE_FACTORS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
# A number and its unit. Commas may group thousands, as they do in what we print.
_QUANTITY = re.compile(
    r"""\s*
    (?P<number>
        (?: [1-9][0-9]{0,2} (?:,[0-9]{3}){1,5} | [0-9]{1,18} ) (?:\.[0-9]{0,18})?
        | \.[0-9]{1,18}
    )
    \s* (?P<unit>[^\W\d_]*) \s*""",
    re.VERBOSE,
)


def decode(raw: bytes) -> str:
    """Turn bytes from outside into valid Unicode. An invalid byte is spelled \\xNN."""
    return raw.decode("utf-8", "backslashreplace")


def printable(text: str) -> str:
    """Spell out every character that could move a cursor, break a line or reorder it."""
    if text.isprintable():
        return text
    return "".join(map(_printable_character, text))


def _printable_character(character: str) -> str:
    if character.isprintable():
        return character
    return ascii(character).strip("'")


def _three_digits(value: float) -> str:
    if abs(value) >= 100:
        return f"{value:.0f}"
    return f"{value:.3g}"


def format_duration(ns: float | None) -> str:
    """Spell a duration with three digits, such as "12.5 ms" or "7 d". None is "?"."""
    if ns is None:
        return "?"
    for unit, unit_ns, limit in _PRINTED_UNITS:
        if abs(ns) < limit * unit_ns:
            return f"{_three_digits(ns / unit_ns)} {unit}"
    return f"{_three_digits(ns / DAY_NS)} d"


def format_size(size_bytes: float | None) -> str:
    """Spell a size with three digits, such as "2 MiB". None is "?"."""
    if size_bytes is None:
        return "?"
    for unit in _SIZE_UNITS:
        if abs(size_bytes) < 1024:
            return f"{_three_digits(size_bytes)} {unit}"
        size_bytes /= 1024
    return f"{_three_digits(size_bytes)} PiB"


def format_share(part: float | None, whole: float | None = 1) -> str:
    """Spell `part` as a percentage of `whole`, such as "8.5%" or "50%". An unknown one is "?".

    A share never reads as more than 100%, nor as 0% unless it is exactly that.
    """
    if part is None or whole is None or whole <= 0:
        return "?"
    percent = min(100 * part / whole, 100)
    if percent == 0:
        return "0%"
    if 0 < percent < 0.1:
        return "<0.1%"
    if percent < 9.95:
        return f"{percent:.1f}%"
    return f"{percent:.0f}%"


def local_time(unix_ns: int | None) -> datetime.datetime | None:
    """Return that moment in the local time zone, or None if it is unknown or out of range."""
    if unix_ns is None:
        return None
    seconds, rest_ns = divmod(unix_ns, SECOND_NS)
    try:
        moment = datetime.datetime.fromtimestamp(seconds, datetime.UTC).astimezone()
    except (OverflowError, ValueError, OSError):
        return None
    return moment.replace(microsecond=rest_ns // MICROSECOND_NS)


def format_date(unix_ns: int | None) -> str | None:
    """Spell a moment in local time, such as "2026-03-01 04:30:00 CET". None stays None."""
    moment = local_time(unix_ns)
    if moment is None:
        return None
    return moment.strftime("%Y-%m-%d %H:%M:%S %Z")


def plural(count: int, noun: str, nouns: str | None = None) -> str:
    """Spell a count with its noun, such as "1 stall" or "1,200 stalls".

    `nouns` is the plural, where that is not `noun` with an s.
    """
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {nouns or noun + 's'}"


def parse_duration(text: str) -> int:
    """Return the nanoseconds in "250ms", "10sec" or "1h30m". A bare number is seconds.

    Raises ValueError for anything else, such as "1h30", whose second unit would be a guess.
    """
    problem = ValueError(f"{text!r} is not a duration: write one like 250ms, 10s, 5m or 1h30m")
    lowered = text.lower()
    bare = _QUANTITY.fullmatch(lowered)
    if bare and not bare["unit"]:
        return round(_number(bare) * SECOND_NS)

    total_ns = 0
    position = 0
    previous_unit_ns = None
    while position < len(lowered) or previous_unit_ns is None:
        part = _QUANTITY.match(lowered, position)
        if part is None or part["unit"] not in _TYPED_UNITS:
            raise problem
        unit_ns = _TYPED_UNITS[part["unit"]]
        if previous_unit_ns is not None and unit_ns >= previous_unit_ns:
            raise problem
        total_ns += round(_number(part) * unit_ns)
        position = part.end()
        previous_unit_ns = unit_ns
    return total_ns


def parse_size(text: str) -> int:
    """Return the bytes in "4096", "512K" or "2GiB". Every multiple is a power of 1024."""
    quantity = _QUANTITY.fullmatch(text.lower())
    if quantity:
        unit = re.fullmatch(r"(?:([kmgt])i?)?b?", quantity["unit"])
        if unit:
            return round(_number(quantity) * _SIZE_FACTORS[unit[1] or ""])
    raise ValueError(f"{text!r} is not a size: write one like 4096, 512K or 2G")


def _number(quantity: re.Match[str]) -> float:
    return float(quantity["number"].replace(",", ""))
