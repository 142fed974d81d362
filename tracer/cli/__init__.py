"""The command line: the only place where errors become text and exit statuses."""

import importlib
import os
import sys
from typing import NoReturn

import click

from tracer.errors import CommandError, TracerError, remedy
from tracer.version import VERSION

_FAILED, _WRONG_USAGE, _INTERRUPTED = 1, 2, 130  # exit statuses

# Each command is `command` in the module of its name, imported only when it is used.
COMMANDS = {
    "record": "Record what the GPU driver does to a job, and summarise it.",
    "report": "Say what slowed, hung or crashed a job, from a recording or a log.",
    "tail": "Print a line for each event, as it happens.",
    "top": "Show a live table of processes and GPUs.",
    "diff": "Compare two recordings: did the fix work?",
    "export": "Convert recordings for Perfetto, DuckDB and other tools.",
    "list": "List this machine's GPUs and counters.",
    "doctor": "Say what can be seen on this machine, and how to see more.",
    "demo": "Take a tour with a simulated GPU.",
    "completion": "Print the script that completes commands in a shell.",
}
# What other profilers call the same things.
_OTHER_TOOLS_NAMES = {
    "run": "record",
    "trace": "record",
    "profile": "record",
    "analyze": "report",
    "compare": "diff",
    "convert": "export",
    "help": "--help",
    "version": "--version",
}


class _Commands(click.Group):
    """Imports a command only when it is run, so that `--help` is quick."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"tracer.cli.{cmd_name}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"there is no command {args[0]!r}{_suggestion(args[0])}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


def _suggestion(word: str) -> str:
    """Return what someone who typed this in place of a command probably meant, if anything."""
    import difflib
    import shlex
    import shutil

    known = {name: name for name in COMMANDS} | _OTHER_TOOLS_NAMES
    nearest = difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.7)
    if nearest and "/" not in word:
        return f": try kfd-tracer {known[nearest[0]]}"
    if shutil.which(word):
        return f": to trace that program, run kfd-tracer record -- {shlex.quote(word)}"
    if os.path.exists(word):
        return f": to explain that file, run kfd-tracer report {shlex.quote(word)}"
    return ""


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="kfd-tracer")
def root() -> None:
    """See what the AMD GPU driver did to your job, and why.

    \b
    A job is slow:   kfd-tracer record -- ./app
    A GPU crashed:   journalctl -k -b -1 | kfd-tracer report -
    """


def _fail(error: BaseException) -> int:
    """Say what went wrong, in one line, and return the exit status."""
    from tracer.cli.messages import say

    if isinstance(error, BaseExceptionGroup):
        return max(map(_fail, error.exceptions))
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        error.show()
        return _WRONG_USAGE
    if isinstance(error, click.UsageError):
        path = error.ctx.command_path if error.ctx else "kfd-tracer"
        say(f"{' '.join(error.format_message().split()).rstrip('.')} (see {path} --help)")
        return _WRONG_USAGE
    if isinstance(error, KeyboardInterrupt | click.Abort):
        return _INTERRUPTED
    if isinstance(error, BrokenPipeError):  # as in `| head`: the reader has all that it wants
        return 0
    if isinstance(error, TracerError):
        say(str(error))
        if isinstance(error, CommandError):
            return error.exit_status
        return _FAILED
    if isinstance(error, OSError) and error.errno:
        say(f"{error.filename or 'a system call failed'}: {remedy(error)}")
        return _FAILED
    if isinstance(error, MemoryError):
        say("out of memory: narrow the input, or raise the limit (ulimit -v)")
        return _FAILED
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
