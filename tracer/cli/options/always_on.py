"""`record` as a service or under a job launcher: --dir, --metrics, and names for -o."""

import os
import re
from typing import Any

import click

from tracer.cli.plan import Plan

_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")

OPTIONS: list[Any] = []


def expand_name(pattern: str) -> str:
    """A file's name with %h as the host, %r as the rank (0 outside a job) and %p as our pid."""
    ranks = (os.environ.get(name, "") for name in _RANKS)
    values = {
        "h": re.sub(r"^\.|[^\w.-]", "_", os.uname().nodename),
        "r": next((rank for rank in ranks if re.fullmatch(r"[0-9]{1,9}", rank)), "0"),
        "p": str(os.getpid()),
        "%": "%",
    }

    def expand(found: re.Match[str]) -> str:
        if found[1] not in values:
            raise click.UsageError(
                f"{found[0]} in {pattern} stands for nothing: use %h for the host, %r for the "
                "rank, %p for the pid, or %% for a percent sign"
            )
        return values[found[1]]

    return re.sub(r"%([A-Za-z%])", expand, pattern)


def configure(plan: Plan, options: dict[str, Any]) -> None:
    pass
