"""`kfd-tracer export`: recordings in other tools' formats."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from tracer.cli import inputs as input_options
from tracer.cli.inputs import Inputs, open_inputs
from tracer.cli.messages import say
from tracer.cli.plan import with_options
from tracer.cli.values import parse_kinds
from tracer.errors import OutputError, remedy
from tracer.text import plural

if TYPE_CHECKING:
    from tracer.records import Record
    from tracer.records.batch import Batch

Kinds = Sequence[type["Record"]]

FORMATS = ("jsonl", "csv", "perfetto", "parquet")
_SUFFIXES = {f".{name}": name for name in FORMATS} | {
    ".ndjson": "jsonl",
    ".pftrace": "perfetto",
    ".perfetto-trace": "perfetto",
}
_TEXT_PIECE_RECORDS = 8192


def _complete_kind(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    from tracer.records.schema import BY_NAME

    return [name for name in BY_NAME if name.startswith(start)]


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
    shell_complete=_complete_kind,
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
    format, path = _choose(options["format"], options["output"])
    kinds = parse_kinds(options["kinds"], "--kind")
    to_stdout = path in ("-", "/dev/stdout", "/dev/fd/1") and format != "parquet"
    if format == "perfetto" and to_stdout and (options["output"] is None or os.isatty(1)):
        raise click.UsageError("a Perfetto trace is not text: add -o trace.pftrace")
    # So that a batch system's kill, like Ctrl-C, leaves no partial file.
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _exit)
    # Whatever reads our stdout may be printing to the same terminal as the bar.
    progress = not to_stdout or os.path.isfile(1)
    with open_inputs(options, progress=progress) as inputs:
        export = _Export(inputs, kinds, force=options["force"])
        try:
            if format == "parquet":
                export.parquet(path)
            else:
                with export.open_stdout() if to_stdout else export.open_file(path) as file:
                    getattr(export, format)(file.write)
        except OSError as error:
            inputs.hide_progress()
            if to_stdout and isinstance(error, BrokenPipeError):  # as in `| head`: no failure
                say("stopped early, because the program that reads stdout closed it")
                return
            name = "stdout" if to_stdout else path
            raise OutputError(f"cannot write {name}: {remedy(error)}") from None
        export.conclude(None if to_stdout else path)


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


class _Export:
    """One run: a method for each format, and what is worth saying afterwards."""

    def __init__(self, inputs: Inputs, kinds: Kinds, *, force: bool) -> None:
        self._inputs, self._kinds, self._force = inputs, kinds, force
        self._records = self._losses = 0
        self._simulated: set[bool] = set()
        self._has_wall_clock: set[bool] = set()

    def open_stdout(self) -> BinaryIO:
        if sys.stdout is None:
            raise OutputError("stdout is closed: add -o FILE")
        self._inputs.check_output("-", force=True)
        return open(1, "wb", closefd=False)

    def open_file(self, path: str) -> contextlib.AbstractContextManager[BinaryIO]:
        from tracer.export.destination import open_file

        self._inputs.check_output(path, force=self._force)
        return open_file(path, force=self._force)

    def _watch(self, batches: Iterable["Batch"]) -> Iterator["Batch"]:
        from tracer.records import Dropped, Lost

        for batch in batches:
            self._simulated.add(batch.header.simulated)
            self._has_wall_clock.add(batch.header.unix_ns(0) is not None)
            for kind, table in batch.tables.items():
                if not self._kinds or kind in self._kinds:
                    self._records += table.length
                elif kind in (Lost, Dropped):
                    self._losses += table.length
            yield batch

    def _chosen(self, batches: Iterable["Batch"]) -> Iterator["Batch"]:
        for batch in self._watch(batches):
            yield batch.only(self._kinds) if self._kinds else batch

    def _text(self, write: Callable[[bytes], object], encode: Callable[["Batch"], str]) -> None:
        for batch in self._chosen(self._inputs):
            for piece in batch.pieces(_TEXT_PIECE_RECORDS):
                write(encode(piece).encode("utf-8", "backslashreplace"))

    def jsonl(self, write: Callable[[bytes], object]) -> None:
        from tracer.export import jsonl

        inputs = self._inputs
        merged = inputs.merged
        # Whether a pipe holds several traces shows only as it is read.
        self._text(
            write,
            lambda batch: jsonl.encode(
                batch, merged=merged if inputs.rereadable else inputs.merged
            ),
        )

    def csv(self, write: Callable[[bytes], object]) -> None:
        from tracer.export.csv import Encoder
        from tracer.records.schema import KINDS

        encoder = Encoder(self._kinds or KINDS)
        title = [encoder.title]

        # The title waits for the first batch, so that an unreadable input writes nothing.
        def encode(batch: "Batch") -> str:
            return (title.pop() if title else "") + encoder.encode(batch)

        self._text(write, encode)
        write("".join(title).encode())

    def perfetto(self, write: Callable[[bytes], object]) -> None:
        from tracer.export.perfetto import timeline, tracks

        inputs, names = self._inputs, tracks.Names()
        for batch in inputs.preview():
            names.learn(batch)
        wall_clock = not inputs.rereadable or inputs.merged
        timeline.write(
            self._watch(inputs), write, wall_clock=wall_clock, kinds=self._kinds, names=names
        )
        if len(self._has_wall_clock) > 1:
            say("a text log has no wall-clock time, so it is drawn in 1970: export it by itself")

    def parquet(self, path: str) -> None:
        from tracer.export import parquet
        from tracer.export.destination import files_in, open_folder
        from tracer.recording.merge import with_hosts
        from tracer.records.schema import KINDS

        for old in files_in(path, parquet.FILES):
            self._inputs.check_output(old, force=True)
        with open_folder(path, parquet.FILES, force=self._force) as folder:
            parquet.write(self._chosen(with_hosts(self._inputs)), folder, self._kinds or KINDS)

    def conclude(self, path: str | None) -> None:
        if self._losses:
            places = plural(self._losses, "place")
            say(f"records may be missing in {places}: add --kind lost,dropped to see where")
        if not self._records:
            of_kinds = " of those kinds" if self._kinds else ""
            say(f"there are no records{of_kinds} to export: kfd-tracer report says what was traced")
        elif path or True in self._simulated:
            label = "" if True not in self._simulated else " (simulated)"
            label = " (some simulated)" if len(self._simulated) > 1 else label
            say(f"exported {plural(self._records, 'record')}{label} to {path or 'stdout'}")
