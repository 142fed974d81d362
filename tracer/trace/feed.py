"""A source's side of a trace."""

import logging
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from tracer.clock import now_ns
from tracer.records import Notice, ProcessExit, Record
from tracer.records.batch import Batch
from tracer.records.header import NO_HEADER, End, Gpu, Header
from tracer.records.schema import is_plain
from tracer.redaction import command_without_secrets
from tracer.text import printable
from tracer.trace.channels import Hub
from tracer.trace.peers import Peers
from tracer.trace.target import Target
from tracer.version import VERSION

LOGGER = logging.getLogger("tracer")
MAX_NOTICES = 1000
MAX_HEADER_COMMAND = 64 * 1024


def _local_header(target: Target) -> Header:
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        boot_id = None
    command = None
    if target.command:
        # Joined and split again, so that the limit is on the whole and not on each word.
        words = "\0".join(command_without_secrets(target.command))
        command = tuple(words[:MAX_HEADER_COMMAND].split("\0"))
    return Header(
        trace_id=os.urandom(8).hex(),
        tracer_version=VERSION,
        host=os.uname().nodename,
        kernel=os.uname().release,
        boot_id=boot_id,
        page_size=os.sysconf("SC_PAGE_SIZE"),
        start_ns=now_ns(),
        start_unix_ns=time.time_ns(),
        target=target.kind,
        pid=target.pid,
        command=command,
    )


class Feed:
    """What a source is given: `async def source(feed)`.

    A source that has something to open takes trio's `task_status` as a keyword too, and calls
    `started()` when it is ready; the trace, and a launched command, wait for that. To stop a
    source, the trace cancels it. A last `send_nowait` in its `finally` still arrives.

    `target` is whom the trace is about, and `peers` is how our own sources find each other.
    """

    def __init__(self, hub: Hub, target: Target) -> None:
        self.target = target
        self.peers = Peers()
        self._hub = hub
        self._header = _local_header(target)
        self._is_local = False
        self._end_ns: int | None = None
        self._notices: list[Notice] = []

    @property
    def pid(self) -> int | None:
        """The process that is traced, or None if all are."""
        return self.target.pid

    @property
    def header(self) -> Header:
        """The trace's header, with what the sources have added to it so far."""
        return self._header

    def send_nowait(self, records: Iterable[Record]) -> None:
        """Send records or a `Batch` at once. A sink that is behind is told what it missed."""
        batch = self._batch(records)
        if batch is None:
            return
        if self._end_ns is not None:
            self._end_ns = now_ns()
        if self._hub.opened.is_set():  # until then the header may change
            batch = self._stamp(batch)
        self._hub.send_nowait(batch)

    async def send(self, records: Iterable[Record]) -> None:
        """Send when every sink has room, so that nothing is lost. If cancelled, send nothing."""
        await self.wait_running()
        batch = self._batch(records)
        if batch is not None:
            await self._hub.send(self._stamp(batch))
            if self._end_ns is not None:
                self._end_ns = now_ns()

    async def wait_running(self) -> None:
        """Wait until every source and sink has started, and the command too."""
        await self._hub.opened.wait()

    async def wait_for_room(self) -> None:
        """Wait until no sink is far behind. Cancelling this leaves nothing behind."""
        await self._hub.wait_for_room()

    def max_delay(self) -> float:
        """Return how many seconds the most impatient sink lets a live source hold its records."""
        return self._hub.max_delay()

    def notice(self, topic: str, text: str) -> None:
        """Tell the user what cannot be seen, as a `Notice` record and a logged warning.

        `topic` is a short, stable name for programs. The same `text` is told only once.
        """
        if len(self._notices) >= MAX_NOTICES or any(old.text == text for old in self._notices):
            return
        notice = Notice(time_ns=now_ns(), topic=topic, text=text)
        self._notices.append(notice)
        LOGGER.warning("%s", printable(text))
        if self._is_local:
            self.send_nowait([notice])

    def describe(
        self, *, gpus: Iterable[Gpu] = (), simulated: bool = False, **settings: Any
    ) -> None:
        """Add to the header, before `started()`.

        `gpus` are added to its list, and `simulated` marks the whole trace as not from hardware.
        Each other keyword sets an entry of its `settings`, to a value that JSON could hold.
        """
        if self._hub.opened.is_set():
            raise RuntimeError("the header has been sent: call describe() before started()")
        if not is_plain(settings):
            raise TypeError("settings must be numbers, text, lists, and dicts with text keys")
        self._header = attrs.evolve(
            self._header,
            gpus=(*self._header.gpus, *gpus),
            simulated=self._header.simulated or simulated,
            settings=self._header.settings | settings,
        )

    def _begin_earlier(self, start_ns: int) -> None:
        start_unix_ns = self._header.unix_ns(start_ns)
        self._header = attrs.evolve(self._header, start_ns=start_ns, start_unix_ns=start_unix_ns)

    def _batch(self, records: Iterable[Record]) -> Batch | None:
        batch = records if isinstance(records, Batch) else Batch(records)
        # An empty batch is worth sending only for the header that it brings.
        if not batch and batch.header is NO_HEADER:
            return None
        return batch

    def _stamp(self, batch: Batch) -> Batch:
        return batch.with_origin(self._header) if batch.header is NO_HEADER else batch

    def _open(self) -> None:
        if not self._hub.opened.is_set():
            self._hub.open(self._header if self._is_local else None, self._stamp)

    def _stop_clock(self) -> None:
        """From now on only a source's last records move the trace's end.

        A source may take seconds to clean up, and that time was not traced.
        """
        self._end_ns = now_ns()

    def _end(self, exit_: ProcessExit | None) -> None:
        if not self._is_local:
            return
        assert self._end_ns is not None
        if exit_ is not None:
            self._hub.send_nowait(Batch([exit_], header=self._header))
            self._end_ns = max(self._end_ns, exit_.time_ns or 0)
        self._hub.send_nowait(Batch(header=self._header, end=End(time_ns=self._end_ns)))
