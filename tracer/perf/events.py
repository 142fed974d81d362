"""What a name stands for, and the events that the kernel's ABI defines on every machine."""

from collections.abc import Iterable
from typing import NamedTuple

from tracer.errors import UnavailableError
from tracer.text import printable

HARDWARE, SOFTWARE, TRACEPOINT, CACHE, RAW = range(5)


class Event(NamedTuple):
    """One thing to count or sample. `flags` are those of perf_event_attr that its name asks for."""

    name: str
    type: int
    config: int
    config1: int = 0
    config2: int = 0
    config3: int = 0
    flags: int = 0
    # The name chose privilege levels, so we must not narrow them.
    has_levels: bool = False
    pmu: str = "cpu"
    # It counts for a device or a package, on `cpus`, whoever causes the work.
    machine_wide: bool = False
    cpus: tuple[int, ...] | None = None
    scale: float | None = None
    unit: str | None = None
    period: int | None = None
    frequency_hz: int | None = None
    tracepoint: str | None = None

    def is_software(self, *names: str) -> bool:
        return self.type == SOFTWARE and any(self.config == _SOFTWARE[name] for name in names)


# Events that the kernel puts on the hardware together, or not at all. The first one leads.
Group = tuple[Event, ...]

# A row's position is its number in the ABI, and its first word the usual spelling.
_SOFTWARE_ROWS = (
    "cpu-clock",
    "task-clock",
    "page-faults faults",
    "context-switches cs",
    "cpu-migrations migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
    "dummy",
    "bpf-output",
    "cgroup-switches",
)
_HARDWARE_ROWS = (
    "cycles cpu-cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches branch-instructions",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend idle-cycles-frontend",
    "stalled-cycles-backend idle-cycles-backend",
    "ref-cycles",
)
_CACHE_ROWS = (
    "L1-dcache l1-d l1d L1-data",
    "L1-icache l1-i l1i L1-instruction",
    "LLC L2",
    "dTLB d-tlb Data-TLB",
    "iTLB i-tlb Instruction-TLB",
    "branch branches bpu btb bpc",
    "node",
)
_OPERATION_ROWS = (
    "load loads read",
    "store stores write",
    "prefetch prefetches speculative-read speculative-load",
)
_RESULT_ROWS = ("refs Reference ops access", "misses miss")
# Nothing stores to a cache of instructions or branches, and two of those do not prefetch.
# These are pairs of positions: of the cache, and of the operation.
_IMPOSSIBLE = {(1, 1), (4, 1), (4, 2), (5, 1), (5, 2)}

CLOCKS = ("cpu-clock", "task-clock")
FAULTS = ("page-faults", "minor-faults", "major-faults", "alignment-faults", "emulation-faults")
SCHEDULING = ("context-switches", "cpu-migrations", "cgroup-switches")


def _numbered(rows: Iterable[str]) -> dict[str, int]:
    return {word: number for number, row in enumerate(rows) for word in row.split()}


_SOFTWARE, _HARDWARE = _numbered(_SOFTWARE_ROWS), _numbered(_HARDWARE_ROWS)


def _cache_config(name: str) -> int | None:
    """Return the config for a name such as "L1-dcache-load-misses": a cache, operation and result.

    perf takes the last two in either order, and either may be left out.
    """
    for word, cache in _numbered(_CACHE_ROWS).items():
        if not f"{name}-".startswith(f"{word}-"):
            continue
        for operation_word, operation in [("", 0), *_numbered(_OPERATION_ROWS).items()]:
            for result_word, result in [("", 0), *_numbered(_RESULT_ROWS).items()]:
                orders = (word, operation_word, result_word), (word, result_word, operation_word)
                spellings = ("-".join(filter(None, words)) for words in orders)
                if name in spellings and (cache, operation) not in _IMPOSSIBLE:
                    return cache | operation << 8 | result << 16
    return None


def built_in(name: str) -> Event | None:
    """Return the software, hardware or cache event of this name, if there is one."""
    if name in _SOFTWARE:
        unit = "ns" if name in CLOCKS else None
        return Event(name, SOFTWARE, _SOFTWARE[name], pmu="software", unit=unit)
    if name in _HARDWARE:
        return Event(name, HARDWARE, _HARDWARE[name])
    config = _cache_config(name)
    return None if config is None else Event(name, CACHE, config)


def software_names() -> list[str]:
    """Return the software events that count something."""
    return [row.split()[0] for row in _SOFTWARE_ROWS if row not in ("dummy", "bpf-output")]


def hardware_names() -> list[str]:
    """Return the generic hardware and cache events. A given processor has only some of them."""
    names = [row.split()[0] for row in _HARDWARE_ROWS]
    for cache, cache_row in enumerate(_CACHE_ROWS):
        for operation, operation_row in enumerate(_OPERATION_ROWS):
            if (cache, operation) not in _IMPOSSIBLE:
                word = cache_row.split()[0]
                one, many, *_ = operation_row.split()
                names += [f"{word}-{many}", f"{word}-{one}-misses"]
    return names


def unknown(
    what: str, name: str, known: Iterable[str], otherwise: str = "see kfd-tracer list --all"
) -> UnavailableError:
    """Build the error for a name that is not here, with the nearest ones that are."""
    import difflib  # not at the top, since every recording would pay for it

    # `msr/tsc/` is near `tsx`, and `sched:sched_switch` near `sched_switch`.
    spellings: dict[str, list[str]] = {}
    for full in known:
        last = full.rstrip("/").replace("/", ":").rpartition(":")[2]
        for spelling in dict.fromkeys([full.lower(), last.lower()]):
            spellings.setdefault(spelling, []).append(full)
    close = difflib.get_close_matches(name[:80].lower(), spellings, cutoff=0.7)
    near = list(dict.fromkeys(full for spelling in close for full in spellings[spelling]))[:3]
    step = f"did you mean {' or '.join(near)}?" if near else otherwise
    cause = f"there is no {what} {name[:80]!r} on this machine"
    return UnavailableError(printable(cause), remedy=printable(step))
