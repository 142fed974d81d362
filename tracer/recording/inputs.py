"""Reading inputs, for the library and every command alike.

Each pass over the files goes through the same steps:

    files -> events -> one clock -> spans -> narrowed -> [time order] -> each thing once

Texts are read before recordings, from whose headers they may get a host and a clock. Unless time
order is asked for, one file follows another. That holds one frame at a time however many hosts
there are, and the analysis needs no order between traces.

numpy is imported only to narrow, to merge by time, or to place a PyTorch trace.
"""

import functools
import itertools
import os
import stat
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING

from tracer import files
from tracer.errors import InputError, OutputError
from tracer.kfd.pairing import Pairers
from tracer.recording import paths as naming
from tracer.recording.events import FileReader, Needs, Tally, first_header, needs_nothing
from tracer.recording.merge import without_overlaps
from tracer.recording.selection import Selection
from tracer.recording.texts import with_hosts, with_stderr_in_its_boot, without_repeated_lines
from tracer.records.batch import Batch, PairedBatch
from tracer.records.header import Header, trace_key
from tracer.records.kfd import SPANS
from tracer.records.overlap import Overlaps
from tracer.text import plural

if TYPE_CHECKING:
    from tracer.recording.narrowing import Selector

MAX_PROBLEMS = 10  # that are spelled out in `warnings`
PARALLEL_BYTES = 1 << 20  # of input, below which starting workers gains nothing

# Is told what is being done, and how many bytes of how many, if that is known, have been read.
Progress = Callable[[str, int, int | None], None]


