"""The options that name and narrow inputs, and what the commands print while they read them."""

import contextlib
import gc
import os
from collections.abc import Iterator, Sequence
from typing import ClassVar

import attrs
import click

from tracer.cli import allocator, values
from tracer.cli.declare import argument, option
from tracer.cli.messages import say
from tracer.cli.progress import Bar
from tracer.errors import InputError
from tracer.recording import inputs
from tracer.recording.moments import Moment, parse_moment
from tracer.recording.selection import LANDMARKS, Selection, parse_around, parse_pids
from tracer.records import Record

FILE = values.PATH
_TIME = values.Parsed("time", parse_moment)
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def _complete_landmark(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    return [name for name in LANDMARKS if name.startswith(start)]


def _checked_pids(text: str) -> str:
    parse_pids(text)
    return text


@attrs.frozen(kw_only=True)
class FileArguments:
    files: tuple[str, ...] = argument(metavar="FILE...", nargs=-1, required=True, type=FILE)


@attrs.frozen(kw_only=True)
class WindowOptions:
    """The options that --from takes too."""

    HEADING: ClassVar[str] = "Which part of the input"

    since: Moment | None = option(
        "--since",
        metavar="TIME",
        type=_TIME,
        help="Leave out what came earlier. A time is like 04:30, yesterday, '2026-03-01 04:30', "
        "90s (after the start) or -5m (before the end).",
    )
    until: Moment | None = option(
        "--until", metavar="TIME", type=_TIME, help="Leave out what came later."
    )
    around: str | Moment | None = option(
        "--around",
        metavar="WHAT",
        type=values.Parsed("what", parse_around),
        shell_complete=_complete_landmark,
        help="Keep the time around the longest stall, the last reset, vm-fault or other incident, "
        "or a time.",
    )
    margin_ns: int | None = option(
        "--margin",
        type=values.DURATION,
        help="How much --around keeps on either side.  [default: 10s]",
    )
    hosts: tuple[str, ...] = option(
        "--host", metavar="NAME", multiple=True, help="Keep this machine. May be repeated."
    )
    jobs: tuple[str, ...] = option(
        "--job",
        metavar="ID",
        multiple=True,
        help="Keep this Slurm job or container: its processes, machines and time. May be repeated.",
    )

    def selection(self, pids: Sequence[int | str] = ()) -> Selection:
        """Return what these options and some pids select, or raise a usage error."""
        try:
            return Selection.of(
                since=self.since,
                until=self.until,
                around=self.around,
                margin=None if self.margin_ns is None else f"{self.margin_ns}ns",
                pids=pids,
                jobs=self.jobs,
                hosts=values.split_commas(self.hosts),
            )
        except ValueError as error:
            raise click.UsageError(str(error)) from None


@attrs.frozen(kw_only=True)
class NarrowingOptions:
    """The options whose names mean something else, or are already there, beside --from."""

    HEADING: ClassVar[str] = WindowOptions.HEADING

    pids: tuple[str, ...] = option(
        "--pid",
        metavar="[HOST:]PID",
        multiple=True,
        type=values.Parsed("pid", _checked_pids),
        help="Keep this process, by its pid on the host or in its container. May be repeated.",
    )
    page_size: int = values.page_size_option()
    strict: bool = option(
        "--strict", is_flag=True, help="Exit with 1 if a file is cut off or damaged."
    )


class Inputs(inputs.Inputs):
    """Inputs that show a progress bar, and print their warnings after each whole pass."""

    def __init__(
        self,
        files: Sequence[str],
        selection: Selection,
        bar: Bar,
        *,
        page_size: int,
        for_analysis: bool,
    ) -> None:
        super().__init__(
            files,
            selection,
            page_size=page_size,
            progress=bar.show,
            workers=len(os.sched_getaffinity(0)) if for_analysis else 1,
            flatten=for_analysis,
        )
        self._bar = bar

    def hide_progress(self) -> None:
        """Call before printing anything while the batches have not all been read."""
        self._bar.close()

    def _finished(self) -> None:
        self._bar.close()
        for line in self.warnings:
            say(line)


@contextlib.contextmanager
def open_files(
    files: Sequence[str],
    window: WindowOptions | None = None,
    narrowing: NarrowingOptions | None = None,
    *,
    progress: bool = True,
    for_analysis: bool = False,
) -> Iterator[Inputs]:
    """Open a command's inputs. With --strict, leaving the block raises if one was not whole.

    `for_analysis` uses all the cores, so hosts come in turns, and flattens the host's counters.
    """
    narrowing = narrowing or NarrowingOptions()
    selection = (window or WindowOptions()).selection(narrowing.pids)
    # Decoding makes many small maps and no cycles, and collecting so often would double its cost.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    allocator.keep_freed_buffers()
    with contextlib.closing(Bar(wanted=progress)) as bar:
        opened = Inputs(
            files, selection, bar, page_size=narrowing.page_size, for_analysis=for_analysis
        )
        yield opened
    if narrowing.strict and (opened.problems or not opened.complete):
        raise InputError(
            "an input is cut off or damaged", remedy="without --strict, that is a warning"
        )


def parse_kinds_in(source: str | None, texts: Sequence[str], flag: str) -> list[type[Record]]:
    """Return the kinds that an option names: ours, or a user's own that the files `source` hold."""
    words = values.split_commas(texts)
    try:
        return values.parse_kinds(words, flag)
    except click.UsageError:
        if source is None or not os.path.exists(source):
            raise
    held = {kind for batch in inputs.Inputs([source]).preview() for kind in batch.tables}
    found = [kind for kind in held if kind.kind in words]
    names = {kind.kind for kind in found}
    return found + values.parse_kinds([word for word in words if word not in names], flag)
