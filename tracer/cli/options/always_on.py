"""`record` as a service or under a job launcher: --dir, --metrics, and names for -o."""

import os
import re
from typing import TYPE_CHECKING, Any

import click

from tracer.cli.plan import Plan
from tracer.cli.values import SIZE

if TYPE_CHECKING:
    from tracer.sinks.metrics import Metrics

OPTIONS: list[Any] = [
    click.option(
        "--dir",
        "folder",
        type=click.Path(),
        metavar="DIR",
        help="Be a flight recorder: keep rotated files here, by default of the cheap events only.",
    ),
    click.option("--max-size", type=SIZE, help="The most that those files take.  [default: 2G]"),
    click.option(
        "--metrics",
        multiple=True,
        metavar="[HOST:]PORT|FILE.prom",
        help="Serve Prometheus metrics, on loopback by default, or keep node_exporter's textfile.",
    ),
]


def expand_name(pattern: str) -> str:
    """A file's name with %h as the host, %r as the rank (0 outside a job) and %p as our pid."""

    def expand(found: re.Match[str]) -> str:
        from tracer.host.processes import rank_in
        from tracer.recording.folder import host_name

        values = {"h": host_name(), "r": rank_in(os.environ) or 0, "p": os.getpid(), "%": "%"}
        if found[1] not in values:
            raise click.UsageError(
                f"{found[0]} in {pattern} stands for nothing: use %h for the host, %r for the "
                "rank, %p for the pid, or %% for a percent sign"
            )
        return str(values[found[1]])

    return re.sub(r"%([A-Za-z%])", expand, pattern)


def _metrics(place: str) -> "Metrics":
    from tracer.sinks.metrics import Metrics

    if place.endswith(".prom"):
        return Metrics(textfile=expand_name(place))
    found = re.fullmatch(r"(?:(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]*)):)?([0-9]{1,5})", place)
    if not found or not 0 < int(found[3]) < 65536:
        raise click.UsageError(
            f"--metrics {place} is not a port or a textfile: write 9471, 0.0.0.0:9471, [::]:9471, "
            "or a path that ends in .prom"
        )
    return Metrics(int(found[3]), host=found[1] or found[2] or "127.0.0.1")


def configure(plan: Plan, options: dict[str, Any]) -> None:
    folder, max_size = options.get("folder"), options.get("max_size")
    # First, so that a port in use is found out before anything is written.
    plan.sinks += map(_metrics, options.get("metrics") or ())
    if folder is None:
        if max_size is not None:
            raise click.UsageError("--max-size goes with --dir")
        return
    if not folder:
        raise click.UsageError("--dir needs a folder's name")
    folder, source = expand_name(folder), options.get("source")
    if source and os.path.realpath(folder) in (
        real := os.path.realpath(source),
        os.path.dirname(real),
    ):
        raise click.UsageError("--dir would remove what --from reads: choose another folder")
    from tracer.sinks.flight_recorder import CHEAP_KINDS, FlightRecorder

    sizes = {} if max_size is None else {"max_bytes": max_size}
    try:
        plan.sinks.append(FlightRecorder(folder, **sizes))
    except ValueError as error:
        raise click.UsageError(f"--max-size is too small: {error}, as in 64K or 2G") from None
    if not options.get("events") and source is None:
        plan.kfd_kinds = CHEAP_KINDS
