"""The sink that prints a line for each record.

It works in rounds: wait for batches, take all that have come, turn them into text, and write that
on a worker thread. The text is made on trio's thread, where nobody reads the driver meanwhile, so
it is made a few records at a time. If a live source is too fast to print, the kinds of record that
come in storms are skipped, and a `Lost` line says how many.
"""

import contextlib
import fcntl
import io
import math
import os
import stat
from collections.abc import Iterable
from typing import TextIO

import trio

from tracer import files
from tracer import records as r
from tracer.errors import OutputError, from_os_error
from tracer.export import jsonl
from tracer.records import roles
from tracer.records.batch import Batch
from tracer.records.filters import Filter
from tracer.records.header import Header
from tracer.records.loss import Ledger
from tracer.records.schema import KINDS, fields
from tracer.trace.channels import Batches
from tracer.views import style
from tracer.views.sites import Sites
from tracer.views.tail.incidents import IncidentWatch, interleave
from tracer.views.tail.lines import Formatter, Line
from tracer.views.tail.merging import Merger

# Left out for people unless asked for: spans say it better, or it is context and not news.
_QUIET = {
    *(r.FaultStart, r.FaultEnd, r.MigrateStart, r.MigrateEnd),
    *(r.Process, r.TaskName, r.Mapping, r.ProcessCounters, r.HostActivity, r.HostSettings),
}
# What may come in storms, as may any kind of a user's own.
_BUSY = {
    *(r.FaultStart, r.FaultEnd, r.PageFault, r.MigrateStart, r.MigrateEnd, r.Migration, r.Unmap),
    *(r.Sample, r.ApiCall, r.Kernel, r.Copy, r.DispatchCounters),
    *(r.Mark, r.Allocation, r.Free, r.Invalidation),
}
_NEVER_SKIPPED = frozenset(KINDS) - _BUSY
# Each second that we spend waiting earns this many busy lines, and no more can be saved up. So a
# slow terminal gets fewer, and printing never takes the time that reading the driver needs.
ALLOWANCE = 10_000
TELL_SECONDS = 0.5  # how often to say what was skipped, and to look for settled incidents
# Lines that are formatted before other tasks get a turn.
LIVE_TURN, REPLAY_TURN = 8, 4096
# How many records can be encoded as JSON, or merged, in the time that one line takes to format.
_ENCODED_PER_LINE, _MERGED_PER_LINE = 4, 8


class _Skipper:
    """Skips busy records beyond the allowance, and keeps count of them."""

    def __init__(self) -> None:
        self.tell_at = math.inf
        self._allowance: float = ALLOWANCE
        self._skipped = Ledger("terminal")

    def waited(self, seconds: float) -> None:
        self._allowance = min(ALLOWANCE, self._allowance + seconds * ALLOWANCE)

    def thin(self, batches: list[Batch]) -> list[Batch]:
        busy = [batch.without(_NEVER_SKIPPED) for batch in batches]
        count = sum(map(len, busy))
        if count <= self._allowance:
            self._allowance -= count
            return batches
        for batch in filter(None, busy):
            self._skipped.add(batch)
        self.tell_at = min(self.tell_at, trio.current_time() + TELL_SECONDS)
        return [batch.only(_NEVER_SKIPPED) for batch in batches]

    def tell(self) -> list[Batch]:
        self.tell_at = math.inf
        return self._skipped.take()


class _JsonText:
    """Turns batches into JSON lines."""

    is_waiting = False

    def __init__(self, *, hosts: bool) -> None:
        self._hosts = hosts
        self._first: Header | None = None

    def learn(self, arrived: list[Batch], waited_seconds: float) -> None:
        """JSON needs to know nothing but the records that it prints."""

    async def make(self, shown: list[Batch], turn: int, *, is_last: bool) -> str:
        parts = []
        for batch in filter(None, shown):
            self._first = self._first or batch.header
            if batch.header.host != self._first.host:
                self._hosts = True
            for piece in batch.pieces(turn * _ENCODED_PER_LINE):
                parts.append(jsonl.encode(piece, merged=self._hosts))
                await trio.lowlevel.checkpoint()
        return "".join(parts)


class _AlignedText:
    """Turns batches into lines for people, with the incidents that `watch` finds among them."""

    def __init__(self, formatter: Formatter, watch: IncidentWatch | None) -> None:
        self._formatter, self._watch = formatter, watch
        self._merger = Merger()
        self._sites = Sites()
        self._preamble = ""

    @property
    def is_waiting(self) -> bool:
        return self._watch is not None and self._watch.is_waiting

    def learn(self, arrived: list[Batch], waited_seconds: float) -> None:
        """Take in all that came, whether or not it is going to be shown."""
        self._preamble += "".join(map(self._formatter.learn, arrived))
        if self._watch:
            self._watch.waited(waited_seconds)
            for batch in arrived:
                self._watch.add(batch)

    async def make(self, shown: list[Batch], turn: int, *, is_last: bool) -> str:
        # All are merged before any is formatted, so that a line can count all of its GPUs.
        lines = await self._merge(shown, turn)
        if any(r.StallCause in batch.tables for batch in shown):
            await trio.to_thread.run_sync(self._name_sites, lines, abandon_on_cancel=True)
        incidents = self._watch.take(everything=is_last) if self._watch else []
        parts, self._preamble = [self._preamble], ""
        for number, line in enumerate(interleave(lines, incidents), 1):
            parts.append(self._formatter.format(line))
            if number % turn == 0:
                await trio.lowlevel.checkpoint()
        return "".join(parts)

    async def _merge(self, shown: list[Batch], turn: int) -> list[Line]:
        lines: list[Line] = []
        for batch in filter(None, shown):
            for piece in batch.pieces(turn * _MERGED_PER_LINE):
                lines += filter(None, (self._merger.line(batch.header, record) for record in piece))
                if len(lines) > turn:
                    await trio.lowlevel.checkpoint()
        return lines

    def _name_sites(self, lines: list[Line]) -> None:
        for line in lines:
            if isinstance(line.record, r.StallCause):
                line.site = self._sites.of(line.header, line.record)


