"""`kfd-tracer top`."""

import contextlib
from typing import Any

import click

from tracer.cli.options import fleet, target
from tracer.cli.plan import with_options
from tracer.cli.values import DURATION


@click.command("top", context_settings=target.CONTEXT)
@with_options(target, fleet)
@click.option(
    "--interval",
    type=DURATION,
    default="1s",
    show_default=True,
    help="The time between frames. Rates are over the last five.",
)
def command(**options: Any) -> int:
    """Show a live table of processes and GPUs: time stalled, faults and migrations.

    Without root, other processes' figures come from the driver's counters. Into a pipe or a file,
    it prints one table after another. It ends with the figures of the whole trace.
    """
    import trio

    from tracer.cli.tracing import make_plan, run
    from tracer.sources.host import Host
    from tracer.trace.feed import LOGGER
    from tracer.views.top.screen import choose_screen
    from tracer.views.top.view import Finite, Top

    interval_ns, source = options["interval"], options.get("source") or ""
    if not 50 * 10**6 <= interval_ns <= 3600 * 10**9:
        raise click.BadParameter("give one from 50ms to 1h", param_hint="--interval")
    plan = make_plan(options, fleet)
    # Counters are read twice a frame, or their steps would beat against the frames.
    eager = Host(interval=min(interval_ns / 2e9, 1.0))
    plan.sources = [eager if isinstance(each, Host) else each for each in plan.sources]
    screen = choose_screen(has_command=plan.target == "command", reads_stdin=source == "-")
    is_local, is_remote = plan.target != "from", source.startswith(("nats://", "tls://"))
    top = Top(screen, interval_ns=interval_ns, is_local=is_local, joined_late=is_remote)
    plan.sinks.append(top)
    LOGGER.addHandler(top.warnings)
    replay = None
    if not is_local and not is_remote:
        plan.sources[0] = replay = Finite(plan.sources[0])
    with contextlib.closing(screen):
        status = run(plan)
        has_run_out = replay and replay.has_run_out and not top.has_quit
        if has_run_out and screen.keyboard is not None and plan.duration_ns is None:
            trio.run(top.linger)
        top.print_summary()
    return status
