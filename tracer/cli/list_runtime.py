"""The GPUs' counter blocks, for `list`."""

import textwrap
from typing import Any

from tracer.errors import UnavailableError
from tracer.text import plural, printable


def describe() -> dict[str, Any]:
    import attrs

    from tracer.kfd.topology import list_gpus
    from tracer.runtime.blocks import find_chips

    try:
        if not list_gpus():
            raise UnavailableError("no GPU counters: no AMD GPU was found")
        chips = find_chips()
    except UnavailableError as problem:
        return {"gpu_counters": {"blocks": [], "problems": [str(problem)]}}
    problems = [
        chip.definitions.problem
        or f"no counter names for {chip.architecture} were found: set ROCM_PATH, or use BLOCK:ID"
        for chip in chips
        if not chip.definitions.events
    ]
    blocks = [attrs.asdict(block) for chip in chips for block in chip.blocks.values()]
    return {"gpu_counters": {"blocks": blocks, "problems": list(dict.fromkeys(problems))}}


def _block_lines(block: dict[str, Any], everything: bool) -> list[str]:
    facts = [f"{block['limit']} at once", plural(len(block["counters"]), "named counter")]
    if block["instances"] > 1:
        facts.append(f"summed over {block['instances']} instances")
    found = [f"    {block['name']}: {', '.join(facts)}"]
    if everything:
        names = "  ".join(map(printable, sorted(block["counters"])))
        found += textwrap.wrap(names, 96, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return found


def lines(described: dict[str, Any], *, everything: bool) -> list[str]:
    blocks, problems = described["gpu_counters"]["blocks"], described["gpu_counters"]["problems"]
    more = " (--all shows their names)" if blocks and not everything else ""
    found = [f"GPU counters, for --gpu-counters{more}"]
    by_gpu: dict[tuple[int | None, str], dict[str, list[str]]] = {}
    for block in blocks:
        shown = by_gpu.setdefault((block["gpu_id"], block["architecture"]), {})
        shown[block["name"]] = _block_lines(block, everything)
    alike: dict[tuple[str, ...], list[str]] = {}
    for (gpu_id, architecture), shown in by_gpu.items():
        text = (architecture, *(line for each in shown.values() for line in each))
        alike.setdefault(text, []).append("?" if gpu_id is None else str(gpu_id))
    for (architecture, *rest), ids in alike.items():
        found += [f"  GPU {', '.join(ids)} ({printable(architecture)})", *rest]
    return found + [f"  {printable(problem)}" for problem in problems]