class Inputs:
    """Recordings, texts and folders of them. Iterate for their paired, narrowed batches.

    Each iteration starts again, if they are `rereadable`. A file counts once, however often it is
    named. Failures are InputError. With several `workers`, the files of different recorders may be
    read in that many processes at once, and their batches then come in turns. With `flatten`,
    tables may hold `Counts`, which suits only the analysis.
    """

    def __init__(
        self,
        paths: Iterable[naming.StrPath],
        selection: Selection | None = None,
        *,
        page_size: int = 4096,
        in_time_order: bool = False,
        progress: Progress | None = None,
        workers: int = 1,
        flatten: bool = False,
    ) -> None:
        named = [os.fspath(path) for path in paths]
        self.files = naming.distinct(naming.find_files(named))
        self._passed_over = naming.kernel_logs_passed_over(named, self.files)
        self.narrowed = bool(selection)
        self.dispensable = _dispensable(self.files, set(named))
        sizes = [_size(path, may_be_gone=path in self.dispensable) for path in self.files]
        self.rereadable = None not in sizes
        self.total_bytes = sum(filter(None, sizes)) if self.rereadable else None
        self._reader = FileReader(page_size, self.dispensable, flatten=flatten)
        self._in_time_order = in_time_order
        self._progress = progress
        self._workers = workers
        self._tally = Tally()
        self.selector = _make_selector(selection) if selection else None
        self._first_trace: Hashable = None
        self._has_several_traces = len(self.files) > 1
        self._has_searched = False
        self._was_opened = False
        self._was_read_through = False

    @property
    def complete(self) -> bool:
        """Whether every file that has been read so far was whole."""
        return self._tally.complete

    @property
    def problems(self) -> list[str]:
        """A line for each thing that was wrong with those files."""
        return self._tally.problems

    @property
    def bytes_read(self) -> int:
        """How far the latest pass has got."""
        return self._tally.bytes_read

    @property
    def warnings(self) -> list[str]:
        """What to tell the user after a whole pass: the first few problems, and any doubts."""
        lines = self.problems[:MAX_PROBLEMS]
        if len(self.problems) > MAX_PROBLEMS:
            more = plural(len(self.problems) - MAX_PROBLEMS, "more problem")
            lines.append(f"and {more} in the inputs")
        for path in self._passed_over[:MAX_PROBLEMS]:
            lines.append(f"a folder stands for its recordings, so {path} was not read: name it too")
        if self._tally.copies:
            lines.append("a trace is in the inputs twice, and is counted once")
        return lines + (self.selector.warnings if self.selector else [])

    @property
    def merged(self) -> bool:
        """Whether there are several files or traces, so that records need `host` and `unix_ns`.

        Asked before a single file has been read, this looks through it; do not ask first while
        iterating. A pipe is known only as far as it has been read.
        """
        if not self._has_several_traces and not self._was_read_through and self.rereadable:
            for _ in self._look_through(needs_nothing):
                if self._has_several_traces:
                    break
        return self._has_several_traces

    def preview(self) -> Iterator[Batch]:
        """Look ahead at the events, neither paired nor narrowed. A pipe gives none.

        Of the files that lie outside the selection, this may give only the context.
        """
        if not self.rereadable:
            return iter(())
        self.search()
        return self._look_through(self.selector.needs if self.selector else None)

    def chosen_pids(self) -> set[int]:
        """Look for the selection's processes, and return their pids on their hosts."""
        self.search()
        return self.selector.chosen_pids() if self.selector else set()

    def check_output(self, path: str, *, force: bool) -> None:
        """Refuse to write over an input, or over anything else without `force`. "-" is stdout."""
        file = 1 if path == "-" else path
        if not os.path.isfile(file):
            return
        if files.identity(file) in self._identities:
            name = "stdout" if path == "-" else path
            raise OutputError(f"{name} is one of the inputs", remedy="choose another name")
        if not force and path != "-":
            raise files.already_exists(path)

    @functools.cached_property
    def _identities(self) -> frozenset[Hashable]:
        return frozenset(map(files.identity, self.files))

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def batches(self, *, spans: bool | None = True) -> Generator[Batch, None, None]:
        """Yield the batches. Without `spans` they have only the events, which can be quicker.

        None is for a caller who pairs for itself: it gets spans only where we had to change them.
        """
        self.search()
        if self._was_opened and not self.rereadable:
            raise InputError("a pipe can be read only once", remedy="save it to a file first")
        self._was_opened = True
        if self.selector:
            self.selector.rewind()
        tally = self._tally = Tally()
        has_lanes = len(self.files) > 1 and len(self._lanes) > 1
        # A caller who pairs for itself needs every event, unless it is only going to show them.
        counts_once = spans is not None or self._in_time_order
        pairs = bool(spans or self.narrowed or (spans is None and counts_once and has_lanes))
        batches = self._watch("Reading", tally, self._merged(tally, pairs=pairs))
        if counts_once and has_lanes:
            batches = map(Overlaps(is_source=True).filter, batches)
        elif counts_once:
            batches = without_overlaps(batches, self._read_again if self.rereadable else None)
        for batch in batches:
            if pairs and spans is None:
                batch = PairedBatch.of(batch)
            yield batch.without(SPANS) if spans is False else batch
        if self.selector:
            self.selector.check_hosts()
        self._finished()

    def _read_again(self) -> Iterator[Batch]:
        pairers = Pairers()
        needs = self.selector.needs if self.selector else None
        for events in self._events(self.files, Tally(), needs):
            yield from pairers.feed(events)

    def _finished(self) -> None:
        """Called after each whole pass, for a subclass that has something to say then."""

    def search(self) -> None:
        """Find what the selection refers to, if that has not been done. Iterating does it too."""
        selector = self.selector
        if selector is None or self._has_searched:
            return
        if self.rereadable:
            selector.search(self._look_through)
        elif selector.must_search:
            raise InputError(
                "--job, --around, times of day and times before the end read the input twice, "
                "which a pipe does not allow",
                remedy="save it to a file first",
            )
        self._has_searched = True

    def _look_through(self, needs: Needs | None) -> Iterator[Batch]:
        tally = Tally()
        return self._watch("Searching", tally, self._events(self.files, tally, needs))

    def _watch(self, doing: str, tally: Tally, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            if not self._has_several_traces:
                self._first_trace = self._first_trace or trace_key(batch.header)
                self._has_several_traces = trace_key(batch.header) != self._first_trace
            self._show(doing, tally)
            yield batch
        if not tally.has_records and tally.first_failure:
            raise tally.first_failure
        self._was_read_through = True

    def _show(self, doing: str, tally: Tally) -> None:
        if self._progress:
            self._progress(doing, tally.bytes_read, self.total_bytes)

    def _merged(self, tally: Tally, *, pairs: bool) -> Iterator[Batch]:
        def read(lane: list[str], tally: Tally = tally) -> Iterator[Batch]:
            return self._narrowed(lane, tally, pairs=pairs)

        if self._in_time_order and len(self._lanes) > 1:
            from tracer.recording import order

            streams = (order.Stream(_start_unix_ns(lane[0]), read(lane)) for lane in self._lanes)
            return order.in_time_order(streams)
        if self._workers > 1 and self._is_a_fleets_history():
            from tracer.recording import parallel

            selector = self.selector
            return parallel.read_lanes(
                self._lanes,
                read,
                tally,
                workers=self._workers,
                learnt=lambda: selector and selector.learnt(),
                learn=lambda learnt: selector.learn(learnt) if selector else None,
            )
        return read(self.files)

    def _is_a_fleets_history(self) -> bool:
        """Only small records take long enough to read to be worth sending between processes."""
        is_large = (self.total_bytes or 0) >= PARALLEL_BYTES
        return is_large and all(map(naming.recorder_of, self.files)) and len(self._lanes) > 1

    def _narrowed(self, paths: list[str], tally: Tally, *, pairs: bool) -> Iterator[Batch]:
        selector = self.selector
        pairers = Pairers()
        for events in self._events(paths, tally, selector.needs if selector else None):
            for batch in pairers.feed(events) if pairs else [events]:
                if selector is None:
                    yield batch
                else:
                    self._show("Reading", tally)  # much may be read before anything is kept
                    yield from selector.feed(batch)

    def _events(self, paths: list[str], tally: Tally, needs: Needs | None) -> Iterator[Batch]:
        if len(self.files) == 1:
            return self._reader.read(paths, tally, needs)
        texts = [path for path in paths if path not in self._recordings]
        recordings = [path for path in paths if path in self._recordings]
        batches = self._reader.read(recordings, tally, needs)
        if texts:
            from_texts = with_hosts(without_repeated_lines(self._texts(texts, tally)))
            if not self._recordings:  # or else each text has been given its place beside those
                from_texts = with_stderr_in_its_boot(from_texts)
            batches = itertools.chain(from_texts, batches)
        return batches

    def _texts(self, paths: list[str], tally: Tally) -> Iterator[Batch]:
        if not self._recordings:
            return self._reader.read(paths, tally)
        from tracer.recording.align import onto_recordings

        def recordings() -> Iterator[Batch]:
            return self._reader.read(list(self._recordings), Tally(), needs_nothing)

        return onto_recordings(self._reader.read(paths, tally, beside=self._headers), recordings)

    @functools.cached_property
    def _recordings(self) -> dict[str, None]:
        """The files that are recordings. A pipe cannot be looked into, so it counts as a text."""
        return {
            path: None
            for path in self.files
            if (naming.is_named_as_recording(path) and os.path.isfile(path)) or first_header(path)
        }

    @functools.cached_property
    def _headers(self) -> list[Header]:
        """The first header of each trace with which a recording begins."""
        found: dict[Hashable, Header] = {}
        for header in filter(None, map(first_header, self._recordings)):
            found.setdefault(header.trace_id or header, header)
        return list(found.values())

    @functools.cached_property
    def _lanes(self) -> list[list[str]]:
        """The files, in groups that continue each other and so must be read in turn."""
        lanes: dict[Hashable, list[str]] = {}
        for path in self.files:
            key = naming.recorder_of(path)
            if key is None:
                header = first_header(path)
                key = (header and header.trace_id) or naming.log_of(path)
            lanes.setdefault(key, []).append(path)
        return list(lanes.values())


def _make_selector(selection: Selection) -> "Selector":
    from tracer.recording.narrowing import Selector

    return Selector(selection)


def _dispensable(paths: list[str], named: set[str]) -> frozenset[str]:
    """Choose the files that we can do without: a folder's, and a flight recorder's."""
    if len(paths) == 1:
        return frozenset()
    return frozenset(path for path in paths if path not in named or naming.recorder_of(path))


def _size(path: str, *, may_be_gone: bool) -> int | None:
    """Return a file's size, or None if it can be read only once."""
    if path == "-":
        files.standard_stream("stdin")
        return None
    try:
        status = os.stat(path)
    except OSError as error:
        if may_be_gone:
            return 0
        raise naming.cannot_read(path, error) from None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _start_unix_ns(path: str) -> int:
    header = first_header(path)
    return (header and header.start_unix_ns) or 0