def _write(file: TextIO, text: str) -> None:
    try:
        fd = file.fileno()
    except io.UnsupportedOperation:
        file.write(text)
    else:
        # Not through the file's buffer, whose lock a hung thread would hold at exit.
        file.flush()
        files.write_all(fd, text.encode(file.encoding or "utf-8", "backslashreplace"))


async def _cancel_when_closed(file: TextIO, scope: trio.CancelScope) -> None:
    """Notice that a pipe's reader has gone, as after `| grep -m1`, without writing to it."""
    with contextlib.suppress(OSError, trio.BusyResourceError):
        fd = file.fileno()
        is_write_only = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
        if is_write_only and stat.S_ISFIFO(os.fstat(fd).st_mode):
            await trio.lowlevel.wait_readable(fd)  # which only an error can end
            scope.cancel()


class Terminal:
    """A sink that prints a line for each record, as `kfd-tracer tail` does.

    It prints to `file`, by default standard output, which it does not close. Colour is used on a
    terminal unless NO_COLOR is set. When the reader closes the pipe, the sink ends quietly. If it
    is cancelled, the lines that it had not yet written are not printed.

    `kinds`, `pids`, `gpu_ids` and `min_duration_ns` choose records as `Trace.subscribe` does, but
    loss always shows. Unless kinds or a duration are chosen, each incident, such as a GPU reset or
    a hang, also gets a line that says what happened. With `dates`, lines have their date from the
    start, and not only once a second day appears.

    With `json`, each record is a JSON object instead. With `hosts`, those have `host` and `unix_ns`
    from the start, and not only once a second host appears.
    """

    def __init__(
        self,
        file: TextIO | None = None,
        *,
        json: bool = False,
        kinds: Iterable[type[r.Record]] = (),
        pids: Iterable[int] = (),
        gpu_ids: Iterable[int] = (),
        min_duration_ns: int | None = None,
        hosts: bool = False,
        dates: bool = False,
    ) -> None:
        self._file, self._json, self._hosts, self._dates = file, json, hosts, dates
        asked = set(kinds)
        for kind in asked:
            fields(kind)  # raises TypeError for what is no kind of record
        self._is_for_people = not json and not asked
        self._filter = Filter(
            kinds=asked | roles.LOSS if asked else (),
            pids=set(pids),
            gpu_ids=set(gpu_ids),
            min_duration_ns=min_duration_ns,
        )

    async def __call__(self, batches: Batches) -> None:
        file = self._file or files.standard_stream("stdout", remedy="print to a file")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_cancel_when_closed, file, nursery.cancel_scope)
            with contextlib.suppress(BrokenPipeError):
                await self._print(batches, file)
            nursery.cancel_scope.cancel()

    def _choose_text(self, file: TextIO) -> _JsonText | _AlignedText:
        if self._json:
            return _JsonText(hosts=self._hosts)
        watch = None
        if self._is_for_people and self._filter.min_duration_ns is None:
            watch = IncidentWatch(self._filter.pids, self._filter.gpu_ids)
        return _AlignedText(Formatter(colour=style.wants_colour(file), dates=self._dates), watch)

    async def _print(self, batches: Batches, file: TextIO) -> None:
        text, skipper = self._choose_text(file), _Skipper()
        has_ended = False
        while not has_ended:
            began = trio.current_time()
            deadline = min(skipper.tell_at, began + TELL_SECONDS if text.is_waiting else math.inf)
            arrived, has_ended = await _receive(batches, deadline)
            waited = trio.current_time() - began
            skipper.waited(waited)
            text.learn(arrived, waited)
            channel = batches.statistics()
            shown = [self._choose(batch, channel.local_header) for batch in arrived]
            if channel.is_live:
                shown = skipper.thin(shown)
            if has_ended or trio.current_time() >= skipper.tell_at:
                shown += skipper.tell()
            turn = LIVE_TURN if channel.is_live else REPLAY_TURN
            await _send(file, await text.make(shown, turn, is_last=has_ended))

    def _choose(self, batch: Batch, local_header: Header | None) -> Batch:
        batch = self._filter(batch)
        if not self._is_for_people:
            return batch
        if batch.header is local_header:
            batch = batch.without([r.Notice])  # these have just been logged
        return batch.without(_QUIET)


async def _receive(batches: Batches, deadline: float) -> tuple[list[Batch], bool]:
    """Wait for a batch until `deadline`. Return all that have come, and whether they have ended."""
    with trio.move_on_at(deadline):
        first = await anext(batches, None)
        if first is None:
            return [], True
        return [first, *batches.take_nowait()], False
    return [], False


async def _send(file: TextIO, text: str) -> None:
    try:
        if text:
            await trio.to_thread.run_sync(_write, file, text, abandon_on_cancel=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise from_os_error(OutputError, "cannot print any more", error) from error
