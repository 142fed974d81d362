"""kfd-tracer list"""

import json
from typing import TYPE_CHECKING

import click

from tracer.cli import list_perf, list_runtime
from tracer.text import plural, printable

if TYPE_CHECKING:
    from tracer.kfd.topology import Topology


def _gpu_lines(topology: "Topology") -> list[str]:
    rows = [["GPU ID", "NODE", "ARCHITECTURE", "NAME", "PCI ADDRESS", "PARTITION", "RENDER NODE"]]
    for gpu in topology.gpus + topology.without_id:
        render = None if gpu.render_minor is None else f"renderD{gpu.render_minor}"
        facts = gpu.node, gpu.architecture, gpu.name, gpu.pci_address, gpu.partition, render
        cells = ("-" if fact is None else printable(str(fact)) for fact in facts)
        rows.append([str(gpu.gpu_id or "?"), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(rows) == 1:
        lines = ["No AMD GPU was found: see kfd-tracer doctor"]
    if topology.without_id:
        lines.append("A GPU whose id is missing from sysfs (?) cannot be traced.")
    if topology.hidden:
        lines.append(f"{plural(topology.hidden, 'more node')} hidden from this container or job.")
    return lines


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--all", "everything", is_flag=True, help="Name every counter and tracepoint.")
def command(as_json: bool, everything: bool) -> None:
    """List this machine's GPUs and counters."""
    import attrs

    from tracer.kfd.topology import scan

    topology, perf, runtime = scan(), list_perf.describe(), list_runtime.describe()
    if as_json:
        gpus = {"gpus": list(map(attrs.asdict, topology.gpus)), "hidden_nodes": topology.hidden}
        print(json.dumps(gpus | perf | runtime, indent=2))
        return
    parts = (
        _gpu_lines(topology),
        list_runtime.lines(runtime, everything=everything),
        list_perf.lines(perf, everything=everything),
    )
    print("\n\n".join("\n".join(lines) for lines in parts if lines))
