"""Reading a file or a pipe without holding up the nursery."""

import contextlib
import os
import select
import stat
from collections.abc import AsyncIterator
from typing import BinaryIO, Protocol

import trio

from tracer import files
from tracer.kfd.pump import Pump
from tracer.trace.blocking import Blocking

FILE_BYTES = 1 << 20
PIPE_BYTES = 64 << 10
GATHER_SECONDS = 0.008  # a pipe's reads are gathered so long, since each batch has a fixed cost


class Reader(Protocol):
    """A source of bytes."""

    async def read(self) -> bytes:
        """The next bytes, or none at the end. A pipe loses nothing if this is cancelled."""

    def rest(self) -> bytes:
        """What had arrived when we chose to stop."""


class RegularReader:
    """Reads a regular file, on a worker thread."""

    def __init__(self, path: str, file: Blocking[BinaryIO]) -> None:
        self._path, self._file = path, file

    async def read(self) -> bytes:
        return await self._file.call(lambda file: file.read(FILE_BYTES))

    def rest(self) -> bytes:
        return b""

    async def is_being_written(self) -> bool:
        """Say whether a recorder still has this file open."""
        return await self._file.call(lambda file: files.is_being_written(file.fileno()))

    async def was_replaced(self) -> bool:
        """Whether the name now means another file, or this one has been emptied."""

        def look(file: BinaryIO) -> bool:
            try:
                named = os.stat(0 if self._path == "-" else self._path)
            except FileNotFoundError:
                return False
            return (
                not os.path.samestat(named, os.fstat(file.fileno())) or named.st_size < file.tell()
            )

        return await self._file.call(look)


class PipeReader:
    """The descriptor may be shared, so it is left blocking, and read only when it is ready."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._parts: list[bytes] = []
        self._ended = False
        self._next_batch_at = 0.0

    async def read(self) -> bytes:
        if not self._parts and not self._ended:
            await self._read_once()
        with trio.move_on_at(self._next_batch_at):
            size_bytes = 0
            while not self._ended and size_bytes < FILE_BYTES:
                size_bytes += await self._read_once()
        self._next_batch_at = trio.current_time() + GATHER_SECONDS
        data, self._parts = b"".join(self._parts), []
        return data if data or self._ended else await self.read()

    async def _read_once(self) -> int:
        await trio.lowlevel.wait_readable(self._fd)
        return self._take()

    def _take(self) -> int:
        try:
            data = os.read(self._fd, PIPE_BYTES)
        except BlockingIOError:
            return 0
        self._parts.append(data)
        self._ended = not data
        return len(data)

    def rest(self) -> bytes:
        ready = select.poll()
        ready.register(self._fd, select.POLLIN)
        if not self._ended and ready.poll(0):
            with contextlib.suppress(OSError):
                self._take()
        return b"".join(self._parts)


class PumpReader(PipeReader):
    """Reads a pipe that a native thread empties for us."""

    def __init__(self, pump: Pump) -> None:
        super().__init__(pump.fileno())
        self.priority = pump.priority
        self._pump = pump

    async def _read_once(self) -> int:
        size_bytes = await super()._read_once()
        if size_bytes < PIPE_BYTES and not self._ended:  # the pump needs no help to keep up
            await trio.sleep_until(self._next_batch_at)
        return size_bytes

    def _take(self) -> int:
        pieces = self._pump.take()
        for piece in pieces:
            self._parts.append(piece.data)
            if piece.error > 0:
                raise OSError(piece.error, os.strerror(piece.error))
            self._ended = piece.error < 0
        return sum(len(piece.data) for piece in pieces)

    def rest(self) -> bytes:
        self._pump.stop()
        with contextlib.suppress(OSError):
            while self._take():
                pass
        return b"".join(self._parts)


def _open(path: str) -> BinaryIO:
    if path == "-":
        files.standard_stream("stdin")
        fd = os.dup(0)
    else:
        # Without O_NONBLOCK, opening a named pipe would wait for its writer.
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        return open(fd, "rb", 0)
    except OSError:
        os.close(fd)
        raise


def _pipe_fd(file: BinaryIO) -> int | None:
    fd = file.fileno()
    mode = os.fstat(fd).st_mode
    return fd if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(fd) else None


@contextlib.asynccontextmanager
async def open_reader(path: str, *, pumped: bool) -> AsyncIterator[Reader]:
    """Open a file, a pipe or "-". With `pumped`, a pipe is emptied by a native thread."""
    async with Blocking(lambda: _open(path)) as file:
        fd = await file.call(_pipe_fd)
        if fd is None:
            yield RegularReader(path, file)
        elif pumped:
            with contextlib.closing(Pump([fd], None)) as pump:
                yield PumpReader(pump)
        else:
            yield PipeReader(fd)
