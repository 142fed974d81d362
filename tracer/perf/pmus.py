"""The PMUs that sysfs describes: their types, terms, named events and CPUs."""

import contextlib
import fnmatch
import math
import os
import re
from pathlib import Path

from tracer.errors import UnavailableError, from_os_error
from tracer.perf.events import Event, unknown
from tracer.text import decode

SYSFS = Path("/sys")
MAX_CPUS = 1 << 16

CONFIGS = ("config", "config1", "config2", "config3")
IOMMU = re.compile(r"amd_iommu(?:_(\d+))?")
AMDGPU = re.compile(r"amdgpu(?:_df)?_(\d+)")
# The data fabric's counters, which amdgpu_N and amdgpu_df_N share. Sysfs does not give the number.
AMDGPU_COUNTERS = 4

# A term without a value has None.
Terms = list[tuple[str, str | None]]
_RANGES = re.compile(r"\d{1,5}(-\d{1,5})?(,\d{1,5}(-\d{1,5})?)*", re.ASCII)
_NUMBER = re.compile(r"0[xX][0-9a-fA-F]{1,32}|[0-9]{1,20}")


def read_text(path: Path) -> str | None:
    """Return a sysfs file's text, or None if there is no such file."""
    try:
        return decode(path.read_bytes()).strip()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise from_os_error(UnavailableError, f"cannot read {path}", error) from error


def list_folder(path: Path) -> list[str]:
    """Return a folder's names, with numbers in their natural order. An absent one is empty."""
    try:
        names = os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise from_os_error(UnavailableError, f"cannot list {path}", error) from error
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name))


def parse_ranges(text: str, limit: int) -> tuple[int, ...] | None:
    """Return the numbers in a list such as "1,6-10", or None unless all are below `limit`."""
    if not _RANGES.fullmatch(text):
        return None
    found: set[int] = set()
    for part in text.split(","):
        first, _, last = part.partition("-")
        if not int(first) <= int(last or first) < limit:
            return None
        found.update(range(int(first), int(last or first) + 1))
    return tuple(sorted(found))


def parse_number(term: str, text: str | None) -> int:
    """Return a term's value. A term that is given without one is 1."""
    if text is None:
        return 1
    if _NUMBER.fullmatch(text):
        number = int(text, 16 if text.lower().startswith("0x") else 10)
        if number < 1 << 64:
            return number
    raise ValueError(f"{term} needs a 64-bit number such as 12 or 0x1f, not {text[:40]!r}")


def parse_terms(text: str) -> Terms:
    """Split a list of terms such as "event=0x7,edge" into names and values."""
    terms: Terms = []
    for part in re.findall(r"(?:'[^']*'|[^,])+", text):
        term, equals, value = part.partition("=")
        terms.append((term.strip(), value.strip().strip("'") if equals else None))
    return terms


def online_cpus() -> tuple[int, ...]:
    listed = parse_ranges(read_text(SYSFS / "devices/system/cpu/online") or "", MAX_CPUS)
    return listed or tuple(range(os.cpu_count() or 1))


def pmu_names() -> list[str]:
    return list_folder(SYSFS / "bus/event_source/devices")


def find(pattern: str) -> list["Pmu"]:
    """Return the PMU of this name, or else all that match it as a pattern or as a stem."""
    names = pmu_names()
    if pattern in names:
        return [Pmu(pattern)]
    stem = re.compile(rf"(uncore_)?{re.escape(pattern)}(_?\d+)?")
    found = [name for name in names if stem.fullmatch(name) or fnmatch.fnmatchcase(name, pattern)]
    if found:
        return list(map(Pmu, found))
    step = "see kfd-tracer list"
    if IOMMU.fullmatch(pattern):
        step = "it needs an AMD IOMMU with counters, enabled in the firmware and not behind a VM"
    elif pattern.startswith("amdgpu"):
        step = "the driver has one only for Vega20 and Arcturus GPUs (MI50, MI60, MI100)"
    elif pattern == "cpu":
        step = "a virtual machine often has no hardware counters; use cpu-clock"
    family = [name for name in names if name.startswith("amdgpu") == pattern.startswith("amdgpu")]
    raise unknown("PMU", pattern, family, step)


def limit(pmu: str) -> int | None:
    """Return how many of a PMU's counters can run at once, where that is known."""
    return AMDGPU_COUNTERS if AMDGPU.fullmatch(pmu) else None


