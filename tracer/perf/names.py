"""Event names as perf spells them. Nothing is opened here.

A name that is malformed is a ValueError. One that this machine lacks is an UnavailableError.

    list   = item, item, ...
    item   = event | {event, event, ...}[:modifiers][/rate]
    event  = word[/terms/][:modifiers][/rate]
    rate   = a period, or a frequency that ends in Hz

A word is a built-in event, a raw code, subsystem:tracepoint, a PMU, or one of a PMU's events.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from tracer.errors import UnavailableError
from tracer.perf import events, iommu, pmus, syscall, tracepoints
from tracer.perf.events import Event, Group

MAX_EVENTS = 512
MAX_NAME_LENGTH = 32_768

_LEVELS = {"u": syscall.EXCLUDE_USER, "k": syscall.EXCLUDE_KERNEL, "h": syscall.EXCLUDE_HV}
_SIDES = {"H": syscall.EXCLUDE_HOST, "G": syscall.EXCLUDE_GUEST}
_SWITCHES = {"D": syscall.PINNED, "e": syscall.EXCLUSIVE, "I": syscall.EXCLUDE_IDLE}
_MODIFIERS = "ukhGHIDep"

_RATE = r"(?:(?:/|(?<=/))(?P<rate>[0-9]{1,19})(?P<hz>[Hh][Zz])?)?"
# Slashes hold terms unless a number follows the first: that is a period, as in page-faults/1.
_EVENT = re.compile(
    r"\s*(?P<name>(?P<word>[\w.*?-]+(?::[\w.*?-]+)?)"
    r"(?:/(?![0-9]+(?:[Hh][Zz])?\s*(?:[,}]|$))(?P<terms>(?:'[^']*'|[^/{}'])*+)/)?"
    rf"(?::?(?P<modifiers>[A-Za-z]+))?){_RATE}\s*",
    re.ASCII,
)
_GROUP_START = re.compile(r"\s*\w*\{", re.ASCII)
_GROUP_END = re.compile(rf"\}}(?::(?P<modifiers>[A-Za-z]+))?{_RATE}\s*", re.ASCII)


def parse(names: str | Iterable[str], *, sampling: bool = False) -> list[Group]:
    """Return the groups that these names or comma lists stand for. Each event's name is unique."""
    groups: dict[Group, None] = {}
    count = 0
    for text in [names] if isinstance(names, str) else names:
        if not isinstance(text, str):
            raise TypeError(f"an event's name is text such as 'page-faults', not {text!r}")
        if len(text) > MAX_NAME_LENGTH:
            raise ValueError(f"a list of events may have at most {MAX_NAME_LENGTH:,} characters")
        for group in _parse_list(" ".join(text.split())):
            groups[group] = None
            count = _checked_count(count + len(group))
    if not groups:
        raise ValueError("name at least one event, such as page-faults")
    for group in groups:
        _check(group, sampling)
    return _number_repeats(groups)


def _checked_count(count: int) -> int:
    if count > MAX_EVENTS:
        raise ValueError(f"that is more than {MAX_EVENTS} events: name fewer")
    return count


def _malformed(text: str, at: int) -> ValueError:
    where = f"at {text[at : at + 20]!r}" if text[at:].strip() else "at its end"
    return ValueError(
        f"cannot read the event name {text[:80]!r} {where}: write one like page-faults, cycles:u, "
        "msr/tsc/, sched:sched_switch or {cycles,instructions}"
    )


def _parse_list(text: str) -> Iterator[Group]:
    if not text.isprintable():
        first_bad = next(at for at, letter in enumerate(text) if not letter.isprintable())
        raise _malformed(text, first_bad)
    at = 0
    while True:
        start = _GROUP_START.match(text, at)
        if start:
            members, at = _parse_group(text, start.end())
            yield from _split_by_device(members)
        else:
            found, at = _parse_event(text, at)
            yield from ((event,) for event in found)
        if at == len(text):
            return
        if text[at] != ",":
            raise _malformed(text, at)
        at += 1


def _parse_group(text: str, at: int) -> tuple[list[Event], int]:
    # The modifiers after the brace are every member's.
    end = _GROUP_END.search(text, at)
    if not end:
        raise _malformed(text, len(text))
    members: list[Event] = []
    while True:
        found, at = _parse_event(text, at, end["modifiers"] or "")
        members += (_with_rate(event, end["rate"], end["hz"]) for event in found)
        _checked_count(len(members))
        if at == end.start():
            return members, end.end()
        if text[at : at + 1] != ",":
            raise _malformed(text, at)
        at += 1


def _split_by_device(members: list[Event]) -> Iterator[Group]:
    """The kernel groups one PMU's events, so {amd_iommu/a/,amd_iommu/b/} is a group on each."""
    if len({event.machine_wide for event in members}) > 1:
        raise ValueError("a group cannot mix a device's events with a process's: name them apart")
    parts: dict[str, list[Event]] = {}
    for event in members:
        parts.setdefault(event.pmu if event.machine_wide else "", []).append(event)
    leader_only = syscall.PINNED | syscall.EXCLUSIVE
    for leader, *others in parts.values():
        for event in others:
            leader = leader._replace(flags=leader.flags | event.flags & leader_only)
        yield leader, *(event._replace(flags=event.flags & ~leader_only) for event in others)


