"""What `report`, `diff` and `export` share: reading, merging and narrowing their files.

@with_options(inputs)  # `inputs.NARROWING` is the same without the FILE... argument
def command(**options):
    with open_inputs(options) as inputs:
        for batch in inputs: ...
"""

import contextlib
import datetime
import functools
import os
import re
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from tracer.cli.messages import say
from tracer.cli.progress import Bar
from tracer.cli.values import DURATION, PAGE_SIZE_OPTION
from tracer.errors import InputError, OutputError
from tracer.text import parse_duration, plural

if TYPE_CHECKING:
    from tracer.recording.reader import Recording
    from tracer.recording.selection import Moment, Selection
    from tracer.records.batch import Batch

MAX_WARNINGS = 10
MAX_TRACES = 100_000  # that are checked for copies
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def _parse_moment(text: str) -> "Moment":
    from tracer.recording.selection import Moment

    text = text.strip()
    with contextlib.suppress(ValueError):
        return Moment(parse_duration(text.removeprefix("-")), "end" if text[0] == "-" else "start")
    with contextlib.suppress(ValueError, OverflowError):
        when = datetime.datetime.fromisoformat(re.sub(r" ?UTC$", "Z", text)).astimezone()
        return Moment((when - _EPOCH) // datetime.timedelta(microseconds=1) * 1000, "unix")
    raise ValueError(
        f"{text!r} is not a time: write 90s (after the start), -5m (before the end) "
        "or a date and time like 2026-03-01T04:30"
    )


def _parse_pids(text: str) -> list[tuple[str | None, int]]:
    pids = []
    for part in text.split(","):
        host, _, pid = part.strip().rpartition(":")
        if not re.fullmatch(r"[0-9]{1,10}", pid) or int(pid) >= 2**31:
            raise ValueError(f"{part!r} is not a pid: write one like 4242 or node7:4242")
        pids.append((host or None, int(pid)))
    return pids


def _parsed(parse: Callable[[str], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def callback(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
        try:
            if parameter.multiple:
                return [item for text in value for item in parse(text)]
            return None if value is None else parse(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


# A path that cannot be read gets the reader's message, not click's.
FILE = click.Path(allow_dash=True, readable=False)

# An option group, for `with_options`.
NARROWING = types.ModuleType("narrowing")
_NARROWING: list[Any] = [
    click.option(
        "--since",
        metavar="TIME",
        callback=_parsed(_parse_moment),
        help="Leave out what came earlier: 90s after the start, -5m before the end, or a date "
        "and time.",
    ),
    click.option(
        "--until",
        metavar="TIME",
        callback=_parsed(_parse_moment),
        help="Leave out what came later.",
    ),
    click.option(
        "--around",
        type=click.Choice(["reset", "vm-fault", "stall"]),
        help="Keep the time around the last reset, the last VM fault or the longest stall.",
    ),
    click.option(
        "--margin",
        type=DURATION,
        help="How much --around keeps on either side.  [default: 10s]",
    ),
    click.option(
        "--pid",
        "pids",
        metavar="[HOST:]PID",
        multiple=True,
        callback=_parsed(_parse_pids),
        help="Keep this process. May be repeated.",
    ),
    click.option(
        "--job",
        "jobs",
        metavar="ID",
        multiple=True,
        help="Keep this Slurm job's processes. May be repeated.",
    ),
    PAGE_SIZE_OPTION,
    click.option("--strict", is_flag=True, help="Exit with 1 if a file is cut off or damaged."),
]
vars(NARROWING)["OPTIONS"] = _NARROWING
OPTIONS = [
    click.argument("files", metavar="FILE...", nargs=-1, required=True, type=FILE),
    *_NARROWING,
]


def _selection(options: Mapping[str, Any]) -> "Selection":
    from tracer.recording.selection import Selection

    since, until, around, margin = map(options.get, ("since", "until", "around", "margin"))
    if around and (since or until):
        raise click.UsageError("--around chooses the time itself: leave out --since and --until")
    if margin is not None and not around:
        raise click.UsageError("--margin needs --around")
    if since and until and since.origin == until.origin:
        forwards = -1 if since.origin == "end" else 1
        if (until.ns - since.ns) * forwards <= 0:
            raise click.UsageError("--until must be later than --since")
    return Selection(
        since=since,
        until=until,
        around=around,
        pids=frozenset(options.get("pids", ())),
        jobs=frozenset(options.get("jobs", ())),
        **({} if margin is None else {"margin_ns": margin}),
    )


class Inputs:
    """Iterate for the paired, narrowed batches. Each iteration starts again, if `rereadable`."""

    def __init__(
        self, recording: "Recording", files: Sequence[str], selection: "Selection", bar: Bar
    ) -> None:
        from tracer.recording.selection import Selector

        self.files = files
        self.narrowed = bool(selection)
        self._recording = recording
        self._bar = bar
        self._selector = Selector(selection)
        self._several_traces = len(files) > 1
        self._read_through = self._looked_ahead = False
        self._repeated: str | None = None

    @property
    def complete(self) -> bool:
        """Whether every file was whole. Known once they have been read."""
        return self._recording.complete

    @property
    def problems(self) -> Sequence[str]:
        """A line for each cut or damage. They have been printed."""
        return self._recording.problems

    @property
    def rereadable(self) -> bool:
        return self._recording.rereadable

    @property
    def merged(self) -> bool:
        """Whether there are several files or traces, so that records need `host` and `unix_ns`.

        Asked before a single file has been read, this looks through it; do not ask first while
        iterating. A pipe is known only as far as it has been read.
        """
        if not self._several_traces and not self._read_through:
            for _ in self.preview():
                if self._several_traces:
                    break
        return self._several_traces

    def preview(self) -> Iterator["Batch"]:
        """A quick look ahead at every event, neither paired nor narrowed. A pipe gives none."""
        return self._read("Searching", spans=False) if self.rereadable else iter(())

    def check_output(self, path: str, *, force: bool) -> None:
        """Refuse to write over an input, or over anything else without --force. "-" is stdout."""
        from tracer.recording.merge import identity

        file = 1 if path == "-" else path
        if os.path.isfile(file):
            if identity(file) in self._identities:
                name = "stdout" if path == "-" else path
                raise OutputError(f"{name} is one of the inputs: choose another name")
            if not force and path != "-":
                raise OutputError(f"{path} exists: choose another name, or add --force")

    @functools.cached_property
    def _identities(self) -> frozenset[Hashable]:
        from tracer.recording.merge import identity

        return frozenset(map(identity, self.files))

    def hide_progress(self) -> None:
        """Call before printing anything while the batches have not all been read."""
        self._bar.close()

    def __iter__(self) -> Iterator["Batch"]:
        self._look_ahead()
        batches = self._read("Reading", spans=True)
        yield from self._selector.narrow(batches) if self.narrowed else batches
        self._bar.close()
        for problem in self.problems[:MAX_WARNINGS]:
            say(problem)
        if (more := len(self.problems) - MAX_WARNINGS) > 0:
            say(f"and {plural(more, 'more problem')} in the inputs")
        if self._repeated:
            say(
                f"a trace of {self._repeated} is in the inputs twice, and counts twice: omit a copy"
            )
        if self.narrowed and not self._selector.matched:
            say("nothing in the inputs matches: widen --since and --until, or check --pid")

    def _look_ahead(self) -> None:
        selection = self._selector.selection
        needs_window = selection.around or selection.counts_from_end
        if self._looked_ahead or not (selection.jobs or needs_window):
            return
        if not self.rereadable:
            raise InputError(
                "--job, --around and times before the end read the input twice, which a pipe "
                "does not allow: save it to a file first"
            )
        if selection.jobs:
            self._selector.find_jobs(self._read("Searching", spans=False))
        if needs_window:
            self._selector.find_window(self._read("Searching", spans=selection.around == "stall"))
        self._looked_ahead = True

    def _read(self, doing: str, *, spans: bool) -> Iterator["Batch"]:
        from tracer.recording.merge import with_hosts
        from tracer.recording.selection import trace_key

        recording, first = self._recording, list[Hashable]()
        batches = recording.batches(spans=spans)
        ended = set[Hashable]()
        for batch in with_hosts(batches) if len(self.files) > 1 else batches:
            if batch.end and batch.header.trace_id and len(ended) < MAX_TRACES:
                if (key := (batch.header.trace_id, batch.end.time_ns)) in ended:
                    self._repeated = batch.header.host or "an unknown host"
                ended.add(key)
            first = first or [trace_key(batch.header)]
            self._several_traces |= trace_key(batch.header) != first[0]
            self._bar.show(doing, recording.bytes_read, recording.total_bytes)
            yield batch
        self._read_through = True


@contextlib.contextmanager
def open_inputs(
    options: Mapping[str, Any], files: Sequence[str] | None = None, *, progress: bool = True
) -> Iterator[Inputs]:
    """The FILE... of `options`, or `files`. With --strict, leaving raises if one was not whole."""
    from tracer.recording.merge import distinct
    from tracer.recording.reader import find_files, read

    selection = _selection(options)
    paths = distinct(map(os.fspath, find_files(options["files"] if files is None else files)))
    with (
        read(*paths, page_size=options.get("page_size", 4096)) as recording,
        contextlib.closing(Bar(wanted=progress)) as bar,
    ):
        inputs = Inputs(recording, paths, selection, bar)
        yield inputs
        if options.get("strict") and (inputs.problems or not inputs.complete):
            raise InputError("an input is cut off or damaged: without --strict, that is a warning")