class Pmu:
    """One folder of /sys/bus/event_source/devices."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = SYSFS / "bus/event_source/devices" / name
        self.terms = list_folder(self._folder / "format")
        # A file with a dotted suffix says something about the event before the dot.
        self.events = [event for event in list_folder(self._folder / "events") if "." not in event]
        mask = self._cpus("cpumask")
        if not mask and (AMDGPU.fullmatch(name) or IOMMU.fullmatch(name)):
            # amdgpu has no cpumask, but every CPU would count the same device again.
            mask = online_cpus()[:1]
        self.machine_wide = bool(mask)
        self.cpus = mask or self._cpus("cpus")

    def _cpus(self, file: str) -> tuple[int, ...] | None:
        return parse_ranges(read_text(self._folder / file) or "", MAX_CPUS)

    def _unreadable(self, file: str) -> UnavailableError:
        return UnavailableError(
            f"cannot make sense of {self._folder / file}",
            remedy=f"give the raw code instead, as in {self.name}/config=0x1/",
        )

    def named(self, name: str) -> str | None:
        """Return this PMU's spelling of an event, whose case does not matter."""
        return next((event for event in self.events if event.lower() == name.lower()), None)

    def _place(self, term: str, text: str | None) -> tuple[str, int]:
        """Return the field that a term lives in, and its value spread over its bits there."""
        number = parse_number(term, text)
        if term in CONFIGS:
            return term, number
        if term not in self.terms:
            what = "event or term" if text is None else "term"
            known = self.terms if text is not None else self.events + self.terms
            step = f"its terms are {', '.join(self.terms or CONFIGS)}; see kfd-tracer list --all"
            raise unknown(f"{self.name} {what}", term, known, step)
        field, _, ranges = (read_text(self._folder / "format" / term) or "").partition(":")
        bits = parse_ranges(ranges, 64)
        if field not in CONFIGS or not bits:
            raise self._unreadable(f"format/{term}")
        if number >> len(bits):
            most = (1 << len(bits)) - 1
            raise ValueError(f"{term}={text} is too large for {self.name}: the most is {most:#x}")
        return field, sum((number >> place & 1) << bit for place, bit in enumerate(bits))

    def _expand(self, terms: Terms) -> tuple[Terms, str | None]:
        """Replace the name of an event among the terms by its own terms. Return its name too."""
        given: Terms = []
        own: Terms = []
        event = None
        for term, text in terms:
            # An event is named by a bare word, or as event=WORD.
            word = term if text is None else None
            if term == "event":
                word = text
            found = self.named(word) if word and word not in self.terms else None
            if found:
                if event:
                    raise ValueError(f"{event} and {found} are two events: give each its own name")
                event = found
                own = parse_terms(read_text(self._folder / "events" / found) or "")
            elif text is None and term not in self.terms and re.fullmatch(r"r(0x)?[0-9a-f]+", term):
                given.append(("config", "0x" + term[1:].removeprefix("0x")))
            else:
                given.append((term, text))
        for term, text in own:
            if text == "?" and term not in dict(given):
                raise ValueError(f"{event} needs a value: write {self.name}/{event},{term}=N/")
        own = [(term, text) for term, text in own if text != "?" and term not in ("period", "freq")]
        return own + given, event

    def event(self, name: str, terms: Terms) -> Event:
        """Build the event for some terms. As in perf, terms that overlap add their bits."""
        terms, event = self._expand(terms)
        whole, configs = {}, dict.fromkeys(CONFIGS, 0)
        for term, text in terms:
            field, bits = self._place(term, text)
            if term in CONFIGS:
                whole[field] = bits
            else:
                configs[field] |= bits
        number = read_text(self._folder / "type") or ""
        if not re.fullmatch(r"[0-9]{1,9}", number):
            raise UnavailableError(
                f"{self._folder / 'type'} gives no number", remedy="choose another PMU"
            )
        config, config1, config2, config3 = (configs[f] | whole.get(f, 0) for f in CONFIGS)
        return Event(
            name,
            int(number),
            config,
            config1,
            config2,
            config3,
            pmu=self.name,
            machine_wide=self.machine_wide,
            cpus=self.cpus,
            scale=self._scale(event) if event else None,
            unit=(read_text(self._folder / "events" / f"{event}.unit") or None) if event else None,
        )

    def _scale(self, event: str) -> float | None:
        text = read_text(self._folder / "events" / f"{event}.scale")
        if not text:
            return None
        with contextlib.suppress(ValueError):
            scale = float(text)
            if math.isfinite(scale):
                return scale
        raise self._unreadable(f"events/{event}.scale")
