"""The source that plays back recordings and logs.

Files that are complete are read by `Inputs` on a worker thread, as for any other command. A pipe,
or a file that is followed, is read by a trio task instead and fed to a `Parser`, so that each
record goes out as it comes and a cancellation loses none that had arrived.
"""

import itertools
import math
import os
from collections.abc import Generator, Iterable

import trio

from tracer.errors import InputError
from tracer.kfd import native, pump
from tracer.kfd.pairing import Pairers
from tracer.recording import paths as naming
from tracer.recording import times
from tracer.recording.inputs import Inputs
from tracer.recording.parser import Parser
from tracer.recording.selection import Selection
from tracer.recording.traces import Traces
from tracer.records.batch import Batch
from tracer.records.header import End, Header
from tracer.sources.readers import PumpReader, Reader, RegularReader, open_reader
from tracer.trace.blocking import Blocking
from tracer.trace.feed import Feed

FOLLOW_SECONDS = 0.02
FOLDER_SECONDS = 0.25  # between looks for a followed folder's next file
# A log's line that has no time waits so long for the next one that has.
SETTLE_SECONDS = 0.25
_BATCHES_A_CALL = 64  # to the worker thread, each of which has a fixed cost
_RECORDS_A_CALL = 10_000


class Replay:
    """A source that plays recordings, logs, folders of them, or "-" for standard input.

    It goes as fast as the slowest sink and loses nothing. One file follows another, unless
    `in_time_order` merges them by the wall clock. A `selection` narrows them. `page_size` is that
    of the machine that a log of driver lines comes from.

    With `follow` it waits for the last file to grow, until a recording's own end, and goes on with
    a flight recorder's next file. `realtime` reads a pipe on a native thread.

    Cancelling it ends each trace where it had got to. Afterwards, `problems` has a line for each
    thing that was wrong with the input.
    """

    relays = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        *more: str | os.PathLike[str],
        follow: bool = False,
        page_size: int = 4096,
        realtime: bool = False,
        selection: Selection | None = None,
        in_time_order: bool = False,
    ) -> None:
        self.problems: list[str] = []
        self._paths = [os.fspath(each) for each in (path, *more)]
        self._follow = follow
        self._page_size = page_size
        self._realtime = realtime
        self._selection = selection
        self._in_time_order = in_time_order

    async def __call__(
        self, feed: Feed, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        self.problems = []
        if not native.MODULE:
            feed.notice("no_native", pump.NOT_BUILT if self._realtime else native.MISSING)
        async with Blocking(self._open) as worker:
            inputs = await worker.call(_Reading.prepare)
            if not self._follow and (inputs.rereadable or len(inputs.files) > 1):
                task_status.started()
                await self._play_files(feed, worker, inputs)
                return
        pumped = self._realtime and bool(native.MODULE)
        stream = _Stream(feed, inputs, self._page_size, self.problems, pumped=pumped)
        await stream.play(self._paths, follow=self._follow, task_status=task_status)

    def _open(self) -> "_Reading":
        inputs = Inputs(
            self._paths,
            self._selection,
            page_size=self._page_size,
            in_time_order=self._in_time_order,
        )
        return _Reading(inputs)

    async def _play_files(self, feed: Feed, worker: "Blocking[_Reading]", inputs: Inputs) -> None:
        sender = _Sender(feed)
        try:
            while batches := await worker.call(_Reading.take_some):
                await sender.send(batches)
        except trio.Cancelled:
            sender.send_now(())
            sender.end_traces()
            raise
        finally:
            self.problems += inputs.problems
        for line in inputs.warnings:
            feed.notice("input", line)


class _Reading:
    """One pass over some inputs. Every call blocks."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._batches: Generator[Batch, None, None] = inputs.batches(spans=None)
        self._failure: InputError | None = None

    def prepare(self) -> Inputs:
        self._inputs.search()
        return self._inputs

    def take_some(self) -> list[Batch]:
        """Return the next few batches, or none at the end. Those before a failure are not lost."""
        batches: list[Batch] = []
        try:
            for batch in self._batches:
                batches.append(batch)
                if len(batches) >= _BATCHES_A_CALL or sum(map(len, batches)) >= _RECORDS_A_CALL:
                    break
        except InputError as failure:
            self._failure = failure
        if self._failure and not batches:
            raise self._failure
        return batches

    def close(self) -> None:
        self._batches.close()


class _Stream:
    """Plays files in turn, as their bytes come."""

    def __init__(
        self, feed: Feed, inputs: Inputs, page_size: int, problems: list[str], *, pumped: bool
    ) -> None:
        self._feed = feed
        self._inputs = inputs
        self._page_size = page_size
        self._problems = problems
        self._pumped = pumped
        self._traces = Traces()
        self._pairers = Pairers()
        self._sender = _Sender(feed)

    async def play(
        self, named: list[str], *, follow: bool, task_status: trio.TaskStatus[None]
    ) -> None:
        paths = list(self._inputs.files)
        older = None
        try:
            while paths:
                path = paths[0]
                name = naming.display_name(path)
                parser = Parser(name, page_size=self._page_size, traces=self._traces, after=older)
                try:
                    async with open_reader(path, pumped=self._pumped) as reader:
                        task_status.started()
                        task_status = trio.TASK_STATUS_IGNORED
                        goes_on = await self._play_first(reader, parser, paths, follow)
                except (OSError, InputError) as error:
                    self._leave_out(path, parser, error)
                    goes_on, paths = False, paths[1:]
                older = parser if goes_on else None
                if follow and not paths and self._traces.is_continued:
                    paths = await _wait_for_files_after(path, named)
        finally:
            self._sender.send_now(self._narrowed(self._traces.close(continued_too=True)))
        for line in self._inputs.selector.warnings if self._inputs.selector else ():
            self._feed.notice("input", line)

    def _leave_out(self, path: str, parser: Parser, error: OSError | InputError) -> None:
        """Go on without a file if we can, or else raise."""
        failure = naming.cannot_read(path, error) if isinstance(error, OSError) else error
        is_gone_or_empty = isinstance(error, FileNotFoundError | InputError)
        if parser.has_records or not is_gone_or_empty or path not in self._inputs.dispensable:
            raise failure from None
        self._problems.append(f"{failure.cause}: it was left out")
        self._feed.notice("input", self._problems[-1])

    async def _play_first(
        self, reader: Reader, parser: Parser, paths: list[str], follow: bool
    ) -> bool:
        """Play the first of `paths`, and take it off unless its name now means a new file.

        Returns whether the next file goes on with the same log.
        """
        if isinstance(reader, PumpReader):
            parser.log_header.settings["priority"] = reader.priority
            if reader.priority == "normal":
                self._feed.notice("priority", pump.NOT_ALLOWED)
        running = isinstance(reader, RegularReader) and await reader.is_being_written()
        replaced = None
        try:
            replaced = await self._read(reader, parser, follow and len(paths) == 1)
            continued = replaced or (len(paths) > 1 and naming.continues(*paths[:2]))
            await self._send(parser.finish(continued=continued, running=running))
        except trio.Cancelled:
            self._sender.send_now(())
            if replaced is None:
                self._sender.send_now(self._narrowed(parser.feed(reader.rest())))
                self._sender.send_now(self._narrowed(parser.finish(stopped=True, running=running)))
            raise
        finally:
            self._problems += parser.problems
            for problem in parser.problems:
                self._feed.notice("input", problem)
        if replaced:
            self._feed.notice("input", f"{paths[0]} was replaced, so it is read from its new start")
        else:
            del paths[0]
        return continued

    async def _read(self, reader: Reader, parser: Parser, follow: bool) -> bool:
        """Read to the end. Returns True if a followed file's name now means another."""
        settle_at = math.inf
        while True:
            data = None
            # A read of a regular file must not be cancelled, or its bytes would be lost.
            with trio.move_on_at(math.inf if isinstance(reader, RegularReader) else settle_at):
                data = await reader.read()
            if data:
                await self._send(itertools.chain(parser.feed(data), parser.flush()))
                settle_at = trio.current_time() + SETTLE_SECONDS if parser.is_waiting else math.inf
                continue
            if data is not None:
                if not (follow and isinstance(reader, RegularReader)) or parser.has_ended:
                    return False
                # A recorder ends a file before it packs it, so the rest is in the one that we hold.
                if await reader.was_replaced():
                    rest = await reader.read()
                    if not rest:
                        return True
                    await self._send(parser.feed(rest))
                    continue
                await trio.sleep(FOLLOW_SECONDS)
            if trio.current_time() >= settle_at:
                settle_at = math.inf
                await self._send(parser.flush(settle=True))

    async def _send(self, batches: Iterable[Batch]) -> None:
        await self._sender.send(self._narrowed(batches))

    def _narrowed(self, batches: Iterable[Batch]) -> Iterable[Batch]:
        selector = self._inputs.selector
        if selector is None:
            return batches
        paired = itertools.chain.from_iterable(map(self._pairers.feed, batches))
        return itertools.chain.from_iterable(map(selector.feed, paired))


async def _wait_for_files_after(path: str, named: list[str]) -> list[str]:
    """Return the next files of the flight recorder that wrote `path`, in a named folder."""
    recorder = naming.recorder_of(path)
    folders = list(filter(os.path.isdir, named))
    if recorder is None or not folders or path in named:
        return []
    while True:
        found = await trio.to_thread.run_sync(naming.find_files, folders, abandon_on_cancel=True)
        later = [each for each in found if naming.recorder_of(each) == recorder and each > path]
        if later:
            return later
        await trio.sleep(FOLDER_SECONDS)


class _Sender:
    """Keeps the batches that a cancellation catches on their way, so that they are still sent."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._unsent: Iterable[Batch] = ()
        self._unended: dict[Header, int | None] = {}  # with the latest time of each

    async def send(self, batches: Iterable[Batch]) -> None:
        remaining = iter(batches)
        for batch in remaining:
            self._unsent = itertools.chain([batch], remaining)
            await self._feed.send(batch)
            self._unsent = ()
            self._note(batch)

    def send_now(self, batches: Iterable[Batch]) -> None:
        for batch in itertools.chain(self._unsent, batches):
            self._feed.send_nowait(batch)
            self._note(batch)
        self._unsent = ()

    def end_traces(self) -> None:
        """End, as cut short, the traces that have not ended."""
        ends = [(h, End(time_ns=ns, complete=False)) for h, ns in self._unended.items()]
        self.send_now(Batch(header=header, end=end) for header, end in ends)

    def _note(self, batch: Batch) -> None:
        latest_ns = self._unended.pop(batch.header, batch.header.start_ns)
        if not batch.end:
            self._unended[batch.header] = times.latest_ns(batch, latest_ns)