def _parse_event(text: str, at: int, shared: str = "") -> tuple[list[Event], int]:
    """Return the events that one name stands for, and where it ends.

    `shared` are the modifiers of the group that it is in.
    """
    found = _EVENT.match(text, at)
    if not found:
        raise _malformed(text, at)
    if text[found.end() : found.end() + 1] not in ("", ",", "}"):
        raise _malformed(text, found.end())
    word, modifiers = found["word"], found["modifiers"] or ""
    first, _, second = word.partition(":")
    # In "cycles:u" the colon begins modifiers, and in "sched:sched_switch" it does not.
    if second and (not second.strip(_MODIFIERS) or _plain(first)):
        word, modifiers = first, second + modifiers
    terms = pmus.parse_terms(found["terms"] or "")
    ours = {term: value for term, value in terms if term in ("name", "period", "freq")}
    terms = [(term, value) for term, value in terms if term not in ours]
    resolved = []
    for event in _resolve(word, None if found["terms"] is None else terms):
        separator = "" if event.name.endswith("/") or not modifiers + shared else ":"
        name = ours.get("name") or event.name + separator + modifiers + shared
        event = _with_modifiers(event._replace(name=name), modifiers + shared)
        event = _with_rate(event, found["rate"], found["hz"])
        event = _with_rate(event, ours.get("period"), None)
        event = _with_rate(event, ours.get("freq"), "Hz")
        resolved.append(event)
    return resolved, found.end()


def _plain(word: str) -> Event | None:
    """Return the raw or built-in event that a word names, if it names one."""
    raw = re.fullmatch(r"r(?:0x)?([0-9a-fA-F]{1,16})", word)
    if raw:
        return Event(word, events.RAW, int(raw[1], 16))
    return events.built_in(word)


def _resolve(word: str, terms: pmus.Terms | None) -> list[Event]:
    plain = _plain(word)
    if terms and (plain or ":" in word):
        raise ValueError(f"{word} takes the terms name, period and freq, not {terms[0][0]!r}")
    if plain:
        return [plain]
    if ":" in word:
        return tracepoints.find(word)
    if terms is not None and word in pmus.pmu_names():
        return _on_pmus(pmus.find(word), terms)
    # A PMU's event may go by its bare name.
    owners = [pmu for pmu in map(pmus.Pmu, pmus.pmu_names()) if pmu.named(word)]
    if owners:
        found = _on_pmus(owners, [(word, None), *(terms or [])])
        if len(found) == 1 and not terms:
            return [found[0]._replace(name=word)]
        return found
    if terms is not None:
        return _on_pmus(pmus.find(word), terms)
    raise events.unknown("event", word, _all_names())


def _on_pmus(chosen: list[pmus.Pmu], terms: pmus.Terms) -> list[Event]:
    spelled = ",".join(term if value is None else f"{term}={value}" for term, value in terms)
    if "gpu" in dict(terms):
        pmu, narrowing = iommu.narrow(chosen, dict(terms)["gpu"] or "")
        chosen, terms = [pmu], [term for term in terms if term[0] != "gpu"] + narrowing
    # Of several PMUs, such as GPUs of two models, only some may have the event.
    words = [term for term, value in terms if value is None]
    chosen = [pmu for pmu in chosen if any(map(pmu.named, words))] or chosen
    return [pmu.event(f"{pmu.name}/{spelled}/", terms) for pmu in chosen]


def _all_names() -> list[str]:
    names = events.software_names() + events.hardware_names()
    for pmu in map(pmus.Pmu, pmus.pmu_names()):
        names += (f"{pmu.name}/{event}/" for event in pmu.events)
    with contextlib.suppress(UnavailableError):
        names += tracepoints.names()
    return names


def _with_modifiers(event: Event, modifiers: str) -> Event:
    if modifiers.strip(_MODIFIERS) or modifiers.count("p") > 3:
        raise ValueError(
            f"cannot read the modifiers of {event.name[:80]!r}: "
            f"use {', '.join(_MODIFIERS[:-1])} and up to three of p"
        )
    flags = syscall.PRECISE * modifiers.count("p")
    flags |= sum(bit for letter, bit in _SWITCHES.items() if letter in modifiers)
    # Naming some of a family leaves out its others.
    for family in _LEVELS, _SIDES:
        if family.keys() & set(modifiers):
            flags |= sum(bit for letter, bit in family.items() if letter not in modifiers)
    return event._replace(flags=flags, has_levels=bool(_LEVELS.keys() & set(modifiers)))


def _with_rate(event: Event, text: str | None, hz: str | None) -> Event:
    if text is None:
        return event
    rate = pmus.parse_number("a period or frequency", text)
    if not 0 < rate < 1 << 63:
        raise ValueError(f"{event.name} needs a period or frequency from 1 to 2**63 - 1")
    return event._replace(period=None if hz else rate, frequency_hz=rate if hz else None)


def _check(group: Group, sampling: bool) -> None:
    for event in group:
        is_amd = pmus.IOMMU.fullmatch(event.pmu) or pmus.AMDGPU.fullmatch(event.pmu)
        if is_amd and sampling:
            raise ValueError(f"{event.name} can be counted but not sampled: use -e, or Counters")
        if is_amd and event.flags & ~(syscall.PINNED | syscall.EXCLUSIVE):
            raise ValueError(
                f"{event.name} counts a device, so it takes only the modifiers D and e"
            )
        if not sampling and (event.period or event.frequency_hz):
            raise ValueError(f"a counter has no period: to sample {event.name}, use --sample")


def _number_repeats(groups: Iterable[Group]) -> list[Group]:
    """An event that is in two groups is "cycles" in the first and "cycles#2" in the second."""
    seen = Counter[str]()

    def rename(event: Event) -> Event:
        name = event.name
        while seen[name]:
            seen[event.name] += 1
            name = f"{event.name}#{seen[event.name]}"
        seen[name] += 1
        return event._replace(name=name)

    return [tuple(map(rename, group)) for group in groups]
