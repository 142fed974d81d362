"""Phrases that several views share. They may hold outside text, which the view makes harmless."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from tracer.analysis import wording
from tracer.analysis.report.results import RangeAllocation, Site
from tracer.text import format_size, printable

_MAX_MARK_VALUES = 4
_MAX_VALUE_LENGTH = 40
_MEMORY = {
    "device": "GPU memory",
    "managed": "managed memory",
    "host": "pinned host memory",
    "registered": "registered host memory",
}
# What the driver's own words for the reason of a stall or a migration mean.
TRIGGERS = {
    "userptr": "the host moved or changed ordinary memory that was registered with the GPU",
    "svm": "the host moved or changed memory that the CPU and the GPU share",
    "ttm": "the process's memory had to leave the GPU",
    "suspend": "the machine or the GPU was suspended",
    "criu_checkpoint": "the process was being checkpointed",
    "criu_restore": "the process was being restored from a checkpoint",
    "prefetch": "the job asked for the move",
    "pagefault_gpu": "a GPU touched the memory",
    "pagefault_cpu": "a CPU touched the memory",
    "ttm_eviction": "the GPU ran out of memory",
}


class AnyIncident(Protocol):
    """An incident of a report, or one that is still being followed in a live view."""

    @property
    def description(self) -> str: ...
    @property
    def pci_address(self) -> str | None: ...


def harmless(text: str) -> str:
    """Make text safe for one line of a view. The kernel indents its log with tabs."""
    return printable(text.replace("\t", " "))


def incident(found: AnyIncident) -> str:
    """Return an incident's sentence, with its GPU's PCI address if the sentence lacks it."""
    sentence = found.description.rstrip(".")
    if found.pci_address and found.pci_address not in sentence:
        return f"{sentence} (GPU {found.pci_address})"
    return sentence


def mark(name: str, values: Mapping[str, Any]) -> str:
    """Return a mark as "step 7" if it has only a number, and otherwise as "request id=a1 n=3"."""
    if list(values) == ["number"]:
        words = [str(values["number"])]
    else:
        words = [f"{key}={value}" for key, value in values.items()]
    shown = (wording.shorten(word, _MAX_VALUE_LENGTH) for word in words[:_MAX_MARK_VALUES])
    return " ".join([name, *shown])


def memory(size_bytes: int, kind: str) -> str:
    """Return an amount of allocated memory, such as "2 MiB of managed memory"."""
    return f"{format_size(size_bytes)} of {_MEMORY.get(kind, kind)}"


def allocation(found: RangeAllocation) -> str:
    """Return an allocation, such as "2 MiB of managed memory from main (jacobi.hip:19)"."""
    text = memory(found.size_bytes, found.memory)
    if found.sites:
        text += f" from {wording.site(found.sites[0])}"
    return text


def source_line(site: Site) -> str:
    """Return a place in the code as briefly as possible, such as "jacobi.hip:19"."""
    if site.file and site.line:
        return f"{site.file.rpartition('/')[2]}:{site.line}"
    return site.function or f"{site.ip:#x}"


def number_ranges(numbers: Iterable[int], most: int = 6) -> str:
    """Return numbers as at most `most` runs, such as "0-4, 6, 7"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts = [
        f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:most]
    ]
    if len(runs) > most:
        parts.append("...")
    return ", ".join(parts)
