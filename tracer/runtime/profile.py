"""Which of the GPU's counters to read for which kernels, and whether the chips can."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Sequence

from tracer.errors import UnavailableError
from tracer.records import DispatchCounters
from tracer.runtime.blocks import Chip
from tracer.runtime.definitions import OVERRIDE

MAX_COUNTERS = 128
MAX_PATTERN_BYTES = 16384
WARNING = (
    "GPU counters make each GPU run its kernels one at a time, which slows the job and deadlocks "
    "kernels that wait for each other; they have not been tried on real hardware"
)
_NAME = re.compile(r"[A-Za-z_]\w{0,127}", re.ASCII)
_RAW = re.compile(r"([A-Za-z]\w{0,31}):(0[xX][0-9a-fA-F]{1,4}|[0-9]{1,5})", re.ASCII)


def _several(values: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([values] if isinstance(values, str) else values))


class Profile:
    """Counters, each a name from ROCm's definitions or "BLOCK:ID", to read around kernels.

    `kernels` are shell-style patterns, of which one must match some part of a kernel's name.
    `dispatches` chooses among each process's dispatches that match, counting from 1: range(1, 11)
    is the first ten. `callback` gets each result in the trace's thread, so keep it short.
    """

    def __init__(
        self,
        counters: str | Iterable[str],
        *,
        kernels: str | Iterable[str] = (),
        dispatches: range | None = None,
        callback: Callable[[DispatchCounters], object] | None = None,
    ) -> None:
        self.counters, self.kernels = _several(counters), _several(kernels)
        self.dispatches, self.callback = dispatches, callback
        if not 1 <= len(self.counters) <= MAX_COUNTERS:
            raise ValueError(f"a profile needs 1 to {MAX_COUNTERS} counters, such as SQ_WAVES")
        for counter in self.counters:
            if not _NAME.fullmatch(counter) and not _RAW.fullmatch(counter):
                raise ValueError(
                    f"{counter!r} is not a GPU counter: write a name like SQ_WAVES, or a block "
                    "and an id like SQ:4"
                )
        patterns = "".join(self.kernels)
        if "" in self.kernels or "\n" in patterns or "\0" in patterns:
            raise ValueError("a kernel pattern must be one line of text, such as 'gemm*'")
        if len(os.fsencode(patterns)) + 3 * len(self.kernels) > MAX_PATTERN_BYTES:
            raise ValueError("the kernel patterns are over 16 KiB: use wildcards")
        if dispatches is not None and not isinstance(dispatches, range):
            raise TypeError("dispatches must be a range, such as range(1, 11) for the first ten")
        if dispatches is not None and (dispatches.step != 1 or not dispatches or dispatches[0] < 1):
            raise ValueError(
                "dispatches count from 1, in steps of 1: range(1, 11) is the first ten"
            )


def _event(counter: str, chip: Chip) -> tuple[str, int]:
    """Return the block and the id that a counter has on a chip."""
    raw = _RAW.fullmatch(counter)
    if raw:
        return raw[1].upper(), int(raw[2], 16 if "x" in raw[2].lower() else 10)
    defined = chip.definitions
    if counter in defined.events:
        return defined.events[counter]
    if counter in defined.formulas:
        raise UnavailableError(
            f"{counter} is not counted but worked out, as {defined.formulas[counter][:200]}",
            remedy="ask for the counters in that",
        )
    if defined.problem or not defined.events:
        cause = defined.problem or f"no counter definitions for {chip.architecture} were found"
        raise UnavailableError(
            f"{counter} is unknown, as {cause}",
            remedy=f"set ROCM_PATH or {OVERRIDE}, or give it as BLOCK:ID",
        )
    close = difflib.get_close_matches(counter.upper(), defined.events, 1)
    step = f"did you mean {close[0]}?" if close else "see kfd-tracer list --all"
    raise UnavailableError(f"{defined.path} has no {counter} for {chip.architecture}", remedy=step)


def _setting(profile: Profile, chip: Chip) -> str:
    """Return the profile as the shim reads it for one chip, if that chip can count it."""
    if not chip.blocks:
        raise UnavailableError(
            f"aqlprofile knows no counters of {chip.architecture}", remedy="update ROCm"
        )
    events = [_event(counter, chip) for counter in profile.counters]
    for name in dict(events):
        if name not in chip.blocks:
            known = ", ".join(chip.blocks)
            raise UnavailableError(
                f"{chip.architecture} has no block {name}", remedy=f"it has {known}"
            )
        wanted = sum(block == name for block, _ in set(events))
        limit = chip.blocks[name].limit
        if wanted > limit:
            raise UnavailableError(
                f"the {name} block of {chip.architecture} counts at most {limit} at once, and "
                f"{wanted} were asked for",
                remedy="split them over several runs",
            )
    words = (f"{chip.numbers[name]} {chip.blocks[name].instances} {id}" for name, id in events)
    return " ".join([chip.architecture, *words])


def check(profile: Profile, chips: Sequence[Chip]) -> tuple[dict[str, str], list[str]]:
    """Return the shim's settings, and why some GPUs are left out. Raise the error if all are."""
    usable, problems = [], []
    for chip in {chip.architecture: chip for chip in chips}.values():
        try:
            usable.append(_setting(profile, chip))
        except UnavailableError as problem:
            problems.append(problem)
    if not usable and problems:
        raise problems[0]
    if not usable:
        raise UnavailableError(
            "no GPU counters: the ROCm runtime sees no GPU", remedy="see kfd-tracer doctor"
        )
    settings = {"COUNTERS": ";".join(usable)}
    if profile.kernels:
        settings["KERNELS"] = "\n".join(f"*{pattern}*" for pattern in profile.kernels)
    if profile.dispatches is not None:
        settings["DISPATCHES"] = f"{profile.dispatches[0]} {profile.dispatches[-1]}"
    return settings, [str(problem) for problem in problems]
