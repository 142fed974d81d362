"""The sink that prints a line for each record."""

import contextlib
import fcntl
import io
import math
import os
import stat
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TextIO

import trio

from tracer import records as r
from tracer.errors import OutputError, remedy
from tracer.export import jsonl
from tracer.recording.output import write_all
from tracer.records.batch import Batch
from tracer.records.filters import Filter
from tracer.records.header import Header
from tracer.records.schema import KINDS, fields
from tracer.trace.channels import Batches
from tracer.views.tail.lines import Formatter, Line, Merger

# Left out for people unless asked for: spans say it better, or it is context and not news.
_QUIET = {
    *(r.FaultStart, r.FaultEnd, r.MigrateStart, r.MigrateEnd),
    *(r.Process, r.TaskName, r.Mapping, r.ProcessCounters, r.HostActivity, r.HostSettings),
}
# What is skipped, and counted, when a live source is too fast to print.
_BUSY = {
    *(r.FaultStart, r.FaultEnd, r.PageFault, r.MigrateStart, r.MigrateEnd, r.Migration, r.Unmap),
    *(r.Sample, r.ApiCall, r.Kernel, r.Copy, r.DispatchCounters),
}
# Each second that we spend waiting earns this many such lines, and no more can be saved up. So a
# slow terminal gets fewer, and printing never takes the time that reading the driver needs.
ALLOWANCE = 10_000
TELL_SECONDS = 0.5  # how often to say what was skipped
# Records formatted in one turn. While we format, nobody reads the driver.
LIVE_TURN, REPLAY_TURN = 8, 4096


class _Skipper:
    def __init__(self) -> None:
        self.tell_at = math.inf
        self._allowance: float = ALLOWANCE
        self._skipped: dict[Header, tuple[int | None, Counter[str]]] = {}

    def waited(self, seconds: float) -> None:
        self._allowance = min(ALLOWANCE, self._allowance + seconds * ALLOWANCE)

    def thin(self, batches: list[Batch]) -> list[Batch]:
        busy = [batch.only(_BUSY) for batch in batches]
        if (count := sum(map(len, busy))) <= self._allowance:
            self._allowance -= count
            return batches
        for batch in filter(None, busy):
            if batch.header not in self._skipped:
                self._skipped[batch.header] = next(iter(next(batch.pieces(1)))).time_ns, Counter()
            self._skipped[batch.header][1].update({k.kind: batch.count(k) for k in batch.tables})
        self.tell_at = min(self.tell_at, trio.current_time() + TELL_SECONDS)
        return [batch.without(_BUSY) for batch in batches]

    def tell(self) -> Iterator[Batch]:
        skipped, self._skipped, self.tell_at = self._skipped, {}, math.inf
        for header, (time_ns, counts) in skipped.items():
            kinds = tuple(sorted(counts))
            lost = r.Lost(time_ns=time_ns, where="terminal", count=counts.total(), kinds=kinds)
            yield Batch([lost], header=header)


def _write(file: TextIO, text: str) -> None:
    try:
        fd = file.fileno()
    except io.UnsupportedOperation:
        file.write(text)
    else:
        # Not through the file's buffer, whose lock a hung thread would hold at exit.
        file.flush()
        write_all(fd, text.encode(file.encoding or "utf-8", "backslashreplace"))


async def _cancel_when_closed(file: TextIO, scope: trio.CancelScope) -> None:
    """As after `| grep -m1`, when there may be no next line to find that out with."""
    with contextlib.suppress(OSError, trio.BusyResourceError):
        fd = file.fileno()
        is_write_only = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
        if is_write_only and stat.S_ISFIFO(os.fstat(fd).st_mode):
            await trio.lowlevel.wait_readable(fd)  # which only an error can end
            scope.cancel()


class Terminal:
    """Prints to `file`, by default standard output: aligned lines, or JSON with `json`.

    The filters are those of `Trace.subscribe`, but `Lost` always shows. Colour is used on a
    terminal unless NO_COLOR is set. When the reader closes the pipe, this sink ends quietly.
    With `hosts`, JSON has `host` and `unix_ns` from the start, not only once a second host appears.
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
    ) -> None:
        self._file, self._json, self._hosts = file, json, hosts
        self._first: Header | None = None
        self._asked = set(kinds)
        for kind in self._asked:
            fields(kind)
        shown = self._asked or set(KINDS).difference(() if json else _QUIET)
        self._filter = Filter(
            kinds=shown | {r.Lost},
            pids=set(pids),
            gpu_ids=set(gpu_ids),
            min_duration_ns=min_duration_ns,
        )

    async def __call__(self, batches: Batches) -> None:
        file = self._file or sys.stdout
        if file is None:
            raise OutputError("cannot print: stdout is closed; leave it open, or print to a file")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_cancel_when_closed, file, nursery.cancel_scope)
            await self._print(batches, file)
            nursery.cancel_scope.cancel()

    async def _print(self, batches: Batches, file: TextIO) -> None:
        colour = file.isatty() and not os.environ.get("NO_COLOR") and os.getenv("TERM") != "dumb"
        formatter, merger, skipper = Formatter(colour=colour), Merger(), _Skipper()
        has_ended = False
        while not has_ended:
            began, arrived = trio.current_time(), []
            with trio.move_on_at(skipper.tell_at):
                first = await anext(batches, None)
                has_ended = first is None
                arrived = [] if first is None else [first, *batches.take_nowait()]
            skipper.waited(trio.current_time() - began)
            due = [self._choose(batch, batches) for batch in arrived]
            if batches._is_live:
                due = skipper.thin(due)
            if has_ended or trio.current_time() >= skipper.tell_at:
                due += skipper.tell()
            turn = LIVE_TURN if batches._is_live else REPLAY_TURN
            if self._json:
                text = await self._as_json(due, turn * 4)
            else:
                text = "".join(map(formatter.learn, arrived))
                text += await self._as_lines(due, turn, formatter, merger)
            try:
                if text:
                    await trio.to_thread.run_sync(_write, file, text, abandon_on_cancel=True)
            except BrokenPipeError:
                return
            except OSError as error:
                raise OutputError(f"cannot print any more: {remedy(error)}") from error

    def _choose(self, batch: Batch, batches: Batches) -> Batch:
        if batch.header is batches._local and not self._json and not self._asked:
            batch = batch.without([r.Notice])  # these have just been logged
        return self._filter(batch)

    async def _as_json(self, due: list[Batch], turn: int) -> str:
        parts = []
        for batch in filter(None, due):
            self._first = self._first or batch.header
            self._hosts |= batch.header.host != self._first.host
            for piece in batch.pieces(turn):
                parts.append(jsonl.encode(piece, merged=self._hosts))
                await trio.lowlevel.checkpoint()
        return "".join(parts)

    async def _as_lines(
        self, due: list[Batch], turn: int, formatter: Formatter, merger: Merger
    ) -> str:
        # Merged before any is formatted, so that a line can count all of its GPUs.
        lines: list[Line | None] = []
        for batch in filter(None, due):
            for piece in batch.pieces(turn * 8):
                lines += (merger.line(batch.header, record) for record in piece)
                if len(lines) > turn:
                    await trio.lowlevel.checkpoint()
        parts: list[str] = []
        for start in range(0, len(lines), turn):
            parts += map(formatter.format, filter(None, lines[start : start + turn]))
            await trio.lowlevel.checkpoint()
        return "".join(parts)
