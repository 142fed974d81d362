"""A recording that never ends and never outgrows its folder."""

import functools
import math
import os
import time

import trio

from tracer import records
from tracer.errors import OutputError
from tracer.recording.context import Context
from tracer.recording.encoder import FRAME_BYTES, Encoder
from tracer.recording.folder import Folder
from tracer.recording.gaps import URGENT, Gaps, in_pieces
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.sinks.file import gather
from tracer.text import format_size, plural, printable
from tracer.trace.blocking import Blocking
from tracer.trace.channels import Batches
from tracer.trace.feed import LOGGER

MIN_BYTES = 64 << 10
MAX_FILE_BYTES = 64 << 20
FILES = 8  # at least, so that removing one takes only a small part of the history
RETRY_SECONDS = 1.0

# What `record --dir` asks the driver for: the events that never come in storms of millions.
CHEAP_KINDS = (
    *(records.QueueEvict, records.QueueRestore, records.Throttle, *URGENT),
    *(records.ProcessStart, records.ProcessEnd, records.Dropped),
)
# The kernel's words about a reset or a fault follow close behind it.
_SYNCED = frozenset((*URGENT, records.KernelLog))
_TOO_SLOW = "%s is too slow, so records are missing (the files count them): use a faster disk"


class _Recorder:
    """The side that blocks. `failure` is why it cannot write just now."""

    def __init__(self, path: str, max_bytes: int) -> None:
        self.gaps = Gaps("file")
        self.failure: OutputError | None = None
        self._folder = Folder(path, max_bytes)
        self._file_bytes = min(max_bytes // FILES, MAX_FILE_BYTES)
        self._encoder = Encoder(compress=True)
        self._contexts: dict[Header, Context] = {}
        self._in_file: set[Header] = set()
        self._failed_at = -math.inf

    def close(self) -> None:
        self._folder.close()

    def start(self) -> None:
        self._folder.begin_file()

    def write(self, batches: list[Batch]) -> None:
        if time.monotonic() - self._failed_at >= RETRY_SECONDS or any(map(_is_urgent, batches)):
            self._resume()
        for batch in batches:
            for piece in in_pieces(batch, min(self._file_bytes // 2, FRAME_BYTES)):
                self._write_or_count(piece)
                self._contexts.setdefault(piece.header, Context()).learn(piece)
            if batch.end:
                del self._contexts[batch.header]

    def finish(self) -> None:
        self._resume()
        if self._folder.is_open:
            self._end_file()

    def _resume(self) -> None:
        if self.failure:
            was, self.failure = self.failure, None
            for batch in self.gaps.take():
                self._write_or_count(batch, quietly=str(was))

    def _write_or_count(self, batch: Batch, quietly: str = "") -> None:
        if not self.failure:
            try:
                self._write(batch)
                return
            except OutputError as error:
                if str(error) != quietly:
                    going_on = "what was written is kept, and recording resumes when it can"
                    LOGGER.warning("%s (%s)", printable(str(error)), going_on)
                self.failure, self._failed_at = error, time.monotonic()
                # The old one has counted what was not written, which a reader would count again.
                self._encoder = Encoder(compress=True)
        self.gaps.add(batch)

    def _write(self, batch: Batch) -> None:
        folder, header = self._folder, batch.header
        if folder.is_open and (folder.size_bytes >= self._file_bytes or folder.was_taken_away()):
            self._end_file()
        if not folder.is_open:
            folder.begin_file()
            self._in_file.clear()
        frames = []
        if header not in self._in_file and header in self._contexts:
            context = self._contexts[header].batch(header, self._file_bytes // 4)
            frames += self._encoder.encode(context, repeated=True)
        frames += self._encoder.encode(batch)
        folder.write(b"".join(frames), sync=not _SYNCED.isdisjoint(batch.tables))
        (self._in_file.discard if batch.end else self._in_file.add)(header)

    def _end_file(self) -> None:
        self._folder.write(b"".join(self._encoder.continued()), sync=True)
        self._folder.end_file()


def _is_urgent(batch: Batch) -> bool:
    return any(kind in batch.tables for kind in URGENT)


class FlightRecorder:
    """Rotated, compressed recordings in `folder`, which together stay within `max_bytes`.

    Each file can be read alone. Its own oldest are removed first, and nothing else is touched.
    A reset or VM fault is synced to disk at once. While it cannot write it counts what it gives
    up, and then carries on in a new file; if it never could, that is its error.
    """

    spans = False

    def __init__(self, folder: str | os.PathLike[str], *, max_bytes: int = 2 << 30) -> None:
        if max_bytes < MIN_BYTES:
            raise ValueError(f"a flight recorder needs at least {format_size(MIN_BYTES)}")
        self._folder, self._max_bytes = os.path.abspath(folder), max_bytes

    async def __call__(
        self, batches: Batches, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        recorder = _Recorder(self._folder, self._max_bytes)
        name, has_warned = printable(self._folder), False
        async with Blocking(lambda: recorder) as worker:
            await worker.call(_Recorder.start)
            task_status.started()
            async for joined in gather(batches, urgent=URGENT):
                await worker.call(functools.partial(_Recorder.write, batches=joined))
                if batches._missed_records and not has_warned:
                    has_warned = True
                    LOGGER.warning(_TOO_SLOW, name)
            await worker.call(_Recorder.finish)
        given_up = f"{plural(recorder.gaps.given_up, 'record')} could not be written in {name}"
        if recorder.failure:
            raise OutputError(f"{given_up}: see the earlier warning") from recorder.failure
        if recorder.gaps.given_up:
            LOGGER.warning("%s: the files say where", given_up)
