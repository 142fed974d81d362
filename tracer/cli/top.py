"""`kfd-tracer top`: show a live table."""

import contextlib
from typing import ClassVar

import attrs
import click
import trio

from tracer import sources
from tracer.cli import declare, tracing, values
from tracer.cli.options.fleet import FleetOptions
from tracer.cli.options.target import TargetOptions
from tracer.cli.plan import make_plan
from tracer.fleet import is_broker_url
from tracer.text import HOUR_NS, MILLISECOND_NS, SECOND_NS
from tracer.trace.feed import LOGGER
from tracer.views.top.screen import choose_screen
from tracer.views.top.view import Finite, Top


@attrs.frozen(kw_only=True)
class TableOptions:
    HEADING: ClassVar[str] = "The table"

    interval_ns: int = declare.option(
        "--interval",
        type=values.DURATION,
        default=SECOND_NS,
        help="How often to redraw it. Rates are over the last five intervals.  [default: 1s]",
    )


@declare.command("top", launches=True)
def command(table: TableOptions, target: TargetOptions, fleet: FleetOptions) -> int:
    """Show a live table of processes and GPUs: time stalled, faults and migrations.

    Without root, other processes' figures come from the driver's counters. Into a pipe or a file,
    it prints one table after another. It ends with the figures of the whole trace.
    """
    if not 50 * MILLISECOND_NS <= table.interval_ns <= HOUR_NS:
        raise click.BadParameter("give one from 50ms to 1h", param_hint="--interval")
    # Counters are read twice a frame, or their steps would beat against the frames.
    host = sources.Host(interval=min(table.interval_ns / 2 / SECOND_NS, 1.0))
    plan = make_plan(target, fleet, host=host)

    is_local = target.source is None
    is_remote = is_broker_url(target.source)
    screen = choose_screen(has_command=plan.target == "command", reads_stdin=target.source == "-")
    top = Top(screen, interval_ns=table.interval_ns, is_local=is_local)
    plan.sinks.append(top)
    LOGGER.addHandler(top.warnings)
    replay = None
    if not is_local and not is_remote:
        replay = Finite(plan.sources[0])
        plan.sources[0] = replay
    with contextlib.closing(screen):
        status = tracing.run(plan, while_suspended=top.suspended)
        # At the end of a file, the table stays up until the user quits.
        has_run_out = replay and replay.has_run_out and not top.has_quit
        if has_run_out and screen.keyboard is not None and plan.duration_ns is None:
            trio.run(top.linger)
        top.print_summary()
    return status
