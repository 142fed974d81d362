"""Text for people: units, and names from outside made harmless."""

import re

_DURATION_UNITS = {
    "ns": 1,
    "us": 10**3,
    "µs": 10**3,
    "ms": 10**6,
    "s": 10**9,
    "m": 60 * 10**9,
    "min": 60 * 10**9,
    "h": 3600 * 10**9,
    "d": 86400 * 10**9,
}
_QUANTITY = re.compile(r"\s*(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})\s*([a-zµ]*)\s*", re.ASCII)


def decode(raw: bytes) -> str:
    """Bytes from outside as valid Unicode. An invalid byte is spelled \\xNN."""
    return raw.decode("utf-8", "backslashreplace")


def printable(text: str) -> str:
    """`text` with everything that could move a cursor, break a line or reorder it spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def without_secrets(text: str) -> str:
    """`text` without the user and password of any URL in it, which may themselves hold an @."""
    return re.sub(r"\S+", _hide_credentials, text) if "@" in text else text


def _hide_credentials(word: re.Match[str]) -> str:
    scheme, _, rest = word[0].partition("://")
    return f"{scheme}://***{rest[rest.rindex('@') :]}" if "@" in rest else word[0]


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_duration(ns: float | None) -> str:
    """Such as "12.5 ms". What nobody measured is "?"."""
    if ns is None:
        return "?"
    for unit in "ns", "µs", "ms":
        if abs(ns) < 999.5 * _DURATION_UNITS[unit]:
            return f"{_three_digits(ns / _DURATION_UNITS[unit])} {unit}"
    return f"{_three_digits(ns / 1e9)} s" if ns < 1e12 else f"{ns / 1e9:,.0f} s"


def format_size(size_bytes: float | None) -> str:
    """Such as "2 MiB". What nobody measured is "?"."""
    if size_bytes is None:
        return "?"
    for unit in "B", "KiB", "MiB", "GiB", "TiB":
        if abs(size_bytes) < 1024:
            return f"{_three_digits(size_bytes)} {unit}"
        size_bytes /= 1024
    return f"{_three_digits(size_bytes)} PiB"


def plural(count: int, noun: str, nouns: str | None = None) -> str:
    """Such as "1 stall" or "1,200 stalls"."""
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def parse_duration(text: str) -> int:
    """Nanoseconds from "250ms", "1.5s" or "2h". A bare number is seconds."""
    found = _QUANTITY.fullmatch(text.lower())
    if not found or (found[2] or "s") not in _DURATION_UNITS:
        raise ValueError(f"{text!r} is not a duration: write one like 250ms, 10s, 5m or 2h")
    return round(float(found[1]) * _DURATION_UNITS[found[2] or "s"])


def parse_size(text: str) -> int:
    """Bytes from "4096", "512K" or "2GiB". Every multiple is a power of 1024."""
    found = _QUANTITY.fullmatch(text.lower())
    unit = re.fullmatch(r"(?:([kmgt])i?)?b?", found[2]) if found else None
    if not found or not unit:
        raise ValueError(f"{text!r} is not a size: write one like 4096, 512K or 2G")
    return round(float(found[1]) * (1 << 10 * " kmgt".index(unit[1] or " ")))
