"""The source that plays back a recording or a text log."""

import itertools
import math
import os
from collections.abc import Iterable

import trio

from tracer.kfd import native, pump
from tracer.recording.parser import Parser
from tracer.recording.reader import cannot_read, continues, display_name, find_files
from tracer.recording.traces import Traces
from tracer.records.batch import Batch
from tracer.sources.readers import FileInlet, Inlet, PumpInlet, open_inlet
from tracer.trace.feed import Feed

FOLLOW_SECONDS = 0.02
# A log's line that has no time waits so long for the next one that has.
SETTLE_SECONDS = 0.25


class Replay:
    """Plays a recording, a text log, a folder of them, or "-" for standard input.

    It goes as fast as the slowest sink and loses nothing. With `follow` it waits for a file to
    grow, until a recording's own end. `realtime` reads a pipe on a native thread. Afterwards,
    `problems` has a line for each thing that was wrong with the input.
    """

    relays = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        follow: bool = False,
        page_size: int = 4096,
        realtime: bool = False,
    ) -> None:
        self.problems: list[str] = []
        self._path, self._page_size = os.fspath(path), page_size
        self._follow, self._realtime = follow, realtime

    async def __call__(
        self, feed: Feed, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        self.problems = []
        if not native.MODULE:
            feed.notice("no_native", pump.NOT_BUILT if self._realtime else native.MISSING)
        paths, traces = find_files([self._path]), Traces()
        if self._follow and len(paths) > 1:
            feed.notice("input", "only the folder's last file is followed, not any new one")
        older, pumped = None, self._realtime and bool(native.MODULE)
        try:
            while paths:
                name = display_name(paths[0])
                parser = Parser(name, page_size=self._page_size, traces=traces, after=older)
                try:
                    async with open_inlet(paths[0], pumped=pumped) as inlet:
                        task_status.started()
                        task_status = trio.TASK_STATUS_IGNORED
                        older = parser if await self._play(feed, inlet, parser, paths) else None
                except OSError as error:
                    raise cannot_read(paths[0], error) from None
        finally:
            for batch in traces.close(continued_too=True):
                feed.send_nowait(batch)

    async def _play(self, feed: Feed, inlet: Inlet, parser: Parser, paths: list[str]) -> bool:
        """Play the first of `paths`, and take it off unless its name now means a new file.

        Returns whether the next file goes on with the same log.
        """
        if isinstance(inlet, PumpInlet):
            parser.log_header.settings["priority"] = inlet.priority
            if inlet.priority == "normal":
                feed.notice("priority", pump.NOT_ALLOWED)
        sender, replaced = _Sender(feed), None
        try:
            replaced = await self._read(inlet, parser, sender, self._follow and len(paths) == 1)
            continued = replaced or (len(paths) > 1 and continues(*paths[:2]))
            await sender.send(parser.finish(continued=continued))
        except trio.Cancelled:
            sender.send_now(())
            if replaced is None:
                sender.send_now(parser.feed(inlet.rest()))
                sender.send_now(parser.finish(stopped=True))
            raise
        finally:
            self.problems += parser.problems
            for problem in parser.problems:
                feed.notice("input", problem)
        if replaced:
            feed.notice("input", f"{paths[0]} was replaced, so it is read from its new start")
        else:
            del paths[0]
        return continued

    async def _read(self, inlet: Inlet, parser: Parser, sender: "_Sender", follow: bool) -> bool:
        is_file = isinstance(inlet, FileInlet)
        settle_at = math.inf
        while True:
            data = None
            with trio.move_on_at(math.inf if is_file else settle_at):
                data = await inlet.read()
            if data:
                await sender.send(itertools.chain(parser.feed(data), parser.flush()))
                settle_at = trio.current_time() + SETTLE_SECONDS if parser.is_waiting else math.inf
                continue
            if data is not None:
                if not (follow and isinstance(inlet, FileInlet)) or parser.has_ended:
                    return False
                if await inlet.was_replaced():
                    return True
                await trio.sleep(FOLLOW_SECONDS)
            if trio.current_time() >= settle_at:
                settle_at = math.inf
                await sender.send(parser.flush(settle=True))


class _Sender:
    """Keeps the batches that a cancellation catches on their way, so that they are still sent."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._unsent: Iterable[Batch] = ()

    async def send(self, batches: Iterable[Batch]) -> None:
        for batch in (remaining := iter(batches)):
            self._unsent = itertools.chain([batch], remaining)
            await self._feed.send(batch)
            self._unsent = ()

    def send_now(self, batches: Iterable[Batch]) -> None:
        for batch in itertools.chain(self._unsent, batches):
            self._feed.send_nowait(batch)
        self._unsent = ()
