"""What to trace: a command, a process, all of them, or a file."""

from typing import ClassVar

import attrs
import click

from tracer.cli import values
from tracer.cli.declare import argument, option
from tracer.cli.plan import Plan


@attrs.frozen(kw_only=True)
class TargetOptions:
    HEADING: ClassVar[str] = "What to trace"

    command: tuple[str, ...] = argument(nargs=-1, metavar="[-- COMMAND...]", type=click.UNPROCESSED)
    pid: int | None = option(
        "--pid",
        type=values.PID,
        metavar="PID",
        help="Trace a running process and those that it starts.",
    )
    all_processes: bool = option(
        "--all", is_flag=True, help="Trace every process.  [default without a command]"
    )
    duration_ns: int | None = option(
        "--duration",
        type=values.DURATION,
        help="Stop tracing after this long, such as 30s or 1h30m. A command is left running.",
    )
    user: str | None = option(
        "--user",
        metavar="NAME",
        help="As root, run the command as this user, who then owns the recording.",
    )
    no_children: bool = option(
        "--no-children",
        is_flag=True,
        help="Without root, do not load the small library that covers the command's workers. "
        "Their stalls are then not seen.",
    )
    no_causes: bool = option(
        "--no-causes",
        is_flag=True,
        help="As root, do not probe Linux for who stopped the GPU's queues.",
    )
    invalidations: bool = option(
        "--invalidations",
        is_flag=True,
        help="As root, also find which memory was hit and what kept a stall going. This costs "
        "more.",
    )
    events: tuple[str, ...] = option(
        "--events",
        metavar="KIND,...",
        multiple=True,
        help="Ask the GPU driver only for these events, such as stall,vm_fault,reset_start; "
        "or for all.",
    )
    realtime: bool = option(
        "--realtime",
        is_flag=True,
        help="Lose fewer events in a storm of page faults, by reading them on a thread of high "
        "priority.",
    )
    source: str | None = option(
        "--from",
        metavar="SOURCE",
        type=values.PATH,
        help="Play back a recording, a log, a folder, standard input (-) or a nats:// URL.",
    )
    follow: bool = option("--follow", is_flag=True, help="With --from, wait for the file to grow.")
    page_size: int = values.page_size_option()
    strict: bool = option(
        "--strict", is_flag=True, help="With --from, exit with 1 if the file is cut off or damaged."
    )

    def configure(self, plan: Plan) -> None:
        self._check()
        if self.command:
            plan.target = "command"
        elif self.pid is not None:
            plan.target = "pid"
        elif self.source is not None:
            plan.target = "from"
        plan.command = self.command
        plan.pid = self.pid
        plan.user = self.user
        plan.covers_children = bool(self.command) and not self.no_children
        plan.played_from = self.source
        plan.duration_ns = self.duration_ns
        plan.kinds_were_chosen = bool(self.events)
        if self.events and "all" not in map(str.lower, values.split_commas(self.events)):
            plan.kfd_kinds = values.parse_kinds(self.events, "--events")

    def _check(self) -> None:
        targets = [
            bool(self.command),
            self.pid is not None,
            self.all_processes,
            self.source is not None,
        ]
        if targets.count(True) > 1:
            raise click.UsageError("give only one of -- COMMAND, --pid, --all and --from")
        if self.follow and self.source is None:
            raise click.UsageError("--follow needs --from FILE")
        if self.events and self.source is not None:
            raise click.UsageError(
                "--events chooses what the driver sends, so --from cannot have it"
            )
        if self.user is not None and not self.command:
            raise click.UsageError(needs_a_command("--user"))
        if self.invalidations and self.no_causes:
            raise click.UsageError("give only one of --invalidations and --no-causes")
        if self.invalidations and self.source is not None:
            raise click.UsageError("--invalidations probes this machine, so --from cannot have it")


def needs_a_command(flag: str) -> str:
    """Return the complaint about an option that only works for a command that we launch."""
    return f"{flag} needs a command to launch, as in {flag} ... -- ./app"
