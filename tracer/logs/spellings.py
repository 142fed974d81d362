"""One line of dmesg, the journal, kern.log, /dev/kmsg or a job's stderr, taken apart.

The spelling is worked out for each line by itself, because pastes mix them. Whatever comes before
a known prefix is passed over: a quoting "> ", grep's file and line number, or dmesg's facility.
"""

import json
import re
from typing import Any

import attrs

from tracer.logs import patterns
from tracer.logs.lines import visible
from tracer.logs.patterns import Message
from tracer.logs.stamps import WallTime, find_wall_time, from_unix_ns, seconds_ns
from tracer.text import MICROSECOND_NS, decode

_MAX_PREFIX = 200

_KMSG = re.compile(r"(?<![\w,.])(\d{1,4}),\d{1,18},(\d{1,15}),[^;\s]{1,64};")
_KMSG_ESCAPE = re.compile(r"\\x([0-7][0-9a-f])")
_SYSLOG_TAG = re.compile(r"(?:^| )kernel(?:\[\d+\])?: ?")
_OTHER_TAG = re.compile(r"\S\[\d+\]: ")
# Seconds since boot, or with a plus sign since the line before. Some locales write a comma.
_SECONDS = re.compile(
    r"(?:<(?P<priority>\d{1,3})>)?\[ *(?P<plus>\+)?(?P<seconds>\d{1,9})[.,](?P<fraction>\d{6})"
    r"(?: *< *[\d.,]+>)?\](?: ?\[ *[TC]\d+\])? ?"
)
_DMESG_DATE = re.compile(
    r"\[[^\]\[]{1,40}\d \d\d:\d\d(?::\d\d \d{4})?\] ?"
    r"|\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d,\d{6}[+-]\d\d:?\d\d "
)
_LEVELS = ("emerg", "alert", "crit", "err", "warn", "notice", "info", "debug")
_DMESG_LEVEL = re.compile(rf"kern *:({'|'.join(_LEVELS)}) *: ")
_HOST_AT_END = re.compile(r"[\d\]A-Z] (\w[\w.-]{0,100})$")
_HOST_AT_START = re.compile(r"([A-Za-z][\w.-]{0,100}): $")  # as pdsh and clush put it
_PASTE_MARKS = re.compile(r"(?:\s*>)* ?(?:(?:[\w./-]+[:-])?\d+[:-](?!\d)|\s*\d+\t)?")
_DRIVER_PREFIX = re.compile(r"amdgpu(?: [0-9a-f]{4}:|: )|\[drm[:\]]")
_PRETTY_MESSAGE = re.compile(r'\s*"MESSAGE" ?: ?(".*"),?')
_BOOT_MARK = re.compile(r"-- (?:Boot [0-9a-f]{32}|Reboot) --")
_RUNTIME_START = re.compile(
    r"Memory access fault|HW Exception|(?:Queue (?:\w{1,18} )?)?aborting with|Kernel Name: "
)
_RUNTIME_END = re.compile(r"\.|: .{0,160}?code: 0x[0-9a-f]{1,8}")
_LOGGER_LEVEL = re.compile(r"\b(?:DEBUG|INFO|WARN|WARNING|ERROR)\b")
# A time zone, or a part of the time.
_NOT_A_HOST = re.compile(r"UTC|MSK|[A-Z]{2,4}T|\d+(?:\.\d+){0,2}")


@attrs.define(kw_only=True)
class Line:
    """One line without its prefix, and what the prefix said.

    `origin` is "kernel" where the prefix shows that, "runtime" for the ROCm runtime, "bare" for a
    line that may be anybody's, and "boot" for the journal's mark between two boots. `boot_ns`
    counts from boot, and `delta_ns` from the line before.
    """

    origin: str
    text: str = ""
    level: int | None = None
    host: str | None = None
    boot_id: str | None = None
    boot_ns: int | None = None
    delta_ns: int | None = None
    wall: WallTime | None = None
    message: Message | None = None
    is_kept: bool = False


def parse(raw: bytes) -> Line | None:
    """Return a line taken apart, or None if it is clearly another program's."""
    text = decode(visible(raw)).rstrip()
    pretty = _PRETTY_MESSAGE.fullmatch(text)
    if pretty:  # the entry's other fields are on other lines, so its time is not used
        line = _from_text(_unquoted(pretty[1]))
    elif text.startswith("{") and '"MESSAGE"' in text:
        line = _from_json(text)
    else:
        line = _from_text(text)
    if line is None:
        return None
    line.text = line.text[: patterns.MAX_TEXT]
    if line.origin == "runtime":
        line.message = patterns.match_runtime(line.text)
        if line.message is None:
            return None
        # Other output of the job may share the line, and is none of our business.
        rest = _RUNTIME_END.match(line.text, line.message.end)
        line.text = line.text[: rest.end() if rest else line.message.end]
        return line
    line.message = patterns.match(line.text)
    return line


def _from_text(text: str) -> Line | None:
    text = text[: _MAX_PREFIX + patterns.MAX_TEXT]
    line = _from_kmsg(text) or _from_syslog(text)
    if line:
        return line
    start = _RUNTIME_START.search(text)
    if start:
        prefix = text[: start.start()]
        wall = find_wall_time(prefix)
        return Line(origin="runtime", text=text[start.start() :], wall=wall, host=_tagged(prefix))
    mark = _BOOT_MARK.search(text, 0, _MAX_PREFIX)
    if mark:
        return Line(origin="boot")
    if _OTHER_TAG.search(text, 0, _MAX_PREFIX) and not _DRIVER_PREFIX.match(text):
        line = _from_dmesg(text)
        is_foreign = line is None or re.match(r"\S+ \S+\[\d+\]: ", line.text)
        return None if is_foreign else line
    return _from_dmesg(text) or _from_bare(text)


