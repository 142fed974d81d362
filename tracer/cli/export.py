"""`kfd-tracer export`: recordings in other tools' formats."""

import os
import signal
from collections.abc import Iterable
from typing import Any

import click

from tracer.cli import inputs as input_options
from tracer.cli import values
from tracer.cli.inputs import open_inputs
from tracer.cli.messages import say
from tracer.cli.plan import with_options

FORMATS = ("jsonl", "csv", "perfetto", "parquet")
_SUFFIXES = {f".{name}": name for name in FORMATS} | {
    ".ndjson": "jsonl",
    ".pftrace": "perfetto",
    ".perfetto-trace": "perfetto",
}


@click.command("export")
@click.option(
    "--format",
    type=click.Choice(FORMATS),
    help="What to write.  [default: what OUT's suffix says]",
)
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    type=click.Path(allow_dash=True, readable=False),
    help="The file to write, or the folder for parquet.  [default: stdout, for jsonl and csv]",
)
@click.option("--force", is_flag=True, help="Replace OUT if it exists.")
@click.option(
    "--kind",
    "kinds",
    metavar="KIND",
    multiple=True,
    shell_complete=values.complete_kind,
    help="Keep records of this kind. May be repeated.",
)
@with_options(input_options)
def command(**options: Any) -> None:
    """Convert recordings, text logs or folders of them for other tools.

    \b
      kfd-tracer export trace.msgpack --format csv --kind stall
      kfd-tracer export trace.msgpack -o trace.pftrace
      kfd-tracer export recordings/ --format parquet -o history
    """
    from tracer import files
    from tracer.export.convert import Export, UnknownKindError

    format, path = _choose(options["format"], options["output"])
    to_stdout = path in ("-", "/dev/stdout", "/dev/fd/1") and format != "parquet"
    if format == "perfetto" and to_stdout and (options["output"] is None or os.isatty(1)):
        raise click.UsageError("a Perfetto trace is not text: add -o trace.pftrace")
    # So that a batch system's kill, like Ctrl-C, leaves no partial file.
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _exit)
    # Whatever reads our stdout may be printing to the same terminal as the bar.
    progress = not to_stdout or os.path.isfile(1)
    force = options["force"]
    with open_inputs(options, progress=progress) as inputs:
        try:
            export = Export(inputs, _kind_names(options["kinds"]))
            if format == "parquet":
                export.parquet(path, force=force)
            elif to_stdout:
                files.standard_stream("stdout", remedy="add -o FILE")
                inputs.check_output("-", force=True)
                with open(1, "wb", closefd=False) as stdout:
                    getattr(export, format)(stdout.write)
            else:
                inputs.check_output(path, force=force)
                with files.replacing(path, force=force) as file:
                    getattr(export, format)(file.write)
        except UnknownKindError as error:
            values.parse_kinds([error.name], "--kind")  # refuses it, and offers the nearest
            raise
        except OSError as error:
            inputs.hide_progress()
            if to_stdout and isinstance(error, BrokenPipeError):  # as in `| head`: no failure
                say("stopped early, because the program that reads stdout closed it")
                return
            raise files.cannot_write("stdout" if to_stdout else path, error) from None
        for remark in export.remarks(None if to_stdout else path):
            say(remark)


def _kind_names(texts: Iterable[str]) -> list[str]:
    """Spell our own kinds as their records do. Any other word may be a user's kind."""
    names = []
    for word in values.split_commas(texts):
        if word.lower() == "all":
            return ["all"]
        try:
            names += [kind.kind for kind in values.parse_kinds([word], "--kind")]
        except click.UsageError:
            names.append(word)
    return names


def _exit(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


def _choose(format: str | None, path: str | None) -> tuple[str, str]:
    format = format or _SUFFIXES.get(os.path.splitext((path or "").rstrip("/"))[1].lower())
    if format is None:
        raise click.UsageError(f"add --format, with one of {', '.join(FORMATS)}")
    if path == "":
        raise click.UsageError("-o needs a name")
    if format == "parquet" and path in (None, "-"):
        raise click.UsageError("Parquet is written as a folder: add -o FOLDER")
    return format, path or "-"
