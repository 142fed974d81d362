"""Phrases that several views share. They may hold outside text, which the view makes harmless."""

from collections.abc import Iterable
from typing import Protocol

from tracer.analysis import wording
from tracer.analysis.report.results import RangeAllocation, Site
from tracer.text import SECOND_NS, format_date, format_size, printable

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


def moment(unix_ns: int | None, stamp: str | None, time_ns: int | None) -> str:
    """Return a date or, failing that, a log's own spelling of it, or the time since boot."""
    known = format_date(unix_ns) or stamp
    if known:
        return known
    if time_ns is None:
        return "time unknown"
    return f"{time_ns / SECOND_NS:.3f} s after boot"  # the number that dmesg would show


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
