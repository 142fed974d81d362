"""The command line: the only place where errors become text and exit statuses."""

import os
import sys
from typing import NoReturn

import click

from tracer.errors import CommandError, TracerError
from tracer.version import VERSION

# Each command is `command` in the module of its name, imported only when it is used.
COMMANDS = {
    "record": "Write a recording, then summarise it.",
    "tail": "Print one line a record, as it happens.",
    "top": "Show a live table of processes and GPUs.",
    "report": "Say what stalled or slowed a job, and why.",
    "diff": "Compare the main figures of two recordings.",
    "export": "Convert recordings for other tools.",
    "list": "List this machine's GPUs and counters.",
    "doctor": "Say what can be seen here, and how to see more.",
    "demo": "Take a tour with a simulated GPU.",
    "completion": "Print the script that completes commands in a shell.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = __import__(f"tracer.cli.{cmd_name}", fromlist=["command"]).command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="kfd-tracer")
def root() -> None:
    """See what the AMD GPU driver did to your job, and why.

    Start with: kfd-tracer record -- ./app
    """


def _fail(error: BaseException) -> int:
    """Say what went wrong, in one line, and return the exit status."""
    from tracer.cli.messages import say

    if isinstance(error, BaseExceptionGroup):
        return max(map(_fail, error.exceptions))
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        error.show()
        return 2
    if isinstance(error, click.UsageError):
        path = error.ctx.command_path if error.ctx else "kfd-tracer"
        say(f"{' '.join(error.format_message().split()).rstrip('.')} (see {path} --help)")
        return 2
    if isinstance(error, KeyboardInterrupt | click.Abort):
        return 130
    if isinstance(error, BrokenPipeError):  # as in `| head`: the reader has all that it wants
        return 0
    if isinstance(error, TracerError):
        say(str(error))
        return error.exit_status if isinstance(error, CommandError) else 1
    if isinstance(error, OSError) and error.errno:
        from tracer.errors import remedy

        say(f"{error.filename or 'a system call failed'}: {remedy(error)}")
        return 1
    if isinstance(error, MemoryError):
        say("out of memory: narrow the input, or raise the limit (ulimit -v)")
        return 1
    raise error


def main() -> NoReturn:
    """Run the command line. A command returns its exit status, or None for 0."""
    for stream in sys.stdout, sys.stderr:
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    status = 0
    try:
        status = _run()
        if sys.stdout:
            sys.stdout.flush()
    except click.exceptions.Exit as done:
        status = done.exit_code
    except (Exception, KeyboardInterrupt, BaseExceptionGroup) as error:
        status = _fail(error) or status
        try:
            if sys.stdout:
                sys.stdout.flush()
        except OSError:  # the interpreter would try again, and complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(status)


def _run() -> int:
    # Not `root.main`, which has its own ideas about Ctrl-C and a closed pipe.
    if instruction := os.environ.get("_KFD_TRACER_COMPLETE"):
        from click.shell_completion import shell_complete

        return shell_complete(root, {}, "kfd-tracer", "_KFD_TRACER_COMPLETE", instruction)
    with root.make_context("kfd-tracer", sys.argv[1:]) as context:
        return int(root.invoke(context) or 0)
