"""A recording that never ends and never outgrows its folder."""

import functools
import math
import os

import trio

from tracer import records
from tracer.errors import OutputError
from tracer.files import Access
from tracer.recording.folder import Folder
from tracer.recording.rotation import Rotation
from tracer.records.roles import URGENT
from tracer.sinks.file import SOURCE_DELAY_SECONDS, FileStatistics, gather
from tracer.text import format_size, plural, printable
from tracer.trace.blocking import Blocking
from tracer.trace.channels import Batches
from tracer.trace.feed import LOGGER

MIN_BYTES = 64 << 10

# Packing shares the interpreter with the readers, so it takes short turns, and none in a storm.
PACK_TURN_SECONDS = 0.01
PACK_PAUSE_SECONDS = 0.05
PACK_AT_END_SECONDS = 1.0  # what is left then waits for the next run
_STORM_RECORDS = 2000  # in one write
_STORM_PAUSE_SECONDS = 1.0

# What `record --dir` asks the driver for: the events that never come in storms of millions.
CHEAP_KINDS = (
    *(records.QueueEvict, records.QueueRestore, records.Throttle, *URGENT),
    *(records.ProcessStart, records.ProcessEnd, records.Dropped),
)


class FlightRecorder:
    """A sink that keeps rotated, compressed recordings in `folder`, together within `max_bytes`.

    Each file can be read alone. Its own oldest are removed first, and nothing else is touched.
    Closed files are packed and indexed, so that a long history is quick to read. `owner` and
    `group` are as for `File`, and also apply to the folder if this makes it.

    A reset or VM fault is synced to disk at once. While it cannot write it counts what it gives
    up, and then carries on in a new file; if it never could, that is its OutputError. If the trace
    is cancelled or the program is killed, every frame that was written is kept.
    """

    spans = False
    max_delay = SOURCE_DELAY_SECONDS

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        max_bytes: int = 2 << 30,
        owner: str | int | None = None,
        group: str | int | None = None,
    ) -> None:
        if max_bytes < MIN_BYTES:
            raise ValueError(f"a flight recorder needs at least {format_size(MIN_BYTES)}")
        self._folder = os.path.abspath(folder)
        self._max_bytes = max_bytes
        self._owner, self._group = owner, group
        self._rotation: Rotation | None = None
        self._batches: Batches | None = None
        self._calm_at = -math.inf

    def statistics(self) -> FileStatistics:
        """Return what has been written, missed and packed so far, in the latest trace."""
        if self._rotation is None or self._batches is None:
            return FileStatistics()
        return FileStatistics(
            written_records=self._rotation.written_records,
            written_bytes=self._rotation.written_bytes,
            missed_records=self._batches.statistics().missed_records,
            failed_records=self._rotation.ledger.given_up,
            packed_files=self._rotation.folder.packed_files,
        )

    def _open(self) -> Rotation:
        folder = Folder(self._folder, self._max_bytes, Access.of(self._owner, self._group))
        self._rotation = Rotation(folder, self._max_bytes, _warn_of_failure)
        return self._rotation

    async def __call__(
        self, batches: Batches, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        self._batches, self._calm_at = batches, -math.inf
        async with Blocking(self._open) as worker:
            await worker.call(Rotation.start)
            assert self._rotation
            rotation = self._rotation
            task_status.started()
            has_work = trio.lowlevel.ParkingLot()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._pack_meanwhile, worker, rotation.folder, has_work)
                await self._record(worker, rotation.folder, batches, has_work)
                nursery.cancel_scope.cancel()
            await worker.call(Rotation.finish)
            await worker.call(functools.partial(Rotation.pack, seconds=PACK_AT_END_SECONDS))
        count = plural(rotation.ledger.given_up, "record")
        given_up = f"{count} could not be written in {printable(self._folder)}"
        if rotation.failure:
            raise OutputError(given_up, remedy="see the earlier warning") from rotation.failure
        if rotation.ledger.given_up:
            LOGGER.warning("%s: the files say where", given_up)

    async def _record(
        self,
        worker: Blocking[Rotation],
        folder: Folder,
        batches: Batches,
        has_work: trio.lowlevel.ParkingLot,
    ) -> None:
        has_warned = False
        async for due in gather(batches, urgent=URGENT):
            await worker.call(functools.partial(Rotation.write, batches=due))
            if sum(map(len, due)) >= _STORM_RECORDS:
                self._calm_at = trio.current_time() + _STORM_PAUSE_SECONDS
            channel = batches.statistics()
            if channel.missed_records and not has_warned:
                has_warned = True
                LOGGER.warning(
                    "%s is too slow, so records are missing (the files count them): use a faster "
                    "disk",
                    printable(self._folder),
                )
            # A replay waits for us, and would otherwise close files faster than they are packed.
            while folder.has_packing_to_do and not batches.statistics().is_live:
                await worker.call(_pack_for_a_turn)
            if folder.has_packing_to_do:
                has_work.unpark_all()

    async def _pack_meanwhile(
        self, worker: Blocking[Rotation], folder: Folder, has_work: trio.lowlevel.ParkingLot
    ) -> None:
        while True:
            if not folder.has_packing_to_do:
                await has_work.park()
            await trio.sleep(PACK_PAUSE_SECONDS)
            if trio.current_time() >= self._calm_at:
                await worker.call(_pack_for_a_turn)


def _pack_for_a_turn(rotation: Rotation) -> None:
    rotation.pack(PACK_TURN_SECONDS)


def _warn_of_failure(error: OutputError) -> None:
    LOGGER.warning(
        "%s (what was written is kept, and recording resumes when it can)", printable(str(error))
    )
