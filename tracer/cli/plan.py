"""What `record`, `tail` or `top` is about to run, as its groups of options build it up."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Protocol

import attrs
import click

from tracer import sources

if TYPE_CHECKING:
    from tracer.cli.options.target import TargetOptions
    from tracer.recording.selection import Selection
    from tracer.records import Record
    from tracer.trace.nursery import Sink, Source, Trace


@attrs.define(kw_only=True)
class Plan:
    """The target, sources and sinks of one trace, and afterwards how running it went."""

    target: Literal["command", "pid", "all", "from"] = "all"
    command: tuple[str, ...] = ()
    pid: int | None = None
    # Who runs the command and owns what is written, and which group may read that.
    user: str | None = None
    group: str | None = None
    # The file, folder or broker that is played back, if the target is "from".
    played_from: str | None = None
    duration_ns: int | None = None
    sources: "list[Source]" = attrs.Factory(list)
    sinks: "list[Sink]" = attrs.Factory(list)
    # The driver's events to ask for, or None for all of them.
    kfd_kinds: "Sequence[type[Record]] | None" = None
    kinds_were_chosen: bool = False
    counts_by_default: bool = False
    covers_children: bool = False
    # The recording that is written, if it is one file.
    recording: str | None = None
    strict: bool = False

    # Running the plan fills in the rest.
    trace: "Trace | None" = None
    failed: bool = False
    interrupted_by: int | None = None  # a signal that came before the trace had started


class Configures(Protocol):
    """A group of options that adds sources or sinks to a plan."""

    def configure(self, plan: Plan) -> None: ...


def make_plan(
    target: "TargetOptions",
    *groups: Configures,
    counts_by_default: bool = False,
    host: "sources.Host | None" = None,
    selection: "Selection | None" = None,
    in_time_order: bool = False,
) -> Plan:
    """Build a plan from the options, and give it the sources that every such trace has.

    `counts_by_default` asks for the default perf counters, and `host` replaces the usual source of
    the host's context. `selection` is the part of the files to play back, and
    `in_time_order` merges them by the wall clock.
    """
    plan = Plan(counts_by_default=counts_by_default)
    for group in (target, *groups):
        group.configure(plan)

    if plan.played_from is None:
        try:
            driver = sources.Kfd(
                kinds=plan.kfd_kinds,
                realtime=target.realtime,
                children=plan.covers_children,
                exclude_self=True,
            )
        except ValueError as error:
            raise click.UsageError(f"--events: {error}") from None
        plan.sources = [driver, host or sources.Host(), *plan.sources]
        if not target.no_causes:
            plan.sources.append(sources.Causes(invalidations=target.invalidations))
    elif not plan.sources:  # A broker has its source already.
        plan.strict = target.strict
        replay = sources.Replay(
            plan.played_from,
            follow=target.follow,
            page_size=target.page_size,
            realtime=target.realtime,
            selection=selection,
            in_time_order=in_time_order and not target.follow,
        )
        plan.sources.append(replay)
    return plan
