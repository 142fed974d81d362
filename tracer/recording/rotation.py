"""Writing traces into a folder of rotated files. Every call blocks.

Each file stands alone: it begins with the header of every trace in it, and repeats the context
that still holds. When a write fails, the file is closed at its last whole frame and batches go to
a ledger of loss. A new file is tried at most once a second, or at once for an urgent record, and
begins with what the ledger has.
"""

import math
import time
from collections.abc import Callable

from tracer import records
from tracer.errors import OutputError
from tracer.recording import times
from tracer.recording.context import Context
from tracer.recording.encoder import FRAME_BYTES, Encoder
from tracer.recording.folder import Folder
from tracer.records.batch import Batch
from tracer.records.header import Header
from tracer.records.kfd import SPANS
from tracer.records.loss import Ledger
from tracer.records.roles import URGENT
from tracer.text import HOUR_NS

MAX_FILE_BYTES = 64 << 20
FILES = 8  # at least, so that removing one takes only a small part of the history
# A question about one minute reads a whole file, and the newest is not packed yet.
MAX_FILE_NS = HOUR_NS
MAX_FILE_WRITES = 4096
RETRY_SECONDS = 1.0

# The kernel's words about a reset or a fault follow close behind it.
_SYNCED = frozenset((*URGENT, records.KernelLog))


class Rotation:
    """`failure` is why it cannot write just now. `on_failure` hears of each new reason."""

    def __init__(
        self, folder: Folder, max_bytes: int, on_failure: Callable[[OutputError], None]
    ) -> None:
        self.folder = folder
        self.ledger = Ledger("file")
        self.failure: OutputError | None = None
        self.written_records = 0
        self.written_bytes = 0
        self._on_failure = on_failure
        self._file_bytes = min(max_bytes // FILES, MAX_FILE_BYTES)
        self._encoder = Encoder(compress=True)
        self._contexts: dict[Header, Context] = {}
        self._in_file: dict[Header, int | None] = {}  # each trace, with its first time there
        self._writes = 0  # to this file
        self._is_old = False  # this file spans `MAX_FILE_NS`
        self._failed_at = -math.inf

    def close(self) -> None:
        self.folder.close()

    def start(self) -> None:
        """Begin the first file. Raises OutputError, as no later call does."""
        self.folder.begin_file()

    def write(self, batches: list[Batch]) -> None:
        is_urgent = any(kind in batch.tables for batch in batches for kind in URGENT)
        if is_urgent or time.monotonic() - self._failed_at >= RETRY_SECONDS:
            self._resume()
        for batch in batches:
            events = batch.without(SPANS)
            for piece in events.pieces_within(min(self._file_bytes // 2, FRAME_BYTES)):
                self._write_or_count(piece)
                self._contexts.setdefault(piece.header, Context()).learn(piece)
            if batch.end:
                del self._contexts[batch.header]

    def finish(self) -> None:
        """Close the last file. Raises OutputError if that fails."""
        self._resume()
        if self.folder.is_open:
            self._end_file()

    def _resume(self) -> None:
        if self.failure:
            known, self.failure = self.failure, None
            for batch in self.ledger.take():
                self._write_or_count(batch, known)

    def _write_or_count(self, batch: Batch, known: OutputError | None = None) -> None:
        if not self.failure:
            try:
                self._write(batch)
                return
            except OutputError as error:
                if known is None or error.cause != known.cause:
                    self._on_failure(error)
                self.failure, self._failed_at = error, time.monotonic()
        self._encoder.give_up(batch)
        self.ledger.add(batch)

    def _write(self, batch: Batch) -> None:
        folder, header = self.folder, batch.header
        # A trace's last word does not get a file to itself.
        if folder.is_open and (folder.was_taken_away() or (batch and self._is_full())):
            self._end_file()
        if not folder.is_open:
            folder.begin_file()
            self._in_file, self._writes, self._is_old = {}, 0, False
        frames = []
        if header not in self._in_file and header in self._contexts:
            context = self._contexts[header].batch(header, self._file_bytes // 4)
            frames += self._encoder.encode(context, repeated=True)
        data = b"".join(frames + self._encoder.encode(batch))
        folder.write(data, sync=not _SYNCED.isdisjoint(batch.tables))
        self.written_records += len(batch)
        self.written_bytes += len(data)
        self._writes += 1
        self._note_age(batch)

    def _is_full(self) -> bool:
        is_large = self.folder.size_bytes >= self._file_bytes
        return is_large or self._is_old or self._writes >= MAX_FILE_WRITES

    def _note_age(self, batch: Batch) -> None:
        first_ns = self._in_file.pop(batch.header, None)
        if first_ns is None:
            first_ns = times.arrival_ns(batch)
        latest_ns = times.latest_ns(batch)
        if first_ns is not None and latest_ns is not None:
            self._is_old |= latest_ns - first_ns >= MAX_FILE_NS
        if not batch.end:
            self._in_file[batch.header] = first_ns

    def _end_file(self) -> None:
        self.folder.write(b"".join(self._encoder.continued()), sync=True)
        self.folder.end_file()

    def pack(self, seconds: float) -> None:
        """Pack closed files for about this long."""
        deadline = time.monotonic() + seconds
        while self.folder.has_packing_to_do and time.monotonic() < deadline:
            self.folder.pack_a_little()
