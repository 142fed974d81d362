"""The sink that writes a recording."""

import functools
import math
import os
from collections.abc import Collection, Iterable
from typing import Self

import trio

from tracer.files import Output
from tracer.recording.encoder import FRAME_BYTES, Encoder
from tracer.records import Record
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.trace.blocking import Blocking
from tracer.trace.channels import Batches
from tracer.trace.feed import LOGGER

# With the sources' own delay, this keeps what `kill -9` can cost under a quarter of a second.
FRAME_SECONDS = 0.15


def _join(batches: Iterable[Batch]) -> list[Batch]:
    """Each trace's batches, joined up to about a frame's size."""
    groups: list[list[Batch]] = []
    filling: dict[Header, tuple[list[Batch], int]] = {}
    for batch in batches:
        group, size_bytes = filling.pop(batch.header, ([], 0))
        if not group:
            groups.append(group)
        group.append(batch)
        if (size_bytes := size_bytes + batch.size_bytes()) < FRAME_BYTES:
            filling[batch.header] = group, size_bytes
    return list(map(Batch.join, groups))


class gather:
    """Yields the joined batches when a frame is due: by size, age, or an `urgent` kind."""

    def __init__(self, batches: Batches, urgent: Collection[type[Record]] = ()) -> None:
        self._batches, self._urgent = batches, urgent
        self._held: list[Batch] = []
        self._size_bytes = 0
        self._deadline = math.inf

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Batch]:
        with trio.move_on_at(self._deadline) as timer:
            async for batch in self._batches:
                self._held.append(batch)
                self._size_bytes += batch.size_bytes()
                if self._deadline == math.inf:
                    timer.deadline = self._deadline = trio.current_time() + FRAME_SECONDS
                is_edge = not batch or batch.end  # a trace's header or its end
                if (
                    is_edge
                    or self._size_bytes >= FRAME_BYTES
                    or any(map(batch.count, self._urgent))
                ):
                    break
        if not self._held:
            raise StopAsyncIteration
        if self._size_bytes >= FRAME_BYTES:
            # A write takes several turns of the loop, in each of which a storm sends a batch.
            self._held += self._batches.take_nowait()
        held, self._held, self._size_bytes, self._deadline = self._held, [], 0, math.inf
        return _join(held)


class File:
    """Writes a recording, with mode 0600. A name that ends in .zst compresses it.

    A file that exists is an OutputError unless `force` is set.
    """

    spans = False

    def __init__(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        self._path, self._force = os.fspath(path), force

    async def __call__(
        self, batches: Batches, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        encoder = Encoder(compress=self._path.endswith(".zst"))

        def write(due: list[Batch], output: Output) -> None:
            for batch in due:
                for frame in encoder.encode(batch):
                    output.write(frame)

        async with Blocking(lambda: Output(self._path, self._force)) as output:
            await output.call(lambda _: None)
            task_status.started()
            warned = False
            async for due in gather(batches):
                await output.call(functools.partial(write, due))
                if not warned and batches._missed_records:
                    warned = True
                    LOGGER.warning(
                        "%s is written too slowly, so records are missing from it (it says how "
                        "many): record to a faster disk",
                        self._path,
                    )