def _from_kmsg(text: str) -> Line | None:
    found = _KMSG.search(text, 0, _MAX_PREFIX // 2)
    if not found:
        return None
    message = _KMSG_ESCAPE.sub(lambda code: chr(int(code[1], 16)), text[found.end() :])
    boot_ns = int(found[2]) * MICROSECOND_NS
    return Line(origin="kernel", text=message, level=int(found[1]) & 7, boot_ns=boot_ns)


def _from_syslog(text: str) -> Line | None:
    tag = _SYSLOG_TAG.search(text, 0, _MAX_PREFIX)
    if not tag:
        return None
    prefix = text[: tag.start()]
    if _OTHER_TAG.search(prefix + " ") or _LOGGER_LEVEL.search(prefix):
        return None  # another program's line that happens to hold the word
    line = Line(origin="kernel", text=text[tag.end() :], wall=find_wall_time(prefix))
    monotonic = _SECONDS.search(prefix)
    if line.wall is None and monotonic is None:
        line.origin = "bare"
        return line if _PASTE_MARKS.fullmatch(prefix) or " " not in prefix else None
    if monotonic and prefix[monotonic.end() :].count(" "):
        return None  # a line of dmesg that happens to hold the word
    line.host = _host(prefix)
    own = _SECONDS.match(line.text)
    if own:
        line.text = line.text[own.end() :]
    seconds = own or monotonic
    if seconds:
        line.boot_ns = seconds_ns(seconds["seconds"], seconds["fraction"])
    return line


def _host(prefix: str) -> str | None:
    """Return the word after the time in a syslog prefix, unless it is the time's own zone."""
    found = _HOST_AT_END.search(prefix)
    if not found or _NOT_A_HOST.fullmatch(found[1]):
        return None
    return found[1]


def _tagged(prefix: str) -> str | None:
    """Return the host of a journal line that a program wrote, such as "... node1 app[7]: "."""
    tag = re.search(r" [^\s\[]+\[\d+\]: ", prefix)
    return _host(prefix[: tag.start()]) if tag else None


def _from_dmesg(text: str) -> Line | None:
    seconds = _SECONDS.search(text, 0, _MAX_PREFIX)
    date = _DMESG_DATE.search(text, 0, seconds.start() + 1 if seconds else _MAX_PREFIX)
    found = date or seconds
    if not found:
        return None
    before = text[: found.start()]
    line = Line(origin="kernel", text=text[found.end() :])
    level, host = _DMESG_LEVEL.search(before), _HOST_AT_START.match(before)
    if level:
        line.level = _LEVELS.index(level[1])
    if host:
        line.host = host[1]
    if date:
        line.wall = find_wall_time(date[0])
        return line if line.wall else None
    if found["priority"]:
        line.level = int(found["priority"]) & 7
    if found["plus"]:
        line.delta_ns = seconds_ns(found["seconds"], found["fraction"])
    else:
        line.boot_ns = seconds_ns(found["seconds"], found["fraction"])
    return line


def _from_bare(text: str) -> Line:
    marks = _PASTE_MARKS.match(text)
    assert marks, "every mark is optional"
    rest = text[marks.end() :]
    driver = _DRIVER_PREFIX.search(text, 0, _MAX_PREFIX)
    if driver and driver.start() > marks.end() and not patterns.match(rest):
        # The prefix is one that we do not know, or a paste has cut into it.
        wall = find_wall_time(text[: driver.start()])
        if patterns.match(text[driver.start() :]):
            return Line(origin="bare", text=text[driver.start() :], wall=wall)
    return Line(origin="bare", text=rest)


def _from_json(text: str) -> Line | None:
    try:
        entry, _ = json.JSONDecoder().raw_decode(text)  # a comma may follow
    except (ValueError, RecursionError):
        return None
    message = entry.get("MESSAGE")
    if isinstance(message, list):  # the journal's spelling of text that is not printable
        message = decode(bytes(byte & 255 for byte in message if isinstance(byte, int)))
    if not isinstance(message, str):
        return None
    message = decode(message.encode(errors="backslashreplace"))
    if "kernel" in (entry.get("_TRANSPORT"), entry.get("SYSLOG_IDENTIFIER")):
        line = Line(origin="kernel", text=message)
    else:
        start = _RUNTIME_START.search(message)
        if not start:
            return None
        line = Line(origin="runtime", text=message[start.start() :])
    line.host, line.boot_id = _word(entry, "_HOSTNAME"), _word(entry, "_BOOT_ID")
    priority, unix_us = _number(entry, "PRIORITY"), _number(entry, "__REALTIME_TIMESTAMP")
    boot_us = _number(entry, "__MONOTONIC_TIMESTAMP")
    line.level = None if priority is None else priority & 7
    line.wall = None if unix_us is None else from_unix_ns(unix_us * MICROSECOND_NS)
    line.boot_ns = None if boot_us is None else boot_us * MICROSECOND_NS
    return line


def _unquoted(string: str) -> str:
    try:
        return decode(json.loads(string).encode(errors="backslashreplace"))
    except ValueError:
        return string


def _word(entry: dict[str, Any], name: str) -> str | None:
    value = entry.get(name)
    return value if isinstance(value, str) and re.fullmatch(r"[\w.-]{1,100}", value) else None


def _number(entry: dict[str, Any], name: str) -> int | None:
    value = entry.get(name)
    is_number = isinstance(value, str) and re.fullmatch(r"[1-6]?[0-9]{1,15}", value)
    return int(entry[name]) if is_number else None
