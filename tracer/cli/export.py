"""`kfd-tracer export`: recordings in other tools' formats."""

import os
import signal
from typing import ClassVar

import attrs
import click

from tracer.cli import declare, summary, values
from tracer.cli.declare import option
from tracer.cli.inputs import FileArguments, NarrowingOptions, WindowOptions, open_files
from tracer.cli.messages import say

FORMATS = ("jsonl", "csv", "perfetto", "parquet")
_SUFFIXES = {f".{name}": name for name in FORMATS} | {
    ".ndjson": "jsonl",
    ".pftrace": "perfetto",
    ".perfetto-trace": "perfetto",
}
_NAMES_OF_STDOUT = (None, "-", "/dev/stdout", "/dev/fd/1")


@attrs.frozen(kw_only=True)
class ExportOptions:
    HEADING: ClassVar[str] = "What to write"

    format: str | None = option(
        "--format",
        type=click.Choice(FORMATS),
        help="JSON lines for scripts, CSV for spreadsheets, Perfetto for a timeline, or Parquet "
        "for SQL.  [default: what OUT's suffix says]",
    )
    output: str | None = option(
        "-o",
        "--output",
        metavar="OUT",
        type=values.PATH,
        help="The file to write, or the folder for parquet.  [default: stdout, for jsonl and csv]",
    )
    force: bool = option("--force", is_flag=True, help="Replace OUT if it exists.")
    kinds: tuple[str, ...] = option(
        "--kind",
        metavar="KIND",
        multiple=True,
        shell_complete=values.complete_kind,
        help="Keep records of this kind. process_stall has one for each stall of a process, and "
        "incident one for each fault, hang or reset. May be repeated.",
    )

    def choose_format(self) -> str:
        """Return the format, or raise a usage error if it does not go with the output."""
        _, suffix = os.path.splitext((self.output or "").rstrip("/"))
        format = self.format or _SUFFIXES.get(suffix.lower())
        if format is None:
            raise click.UsageError(f"add --format, with one of {', '.join(FORMATS)}")
        if self.output == "":
            raise click.UsageError("-o needs a name")
        if format == "parquet" and self.output in (None, "-"):
            raise click.UsageError("Parquet is written as a folder: add -o FOLDER")
        on_terminal = self.output in _NAMES_OF_STDOUT and os.isatty(1)
        if format == "perfetto" and (self.output is None or on_terminal):
            raise click.UsageError("a Perfetto trace is not text: add -o trace.pftrace")
        return format

    def kind_names(self) -> list[str]:
        """Spell our own kinds as their records do. Any other word may be a kind in the inputs."""
        names = []
        for word in values.split_commas(self.kinds):
            if word.lower() == "all":
                return ["all"]
            try:
                names += [kind.kind for kind in values.parse_kinds([word], "--kind")]
            except click.UsageError:
                names.append(word)
        return names


@declare.command("export")
def command(
    arguments: FileArguments,
    wanted: ExportOptions,
    window: WindowOptions,
    narrowing: NarrowingOptions,
) -> None:
    """Convert recordings for other tools.

    FILE may also be a log, a PyTorch profiler trace, a folder, or - for standard input. Several
    are merged.

    \b
      kfd-tracer export trace.msgpack --format csv --kind process_stall
      kfd-tracer export trace.msgpack torch.json -o trace.pftrace
      kfd-tracer export recordings/ --format parquet -o history
    """
    format = wanted.choose_format()
    path = wanted.output
    if path in _NAMES_OF_STDOUT and format != "parquet":
        path = None
    summary.use_one_thread()
    from tracer.export.convert import Export, UnknownKindError  # which imports numpy

    # So that a batch system's kill, like Ctrl-C, leaves no partial file.
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _exit)
    # Whatever reads our stdout may be printing to the same terminal as the bar.
    progress = path is not None or os.path.isfile(1)
    with open_files(arguments.files, window, narrowing, progress=progress) as inputs:
        try:
            export = Export(inputs, wanted.kind_names())
            export.write(format, path, force=wanted.force)
        except UnknownKindError as error:
            values.parse_kinds([error.name], "--kind")  # refuses it, and offers the nearest
            raise click.UsageError(f"--kind: {error}") from None
        except BrokenPipeError:  # as in `| head`, which is no failure
            inputs.hide_progress()
            say("stopped early, because the program that reads stdout closed it")
            return
        for remark in export.remarks(path):
            say(remark)


def _exit(number: int, frame: object) -> None:
    raise SystemExit(128 + number)
