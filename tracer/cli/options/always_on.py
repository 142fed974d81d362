"""`record` as a service: the flight recorder's folder, and Prometheus metrics."""

import os
import re
from typing import ClassVar

import attrs
import click

from tracer import sinks
from tracer.cli import values
from tracer.cli.declare import option
from tracer.cli.options.output import expand_name
from tracer.cli.plan import Plan

_LOOPBACK = "127.0.0.1"
_LISTEN_ADDRESS = re.compile(
    r"(?: (?: \[(?P<ipv6>[0-9A-Fa-f:.]+)\] | (?P<host>[\w.-]*) ) : )? (?P<port>[0-9]{1,5})",
    re.VERBOSE,
)


@attrs.frozen(kw_only=True)
class AlwaysOnOptions:
    HEADING: ClassVar[str] = "Running as a service"

    folder: str | None = option(
        "--dir",
        type=click.Path(),
        metavar="DIR",
        help="Be a flight recorder: keep the newest history in this folder. By default it leaves "
        "out the events that can come in storms.",
    )
    max_size: int | None = option(
        "--max-size", type=values.SIZE, help="The most that the folder may hold.  [default: 2G]"
    )
    metrics: tuple[str, ...] = option(
        "--metrics",
        multiple=True,
        metavar="[HOST:]PORT|FILE.prom",
        help="Serve Prometheus metrics, on loopback by default, or write them for node_exporter.",
    )

    def configure(self, plan: Plan) -> None:
        # The metrics come first, so that a port in use is found out before anything is written.
        for place in self.metrics:
            plan.sinks.append(_metrics_sink(place))
        if self.folder is not None:
            self._add_flight_recorder(plan, self.folder)
        elif self.max_size is not None:
            raise click.UsageError("--max-size goes with --dir")

    def _add_flight_recorder(self, plan: Plan, pattern: str) -> None:
        from tracer.sinks.flight_recorder import CHEAP_KINDS, FlightRecorder

        if not pattern:
            raise click.UsageError("--dir needs a folder's name")
        folder = expand_name(pattern)
        if plan.played_from:
            source = os.path.realpath(plan.played_from)
            if os.path.realpath(folder) in (source, os.path.dirname(source)):
                raise click.UsageError(
                    "--dir would remove what --from reads: choose another folder"
                )
        try:
            size = values.given(max_bytes=self.max_size)
            plan.sinks.append(FlightRecorder(folder, owner=plan.user, group=plan.group, **size))
        except ValueError as error:
            raise click.UsageError(f"--max-size is too small: {error}, as in 64K or 2G") from None
        if not plan.kinds_were_chosen and plan.played_from is None:
            plan.kfd_kinds = CHEAP_KINDS


def _metrics_sink(place: str) -> "sinks.Metrics":
    if place.endswith(".prom"):
        return sinks.Metrics(textfile=expand_name(place))
    address = _LISTEN_ADDRESS.fullmatch(place)
    if not address or not 0 < int(address["port"]) < 2**16:
        raise click.UsageError(
            f"--metrics {place} is not a port or a textfile: write 9471, 0.0.0.0:9471, [::]:9471, "
            "or a path that ends in .prom"
        )
    return sinks.Metrics(int(address["port"]), host=address["ipv6"] or address["host"] or _LOOPBACK)
