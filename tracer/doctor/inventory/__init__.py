"""What `kfd-tracer list` shows: this machine's GPUs, and what can be counted on it."""

from typing import Any

import attrs

from tracer.doctor.inventory import gpus, perf
from tracer.kfd import topology


def to_dict() -> dict[str, Any]:
    """Return what `list --json` prints."""
    found = topology.scan()
    return {
        "gpus": [attrs.asdict(gpu) for gpu in found.gpus],
        "hidden_nodes": found.hidden,
        "perf": attrs.asdict(perf.find_events()),
        "gpu_counters": attrs.asdict(gpus.find_counters()),
    }


def to_text(*, everything: bool) -> str:
    """Return what `list` prints. Without `everything`, long lists of names are only counted."""
    parts = (
        gpus.gpu_lines(topology.scan()),
        gpus.counter_lines(gpus.find_counters(), everything=everything),
        perf.event_lines(perf.find_events(), everything=everything),
    )
    return "\n\n".join("\n".join(lines) for lines in parts)
