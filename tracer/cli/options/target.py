"""What to trace: a command, a process, all of them, or a file."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from tracer.cli.plan import Plan
from tracer.cli.values import DURATION, PAGE_SIZE_OPTION

if TYPE_CHECKING:
    from tracer.records import Record

# For a command that takes these options, so that the launched command's own are left alone.
CONTEXT = {"allow_interspersed_args": False}

_GROUPS = {
    "faults": ["page_fault"],
    "migrations": ["migration"],
    "evictions": ["stall"],
    "resets": ["reset_start", "reset_end"],
}

OPTIONS: list[Any] = [
    click.argument("command", nargs=-1, metavar="[-- COMMAND...]", type=click.UNPROCESSED),
    click.option(
        "--pid",
        type=click.IntRange(1, 2**31 - 1),
        metavar="PID",
        help="Trace a running process and those that it starts.",
    ),
    click.option("--all", "all_processes", is_flag=True, help="Trace every process.  [default]"),
    click.option(
        "--from",
        "source",
        metavar="SOURCE",
        type=click.Path(allow_dash=True, readable=False),
        help="Play a recording, a log of driver lines, a folder, - or a nats:// URL.",
    ),
    click.option("--follow", is_flag=True, help="With --from, wait for the file to grow."),
    click.option("--duration", type=DURATION, help="Stop after this long. A command runs on."),
    click.option(
        "--events",
        metavar="KIND,...",
        multiple=True,
        help="Ask the driver only for these, such as stall,vm_fault,reset_start; or all.",
    ),
    click.option("--realtime", is_flag=True, help="Read on a native thread, to outrun a storm."),
    PAGE_SIZE_OPTION,
    click.option("--strict", is_flag=True, help="Exit with 1 if the file is cut off or damaged."),
]


def parse_kinds(texts: Iterable[str], option: str) -> "list[type[Record]]":
    """Record types from comma lists of their names."""
    import difflib

    from tracer.records.schema import BY_NAME

    kinds = []
    for word in (word.strip() for text in texts for word in text.split(",")):
        name = word.lower().replace("-", "_")
        if name == "all":
            return list(BY_NAME.values())
        if name not in BY_NAME and name not in _GROUPS:
            near = difflib.get_close_matches(name, BY_NAME, cutoff=0.5) or BY_NAME
            raise click.UsageError(f"{option}: there is no kind {word!r}; try {', '.join(near)}")
        kinds += [BY_NAME[each] for each in _GROUPS.get(name, [name])]
    return kinds


def configure(plan: Plan, options: dict[str, Any]) -> None:
    plan.command, plan.pid = tuple(options["command"]), options["pid"]
    plan.duration_ns = options["duration"]
    source = options["source"]
    if sum(map(bool, [plan.command, plan.pid, options["all_processes"], source is not None])) > 1:
        raise click.UsageError("give only one of -- COMMAND, --pid, --all and --from")
    if plan.command:
        plan.target = "command"
    elif plan.pid:
        plan.target = "pid"
    elif source is not None:
        plan.target = "from"
    if options["follow"] and source is None:
        raise click.UsageError("--follow needs --from FILE")
    if options["events"]:
        if source is not None:
            raise click.UsageError(
                "--events chooses what the driver sends, so --from cannot have it"
            )
        if not any("all" in text.lower().split(",") for text in options["events"]):
            plan.kfd_kinds = parse_kinds(options["events"], "--events")
