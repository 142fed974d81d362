"""The sink that writes a recording."""

import functools
import math
import os
from collections.abc import Collection, Iterable
from typing import Self

import attrs
import trio

from tracer.files import Output
from tracer.recording.encoder import FRAME_BYTES, Encoder
from tracer.records import Record
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.kfd import SPANS
from tracer.trace.blocking import Blocking
from tracer.trace.channels import Batches
from tracer.trace.feed import LOGGER
from tracer.trace.write_behind import write_behind

# Together, these two keep what `kill -9` can cost under a quarter of a second.
FRAME_SECONDS = 0.15
SOURCE_DELAY_SECONDS = 0.09


@attrs.frozen(kw_only=True)
class FileStatistics:
    """What a `File` or a `FlightRecorder` has done so far.

    `missed_records` never reached it, because it was too slow. `failed_records` were given up,
    because a write failed. The recording has `Lost` records for both. `written_bytes` includes
    files that a flight recorder has since removed or packed.
    """

    written_records: int = 0
    written_bytes: int = 0
    missed_records: int = 0
    failed_records: int = 0
    packed_files: int = 0


def _join(batches: Iterable[Batch]) -> list[Batch]:
    """Join each trace's batches, up to about a frame's size."""
    groups: list[list[Batch]] = []
    filling: dict[Header, tuple[list[Batch], int]] = {}
    for batch in batches:
        group, size_bytes = filling.pop(batch.header, ([], 0))
        if not group:
            groups.append(group)
        group.append(batch)
        size_bytes += batch.size_bytes()
        if size_bytes < FRAME_BYTES:
            filling[batch.header] = group, size_bytes
    return list(map(Batch.join, groups))


class gather:
    """Yields the joined batches when a frame is due: by size, age, or an `urgent` kind.

    It is a class, and not a generator, so that a cancellation loses none of what it holds.
    """

    def __init__(self, batches: Batches, urgent: Collection[type[Record]] = ()) -> None:
        self._batches = batches
        self._urgent = urgent
        self._held: list[Batch] = []
        self._size_bytes = 0
        self._deadline = math.inf
        self._latest_at = -math.inf  # when a batch last came

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Batch]:
        with trio.move_on_at(self._deadline) as timer:
            async for batch in self._batches:
                self._held.append(batch)
                self._size_bytes += batch.size_bytes()
                now = trio.current_time()
                gap, self._latest_at = now - self._latest_at, now
                if self._deadline == math.inf:
                    timer.deadline = self._deadline = now + FRAME_SECONDS
                elif now + gap > self._deadline:
                    break  # the next batch would be too late, so this saves waking for the deadline
                if self._cannot_wait(batch) or self._size_bytes >= FRAME_BYTES:
                    break
        if not self._held:
            raise StopAsyncIteration
        if self._size_bytes >= FRAME_BYTES:
            # A write takes several turns of the loop, in each of which a storm sends a batch.
            self._held += self._batches.take_nowait()
        held, self._held, self._size_bytes, self._deadline = self._held, [], 0, math.inf
        return _join(held)

    def _cannot_wait(self, batch: Batch) -> bool:
        is_header_or_end = not batch or batch.end is not None
        return is_header_or_end or any(map(batch.count, self._urgent))


class File:
    """A sink that writes a recording to `path`, or to standard output for "-".

    A name that ends in .zst compresses it. A file that exists is an OutputError unless `force` is
    set. Only its owner can read it: that is you, or the user `owner`, which needs root. `group`
    lets that group read it too. Each is a name or a number.

    If the trace is cancelled or the program is killed, the file keeps every frame that was written,
    and reads as cut short. A file that was never written to is removed.
    """

    spans = False
    max_delay = SOURCE_DELAY_SECONDS

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        force: bool = False,
        owner: str | int | None = None,
        group: str | int | None = None,
    ) -> None:
        self._path = os.fspath(path)
        self._open = functools.partial(Output, self._path, force, owner=owner, group=group)
        self._batches: Batches | None = None
        self._written_records = 0
        self._written_bytes = 0

    def statistics(self) -> FileStatistics:
        """Return what has been written and missed so far, in the latest trace."""
        return FileStatistics(
            written_records=self._written_records,
            written_bytes=self._written_bytes,
            missed_records=self._batches.statistics().missed_records if self._batches else 0,
        )

    async def __call__(
        self, batches: Batches, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        self._batches, self._written_records, self._written_bytes = batches, 0, 0
        encoder = Encoder(compress=self._path.endswith(".zst"))
        async with Blocking(self._open) as output:
            await output.call(lambda _: None)  # which opens it, so that a bad path fails at once
            task_status.started()
            has_warned = False
            async with write_behind(output) as writer:
                async for due in gather(batches):
                    await writer.start(functools.partial(self._write, encoder, due))
                    if not has_warned and batches.statistics().missed_records:
                        has_warned = True
                        LOGGER.warning(
                            "%s is written too slowly, so records are missing from it (it says "
                            "how many): record to a faster disk",
                            self._path,
                        )

    def _write(self, encoder: Encoder, batches: list[Batch], output: Output) -> None:
        for batch in batches:
            for frame in encoder.encode(batch):
                output.write(frame)
                self._written_bytes += len(frame)
            self._written_records += len(batch.without(SPANS))
