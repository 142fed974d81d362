"""This machine's GPUs, and their hardware counters."""

from collections.abc import Iterator

import attrs

from tracer.doctor.layout import name_lines
from tracer.errors import UnavailableError
from tracer.kfd.topology import Topology, list_gpus
from tracer.records.header import Gpu
from tracer.runtime.blocks import CounterBlock, find_chips
from tracer.text import plural, printable

_HEADINGS = ["GPU ID", "NODE", "ARCHITECTURE", "NAME", "PCI ADDRESS", "PARTITION", "RENDER NODE"]


@attrs.frozen(kw_only=True)
class Counters:
    """The fields are those of `list --json`. `problems` say why blocks or names are missing."""

    blocks: list[CounterBlock]
    problems: list[str]


def gpu_lines(topology: Topology) -> Iterator[str]:
    rows = [_cells(gpu) for gpu in topology.gpus + topology.without_id]
    if rows:
        widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
        for row in _HEADINGS, *rows:
            yield "  ".join(map(str.ljust, row, widths)).rstrip()
    else:
        yield "No AMD GPU was found: see kfd-tracer doctor"
    if topology.without_id:
        yield "A GPU whose id is missing from sysfs (?) cannot be traced."
    if topology.hidden:
        yield f"{plural(topology.hidden, 'more node')} hidden from this container or job."


def _cells(gpu: Gpu) -> list[str]:
    render = None if gpu.render_minor is None else f"renderD{gpu.render_minor}"
    facts = gpu.node, gpu.architecture, gpu.name, gpu.pci_address, gpu.partition, render
    cells = ("-" if fact is None else printable(str(fact)) for fact in facts)
    return [str(gpu.gpu_id or "?"), *cells]


def find_counters() -> Counters:
    """Ask ROCm's libraries which counters each GPU has."""
    if not list_gpus():
        return Counters(blocks=[], problems=["no GPU counters: no AMD GPU was found"])
    try:
        chips = find_chips()
    except UnavailableError as problem:
        return Counters(blocks=[], problems=[str(problem)])
    problems = (
        chip.definitions.problem
        or f"no counter names for {chip.architecture} were found: set ROCM_PATH, or use BLOCK:ID"
        for chip in chips
        if not chip.definitions.events
    )
    blocks = [block for chip in chips for block in chip.blocks.values()]
    return Counters(blocks=blocks, problems=list(dict.fromkeys(problems)))


def counter_lines(counters: Counters, *, everything: bool) -> Iterator[str]:
    """Yield each GPU's blocks. GPUs that have the same ones are listed together."""
    hint = " (--all shows their names)" if counters.blocks and not everything else ""
    yield f"GPU counters, for --gpu-counters{hint}"
    by_gpu: dict[tuple[int | None, str], dict[str, CounterBlock]] = {}
    for block in counters.blocks:
        by_gpu.setdefault((block.gpu_id, block.architecture), {})[block.name] = block
    alike: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for (gpu_id, architecture), blocks in by_gpu.items():
        lines = tuple(line for block in blocks.values() for line in _block_lines(block, everything))
        alike.setdefault((architecture, lines), []).append("?" if gpu_id is None else str(gpu_id))
    for (architecture, lines), gpu_ids in alike.items():
        yield f"  GPU {', '.join(gpu_ids)} ({printable(architecture)})"
        yield from lines
    for problem in counters.problems:
        yield f"  {printable(problem)}"


def _block_lines(block: CounterBlock, everything: bool) -> Iterator[str]:
    facts = [f"{block.limit} at once", plural(len(block.counters), "named counter")]
    if block.instances > 1:
        facts.append(f"summed over {block.instances} instances")
    yield f"    {block.name}: {', '.join(facts)}"
    if everything:
        yield from name_lines(sorted(block.counters), indent=6)
